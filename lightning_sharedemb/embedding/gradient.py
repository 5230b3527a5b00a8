"""A table's gradient: parcels that backward has made, and their sum on the rank that owns the rows."""

import math
from collections.abc import Callable, Sequence
from weakref import proxy

import torch
from torch import Tensor

from lightning_sharedemb import kernels, torch_compat
from lightning_sharedemb.distributed.transport import Parcel, Piece
from lightning_sharedemb.distributed.world import World
from lightning_sharedemb.embedding.shard_gradient import ShardGradient, refuse_partial_edit

_HUGE = 1e300


class Gradient:
    """The gradient of the shard ``rows``. It is sparse or dense, as the table is."""

    def __init__(
        self, world: World, name: str, rows: Tensor, count: int, sparse: bool, wanted: Callable[[], bool]
    ) -> None:
        self.world = world
        self.name = name
        self.count = count
        self.wanted = wanted
        """Whether backward should make parcels now. In evaluation nothing would ever collect them."""
        self.sparse = sparse
        self.parcels: list[Parcel] = []
        self.summed: Tensor | None = None
        self.zeroed = False
        self.whole_squared_norm = 0.0
        """Over all ranks, as they last agreed on it."""
        self.held_back = False
        """Whether parcels wait for the end of the batch, out of reach of any model's ``zero_grad``."""
        self.scale = 1.0
        """An extra factor for the parcels that backward makes from now on."""
        self._shard = rows
        self._distinct_rows: Tensor | None = None

    def get(self) -> Tensor | None:
        """``weight.grad``. While parcels wait it is not ``None``, so that ``zero_grad`` clears it."""
        if self.summed is None and self.parcels and not self.held_back:
            return self._publish(self._sparse(self._shard.new_empty(0, dtype=torch.int64), self._shard[:0]))
        return self.summed

    def set(self, value: Tensor | None) -> None:
        if value is not None and value.shape != self._shard.shape:
            raise RuntimeError(
                f"The gradient of '{self.name}' holds this rank's rows, {tuple(self._shard.shape)}, so it cannot take"
                f" the shape {tuple(value.shape)}. Change `weight.grad` in place."
            )
        if value is not None:
            refuse_partial_edit(self)
        elif not self.held_back:
            self.parcels = []
        self.summed = value if value is None else self._publish(value)

    def zero(self) -> None:
        self.parcels = self.parcels if self.held_back else []
        self.zeroed = True
        if self.summed is not None and self.summed.is_sparse and not self.sparse:  # poisoned
            self.summed = None

    def clear(self) -> None:
        self.parcels = []
        self.summed = self._distinct_rows = None

    def add(self, pieces: Sequence[Piece]) -> Tensor:
        """Add what the ranks have sent, and return :meth:`values`. The sum never aliases a mailbox."""
        shard, self.zeroed = self._shard, False
        if self.sparse and self.summed is not None:
            rows, values = self.touched()
            pieces = [*pieces, (rows, values.to(pieces[0][1].dtype))]
        rows, values = pieces[0] if len(pieces) == self.world.size == 1 else kernels.merge(pieces, len(shard))
        if self.sparse:
            self.summed = self._publish(self._sparse(rows, values.to(shard.dtype)))
            self._distinct_rows, values = torch_compat.sparse_parts(self.summed)
            return values
        if self.summed is None or not self.summed.is_sparse:  # else it is poisoned, and stays so
            self.summed = self._publish(torch.zeros_like(shard)) if self.summed is None else self.summed
            self.values().index_add_(0, rows, values.to(shard.dtype))
        return self.values()

    def touched(self) -> Piece:
        """The distinct rows of a sparse gradient, and their values."""
        assert self.summed is not None
        rows, values = torch_compat.sparse_parts(self.summed)
        if self._distinct_rows is None or not rows.is_set_to(self._distinct_rows):  # a hook changed its structure
            self.summed = self._publish(self.summed.coalesce())
            rows, values = torch_compat.sparse_parts(self.summed)
            self._distinct_rows = rows
        return rows[0], values

    def values(self) -> Tensor:
        """The numbers in the summed gradient, as a plain tensor that can be changed in place."""
        assert self.summed is not None
        return self.touched()[1] if self.summed.is_sparse else self.summed.as_subclass(Tensor)

    def squared_norm(self, found: float | None = None) -> float:
        """Of this rank's part, from what the kernel has ``found``. It is finite exactly when every element is."""
        total = float(kernels.squared_norm(self.values())) if found is None else found
        if math.isfinite(total) or not (values := self.values()).isfinite().all():
            return total
        return min(float(values.double().square().sum()), _HUGE)  # only the squares overflowed

    def poison(self) -> None:
        """Show a GradScaler on this rank the overflow that another rank found."""
        values = self._shard.new_full((1, self._shard.shape[1]), torch.inf)
        self.summed = self._publish(self._sparse(self._shard.new_zeros(1, dtype=torch.int64), values))

    def _sparse(self, rows: Tensor, values: Tensor) -> Tensor:
        return torch.sparse_coo_tensor(rows[None], values, self._shard.shape, check_invariants=False)

    def _publish(self, tensor: Tensor) -> Tensor:
        tensor.__class__ = ShardGradient
        vars(tensor)["gradient"] = proxy(self)
        return tensor
