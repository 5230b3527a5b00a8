"""A keyed table, from one process into a run and back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store import fingerprint
from lightning_sharedemb.store.keyed import reading
from lightning_sharedemb.store.keyed.shard import Entries, FirstValues, Status
from lightning_sharedemb.store.keyed.store import KeyedContents, KeyedSpec, KeyedStore
from lightning_sharedemb.store.precision import check_range
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.origin import Origin
from lightning_sharedemb.table.table import Table, TableState
from lightning_sharedemb.transport.transport import Alone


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


class KeyedTable(Table):
    """The table of a ``KeyedEmbedding``, whose weight has no rows. Outside a run it has a group of one rank."""

    def __init__(self, options: Options, seed: int, dtype: torch.dtype) -> None:
        super().__init__(0, options.width, None)
        self.options = options
        self.seed = seed
        self._first_dtype = dtype
        self._loaded: KeyedContents | None = None
        """What has been loaded while a run is set up."""

    @property
    @override
    def group(self) -> TableGroup:
        if self._loaded is not None and self.state is not TableState.PENDING:
            raise self._no_rows_yet()
        if self.last_group is None:
            self._make_lone_group(self._first_dtype, None)
        if self._loaded is not None:
            self.load(self._loaded)
        return super().group

    @property
    @override
    def store(self) -> KeyedStore:
        return _store_of(self.group)

    def widen_for_loading(self, dtype: torch.dtype) -> None:
        """Before :meth:`load`, which replaces all keys. The module may have been given a wider ``dtype``."""
        if self.state is TableState.PENDING and dtype.itemsize > self.store.dtype.itemsize:
            self._make_lone_group(dtype, None)

    def load(self, contents: KeyedContents) -> None:
        """While the table is sharded, every rank calls it. Keys that stay keep their optimizer state."""
        check_range(contents.entries[Status.STORED].payload, self.options.storage_dtype)
        if self.state is TableState.CLAIMED:
            self._loaded = contents
            return
        self._loaded = None
        if self.state is TableState.PENDING and self.store.own(self.number).is_inherited:
            self._make_lone_group(self.store.dtype, None)
        store = self.store
        with store.control.together():
            store.reserve_for(self.number, contents)
        change = f"a state of {len(contents.entries[Status.STORED].keys):,} keys"
        if store.control.size > 1:
            change += f" with values whose checksum is {fingerprint.of_values(torch_compat.leaves(contents)):08x}"
        with self.changing(change):
            store.assign(self.number, contents)
            self._draw_from(store, self.number, contents.seed, contents.init_std)

    @override
    def total_rows(self) -> int:
        return sum(reading.counts(self.store, self.number))

    @override
    def pass_step(self) -> None:
        """Its keys age, and some may leave."""
        self.count_change()
        super().pass_step()

    @override
    def spec(self, dtype: torch.dtype) -> KeyedSpec:
        return KeyedSpec(
            name=self.name,
            row_map=self.row_map,
            width=self.width,
            dtype=dtype,
            storage_dtype=self.options.storage_dtype,
            sparse=True,
            admit_after=self.options.admit_after,
            evict_after=self.options.evict_after,
        )

    @override
    def move_into(self, group: TableGroup, number: int, origin: Origin) -> None:
        """With what has been loaded, or else with the keys that it has. Of one process's, the origin's count."""
        store, control = _store_of(group), self.control
        earlier = None if self.last_group is None else _store_of(self.last_group)
        if earlier is not None:
            store.keep(number, earlier, self.number)
        old = None if earlier is None else earlier.own(self.number)
        has_moved = old is not store.own(number)
        contents, self._loaded = self._loaded, None
        assert origin.seed is not None
        seed, init_std = origin.seed, self.options.init_std
        if contents is not None:
            seed, init_std, entries = contents
            store.reserve_for(number, contents)
            store.assign(number, contents)
            store.own(number).loaded_keys = entries[Status.STORED].keys
            self.count_change()
        elif has_moved:
            for status in Status:
                chunks = iter(()) if old is None else old.entries(status)
                is_sharded = earlier is not None and earlier.control is control
                store.add(number, status, chunks if is_sharded else _of_source(control, chunks, origin.rank))
        control.barrier(Point.FIRST_VALUES.of(repr(self.name)))
        if old is not None:
            old.has_moved = has_moved
        self._draw_from(store, number, seed, init_std)
        self.become_sharded(group, number)

    @override
    def release(self) -> None:
        if self.last_group is not None and self.last_group.control.size > 1:
            self.state = TableState.KEPT
            return
        self.state = TableState.PENDING
        self.control = Control()
        if self.last_group is not None:
            self._make_lone_group(self.last_group.store.dtype, _store_of(self.last_group))

    @override
    def check_own_step(self, optimizer: str) -> None:
        raise ValueError(
            f"{optimizer} cannot step the keyed table '{self.name}'.\nUse SGD without momentum, Adagrad,"
            " RowWiseAdagrad, SparseAdam, Adam or AdamW. The table may have its own, with `optimizer=`."
        )

    @override
    def cannot_train(self) -> Exception:
        return RuntimeError(
            "Only a Trainer with SharedEmbeddingStrategy can train a KeyedEmbedding, or a Fabric with that strategy"
            " which has set up its model. One device will do. To train the rest of the model in another way, freeze"
            " the table with `requires_grad_(False)`."
        )

    @override
    def cannot_trace(self) -> Exception:
        return RuntimeError("A KeyedEmbedding cannot be traced. Trace the copy that `to_plain(model)` gives.")

    @override
    def _origin(self) -> Origin:
        return Origin(self.control.rank, self.last_group is not None, self._loaded is not None, seed=self.seed)

    @override
    def _agreed(self, origin: Origin, origins: Sequence[Origin]) -> Origin:
        if any(other.has_values != origin.has_values for other in origins):
            raise RuntimeError(f"Only some ranks have loaded a state into '{self.name}'. Load it on every rank.")
        return origin

    def _draw_from(self, store: KeyedStore, number: int, seed: int, init_std: float) -> None:
        self.seed, self.options = seed, self.options._replace(init_std=init_std)
        store.first_values[number] = FirstValues(seed, init_std, store.no_rows.dtype)

    def _make_lone_group(self, dtype: torch.dtype, earlier: KeyedStore | None) -> None:
        """On the keys of an ``earlier`` store, or else without any."""
        cpu = torch.device("cpu")
        specs, transport = [self.spec(dtype)], Alone("collective", Control(), cpu)
        if earlier is None:
            store = KeyedStore.allocate(specs, transport, None)
        else:
            store = KeyedStore(specs, transport, [earlier.shards[self.number]])
        self._draw_from(store, 0, self.seed, self.options.init_std)
        self.last_group, self.number = TableGroup(store, DeviceErrors(cpu)), 0


def _store_of(group: TableGroup) -> KeyedStore:
    assert isinstance(group.store, KeyedStore)
    return group.store


def _of_source(control: Control, own: Iterator[Entries], source: int) -> Iterator[Entries]:
    """Every rank reads to the end."""
    while True:
        offered = next(own, None) if control.rank == source else None
        entries = control.broadcast(Point.FIRST_VALUES, offered, source)
        if entries is None:
            return
        yield entries
