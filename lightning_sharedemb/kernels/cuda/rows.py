"""Kernels that pool rows, and that add up their gradients."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from lightning_sharedemb.kernels import reference
from lightning_sharedemb.kernels.cuda.ids import distinct
from lightning_sharedemb.kernels.cuda.launch import Pointer, jit, launch, read, span, tile
from lightning_sharedemb.kernels.strides import with_packed_rows

_BAG_TILE = 512
_NORM_BLOCK = 4096


def pool(source: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool) -> Tensor:
    bags, width = offsets.numel() - 1, source.shape[1]
    out = source.new_empty(bags, width)
    launch(_pool, bags, 1, out, source, index, offsets, weights, mean, width, *tile(width, _BAG_TILE), warps=1)
    return out


def sum_rows(
    out: Tensor,
    inverse: Tensor,
    grad: Tensor,
    scale: float,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
    mean: bool = False,
) -> None:
    if torch.are_deterministic_algorithms_enabled() or out.numel() == 0:
        reference.sum_rows(out, inverse, grad, scale, offsets, weights, mean)
    elif offsets is None:
        _add_rows(out.zero_(), inverse, grad, weights, scale)
    else:
        grad = with_packed_rows(grad)
        bags, width = grad.shape
        arguments = out.zero_(), inverse, grad, offsets, weights, grad.stride(0), scale, mean
        launch(_scatter_bags, bags, 1, *arguments, width, *tile(width, _BAG_TILE), warps=1)


def merge(pieces: Sequence[tuple[Tensor, Tensor]], limit: int) -> tuple[Tensor, Tensor]:
    if len(pieces) == 1:
        return reference.merge(pieces, limit)
    rows, inverse, (total,) = distinct(torch.cat([rows for rows, _ in pieces]), 1, limit)
    first = pieces[0][1]
    sums = first.new_zeros(total, first.shape[1], dtype=torch.float32)
    # No two atomics of one launch meet, so the sums are deterministic.
    for (_, values), slots in zip(pieces, inverse.split([values.shape[0] for _, values in pieces])):
        if values.numel():
            _add_rows(sums, slots, values, None, 1.0)
    return rows, sums.to(first.dtype)


def squared_norm(values: Tensor) -> Tensor:
    n = values.numel()
    sums = values.new_empty(-(-n // _NORM_BLOCK), dtype=torch.float64)
    launch(_squared_norm, n, _NORM_BLOCK, sums, values, n, _NORM_BLOCK)
    return sums.sum()


def _add_rows(out: Tensor, inverse: Tensor, grad: Tensor, weights: Tensor | None, scale: float) -> None:
    grad = with_packed_rows(grad)
    n, width = grad.shape
    height, columns = tile(width)
    launch(_scatter, n, height, out, inverse, grad, weights, n, grad.stride(0), scale, width, height, columns)


@jit
def _pool(
    out: Pointer,
    source: Pointer,
    index: Pointer,
    offsets: Pointer,
    weights: Pointer,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    bag = tl.program_id(0).to(tl.int64)
    start, stop = tl.load(offsets + bag), tl.load(offsets + bag + 1)
    for left in range(0, WIDTH, COLUMNS):
        column = left + tl.arange(0, COLUMNS)
        totals, at = tl.zeros([HEIGHT, COLUMNS], tl.float32), start
        while at < stop:
            i = at + tl.arange(0, HEIGHT)[:, None]
            row = tl.load(index + i, i < stop, other=0)
            values = read(source + row * WIDTH + column[None, :], (i < stop) & (column[None, :] < WIDTH))
            if weights is not None:
                values *= read(weights + i, i < stop)
            totals += values
            at += HEIGHT
        total = tl.sum(totals, 0)
        if MEAN:
            total = tl.div_rn(total, tl.maximum(stop - start, 1).to(tl.float32))
        tl.store(out + bag * WIDTH + column, total, column < WIDTH)


@jit
def _scatter(
    out: Pointer,
    inverse: Pointer,
    grad: Pointer,
    weights: Pointer,
    n: tl.int64,
    grad_stride: tl.int64,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i = span(HEIGHT)[:, None]
    row = tl.load(inverse + i, i < n, other=-1)
    if weights is not None:
        scale *= read(weights + i, i < n)
    for left in range(0, WIDTH, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        mask = (row >= 0) & (column < WIDTH)
        values = read(grad + i * grad_stride + column, mask) * scale
        tl.atomic_add(out + row * WIDTH + column, values, mask, sem="relaxed")


@jit
def _scatter_bags(
    out: Pointer,
    inverse: Pointer,
    grad: Pointer,
    offsets: Pointer,
    weights: Pointer,
    grad_stride: tl.int64,
    scale: tl.float32,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    bag = tl.program_id(0).to(tl.int64)
    start, stop = tl.load(offsets + bag), tl.load(offsets + bag + 1)
    for left in range(0, WIDTH, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        share, at = read(grad + bag * grad_stride + column, column < WIDTH) * scale, start
        if MEAN:
            share = tl.div_rn(share, tl.maximum(stop - start, 1).to(tl.float32))
        while at < stop:
            i = at + tl.arange(0, HEIGHT)[:, None]
            row, values = tl.load(inverse + i, i < stop, other=-1), tl.broadcast_to(share, HEIGHT, COLUMNS)
            if weights is not None:
                values *= read(weights + i, i < stop)
            tl.atomic_add(out + row * WIDTH + column, values, (row >= 0) & (column < WIDTH), sem="relaxed")
            at += HEIGHT


@jit
def _squared_norm(sums: Pointer, values: Pointer, n: tl.int64, BLOCK: tl.constexpr) -> None:
    i = span(BLOCK)
    if tl.program_id(0) + 1 < tl.num_programs(0):  # noqa: SIM108 - a mask on every block would forbid wide loads
        block = tl.load(values + i).to(tl.float32)
    else:
        block = read(values + i, i < n)
    wide = block.to(tl.float64)
    tl.store(sums + tl.program_id(0), tl.sum(wide * wide))
