"""Kernels that read rows, and that add up their gradients."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.kernels import buffers, reference
from lightning_sharedemb.kernels.cpu.ids import MAX_IDS, number
from lightning_sharedemb.kernels.cpu.jit import (
    Address,
    Real,
    cast,
    integers,
    jit,
    jit_reduction,
    lookahead,
    pointer,
    prefetch,
)
from lightning_sharedemb.kernels.cpu.launch import address, launch
from lightning_sharedemb.kernels.strides import with_packed_rows

_AVERAGE_BLOCK = 256
_NORM_CHUNK = 1 << 18
_SCATTER_CHUNK = 4096


def gather(source: Tensor, index: Tensor) -> Tensor:
    n, width = index.numel(), source.shape[1]
    out = buffers.empty((n, width), source.dtype, "cpu")
    launch(_gather, n * width, (out, source), (index,), n, width)
    return out


def pool(source: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool) -> Tensor:
    n, bags, width = index.numel(), offsets.numel() - 1, source.shape[1]
    out = buffers.empty((bags, width), source.dtype, "cpu")
    launch(_pool, n * width, (out, source, weights), (index, offsets), n, bags, width, mean)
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
    if out.numel():
        grad = with_packed_rows(grad)
        n, (count, width) = inverse.numel(), out.shape
        reals = (out, grad if grad.is_contiguous() else grad[0], weights)
        launch(_scatter, n * width, reals, (inverse, offsets), n, count, width, grad.stride(0), scale, mean)


def merge(pieces: Sequence[tuple[Tensor, Tensor]], limit: int) -> tuple[Tensor, Tensor]:
    values = [some.contiguous() for _, some in pieces]
    sizes, width, dtype = [some.shape[0] for some in values], values[0].shape[1], values[0].dtype
    if len(pieces) == 1 or sum(sizes) >= MAX_IDS:
        return reference.merge(pieces, limit)
    rows, inverse = number([rows for rows, _ in pieces])
    out = buffers.empty((total := rows.numel(), width), dtype, "cpu")
    sources = np.array([[address(some, dtype) for some in values], sizes])
    launch(_merge, len(inverse) * width, (out,), (), sources, inverse, total, width)
    return rows, out


def average(vectors: Sequence[Tensor]) -> None:
    first, n = vectors[0], vectors[0].numel()
    others = np.array([address(vector, first.dtype) for vector in vectors[1:]], np.int64)
    launch(_average, n * len(vectors), (first,), (), others, n)


def squared_norm(values: Tensor) -> Tensor:
    # Chunks of a fixed size make the order of additions the same on any number of threads.
    n = values.numel()
    sums = np.empty(-(-n // _NORM_CHUNK))
    launch(_squared_norm, n // 4, (values,), (), sums, n)
    return torch.scalar_tensor(sum(sums.tolist()), dtype=torch.float64, device="cpu")


@jit
def _gather(
    part: int, parts: int, zero: Real, out_at: Address, source_at: Address, index_at: Address, n: int, width: int
) -> None:
    out, source, index = pointer(out_at, zero), pointer(source_at, zero), integers(index_at)
    ahead = lookahead(width)
    for i in range(n * part // parts, n * (part + 1) // parts):
        if i + ahead < n:
            prefetch(source, index[i + ahead] * width, width)
        row = index[i] * width
        for d in range(width):
            out[i * width + d] = source[row + d]


@jit
def _pool(
    part: int,
    parts: int,
    zero: Real,
    out_at: Address,
    source_at: Address,
    weights_at: Address,
    index_at: Address,
    offsets_at: Address,
    n: int,
    bags: int,
    width: int,
    mean: bool,
) -> None:
    out, source, weights = pointer(out_at, zero), pointer(source_at, zero), pointer(weights_at, zero)
    index, offsets = integers(index_at), integers(offsets_at)
    ahead = lookahead(width)
    for bag in range(bags * part // parts, bags * (part + 1) // parts):
        start, stop, target = offsets[bag], offsets[bag + 1], bag * width
        for d in range(width):
            out[target + d] = zero
        for i in range(start, stop):
            if i + ahead < n:
                prefetch(source, index[i + ahead] * width, width)
            row, weight = index[i] * width, weights[i] if weights_at else cast(1, zero)
            for d in range(width):
                out[target + d] += weight * source[row + d]
        if mean and stop - start > 1:
            length = cast(stop - start, zero)
            for d in range(width):
                out[target + d] /= length


@jit
def _scatter(
    part: int,
    parts: int,
    zero: Real,
    out_at: Address,
    grad_at: Address,
    weights_at: Address,
    inverse_at: Address,
    offsets_at: Address,
    n: int,
    rows: int,
    width: int,
    grad_stride: int,
    scale: float,
    mean: bool,
) -> None:
    """Without offsets, each id is a bag of its own. A row's first term overwrites it, which saves zeroing it.

    A thread adds to its own rows only, so each row's additions keep their order. Threads take turns in short runs of
    rows, because frequent ids appear early and so get neighbouring rows. Each lists its share of a chunk of ids first,
    without branching: a mispredicted test per id would make two threads slower than one.
    """
    out, grad, weights = pointer(out_at, zero), pointer(grad_at, zero), pointer(weights_at, zero)
    inverse, offsets = integers(inverse_at), integers(offsets_at)
    share, written = np.empty(_SCATTER_CHUNK, np.int64), np.zeros(rows, np.bool_)
    ahead, bag = lookahead(width), 0
    for first in range(0, n, _SCATTER_CHUNK):
        count = 0
        for i in range(first, min(first + _SCATTER_CHUNK, n)):
            share[count] = i
            count += (inverse[i] >= 0) & ((inverse[i] & 1023) * parts >> 10 == part)
        for k in range(count):
            if k + ahead < count:
                prefetch(out, inverse[share[k + ahead]] * width, width)
                if parts > 1 and not offsets_at:  # One thread reads the gradient in order, which needs no hint.
                    prefetch(grad, share[k + ahead] * grad_stride, width)
            i, length = share[k], 1
            if offsets_at:
                while offsets[bag + 1] <= i:
                    bag += 1
                length = offsets[bag + 1] - offsets[bag]
            else:
                bag = i
            factor = cast(scale / length if mean else scale, zero)
            if weights_at:
                factor *= weights[i]
            row = inverse[i]
            target, source = row * width, bag * grad_stride
            if written[row]:
                for d in range(width):
                    out[target + d] += factor * grad[source + d]
            else:
                written[row] = True
                for d in range(width):
                    out[target + d] = factor * grad[source + d]


@jit
def _merge(
    part: int, parts: int, zero: Real, out_at: Address, sources: np.ndarray, inverse: np.ndarray, total: int, width: int
) -> None:
    """`sources` has a row of addresses and one of sizes. Rows are numbered as they appear: new ones come in order."""
    out, ahead = pointer(out_at, zero), lookahead(width)
    low, high = total * part // parts, total * (part + 1) // parts
    unwritten, first = low, 0
    for piece in range(sources.shape[1]):
        values, n = pointer(sources[0, piece], zero), sources[1, piece]
        for i in range(n):
            row = inverse[first + i]
            if not low <= row < high:
                continue
            if i + ahead < n:
                prefetch(out, inverse[first + i + ahead] * width, width)
                prefetch(values, (i + ahead) * width, width)
            if row == unwritten:
                unwritten += 1
                for d in range(width):
                    out[row * width + d] = values[i * width + d]
            else:
                for d in range(width):
                    out[row * width + d] += values[i * width + d]
        first += n


@jit
def _average(part: int, parts: int, zero: Real, first_at: Address, others: np.ndarray, n: int) -> None:
    """Short blocks keep every vector's stream in flight, and stay in the cache until the mean is written back."""
    first, end, share = pointer(first_at, zero), n * (part + 1) // parts, cast(1 / (len(others) + 1), zero)
    for start in range(n * part // parts, end, _AVERAGE_BLOCK):
        length = min(_AVERAGE_BLOCK, end - start)
        prefetch(first, start + _AVERAGE_BLOCK, _AVERAGE_BLOCK)
        for other_at in others:
            other = pointer(other_at, zero)
            prefetch(other, start + _AVERAGE_BLOCK, _AVERAGE_BLOCK)
            for i in range(length):
                first[start + i] += other[start + i]
        for i in range(length):
            first[start + i] *= share
        for other_at in others:
            other = pointer(other_at, zero)
            for i in range(length):
                other[start + i] = first[start + i]


@jit_reduction
def _squared_norm(part: int, parts: int, zero: Real, values_at: Address, sums: np.ndarray, n: int) -> None:
    values = pointer(values_at, zero)
    for chunk in range(part, len(sums), parts):
        start, total = chunk * _NORM_CHUNK, 0.0
        for i in range(min(n - start, _NORM_CHUNK)):
            value = cast(values[start + i], total)
            total += value * value
        sums[chunk] = total
