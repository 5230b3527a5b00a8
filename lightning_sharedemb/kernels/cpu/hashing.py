"""Unique addresses from a hash table, on one thread.

numba's disk cache only notices changes to a kernel's own file: after editing `keys.py`, delete `__pycache__`.
"""

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels import reference
from lightning_sharedemb.kernels.arguments import Unique
from lightning_sharedemb.kernels.cpu.jit import Memory, divide, integers, jit, pointer, prefetch, row_of
from lightning_sharedemb.kernels.cpu.keys import owners as owners_of_keys
from lightning_sharedemb.kernels.cpu.launch import memory

MAX_ADDRESSES = 1 << 31  # The hash table's entries have 32 bits, so that more of it stays in the cache.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_TABLE_STRIDE = np.uint64(0xBF58476D1CE4E5B9)
_HASH_AHEAD = 16


def unique(addresses: Tensor, owners: int, last: int) -> Unique:
    n = len(addresses)
    if n >= MAX_ADDRESSES:
        return reference.unique(addresses, owners, last)
    found, inverse = buffers.empty(addresses.shape, torch.int64, "cpu"), buffers.empty((n,), torch.int64, "cpu")
    if addresses.dim() == 1:
        counts = _unique(found.data_ptr(), inverse.data_ptr(), memory(addresses), n, owners, last)
    else:
        counts = _unique_pairs(found.numpy(), inverse.numpy(), addresses.numpy(), owners, last)
    return Unique(found, inverse, torch.from_numpy(counts))


@jit
def _hash_table(n: int) -> tuple[np.ndarray, np.uint64, np.uint64]:
    """Vacant slots for `n` addresses, the mask that wraps a position around, and the shift from a hash to one."""
    bits = 1
    while 1 << bits <= 2 * n:
        bits += 1
    return np.full(1 << bits, -1, np.int32), np.uint64((1 << bits) - 1), np.uint64(64 - bits)


@jit
def _unique(found_at: Memory, inverse_at: Memory, keys_at: Memory, n: int, owners: int, last: int) -> np.ndarray:
    total = _number(found_at, inverse_at, keys_at, n)
    if owners == 1:
        return np.full(1, total)
    found, owner_of = integers(found_at), np.empty(total, np.uint32)
    for k in range(total):
        owner_of[k] = row_of(found[k]) - owners * divide(row_of(found[k]), owners)
    return _group_by_owner(found_at, inverse_at, n, owner_of, owners, last)


@jit
def _unique_pairs(found: np.ndarray, inverse: np.ndarray, pairs: np.ndarray, owners: int, last: int) -> np.ndarray:
    n, total = len(pairs), 0
    slots, mask, shift = _hash_table(n)
    for i in range(n):
        table, key = pairs[i, 0], pairs[i, 1]
        at = (np.uint64(key) + np.uint64(table) * _TABLE_STRIDE) * _GOLDEN >> shift
        while slots[at] >= 0 and (found[slots[at], 1] != key or found[slots[at], 0] != table):
            at = (at + np.uint64(1)) & mask
        if slots[at] < 0:
            slots[at], found[total, 0], found[total, 1] = total, table, key
            total += 1
        inverse[i] = slots[at] ^ (table >> 63)
    if owners == 1:
        return np.full(1, total)
    unsorted, order = found[:total].copy(), np.arange(total)
    owner_of = owners_of_keys(found[:total, 1].copy(), owners).astype(np.uint32)
    counts = _group_by_owner(np.int64(order.ctypes.data), np.int64(inverse.ctypes.data), n, owner_of, owners, last)
    for k in range(total):
        found[k, 0], found[k, 1] = unsorted[order[k], 0], unsorted[order[k], 1]
    return counts


@jit
def _number(found_at: Memory, inverse_at: Memory, keys_at: Memory, n: int) -> int:
    """Number the unique keys in order of appearance, with a linearly probed hash table. Return how many there are.

    A negative key gets the complement of its number, as padding does.
    """
    found, inverse, keys = integers(found_at), integers(inverse_at), integers(keys_at)
    table, mask, shift = _hash_table(n)
    slots, total = pointer(np.int64(table.ctypes.data), np.int32(0)), 0
    for i in range(n):
        if i + _HASH_AHEAD < n:
            prefetch(slots, int(np.uint64(keys[i + _HASH_AHEAD]) * _GOLDEN >> shift), 1)
        key = keys[i]
        at = np.uint64(key) * _GOLDEN >> shift
        while table[at] >= 0 and found[table[at]] != key:
            at = (at + np.uint64(1)) & mask
        if table[at] < 0:
            table[at], found[total] = total, key
            total += 1
        inverse[i] = table[at] ^ (key >> 63)
    return total


@jit
def _group_by_owner(
    found_at: Memory, inverse_at: Memory, n: int, places: np.ndarray, owners: int, last: int
) -> np.ndarray:
    """Counting-sort `found` by the owners in `places`, with `last` at the end. Renumber `inverse`. Return the counts.

    It overwrites `places`.
    """
    found, inverse, total = integers(found_at), integers(inverse_at), len(places)
    unsorted, counts = np.empty(total, np.int64), np.zeros(owners, np.int64)
    for k in range(total):
        unsorted[k] = found[k]
        counts[places[k]] += 1
    cursors = np.cumsum(counts) - counts
    cursors[last + 1 :] -= counts[last]
    cursors[last] = total - counts[last]
    for k in range(total):
        place = cursors[places[k]]
        cursors[places[k]] = place + 1
        found[place], places[k] = unsorted[k], place
    for i in range(n):
        inverse[i] = np.int64(places[np.uint64(row_of(inverse[i]))]) ^ (inverse[i] >> 63)
    return counts
