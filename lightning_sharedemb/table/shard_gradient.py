"""One table's gradient, once somebody has asked for it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.transport.tensors import gather

if TYPE_CHECKING:
    from lightning_sharedemb.table.table import Table


class TableGradient:
    """One table's gradient: this rank's rows, until user code needs it ``whole``. From then on, only that counts."""

    def __init__(self, table: "Table") -> None:
        self.table = table
        self.whole: Tensor | None = None
        self.is_dense = table.shows_dense
        """Whether it would be dense in one process. A sparse table keeps its own rows sparse even so."""
        seat = table.seated()
        self._rows = seat.shard.new_empty((), dtype=seat.group.store.dtype).expand(seat.shard.shape)
        """It only has the shape, dtype and device of this rank's part."""
        self._shard: Tensor | None = None
        self._full: Tensor | None = None
        """``_shard`` as :meth:`every_row` has left it."""

    def mark_dense(self) -> None:
        self.is_dense = True

    def own(self) -> Tensor:
        """This rank's rows, in the table's layout. If that is sparse, no row is there twice."""
        if self.whole is not None:
            return self._in_layout(self._share_of(self.whole.detach()))
        if self._shard is None:
            self._shard = self._in_layout(sparse_rows(self._rows.shape, self._rows.new_empty(0).long(), self._rows[:0]))
        return self._shard

    def values(self) -> Tensor:
        own = self.own()
        return torch_compat.sparse_parts(own)[1] if own.is_sparse else own

    @property
    def has_every_row(self) -> bool:
        """Whether :meth:`values` are known to be the gradient of all this rank's rows, in order."""
        return self._full is not None and self._shard is self._full

    def every_row(self) -> Tensor:
        """This rank's rows as a dense tensor, to add to. From now on, a sparse gradient has every row too."""
        if self.table.sparse and not self.has_every_row:
            rows = torch.arange(len(self._rows), device=self._rows.device)
            self._shard = sparse_rows(self._rows.shape, rows, self.own().to_dense())
        self._full = self.own()
        return self.values()

    def add(self, rows: Tensor, values: Tensor) -> None:
        """Unique rows of the shard."""
        if not self.table.sparse or self.has_every_row:
            self.values().index_add_(0, rows, values)
        elif self._shard is None:
            self._shard = sparse_rows(self._rows.shape, rows, values)
        else:
            earlier_rows, earlier_values = torch_compat.sparse_parts(self._shard)
            rows = torch.cat([earlier_rows[0], rows])
            values = torch.cat([earlier_values, values])
            self._shard = sparse_rows(self._rows.shape, rows, values).coalesce()

    def edit(self, operation: Callable[[Tensor], object]) -> None:
        """Change the numbers in place, each by itself."""
        if self.whole is None:
            operation(self.values())
        elif self.whole.is_sparse:
            summed = self.whole.detach().coalesce()
            operation(summed.values())
            self.whole.detach().copy_(summed)
        else:
            operation(self.whole.detach())

    def zero(self) -> None:
        if self.whole is not None:
            self.whole.detach().zero_()
        self._shard = self._full = None

    def assign(self, value: Tensor) -> None:
        """A tensor with the shape of the table, or else of the shard."""
        if len(value) == self.table.count:
            self.whole = value
            self._shard = None
            self.is_dense = not (value.is_sparse and self.table.sparse)
        else:
            self.whole = None
            self._shard = self._in_layout(value.detach())

    def take_whole(self) -> Tensor | None:
        """Start again from nothing."""
        whole, self.whole = self.whole, None
        return whole

    def gather(self, like: Tensor, into: Tensor | None = None) -> Tensor:
        """Make it whole, with the dtype and device of ``like``, and ``into`` a tensor that users hold if that suits.

        Every rank calls it.
        """
        if self.whole is not None:
            return self.whole
        table = self.table
        own = self.own()
        shape = torch.Size((table.count, table.width))
        where = Point.WHOLE_GRADIENT.of(repr(table.name))
        if not own.is_sparse:
            whole = own if table.control.size == 1 else table.gather(Point.WHOLE_GRADIENT, own)
        else:
            rows, values = torch_compat.sparse_parts(own)
            ids = torch.cat(gather(table.control, where, table.row_map.ids(table.control.rank, rows[0])))
            values = torch.cat(gather(table.control, where, values))
            order = ids.argsort()
            whole = sparse_rows(shape, ids[order], values[order])
            if self.is_dense:
                whole = table.room_for(str(Point.WHOLE_GRADIENT), shape, own.dtype, own.device).zero_().add_(whole)
        if into is not None and into.layout is whole.layout and not into.requires_grad:
            self.whole = into.copy_(whole.to(into))
        else:
            self.whole = whole.to(like.device, like.dtype)
        self._shard = self._full = None
        return self.whole

    def _share_of(self, whole: Tensor) -> Tensor:
        if not whole.is_sparse:
            return self.table.share_of(whole)
        ids, values = entries(whole)
        row_map = self.table.row_map
        is_own = row_map.owners(ids) == self.table.control.rank
        return sparse_rows(self._rows.shape, row_map.rows(ids[is_own]), values[is_own])

    def _in_layout(self, grad: Tensor) -> Tensor:
        grad = grad.to(self._rows.device, self._rows.dtype)
        if not self.table.sparse:
            return grad.to_dense().contiguous()
        if grad.is_sparse and grad.sparse_dim() == 1:
            return grad.coalesce()
        return grad.to_dense().to_sparse(1)


def sparse_rows(shape: torch.Size, rows: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(rows[None], values, shape, device=values.device, check_invariants=False)


def entries(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The ids of a gradient of any layout, which may repeat, and their rows."""
    if grad.is_sparse and grad.sparse_dim() == 1:
        ids, values = torch_compat.sparse_parts(grad)
        return ids[0], values
    return torch.arange(len(grad), device=grad.device), grad.to_dense()
