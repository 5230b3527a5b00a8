"""Matrices with a row for each id of a table, whose rows are produced on demand."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Self

import torch
from torch import Tensor

from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.features import Feature, Input
from lightning_sharedemb.table.lookup import look_up_one
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.sharded import ById, Purpose
from lightning_sharedemb.weight.views.geometry import Ids, as_slice, as_tensor, rows_at

BLOCK_ELEMENTS = 1 << 20
"""Rows are read and written in blocks of this size. A result of one block is never worth deferring."""


class LazyMatrix:
    """A matrix with a row for each id of ``table``. ``compute`` gives the rows of some ids when they are read.

    Its values follow those of the tables in ``sources``, and depend on ``operands``, which may differ between ranks.
    """

    def __init__(
        self, table: Table, compute: Callable[[Ids], Tensor], sources: frozenset[Table], operands: Sequence[object] = ()
    ) -> None:
        sample = compute(range(0))
        self.table = table
        self.sources = sources
        self.operands = operands
        self.shape = (table.count, *sample.shape[1:])
        self.width = sample.shape[1:].numel()
        self.dtype, self.device = sample.dtype, sample.device
        self.equals_table = False
        self._compute = compute

    @classmethod
    def of_table(cls, table: Table, dtype: torch.dtype, device: torch.device) -> Self:
        matrix = cls(table, partial(_table_rows, table, dtype, device), frozenset([table]))
        matrix.equals_table = True
        return matrix

    def block(self, ids: Ids) -> Tensor:
        """Some rows. They may be the very memory of a shard."""
        return self._compute(ids).reshape(len(ids), self.width)

    def read(self, ids: Ids, use: str) -> Tensor:
        """Any number of rows, in a new tensor. ``use`` names the operation for an error or a warning."""
        rows = self.table.room_for(use, (len(ids), self.width), self.dtype, self.device)
        for places in map(as_slice, blocks(range(len(ids)), self.table.width)):
            rows[places] = self.block(ids[places])
        return rows

    def sharded_copy(self, use: str) -> "LazyMatrix":
        """A copy of which each rank keeps its own rows. To read any others, all ranks must come together."""
        table = self.table
        shard = self.read(table.local_rows, use)

        @cache
        def whole() -> Tensor:
            return ById(table.control, Purpose(Point.OLD_VALUES, table.name), shard, table.row_map).whole().to(shard)

        def compute(ids: Ids) -> Tensor:
            own = own_slice(table, ids)
            return rows_at(whole(), ids) if own is None else shard[own]

        return LazyMatrix(table, compute, frozenset())


def own_slice(table: Table, ids: Ids) -> slice | None:
    """Where the ids are in this rank's shard, if all are."""
    own = table.local_rows
    if not len(ids):
        return slice(0)
    if not isinstance(ids, range) or ids[0] not in own or (len(ids) > 1 and ids.step % own.step):
        return None
    return slice(own.index(ids[0]), own.index(ids[-1]) + 1, max(ids.step // own.step, 1))


def blocks(places: range, width: int) -> Iterator[range]:
    """Consecutive parts. torch draws random numbers 16 at a time, so each is a multiple of that, or the long last."""
    step = 16 * max(BLOCK_ELEMENTS // (16 * width), 1)
    starts = range(0, max(len(places) - 15, min(len(places), 1)), step)
    for start in starts:
        yield places[start:] if start == starts[-1] else places[start : start + step]


def _table_rows(table: Table, dtype: torch.dtype, device: torch.device, ids: Ids) -> Tensor:
    if not len(ids):
        return torch.empty(0, table.width, dtype=dtype, device=device)
    if table.first_values is not None:
        return rows_at(table.whole_first_values(), ids).to(device, dtype)
    pending = max_norm.seen_alone(table)
    if pending is None:
        max_norm.apply_before_use(table)
    read_dtype = dtype if pending is None else table.store.dtype
    if (own := own_slice(table, ids)) is None:
        rows = look_up_one(Feature(table, read_dtype), Input(as_tensor(ids, device)))
    else:
        rows = table.rows[own].to(device, read_dtype)
    return rows if pending is None else pending.shrunk(rows, as_tensor(ids, device)).to(dtype)
