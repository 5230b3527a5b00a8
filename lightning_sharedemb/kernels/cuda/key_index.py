"""Kernels on the keys of keyed tables, which `kernels/key_index.py` describes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_sharedemb.base.streams import constant
from lightning_sharedemb.kernels import key_index, rounding
from lightning_sharedemb.kernels.cuda.formats import mixed, scaled
from lightning_sharedemb.kernels.cuda.hashing import BLOCK, hash_of_pair, load_address
from lightning_sharedemb.kernels.cuda.launch import Pointer, Tile, kernel, launch, unless_empty
from lightning_sharedemb.kernels.cuda.tiles import copy, pointers_to, span, tile
from lightning_sharedemb.kernels.key_index import Admission, KeyIndex

_GOLDEN = tl.constexpr(rounding.ID_STRIDE)
_LEVELS = tl.constexpr(key_index.LEVELS)


def read_keys(out: Tensor, index: KeyIndex, pairs: Tensor, copies: bool) -> Tensor:
    n, (height, width) = len(pairs), index.rows.shape
    places = pairs.new_empty(n)
    tensors = places, out, pairs, index.entries, index.clocks, index.settings, index.levels, index.rows
    launch(_read_keys, n, BLOCK, *tensors, n, len(index.entries), height, copies, width, BLOCK, tile(width, 32)[1])
    return places


def admit(index: KeyIndex, pairs: Tensor, step: Admission) -> Tensor:
    n, tables, width, device = len(pairs), len(step.bases), index.rows.shape[1], pairs.device
    places = pairs.new_empty(n)
    state = constant(tuple([(each.data_ptr(), each.shape[1:].numel()) for each in step.state]), torch.int64, device)
    of_step = constant(step.bases, torch.int64, device), unless_empty(state), unless_empty(step.fills)
    tensors = *index, places, pairs, *of_step, step.clocks, step.record
    scalars = n, len(index.entries), tables, len(step.state)
    launch(_admit, max(n, tables), BLOCK, *tensors, *scalars, width, BLOCK, tile(width, 32)[1])
    return places


def enter_keys(index: KeyIndex, entries: Tensor) -> None:
    tensors = index.entries, index.counts, index.free, index.clocks, entries
    launch(_enter_keys, len(entries), BLOCK, *tensors, len(entries), len(index.entries), BLOCK)


@triton.jit
def _find(entries: Pointer, size: tl.int64, clocks: Pointer, table: Tile, key: Tile, searching: Tile):  # type: ignore[no-untyped-def]
    """Where each search has ended, and whether at the key's entry. If not, that entry was vacant.

    An entry that another program is writing may lack its key. It is passed over, since its step is zero or a later one.
    """
    now, evicted = tl.load(clocks + 2 * table, searching, other=0), tl.load(clocks + 2 * table + 1, searching, other=0)
    slot, is_found = scaled(hash_of_pair(table, key), size), key != key
    while tl.max(searching.to(tl.int32)) > 0:
        entry = entries + slot * 4
        held, step = tl.load(entry, searching, other=0), tl.load(entry + 2, searching, other=0)
        is_own = (held == table + 1) & (tl.load(entry + 1, searching, other=0) == key)
        is_found |= is_own & (step > evicted) & (step <= now)
        searching &= (held != 0) & ~is_found
        slot = tl.where(searching, tl.where(slot + 1 < size, slot + 1, 0), slot)
    return slot, is_found


@triton.jit
def _claim(entries: Pointer, size: tl.int64, slot: Tile, table: Tile, waiting: Tile, i: Tile) -> Tile:
    """A vacant entry for each that is `waiting`, from its slot on."""
    elsewhere = i % size  # atomic_cas takes no mask, so the other lanes compare scattered entries with -1.
    while tl.max(waiting.to(tl.int32)) > 0:
        at, vacant = tl.where(waiting, slot, elsewhere), waiting.to(tl.int64) - 1
        waiting &= tl.atomic_cas(entries + at * 4, vacant, table + 1, sem="relaxed") != 0
        slot = tl.where(waiting, tl.where(slot + 1 < size, slot + 1, 0), slot)
    return slot


@triton.jit
def _write_first_values(
    out: Tile,
    settings: Pointer,
    levels: Pointer,
    table: Tile,
    key: Tile,
    mask: Tile,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`out` points to the start of each row."""
    seed = mixed(mixed(key) + tl.load(settings + table * 4 + 2, mask, other=0).to(tl.uint64))[:, None]
    own = levels + tl.load(settings + table * 4 + 3, mask, other=0)[:, None] * _LEVELS
    for left in range(0, WIDTH, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        bits = mixed(seed + (column // 4 + 1).to(tl.uint64) * _GOLDEN) >> (column % 4 * 16).to(tl.uint64)
        copy(out[:, None] + column, own + (bits.to(tl.int64) & (_LEVELS - 1)), mask[:, None] & (column < WIDTH))


@kernel("out", "rows")
def _read_keys(
    places: Pointer,
    out: Pointer,
    pairs: Pointer,
    entries: Pointer,
    clocks: Pointer,
    settings: Pointer,
    levels: Pointer,
    rows: Pointer,
    n: tl.int64,
    size: tl.int64,
    height: tl.int64,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i = span(BLOCK)
    table, key = load_address(pairs, i, i < n, True)
    slot, is_found = _find(entries, size, clocks, table, key, table >= 0)
    row = tl.load(entries + slot * 4 + 3, is_found, other=-1)
    is_first = (table >= 0) & (row < 0)
    tl.store(places + i, tl.where(is_first, height + i, row), i < n)
    if COPIES:
        for left in range(0, WIDTH, COLUMNS):
            column = left + tl.arange(0, COLUMNS)[None, :]
            own, inside = out + i[:, None] * WIDTH + column, column < WIDTH
            copy(own, rows + row[:, None] * WIDTH + column, (row >= 0)[:, None] & inside)
            tl.store(own, 0.0, ((i < n) & (table < 0))[:, None] & inside)
    if tl.max(is_first.to(tl.int32)) > 0:
        _write_first_values(out + i * WIDTH, settings, levels, table, key, is_first, WIDTH, COLUMNS)


@kernel("rows")
def _admit(
    entries: Pointer,
    counts: Pointer,
    free: Pointer,
    clocks: Pointer,
    settings: Pointer,
    levels: Pointer,
    rows: Pointer,
    places: Pointer,
    pairs: Pointer,
    bases: Pointer,
    state: Pointer,
    fills: Pointer,
    later_clocks: Pointer,
    record: Pointer,
    n: tl.int64,
    size: tl.int64,
    tables: tl.int64,
    columns: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The first items also move the clock of one table each. `state` has each column's memory and width."""
    i = span(BLOCK)
    is_clean = tl.load(record + i * 0) == 0
    steps = is_clean & (tl.load(bases + i, i < tables, other=-1) >= 0)
    now = tl.load(clocks + 2 * i, i < tables, other=0) + steps.to(tl.int64)
    evicted = tl.maximum(now - tl.load(settings + 4 * i + 1, i < tables, other=0), 0)
    tl.store(later_clocks + 2 * i, now, i < tables)
    tl.store(
        later_clocks + 2 * i + 1, tl.where(steps, evicted, tl.load(clocks + 2 * i + 1, i < tables, other=0)), i < tables
    )

    table, key = load_address(pairs, i, i < n, True)
    base = tl.load(bases + table, table >= 0, other=-1)
    wanted = is_clean & (base >= 0)
    slot, is_found = _find(entries, size, clocks, table, key, wanted)
    row = tl.load(entries + slot * 4 + 3, is_found, other=-1)
    enters = wanted & ~is_found
    is_new = wanted & (row < 0) & (-1 - row >= tl.load(settings + table * 4, wanted, other=0))
    row = tl.where(row < 0, row - 1, row)
    if tl.max((enters | is_new).to(tl.int32)) > 0:
        slot = _claim(entries, size, slot, table, enters, i)
        tl.atomic_add(counts + 1, tl.sum(enters.to(tl.int64)), sem="relaxed")
        start = tl.atomic_add(counts + 2, tl.sum(is_new.to(tl.int64)), sem="relaxed")
        row = tl.where(is_new, tl.load(free + start + tl.cumsum(is_new.to(tl.int32), 0) - 1, is_new, other=0), row)
        _write_first_values(rows + row * WIDTH, settings, levels, table, key, is_new, WIDTH, COLUMNS)
        if state is not None:
            _fill_state(state, fills, columns, table, row, is_new, COLUMNS)
    tl.store(entries + slot * 4 + 1, key, enters)
    tl.store(entries + slot * 4 + 2, tl.load(clocks + 2 * table, wanted, other=0) + 1, wanted)
    tl.store(entries + slot * 4 + 3, row, wanted)
    tl.store(places + i, tl.where(wanted & (row >= 0), base + row, -1), i < n)


@triton.jit
def _fill_state(
    state: Pointer, fills: Pointer, columns: tl.int32, table: Tile, row: Tile, mask: Tile, COLUMNS: tl.constexpr
) -> None:
    k = columns * 0
    while k < columns:
        width = tl.load(state + 2 * k + 1)
        start = pointers_to(fills, tl.load(state + 2 * k), False) + row[:, None] * width
        fill, left = tl.load(fills + table * columns + k, mask)[:, None], width * 0
        while left < width:
            column = left + tl.arange(0, COLUMNS)[None, :]
            tl.store(start + column, fill, mask[:, None] & (column < width))
            left += COLUMNS
        k += 1


@kernel()
def _enter_keys(
    entries: Pointer,
    counts: Pointer,
    free: Pointer,
    clocks: Pointer,
    given: Pointer,
    n: tl.int64,
    size: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    i = span(BLOCK)
    table, key = tl.load(given + 4 * i, i < n, other=0) - 1, tl.load(given + 4 * i + 1, i < n, other=0)
    step, row = tl.load(given + 4 * i + 2, i < n, other=0), tl.load(given + 4 * i + 3, i < n, other=0)
    is_live = (table >= 0) & (step > tl.load(clocks + 2 * table + 1, table >= 0, other=0))
    entry = entries + 4 * _claim(entries, size, scaled(hash_of_pair(table, key), size), table, is_live, i)
    tl.store(entry + 1, key, is_live)
    tl.store(entry + 2, step, is_live)
    tl.store(entry + 3, row, is_live)
    tl.atomic_add(counts, tl.sum(is_live.to(tl.int64)), sem="relaxed")
    is_freed = (table >= 0) & ~is_live & (row >= 0)
    end = tl.atomic_add(counts + 2, -tl.sum(is_freed.to(tl.int64)), sem="relaxed")
    tl.store(free + end - tl.cumsum(is_freed.to(tl.int32), 0), row, is_freed)
