"""Kernels that search and refill a cache of rows, which `kernels/caching.py` describes."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_sharedemb.base.streams import constant
from lightning_sharedemb.kernels import caching, rounding
from lightning_sharedemb.kernels.arguments import Target
from lightning_sharedemb.kernels.caching import Cache
from lightning_sharedemb.kernels.cuda.formats import scaled
from lightning_sharedemb.kernels.cuda.hashing import BLOCK
from lightning_sharedemb.kernels.cuda.launch import Pointer, Tile, kernel, launch, unless_empty
from lightning_sharedemb.kernels.cuda.tiles import bits_for, last_not_above, pointers_to, row_of, span, tile

_GOLDEN = tl.constexpr(rounding.signed(rounding.ID_STRIDE))
_MOST_USES = tl.constexpr(caching.MOST_USES)


def find_cached(cache: Cache, addresses: Tensor, bases: tuple[tuple[int, int], ...], hits: Tensor | None) -> Tensor:
    n, (sets, ways), entries = len(addresses), cache.tags.shape, len(bases)
    out, matrix = torch.empty_like(addresses), constant(bases, torch.int64, addresses.device)
    tensors = out, addresses, cache.tags, cache.is_dirty, matrix, hits
    launch(_find_cached, n, BLOCK, *tensors, n, sets, entries, bits_for(entries), cache.step, ways, BLOCK)
    return out


def refill(cache: Cache, addresses: Tensor, targets: Sequence[Target], number: int) -> None:
    n, (sets, ways), entries, width = len(addresses), cache.tags.shape, len(targets), cache.rows.shape[1]
    matrix = constant(tuple([target.pointers for target in targets]), torch.int64, addresses.device)
    tensors = (
        addresses,
        matrix,
        cache.tags,
        cache.is_dirty,
        cache.uses,
        cache.locks,
        cache.rows,
        unless_empty(cache.state),
    )
    scalars = n, sets, len(cache.uses), entries, number
    layout = cache.step, ways, width, len(cache.state), cache.state.shape[2:].numel()
    is_aligned = all(target.is_aligned for target in targets)
    launch(_refill, n, BLOCK, *tensors, *scalars, bits_for(entries), *layout, BLOCK, tile(width, 32)[1], is_aligned)


@triton.jit
def _set_of(tags: Pointer, sets: tl.int64, address: Tile, mask: Tile, WAYS: tl.constexpr):  # type: ignore[no-untyped-def]
    """The first slot of each address's set, and the tags of all its slots."""
    first = scaled(address * _GOLDEN, sets) * WAYS
    return first, tl.load(tags + first[:, None] + tl.arange(0, WAYS)[None, :], mask[:, None], other=-1)


@kernel("tags")
def _find_cached(
    out: Pointer,
    addresses: Pointer,
    tags: Pointer,
    is_dirty: Pointer,
    bases: Pointer,
    hits: Pointer,
    n: tl.int64,
    sets: tl.int64,
    entries: tl.int32,
    BITS: tl.constexpr,
    STEP: tl.constexpr,
    WAYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = span(BLOCK)
    address = tl.load(addresses + i, i < n, other=-1)
    row = row_of(address)
    first, held = _set_of(tags, sets, row, address >= 0 if hits is None else i < n, WAYS)
    way = tl.max(tl.where(held == row[:, None], tl.arange(0, WAYS)[None, :], -1), 1)
    if hits is None:
        tl.store(is_dirty + first + way, 1, way >= 0)
    else:
        tl.atomic_add(hits, tl.sum((way >= 0).to(tl.int64)), sem="relaxed")
    found = tl.load(bases + last_not_above(bases, entries, row, 2, BITS) * 2 + 1) + (first + way) * STEP
    tl.store(out + i, tl.where(way >= 0, found ^ (address >> 63), address), i < n)


@triton.jit
def _swap(
    cached: Pointer,
    slot: Tile,
    old_memory: Tile,
    old_row: Tile,
    leaves: Tile,
    new_memory: Tile,
    new_row: Tile,
    enters: Tile,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Write what a slot holds back to its row in one shard, and fill the slot from a row in another."""
    old = pointers_to(cached, old_memory[:, None], ALIGNED) + old_row[:, None] * WIDTH
    new = pointers_to(cached, new_memory[:, None], ALIGNED) + new_row[:, None] * WIDTH
    for left in range(0, WIDTH, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        own = cached + slot[:, None] * WIDTH + column
        goes, comes = leaves[:, None] & (column < WIDTH), enters[:, None] & (column < WIDTH)
        values = tl.load(new + column, comes)
        tl.store(old + column, tl.load(own, goes), goes)
        tl.debug_barrier()  # Another thread may have had the reading of a number that this one overwrites.
        tl.store(own, values, comes)


@kernel("tags", "rows", "state")
def _refill(
    addresses: Pointer,
    targets: Pointer,
    tags: Pointer,
    is_dirty: Pointer,
    uses: Pointer,
    locks: Pointer,
    rows: Pointer,
    state: Pointer,
    n: tl.int64,
    sets: tl.int64,
    counters: tl.int64,
    entries: tl.int32,
    number: tl.int32,
    BITS: tl.constexpr,
    STEP: tl.constexpr,
    WAYS: tl.constexpr,
    WIDTH: tl.constexpr,
    STATES: tl.constexpr,
    STATE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Only the address that wins a set's lock changes the set, so all that it has read of it is still true.

    Rows that share a count may race for it, which changes only what is cached.
    """
    i = span(BLOCK)
    address = tl.load(addresses + i, i < n, other=-1)
    target = targets + last_not_above(targets, entries, address, 6, BITS) * 6
    wanted = (address >= tl.load(target)) & (address < tl.load(target + 1))
    counter = uses + address // STEP % counters
    count = tl.minimum(tl.load(counter, wanted, other=0).to(tl.int32) + 1, _MOST_USES)
    first, held = _set_of(tags, sets, address, wanted, WAYS)
    is_missing = wanted & (tl.max((held == address[:, None]).to(tl.int32), 1) == 0)
    others = tl.load(uses + held // STEP % counters, is_missing[:, None] & (held >= 0), other=0).to(tl.int32)
    least = tl.min(others * WAYS + tl.arange(0, WAYS)[None, :], 1)
    tries = is_missing & (count > least // WAYS)
    enters = tries & (tl.atomic_xchg(locks + first // WAYS, number, tries, sem="relaxed") != number)
    slot = first + least % WAYS
    old = tl.load(tags + slot, enters, other=-1)
    leaves = (old >= 0) & (tl.load(is_dirty + slot, enters, other=0) != 0)
    if tl.max(enters.to(tl.int32)) > 0:
        source = targets + last_not_above(targets, entries, old, 6, BITS) * 6
        old_row, row = (old - tl.load(source)) // STEP, (address - tl.load(target)) // STEP
        _swap(
            rows, slot, tl.load(source + 2), old_row, leaves, tl.load(target + 2), row, enters, WIDTH, COLUMNS, ALIGNED
        )
        for k in tl.static_range(STATES):
            column, old_memory, memory = (
                state + k * sets * WAYS * STATE_WIDTH,
                tl.load(source + 3 + k),
                tl.load(target + 3 + k),
            )
            _swap(
                column,
                slot,
                old_memory,
                old_row,
                leaves,
                memory,
                row,
                enters,
                STATE_WIDTH,
                COLUMNS if STATE_WIDTH > 1 else 1,
                ALIGNED,
            )
    tl.debug_barrier()  # Several threads may each have read a tag or a count.
    tl.store(counter, count, wanted)
    tl.store(tags + slot, address, enters)
    tl.store(is_dirty + slot, 0, enters)
