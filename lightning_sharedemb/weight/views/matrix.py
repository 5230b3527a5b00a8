"""Matrices with a row for each id of a table, whose rows are produced on demand."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Self

import torch
from torch import Tensor

from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table.mirror import Mirror
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.sharded import ById, Purpose
from lightning_sharedemb.weight.views.geometry import Ids, as_slice, own_slice, rows_at
from lightning_sharedemb.weight.views.source import RowSource

BLOCK_ELEMENTS = 1 << 20
"""Rows are read and written in blocks of this size. A result of one block is never worth deferring."""


class LazyMatrix:
    """A matrix with a row for each id of ``table``. ``compute`` gives the rows of some ids when they are read.

    Its values follow those of the tables in ``follows``, and depend on ``operands``, which may differ between ranks.
    """

    def __init__(
        self, table: Table, compute: Callable[[Ids], Tensor], follows: frozenset[Table], operands: Sequence[object] = ()
    ) -> None:
        sample = compute(range(0))
        self.table = table
        self.follows = follows
        self.operands = operands
        self.shape = (table.count, *sample.shape[1:])
        self.width = sample.shape[1:].numel()
        self.dtype, self.device = sample.dtype, sample.device
        self.source: RowSource | None = None
        """If it has just the values of one, in any dtype and on any device."""
        self._compute = compute

    @classmethod
    def of_source(cls, source: RowSource, dtype: torch.dtype, device: torch.device) -> Self:
        matrix = cls(source.table, partial(_rows_of_source, source, dtype, device), frozenset([source.table]))
        matrix.source, matrix.shape = source, source.shape
        return matrix

    @property
    def all_ids(self) -> range:
        return range(self.shape[0])

    def block(self, ids: Ids) -> Tensor:
        """Some rows. They may be the very memory of a shard."""
        return self._compute(ids).reshape(len(ids), self.width)

    def read(self, ids: Ids, use: str) -> Tensor:
        """Any number of rows, in a new tensor. ``use`` names the operation for an error or a warning."""
        rows = self.table.room_for(use, (len(ids), self.width), self.dtype, self.device)
        if (memory := self.at_hand()) is not None:
            return rows.copy_(rows_at(memory, ids).reshape(rows.shape))
        return self._fetch_into(rows, ids)

    def in_place(self, is_lent: bool = False) -> Tensor | None:
        """All rows of its source, if this rank has their memory in this dtype and on this device."""
        rows = None if self.source is None else self.source.in_place(is_lent)
        return rows if rows is not None and (rows.dtype, rows.device) == (self.dtype, self.device) else None

    def at_hand(self, is_lent: bool = False) -> Tensor | None:
        """All rows, contiguous and only to be read, if that takes neither a copy nor another rank."""
        if self.source is None:
            return None
        if (rows := self.in_place(is_lent)) is not None:
            return rows
        mirror = self.table.mirrors.get((self.source.key, self.dtype, self.device))
        if mirror is None or mirror.values is None or not self.source.is_settled:
            return None
        return mirror.lend() if is_lent else mirror.values

    def mirrored(self, use: str, is_lent: bool = False) -> Tensor:
        """As :meth:`at_hand`, for a source. What it has to fetch stays at hand until the table changes."""
        assert self.source is not None
        if (rows := self.at_hand(is_lent)) is not None:
            return rows
        mirror = self.table.mirrors.setdefault((self.source.key, self.dtype, self.device), Mirror())
        mirror.drop()
        room = self.table.room_for(use, (self.shape[0], self.width), self.dtype, self.device)
        rows = mirror.fill(room, partial(self._fetch_into, ids=self.all_ids))
        return mirror.lend() if is_lent else rows

    def sharded_copy(self, use: str) -> "LazyMatrix":
        """A copy of which each rank keeps its own rows. To read any others, all ranks must come together."""
        table = self.table
        shard = self.read(table.local_rows, use)

        @cache
        def whole() -> Tensor:
            return ById(table.control, Purpose(Point.OLD_VALUES, table.name), shard, table.row_map).whole().to(shard)

        def compute(ids: Ids) -> Tensor:
            own = own_slice(table.local_rows, ids)
            return rows_at(whole(), ids) if own is None else shard[own]

        return LazyMatrix(table, compute, frozenset())

    def _fetch_into(self, rows: Tensor, ids: Ids) -> Tensor:
        for places in map(as_slice, blocks(range(len(ids)), self.table.width)):
            rows[places] = self.block(ids[places])
        return rows


def blocks(places: range, width: int) -> Iterator[range]:
    """Consecutive parts. torch draws random numbers 16 at a time, so each is a multiple of that, or the long last."""
    step = 16 * max(BLOCK_ELEMENTS // (16 * width), 1)
    starts = range(0, max(len(places) - 15, min(len(places), 1)), step)
    for start in starts:
        yield places[start:] if start == starts[-1] else places[start : start + step]


def _rows_of_source(source: RowSource, dtype: torch.dtype, device: torch.device, ids: Ids) -> Tensor:
    if not len(ids):
        return torch.empty(0, *source.shape[1:], dtype=dtype, device=device)
    return source.rows(ids, dtype, device)
