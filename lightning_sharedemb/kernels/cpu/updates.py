"""Fused optimizer steps: one pass over each touched row and its state, for all tables of a group."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.kernels.arguments import Formula, Rounding, Targets
from lightning_sharedemb.kernels.cpu.formats import round_row, widen
from lightning_sharedemb.kernels.cpu.jit import (
    PAGE_BURST,
    Memory,
    Pointer,
    Real,
    cast,
    divide,
    find_page,
    find_tables,
    integers,
    jit,
    jit_reduction,
    lookahead,
    pointer,
    prefetch,
)
from lightning_sharedemb.kernels.cpu.launch import ZEROS, launch, matrix, memory

_SGD, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM, _AMSGRAD, _MOMENTUM, _NESTEROV = map(int, Formula)
_LARGEST = {dtype: torch.finfo(dtype).max for dtype in ZEROS}
_CHUNK_ROWS = 4096


def update(
    formula: Formula,
    addresses: Tensor,
    grad: Tensor,
    targets: Targets,
    record: Tensor,
    rounding: Rounding | None,
    places: Tensor | None,
) -> None:
    pointers = matrix([target.pointers for target, _ in targets])
    rates = matrix([rates for _, rates in targets], np.float64)
    first, _ = targets[0]
    rows = first.rows
    memory(first.sample, grad.dtype if rounding is None else rows.dtype)  # only to refuse rows that it would misread
    n, width = addresses.numel(), grad.shape[1]
    keys = salts = overflow = None
    if rounding is not None:
        keys, overflow = rounding.keys, rounding.overflow
        salts = matrix([(rounding.salts[t], rounding.first_ids[t], rounding.id_step) for t in range(len(targets))])
    arguments = (
        ZEROS[rows.dtype],
        int(formula),
        pointers,
        rates,
        salts,
        n,
        width,
        rows.stride(0),
        first.step,
        grad.itemsize,
        _LARGEST[rows.dtype],
    )
    launch(_update, n * width, (grad,), (addresses, places, record, keys, overflow), *arguments, keep=targets)


@jit
def _update(
    part: int,
    parts: int,
    zero: Real,
    grad_at: Memory,
    addresses_at: Memory,
    places_at: Memory,
    record_at: Memory,
    keys_at: Memory,
    overflow_at: Memory,
    stored: Real,
    formula: int,
    targets: np.ndarray,
    rates: np.ndarray,
    salts: np.ndarray | None,
    n: int,
    width: int,
    pitch: int,
    step: int,
    itemsize: int,
    largest: float,
) -> None:
    """The rows of a chunk are found first, so that they can be fetched ahead of their turn.

    A shard's rows lie `pitch` numbers apart, and their addresses `step`.

    For 16-bit rows, `salts` has each target's salt, first id and id step, and the formula works on a wide copy of the
    row. Where it is None, numba compiles none of that.
    """
    if integers(record_at)[0]:
        return
    addresses, ahead, stop = integers(addresses_at), lookahead(width), n * (part + 1) // parts
    state_width = 1 if formula == _ROWWISE_ADAGRAD else width
    widths = width, pitch, state_width
    stored_itemsize, columns = itemsize if salts is None else 2, np.count_nonzero(targets[0, 3:])
    found, tables, firsts = np.empty((_CHUNK_ROWS, 3), np.int64), np.empty(_CHUNK_ROWS, np.int64), targets[:, 0].copy()
    places, zeros = integers(places_at), np.full(width, zero)
    if salts is not None:
        wide_row = np.full(width, zero)
    for first in range(n * part // parts, stop, _CHUNK_ROWS):
        count = 0
        find_tables(tables, firsts, addresses_at + 8 * first, min(_CHUNK_ROWS, stop - first))
        for i in range(first, min(first + _CHUNK_ROWS, stop)):
            table = tables[i - first]
            found[count, 0], found[count, 1], found[count, 2] = i, table, divide(addresses[i] - targets[table, 0], step)
            count += (targets[table, 0] <= addresses[i]) & (addresses[i] < targets[table, 1])
        for k in range(count):
            if k % PAGE_BURST == 0:
                for later in range(k + ahead, min(k + ahead + PAGE_BURST, count)):
                    table, row = np.uint64(found[np.uint64(later), 1]), found[np.uint64(later), 2]
                    find_page(targets[table, 2] + row * pitch * stored_itemsize)
                    for column in range(3, 3 + columns):
                        find_page(targets[table, np.uint64(column)] + row * state_width * itemsize)
            if k + ahead < count:
                _prefetch_row(targets, found[k + ahead, 1], found[k + ahead, 2], widths, stored, zero)
            i, table, row = found[k, 0], found[k, 1], found[k, 2]
            place = places[i] if places_at else i
            grad = pointer(grad_at + place * width * itemsize if place >= 0 else np.int64(zeros.ctypes.data), zero)
            if salts is None:
                weight = pointer(targets[table, 2] + row * pitch * itemsize, zero)
            else:
                weight = pointer(wide_row.ctypes.data, zero)
                narrow_row = pointer(targets[table, 2] + row * pitch * stored_itemsize, stored)
                for d in range(width):
                    weight[d] = widen(narrow_row[d], zero)
            skipped = row * state_width * itemsize
            state = pointer(targets[table, 3] + skipped, zero)
            lr, decay = cast(rates[table, 0], zero), cast(rates[table, 1], zero)
            sign, eps = cast(rates[table, 2], zero), cast(rates[table, 3], zero)
            if formula == _SGD:
                for d in range(width):
                    weight[d] -= lr * _gradient(grad[d], weight[d], decay, sign)
            elif formula == _ADAGRAD:
                for d in range(width):
                    g = _gradient(grad[d], weight[d], decay, sign)
                    total = state[d] + g * g
                    state[d] = total
                    weight[d] -= lr * g / (math.sqrt(total) + eps)
            elif formula == _ROWWISE_ADAGRAD:
                state[0] += _sum_of_squares(grad, weight, width, decay, sign) / cast(width, zero)
                rate = lr / (math.sqrt(state[0]) + eps)
                for d in range(width):
                    weight[d] -= rate * _gradient(grad[d], weight[d], decay, sign)
            elif formula in (_MOMENTUM, _NESTEROV):
                momentum = cast(rates[table, 4], zero)
                for d in range(width):
                    g = _gradient(grad[d], weight[d], decay, sign)
                    buffer = state[d] * momentum + g
                    state[d] = buffer
                    weight[d] -= lr * (buffer if formula == _MOMENTUM else g + momentum * buffer)
            else:
                second = pointer(targets[table, 4] + skipped, zero)
                rate1, rate2 = cast(rates[table, 4], zero), cast(rates[table, 5], zero)
                shrink = cast(rates[table, 6], zero)
                # Short loops over few arrays: the vectorizer gives up when it must prove too many of them disjoint.
                for d in range(width):
                    g = _gradient(grad[d], weight[d], decay, sign)
                    state[d] += (g - state[d]) * rate1
                    second[d] += (g * g - second[d]) * rate2
                if formula == _AMSGRAD:
                    peak = pointer(targets[table, 5] + skipped, zero)
                    for d in range(width):
                        peak[d] = peak[d] if peak[d] > second[d] else second[d]
                    second = peak
                for d in range(width):
                    weight[d] = weight[d] * shrink - lr * state[d] / (math.sqrt(second[d]) + eps)
            if salts is not None:
                if overflow_at and _saturate(weight, width, cast(largest, zero)):
                    integers(overflow_at)[0] = addresses[i]
                row_id = integers(keys_at)[i] if keys_at else salts[table, 1] + row * salts[table, 2]
                round_row(narrow_row, weight, width, salts[table, 0], row_id)


@jit
def _saturate(weight: Pointer, width: int, largest: Real) -> bool:
    """Clamp the finite values, and return whether any has changed. The first loop has no branch, so it vectorizes."""
    beyond = np.int32(0)
    for d in range(width):
        beyond = np.int32(beyond + (abs(weight[d]) > largest))
    has_changed = False
    for d in range(width if beyond else 0):
        if largest < abs(weight[d]) < np.inf:
            weight[d] = largest if weight[d] > 0 else -largest
            has_changed = True
    return has_changed


@jit
def _prefetch_row(
    targets: np.ndarray, table: int, row: int, widths: tuple[int, int, int], stored: Real, zero: Real
) -> None:
    width, pitch, state_width = widths
    prefetch(pointer(targets[table, 2], stored), row * pitch, width)
    for column in range(3, 6):
        if targets[table, column]:
            prefetch(pointer(targets[table, column], zero), row * state_width, state_width)


@jit
def _gradient(grad: Real, weight: Real, decay: Real, sign: Real) -> Real:
    return sign * grad + decay * weight if decay else sign * grad  # An infinite weight times 0 would be NaN.


@jit_reduction
def _sum_of_squares(grad: Pointer, weight: Pointer, width: int, decay: Real, sign: Real) -> Real:
    total = cast(0, sign)
    for d in range(width):
        g = _gradient(grad[d], weight[d], decay, sign)
        total += g * g
    return total
