"""Kernels on ids alone. They move a small fraction of the bytes that the rows do, and run on one thread."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.kernels import buffers, reference
from lightning_sharedemb.kernels.cpu.jit import Address, integers, jit, pointer, prefetch
from lightning_sharedemb.kernels.cpu.launch import address
from lightning_sharedemb.kernels.reference import Distinct

MAX_IDS = 1 << 31
"""The hash table's entries have 32 bits, so that more of it stays in the cache."""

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
    if n >= MAX_IDS:
        return reference.distinct(ids, owners, limit, skip)
    rows, inverse = buffers.empty((n,), torch.int64, "cpu"), buffers.empty((n,), torch.int64, "cpu")
    counts = _distinct(rows.data_ptr(), inverse.data_ptr(), address(ids), n, owners, -1 if skip is None else skip)
    sizes = counts.tolist()
    return Distinct(rows.resize_(sum(sizes)), inverse, sizes)


def number(pieces: Sequence[Tensor]) -> tuple[Tensor, np.ndarray]:
    """The distinct ids of several vectors in order of appearance, and where among them each id is."""
    sizes = [ids.numel() for ids in pieces]
    rows = buffers.empty((sum(sizes),), torch.int64, "cpu")
    total, inverse = _number_pieces(rows.data_ptr(), np.array([[*map(address, pieces)], sizes]))
    return rows.resize_(total), inverse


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
def _distinct(rows_at: Address, inverse_at: Address, ids_at: Address, n: int, owners: int, skip: int) -> np.ndarray:
    total = _number(rows_at, inverse_at, ids_at, n, skip)
    return np.full(1, total) if owners == 1 else _group(rows_at, inverse_at, n, total, owners)


@jit
def _number_pieces(rows_at: Address, pieces: np.ndarray) -> tuple[int, np.ndarray]:
    """`pieces` has a row of addresses and one of sizes."""
    inverse, n = np.empty(pieces[1].sum(), np.int64), 0
    for piece in range(pieces.shape[1]):
        ids = integers(pieces[0, piece])
        for i in range(pieces[1, piece]):
            inverse[n + i] = ids[i]
        n += pieces[1, piece]
    at = np.int64(inverse.ctypes.data)
    return _number(rows_at, at, at, n, -1), inverse


@jit
def _number(keys_at: Address, inverse_at: Address, ids_at: Address, n: int, skip: int) -> int:
    """Number the distinct ids in order of appearance, with a linearly probed hash table. Return how many there are.

    The numbers may overwrite the ids.
    """
    keys, inverse, ids = integers(keys_at), integers(inverse_at), integers(ids_at)
    bits = 1
    while 1 << bits <= 2 * n:
        bits += 1
    table, mask, shift = np.full(1 << bits, -1, np.int32), np.uint64((1 << bits) - 1), np.uint64(64 - bits)
    slots, total = pointer(np.int64(table.ctypes.data), np.int32(0)), 0
    for i in range(n):
        if i + _HASH_AHEAD < n:
            prefetch(slots, int(np.uint64(ids[i + _HASH_AHEAD]) * _GOLDEN >> shift), 1)
        key = ids[i]
        if key == skip:
            inverse[i] = -1
            continue
        at = np.uint64(key) * _GOLDEN >> shift
        while table[at] >= 0 and keys[table[at]] != key:
            at = (at + np.uint64(1)) & mask
        if table[at] < 0:
            table[at], keys[total] = total, key
            total += 1
        inverse[i] = table[at]
    return total


@jit
def _group(rows_at: Address, inverse_at: Address, n: int, total: int, owners: int) -> np.ndarray:
    """Counting-sort the ids in `rows` by owner into local rows, and renumber `inverse`. Return the groups' sizes."""
    rows, inverse = integers(rows_at), integers(inverse_at)
    local, places, counts = np.empty(total, np.int64), np.empty(total, np.uint32), np.zeros(owners, np.int64)
    for k in range(total):
        local[k] = np.uint64(rows[k]) // np.uint64(owners)
        places[k] = rows[k] - local[k] * owners
        counts[places[k]] += 1
    cursors = np.zeros(owners, np.int64)
    for owner in range(1, owners):
        cursors[owner] = cursors[owner - 1] + counts[owner - 1]
    for k in range(total):
        place = cursors[places[k]]
        cursors[places[k]] = place + 1
        rows[place], places[k] = local[k], place
    for i in range(n):
        if inverse[i] >= 0:
            inverse[i] = places[np.uint64(inverse[i])]
    return counts
