"""Fused optimizer steps: one pass over each touched row and its state."""

import math

from torch import Tensor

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
from lightning_sharedemb.kernels.cpu.launch import launch


def sgd(table: Tensor, rows: Tensor, grad: Tensor, *settings: float) -> None:
    launch(_sgd, grad.numel(), (table, grad), (rows,), rows.numel(), table.shape[1], *settings)


def adagrad(table: Tensor, sums: Tensor, rows: Tensor, grad: Tensor, *settings: float) -> None:
    launch(_adagrad, grad.numel(), (table, sums, grad), (rows,), rows.numel(), table.shape[1], *settings)


def rowwise_adagrad(table: Tensor, sums: Tensor, rows: Tensor, grad: Tensor, *settings: float) -> None:
    launch(_rowwise_adagrad, grad.numel(), (table, sums, grad), (rows,), rows.numel(), table.shape[1], *settings)


def adam(
    table: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor | None,
    rows: Tensor,
    grad: Tensor,
    *settings: float,
) -> None:
    reals = (table, exp_avg, exp_avg_sq, max_exp_avg_sq, grad)
    launch(_adam, grad.numel(), reals, (rows,), rows.numel(), table.shape[1], *settings)


@jit
def _gradient(grad: Real, weight: Real, weight_decay: float, sign: float) -> Real:
    g = cast(sign, grad) * grad
    return g + cast(weight_decay, grad) * weight if weight_decay else g  # An infinite weight times 0 would be NaN.


@jit
def _sgd(
    part: int,
    parts: int,
    zero: Real,
    table_at: Address,
    grad_at: Address,
    rows_at: Address,
    n: int,
    width: int,
    lr: float,
    weight_decay: float,
    sign: float,
) -> None:
    table, grad, rows = pointer(table_at, zero), pointer(grad_at, zero), integers(rows_at)
    ahead = lookahead(width)
    for i in range(n * part // parts, n * (part + 1) // parts):
        if i + ahead < n:
            prefetch(table, rows[i + ahead] * width, width)
        row = rows[i] * width
        for d in range(width):
            table[row + d] -= cast(lr, zero) * _gradient(grad[i * width + d], table[row + d], weight_decay, sign)


@jit
def _adagrad(
    part: int,
    parts: int,
    zero: Real,
    table_at: Address,
    sums_at: Address,
    grad_at: Address,
    rows_at: Address,
    n: int,
    width: int,
    lr: float,
    eps: float,
    weight_decay: float,
    sign: float,
) -> None:
    table, sums, grad, rows = pointer(table_at, zero), pointer(sums_at, zero), pointer(grad_at, zero), integers(rows_at)
    ahead = lookahead(width)
    for i in range(n * part // parts, n * (part + 1) // parts):
        if i + ahead < n:
            prefetch(table, rows[i + ahead] * width, width)
            prefetch(sums, rows[i + ahead] * width, width)
        row = rows[i] * width
        for d in range(width):
            weight = table[row + d]
            g = _gradient(grad[i * width + d], weight, weight_decay, sign)
            total = sums[row + d] + g * g
            sums[row + d] = total
            table[row + d] = weight - cast(lr, zero) * g / (math.sqrt(total) + cast(eps, zero))


@jit_reduction
def _row_squares(table: Real, grad: Real, row: int, source: int, width: int, weight_decay: float, sign: float) -> Real:
    total = cast(0, grad[source])
    for d in range(width):
        g = _gradient(grad[source + d], table[row + d], weight_decay, sign)
        total += g * g
    return total


@jit
def _rowwise_adagrad(
    part: int,
    parts: int,
    zero: Real,
    table_at: Address,
    sums_at: Address,
    grad_at: Address,
    rows_at: Address,
    n: int,
    width: int,
    lr: float,
    eps: float,
    weight_decay: float,
    sign: float,
) -> None:
    table, sums, grad, rows = pointer(table_at, zero), pointer(sums_at, zero), pointer(grad_at, zero), integers(rows_at)
    ahead = lookahead(width)
    for i in range(n * part // parts, n * (part + 1) // parts):
        if i + ahead < n:
            prefetch(table, rows[i + ahead] * width, width)
            prefetch(sums, rows[i + ahead], 1)
        row = rows[i] * width
        sums[rows[i]] += _row_squares(table, grad, row, i * width, width, weight_decay, sign) / cast(width, zero)
        rate = cast(lr, zero) / (math.sqrt(sums[rows[i]]) + cast(eps, zero))
        for d in range(width):
            table[row + d] -= rate * _gradient(grad[i * width + d], table[row + d], weight_decay, sign)


@jit
def _adam(
    part: int,
    parts: int,
    zero: Real,
    table_at: Address,
    exp_avg_at: Address,
    exp_avg_sq_at: Address,
    peak_at: Address,
    grad_at: Address,
    rows_at: Address,
    n: int,
    width: int,
    step_size: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    shrink: float,
    sign: float,
) -> None:
    table, grad, rows = pointer(table_at, zero), pointer(grad_at, zero), integers(rows_at)
    exp_avg, exp_avg_sq, peak = pointer(exp_avg_at, zero), pointer(exp_avg_sq_at, zero), pointer(peak_at, zero)
    ahead = lookahead(width)
    for i in range(n * part // parts, n * (part + 1) // parts):
        if i + ahead < n:
            prefetch(table, rows[i + ahead] * width, width)
            prefetch(exp_avg, rows[i + ahead] * width, width)
            prefetch(exp_avg_sq, rows[i + ahead] * width, width)
            if peak_at:
                prefetch(peak, rows[i + ahead] * width, width)
        row = rows[i] * width
        # Short loops over few arrays: the vectorizer gives up when it must prove too many of them disjoint.
        for d in range(width):
            g = _gradient(grad[i * width + d], table[row + d], weight_decay, sign)
            exp_avg[row + d] += (g - exp_avg[row + d]) * cast(1 - beta1, zero)
            exp_avg_sq[row + d] += (g * g - exp_avg_sq[row + d]) * cast(1 - beta2, zero)
        if peak_at:
            for d in range(width):
                v, most = exp_avg_sq[row + d], peak[row + d]
                peak[row + d] = most if most > v else v
        second = peak if peak_at else exp_avg_sq
        for d in range(width):
            step = cast(step_size, zero) * exp_avg[row + d] / (math.sqrt(second[row + d]) + cast(eps, zero))
            table[row + d] = table[row + d] * cast(shrink, zero) - step
