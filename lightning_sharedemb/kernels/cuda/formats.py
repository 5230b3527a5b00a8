"""Rounding values for 16-bit rows, with the bits that `kernels/rounding.py` defines."""

import torch
import triton
import triton.language as tl

from lightning_sharedemb.kernels import rounding
from lightning_sharedemb.kernels.cuda.launch import Pointer, Tile

_ID_STRIDE = tl.constexpr(rounding.ID_STRIDE)
_ID_MIX_1 = tl.constexpr(rounding.ID_MIX_1)
_ID_MIX_2 = tl.constexpr(rounding.ID_MIX_2)
_COLUMN_MIX = tl.constexpr(rounding.COLUMN_MIX)
_BFLOAT16_NAN = tl.constexpr(rounding.BFLOAT16_NAN)
_FLOAT16_NAN = tl.constexpr(rounding.FLOAT16_NAN)
_FLOAT16_INFINITY = tl.constexpr(rounding.FLOAT16_INFINITY)
_FLOAT16_TINY = tl.constexpr(rounding.FLOAT16_TINY)
_FLOAT16_REBIAS = tl.constexpr(rounding.FLOAT16_REBIAS)
_BFLOAT16_LARGEST = tl.constexpr(torch.finfo(torch.bfloat16).max)
_FLOAT16_LARGEST = tl.constexpr(torch.finfo(torch.float16).max)
_FLOAT32_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_EXPONENT_ONE = tl.constexpr(rounding.EXPONENT_ONE)


@triton.jit
def row_seed(salt: Tile, row_id: Tile) -> Tile:
    return mixed(salt.to(tl.uint64) + row_id.to(tl.uint64) * _ID_STRIDE)


@triton.jit
def scaled(hashes: Tile, end: Tile) -> Tile:
    """From their high 32 bits to numbers below `end`."""
    return ((hashes.to(tl.uint64) >> 32) * end.to(tl.uint64) >> 32).to(tl.int64)


@triton.jit
def mixed(value: Tile) -> Tile:
    """SplitMix64's finalizer, as uint64."""
    bits = value.to(tl.uint64)
    bits = (bits ^ (bits >> 30)) * _ID_MIX_1
    bits = (bits ^ (bits >> 27)) * _ID_MIX_2
    return bits ^ (bits >> 31)


@triton.jit
def saturated(values: Tile, like: Pointer):  # type: ignore[no-untyped-def]
    """float32 values with the finite ones clamped to the range of what `like` points to, and which have changed."""
    largest = _BFLOAT16_LARGEST if like.dtype.element_ty == tl.bfloat16 else _FLOAT16_LARGEST
    is_beyond = (tl.abs(values) > largest) & (tl.abs(values) <= _FLOAT32_LARGEST)
    return tl.where(is_beyond, tl.where(values > 0, largest, -largest), values), is_beyond


@triton.jit
def narrow(values: Tile, like: Pointer, seed: Tile, column: Tile) -> Tile:
    """float32 values, rounded stochastically to the 16-bit type that `like` points to."""
    noise = _noise(seed, column)
    if like.dtype.element_ty == tl.bfloat16:
        bits = tl.where(values == values, (values.to(tl.int32, bitcast=True) + noise) >> 16, _BFLOAT16_NAN)
    else:
        bits = tl.where(values == values, _float16_bits(values, noise), _FLOAT16_NAN)
    return bits.to(tl.int16).to(like.dtype.element_ty, bitcast=True)


@triton.jit
def _noise(seed: Tile, column: Tile) -> Tile:
    bits = (seed >> 32).to(tl.uint32) + seed.to(tl.uint32) * column.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * _COLUMN_MIX
    return (bits >> 16).to(tl.int32)


@triton.jit
def _float16_bits(values: Tile, noise: Tile) -> Tile:
    size = tl.abs(values)
    subnormal = (size + _FLOAT16_TINY).to(tl.int32, bitcast=True) - _EXPONENT_ONE
    exact = tl.where(size < _FLOAT16_TINY, subnormal, size.to(tl.int32, bitcast=True)) - _FLOAT16_REBIAS
    rounded = tl.minimum((exact + (noise >> 3)) >> 13, _FLOAT16_INFINITY)
    return rounded | ((values.to(tl.int32, bitcast=True) >> 16) & 0x8000)
