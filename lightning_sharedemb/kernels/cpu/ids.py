"""Kernels on ids and addresses alone. They move a small fraction of the bytes that rows do, and run on one thread.

numba's disk cache only notices changes to a kernel's own file: after editing this one, delete `__pycache__`.
"""

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels import reference
from lightning_sharedemb.kernels.arguments import BagRange, Check, IdRange, Unique
from lightning_sharedemb.kernels.cpu.jit import Memory, divide, integers, jit, pointer, prefetch, report, row_of
from lightning_sharedemb.kernels.cpu.launch import matrix, memory

MAX_ADDRESSES = 1 << 31  # The hash table's entries have 32 bits, so that more of it stays in the cache.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HASH_AHEAD = 16


def locate(ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
    return locate_in(ids, matrix(ranges), check)


def locate_in(ids: Tensor, ranges: np.ndarray, check: Check) -> Tensor:
    n = ids.numel()
    out = buffers.empty((n,), torch.int64, buffers.CPU)
    _locate(out.data_ptr(), memory(ids), n, ranges, memory(check.record), check.number)
    return out


def bound_bags(addresses: Tensor, offsets: Tensor, ranges: tuple[BagRange, ...], check: Check) -> Tensor:
    out = buffers.empty((ranges[-1].first_bag + ranges[-1].bags, 2), torch.int64, "cpu")
    _bound_bags(out.data_ptr(), memory(addresses), memory(offsets), matrix(ranges), memory(check.record), check.number)
    return out


def unique(addresses: Tensor, owners: int, last: int) -> Unique:
    n = addresses.numel()
    if n >= MAX_ADDRESSES:
        return reference.unique(addresses, owners, last)
    found, inverse = buffers.empty((n,), torch.int64, "cpu"), buffers.empty((n,), torch.int64, "cpu")
    counts = _unique(found.data_ptr(), inverse.data_ptr(), memory(addresses), n, owners, last)
    return Unique(found, inverse, torch.from_numpy(counts))


@jit
def _locate(out_at: Memory, ids_at: Memory, n: int, ranges: np.ndarray, record_at: Memory, number: int) -> None:
    out, ids, own = integers(out_at), integers(ids_at), integers(np.int64(ranges.ctypes.data))
    feature, period = 0, 0
    end = n if len(ranges) == 1 else own[0]
    for i in range(n):
        while i >= end:
            feature += 1
            if feature == len(ranges):
                feature, period = 0, end
            end = period + own[4 * feature]
        key, table_rows, start, padding = ids[i], own[4 * feature + 1], own[4 * feature + 2], own[4 * feature + 3]
        if not 0 <= key < table_rows:
            report(record_at, number, feature, key)
            out[i] = -1
            continue
        out[i] = ~(start + key) if key == padding else start + key


@jit
def _bound_bags(
    out_at: Memory, addresses_at: Memory, offsets_at: Memory, ranges: np.ndarray, record_at: Memory, number: int
) -> None:
    out, addresses, offsets = integers(out_at), integers(addresses_at), integers(offsets_at)
    for feature in range(len(ranges)):
        first_bag, bags, first_id, ids, first_offset, offset_count = ranges[feature]
        size, stop = ids // max(bags, 1), ids
        for bag in range(bags):
            start, stop = bag * size, (bag + 1) * size
            if offset_count:
                start = offsets[first_offset + bag]
                stop = offsets[first_offset + bag + 1] if bag + 1 < offset_count else ids
            if not 0 <= start <= stop <= ids or (bag == 0 and start != 0):
                report(record_at, number, feature, start)
                start = stop = 0
            out[2 * (first_bag + bag)], out[2 * (first_bag + bag) + 1] = first_id + start, first_id + stop
        for i in range(stop, ids):
            addresses[first_id + i] = -1


@jit
def _unique(found_at: Memory, inverse_at: Memory, keys_at: Memory, n: int, owners: int, last: int) -> np.ndarray:
    total = number_keys(found_at, inverse_at, keys_at, n)
    if owners == 1:
        return np.full(1, total)
    found, owner_of = integers(found_at), np.empty(total, np.uint32)
    for k in range(total):
        owner_of[k] = row_of(found[k]) - owners * divide(row_of(found[k]), owners)
    return group_by_owner(found_at, inverse_at, n, owner_of, owners, last)


@jit
def number_keys(found_at: Memory, inverse_at: Memory, keys_at: Memory, n: int) -> int:
    """Number the unique keys in order of appearance, with a linearly probed hash table. Return how many there are.

    `inverse` may be the memory of `keys`. A negative key gets the complement of its number, as padding does.
    """
    found, inverse, keys = integers(found_at), integers(inverse_at), integers(keys_at)
    bits = 1
    while 1 << bits <= 2 * n:
        bits += 1
    table, mask, shift = np.full(1 << bits, -1, np.int32), np.uint64((1 << bits) - 1), np.uint64(64 - bits)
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
def group_by_owner(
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
