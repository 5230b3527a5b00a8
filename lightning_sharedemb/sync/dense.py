"""Average the gradients of replicated parameters over the ranks that run them."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_sharedemb import kernels, torch_compat
from lightning_sharedemb.distributed.heap import Heap
from lightning_sharedemb.distributed.placement import Ranks, union
from lightning_sharedemb.distributed.points import Point
from lightning_sharedemb.distributed.tensors import gather
from lightning_sharedemb.distributed.transport import Transport, as_one
from lightning_sharedemb.patching import unfrozen
from lightning_sharedemb.profiling import Stage
from lightning_sharedemb.sync.buckets import buckets
from lightning_sharedemb.sync.renorm import Renormalizer

GradientSync = Callable[[Tensor, Any], None]
Changes = dict[int, bool]
"""The parameters whose gradient changed on one rank, by index, and whether that gradient is sparse."""


class DenseGradients:
    """Averaging twice changes nothing, so it is safe after any number of backward calls."""

    def __init__(self, transport: Transport, custom: GradientSync | None) -> None:
        self.holders: dict[Tensor, Ranks] = {}
        """The ranks that run each parameter."""
        self._transport = transport
        self._control = transport.control
        self._custom = custom
        self._averaged: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._heap_hooks: dict[Tensor, RemovableHandle] = {}
        self._other_hooks: list[RemovableHandle] = []
        self._renormalizers: list[Renormalizer] = []

    def track(self, parameter: Tensor, models: Sequence[Ranks]) -> None:
        """Average a parameter from now on, over the ranks of the models that hold it."""
        self.holders[parameter] = ranks = union(models)
        if len(set(models)) > 1 and parameter.is_floating_point():
            with unfrozen(parameter):
                self._other_hooks.append(parameter.register_hook(partial(self._weigh, len(ranks))))

    def track_max_norm(self, module: nn.Embedding | nn.EmbeddingBag) -> None:
        self._renormalizers.append(renormalizer := Renormalizer(self._control, module))
        self._other_hooks.append(renormalizer.hook)

    def equalize_renormalized(self) -> None:
        """Every rank calls it."""
        for renormalizer in self._renormalizers:
            renormalizer()

    def is_held_here(self, parameter: Tensor) -> bool:
        return self._control.rank in self.holders.get(parameter, self._control.everyone)

    def release(self) -> None:
        """Leave the parameters without hooks, and their gradients in ordinary memory."""
        for hook in self._other_hooks:
            hook.remove()
        heap = self._transport.heap
        while heap and self._heap_hooks:
            parameter, hook = self._heap_hooks.popitem()
            hook.remove()
            if (grad := parameter.grad) is not None and heap.suits(grad) and heap.offset_of(grad) is not None:
                parameter.grad = grad.clone()

    def changes(self) -> Changes:
        """What backward has touched here since the last average."""
        found: Changes = {}
        if self._control.size > 1 or self._custom:
            for index, parameter in enumerate(self.holders):
                if (grad := parameter.grad) is not None:
                    last = self._averaged.get(index)
                    if last is None or last[0]() is not grad or last[1] != torch_compat.version(grad):
                        found[index] = grad.is_sparse
        return found

    def average(self, changes: Sequence[Changes]) -> None:
        """Average whatever changed on any rank. A rank that did not use a parameter counts as zero."""
        if any(changes):
            with Stage.DENSE.range(), torch.no_grad():
                self._average(changes)

    def _average(self, changes: Sequence[Changes]) -> None:
        dense: dict[Ranks, list[Tensor]] = {}
        done: dict[int, Tensor] = {}
        for index, (parameter, ranks) in enumerate(self.holders.items()):
            kinds = [changes[rank][index] for rank in ranks if index in changes[rank]]
            if not kinds or self._control.rank not in ranks:
                continue
            done[index] = parameter
            if all(kinds):
                self._average_sparse(parameter, ranks)
                continue
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            if not torch_compat.memory_holds_values(parameter.grad):
                parameter.grad = parameter.grad.clone()
            dense.setdefault(ranks, []).append(parameter.grad)
            if len(ranks) > 1 and parameter not in self._heap_hooks:
                self._send_to_heap(parameter, parameter.grad)
        for ranks in sorted(dense):
            if len(ranks) > 1 or self._custom:
                for bucket in buckets(dense[ranks]):
                    self._average_bucket(bucket, ranks)
        for index, parameter in done.items():
            assert parameter.grad is not None
            self._averaged[index] = weakref.ref(parameter.grad), torch_compat.version(parameter.grad)

    def checksum(self) -> Tensor:
        """A float64 that is finite if all gradients on this rank are."""
        sums = [parameter.grad.sum(dtype=torch.float64) for parameter in self.holders if parameter.grad is not None]
        return sum(sums, torch.zeros((), dtype=torch.float64, device=self._transport.device))

    def _weigh(self, holders: int, grad: Tensor) -> Tensor:
        """The average will be over all ranks that hold the parameter, but each model's loss is a mean over its own."""
        return grad * (holders / len(self._control.running))

    def _average_bucket(self, grads: Sequence[Tensor], ranks: Ranks) -> None:
        vectors = [grad.contiguous().view(-1) for grad in grads]
        if self._custom:
            self._average_as_user_says(vectors, ranks)
        else:
            self._transport.average(vectors, ranks)
        for grad, vector in zip(grads, vectors):
            if not grad.is_contiguous():
                grad.copy_(vector.view(grad.shape))

    def _send_to_heap(self, parameter: Tensor, grad: Tensor) -> None:
        heap = self._transport.heap
        if heap and not self._custom and heap.suits(grad) and parameter.requires_grad:
            self._heap_hooks[parameter] = parameter.register_hook(partial(_into_heap, heap, parameter))

    def _average_as_user_says(self, vectors: Sequence[Tensor], ranks: Ranks) -> None:
        assert self._custom is not None
        with as_one(vectors) as flat:
            self._control.barrier(Point.GRADIENT_SYNC, ranks)
            returned: Any = self._custom(flat, self._control.process_group(ranks))
            if returned is not None and returned is not flat:
                raise TypeError("gradient_sync returned a value. It must finish averaging in place, and return None.")

    def _average_sparse(self, parameter: Tensor, ranks: Ranks) -> None:
        """For a sparse embedding that stays replicated: every rank collects all touched rows."""
        if parameter.grad is None:
            rows, values = parameter.new_empty(1, 0, dtype=torch.int64), parameter.detach()[:0]
        else:
            rows, values = torch_compat.sparse_parts(parameter.grad.coalesce())
        rows = torch.cat(gather(self._control, Point.SPARSE_SUM, rows, ranks), dim=1)
        values = torch.cat(gather(self._control, Point.SPARSE_SUM, values, ranks)) / len(ranks)
        parameter.grad = torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False).coalesce()


def _into_heap(heap: Heap, parameter: Tensor, grad: Tensor) -> Tensor | None:
    """Copy what is about to become ``.grad`` while it is in the cache, and let backward reuse its memory."""
    if not torch.compiler.is_compiling() and parameter.grad is None and heap.suits(grad):
        shared = heap.empty(grad.shape, grad.dtype)
        kernels.stream(shared, grad)
        return shared
    return None
