"""The store of tables that have a row for each id."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers, torch_compat
from lightning_sharedemb.kernels.arguments import Bags, IdRange, Pooling, Reader, Rounding, Target
from lightning_sharedemb.store.addresses import RowAddresses
from lightning_sharedemb.store.kernel_memory import KernelMemory
from lightning_sharedemb.store.spec import TableSpec
from lightning_sharedemb.store.store import Column, Rule, Store, TableUpdate, read_rows
from lightning_sharedemb.transport.transport import RowMemory, Transport

REBUILD = "It belongs to a table of another size, or to other ranks. Build a new optimizer, or resize its state too."


class FixedStore(Store):
    """Its tables lie one after another in one matrix from the transport, each in id order. Its columns are tensors.

    A rank that cannot read the others' rows has only its own, with no gaps between them.
    """

    addresses: RowAddresses

    def __init__(self, specs: Sequence[TableSpec], transport: Transport, memory: RowMemory, starts: Sequence[int]):
        addresses = RowAddresses(specs, starts, transport.control)
        super().__init__(specs, transport, addresses, memory.own.device, is_readable=memory.everyone is not None)
        self.reads_in_place = self.is_readable
        self._source = memory.own if memory.everyone is None else memory.everyone
        self._memory = memory
        self._kernel_memory = KernelMemory(memory.own)
        rank, ranks = self.control.rank, self.control.size
        self._shards = [
            _apart(memory.own, addresses.first(table, rank) // ranks, spec.rows_of(rank))
            for table, spec in enumerate(specs)
        ]
        self._targets: dict[int, tuple[tuple[Column, ...], Target]] = {}
        """Each table as a kernel takes it, with the columns that this was made from."""

    # From run to run

    @classmethod
    @override
    def allocate(cls, specs: Sequence[TableSpec], transport: Transport, rows: Tensor | None) -> Self:
        *tops, height = accumulate(map(_height, specs), initial=0)
        starts = [top * spec.row_map.ranks + spec.row_map.shift for top, spec in zip(tops, specs)]
        if rows is not None and rows.device == cls.device_under(transport):
            buffers.collapse(rows)
            return cls(specs, transport, RowMemory(rows, rows, rows), starts)
        memory = cls._new_memory(transport, (height, specs[0].width), specs[0].storage_dtype or specs[0].dtype)
        return cls(specs, transport, memory, starts)

    @classmethod
    def _new_memory(cls, transport: Transport, shape: tuple[int, int], dtype: torch.dtype) -> RowMemory:
        return transport.allocate(*shape, dtype)

    @override
    def can_keep(self, specs: Sequence[TableSpec], transport: Transport) -> bool:
        """Tables that fill less than half of it move out, so that the memory of those that were dropped is freed."""
        first = specs[0]
        is_in_place = self.transport.name == transport.name and self.device == self.device_under(transport)
        is_alike = self.dtype == first.dtype and self.no_rows.dtype == (first.storage_dtype or first.dtype)
        return is_in_place and is_alike and 2 * sum(map(_height, specs)) >= len(self._memory.own)

    @override
    def kept(self, tables: Sequence[int], specs: Sequence[TableSpec], transport: Transport) -> Self:
        return type(self)(specs, transport, self._memory, [self.addresses.starts[table] for table in tables])

    @override
    def open(self) -> None:
        self.needs_flush = self.device != self.transport.device
        self._kernel_memory.open_to(self.transport.device, self._source)

    @override
    def close(self) -> None:
        self._kernel_memory.close()
        self._targets = {}

    @override
    def flush(self) -> None:
        self._kernel_memory.wait_for_kernels()

    # Lookups

    @override
    def read_into(self, out: Tensor, addresses: Tensor, counts: Sequence[int]) -> None:
        kernels.gather_into(out, self._source, addresses, 1 if self.is_readable else self.control.size)

    @override
    def read(self, addresses: Tensor, bags: Bags | None) -> tuple[Tensor, Pooling | None]:
        return read_rows(self._source, addresses, bags, self.dtype)

    @override
    def reader(self, ranges: tuple[IdRange, ...], device: torch.device) -> Reader:
        return kernels.reader(self._source, ranges, self.dtype, device)

    # Updates

    @override
    def column(self, table: int, shape: tuple[int, ...], fill: float) -> Column:
        return self._kernel_memory.empty((len(self._shards[table]), *shape), self.dtype).fill_(fill)

    @override
    def adopt(self, table: int, name: str, values: Column, fill: float, saved_rows: int | None = None) -> Column:
        assert isinstance(values, Tensor)
        spec, held = self.specs[table], len(self._shards[table])
        count = spec.row_map.count
        is_local = len(values) == held and saved_rows is None
        if not is_local and len(values) not in (count, saved_rows):
            raise ValueError(
                f"The optimizer's {name!r} has {len(values):,} rows, and '{spec.name}' has {count:,}. {REBUILD}"
            )
        dtype = self.dtype if values.is_floating_point() else values.dtype
        if values.is_sparse:
            own = values if is_local else self._sparse_share(spec, values)
            return own.to(self.device, dtype).coalesce()
        if is_local and type(values) is Tensor and values.dtype == self.dtype and self._kernel_memory.includes(values):
            return values
        own = values if is_local else spec.row_map.share(self.control.rank, values)
        column = self._kernel_memory.empty((held, *own.shape[1:]), dtype)
        buffers.copy_rows(column[: len(own)], own)
        column[len(own) :] = fill
        return column

    @override
    def update(self, addresses: Tensor, sums: Tensor, rule: Rule) -> None:
        tables = self._with_rows(rule)
        if not tables:
            return
        rounding = None
        if tables[0].salt is not None:
            salts = tuple([each.salt or 0 for each in tables])
            first_ids = tuple([self.specs[each.table].row_map.ids_of(self.control.rank).start for each in tables])
            rounding = Rounding(salts, first_ids, self.control.size, overflow=rule.overflow)
        targets = [(self._target(each), each.rates) for each in tables]
        update = kernels.update_every_row if rule.every_row else kernels.update
        update(rule.formula, addresses, sums, targets, rule.record, rounding)

    # Whole shards

    @override
    def shard(self, table: int, owner: int) -> Tensor:
        self.flush()
        if owner == self.control.rank:
            return self._shards[table]
        return self._source[self.addresses.first(table, owner) :: self.control.size][: self.specs[table].rows_of(owner)]

    @override
    def whole(self, table: int, is_lent: bool = False) -> Tensor | None:
        memory = self._memory.lent if is_lent else self._memory.everyone
        if memory is None:
            return None
        self.flush()
        rows = _apart(memory, self.addresses.starts[table], self.specs[table].row_map.count)
        return torch.from_dlpack(rows) if is_lent else rows

    @override
    def editing(self, table: int) -> AbstractContextManager[Tensor]:
        return nullcontext(self.shard(table, self.control.rank))

    def _with_rows(self, rule: Rule) -> list[TableUpdate]:
        return [each for each in rule.tables if self._shards[each.table].numel()]

    def _target(self, update: TableUpdate) -> Target:
        table = update.table
        known = self._targets.get(table)
        if known is not None and known[0] is update.columns:
            return known[1]
        with torch_compat.without_subclass_dispatch():
            columns = tuple([column.detach() for column in update.columns if isinstance(column, Tensor)])
        target = Target(self.addresses.first(table, self.control.rank), self._shards[table], columns, self.control.size)
        self._targets[table] = update.columns, target
        return target

    def _sparse_share(self, spec: TableSpec, whole: Tensor) -> Tensor:
        ids, values = torch_compat.sparse_parts(whole)
        is_own = spec.row_map.owners(ids[0]) == self.control.rank
        indices = torch.cat([spec.row_map.rows(ids[:1, is_own]), ids[1:, is_own]])
        shape = spec.rows_of(self.control.rank), *whole.shape[1:]
        return torch.sparse_coo_tensor(indices, values[is_own], shape, check_invariants=True)


def _height(spec: TableSpec) -> int:
    """The rows that a table takes on each rank."""
    row_map = spec.row_map
    return -(-(row_map.shift + row_map.count) // row_map.ranks)


def _apart(memory: Tensor, start: int, rows: int) -> Tensor:
    """Some rows, with a storage of their own, so that saving or pickling them does not take along the rest."""
    if rows == len(memory):
        return memory
    if rows == 0:
        return memory.new_empty(0, memory.shape[1])
    return torch.from_dlpack(memory[start : start + rows])
