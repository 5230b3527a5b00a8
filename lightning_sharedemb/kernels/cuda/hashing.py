"""Unique addresses from a hash table, in which any one occurrence of an address stands for the rest.

The hash table has two to four entries for each address of the batch, so its size does not depend on the tables'.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_sharedemb.kernels import reference
from lightning_sharedemb.kernels.arguments import Unique
from lightning_sharedemb.kernels.cuda.formats import mixed, scaled
from lightning_sharedemb.kernels.cuda.launch import Pointer, Tile, kernel, launch
from lightning_sharedemb.kernels.cuda.tiles import row_of, span

BLOCK = 128
"""One address for each thread."""


def can_hash(addresses: Tensor) -> bool:
    """Entries have 32 bits, and which occurrence gets one is up to a race."""
    return 0 < len(addresses) < 1 << 30 and not torch.are_deterministic_algorithms_enabled()


def hash_bits(n: int) -> int:
    return (2 * n).bit_length()


def unique(addresses: Tensor, owners: int, last: int) -> Unique:
    n, are_pairs = len(addresses), addresses.dim() == 2
    if n == 0:
        return Unique(addresses, addresses.new_empty(0), addresses.new_zeros(owners))
    if not can_hash(addresses):
        return reference.unique(addresses, owners, last)
    bits = hash_bits(n)
    counts = addresses.new_zeros(owners + (1 << bits) // 2)  # The hash table follows, so one launch clears both.
    found, inverse, places = torch.empty_like(addresses), addresses.new_empty(n), addresses.new_empty(n)
    launch(_count, n, BLOCK, counts, inverse, places, addresses, n, bits, owners, are_pairs, BLOCK)
    launch(_place, n, BLOCK, counts, inverse, places, addresses, found, n, owners, last, are_pairs, BLOCK)
    return Unique(found, inverse, counts[:owners])


@triton.jit
def load_address(addresses: Pointer, i: Tile, mask: Tile, PAIRS: tl.constexpr):  # type: ignore[no-untyped-def]
    """The two numbers of a pair, or another address twice. They are -1 outside the `mask`."""
    if PAIRS:
        first, second = tl.load(addresses + 2 * i, mask, other=-1), tl.load(addresses + 2 * i + 1, mask, other=-1)
    else:
        first = tl.load(addresses + i, mask, other=-1)
        second = first
    return first, second


@triton.jit
def store_address(addresses: Pointer, i: Tile, first: Tile, second: Tile, mask: Tile, PAIRS: tl.constexpr) -> None:
    if PAIRS:
        tl.store(addresses + 2 * i, first, mask)
        tl.store(addresses + 2 * i + 1, second, mask)
    else:
        tl.store(addresses + i, first, mask)


@triton.jit
def hash_of_pair(table: Tile, key: Tile) -> Tile:
    """It is unrelated to the hash that gives the owner."""
    return mixed(mixed(key) + table.to(tl.uint64)).to(tl.int64)


@triton.jit
def _owner(address: Tile, key: Tile, OWNERS: tl.constexpr, PAIRS: tl.constexpr) -> Tile:
    return scaled(mixed(key), tl.full([], OWNERS, tl.int64)) if PAIRS else row_of(address) % OWNERS


@triton.jit
def representative(
    slots: Pointer, bits: tl.int32, addresses: Pointer, i: Tile, searching: Tile, PAIRS: tl.constexpr
) -> Tile:
    """For each position `i`, the one that stands for its address, or -1. `slots` holds such positions plus one."""
    address, key = load_address(addresses, i, searching, PAIRS)
    last = ((key * 0 + 1) << bits) - 1
    hashed = hash_of_pair(address, key) if PAIRS else address * -0x61C8864680B583EB
    slot, result = (hashed >> (64 - bits)) & last, key * 0 - 1
    while tl.max(searching.to(tl.int32)) > 0:
        # Looking first keeps frequent ids from queueing on one entry. A stale zero only costs a failed swap.
        held = tl.load(slots + slot, searching, other=-1, cache_modifier=".cg")
        vacant = held == 0
        if tl.max(vacant.to(tl.int32)) > 0:
            # atomic_cas takes no mask, so the other lanes compare scattered entries with a value that none holds.
            own = (i + 1).to(tl.int32)
            before = tl.atomic_cas(
                slots + tl.where(vacant, slot, i & last), tl.where(vacant, 0, -1), own, sem="relaxed"
            )
            held = tl.where(vacant, tl.where(before == 0, own, before), held)
        held_address, held_key = load_address(addresses, held.to(tl.int64) - 1, searching, PAIRS)
        found = searching & (held_address == address) & (held_key == key)
        result = tl.where(found, held - 1, result)
        searching &= ~found
        slot = (slot + 1) & last
    return result


@kernel()
def _count(
    counts: Pointer,
    inverse: Pointer,
    places: Pointer,
    addresses: Pointer,
    n: tl.int64,
    bits: tl.int32,
    OWNERS: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Leave each position's representative in `inverse`, and give each representative a place among its owner's."""
    i = span(BLOCK)
    stands_for = representative((counts + OWNERS).to(tl.pointer_type(tl.int32)), bits, addresses, i, i < n, PAIRS)
    address, key = load_address(addresses, i, i < n, PAIRS)
    owner_of, place = _owner(address, key, OWNERS, PAIRS), i * 0
    for owner in range(OWNERS):
        new = ((stands_for == i) & (owner_of == owner)).to(tl.int32)
        start = tl.atomic_add(counts + owner, tl.sum(new).to(tl.int64), sem="relaxed")
        place = tl.where(new > 0, start + tl.cumsum(new, 0) - 1, place)
    tl.store(places + i, place, stands_for == i)
    tl.store(inverse + i, stands_for, i < n)


@kernel()
def _place(
    counts: Pointer,
    inverse: Pointer,
    places: Pointer,
    addresses: Pointer,
    found: Pointer,
    n: tl.int64,
    OWNERS: tl.constexpr,
    LAST: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Now that each owner's count is known, turn places among an owner's into places in `found`."""
    i = span(BLOCK)
    address, key = load_address(addresses, i, i < n, PAIRS)
    stands_for = tl.load(inverse + i, i < n, other=-1)
    owner_of, place = _owner(address, key, OWNERS, PAIRS), tl.load(places + stands_for, i < n, other=0)
    for owner in range(OWNERS):
        is_ahead = ((owner_of > owner) | (owner_of == LAST)) & (owner != LAST)
        place += tl.where(is_ahead, tl.load(counts + owner), 0)
    store_address(found, place, address, key, stands_for == i, PAIRS)
    tl.store(inverse + i, place ^ (address >> 63), i < n)
