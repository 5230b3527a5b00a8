"""The softmax's passes over a block of wide rows: cuBLAS makes the logits, and a kernel overwrites them with masses."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_sharedemb.kernels.cuda.launch import Pointer, Tile, kernel, launch, unless_empty
from lightning_sharedemb.kernels.cuda.tiles import exp, rounded, to_float32
from lightning_sharedemb.kernels.softmax import LogitGradient, Samples

_BLOCK_ROWS = 8192
"""A program holds one sample's logits for so many rows."""
_WARPS = 8
_COLUMNS = 1024
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def block_rows(width: int) -> int:
    return _BLOCK_ROWS


def start_rest(hidden: Tensor, top: Tensor, count: int, with_rows: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of `softmax.merge_rests`, for one part, before any of ``count`` rows."""
    n, width = hidden.shape
    return top[None], top.new_zeros(1, n), top.new_zeros(1, n, width if with_rows else 0)


def add_to_rest(rows: Tensor, samples: Samples, tops: Tensor, rests: Tensor, rest_rows: Tensor) -> None:
    logits, factors, sums = _logits(rows, samples), torch.empty_like(tops[0]), rest_rows[0]
    pointers = logits, samples.targets, tops, rests, factors, unless_empty(sums)
    launch(_soften, len(logits), 1, *pointers, *rows.shape, _BLOCK_ROWS, _COLUMNS, warps=_WARPS)
    if sums.numel():
        sums.addcmul_(logits @ rows, factors[:, None])


def add_to_gradients(
    rows: Tensor, samples: Samples, logit_gradient: LogitGradient, of_rows: Tensor | None, of_bias: Tensor | None
) -> None:
    grads = _logits(rows, samples)
    pointers = grads, samples.targets, *map(unless_empty, logit_gradient)
    launch(_soften_back, len(grads), 1, *pointers, len(rows), _BLOCK_ROWS, warps=_WARPS)
    if of_rows is not None:
        of_rows += grads.T @ samples.hidden
    if of_bias is not None:
        of_bias += grads.sum(0, dtype=of_bias.dtype)


def _logits(rows: Tensor, samples: Samples) -> Tensor:
    """By sample and row. Samples lie `_BLOCK_ROWS` apart even in the last block, so that kernels need no mask."""
    hidden, _, bias = samples
    logits = hidden.new_empty(len(hidden), _BLOCK_ROWS)[:, : len(rows)]
    return torch.addmm(bias, hidden, rows.T, out=logits) if len(bias) else torch.mm(hidden, rows.T, out=logits)


@triton.jit
def _of_rest(at: Tile, j: Tile, target: Tile, count: tl.int32) -> Tile:
    return tl.where((j < count) & (j != target), to_float32(tl.load(at)), -float("inf"))


@kernel("logits", "rest_rows")
def _soften(
    logits: Pointer,
    targets: Pointer,
    tops: Pointer,
    rests: Pointer,
    factors: Pointer,
    rest_rows: Pointer,
    count: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Leave the masses as shares of the block's, which is their factor. So float16 can hold them and their product."""
    i, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at = logits + i * BLOCK + j
    values = _of_rest(at, j, tl.load(targets + i), count)
    own_top = tl.maximum(tl.max(values), _LOWEST)
    masses = exp(values - own_top)
    total, top, rest = tl.sum(masses), tl.load(tops + i), tl.load(rests + i)
    new_top = tl.maximum(top, own_top)
    shrinking, factor = exp(top - new_top), total * exp(own_top - new_top)
    tl.debug_barrier()  # Every warp reads the top, and all must have done so before one overwrites it.
    tl.store(tops + i, new_top)
    tl.store(rests + i, rest * shrinking + factor)
    if rest_rows is not None:
        tl.store(factors + i, factor)
        tl.store(at, rounded(masses * tl.div_rn(tl.full([], 1, tl.float32), tl.maximum(total, 1)), logits))
        if shrinking != 1:
            for left in range(0, WIDTH, COLUMNS):
                column = left + tl.arange(0, COLUMNS)
                sums = rest_rows + i * WIDTH + column
                tl.store(sums, tl.load(sums, column < WIDTH) * shrinking, column < WIDTH)


@kernel("logits")
def _soften_back(
    logits: Pointer,
    targets: Pointer,
    tops: Pointer,
    of_mass: Pointer,
    of_target: Pointer,
    of_all: Pointer,
    count: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Leave the gradients of the logits."""
    i, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, target = logits + i * BLOCK + j, tl.load(targets + i)
    masses = exp(tl.minimum(_of_rest(at, j, target, count) - tl.load(tops + i), 0))
    grads = tl.where(j == target, tl.load(of_target + i), masses * tl.load(of_mass + i))
    if of_all is not None:
        grads += tl.load(of_all + i)
    tl.store(at, rounded(grads, logits))
