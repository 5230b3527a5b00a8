"""Average dense gradients during backward, in buckets of a fixed order."""

import weakref
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.patching import unfrozen
from lightning_sharedemb.ranks import groups
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.sync.buckets import buckets

_BUCKET_BYTES = 1 << 23


class Version:
    """Tells whether a gradient is still the tensor that it was, with the same values."""

    def __init__(self, grad: Tensor) -> None:
        self._grad = weakref.ref(grad)
        self._count = torch_compat.version(grad)

    def is_that_of(self, grad: Tensor) -> bool:
        return self._grad() is grad and self._count == torch_compat.version(grad)


class _Bucket:
    """Parameters whose gradients travel in one ``all_reduce``.

    It sends a copy of the gradients, so that nothing is lost if one changes afterwards.
    """

    def __init__(self, parameters: dict[int, Tensor]) -> None:
        self.parameters = parameters
        self.awaited: set[int] = set()
        """The parameters whose gradient this backward pass has yet to produce."""
        self.work: Any = None
        own = list(parameters.values())
        self.flat = own[0].new_empty(sum(parameter.numel() for parameter in own))
        self.parts = dict(zip(parameters, torch_compat.unflatten(self.flat, own)))
        self.sent: dict[int, tuple[Version, torch.UntypedStorage]] = {}
        """The gradients that are on their way. Their memory shows a write through ``.data``, which has no version."""

    @torch.no_grad()
    def send(self, group: Any, watched: set[torch.UntypedStorage]) -> None:
        """Gradients may share memory that is ``watched`` already, and a new watch would hide an earlier write."""
        for index, parameter in self.parameters.items():
            grad = parameter.grad
            if grad is None or grad.is_sparse or not self.fits(index):
                self.parts[index].zero_()
                continue
            torch.div(grad, group.size(), out=self.parts[index])
            storage = grad.untyped_storage()
            self.sent[index] = Version(grad), storage
            if storage not in watched:
                watched.add(storage)
                with suppress(RuntimeError):  # memory that torch cannot watch counts as changed
                    torch_compat.watch_memory(grad)
        self.work = dist.all_reduce(self.flat, group=group, async_op=True)

    def is_stale(self, index: int) -> bool:
        """Whether the gradient differs from what was sent."""
        grad = self.parameters[index].grad
        if grad is None or index not in self.sent:
            return grad is not None or index in self.sent
        version, storage = self.sent[index]
        is_same = version.is_that_of(grad) and grad.untyped_storage() is storage
        return not (is_same and torch_compat.is_memory_unwritten(grad))

    def fits(self, index: int) -> bool:
        """A parameter may have been given other ``.data``. Its gradient is then left out, and so counts as stale."""
        parameter, part = self.parameters[index], self.parts[index]
        return (parameter.shape, parameter.dtype, parameter.device) == (part.shape, part.dtype, part.device)


class Overlap:
    """Averages dense gradients while backward still runs.

    On the CPU, a rank sends a bucket as soon as it has the gradients, with no meeting. At the exchange the others catch
    up. So the buckets have a process group to themselves, which a failure aborts.

    On a GPU, a bucket sets out early only if all ranks meet to send it. NCCL's kernel spins until they have all joined
    it, and the host waits for it whenever it loads a kernel or frees memory. NCCL also needs one order on all ranks,
    and allows no other group meanwhile: neither that of a placed model, nor one that user code calls directly.
    """

    def __init__(self, control: Control, on_gpu: bool) -> None:
        self._control = control
        self._on_gpu = on_gpu
        self._group: Any = None
        self._buckets: list[_Bucket] = []
        self._hooks = ExitStack()
        self._sent = 0
        self._watched: set[torch.UntypedStorage] = set()
        """The memory of the gradients that have been sent."""
        self._is_expecting = False
        self._has_stopped = False

    def plan(self, parameters: Mapping[int, Tensor]) -> None:
        """Every rank calls it, after an exchange. Backward tends to reach the last parameters first."""
        self._hooks.close()
        self._buckets = []
        if self._has_stopped or not parameters:
            return
        indices = {parameter: index for index, parameter in parameters.items()}
        for some in buckets(reversed(indices), _BUCKET_BYTES):
            bucket = _Bucket({indices[parameter]: parameter for parameter in some})
            self._buckets.append(bucket)
            for index, parameter in bucket.parameters.items():
                with unfrozen(parameter):
                    hook = parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, bucket, index))
                self._hooks.callback(hook.remove)
        if self._group is None:
            self._group = self._open_group()
            self._control.waiting.on_failure.append(self._stop)

    def expect_exchange(self, expected: bool, has_direct_calls: bool) -> None:
        """Nothing is sent early if somebody else's hook follows ours, since it is likely to change the gradient."""
        self._is_expecting = expected
        if not expected:
            return
        for bucket in self._buckets:
            bucket.awaited = {index for index, parameter in bucket.parameters.items() if parameter.requires_grad}
            if any(torch_compat.accumulation_hooks(parameter) > 1 for parameter in bucket.parameters.values()):
                self._is_expecting = False
        if self._on_gpu and self._is_expecting and self._buckets:
            # A slow rank is waited for here, since no signal would end a wait on the thread of a GPU's backward.
            needs_other_groups = has_direct_calls or self._control.running != self._control.everyone
            are_all_here, needs_other_groups = self._control.try_to_combine(Point.BACKWARD, needs_other_groups)
            self._is_expecting = are_all_here and not needs_other_groups

    def awaits_gradients(self) -> bool:
        return self._is_expecting and self._sent < len(self._buckets)

    def progress(self) -> tuple[int, set[int]]:
        """How many buckets this rank has sent, and the parameters whose gradient has changed since."""
        sent = self._buckets[: self._sent]
        return self._sent, {index for bucket in sent for index in bucket.parameters if bucket.is_stale(index)}

    def finish(self, sent: int, wanted: Collection[int]) -> dict[int, Tensor]:
        """Inside ``committed``, catch up with the most that any rank has ``sent``. Returns the means ``wanted``."""
        while self._sent < sent:
            self._send_next()
        means: dict[int, Tensor] = {}
        for bucket in self._buckets[: self._sent]:
            self._control.finish(Point.DENSE_SUM, self._group, bucket.work, bucket.flat)
            bucket.work, bucket.sent = None, {}
            means |= {index: part for index, part in bucket.parts.items() if index in wanted and bucket.fits(index)}
        self._sent = 0
        self._watched.clear()
        return means

    def close(self) -> None:
        if self._group is not None:
            self._stop(False)
            self._control.waiting.on_failure.remove(self._stop)
            if not self._on_gpu:
                with suppress(ValueError, AssertionError):  # the user has destroyed all groups
                    dist.destroy_process_group(self._group)
        self._group = None

    def _open_group(self) -> Any:
        control = self._control
        if self._on_gpu:
            return control.groups.private(control.everyone, control.groups.device)
        with control.announced(Point.PROCESS_GROUP):
            return control.groups.new(control.everyone)

    def _on_gradient(self, bucket: _Bucket, index: int, _: Tensor) -> None:
        bucket.awaited.discard(index)
        while self._is_expecting and self._sent < len(self._buckets) and not self._buckets[self._sent].awaited:
            if self._on_gpu:
                self._send_with_all_ranks()
            else:
                self._send_next()

    def _send_with_all_ranks(self) -> None:
        """If a rank is elsewhere, this pass sends nothing more."""
        with self._control.uninterrupted():
            self._is_expecting = self._control.are_all_at(Point.DENSE_SUM)
            if self._is_expecting:
                with self._control.committed():
                    self._send_next()

    def _send_next(self) -> None:
        self._sent += 1
        self._buckets[self._sent - 1].send(self._group, self._watched)

    def _stop(self, _: bool) -> None:
        """After a failure, or at the end of the run."""
        if self._sent and not self._on_gpu:
            groups.abort(self._group)
            groups.abandon(self._group, *[bucket.work for bucket in self._buckets if bucket.work is not None])
        self._has_stopped = True
        self._sent = 0
        self._watched.clear()
        self.plan({})
