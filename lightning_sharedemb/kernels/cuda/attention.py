"""The softmax's passes over a block of narrow rows. Each makes its logits a tile at a time, in registers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lightning_sharedemb.kernels.cuda.launch import Pointer, Tile, kernel, launch, unless_empty
from lightning_sharedemb.kernels.cuda.tiles import INTERPRETED, exp, read, rounded, to_float32
from lightning_sharedemb.kernels.softmax import LogitGradient, Samples

_MOST_ROW_BYTES = 512
_BLOCK_ELEMENTS = 1 << 25
_PROGRAMS = 1024
"""So many keep a large GPU busy. With few samples, each takes a part of the rows."""
_FLOAT16_BOOST = tl.constexpr(2.0**15)
"""The masses of a large table would underflow in float16."""


class _Tiling(NamedTuple):
    """A program holds ``held`` vectors of ``columns``, and goes through the others ``passing`` at a time."""

    held: int
    passing: int
    columns: int
    warps: int
    stages: int


def fits(hidden: Tensor) -> bool:
    return hidden.shape[1] * hidden.itemsize <= _MOST_ROW_BYTES


def block_rows(width: int) -> int:
    return max(1, _BLOCK_ELEMENTS // max(1, width))


def start_rest(hidden: Tensor, top: Tensor, count: int, with_rows: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of `softmax.merge_rests`, before any of ``count`` rows."""
    (n, width), tiling = hidden.shape, _tiling(hidden)
    parts = max(1, min(_PROGRAMS // triton.cdiv(n, tiling.held), count // (4 * tiling.passing)))
    return top.repeat(parts, 1), top.new_zeros(parts, n), top.new_zeros(parts, n, width if with_rows else 0)


def add_to_rest(rows: Tensor, samples: Samples, tops: Tensor, rests: Tensor, rest_rows: Tensor) -> None:
    (hidden, targets, bias), (parts, n), tiling = samples, tops.shape, _tiling(samples.hidden)
    share = triton.cdiv(triton.cdiv(len(rows), parts), tiling.passing) * tiling.passing
    pointers = tops, rests, unless_empty(rest_rows), hidden, rows, unless_empty(bias), targets
    arguments = *pointers, n, len(rows), share, rows.shape[1], *tiling[:3]
    launch(_attend, parts * triton.cdiv(n, tiling.held), 1, *arguments, warps=tiling.warps, stages=tiling.stages)


def add_to_gradients(
    rows: Tensor, samples: Samples, logit_gradient: LogitGradient, of_rows: Tensor | None, of_bias: Tensor | None
) -> None:
    (hidden, targets, bias), tiling = samples, _tiling(samples.hidden)
    if hidden.dtype == torch.float32:
        tiling = tiling._replace(held=tiling.passing, passing=tiling.held)
    padding = 0, -len(hidden) % tiling.passing  # so that the kernel needs no mask, and reads several numbers at once
    vectors = targets.clamp(-1, len(rows)).int(), *logit_gradient
    by_sample = [functional.pad(vector, padding) if len(vector) else None for vector in vectors]
    arguments = rows, hidden, unless_empty(bias), *by_sample, of_rows, of_bias, len(hidden), *rows.shape, *tiling[:3]
    launch(_attend_back, len(rows), tiling.held, *arguments, warps=tiling.warps, stages=tiling.stages)


def _tiling(hidden: Tensor) -> _Tiling:
    """Each spills few registers or none, and fits the 99 kB of shared memory that a program has on sm_86."""
    columns = max(16, triton.next_power_of_2(hidden.shape[1]))
    if hidden.dtype == torch.float32:
        return _Tiling(64, 32, columns, 4, 2) if columns <= 64 else _Tiling(32, 16, columns, 4, 2)
    if columns <= 128:
        return _Tiling(128, 64, columns, 8, 3)
    return _Tiling(64, 32, columns, 8, 3)


@triton.jit
def _product(left: Tile, right: Tile, total: Tile) -> Tile:
    """In float32, three products on the tensor cores are about as exact as one without them."""
    if INTERPRETED:  # which cannot multiply bfloat16
        left, right = to_float32(left), to_float32(right)
    return tl.dot(left, right, total, input_precision="tf32x3")


@triton.jit
def _vectors(matrix: Pointer, i: Tile, n: tl.int32, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(matrix + i[:, None] * WIDTH + column, (i[:, None] < n) & (column < WIDTH), other=0.0)


@kernel("rest_rows", "hidden", "rows")
def _attend(
    tops: Pointer,
    rests: Pointer,
    rest_rows: Pointer,
    hidden: Pointer,
    rows: Pointer,
    bias: Pointer,
    targets: Pointer,
    n: tl.int32,
    count: tl.int32,
    share: tl.int32,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    PASSING: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program holds some samples, and adds its part's `share` of the rows to their sums for that part."""
    part, first = tl.program_id(0) // tl.cdiv(n, HELD), tl.program_id(0) % tl.cdiv(n, HELD) * HELD
    i = first + tl.arange(0, HELD)
    own, column = part * n + i, tl.arange(0, COLUMNS)[None, :]
    is_inside = (i[:, None] < n) & (column < WIDTH)
    samples = _vectors(hidden, i, n, WIDTH, COLUMNS)
    target = tl.load(targets + i, i < n, other=-1)
    target = tl.where((target >= 0) & (target < count), target, -1).to(tl.int32)
    top, rest = tl.load(tops + own, i < n, other=0), tl.load(rests + own, i < n, other=0)
    boost: tl.constexpr = _FLOAT16_BOOST if rows.dtype.element_ty == tl.float16 else 1.0
    if rest_rows is not None:
        weighted = tl.load(rest_rows + own[:, None] * WIDTH + column, is_inside, other=0) * boost
    for start in range(part * share, tl.minimum((part + 1) * share, count), PASSING):
        j = start + tl.arange(0, PASSING)
        some = _vectors(rows, j, count, WIDTH, COLUMNS)
        logits = _product(samples, tl.trans(some), tl.zeros([HELD, PASSING], tl.float32))
        if bias is not None:
            logits += read(bias + j, j < count)[None, :]
        is_rest = (j[None, :] < count) & (j[None, :] != target[:, None])
        logits = tl.where(is_rest, to_float32(rounded(logits, rows)), -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        masses, shrinking = exp(logits - new_top[:, None]), exp(top - new_top)
        top, rest = new_top, rest * shrinking + tl.sum(masses, 1)
        if rest_rows is not None:
            weighted = _product(rounded(masses * boost, rows), some, weighted * shrinking[:, None])
    tl.store(tops + own, top, i < n)
    tl.store(rests + own, rest, i < n)
    if rest_rows is not None:
        tl.store(rest_rows + own[:, None] * WIDTH + column, weighted * (1 / boost), is_inside)


@kernel("rows", "hidden", "targets", "tops", "of_mass", "of_target", "of_all", "of_rows")
def _attend_back(
    rows: Pointer,
    hidden: Pointer,
    bias: Pointer,
    targets: Pointer,
    tops: Pointer,
    of_mass: Pointer,
    of_target: Pointer,
    of_all: Pointer,
    of_rows: Pointer,
    of_bias: Pointer,
    n: tl.int32,
    count: tl.int32,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    PASSING: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program holds some rows and goes through all samples, so it needs no atomics."""
    j = tl.program_id(0) * HELD + tl.arange(0, HELD)
    some = _vectors(rows, j, count, WIDTH, COLUMNS)
    if bias is not None:
        offsets = read(bias + j, j < count)[:, None]
    total, of_offsets = tl.zeros([HELD, COLUMNS], tl.float32), tl.zeros([HELD], tl.float32)
    for start in range(0, n, PASSING):
        i = start + tl.arange(0, PASSING)
        samples = _vectors(hidden, i, n, WIDTH, COLUMNS)
        if rows.dtype.element_ty == tl.float32:  # Only the very product of the first pass rounds as that did.
            logits = tl.trans(_product(samples, tl.trans(some), tl.zeros([PASSING, HELD], tl.float32)))
        else:
            logits = _product(some, tl.trans(samples), tl.zeros([HELD, PASSING], tl.float32))
        if bias is not None:
            logits += offsets
        masses = exp(tl.minimum(to_float32(rounded(logits, rows)) - tl.load(tops + i)[None, :], 0))
        is_target = j[:, None] == tl.load(targets + i)[None, :]
        grads = tl.where(is_target, tl.load(of_target + i)[None, :], masses * tl.load(of_mass + i)[None, :])
        if of_all is not None:
            grads += tl.load(of_all + i)[None, :]
        if of_rows is not None:
            total = _product(rounded(grads, rows), samples, total)
        if of_bias is not None:
            of_offsets += tl.sum(grads, 1)
    if of_rows is not None:
        column = tl.arange(0, COLUMNS)[None, :]
        at, is_inside = of_rows + j[:, None] * WIDTH + column, (j[:, None] < count) & (column < WIDTH)
        tl.store(at, tl.load(at, is_inside) + total, is_inside)
    if of_bias is not None:
        tl.store(of_bias + j, tl.load(of_bias + j, j < count) + of_offsets, j < count)
