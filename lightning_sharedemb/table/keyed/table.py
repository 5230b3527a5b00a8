"""A keyed table, from one process into a run and back."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store import fingerprint
from lightning_sharedemb.store.keyed.shard import Entries, FirstValues, KeyedShard, Kind
from lightning_sharedemb.store.keyed.store import KeyedGroup, KeyedMemory
from lightning_sharedemb.store.precision import check_range
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.table import Seat, Table, TableState
from lightning_sharedemb.transport.transport import Alone, Transport


class Options(NamedTuple):
    """The arguments of a ``KeyedEmbedding`` that say how it behaves."""

    width: int
    init_std: float
    admit_after: int
    evict_after: int | None
    storage_dtype: torch.dtype | None = None

    def check(self) -> None:
        if not 0 <= self.init_std < float("inf"):
            raise ValueError(f"init_std={self.init_std} is no standard deviation. Give a finite number, 0 or more.")
        if self.storage_dtype is not None:
            check_range(FirstValues.quantiles(self.init_std), self.storage_dtype)


class Contents(NamedTuple):
    """All of a keyed table. The keys of each kind rise."""

    seed: int
    init_std: float
    entries: dict[Kind, Entries]


class KeyedTable(Table):
    """The table of a ``KeyedEmbedding``.

    To the rest of a run it is a sparse table without rows. Outside a run it has a group of one rank.
    """

    def __init__(self, options: Options, seed: int, dtype: torch.dtype) -> None:
        super().__init__(0, options.width, None)
        self.options = options
        self.seed = seed
        self.dtype = dtype
        """That of lookups and optimizer state, as of the last run. The rows may be stored in fewer bits."""
        self.loaded_keys: Tensor | None = None
        """Those of the checkpoint that this run has loaded, until they change. Its optimizer state has their order."""
        self.has_lost_write = False
        """Whether a copy of its rows has been changed, and then dropped without being loaded."""
        self._pending: Contents | None = None
        """What has been loaded while a run is set up."""

    @property
    def group(self) -> KeyedGroup:
        group = self.seated().group
        assert isinstance(group, KeyedGroup)
        return group

    @override
    def stored_as(self, dtype: torch.dtype) -> torch.dtype:
        """Outside a run too."""
        return self.options.storage_dtype or dtype

    @override
    def seated(self) -> Seat:
        if self._pending is not None and self.state is not TableState.PENDING:
            raise self._no_rows_yet()
        if self.seat is None:
            self._make_lone_group(None)
        if self._pending is not None:
            self.load(self._pending)
        return super().seated()

    def load(self, contents: Contents) -> None:
        """While the table is sharded, every rank calls it. Keys that stay keep their optimizer state."""
        check_range(contents.entries[Kind.STORED].payload, self.options.storage_dtype)
        self.has_lost_write = False
        if self.state is TableState.CLAIMED:
            self._pending = contents
            return
        self._pending = self.loaded_keys = None
        if self.state is TableState.PENDING and self.group.shard.process != os.getpid():
            self._make_lone_group(None)  # a fork must leave its parent's memory alone
        with self.group.control.together():
            self._reserve_for(contents)
        change = f"a state of {len(contents.entries[Kind.STORED].keys):,} keys"
        if self.group.control.size > 1:
            change += f" with values whose checksum is {fingerprint.of_values(torch_compat.leaves(contents)):08x}"
        with self.changing(change):
            self._assign(contents)

    def refuse_lost_write(self) -> None:
        if self.has_lost_write:
            self.has_lost_write = False
            raise RuntimeError(
                f"A write into the `state_dict()` of a KeyedEmbedding has not reached '{self.name}', since that state"
                " is a copy. Pass it to `load_state_dict` afterwards. To leave the table as it is, write to a clone."
            )

    def join(self, transport: Transport, errors: DeviceErrors, dtype: torch.dtype, source: int) -> KeyedGroup:
        """Shard the table for a run. Every rank calls it, and what the rank ``source`` had in one process counts."""
        control = transport.control
        where = Point.FIRST_VALUES.of(repr(self.name))
        contents, self._pending = self._pending, None
        if len(set(control.gather(where, contents is None))) > 1:
            raise RuntimeError(f"Only some ranks have loaded a state into '{self.name}'. Load it on every rank.")
        seed = control.broadcast(where, self.seed, source)
        before = self.seat, self.seed, self.options, self.dtype
        try:
            self.seed = seed
            self._move(transport, errors, dtype, contents, source)
            control.barrier(where)
        except BaseException:
            self.seat, self.seed, self.options, self.dtype = before
            raise
        self.state = TableState.SHARDED
        return self.group

    @override
    def release(self) -> None:
        self.loaded_keys = None
        if self.seat is not None and self.seat.group.control.size > 1:
            self.state = TableState.KEPT
            return
        self.state = TableState.PENDING
        self.control = Control()
        if self.seat is not None:
            memory = self.seat.group.store.memory
            assert isinstance(memory, KeyedMemory)
            self._make_lone_group(memory.shards)

    def reserve(self, more: int) -> None:
        """Take the memory for a step that brings gradients for so many keys here."""
        shard = self.group.shard
        self._reserve(Kind.STORED, len(shard.stored) + more)
        if self.options.admit_after:
            self._reserve(Kind.WAITING, len(shard.waiting) + more)

    @override
    def note_change(self) -> None:
        super().note_change()
        self.loaded_keys = None

    def _move(
        self, transport: Transport, errors: DeviceErrors, dtype: torch.dtype, contents: Contents | None, source: int
    ) -> None:
        """Into a run's group, with the ``contents`` that have been loaded, or else with the keys that it has."""
        control = transport.control
        earlier = None if self.seat is None else self.group
        kept_shards = None
        if earlier is not None and _can_stay(earlier, transport, dtype):
            kept_shards = earlier.memory.shards
        self._make_group(transport, errors, dtype, kept_shards)
        if contents is not None:
            self._reserve_for(contents)
            self._assign(contents)
            self.loaded_keys = contents.entries[Kind.STORED].keys
            return
        if kept_shards is not None:
            return
        for kind in Kind:
            chunks = iter(()) if earlier is None else earlier.shard.entries(kind)
            if earlier is None or earlier.control is not control:
                chunks = _of_source(control, chunks, source)
            for entries in chunks:
                self._reserve(kind, len(self.group.shard.sets[kind]) + len(entries.keys))
                self.group.shard.put(kind, entries)

    def _reserve(self, kind: Kind, count: int) -> None:
        self.group.shard.sets[kind].reserve(count, self.name, self.group.control.ranks_on_host)

    def _reserve_for(self, contents: Contents) -> None:
        for kind, entries in contents.entries.items():
            self._reserve(kind, sum(int(self.group.shard.owns(some.keys).sum()) for some in entries.split()))

    def _assign(self, contents: Contents) -> None:
        group = self.group
        self.seed = contents.seed
        self.options = self.options._replace(init_std=contents.init_std)
        group.memory.first_values = FirstValues(contents.seed, contents.init_std, self.stored_as(self.dtype))
        for kind, entries in contents.entries.items():
            group.shard.keep_only(kind, entries.keys)
            for some in entries.split():
                group.shard.put(kind, some)

    def _make_lone_group(self, shards: dict[int, KeyedShard] | None) -> None:
        cpu = torch.device("cpu")
        self._make_group(Alone("collective", Control(), cpu), DeviceErrors(cpu), self.dtype, shards)
        assert self.seat is not None
        self.seat.group.close()  # which lets the memory go with the table, without waiting for the garbage collector

    def _make_group(
        self, transport: Transport, errors: DeviceErrors, dtype: torch.dtype, shards: dict[int, KeyedShard] | None
    ) -> None:
        """Give the table a group, on the ``shards`` of an earlier one or else on empty ones."""
        stored = self.stored_as(dtype)
        with torch.inference_mode(False):
            if shards is None:
                ranks = transport.control.size
                found = transport.segments()
                shards = {owner: KeyedShard(some, self.width, stored, owner, ranks) for owner, some in found.items()}
            memory = KeyedMemory(shards, FirstValues(self.seed, self.options.init_std, stored), transport, self.name)
            transport.serve(memory)
            self.dtype = dtype
            self.seat = KeyedGroup(self, memory, transport, errors).seat(0)


def _can_stay(earlier: KeyedGroup, transport: Transport, dtype: torch.dtype) -> bool:
    """A forked rank would share the memory with its parent."""
    if earlier.shard.process != os.getpid() or earlier.store.dtype != dtype:
        return False
    if earlier.control.size != transport.control.size:
        return False
    return transport.control.size == 1 or earlier.transport.name == transport.name


def _of_source(control: Control, own: Iterator[Entries], source: int) -> Iterator[Entries]:
    """Every rank reads to the end."""
    while True:
        offered = next(own, None) if control.rank == source else None
        entries = control.broadcast(Point.FIRST_VALUES, offered, source)
        if entries is None:
            return
        yield entries
