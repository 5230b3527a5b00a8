"""One table's gradient on the rank that owns the rows, once it is dense or somebody has asked for it."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import SupportsFloat

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.store import Store
from lightning_sharedemb.transport.copies import room_for_copy
from lightning_sharedemb.transport.sharded import ById, Purpose
from lightning_sharedemb.transport.tensors import gather


class ShardGradient:
    """One table's gradient: this rank's rows, until user code needs it ``whole``. From then on, only that counts."""

    _rows: Tensor | None
    _values: Tensor

    def __init__(self, store: Store, table: int, is_dense: bool) -> None:
        self.table = table
        self.whole: Tensor | None = None
        self.is_dense = is_dense
        """Whether it would be dense in one process. A sparse table keeps its own rows sparse even so."""
        self.why_unusable: str | None = None
        """The error for a use by somebody who holds it, if it lacks a part that it will never get."""
        self.was_zeroed = False
        """Whether this rank's rows are as :meth:`zero` has left them."""
        self.scalars: deque[SupportsFloat] = deque(maxlen=8)
        """The last with which users have scaled or clamped this rank's rows. All ranks must have used the same."""
        self.called_sparse_in_pass: int | None = None
        """The number of backward passes when user code was told so, if it has not used the gradient since."""
        self._store = store
        self._spec = store.specs[table]
        self._taken: Tensor | None = None
        """The whole gradient while it is on its way through an exchange. Users may still hold it."""
        self._clear()

    @property
    def has_every_row(self) -> bool:
        return self._rows is None

    @property
    def is_zeroed(self) -> bool:
        """Whether it is as :meth:`zero` has left it. Users can write to the whole gradient unseen."""
        return self.was_zeroed and (self.whole is None or not entries(self.whole)[1].any())

    def own(self) -> tuple[Tensor | None, Tensor]:
        """Unique rows of this rank's shard, and their values. A dense table has no list, but a value for each row."""
        if self.whole is not None:
            return self._share_of(self.whole.detach())
        if not self._spec.sparse:
            self._fill_in()
        return self._rows, self._values

    def values(self) -> Tensor:
        return self.own()[1]

    def every_row(self) -> Tensor:
        """This rank's rows as a dense tensor, to add to. From now on, a sparse gradient has every row too."""
        self._fill_in()
        self.was_zeroed = False
        return self._values

    def add(self, rows: Tensor, values: Tensor) -> None:
        """Rows of the shard, which are unique unless it has every row."""
        self.was_zeroed = False
        own_rows, own_values = self.own()
        if own_rows is None:
            own_values.index_add_(0, rows, values)
        elif len(own_rows):
            self._rows, self._values = _coalesced(torch.cat([own_rows, rows]), torch.cat([own_values, values]))
        else:
            self._rows, self._values = rows, values

    @torch.no_grad()
    def add_to_whole(self, parts: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Ids and rows, which are this rank's parts of a mean. The exchange takes the mean of the whole gradient."""
        if self.is_dense:
            self.make_dense()
        whole, size, self.was_zeroed = self.whole, self._store.control.size, False
        assert whole is not None
        for ids, values in parts:
            ids, values = ids.to(whole.device), (values * size).to(whole.device, whole.dtype)
            if whole.is_sparse:  # which torch cannot add to in float16
                whole.copy_(sparse_rows(whole.shape, *map(torch.cat, zip(entries(whole), (ids, values)))))
            else:
                whole.index_add_(0, ids, values)

    @torch.no_grad()  # A write to a sparse tensor's `detach()` would not reach it.
    def edit(self, operation: Callable[[Tensor, Tensor], object], number: Tensor) -> None:
        """Call ``operation(values, number)``, which changes each value by itself and in place."""
        whole = self.whole
        if whole is not None and whole.is_sparse:
            summed = whole.coalesce()
            operation(summed.values(), number.to(whole.device))
            whole.copy_(summed)
        else:
            values = self.values() if whole is None else whole
            operation(values, number.to(values.device))

    @torch.no_grad()
    def zero(self) -> None:
        if self.whole is not None:
            self.whole.zero_()
        self._clear()
        self.scalars.clear()
        self.was_zeroed = True

    def take_whole(self) -> Tensor | None:
        """Start again from nothing. The next :meth:`gather` fills that tensor again, if it suits."""
        self._taken, self.whole = self.whole, None
        return self._taken

    def gather(self, like: Tensor) -> Tensor:
        """Make it whole, with the dtype and device of ``like``. Every rank calls it."""
        if self.whole is None:
            whole, taken, self._taken = self._gathered(), self._taken, None
            whole = whole.to(like if taken is None else taken)
            if taken is not None and taken.layout is whole.layout and not taken.requires_grad:
                whole = taken.copy_(whole.to_dense().to_sparse() if taken.sparse_dim() == 2 else whole)
            self.whole = whole
            self._clear()
        return self.whole

    def make_dense(self) -> None:
        self.is_dense = True
        if self.whole is not None and self.whole.is_sparse:
            self.whole = self._as_dense(self.whole)

    def _gathered(self) -> Tensor:
        spec, control, addresses = self._spec, self._store.control, self._store.addresses
        purpose = Purpose(Point.WHOLE_GRADIENT, spec.name)
        rows, values = self.own()
        if not spec.sparse:
            return values if control.size == 1 else ById(control, purpose, values, spec.row_map).whole()
        if rows is None:
            rows = torch.arange(len(values), device=values.device)
        ids = torch.cat(gather(control, purpose.where, addresses.ids(self.table, addresses.of_rows(self.table, rows))))
        values = torch.cat(gather(control, purpose.where, values))
        order = ids.argsort()
        whole = sparse_rows(spec.shape, ids[order], values[order])
        return self._as_dense(whole) if self.is_dense else whole

    def _as_dense(self, whole: Tensor) -> Tensor:
        remedy = "Take only its norm, scale it or clamp it, which each rank does on its own rows."
        spec, ranks_on_host = self._spec, self._store.control.ranks_on_host
        room = room_for_copy(str(Point.WHOLE_GRADIENT), spec.name, spec.shape, entries(whole)[1], ranks_on_host, remedy)
        return room.zero_().add_(whole)

    def _clear(self) -> None:
        store = self._store
        self._rows = torch.empty(0, dtype=torch.int64, device=store.device)
        self._values = torch.empty(0, store.width, dtype=store.dtype, device=store.device)

    def _fill_in(self) -> None:
        if self._rows is not None:
            self._values = self._dense(self._rows, self._values)
            self._rows = None

    def _dense(self, rows: Tensor, values: Tensor) -> Tensor:
        shape = self._spec.rows_of(self._store.control.rank), self._spec.width
        return values.new_zeros(shape).index_add_(0, rows, values)

    def _share_of(self, whole: Tensor) -> tuple[Tensor | None, Tensor]:
        store, row_map, rank = self._store, self._spec.row_map, self._store.control.rank
        if whole.is_sparse and whole.sparse_dim() == 1:
            ids, values = entries(whole)
            is_own = row_map.owners(ids) == rank
            rows, values = row_map.rows(ids[is_own]).to(store.device), values[is_own].to(store.device, store.dtype)
            return _coalesced(rows, values) if self._spec.sparse else (None, self._dense(rows, values))
        values = row_map.share(rank, whole.to_dense()).to(store.device, store.dtype)
        if not self._spec.sparse:
            return None, values.contiguous()
        rows = (values != 0).any(1).nonzero()[:, 0]
        return rows, values[rows]


def sparse_rows(shape: torch.Size, rows: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(rows[None], values, shape, device=values.device, check_invariants=False)


def entries(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The ids of a gradient of any layout, which may repeat, and their rows."""
    if grad.is_sparse and grad.sparse_dim() == 1:
        ids, values = torch_compat.sparse_parts(grad)
        return ids[0], values
    return torch.arange(len(grad), device=grad.device), grad.to_dense()


def _coalesced(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    unique, inverse = rows.unique(return_inverse=True)
    return unique, values.new_zeros(len(unique), values.shape[1]).index_add_(0, inverse, values)
