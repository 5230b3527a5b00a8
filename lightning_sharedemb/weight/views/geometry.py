"""Which rows of a matrix a strided view covers."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

Ids = range | Tensor


class Geometry(NamedTuple):
    """The sizes, strides and offset of a view of a contiguous matrix.

    >>> every_other_row = Geometry.of(torch.empty(10, 4)[1::2, :2])
    >>> every_other_row.rows(width=4), every_other_row.span(width=4)
    (range(1, 11, 2), range(1, 10))
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def of_rows(cls, ids: range, width: int) -> Self:
        return cls((len(ids), width), (ids.step * width, 1), ids.start * width)

    def rows(self, width: int) -> range | None:
        """The row of each entry along the first dimension, if each lies in a row of its own."""
        if not self.size or self.stride[0] % width or self.offset % width + self._reach(1) >= width:
            return None
        first = self.offset // width
        step = self.stride[0] // width
        return range(first, first + self.size[0] * step, step) if step else None

    def span(self, width: int) -> range:
        """The consecutive rows that hold all its elements."""
        if 0 in self.size:
            return range(0)
        return range(self.offset // width, (self.offset + self._reach(0)) // width + 1)

    def fills_rows(self, width: int) -> bool:
        """Whether it has every element of its span once, in any order."""
        elements = 1
        for stride, size in sorted(zip(self.stride, self.size)):
            if size > 1 and stride != elements:
                return False
            elements *= size
        return elements == len(self.span(width)) * width

    def in_rows(self, block: Tensor) -> Tensor:
        """The entries that lie in ``block``, which holds some of :meth:`rows`."""
        width = block.shape[1]
        offset = block.storage_offset() + self.offset % width
        return block.as_strided((len(block), *self.size[1:]), (block.stride(0), *self.stride[1:]), offset)

    def in_storage(self, memory: Tensor, start: int = 0) -> Tensor:
        """The whole view, in contiguous ``memory`` that has the matrix from the element ``start`` on."""
        return memory.as_strided(self.size, self.stride, memory.storage_offset() + self.offset - start)

    def on_meta(self, dtype: torch.dtype) -> Tensor:
        return self.in_storage(torch.empty(self.offset + self._reach(0) + 1, dtype=dtype, device="meta"))

    def _reach(self, first_dim: int) -> int:
        return sum(max(size - 1, 0) * stride for size, stride in zip(self.size[first_dim:], self.stride[first_dim:]))


def as_slice(ids: range) -> slice:
    return slice(ids.start, ids.stop, ids.step)


def as_tensor(ids: Ids, device: torch.device) -> Tensor:
    if isinstance(ids, Tensor):
        return ids.to(device)
    return torch.arange(len(ids), device=device) * ids.step + ids.start


def rows_at(tensor: Tensor, ids: Ids) -> Tensor:
    """Some entries along the first dimension. A range gives a view."""
    if isinstance(ids, range):
        return tensor[as_slice(ids)]
    return tensor[ids.to(tensor.device)]


def place_of(wanted: int, ids: Tensor) -> int | None:
    """The position of one id among unique ``ids``, if it is there."""
    places = (ids == wanted).nonzero().flatten().tolist()
    return places[0] if places else None


def places_among(ids: range, wanted: range) -> range:
    """The positions in ``ids`` of those that are also in ``wanted``, which goes on to the end of the table.

    >>> places_among(range(1, 20, 2), range(0, 20, 3))
    range(1, 10, 3)
    """
    found = [place for place, value in enumerate(ids[: 2 * wanted.step]) if value in wanted]
    if not found:
        return range(0)
    step = found[1] - found[0] if len(found) > 1 else len(ids)
    return range(found[0], len(ids), step)


def own_slice(own: range, ids: Ids) -> slice | None:
    """Where the ids are among a rank's ``own``, if all are."""
    if not len(ids):
        return slice(0)
    if not isinstance(ids, range) or ids[0] not in own or (len(ids) > 1 and ids.step % own.step):
        return None
    return slice(own.index(ids[0]), own.index(ids[-1]) + 1, max(ids.step // own.step, 1))
