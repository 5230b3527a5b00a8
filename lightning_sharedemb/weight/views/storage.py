"""What views share, as ordinary views share a storage."""

import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lightning_sharedemb.table.table import Table
from lightning_sharedemb.weight.views.geometry import Geometry, Ids, as_slice
from lightning_sharedemb.weight.views.matrix import Matrix, SetAside, Stored

_alive: "weakref.WeakSet[Contents]" = weakref.WeakSet()
"""Those that follow a table. It is empty while nobody holds a view, so that a step then pays nothing."""


class Contents:
    """What some views share: a table, or a result that has not been computed yet.

    Either may turn into an ordinary tensor, ``whole``.
    """

    counter: Tensor
    """A view whose count of changes the others share, so that backward notices what an update has changed."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.whole: Tensor | None = None
        self.is_read_only = False
        self._snapshot: Tensor | None = None
        _alive.add(self)

    @property
    def is_table(self) -> bool:
        return self.whole is None and type(self.matrix) is Stored

    @classmethod
    def of_whole(cls, matrix: Matrix, whole: Tensor, is_read_only: bool = False) -> Self:
        """Contents that are an ordinary tensor from the start. ``matrix`` only tells which table they came from."""
        contents = cls(matrix)
        contents.become_whole(whole)
        contents.is_read_only = is_read_only
        return contents

    def stand_for(self, matrix: Matrix) -> None:
        """From now on, all views of these contents show the values of ``matrix``."""
        self.matrix = matrix

    def become_whole(self, whole: Tensor) -> None:
        self.whole = whole
        self._snapshot = None
        _alive.discard(self)

    def compute(self, use: str) -> Tensor:
        """Get memory of its own. A table's views then keep its present values, and no longer follow it."""
        if self.whole is None:
            self.become_whole(self.matrix.read(range(self.matrix.table.count), use))
        assert self.whole is not None
        return self.whole

    def set_aside(self, use: str) -> None:
        self.matrix = SetAside(self.matrix, use)

    def snapshot(self, use: str) -> Tensor:
        """All rows, in memory that lasts. That of a table is a copy, which serves until the table changes."""
        if not self.is_table:
            return self.compute(use)
        if self._snapshot is None:
            self._snapshot = self.matrix.read(range(self.matrix.table.count), use)
        return self._snapshot

    def forget_snapshot(self) -> None:
        self._snapshot = None


@dataclass(frozen=True, eq=False)
class Region:
    """A view of some contents that are not an ordinary tensor."""

    contents: Contents
    geometry: Geometry

    @property
    def matrix(self) -> Matrix:
        return self.contents.matrix

    @property
    def rows(self) -> range | None:
        return self.geometry.rows(self.matrix.width)

    @property
    def has_all_rows(self) -> bool:
        return self.rows == range(self.matrix.table.count)

    @property
    def is_everything(self) -> bool:
        """Whether it is the matrix, with its rows and columns in their order."""
        width = self.matrix.width
        in_order = sorted(self.geometry.stride, reverse=True) == list(self.geometry.stride)
        return self.has_all_rows and self.geometry.fills_rows(width) and in_order

    def entries(self, places: Ids) -> Tensor:
        """Those at some places along the first dimension, which must go by rows."""
        return self.geometry.in_rows(self.matrix.block(self.ids_at(places)))

    def ids_at(self, places: Ids) -> Ids:
        rows = self.rows
        assert rows is not None
        return rows[as_slice(places)] if isinstance(places, range) else places * rows.step + rows.start

    def read(self, use: str, may_alias: bool = True) -> Tensor:
        """The values, in an ordinary tensor. Only the rows that it covers are fetched."""
        contents, matrix = self.contents, self.matrix
        table = matrix.table
        rows = self.rows
        span = self.geometry.span(matrix.width)
        covered = span if rows is None else rows
        if may_alias and len(covered) == table.count:
            if not contents.is_table:
                return self.geometry.in_storage(contents.compute(use))
            if table.control.size == 1:
                table.warn_of_large_read(use, table.count * matrix.width * matrix.dtype.itemsize)
                return self.geometry.in_span(matrix.block(span))
        if rows is not None:
            return self.geometry.in_rows(matrix.read(rows, use))
        return self.geometry.in_span(matrix.read(span, use))


def are_any() -> bool:
    return bool(_alive)


def following(tables: Collection[Table]) -> list[Contents]:
    return [contents for contents in _alive if not contents.matrix.sources.isdisjoint(tables)]


def before_change(tables: Collection[Table], spared: Iterable[Contents] = ()) -> None:
    """Compute the deferred results that depend on the tables, while those still have the old values."""
    for contents in set(following(tables)).difference(spared):
        if contents.is_table:
            contents.forget_snapshot()
        else:
            contents.compute("keeping a result while the table changes")


def before_update(tables: Collection[Table]) -> None:
    before_change(tables)
    torch.autograd.graph.increment_version([contents.counter for contents in following(tables)])
