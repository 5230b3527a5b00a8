"""A tensor without memory, and how its values are fetched."""

from typing import Any, Self

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.weight.views.geometry import Geometry, Ids, as_slice, rows_at
from lightning_sharedemb.weight.views.matrix import LazyMatrix
from lightning_sharedemb.weight.views.source import RowSource
from lightning_sharedemb.weight.views.storage import LazyStorage


class LazyTensor(Tensor):
    """A shape and strides over a :class:`LazyStorage`. Its subclass ``TableView`` answers torch's operators."""

    backing: LazyStorage
    home: torch.device

    @classmethod
    def make(cls, backing: Any, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> Self:
        view = torch_compat.make_wrapper(cls, *geometry, dtype, device)
        view.backing, view.home = backing, device
        return view

    @property
    def matrix(self) -> LazyMatrix:
        return self.backing.matrix

    @property
    def source(self) -> RowSource:
        """For a view whose storage is one."""
        assert self.matrix.source is not None
        return self.matrix.source

    @property
    def geometry(self) -> Geometry:
        return Geometry.of(self)

    @property
    def ids(self) -> range | None:
        """The id of each entry along the first dimension, if each lies in a row of its own."""
        return self.geometry.rows(self.matrix.width)

    @property
    def span(self) -> range:
        return self.geometry.span(self.matrix.width)

    @property
    def is_everything(self) -> bool:
        """Whether it is the matrix, with its rows and columns in their order."""
        in_order = sorted(self.stride(), reverse=True) == list(self.stride())
        return self.ids == self.matrix.all_ids and self.geometry.fills_rows(self.matrix.width) and in_order

    def ids_at(self, places: Ids) -> Ids:
        ids = self.ids
        assert ids is not None
        return ids[as_slice(places)] if isinstance(places, range) else places * ids.step + ids.start

    def resolved(self) -> Tensor:
        """Itself, or an ordinary tensor if its storage has become one."""
        return self if self.backing.whole is None else self.geometry.in_storage(self.backing.whole)

    def read(self, use: str, may_alias: bool = True, is_repeated: bool = False) -> Tensor:
        """The values, in an ordinary tensor. Only the rows that it covers are fetched.

        If such a read ``is_repeated``, as that of a tied layer is, all rows are fetched only once for each version.
        """
        backing, matrix, ids = self.backing, self.matrix, self.ids
        if backing.whole is not None:
            return self.geometry.in_storage(backing.whole)
        rows = len(self.span if ids is None else ids)
        if may_alias and matrix.source is not None:
            memory = matrix.mirrored(use) if is_repeated and rows == matrix.shape[0] else matrix.at_hand()
            if memory is not None:
                matrix.table.warn_of_large_read(use, rows * matrix.width * self.itemsize)
                return self.geometry.in_storage(memory)
        if may_alias and rows == matrix.shape[0] and not backing.is_source:
            return self.geometry.in_storage(backing.compute(use))
        if ids is not None:
            return self.geometry.in_rows(matrix.read(ids, use))
        return self.geometry.in_storage(matrix.read(self.span, use), self.span.start * matrix.width)


def values_of(tensor: Tensor, use: str) -> Tensor:
    return tensor.read(use) if isinstance(tensor, LazyTensor) else tensor


def fits(operand: Tensor, length: int, dimensions: int) -> bool:
    """Whether :func:`part_of` can cut an operand to match a block of a result of that length and those dimensions."""
    if operand.layout is not torch.strided or operand.dim() > dimensions:
        return False
    return operand.dim() < dimensions or len(operand) in (1, length)


def part_of(operand: Tensor, places: Ids, dimensions: int) -> Tensor:
    """What goes into some places along the first dimension of a result. A lazy operand must have ``ids``."""
    if isinstance(operand, LazyTensor):
        return operand.geometry.in_rows(operand.matrix.block(operand.ids_at(places)))
    return operand if operand.dim() < dimensions or len(operand) == 1 else rows_at(operand, places)
