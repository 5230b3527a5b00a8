"""A feature's lookup, bound to all that stays the same from call to call."""

from functools import cached_property, partial

import torch
from torch import Tensor

from lightning_sharedemb.base import profiling, torch_compat
from lightning_sharedemb.kernels.arguments import Bags, Pooling, Reader
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table.backward import RecordGradient, Trace
from lightning_sharedemb.table.batch import Output
from lightning_sharedemb.table.features import Feature, Input
from lightning_sharedemb.table.lookup import look_up_one
from lightning_sharedemb.table.reading import explain_id

_record = torch_compat.bare_apply(RecordGradient)


class BoundLookup:
    """It gives what :func:`look_up_one` gives for ids alone, and leaves to that any call that is not the usual one.

    The usual call has int64 ids on the run's device, reads rows in place, and is not watched by a profiler or a tracer.
    No transform of ``torch.func`` may be at work.
    """

    def __init__(self, feature: Feature) -> None:
        group = feature.table.group
        self.feature = feature
        self._features = (feature,)
        self._group, self._store, self._control, self._device = group, group.store, group.control, group.device
        self._ranges = (feature.id_range(1),)
        self._explain = partial(explain_id, self._features)
        has_kernel = feature.mode in (None, "sum", "mean")
        self._is_usual = has_kernel and feature.dtype is group.store.dtype

    def __call__(self, ids: Tensor) -> Tensor:
        feature, group = self.feature, self._group
        is_usual = self._is_usual and type(ids) is Tensor and ids.dtype is torch.int64 and ids.device == self._device
        is_usual = is_usual and self._store.reads_in_place
        if not is_usual or ids.is_nested or (feature.mode and ids.dim() != 2) or profiling.is_watched():
            return look_up_one(feature, Input(ids))
        self._control.refuse_fork(Point.LOOKUP)
        flat = ids if ids.stride() == (1,) else ids.contiguous().view(-1)
        if feature.mode is None:
            addresses, rows = group.transport.read(
                group.errors.checked, self._explain, self._device, self._reader, flat
            )
            pooling = None
        else:
            addresses, rows, pooling = group.transport.read(self._pool, flat, ids.shape[0])
        if feature.trainable and torch.is_grad_enabled():
            outputs = (Output(flat.numel(), flat.numel() if pooling is None else ids.shape[0]),)
            trace = Trace(group, self._features, outputs, addresses, pooling, None, len(self._control.running))
            (rows,) = _record(feature.weight, None, trace.before_backward(), (rows,))
        if pooling is None and flat is not ids:
            return torch_compat.reshaped(rows, (*ids.shape, self._store.width))
        return rows

    @cached_property
    def _reader(self) -> Reader:
        return self._store.reader(self._ranges, self._device)

    def _pool(self, ids: Tensor, bags: int) -> tuple[Tensor, Tensor, Pooling | None]:
        store, checked = self._store, self._group.errors.checked
        addresses = checked(self._explain, self._device, store.addresses.locate, ids, self._ranges)
        return addresses, *store.read(addresses, Bags(bags, None, None, self.feature.mode == "mean"))
