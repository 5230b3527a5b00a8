"""Fused optimizer steps, one launch each. Roots and quotients are correctly rounded, unlike Triton's defaults."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lightning_sharedemb.kernels.cuda.launch import Block, Pointer, jit, launch, read, span, tile


def sgd(table: Tensor, rows: Tensor, grad: Tensor, *settings: float) -> None:
    _update(_sgd, table, rows, grad, *settings)


def adagrad(table: Tensor, sums: Tensor, rows: Tensor, grad: Tensor, *settings: float) -> None:
    _update(_adagrad, table, rows, grad, sums, *settings)


def rowwise_adagrad(table: Tensor, sums: Tensor, rows: Tensor, grad: Tensor, *settings: float) -> None:
    _update(_rowwise_adagrad, table, rows, grad, sums, *settings)


def adam(
    table: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor | None,
    rows: Tensor,
    grad: Tensor,
    step_size: float,
    beta1: float,
    beta2: float,
    *settings: float,
) -> None:
    # Scalars reach the kernel as float32, where 1 - beta would lose most of its digits.
    _update(_adam, table, rows, grad, exp_avg, exp_avg_sq, max_exp_avg_sq, step_size, 1 - beta1, 1 - beta2, *settings)


def _update(kernel: Any, table: Tensor, rows: Tensor, grad: Tensor, *args: object) -> None:
    n, width = grad.shape
    height, columns = tile(width)
    launch(kernel, n, height, table, rows, grad.contiguous(), n, *args, width, height, columns)


@triton.jit
def _locate(
    rows: Pointer, n: tl.int64, left: tl.int64, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """A tile's offsets in the table and in the gradient, and its mask."""
    i, column = span(HEIGHT)[:, None], left + tl.arange(0, COLUMNS)[None, :]
    return tl.load(rows + i, i < n, other=0) * WIDTH + column, i * WIDTH + column, (i < n) & (column < WIDTH)


@triton.jit
def _weight_and_gradient(
    weights: Block, grads: Block, mask: Block, weight_decay: tl.float32, sign: tl.float32
) -> tl.tuple:
    weight, g = read(weights, mask), sign * read(grads, mask)
    return weight, tl.where(weight_decay != 0, g + weight_decay * weight, g)  # An infinite weight times 0 is NaN.


@jit
def _sgd(
    table: Pointer,
    rows: Pointer,
    grad: Pointer,
    n: tl.int64,
    lr: tl.float32,
    weight_decay: tl.float32,
    sign: tl.float32,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    for left in range(0, WIDTH, COLUMNS):
        at, source, mask = _locate(rows, n, left, WIDTH, HEIGHT, COLUMNS)
        weight, g = _weight_and_gradient(table + at, grad + source, mask, weight_decay, sign)
        tl.store(table + at, weight - lr * g, mask)


@jit
def _adagrad(
    table: Pointer,
    rows: Pointer,
    grad: Pointer,
    n: tl.int64,
    sums: Pointer,
    lr: tl.float32,
    eps: tl.float32,
    weight_decay: tl.float32,
    sign: tl.float32,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    for left in range(0, WIDTH, COLUMNS):
        at, source, mask = _locate(rows, n, left, WIDTH, HEIGHT, COLUMNS)
        weight, g = _weight_and_gradient(table + at, grad + source, mask, weight_decay, sign)
        total = read(sums + at, mask) + g * g
        tl.store(sums + at, total, mask)
        tl.store(table + at, weight - lr * tl.div_rn(g, tl.sqrt_rn(total) + eps), mask)


@jit
def _rowwise_adagrad(
    table: Pointer,
    rows: Pointer,
    grad: Pointer,
    n: tl.int64,
    sums: Pointer,
    lr: tl.float32,
    eps: tl.float32,
    weight_decay: tl.float32,
    sign: tl.float32,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i = span(HEIGHT)
    row, squares = tl.load(rows + i, i < n, other=0), tl.zeros([HEIGHT, COLUMNS], tl.float32)
    for left in range(0, WIDTH, COLUMNS):
        at, source, mask = _locate(rows, n, left, WIDTH, HEIGHT, COLUMNS)
        weight, g = _weight_and_gradient(table + at, grad + source, mask, weight_decay, sign)
        squares += g * g
    total = read(sums + row, i < n) + tl.div_rn(tl.sum(squares, 1), tl.full([HEIGHT], WIDTH, tl.float32))
    root = tl.sqrt_rn(total)[:, None] + eps
    for left in range(0, WIDTH, COLUMNS):
        at, source, mask = _locate(rows, n, left, WIDTH, HEIGHT, COLUMNS)
        weight, g = _weight_and_gradient(table + at, grad + source, mask, weight_decay, sign)
        tl.store(table + at, weight - lr * tl.div_rn(g, root), mask)
    tl.debug_barrier()  # Several warps read each sum, and all must have done so before one overwrites it.
    tl.store(sums + row, total, i < n)


@jit
def _adam(
    table: Pointer,
    rows: Pointer,
    grad: Pointer,
    n: tl.int64,
    exp_avg: Pointer,
    exp_avg_sq: Pointer,
    peak: Pointer,
    step_size: tl.float32,
    rate1: tl.float32,
    rate2: tl.float32,
    eps: tl.float32,
    weight_decay: tl.float32,
    shrink: tl.float32,
    sign: tl.float32,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    for left in range(0, WIDTH, COLUMNS):
        at, source, mask = _locate(rows, n, left, WIDTH, HEIGHT, COLUMNS)
        weight, g = _weight_and_gradient(table + at, grad + source, mask, weight_decay, sign)
        m, v = read(exp_avg + at, mask), read(exp_avg_sq + at, mask)
        m, v = m + (g - m) * rate1, v + (g * g - v) * rate2
        tl.store(exp_avg + at, m, mask)
        tl.store(exp_avg_sq + at, v, mask)
        if peak is not None:
            v = tl.maximum(v, read(peak + at, mask), propagate_nan=tl.PropagateNan.ALL)
            tl.store(peak + at, v, mask)
        tl.store(table + at, weight * shrink - step_size * tl.div_rn(m, tl.sqrt_rn(v) + eps), mask)
