"""Fused optimizer steps, in one launch for all tables. Roots and quotients are correctly rounded."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_sharedemb.base.streams import constant
from lightning_sharedemb.kernels.arguments import Formula, Rounding, Targets
from lightning_sharedemb.kernels.cuda.formats import narrow, row_seed, saturated
from lightning_sharedemb.kernels.cuda.launch import Pointer, Tile, kernel, launch
from lightning_sharedemb.kernels.cuda.tiles import bits_for, last_not_above, pointers_to, read, span, tile

_SGD, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM, _AMSGRAD, _MOMENTUM, _NESTEROV = (
    tl.constexpr(int(formula)) for formula in Formula
)


def update(
    formula: Formula,
    addresses: Tensor,
    grad: Tensor,
    targets: Targets,
    record: Tensor,
    rounding: Rounding | None,
    places: Tensor | None,
) -> None:
    n, width = len(addresses), grad.shape[1]
    entries = len(targets)
    device = grad.device
    pointers = constant(tuple([target.pointers for target, _ in targets]), torch.int64, device)
    first, common = targets[0]
    all_rates = tuple([rates for _, rates in targets])
    rates = None if all_rates.count(common) == entries else constant(all_rates, torch.float32, device)
    height, columns = tile(width)
    rows = first.rows
    if rounding is None:
        like_state = rows
        salts = keys = overflow = None
        id_step = 0
    else:
        like_state = grad
        keys, overflow = rounding.keys, rounding.overflow
        id_step = rounding.id_step
        by_target = tuple([(rounding.salts[t], rounding.first_ids[t]) for t in range(entries)])
        salts = constant(by_target, torch.int64, device)
    tensors = addresses, places, grad, rows, like_state, pointers, rates, record, salts, keys, overflow
    aligned = all(target.is_aligned for target, _ in targets)
    constants = int(formula), bits_for(entries), first.step, rows.stride(0), width, height, columns, aligned
    launch(_update, n, height, *tensors, id_step, n, entries, *map(float, common), *constants)


@triton.jit
def _gradient(grad: Tile, weight: Tile, decay: Tile, sign: Tile) -> Tile:
    g = grad * sign
    return tl.where(decay != 0, g + decay * weight, g)  # An infinite weight times 0 is NaN.


@kernel("grads")
def _update(
    addresses: Pointer,
    places: Pointer,
    grads: Pointer,
    like_rows: Pointer,
    like_state: Pointer,
    targets: Pointer,
    all_rates: Pointer,
    record: Pointer,
    salts: Pointer,
    keys: Pointer,
    overflow: Pointer,
    id_step: tl.int64,
    n: tl.int64,
    entries: tl.int32,
    lr: tl.float32,
    decay: tl.float32,
    sign: tl.float32,
    eps: tl.float32,
    rate1: tl.float32,
    rate2: tl.float32,
    shrink: tl.float32,
    FORMULA: tl.constexpr,
    BITS: tl.constexpr,
    STEP: tl.constexpr,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Rates that all targets share come as scalars, so that a change of them needs no copy to the device.

    For rows that are rounded stochastically, `salts` has each target's salt and first id. A shard's rows lie `PITCH`
    numbers apart, and their addresses `STEP`.
    """
    i = span(HEIGHT)[:, None]
    address = tl.load(addresses + i, i < n, other=-1)
    table = last_not_above(targets, entries, address, 6, BITS)
    target = targets + table * 6
    row = (address - tl.load(target)) // STEP
    wanted = (address >= tl.load(target)) & (address < tl.load(target + 1)) & (tl.load(record + i * 0) == 0)
    weights = pointers_to(like_rows, tl.load(target + 2), ALIGNED)
    state = pointers_to(like_state, tl.load(target + 3), ALIGNED)
    place = i if places is None else tl.load(places + i, i < n, other=-1)
    if all_rates is not None:
        rates = all_rates + table * 7
        lr, decay, sign, eps = tl.load(rates), tl.load(rates + 1), tl.load(rates + 2), tl.load(rates + 3)
        rate1, rate2, shrink = tl.load(rates + 4), tl.load(rates + 5), tl.load(rates + 6)
    if salts is not None:
        row_id = tl.load(salts + table * 2 + 1) + row * id_step
        if keys is not None:
            row_id = tl.load(keys + i, i < n, other=0)
        seed = row_seed(tl.load(salts + table * 2), row_id)

    if FORMULA == _ROWWISE_ADAGRAD:
        squares = tl.zeros([HEIGHT, COLUMNS], tl.float32)
        for left in range(0, WIDTH, COLUMNS):
            column = left + tl.arange(0, COLUMNS)[None, :]
            mask = wanted & (column < WIDTH)
            grad = read(grads + place * WIDTH + column, mask & (place >= 0))
            g = _gradient(grad, read(weights + row * PITCH + column, mask), decay, sign)
            squares += g * g
        mean = tl.div_rn(tl.sum(squares, 1)[:, None], tl.full([HEIGHT, 1], WIDTH, tl.float32))
        row_sum = read(state + row, wanted) + mean

    for left in range(0, WIDTH, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        at, mask = row * WIDTH + column, wanted & (column < WIDTH)
        stored = weights + row * PITCH + column
        weight = read(stored, mask)
        g = _gradient(read(grads + place * WIDTH + column, mask & (place >= 0)), weight, decay, sign)
        if FORMULA == _SGD:
            change = g
        elif FORMULA == _ADAGRAD:
            total = read(state + at, mask) + g * g
            tl.store(state + at, total, mask)
            change = tl.div_rn(g, tl.sqrt_rn(total) + eps)
        elif FORMULA == _ROWWISE_ADAGRAD:
            change = tl.div_rn(g, tl.sqrt_rn(row_sum) + eps)
        elif FORMULA >= _MOMENTUM:
            change = read(state + at, mask) * rate1 + g
            tl.store(state + at, change, mask)
            if FORMULA == _NESTEROV:
                change = g + change * rate1
        else:
            second = pointers_to(like_state, tl.load(target + 4), ALIGNED) + at
            m, v = read(state + at, mask), read(second, mask)
            m, v = m + (g - m) * rate1, v + (g * g - v) * rate2
            tl.store(state + at, m, mask)
            tl.store(second, v, mask)
            if FORMULA == _AMSGRAD:
                peak = pointers_to(like_state, tl.load(target + 5), ALIGNED) + at
                v = tl.maximum(v, read(peak, mask), propagate_nan=tl.PropagateNan.ALL)
                tl.store(peak, v, mask)
            weight, change = weight * shrink, tl.div_rn(m, tl.sqrt_rn(v) + eps)
        stepped = weight - change * lr
        if overflow is not None:
            stepped, is_beyond = saturated(stepped, like_rows)
            tl.store(overflow + at * 0, address + column * 0, mask & is_beyond)
        if salts is not None:
            tl.store(stored, narrow(stepped, like_rows, seed, column), mask)
        else:
            tl.store(stored, stepped, mask)

    if FORMULA == _ROWWISE_ADAGRAD:
        tl.debug_barrier()  # Several warps read each sum, and all must have done so before one overwrites it.
        tl.store(state + row, row_sum, wanted)
