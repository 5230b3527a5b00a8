"""The store of one keyed table, in host memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, NoReturn, Self

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels.arguments import Check, IdRange, Rounding, Target, Unique
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.addresses import Addresses
from lightning_sharedemb.store.keyed.key_set import cannot_map
from lightning_sharedemb.store.keyed.reading import KeyedPart, sorted_keys
from lightning_sharedemb.store.keyed.shard import Entries, FirstValues, KeyedShard, Status, chunk_length
from lightning_sharedemb.store.spec import TableSpec
from lightning_sharedemb.store.store import Column, Rule, Store, StoredColumn
from lightning_sharedemb.transport import shares
from lightning_sharedemb.transport.sharded import Purpose, Sharded
from lightning_sharedemb.transport.transport import Transport


@dataclass(frozen=True)
class KeyedSpec(TableSpec):
    """A keyed table's weight has no rows, so its ``row_map`` deals none. A hash of each key picks its owner."""

    admit_after: int
    evict_after: int | None


class KeyedContents(NamedTuple):
    """All of a keyed table. The keys of each status rise."""

    seed: int
    init_std: float
    entries: dict[Status, Entries]


class KeyAddresses(Addresses):
    """The addresses of one keyed table, which are its keys."""

    has_holes = False
    starts = (0,)

    def __init__(self, name: str, control: Control) -> None:
        self._name = name
        self._rank, self._ranks = control.rank, control.size

    @override
    def locate(self, ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
        return ids.clone()

    @override
    def unique(self, addresses: Tensor) -> Unique:
        found = kernels.on_keys().unique(addresses.cpu().numpy(), self._ranks, self._rank)
        return Unique(*[torch.from_numpy(part).to(addresses.device) for part in found])

    @override
    def of_ids(self, table: int, ids: Tensor) -> Tensor:
        return ids

    @override
    def ids(self, table: int, addresses: Tensor) -> NoReturn:
        refuse_gradient(self._name)

    @override
    def of_rows(self, table: int, rows: Tensor) -> Tensor:
        return rows

    @override
    def rows(self, table: int, addresses: Tensor) -> Tensor:
        return addresses

    @override
    def tables(self, addresses: Tensor) -> Tensor:
        return torch.zeros_like(addresses)


class KeyedColumn(StoredColumn):
    """Optimizer state that follows a table's keys. As a whole, it has a row for each key in rising order."""

    def __init__(self, store: "KeyedStore", shape: tuple[int, ...], fill: float) -> None:
        self.shape = (0, *shape)
        self.shard = store.own
        self.attached = self.shard.attach(shape, store.dtype, store.spec.name, store.control.ranks_on_host)
        self.attached.fill = fill
        self.store = store
        """That of the last run that has stepped it, whose transport knows when the owners are changing it."""

    def values(self) -> Tensor:
        """This rank's, in the order of its rows."""
        return self.shard.stored.values(self.attached.field)

    @override
    def blocks(self, point: Point, name: str) -> Sharded:
        table = self.store.spec.name
        if self.shard.has_moved:
            raise RuntimeError(
                f"A later run has moved '{table}' to another transport or dtype, without this optimizer's"
                " state. Save the checkpoint before that run, or build a new optimizer."
            )
        return KeyedPart(self.store, self.shard, Purpose(point, table, name), Status.STORED, self.attached.field)

    @override
    def writer(self, whole: Tensor) -> Callable[[], None]:
        return partial(self.fill, sorted_keys(self.store), whole)

    def fill(self, keys: Tensor, whole: Tensor) -> None:
        """From a row for each of all ranks' ``keys``."""
        step, values = chunk_length(self.store.width), self.values()
        for some_keys, some in zip(keys.split(step), whole.split(step)):
            is_own = self.shard.owns(some_keys)
            places = torch.from_numpy(self.shard.stored.find(some_keys[is_own].numpy()))
            values[places] = some.cpu()[is_own].to(values.dtype)


class KeyedStore(Store):
    """The ``shards`` that this rank can read, by their owner. A key without a row reads its first value."""

    first_values: FirstValues
    """The table sets them, as it does the rows."""

    def __init__(self, specs: Sequence[TableSpec], transport: Transport, shards: dict[int, KeyedShard]) -> None:
        (spec,) = specs
        assert isinstance(spec, KeyedSpec)
        ranks = transport.control.size
        super().__init__(
            specs, transport, KeyAddresses(spec.name, transport.control), torch.device("cpu"), len(shards) == ranks
        )
        self.spec = spec
        self.shards = shards
        self.own = shards[self.control.rank]
        self.loaded_keys: Tensor | None = None
        """Those of the checkpoint that the run has loaded, until they change. Its optimizer state has their order."""

    # From run to run

    @classmethod
    @override
    def allocate(cls, specs: Sequence[TableSpec], transport: Transport, rows: Tensor | None) -> Self:
        (spec,) = specs
        ranks, dtype = transport.control.size, spec.storage_dtype or spec.dtype
        with torch.inference_mode(False):
            segments = transport.segments()
            shards = {owner: KeyedShard(some, spec.width, dtype, owner, ranks) for owner, some in segments.items()}
        return cls(specs, transport, shards)

    @override
    def can_keep(self, specs: Sequence[TableSpec], transport: Transport) -> bool:
        ranks = transport.control.size
        is_in_place = ranks == self.control.size and (ranks == 1 or self.transport.name == transport.name)
        return is_in_place and self.dtype == specs[0].dtype and not self.is_inherited

    @override
    def kept(self, tables: Sequence[int], specs: Sequence[TableSpec], transport: Transport) -> Self:
        return type(self)(specs, transport, self.shards)

    @override
    def close(self) -> None:
        self.loaded_keys = None

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork, which shares the memory with its parent and must leave it alone."""
        return self.own.process != os.getpid()

    # Loading

    def reserve_for(self, contents: KeyedContents) -> None:
        for status, entries in contents.entries.items():
            self._reserve(status, sum(int(self.own.owns(some.keys).sum()) for some in entries.split()))

    def assign(self, contents: KeyedContents) -> None:
        """After :meth:`reserve_for`. Keys that stay keep their optimizer state."""
        self.loaded_keys = None
        for status, entries in contents.entries.items():
            self.own.keep_only(status, entries.keys)
            for some in entries.split():
                self.own.put(status, some)

    def add(self, status: Status, chunks: Iterator[Entries]) -> None:
        """Take those of some new keys that belong here."""
        for entries in chunks:
            self._reserve(status, len(self.own.sets[status]) + len(entries.keys))
            self.own.put(status, entries)

    # Lookups

    @override
    def read_into(self, out: Tensor, addresses: Tensor, counts: Sequence[int]) -> None:
        keys = addresses.cpu().numpy()
        rows = out if out.is_cpu else buffers.empty(out.shape, out.dtype, "cpu")
        try:
            for owner, span in enumerate(shares.spans(counts, self.control.rank)):
                if counts[owner]:
                    self.shards[owner].read(rows[span], keys[span], self.first_values)
        except MemoryError as error:
            raise cannot_map(self.spec.name) from error
        out.copy_(rows)

    # Updates

    @override
    def column(self, table: int, shape: tuple[int, ...], fill: float) -> Column:
        column = KeyedColumn(self, shape, fill)
        column.values().fill_(fill)
        return column

    @override
    def adopt(self, table: int, name: str, values: Column, fill: float, saved_rows: int | None = None) -> Column:
        """A tensor has a row for each key, in their order. Adagrad's constructor leaves one without rows."""
        if isinstance(values, Tensor):
            return self._column_of(name, values, fill) if len(values) else values
        if not isinstance(values, KeyedColumn) or values.shard is not self.own:
            raise ValueError(
                f"The optimizer's {name!r} does not belong to '{self.spec.name}' as it is. Build a new optimizer."
            )
        values.attached.fill, values.store = fill, self
        return values

    @override
    def reserve(self, rows: int) -> None:
        self._reserve(Status.STORED, len(self.own.stored) + rows)
        if self.spec.admit_after:
            self._reserve(Status.WAITING, len(self.own.waiting) + rows)

    @override
    def update(self, addresses: Tensor, sums: Tensor, rule: Rule) -> None:
        """It admits keys, steps their rows, and evicts."""
        if rule.record[0]:
            return
        ((_, columns, rates, salt),) = rule.tables
        keys, overflow = addresses.cpu(), rule.overflow.cpu()
        self.reserve(len(keys))  # as the exchange has, unless a state was loaded since
        places = torch.from_numpy(self.own.admit(keys.numpy(), self.spec.admit_after, self.first_values))
        if len(self.own.stored):
            rounding = None if salt is None else Rounding((salt,), (0,), 0, keys, overflow)
            state = tuple([each.values() for each in columns if isinstance(each, KeyedColumn)])
            target = Target(0, self.own.rows, state)
            kernels.update(rule.formula, places, sums.cpu(), [(target, rates)], rule.record.cpu(), rounding)
            rule.overflow.copy_(overflow)
        self._end_step()

    @override
    def pass_step(self, table: int, record: Tensor) -> None:
        """The keys age."""
        if not record[0]:
            self._end_step()

    # Whole shards

    @override
    def shard(self, table: int, owner: int) -> Tensor:
        """In no order."""
        return self.shards[owner].rows

    @override
    def editing(self, table: int) -> AbstractContextManager[Tensor]:
        return nullcontext(self.own.rows)

    @override
    def blocks(self, table: int, point: Point, name: str = "") -> Sharded:
        return KeyedPart(self, self.own, Purpose(point, self.spec.name, name), Status.STORED, self.own.stored.payload)

    def _reserve(self, status: Status, count: int) -> None:
        with self.control.uninterrupted():
            self.own.sets[status].reserve(count, self.spec.name, self.control.ranks_on_host)

    def _end_step(self) -> None:
        self.loaded_keys = None
        self.own.end_step(self.spec.evict_after)

    def _column_of(self, name: str, whole: Tensor, fill: float) -> KeyedColumn:
        """It may read other ranks' keys, so it must come before they meet for an update."""
        keys = sorted_keys(self) if self.loaded_keys is None else self.loaded_keys
        if len(whole) != len(keys):
            raise ValueError(
                f"The optimizer's {name!r} has {len(whole):,} rows, and '{self.spec.name}' has {len(keys):,} keys. Load"
                " the state that was saved with these keys, or build a new optimizer."
            )
        column = KeyedColumn(self, tuple(whole.shape[1:]), fill)
        column.fill(keys, whole)
        return column


def refuse_gradient(name: str) -> NoReturn:
    raise RuntimeError(
        f"'{name}' is keyed, so its gradient is no tensor. It cannot be read, assigned, or shown to a hook on the"
        " weight or to `autograd.grad`. You can take its norm, scale it, clamp it and clear it. For anything else, put"
        " a hook on the rows that a lookup returns."
    )
