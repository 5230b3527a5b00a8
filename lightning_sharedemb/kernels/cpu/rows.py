"""Kernels that read rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels.arguments import Bags, Check, IdRange, Pooling
from lightning_sharedemb.kernels.cpu.formats import widen
from lightning_sharedemb.kernels.cpu.ids import locate_in
from lightning_sharedemb.kernels.cpu.jit import (
    Memory,
    Real,
    cast,
    divide,
    integers,
    jit,
    lookahead,
    pointer,
    prefetch,
    row_of,
)
from lightning_sharedemb.kernels.cpu.launch import ZEROS, launch, matrix, memory, run

_AVERAGE_BLOCK = 256


class BoundReader:
    """`look_up` with its arguments worked out once, but for the ids."""

    def __init__(self, source: Tensor, ranges: tuple[IdRange, ...], dtype: torch.dtype) -> None:
        self._source, self._ranges, self._dtype, self._width = source, matrix(ranges), dtype, source.shape[1]
        self._zero, self._stored = ZEROS[dtype], (ZEROS[source.dtype], memory(source, source.dtype))

    def __call__(self, ids: Tensor, check: Check) -> tuple[Tensor, Tensor]:
        addresses, n, width = locate_in(ids, self._ranges, check), ids.numel(), self._width
        out = buffers.empty((n, width), self._dtype, buffers.CPU)
        args = self._zero, out.data_ptr(), addresses.data_ptr(), *self._stored, n, width, 1
        run(_gather, n * width, args, (out, addresses, self._source))
        return addresses, out


def look_up(
    source: Tensor, ids: Tensor, ranges: tuple[IdRange, ...], check: Check, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return BoundReader(source, ranges, dtype)(ids, check)


def gather_into(out: Tensor, source: Tensor, addresses: Tensor, step: int) -> None:
    n, width = addresses.numel(), source.shape[1]
    stored = ZEROS[source.dtype], memory(source, source.dtype)
    launch(_gather, n * width, (out,), (addresses,), *stored, n, width, step, keep=source)


def pool(source: Tensor, addresses: Tensor, bags: Bags, dtype: torch.dtype) -> tuple[Tensor, Pooling]:
    n, width = addresses.numel(), source.shape[1]
    out = buffers.empty((bags.number, width), dtype, "cpu")
    pooling = Pooling(buffers.empty((n,), torch.int64, "cpu"), buffers.empty((n,), dtype, "cpu"))
    reals, indices = (out, bags.weights, pooling.factors), (addresses, bags.bounds, pooling.bags)
    stored = ZEROS[source.dtype], memory(source, source.dtype)
    launch(_pool, n * width, reals, indices, *stored, n, bags.number, width, bags.mean, keep=source)
    return out, pooling


def average(vectors: Sequence[Tensor]) -> None:
    first, n = vectors[0], vectors[0].numel()
    others = np.array([memory(vector, first.dtype) for vector in vectors[1:]], np.int64)
    launch(_average, n * len(vectors), (first,), (), others, n)


@jit
def _gather(
    part: int,
    parts: int,
    zero: Real,
    out_at: Memory,
    addresses_at: Memory,
    stored: Real,
    source_at: Memory,
    n: int,
    width: int,
    step: int,
) -> None:
    out, source, addresses = pointer(out_at, zero), pointer(source_at, stored), integers(addresses_at)
    ahead = lookahead(width)
    for i in range(n * part // parts, n * (part + 1) // parts):
        if i + ahead < n:
            prefetch(source, divide(row_of(addresses[i + ahead]), step) * width, width)
        row = divide(row_of(addresses[i]), step) * width
        for d in range(width):
            out[i * width + d] = widen(source[row + d], zero)


@jit
def _pool(
    part: int,
    parts: int,
    zero: Real,
    out_at: Memory,
    weights_at: Memory,
    factors_at: Memory,
    addresses_at: Memory,
    bounds_at: Memory,
    bag_of_at: Memory,
    stored: Real,
    source_at: Memory,
    n: int,
    bags: int,
    width: int,
    mean: bool,
) -> None:
    out, source = pointer(out_at, zero), pointer(source_at, stored)
    weights, factors = pointer(weights_at, zero), pointer(factors_at, zero)
    addresses, bounds, bag_of = integers(addresses_at), integers(bounds_at), integers(bag_of_at)
    ahead, size = lookahead(width), n // max(bags, 1)
    for bag in range(bags * part // parts, bags * (part + 1) // parts):
        start, stop = (bounds[2 * bag], bounds[2 * bag + 1]) if bounds_at else (bag * size, (bag + 1) * size)
        target, length = bag * width, 0
        for d in range(width):
            out[target + d] = zero
        for i in range(start, stop):
            if i + ahead < n:
                prefetch(source, row_of(addresses[i + ahead]) * width, width)
            if addresses[i] >= 0:
                row, weight = addresses[i] * width, weights[i] if weights_at else cast(1, zero)
                bag_of[i], factors[i] = bag, weight
                length += 1
                for d in range(width):
                    out[target + d] += weight * widen(source[row + d], zero)
        if mean and length > 1:
            for d in range(width):
                out[target + d] /= cast(length, zero)
            for i in range(start, stop):
                factors[i] = cast(1 / length, zero)


@jit
def _average(part: int, parts: int, zero: Real, first_at: Memory, others: np.ndarray, n: int) -> None:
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
