"""Distinct ids from a hash table, in three launches where sorting takes more than a dozen."""

import torch
import triton.language as tl
from torch import Tensor

from lightning_sharedemb.kernels import reference
from lightning_sharedemb.kernels.cuda.launch import Pointer, jit, launch, span
from lightning_sharedemb.kernels.reference import Distinct

_BLOCK = 256


def distinct(ids: Tensor, owners: int, limit: int, skip: int | None = None) -> Distinct:
    if torch.are_deterministic_algorithms_enabled():
        return reference.distinct(ids, owners, limit, skip)
    ids, n = ids.contiguous(), ids.numel()
    if n == 0:
        return Distinct(ids.new_empty(0), ids.new_empty(0), [0] * owners)
    bits = (2 * n + 1).bit_length()
    counts = ids.new_zeros(owners + (2 << bits))  # The hash table follows the counts, so one launch clears both.
    rows, inverse = torch.empty_like(ids), torch.empty_like(ids)
    launch(_insert, n, _BLOCK, counts, inverse, ids, n, bits, -1 if skip is None else skip, owners, _BLOCK)
    launch(_number, n, _BLOCK, counts, inverse, ids, rows, n, owners, _BLOCK)
    sizes = counts[:owners].tolist()
    return Distinct(rows.resize_(sum(sizes)), inverse, sizes)


@jit
def _insert(
    counts: Pointer,
    inverse: Pointer,
    ids: Pointer,
    n: tl.int64,
    bits: tl.int32,
    skip: tl.int64,
    OWNERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Give each distinct id a slot of two entries, `id + 1` and its place in its owner's group.

    Leaves in `inverse` twice the id's slot, plus one for the occurrence that claimed it, or -1 for a skipped id.
    """
    slots, i = counts + OWNERS, span(BLOCK)
    key = tl.load(ids + i, i < n, other=0)
    kept = (i < n) & (key != skip)
    last = (tl.full([BLOCK], 1, tl.int64) << bits) - 1
    slot = (key * -0x61C8864680B583EB >> (64 - bits)) & last
    searching, claimed = kept, tl.zeros([BLOCK], tl.int1)
    while tl.max(searching.to(tl.int32)) > 0:
        # Looking first keeps frequent ids from queueing on one address. A stale zero only costs a failed swap.
        held = tl.load(slots + 2 * slot, searching, other=-1, cache_modifier=".cg")
        vacant = held == 0
        if tl.max(vacant.to(tl.int32)) > 0:
            # atomic_cas takes no mask, so the other lanes compare scattered slots with a value that none holds.
            target = slots + 2 * tl.where(vacant, slot, i & last)
            before = tl.atomic_cas(target, tl.where(vacant, 0, -1).to(tl.int64), key + 1, sem="relaxed")
            held = tl.where(vacant, before, held)
        claimed |= held == 0
        searching &= (held != 0) & (held != key + 1)
        slot = tl.where(searching, (slot + 1) & last, slot)

    owner_of, place = key % OWNERS, tl.zeros([BLOCK], tl.int64)
    for owner in range(OWNERS):
        new = (claimed & (owner_of == owner)).to(tl.int32)
        start = tl.atomic_add(counts + owner, tl.sum(new).to(tl.int64), sem="relaxed")
        place = tl.where(new > 0, start + tl.cumsum(new, 0) - 1, place)
    tl.store(slots + 2 * slot + 1, place, claimed)
    tl.store(inverse + i, tl.where(kept, 2 * slot + claimed.to(tl.int64), -1), i < n)


@jit
def _number(
    counts: Pointer,
    inverse: Pointer,
    ids: Pointer,
    rows: Pointer,
    n: tl.int64,
    OWNERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Now that the groups' sizes are known, turn places in a group into places in `rows`."""
    slots, i = counts + OWNERS, span(BLOCK)
    key, code = tl.load(ids + i, i < n, other=0), tl.load(inverse + i, i < n, other=-1)
    kept, owner_of = code >= 0, key % OWNERS
    place = tl.load(slots + (code | 1), kept, other=0)
    for owner in range(OWNERS - 1):
        place += tl.where(owner_of > owner, tl.load(counts + owner), 0)
    tl.store(rows + place, key // OWNERS, kept & ((code & 1) == 1))
    tl.store(inverse + i, place, kept)
