"""Kernels that add up gradients, and take their norms."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels import reference
from lightning_sharedemb.kernels.arguments import LARGEST_SQUARE, Check, Term
from lightning_sharedemb.kernels.cpu.hashing import unique
from lightning_sharedemb.kernels.cpu.jit import (
    Memory,
    Pointer,
    Real,
    cast,
    find_tables,
    integers,
    jit,
    jit_reduction,
    lookahead,
    pointer,
    prefetch,
)
from lightning_sharedemb.kernels.cpu.launch import launch, matrix
from lightning_sharedemb.kernels.terms import describe

_CHUNK_ROWS = 4096


def sum_rows(out: Tensor, inverse: Tensor, terms: Sequence[Term]) -> None:
    if out.numel() and inverse.numel():
        described = describe(terms)
        arguments = matrix(described.pointers), np.array(described.scales), *out.shape
        launch(_sum_rows, inverse.numel() * out.shape[1], (out,), (inverse,), *arguments, keep=described)


def coalesce(addresses: Tensor, terms: Sequence[Term], most: int) -> tuple[Tensor, Tensor]:
    found, inverse, counts = unique(addresses, 1, 0)
    count, grad = int(counts), terms[0].grad
    sums = buffers.empty((count, grad.shape[1]), grad.dtype, buffers.CPU)
    sum_rows(sums, inverse, terms)
    return found[:count], sums


def squared_norms(addresses: Tensor | None, values: Tensor, firsts: tuple[int, ...]) -> Tensor:
    # Chunks of a fixed size make the order of additions the same on any number of threads.
    n, width = values.shape
    sums = np.zeros((-(-n // _CHUNK_ROWS), len(firsts)))
    launch(_squared_norms, n * width // 4, (values,), (addresses,), sums, np.array(firsts, np.int64), n, width)
    return torch.from_numpy(sums[0] if len(sums) == 1 else sums.sum(0))


def check_sums(addresses: Tensor | None, values: Tensor, firsts: tuple[int, ...], check: Check) -> None:
    check_finite(squared_norms(addresses, values, firsts), check)


def check_finite(norms: Tensor, check: Check) -> None:
    if not all(map(math.isfinite, norms.tolist())):
        reference.check_finite(norms, check)


@jit
def _sum_rows(
    part: int,
    parts: int,
    zero: Real,
    out_at: Memory,
    inverse_at: Memory,
    terms: np.ndarray,
    scales: np.ndarray,
    rows: int,
    width: int,
) -> None:
    """A row's first gradient overwrites it, which saves zeroing it.

    A thread adds to its own rows only, so each row's additions keep their order. Threads take turns in short runs of
    rows, because frequent ids appear early and so get neighbouring rows. Each lists its share of a chunk of ids first,
    without branching: a mispredicted test per id would make two threads slower than one.
    """
    out, ahead = pointer(out_at, zero), lookahead(width)
    share, written = np.empty(_CHUNK_ROWS, np.int64), np.zeros(rows, np.bool_)
    for term in range(len(terms)):
        first_id, n, grad_at, grad_rows, grad_stride, bags_at, factors_at, first_bag = terms[term]
        inverse, grad = integers(inverse_at + 8 * first_id), pointer(grad_at, zero)
        bags, factors, scale = integers(bags_at), pointer(factors_at, zero), cast(scales[term], zero)
        for first in range(0, n, _CHUNK_ROWS):
            count = 0
            for i in range(first, min(first + _CHUNK_ROWS, n)):
                share[count] = i
                count += (inverse[i] >= 0) & ((inverse[i] & 1023) * parts >> 10 == part)
            for k in range(count):
                if k + ahead < count:
                    prefetch(out, inverse[share[k + ahead]] * width, width)
                    if not bags_at:
                        prefetch(grad, share[k + ahead] * grad_stride, width)
                i = share[k]
                source, factor = (bags[i] - first_bag, scale * factors[i]) if bags_at else (i, scale)
                if not 0 <= source < grad_rows:  # bad offsets have left this id in no bag
                    continue
                row = inverse[i]
                target, source = row * width, source * grad_stride
                if written[row]:
                    for d in range(width):
                        out[target + d] += factor * grad[source + d]
                else:
                    written[row] = True
                    for d in range(width):
                        out[target + d] = factor * grad[source + d]


@jit_reduction
def _squared_norms(
    part: int,
    parts: int,
    zero: Real,
    values_at: Memory,
    addresses_at: Memory,
    sums: np.ndarray,
    firsts: np.ndarray,
    n: int,
    width: int,
) -> None:
    values, addresses = pointer(values_at, zero), integers(addresses_at)
    tables = np.zeros(min(n, _CHUNK_ROWS), np.int64)
    for chunk in range(part, len(sums), parts):
        first, stop = chunk * _CHUNK_ROWS, min((chunk + 1) * _CHUNK_ROWS, n)
        if addresses_at:
            find_tables(tables, firsts, addresses_at + 8 * first, stop - first)
        for i in range(first, stop):
            if addresses_at and addresses[i] < 0:
                continue
            total = 0.0
            for d in range(width):
                value = cast(values[i * width + d], total)
                total += value * value
            if total > LARGEST_SQUARE and _all_finite(values, i * width, width):
                total = LARGEST_SQUARE
            sums[chunk, tables[i - first]] += total


@jit
def _all_finite(values: Pointer, start: int, n: int) -> bool:
    finite = True
    for i in range(start, start + n):
        finite &= math.isfinite(values[i])
    return finite
