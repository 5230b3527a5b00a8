"""One rank's keys of a group on its GPU, which start as a copy of its shards and bring those up to date on request."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers, streams
from lightning_sharedemb.base.memory import available_bytes
from lightning_sharedemb.kernels.key_index import Admission, KeyIndex
from lightning_sharedemb.store.budget import Budget
from lightning_sharedemb.store.keyed.key_set import Attached
from lightning_sharedemb.store.keyed.shard import OLDEST, Entries, Status, chunk_length
from lightning_sharedemb.store.keyed.store import KeyedStore
from lightning_sharedemb.store.store import first_place

_GROWTH = 2
_LEAST_GROWTH = 1.25
"""With less room than that, the keys would soon be copied again."""
_BYTES_PER_KEY = 64
"""Those of two entries, since half of the hash table stays vacant. A key takes less in a shard."""
_SWEEPS_PER_CAPACITY = 8
_LIFETIMES_PER_SWEEP = 32
"""A key that keeps leaving and returning has fewer old entries than that, which a search must pass."""
_ENTRIES_AT_ONCE = 1 << 22

_ColumnKey = tuple[tuple[int, ...], int]
"""The shape of a column, and its number among a table's columns of that shape. Equal ones share their memory."""


class _Room(NamedTuple):
    """A number of keys, and one of rows."""

    keys: int
    rows: int


class DeviceKeys:
    """All tables of a store share one hash table and one matrix of rows, so a step's new keys need room only once.

    The host never waits for the number of keys. It has a bound, and after each step the true number sets out for it.
    Whatever takes memory raises ``torch.OutOfMemoryError`` if there is too little, and then has lost nothing.
    """

    def __init__(self, store: KeyedStore, budget: Budget, new: int) -> None:
        """With room for so many ``new`` keys."""
        self._specs, self._budget, self._ranks_on_host = store.specs, budget, store.control.ranks_on_host
        self._shards = [store.own(table) for table in range(len(store.specs))]
        self._columns = [_numbered(shard.stored.attached) for shard in self._shards]
        column_keys = sorted({key for columns in self._columns for key in columns.values()})
        state_bytes = sum(torch.Size(shape).numel() for shape, _ in column_keys) * store.dtype.itemsize
        self._bytes_per_row = store.width * store.no_rows.itemsize + state_bytes + 8
        self._most = self._in_shards()
        """What is in use, at most."""
        self._late_counts: streams.HostCopy | None = None
        self._entered = 0
        """The keys that have got an entry since the last sweep, as far as the host knows."""
        self._unswept_steps: Counter[int] = Counter()
        self.is_dirty = False
        """Whether the shards may be out of date."""

        needed = _Room(self._most.keys + new + 1, self._most.rows + new + 1)
        for_sweeps = needed.keys * _BYTES_PER_KEY * any(spec.evict_after for spec in self._specs)
        growth = min(_GROWTH if new else _LEAST_GROWTH, budget.left() / (self._bytes(needed) + for_sweeps))
        if growth < _LEAST_GROWTH:
            raise torch.OutOfMemoryError(f"{needed.keys:,} keys would leave no room to grow.")
        self._capacity = _Room(int(growth * needed.keys), int(growth * needed.rows))
        self._check_host(self._capacity)
        self._state = {key: budget.empty((self._capacity.rows, *key[0]), store.dtype) for key in column_keys}
        with torch.inference_mode(False):
            self.index = self._new_index(store)
            self._spare_clocks = torch.empty_like(self.index.clocks)
        fills = [{key: each.fill for each, key in columns.items()} for columns in self._columns]
        by_table = [[own.get(key, 0) for key in column_keys] for own in fills]
        self._fills = torch.tensor(by_table, dtype=store.dtype, device=budget.device)
        self._copy_shards()

    def column(self, table: int, attached: Attached) -> Tensor:
        """It serves until the rows next grow."""
        return self._state[self._columns[table][attached]]

    def count_rows(self, table: int) -> int:
        """Of the keys that have not been evicted. It reads every entry, and waits for the device."""
        evicted, parts = self.index.clocks[table, 1], self.index.entries.split(_ENTRIES_AT_ONCE)
        return int(
            sum(((some[:, 0] == table + 1) & (some[:, 2] > evicted) & (some[:, 3] >= 0)).sum() for some in parts)
        )

    # A step, in this order

    def has_room(self, new: int) -> bool:
        return self._most.keys + new <= self._capacity.keys and self._most.rows + new <= self._capacity.rows

    def make_room(self, new: int) -> None:
        """It reads the counts after the last step, which have arrived once the next one's backward has been queued."""
        if self._late_counts is not None:
            first, self._entered, rows = self._late_counts.numbers()
            self._most, self._late_counts = _Room(first + self._entered, rows), None
        if self.has_room(new):
            return
        room = _Room(*[_GROWTH * (n + new) if n + new > held else held for n, held in zip(self._most, self._capacity)])
        self._check_host(room)
        if room.keys > self._capacity.keys:
            self._sweep(room.keys)
        if room.rows > self._capacity.rows:
            self._grow_rows(room.rows)

    def admit(self, pairs: Tensor, tables: Collection[int], record: Tensor) -> Tensor:
        """One step of some tables, for which there is room. Returns the pairs' addresses for the update."""
        index, bases = self.index, tuple([first_place(n) if n in tables else -1 for n in range(len(self._specs))])
        self.is_dirty = True
        places = kernels.admit(
            index, pairs, Admission(bases, [*self._state.values()], self._fills, self._spare_clocks, record)
        )
        self.index, self._spare_clocks = index._replace(clocks=self._spare_clocks), index.clocks
        self._most = _Room(self._most.keys + len(pairs), self._most.rows + len(pairs))
        self._unswept_steps.update([table for table in tables if self._specs[table].evict_after])
        return places

    def end_step(self) -> None:
        """Free the memory of evicted keys if that is due, and send the counts to the host."""
        if self._is_time_to_sweep():
            with suppress(torch.OutOfMemoryError):  # Then they are dropped on the way through the host.
                self._sweep(self._capacity.keys)
        self._late_counts = streams.HostCopy(self.index.counts)

    # Back to the shards

    def flush(self) -> None:
        """Only the keys that have had a gradient since the last time are copied. It waits for the device."""
        clocks = self.index.clocks.tolist()
        for shard, (_, evicted) in zip(self._shards, clocks):
            for keys in shard.sets.values():
                keys.remove_until(evicted)
        known = [4 * OLDEST, *[max(shard.step, evicted) for shard, (_, evicted) in zip(self._shards, clocks)]]
        last_known = self.index.clocks.new_tensor(known)  # by the first number of an entry
        for entries in self.index.entries.split(_ENTRIES_AT_ONCE):
            changed = entries[entries[:, 2] > last_known[entries[:, 0]]]
            for table in (changed[:, 0].unique() - 1).tolist():
                for some in changed[changed[:, 0] == table + 1].split(chunk_length(self.index.rows.shape[1])):
                    self._write_back(table, some)
        for shard, (now, _) in zip(self._shards, clocks):
            shard.step = now
        self.is_dirty = False

    def _write_back(self, table: int, entries: Tensor) -> None:
        shard, is_stored = self._shards[table], entries[:, 3] >= 0
        stored, waiting = entries[is_stored], entries[~is_stored]
        self._put(table, Status.WAITING, waiting, ~waiting[:, 3])
        places = self._put(table, Status.STORED, stored, self.index.rows[stored[:, 3]])
        for attached, key in self._columns[table].items():
            shard.stored.values(attached.field)[places] = self._state[key][stored[:, 3]].cpu()
        admitted = shard.waiting.find(stored[:, 1].cpu().contiguous().numpy())
        shard.waiting.remove(np.sort(admitted[admitted >= 0]))

    def _put(self, table: int, status: Status, entries: Tensor, payload: Tensor) -> Tensor:
        shard, (_, keys, steps, _) = self._shards[table], entries.cpu().T.contiguous()
        shard.sets[status].reserve(len(shard.sets[status]) + len(keys), self._specs[table].name, self._ranks_on_host)
        return shard.put(status, Entries(keys, payload.cpu(), shard.step - steps))

    # Memory

    def _new_index(self, store: KeyedStore) -> KeyIndex:
        device, first_values = self._budget.device, [store.first_values[n] for n in range(len(self._specs))]
        levels = {each.std: each.values for each in first_values}
        settings = [
            (
                min(spec.admit_after, 2 * OLDEST),
                min(spec.evict_after or 2 * OLDEST, 2 * OLDEST),
                each.seed,
                [*levels].index(each.std),
            )
            for spec, each in zip(self._specs, first_values)
        ]
        return KeyIndex(
            entries=self._no_entries(self._capacity.keys),
            counts=torch.tensor([0, 0, self._most.rows], device=device),
            free=torch.arange(self._capacity.rows, out=self._budget.empty((self._capacity.rows,), torch.int64)),
            clocks=torch.tensor([(shard.step, 0) for shard in self._shards], device=device),
            settings=torch.tensor(settings, device=device),
            levels=torch.stack([*levels.values()]).to(device),
            rows=self._budget.empty((self._capacity.rows, store.width), store.no_rows.dtype),
        )

    def _copy_shards(self) -> None:
        end = 0
        for table, shard in enumerate(self._shards):
            start, end = end, end + len(shard.stored)
            buffers.copy_rows(self.index.rows[start:end], shard.rows)
            for attached, key in self._columns[table].items():
                buffers.copy_rows(self._state[key][start:end], shard.stored.values(attached.field))
            rows, counts = torch.arange(start, end, device="cpu"), shard.waiting.values(shard.waiting.payload)
            for keys, last in (shard.stored, rows), (shard.waiting, ~counts):
                for some, own in zip(keys.values(keys.entries).split(_ENTRIES_AT_ONCE), last.split(_ENTRIES_AT_ONCE)):
                    entries = torch.column_stack([torch.full_like(own, table + 1), some, own])
                    kernels.enter_keys(self.index, entries.to(self._budget.device))

    def _is_time_to_sweep(self) -> bool:
        if not self._unswept_steps:
            return False
        lifetimes = max(steps / (self._specs[table].evict_after or 1) for table, steps in self._unswept_steps.items())
        return lifetimes >= _LIFETIMES_PER_SWEEP or self._entered * _SWEEPS_PER_CAPACITY > self._capacity.keys

    def _sweep(self, keys: int) -> None:
        """Move the entries to a new hash table for so many ``keys``, and leave out the evicted ones."""
        old, self.index = self.index.entries, self.index._replace(entries=self._no_entries(keys))
        self.index.counts[:2].zero_()
        kernels.enter_keys(self.index, old)
        self._capacity, self._entered = self._capacity._replace(keys=keys), 0
        self._unswept_steps.clear()

    def _grow_rows(self, rows: int) -> None:
        """One tensor at a time, so that only one is there twice."""

        def grown(old: Tensor) -> Tensor:
            new = self._budget.empty((rows, *old.shape[1:]), old.dtype)
            new[: len(old)] = old
            return new

        self.index = self.index._replace(rows=grown(self.index.rows))
        for key in self._state:
            self._state[key] = grown(self._state[key])
        self.index = self.index._replace(free=grown(self.index.free))
        torch.arange(self._capacity.rows, rows, out=self.index.free[self._capacity.rows :])
        self._capacity = self._capacity._replace(rows=rows)

    def _no_entries(self, keys: int) -> Tensor:
        return self._budget.empty((2 * keys, 4), torch.int64).zero_()

    def _check_host(self, room: _Room) -> None:
        """The GPU must not hold more than the shards could take back."""
        needed, free = self._bytes(room) - self._bytes(self._in_shards()), available_bytes(buffers.CPU)
        if free is not None and needed * self._ranks_on_host > free:
            raise torch.OutOfMemoryError(f"The host has no room for {room.keys:,} keys.")

    def _in_shards(self) -> _Room:
        rows = sum(len(shard.stored) for shard in self._shards)
        return _Room(rows + sum(len(shard.waiting) for shard in self._shards), rows)

    def _bytes(self, room: _Room) -> int:
        return room.keys * _BYTES_PER_KEY + room.rows * self._bytes_per_row


def _numbered(attached: Collection[Attached]) -> dict[Attached, _ColumnKey]:
    found: dict[Attached, _ColumnKey] = {}
    for each in sorted(attached, key=lambda each: each.field.segment):
        found[each] = each.field.shape, sum(shape == each.field.shape for shape, _ in found.values())
    return found
