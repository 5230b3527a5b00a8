"""A column of optimizer state, as the source of the whole tensor that users get for it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store import fingerprint
from lightning_sharedemb.store.store import Column, StoredColumn
from lightning_sharedemb.table.table import Table, refuse_different_writes
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.server import Server
from lightning_sharedemb.transport.sharded import ById, Purpose, Sharded, SparseRows
from lightning_sharedemb.weight.views.geometry import Ids, as_tensor, own_slice
from lightning_sharedemb.weight.views.source import CopiedRows, RowSource
from lightning_sharedemb.weight.views.view import TableView


class ColumnRows(RowSource):
    """A column whose ``shard`` is a tensor. Only its owner can read that, and answers the others from any meeting."""

    def __init__(self, table: Table, name: str, shard: Tensor) -> None:
        """Every rank makes the same ones, in the same order."""
        table.columns_made += 1
        super().__init__(
            table, (table.count, *shard.shape[1:]), (table.store.key, table.number, name, table.columns_made)
        )
        self.shard = shard
        self.no_rows = torch.empty(0, device="cpu")
        self._name = name
        Server.of(table.control).columns[self.key] = self

    @property
    @override
    def dtype(self) -> torch.dtype:
        return self.shard.dtype

    @property
    def device(self) -> torch.device:
        """Where users see it, which during a run is beside the weight."""
        return self.shard.device if self.table.gradient is None else self.table.group.device

    @override
    def rows(self, ids: Ids, dtype: torch.dtype, device: torch.device) -> Tensor:
        control, row_map = self.table.control, self.table.row_map
        if (own := own_slice(self.table.local_rows, ids)) is not None:
            return self._own(own).to(device, dtype)
        if control.size == 1:
            return self._own(as_tensor(ids, self.no_rows.device)).to(device, dtype)
        if not control.is_served:
            raise RuntimeError(
                f"Under `placement` on shared memory, no rank can read the optimizer's {self._name!r} for rows of"
                f" '{self.table.name}' that others hold. Read it after the run or from a checkpoint, or pass"
                " transport='collective'."
            )
        ids = as_tensor(ids, self.no_rows.device)
        places = [(row_map.owners(ids) == owner).nonzero()[:, 0] for owner in control.everyone]
        answers = Server.of(control).ask(self, _answer, [[row_map.rows(ids[some])] for some in places])
        rows = torch.empty(len(ids), *self.shape[1:], dtype=self.dtype, device=ids.device)
        for some, (values,) in zip(places, answers):
            rows[some] = values
        return rows.to(device, dtype)

    @override
    def blocks(self) -> Sharded | SparseRows:
        table = self.table
        purpose = Purpose(Point.CHECKPOINT, table.name, self._name)
        self._flush()
        if self.shard.is_sparse:
            return SparseRows.of(table.control, purpose, self.shard.detach(), table.row_map)
        return ById(table.control, purpose, self.shard, table.row_map)

    @override
    @contextmanager
    def changing(self, change: str) -> Iterator[Tensor]:
        """A sparse shard becomes dense."""
        with _writing(self.table, self._name, change):
            with torch.inference_mode(False):
                self.shard = self.shard.to_dense().contiguous()
            yield self.shard.view(len(self.shard), self.shard.shape[1:].numel())

    def _own(self, places: slice | Tensor) -> Tensor:
        self._flush()
        shard = self.shard.detach()
        if isinstance(places, slice) and not shard.is_sparse:
            return shard[places]
        rows = torch.arange(len(shard))[places] if isinstance(places, slice) else places
        return shard.index_select(0, rows.to(shard.device)).to_dense()

    def _flush(self) -> None:
        if self.table.last_group is not None:
            self.table.store.flush()


def own_shard(value: Column, table: Table) -> Column:
    """For a view of one of the table's columns, the very shard. So its views go on following it, as in torch."""
    source = value.source if isinstance(value, TableView) and value.is_whole_source else None
    return source.shard if isinstance(source, ColumnRows) and source.table is table else value


def copied(table: Table, name: str, column: StoredColumn) -> CopiedRows:
    """The source for a column that only its store can read."""

    def write(whole: Tensor) -> None:
        fill = column.writer(whole)
        where = Point.WRITE.of(repr(table.name))
        with _writing(table, name, f"values whose checksum is {fingerprint.of_values([whole]):08x}"):
            fill()
            table.control.barrier(where)  # On shared memory, ranks read each other's.

    table.store.flush()  # The column may know only the store of an earlier run.
    return CopiedRows(table, name, column.blocks(Point.CHECKPOINT, name), write)


@contextmanager
def _writing(table: Table, name: str, change: str) -> Iterator[None]:
    control, what = table.control, f"the optimizer's {name!r} of {table.name!r}"
    with control.uninterrupted():
        refuse_different_writes(what, control.combine(Point.WRITE.of(what), {change: -control.rank}))
        table.drop_mirrors()
        with control.committed(), nullcontext() if table.last_group is None else table.store.editing(table.number):
            yield


def _answer(column: ColumnRows, owner: int, question: Message) -> Message:
    return [column._own(question[0])]
