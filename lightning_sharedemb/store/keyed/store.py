"""The store of keyed tables in host memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels.arguments import Rounding, Target
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.keyed.addresses import KeyAddresses
from lightning_sharedemb.store.keyed.key_set import cannot_map
from lightning_sharedemb.store.keyed.reading import KeyedPart, sorted_keys
from lightning_sharedemb.store.keyed.shard import Entries, FirstValues, KeyedShard, Status, chunk_length
from lightning_sharedemb.store.spec import TableSpec
from lightning_sharedemb.store.store import Column, Rule, Store, StoredColumn, first_place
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


class KeyedColumn(StoredColumn):
    """Optimizer state that follows a table's keys. As a whole, it has a row for each key in rising order."""

    def __init__(self, store: "KeyedStore", table: int, shape: tuple[int, ...], fill: float) -> None:
        self.shape = (0, *shape)
        self.shard = store.own(table)
        self.attached = self.shard.attach(shape, store.dtype, store.specs[table].name, store.control.ranks_on_host)
        self.attached.fill = fill
        self.store, self.table = store, table
        """Those of the last run that has stepped it, whose transport knows when the owners are changing it."""

    def values(self) -> Tensor:
        """This rank's, in the order of its rows."""
        return self.shard.stored.values(self.attached.field)

    @override
    def blocks(self, point: Point, name: str) -> Sharded:
        purpose = Purpose(point, self.store.specs[self.table].name, name)
        if self.shard.has_moved:
            raise RuntimeError(
                f"A later run has moved '{purpose.table}' to another transport or dtype, without this optimizer's"
                " state. Save the checkpoint before that run, or build a new optimizer."
            )
        return KeyedPart(self.store, self.table, self.shard, purpose, Status.STORED, self.attached.field)

    @override
    def writer(self, whole: Tensor) -> Callable[[], None]:
        return partial(self.fill, sorted_keys(self.store, self.table), whole)

    def fill(self, keys: Tensor, whole: Tensor) -> None:
        """From a row for each of all ranks' ``keys``."""
        step, values = chunk_length(self.store.width), self.values()
        for some_keys, some in zip(keys.split(step), whole.split(step)):
            is_own = self.shard.owns(some_keys)
            places = torch.from_numpy(self.shard.stored.find(some_keys[is_own].numpy()))
            values[places] = some.cpu()[is_own].to(values.dtype)


class KeyedStore(Store):
    """For each table, the ``shards`` that this rank can read, by owner. A key without a row reads its first value.

    A table's shards have no tie to the others', so a later run can put them in any group.
    """

    is_on_host = grows = True
    specs: Sequence[KeyedSpec]

    def __init__(self, specs: Sequence[TableSpec], transport: Transport, shards: list[dict[int, KeyedShard]]) -> None:
        addresses = KeyAddresses([spec.name for spec in specs], transport.control)
        super().__init__(specs, transport, addresses, torch.device("cpu"), len(shards[0]) == transport.control.size)
        self.shards = shards
        self.first_values: dict[int, FirstValues] = {}
        """Each table sets its own, as it does its rows."""

    def own(self, table: int) -> KeyedShard:
        return self.shards[table][self.control.rank]

    # From run to run

    @classmethod
    @override
    def allocate(cls, specs: Sequence[TableSpec], transport: Transport, rows: Tensor | None) -> Self:
        ranks, width, dtype = transport.control.size, specs[0].width, specs[0].storage_dtype or specs[0].dtype
        with torch.inference_mode(False):
            shards = [
                {owner: KeyedShard(some, width, dtype, owner, ranks) for owner, some in transport.segments().items()}
                for _ in specs
            ]
        return cls(specs, transport, shards)

    def keep(self, table: int, earlier: "KeyedStore", number: int) -> None:
        """Take over the shards of an ``earlier`` store's table of that ``number``, if they lie where this run needs."""
        ranks = self.control.size
        is_in_place = ranks == earlier.control.size and (ranks == 1 or earlier.transport.name == self.transport.name)
        if is_in_place and earlier.dtype == self.dtype and not earlier.own(number).is_inherited:
            self.shards[table] = earlier.shards[number]

    @override
    def close(self) -> None:
        for table in range(len(self.specs)):
            self.own(table).loaded_keys = None

    @override
    def count_rows(self, table: int) -> int:
        return len(self.own(table).stored)

    @override
    def count_held(self, addresses: Tensor) -> list[int]:
        counts = [0] * len(self.specs)
        for table, (keys, _) in self._by_table(addresses.cpu().numpy()).items():
            counts[table] = int((self.own(table).stored.find(keys) >= 0).sum())
        return counts

    # Loading

    def reserve_for(self, table: int, contents: KeyedContents) -> None:
        for status, entries in contents.entries.items():
            self._reserve(table, status, sum(int(self.own(table).owns(some.keys).sum()) for some in entries.split()))

    def assign(self, table: int, contents: KeyedContents) -> None:
        """After :meth:`reserve_for`. Keys that stay keep their optimizer state."""
        own = self.own(table)
        own.loaded_keys = None
        for status, entries in contents.entries.items():
            own.keep_only(status, entries.keys)
            for some in entries.split():
                own.put(status, some)

    def add(self, table: int, status: Status, chunks: Iterator[Entries]) -> None:
        """Take those of some new keys that belong here."""
        for entries in chunks:
            self._reserve(table, status, len(self.own(table).sets[status]) + len(entries.keys))
            self.own(table).put(status, entries)

    # Lookups

    @override
    def read_into(self, out: Tensor, addresses: Tensor, counts: Sequence[int]) -> None:
        """Padding has no table, and reads zeros."""
        pairs = addresses.cpu().numpy()
        rows = out if out.is_cpu else buffers.empty(out.shape, out.dtype, "cpu")
        rows.view(torch.uint8).numpy()[pairs[:, 0] < 0] = 0
        for owner, span in enumerate(shares.spans(counts, self.control.rank)):
            for table, (keys, positions) in self._by_table(pairs[span]).items():
                try:
                    self.shards[table][owner].read(rows, span.start + positions, keys, self.first_values[table])
                except MemoryError as error:
                    raise cannot_map(self.specs[table].name) from error
        out.copy_(rows)

    # Updates

    @override
    def column(self, table: int, shape: tuple[int, ...], fill: float) -> Column:
        column = KeyedColumn(self, table, shape, fill)
        column.values().fill_(fill)
        return column

    @override
    def adopt(self, table: int, name: str, values: Column, fill: float, saved_rows: int | None = None) -> Column:
        """A tensor has a row for each key, in their order. Adagrad's constructor leaves one without rows."""
        if isinstance(values, Tensor):
            return self._column_of(table, name, values, fill) if len(values) else values
        if not isinstance(values, KeyedColumn) or values.shard is not self.own(table):
            raise ValueError(
                f"The optimizer's {name!r} does not belong to '{self.specs[table].name}' as it is. Build a new"
                " optimizer."
            )
        values.attached.fill, values.store, values.table = fill, self, table
        return values

    @override
    def reserve(self, arrived: Iterable[Tensor]) -> None:
        for addresses in arrived:
            for table, (keys, _) in self._by_table(addresses.cpu().numpy()).items():
                self._make_room(table, len(keys))

    @override
    def update(self, addresses: Tensor, sums: Tensor, rule: Rule) -> None:
        """It admits keys, steps their rows, and evicts."""
        if rule.record[0]:
            return
        pairs, overflow = addresses.cpu(), rule.overflow.cpu()
        by_table, places = self._by_table(pairs.numpy()), np.full(len(pairs), -1)
        targets, salts = [], []
        for table, columns, rates, salt in rule.tables:
            if table in by_table:
                (keys, positions), own = by_table[table], self.own(table)
                self._make_room(table, len(keys))  # as the exchange has, unless a state was loaded since
                found = own.admit(keys, self.specs[table].admit_after, self.first_values[table])
                places[positions] = np.where(found < 0, -1, first_place(table) + found)
                if len(own.stored):
                    state = tuple([each.values() for each in columns if isinstance(each, KeyedColumn)])
                    targets.append((Target(first_place(table), own.rows, state), rates))
                    salts.append(salt)
        if targets:
            rounding = None if salts[0] is None else Rounding.by_key(salts, pairs[:, 1], overflow)
            kernels.update(rule.formula, torch.from_numpy(places), sums.cpu(), targets, rule.record.cpu(), rounding)
            rule.overflow.copy_(overflow)
        for table, *_ in rule.tables:
            self.own(table).end_step(self.specs[table].evict_after)

    @override
    def pass_step(self, table: int, record: Tensor) -> None:
        """The keys age."""
        if not record[0]:
            self.own(table).end_step(self.specs[table].evict_after)

    # Whole shards

    @override
    def shard(self, table: int, owner: int) -> Tensor:
        """In no order."""
        self.flush()
        return self.shards[table][owner].rows

    @override
    def editing(self, table: int) -> AbstractContextManager[Tensor]:
        return nullcontext(self.own(table).rows)

    @override
    def blocks(self, table: int, point: Point, name: str = "") -> Sharded:
        own, purpose = self.own(table), Purpose(point, self.specs[table].name, name)
        return KeyedPart(self, table, own, purpose, Status.STORED, own.stored.payload)

    def _by_table(self, pairs: np.ndarray) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """The keys of each table that has any, and their positions among the pairs."""
        keys, positions, starts = kernels.on_keys().by_table(pairs, len(self.specs))
        spans = enumerate(pairwise(starts.tolist()))
        return {table: (keys[start:stop], positions[start:stop]) for table, (start, stop) in spans if start < stop}

    def _make_room(self, table: int, new: int) -> None:
        self._reserve(table, Status.STORED, len(self.own(table).stored) + new)
        if self.specs[table].admit_after:
            self._reserve(table, Status.WAITING, len(self.own(table).waiting) + new)

    def _reserve(self, table: int, status: Status, count: int) -> None:
        keys = self.own(table).sets[status]
        if count > keys.capacity:
            with self.control.uninterrupted():
                keys.reserve(count, self.specs[table].name, self.control.ranks_on_host)

    def _column_of(self, table: int, name: str, whole: Tensor, fill: float) -> KeyedColumn:
        """It may read other ranks' keys, so it must come before they meet for an update."""
        keys = self.own(table).loaded_keys
        if keys is None:
            keys = sorted_keys(self, table)
        if len(whole) != len(keys):
            raise ValueError(
                f"The optimizer's {name!r} has {len(whole):,} rows, and '{self.specs[table].name}' has {len(keys):,}"
                " keys. Load the state that was saved with these keys, or build a new optimizer."
            )
        column = KeyedColumn(self, table, tuple(whole.shape[1:]), fill)
        column.fill(keys, whole)
        return column
