"""Matrices with a row for each id of a table, whose rows are produced on demand."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.features import Feature, Input
from lightning_sharedemb.table.lookup import look_up_one
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.sharded import ById, Purpose
from lightning_sharedemb.weight.views.geometry import Ids, as_slice, as_tensor, rows_at

BLOCK_ELEMENTS = 1 << 20
"""Rows are read and written in blocks of this size. A result of one block is never worth deferring."""


class Matrix(ABC):
    """A matrix with a row for each id of ``table``, whose rows are produced when they are read.

    It is dealt to the ranks as the table is, and its values follow those of the tables in ``sources``.
    """

    def __init__(
        self, table: Table, width: int, dtype: torch.dtype, device: torch.device, sources: frozenset[Table]
    ) -> None:
        self.table = table
        self.width = width
        self.dtype = dtype
        self.device = device
        self.sources = sources
        self.operands: list[object] = []
        """What else its values are computed from. Unlike a table, these may differ between ranks."""

    @abstractmethod
    def block(self, ids: Ids) -> Tensor:
        """Some rows. They may be the very memory of a shard."""

    def read(self, ids: Ids, use: str) -> Tensor:
        """Any number of rows, in a new tensor. ``use`` names the operation for an error or a warning."""
        rows = self.table.room_for(use, (len(ids), self.width), self.dtype, self.device)
        for places in blocks(range(len(ids)), self.table.width):
            rows[as_slice(places)] = self.block(ids[as_slice(places)])
        return rows


class Stored(Matrix):
    """The table itself, in the dtype and on the device that its weight shows."""

    def __init__(self, table: Table, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(table, table.width, dtype, device, frozenset([table]))

    @override
    def block(self, ids: Ids) -> Tensor:
        table = self.table
        if not len(ids):
            return torch.empty(0, self.width, dtype=self.dtype, device=self.device)
        if table.first_values is not None:
            whole = table.whole_first_values()
            return rows_at(whole, ids).to(self.device, self.dtype)
        pending = max_norm.seen_alone(table)
        if pending is None:
            max_norm.apply_before_use(table)
            return self._rows(ids, self.dtype)
        rows = self._rows(ids, table.store.dtype)
        return pending.shrunk(rows, as_tensor(ids, self.device)).to(self.dtype)

    def _rows(self, ids: Ids, dtype: torch.dtype) -> Tensor:
        if (own := own_slice(self.table, ids)) is not None:
            return self.table.rows[own].to(self.device, dtype)
        return look_up_one(Feature(self.table, dtype), Input(as_tensor(ids, self.device)))


class Computed(Matrix):
    """The result of an operation that makes each row from the same row of other matrices."""

    def __init__(self, table: Table, compute: Callable[[Ids], Tensor], sources: frozenset[Table]) -> None:
        sample = compute(range(0))
        super().__init__(table, sample.shape[1:].numel(), sample.dtype, sample.device, sources)
        self.shape = (table.count, *sample.shape[1:])
        self._compute = compute

    @override
    def block(self, ids: Ids) -> Tensor:
        return self._compute(ids).reshape(len(ids), self.width).contiguous()


class Relabelled(Stored):
    """A table in another dtype or on another device, as ``Module.to`` asks for. To the user it is a copy."""


class SetAside(Matrix):
    """A copy of this rank's rows of a matrix. To read any others, all ranks must come together."""

    def __init__(self, matrix: Matrix, use: str) -> None:
        super().__init__(matrix.table, matrix.width, matrix.dtype, matrix.device, frozenset())
        self._own = matrix.read(matrix.table.local_rows, use)
        self._whole: Tensor | None = None

    @override
    def block(self, ids: Ids) -> Tensor:
        if (own := own_slice(self.table, ids)) is not None:
            return self._own[own]
        if self._whole is None:
            table = self.table
            old_values = ById(table.control, Purpose(Point.OLD_VALUES, table.name), self._own, table.row_map)
            self._whole = old_values.whole().to(self.device)
        return self._whole[as_tensor(ids, self.device)]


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
    if not places:
        return
    starts = range(0, max(len(places) - 15, 1), step)
    for start in starts[:-1]:
        yield places[start : start + step]
    yield places[starts[-1] :]
