"""Kernels on ids alone. They move a small fraction of the bytes that the rows do, and run on one thread."""

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.kernels import buffers, reference
from lightning_sharedemb.kernels.cpu.jit import Address, integers, jit, pointer, prefetch
from lightning_sharedemb.kernels.cpu.launch import address
from lightning_sharedemb.kernels.reference import Distinct

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HASH_AHEAD = 16


def out_of_range(ids: Tensor, limit: int) -> int | None:
    if _all_in_range(address(ids), ids.numel(), limit):
        return None
    return reference.out_of_range(ids, limit)


def positions(ids: Tensor, owners: int, stride: int) -> Tensor:
    out = buffers.empty(ids.shape, torch.int64, "cpu")
    _positions(out.data_ptr(), address(ids), ids.numel(), owners, stride)
    return out


def distinct(ids: Tensor, owners: int, limit: int, skip: int | None = None) -> Distinct:
    n = ids.numel()
    if n >= 1 << 31:  # The hash table's entries have 32 bits, so that more of it stays in the cache.
        return reference.distinct(ids, owners, limit, skip)
    bits = (2 * n + 1).bit_length()
    rows, inverse = buffers.empty((n,), torch.int64, "cpu"), buffers.empty((n,), torch.int64, "cpu")
    scratch = buffers.empty((1 << bits,), torch.int32, "cpu")
    arrays = rows.data_ptr(), inverse.data_ptr(), scratch.data_ptr()
    total = _number(*arrays, address(ids), n, bits, -1 if skip is None else skip)
    if owners == 1:
        return Distinct(rows.resize_(total), inverse, [total])
    grouped, counts = buffers.empty((total,), torch.int64, "cpu"), np.zeros((2, owners), np.int64)
    _group(*arrays, grouped.data_ptr(), counts, n, total, owners)
    return Distinct(grouped, inverse, counts[0].tolist())


@jit
def _all_in_range(ids_at: Address, n: int, limit: int) -> bool:
    ids, good = integers(ids_at), True
    for i in range(n):
        good &= np.uint64(ids[i]) < np.uint64(limit)  # type: ignore[assignment]
    return good


@jit
def _positions(out_at: Address, ids_at: Address, n: int, owners: int, stride: int) -> None:
    out, ids = integers(out_at), integers(ids_at)
    for i in range(n):
        row = np.int64(np.uint64(ids[i]) // np.uint64(owners))
        out[i] = (ids[i] - row * owners) * stride + row


@jit
def _number(
    keys_at: Address, inverse_at: Address, scratch_at: Address, ids_at: Address, n: int, bits: int, skip: int
) -> int:
    """Number the distinct ids in order of appearance, with a linearly probed hash table. Return how many there are."""
    keys, inverse, ids = integers(keys_at), integers(inverse_at), integers(ids_at)
    slots, mask, shift = pointer(scratch_at, np.int32(0)), (1 << bits) - 1, np.uint64(64 - bits)
    for slot in range(mask + 1):
        slots[slot] = -1
    total = 0
    for i in range(n):
        if i + _HASH_AHEAD < n:
            prefetch(slots, int(np.uint64(ids[i + _HASH_AHEAD]) * _GOLDEN >> shift), 1)
        key = ids[i]
        if key == skip:
            inverse[i] = -1
            continue
        at = np.int64(np.uint64(key) * _GOLDEN >> shift)
        while slots[at] >= 0 and keys[slots[at]] != key:
            at = (at + 1) & mask
        if slots[at] < 0:
            slots[at], keys[total] = total, key
            total += 1
        inverse[i] = slots[at]
    return total


@jit
def _group(
    keys_at: Address,
    inverse_at: Address,
    scratch_at: Address,
    rows_at: Address,
    counts: np.ndarray,
    n: int,
    total: int,
    owners: int,
) -> None:
    """Counting-sort the keys by owner into local rows, and renumber `inverse`. `counts[1]` is each group's cursor."""
    keys, inverse, rows = integers(keys_at), integers(inverse_at), integers(rows_at)
    places = pointer(scratch_at, np.int32(0))
    for k in range(total):
        row = np.int64(np.uint64(keys[k]) // np.uint64(owners))
        owner = keys[k] - row * owners
        keys[k], places[k] = row, owner
        counts[0, owner] += 1
    for owner in range(1, owners):
        counts[1, owner] = counts[1, owner - 1] + counts[0, owner - 1]
    for k in range(total):
        owner = places[k]
        place = counts[1, owner]
        counts[1, owner] = place + 1
        rows[place], places[k] = keys[k], place
    for i in range(n):
        if inverse[i] >= 0:
            inverse[i] = places[inverse[i]]
