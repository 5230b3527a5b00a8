"""A feature's lookup, bound to all that stays the same from call to call."""

from functools import partial

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.kernels.arguments import Bags, Pooling
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table.backward import RecordGradient, Trace
from lightning_sharedemb.table.batch import Output
from lightning_sharedemb.table.features import Feature, Input
from lightning_sharedemb.table.lookup import look_up_one
from lightning_sharedemb.table.reading import explain_id


class BoundLookup:
    """It gives what :func:`look_up_one` gives for ids alone, and leaves to that any call that is not the usual one.

    The usual call has int64 ids on the run's device, reads rows in place, and is not watched by a profiler or a tracer.
    """

    def __init__(self, feature: Feature) -> None:
        group = feature.table.group
        self.feature = feature
        self._features = (feature,)
        self._group, self._store, self._control, self._device = group, group.store, group.control, group.device
        self._ranges = (feature.id_range(1),)
        self._explain = partial(explain_id, self._features)
        self._is_usual = group.store.reads_in_place and feature.mode != "max" and feature.dtype is group.store.dtype

    def __call__(self, ids: Tensor) -> Tensor:
        feature = self.feature
        is_usual = self._is_usual and type(ids) is Tensor and ids.dtype is torch.int64 and ids.device == self._device
        if not is_usual or ids.is_nested or (feature.mode and ids.dim() != 2) or torch_compat.is_watched():
            return look_up_one(feature, Input(ids))
        self._control.refuse_fork(Point.LOOKUP)
        addresses, rows, pooling = self._group.transport.read(partial(self._read, ids))
        if torch.is_grad_enabled():
            outputs = (Output(ids.numel(), ids.numel() if pooling is None else ids.shape[0]),)
            trace = Trace(self._group, self._features, outputs, addresses, pooling, None, len(self._control.running))
            (rows,) = RecordGradient.apply(feature.weight, None, trace, (rows,))
        if pooling is None and ids.dim() != 1:
            return torch_compat.reshaped(rows, (*ids.shape, self._store.width))
        return rows

    def _read(self, ids: Tensor) -> tuple[Tensor, Tensor, Pooling | None]:
        store, mode, checked = self._store, self.feature.mode, self._group.errors.checked
        flat = ids if ids.stride() == (1,) else ids.contiguous().view(-1)
        if mode is None:
            return *checked(self._explain, self._device, store.look_up, flat, self._ranges), None
        addresses = checked(self._explain, self._device, store.addresses.locate, flat, self._ranges)
        return addresses, *store.read(addresses, Bags(ids.shape[0], None, None, mode == "mean"))
