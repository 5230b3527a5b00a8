"""An optimizer's own step on a shard whose rows lie among those of other ranks, as they do on shared memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat


@contextmanager
def closed(shard: Tensor) -> Iterator[Tensor]:
    """Contiguous rows, which are copied back. A fused step would run over the gaps, and others may call ``view``."""
    rows = shard.contiguous()
    yield rows
    if rows is not shard:
        shard.copy_(rows)


class SparseByRows(torch_compat.DispatchMode):
    """Adds a sparse tensor with ``index_add_``. For rows with gaps, torch's own way takes an operator for each row."""

    @override
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.add_.Tensor and not args[0].is_contiguous() and not args[0].is_sparse:
            target, change = args
            is_by_rows = isinstance(change, Tensor) and change.is_sparse and change.sparse_dim() == 1
            if is_by_rows and (change.shape, change.dtype) == (target.shape, target.dtype):
                rows, values = torch_compat.sparse_parts(change)
                return target.index_add_(0, rows[0], values, **kwargs or {})
        return func(*args, **kwargs or {})
