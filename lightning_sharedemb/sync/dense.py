"""Average the gradients of replicated parameters over the ranks that run them."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_sharedemb import kernels, torch_compat
from lightning_sharedemb.distributed.heap import Heap
from lightning_sharedemb.distributed.placement import Group
from lightning_sharedemb.distributed.tensors import gather
from lightning_sharedemb.distributed.transport import Transport, as_one
from lightning_sharedemb.sync.buckets import buckets

GradientSync = Callable[[Tensor, Any], None]
Changes = dict[int, bool]
"""The parameters whose gradient changed on one rank, by index, and whether that gradient is sparse."""


class DenseGradients:
    """Averaging twice changes nothing, so it is safe after any number of backward calls."""

    def __init__(self, transport: Transport, custom: GradientSync | None) -> None:
        self.groups: dict[Tensor, Group] = {}
        self._transport = transport
        self._world = transport.world
        self._custom = custom
        self._averaged: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._hooks: dict[Tensor, RemovableHandle] = {}

    def release(self) -> None:
        """Leave the parameters without hooks, and their gradients in ordinary memory."""
        heap = self._transport.heap
        while heap and self._hooks:
            parameter, hook = self._hooks.popitem()
            hook.remove()
            if (grad := parameter.grad) is not None and heap.suits(grad) and heap.offset_of(grad) is not None:
                parameter.grad = grad.clone()

    def changes(self) -> Changes:
        """What backward has touched here since the last average."""
        found: Changes = {}
        if self._world.size > 1 or self._custom:
            for index, parameter in enumerate(self.groups):
                if (grad := parameter.grad) is not None:
                    last = self._averaged.get(index)
                    if last is None or last[0]() is not grad or last[1] != torch_compat.version(grad):
                        found[index] = grad.is_sparse
        return found

    @torch.no_grad()
    def average(self, changes: Sequence[Changes]) -> None:
        """Average whatever changed on any rank. A rank that did not use a parameter counts as zero."""
        if not any(changes):
            return
        dense: dict[Group, list[Tensor]] = {}
        done: dict[int, Tensor] = {}
        for index, (parameter, group) in enumerate(self.groups.items()):
            kinds = [changes[rank][index] for rank in group if index in changes[rank]]
            if not kinds or self._world.rank not in group:
                continue
            done[index] = parameter
            if all(kinds):
                self._average_sparse(parameter, group)
                continue
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            if not torch_compat.memory_holds_values(parameter.grad):
                parameter.grad = parameter.grad.clone()
            dense.setdefault(group, []).append(parameter.grad)
            if len(group) > 1 and parameter not in self._hooks:
                self._send_to_heap(parameter, parameter.grad)
        for group in sorted(dense):
            for bucket in buckets(dense[group]) if len(group) > 1 or self._custom else ():
                vectors = [grad.contiguous().view(-1) for grad in bucket]
                (self._average_as_user_says if self._custom else self._transport.average)(vectors, group)
                for grad, vector in zip(bucket, vectors):
                    if not grad.is_contiguous():
                        grad.copy_(vector.view(grad.shape))
        for index, parameter in done.items():
            assert parameter.grad is not None
            self._averaged[index] = weakref.ref(parameter.grad), torch_compat.version(parameter.grad)

    def finite(self) -> bool:
        grads = (parameter.grad for parameter in self.groups)
        sums = [grad.sum(dtype=torch.float64) for grad in grads if grad is not None]
        return not sums or bool(torch.stack(sums).isfinite().all())

    def _send_to_heap(self, parameter: Tensor, grad: Tensor) -> None:
        heap = self._transport.heap
        if heap and not self._custom and heap.suits(grad) and parameter.requires_grad:
            self._hooks[parameter] = parameter.register_hook(partial(_into_heap, heap, parameter))

    def _average_as_user_says(self, vectors: Sequence[Tensor], group: Group) -> None:
        assert self._custom is not None
        with as_one(vectors) as flat:
            self._world.meet("gradient_sync", None, group)
            returned: Any = self._custom(flat, self._world.process_group(group))
            if returned is not None and returned is not flat:
                raise TypeError("gradient_sync returned a value. It must finish averaging in place, and return None.")

    def _average_sparse(self, parameter: Tensor, group: Group) -> None:
        """For a sparse embedding that stays replicated: every rank collects all touched rows."""
        if parameter.grad is None:
            rows, values = parameter.new_empty(1, 0, dtype=torch.int64), parameter.detach()[:0]
        else:
            rows, values = torch_compat.sparse_parts(parameter.grad.coalesce())
        tag = "the sum of a sparse gradient"
        rows = torch.cat(gather(self._world, tag, rows, group), dim=1)
        values = torch.cat(gather(self._world, tag, values, group)) / len(group)
        parameter.grad = torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False).coalesce()


def _into_heap(heap: Heap, parameter: Tensor, grad: Tensor) -> Tensor | None:
    """Copy what is about to become ``.grad`` while it is in the cache, and let backward reuse its memory."""
    if not torch.compiler.is_compiling() and parameter.grad is None and heap.suits(grad):
        shared = heap.empty(grad.shape, grad.dtype)
        kernels.stream(shared, grad)
        return shared
    return None
