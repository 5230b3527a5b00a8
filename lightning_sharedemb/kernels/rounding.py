"""Stochastic rounding to 16 bits, in torch ops. `cpu/formats.py` and `cuda/formats.py` give the same bits.

A float32 value goes to one of its two 16-bit neighbours, each with a chance that grows as it is nearer. So updates far
smaller than their distance still add up. The *noise* that decides is a hash of a salt, the row's id and the column:
SplitMix64 gives each row a seed, whose halves are the start and the stride of a 32-bit counter along the row. That
makes any two columns independent, so one cheap round of mixing, which vectorizes, is enough to hide the pattern.

Resumed runs repeat only while the hashes stay as they are.
"""

import torch
from torch import Tensor

STORAGE_DTYPES = (torch.bfloat16, torch.float16)

ID_STRIDE = 0x9E3779B97F4A7C15
ID_MIX_1 = 0xBF58476D1CE4E5B9
ID_MIX_2 = 0x94D049BB133111EB
COLUMN_MIX = 0x7FEB352D

BFLOAT16_NAN = 0x7FC0
FLOAT16_NAN = 0x7E00
FLOAT16_INFINITY = 0x7C00
FLOAT16_TINY = 2.0**-14
"""The smallest normal float16. Adding it to a subnormal one gives a normal one with the same fraction bits."""
FLOAT16_REBIAS = (127 - 15) << 23
"""How much larger an exponent is written in float32 than in float16, at its place in a float32."""
EXPONENT_ONE = 1 << 23


def salt(seed: int, step: int) -> int:
    """A signed 64-bit number that looks unrelated to that of any other seed or step."""
    return signed(_mix(_mix(seed + ID_STRIDE) + step * ID_STRIDE))


def saturated(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The 2-D `values` with the finite ones clamped to the range of `dtype`, and whether that has changed each row."""
    largest = min(torch.finfo(dtype).max, torch.finfo(values.dtype).max)
    is_beyond = (values.abs() > largest) & values.isfinite()
    return torch.where(is_beyond, values.clamp(-largest, largest), values), is_beyond.any(1)


def round_rows(values: Tensor, ids: Tensor, salt: int, dtype: torch.dtype) -> Tensor:
    """The 2-D `values`, whose rows have the `ids`, as `update` would store them in bfloat16 or float16.

    A value that `dtype` holds stays as it is. Past the largest one, the next neighbour is infinity.
    """
    if dtype not in STORAGE_DTYPES:
        raise ValueError(f"Rows are rounded to torch.bfloat16 or torch.float16, not to {dtype}.")
    values = values.detach().float()
    noise = _noise(ids.to(values.device, torch.int64), salt, values.shape[1])
    bits = _bfloat16_bits(values, noise) if dtype == torch.bfloat16 else _float16_bits(values, noise)
    return bits.to(torch.int16).view(dtype)


def mixed(bits: Tensor) -> Tensor:
    """SplitMix64's finalizer, on int64."""
    bits = (bits ^ _shifted(bits, 30)) * signed(ID_MIX_1)
    bits = (bits ^ _shifted(bits, 27)) * signed(ID_MIX_2)
    return bits ^ _shifted(bits, 31)


def scaled(hashes: Tensor, end: int) -> Tensor:
    """From their high 32 bits to numbers below `end`, which is 2^32 at most."""
    return _shifted(_shifted(hashes, 32) * end, 32)


def _bfloat16_bits(values: Tensor, noise: Tensor) -> Tensor:
    return ((values.view(torch.int32) + noise) >> 16).masked_fill_(values.isnan(), BFLOAT16_NAN)


def _float16_bits(values: Tensor, noise: Tensor) -> Tensor:
    size = values.abs()
    subnormal = (size + FLOAT16_TINY).view(torch.int32) - EXPONENT_ONE
    exact = torch.where(size < FLOAT16_TINY, subnormal, size.view(torch.int32)) - FLOAT16_REBIAS
    rounded = ((exact + (noise >> 3)) >> 13).clamp_(max=FLOAT16_INFINITY)
    sign = (values.view(torch.int32) >> 16) & -0x8000
    return (rounded | sign).masked_fill_(values.isnan(), FLOAT16_NAN)


def _noise(ids: Tensor, salt: int, width: int) -> Tensor:
    """16 random bits for each id and column, as int32."""
    seeds = mixed(ids * signed(ID_STRIDE) + salt)[:, None]
    bits = (seeds >> 32).int() + seeds.int() * torch.arange(width, dtype=torch.int32, device=ids.device)
    return _shifted(bits.bitwise_xor_(_shifted(bits, 16)).mul_(COLUMN_MIX), 16)


def _shifted(bits: Tensor, places: int) -> Tensor:
    """`bits >> places` as if they had no sign. torch has few ops for unsigned integers."""
    return (bits >> places).bitwise_and_((1 << (8 * bits.itemsize - places)) - 1)


def _mix(value: int) -> int:
    """SplitMix64's finalizer."""
    value %= 1 << 64
    value = (value ^ (value >> 30)) * ID_MIX_1 % (1 << 64)
    value = (value ^ (value >> 27)) * ID_MIX_2 % (1 << 64)
    return value ^ (value >> 31)


def signed(value: int) -> int:
    """The int64 that has the bits of an unsigned 64-bit `value`."""
    return value - (value >> 63 << 64)
