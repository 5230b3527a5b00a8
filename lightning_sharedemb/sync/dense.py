"""Average the gradients of replicated parameters over the ranks that run them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.patching import can_thaw, patched, unfrozen
from lightning_sharedemb.base.profiling import Stage
from lightning_sharedemb.ranks.placement import Ranks, union
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.sync.buckets import buckets
from lightning_sharedemb.sync.overlap import Overlap, Version
from lightning_sharedemb.sync.own_parts import OwnParts
from lightning_sharedemb.sync.renorm import Renormalizer
from lightning_sharedemb.transport import fsdp
from lightning_sharedemb.transport.heap import Heap
from lightning_sharedemb.transport.tensors import gather, summable
from lightning_sharedemb.transport.transport import Transport, as_one

GradientSync = Callable[[Tensor, Any], None]
_CARRIED_BYTES = 1 << 18


class Changes(NamedTuple):
    """What backward has touched since the last average, with parameters by their index. The exchange merges them."""

    dense: set[int]
    sparse: set[int]
    carried: np.ndarray | None
    """The gradients themselves, end to end, if all are so few that the meeting can add them up."""
    buckets_sent: int
    stale: set[int]
    """Those that have changed since their bucket was sent."""


class DenseGradients:
    """Averages the gradients of replicated parameters over the ranks that run them.

    Averaging twice changes nothing, so it is safe after any number of backward calls.
    """

    def __init__(self, transport: Transport, custom: GradientSync | None) -> None:
        self.holders: dict[Tensor, Ranks] = {}
        """The ranks that run each parameter."""
        self.own_parts = OwnParts(transport.device)
        self._transport = transport
        self._control = transport.control
        self._custom = custom
        self._averaged: dict[int, Version] = {}
        self._seen: set[int] = set()
        """The parameters that have had a dense gradient on any rank, and so are likely to get one again."""
        self._changed_late: set[int] = set()
        self._carried: dict[int, Tensor] = {}
        self._copied = WeakIdKeyDictionary()
        """The gradients that are known not to lie in a CUDA graph's memory."""
        self._overlap = Overlap(self._control, on_gpu=transport.sums_on_device)
        self._hooks = ExitStack()
        self._renormalizers: list[Renormalizer] = []

    def track(self, parameter: Tensor, models: Sequence[Ranks]) -> None:
        """Average a parameter from now on, over the ranks of the models that hold it, unless FSDP does."""
        if fsdp.holds(parameter):
            return
        ranks = union(models)
        self.holders[parameter] = ranks
        if len(ranks) > 1:
            self._add_hook(parameter, partial(self.own_parts.before_accumulating, parameter))
        if len(set(models)) > 1:
            self._add_hook(parameter, partial(self._weigh, len(ranks)))
        heap = self._transport.heap if len(ranks) > 1 and parameter.is_floating_point() and not self._custom else None
        if heap and heap.suits(parameter.data):
            self._add_hook(parameter, partial(_into_heap, heap, parameter))
            self._hooks.callback(_out_of_heap, heap, parameter)

    def track_max_norm(self, module: nn.Embedding | nn.EmbeddingBag) -> None:
        renormalizer = Renormalizer(self._control, module)
        self._renormalizers.append(renormalizer)
        self._hooks.callback(renormalizer.hook.remove)

    def equalize_renormalized(self) -> None:
        """Every rank calls it."""
        for renormalizer in self._renormalizers:
            renormalizer()

    @property
    def has_custom_sync(self) -> bool:
        return self._custom is not None

    def is_held_here(self, parameter: Tensor) -> bool:
        return self._control.rank in self.holders.get(parameter, self._control.everyone)

    def release(self) -> None:
        """Leave the parameters without hooks, and their gradients in ordinary memory."""
        self._overlap.close()
        self._hooks.close()

    def expect_exchange(self, expected: bool, has_direct_calls: bool) -> None:
        """Whether the gradients of the next backward pass may set out as soon as they exist."""
        self._overlap.expect_exchange(expected, has_direct_calls)

    @contextmanager
    def plain_pass(self, then_exchange: bool) -> Iterator[None]:
        """Around one call of ``backward`` and nothing else."""
        self.own_parts.compare(self.own_parts.parameters)
        self.own_parts.count_pass()
        with patched(self.own_parts, is_in_plain_pass=True):
            yield
        if not then_exchange:
            self.own_parts.measure(each for each in self.unaveraged().values() if len(self.holders[each]) > 1)

    def awaits_gradients(self) -> bool:
        """Whether this backward pass has yet to reach a bucket that it will send."""
        return self._overlap.awaits_gradients()

    def outlast_cuda_graphs(self) -> None:
        """After a backward pass that a forward may follow. A CUDA graph takes back its gradients' memory at that."""
        if torch_compat.replays_cuda_graphs(self._transport.device):
            self.own_parts.compare(own := self.own_parts.parameters)
            for parameter in self.holders:
                if parameter.grad is not None and parameter.grad not in self._copied:
                    parameter.grad = parameter.grad.clone()
                    self._copied[parameter.grad] = None
            self.own_parts.measure(own)  # A copy is aligned differently, so it may be added up in another order.

    def changes(self) -> Changes | None:
        if self._control.size == 1 and not self._custom:
            return None
        dense: set[int] = set()
        sparse: set[int] = set()
        for index, parameter in self.unaveraged().items():
            assert parameter.grad is not None
            (sparse if parameter.grad.is_sparse else dense).add(index)
        carried = None
        if any(parameter.grad is not None for parameter in self._carried.values()):
            carried = summable(torch.cat([_dense_gradient(each).reshape(-1) for each in self._carried.values()]))
        buckets_sent, stale = self._overlap.progress()
        return Changes(dense, sparse, carried, buckets_sent, stale)

    def needs_meetings(self, changes: Changes | None) -> bool:
        """Whether :meth:`average` makes any."""
        return changes is not None and bool(changes.sparse or self._custom)

    def average(self, changes: Changes | None) -> None:
        """Average whatever changed on any rank, just after the exchange. One that did not use it counts as zero."""
        if changes is None or not (changes.dense or changes.sparse or changes.buckets_sent):
            return
        with Stage.DENSE.range(), torch.no_grad():
            held = [(index, parameter) for index, parameter in enumerate(self.holders) if self.is_held_here(parameter)]
            self._average_dense(changes, {index: parameter for index, parameter in held if index in changes.dense})
            for index, parameter in held:
                if index in changes.sparse and index not in changes.dense:
                    self._average_sparse(parameter, self.holders[parameter])
                if index in changes.sparse or index in changes.dense:
                    assert parameter.grad is not None
                    self._averaged[index] = Version(parameter.grad)

    @contextmanager
    def changing_alike(self) -> Iterator[None]:
        """All ranks make the same change in the block, so a gradient that was the average needs no other."""
        changed = self.unaveraged()
        yield
        for index, parameter in enumerate(self.holders):
            if parameter.grad is not None and index not in changed:
                self._averaged[index] = Version(parameter.grad)

    def plan(self, changes: Changes | None) -> None:
        """Choose how the next gradients travel, from what the ranks have had so far. Every rank calls it."""
        if changes is None or self._custom or (changes.dense <= self._seen and not changes.stale):
            return
        self._seen |= changes.dense
        self._changed_late |= changes.stale
        device = self._transport.device
        usual = {}
        for index, (parameter, ranks) in enumerate(self.holders.items()):
            is_plain = parameter.device.type == device.type and parameter.is_floating_point()
            if index in self._seen and ranks == self._control.everyone and is_plain:
                usual[index] = parameter
        is_small = device.type == "cpu" and sum(parameter.nbytes for parameter in usual.values()) <= _CARRIED_BYTES
        self._carried = usual if is_small else {}
        if self._transport.overlaps_backward and not is_small:
            self._overlap.plan({index: usual[index] for index in usual if index not in self._changed_late})

    def checksum(self) -> Tensor:
        """A float64 that is finite if all gradients on this rank are."""
        sums = [parameter.grad.sum(dtype=torch.float64) for parameter in self.holders if parameter.grad is not None]
        return sum(sums, torch.zeros((), dtype=torch.float64, device=self._transport.device))

    def unaveraged(self) -> dict[int, Tensor]:
        """The parameters of this rank whose gradient is not the last average, by their index."""
        found = {}
        for index, parameter in enumerate(self.holders):
            grad, averaged = parameter.grad, self._averaged.get(index)
            if grad is not None and not (averaged and averaged.is_that_of(grad)) and self.is_held_here(parameter):
                found[index] = parameter
        return found

    def _add_hook(self, parameter: Tensor, hook: Callable[[Tensor], Tensor | None]) -> None:
        if can_thaw(parameter):
            with unfrozen(parameter):
                self._hooks.callback(parameter.register_hook(hook).remove)

    def _weigh(self, holders: int, grad: Tensor) -> Tensor:
        """The average will be over all ranks that hold the parameter, but each model's loss is a mean over its own."""
        return grad * (holders / len(self._control.running))

    def _average_dense(self, changes: Changes, changed: dict[int, Tensor]) -> None:
        """Take the means that the meeting or the buckets have brought, and work out the others."""
        for parameter in changed.values():
            grad = _dense_gradient(parameter)
            parameter.grad = grad if torch_compat.memory_holds_values(grad) else grad.clone()
        if changes.carried is not None:
            mean = torch.from_numpy(changes.carried / self._control.size)
            parts = dict(zip(self._carried, torch_compat.unflatten(mean, list(self._carried.values()))))
            changed = _take_means(changed, parts)
        if self._custom:
            self._average_by_ranks(changed, self._average_as_user_says)
        elif changes.buckets_sent or not changes.dense <= self._carried.keys():
            with self._control.committed():
                means = self._overlap.finish(changes.buckets_sent, changes.dense - changes.stale)
                self._average_by_ranks(_take_means(changed, means), self._transport.average)

    def _average_by_ranks(self, changed: dict[int, Tensor], average: Callable[[list[Tensor], Ranks], None]) -> None:
        """All ranks come first, since those who leave out a later average go on to the next meeting."""
        by_ranks: dict[Ranks, list[Tensor]] = {}
        for parameter in changed.values():
            if len(self.holders[parameter]) > 1 or self._custom:
                by_ranks.setdefault(self.holders[parameter], []).append(_dense_gradient(parameter))
        for ranks in sorted(by_ranks, key=lambda ranks: (-len(ranks), ranks)):
            for grads in buckets(by_ranks[ranks]):
                vectors = [grad.contiguous().view(-1) for grad in grads]
                average(vectors, ranks)
                for grad, vector in zip(grads, vectors):
                    if not grad.is_contiguous():
                        grad.copy_(vector.view(grad.shape))

    def _average_as_user_says(self, vectors: Sequence[Tensor], ranks: Ranks) -> None:
        assert self._custom is not None
        with as_one(vectors) as flat:
            with self._control.lending_group(Point.GRADIENT_SYNC, ranks) as group:
                returned: Any = self._custom(flat, group)
            if returned is not None and returned is not flat:
                raise TypeError("gradient_sync returned a value. It must finish averaging in place, and return None.")

    def _average_sparse(self, parameter: Tensor, ranks: Ranks) -> None:
        """For a sparse embedding that stays replicated: every rank collects all touched rows."""
        if parameter.grad is None:
            rows = parameter.new_empty(1, 0, dtype=torch.int64)
            values = parameter.detach()[:0]
        else:
            rows, values = torch_compat.sparse_parts(parameter.grad.coalesce())
        rows = torch.cat(gather(self._control, Point.SPARSE_SUM, rows, ranks), dim=1)
        values = torch.cat(gather(self._control, Point.SPARSE_SUM, values, ranks)) / len(ranks)
        parameter.grad = torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False).coalesce()


def _dense_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()


def _take_means(changed: dict[int, Tensor], means: dict[int, Tensor]) -> dict[int, Tensor]:
    """Copy the means that are known into their gradients. Returns the other parameters."""
    known = [index for index in changed if index in means]
    if known:
        torch_compat.copy_all([_dense_gradient(changed[index]) for index in known], [means[index] for index in known])
    return {index: parameter for index, parameter in changed.items() if index not in means}


def _into_heap(heap: Heap, parameter: Tensor, grad: Tensor) -> Tensor | None:
    """Copy what is about to become ``.grad`` while it is in the cache, and let backward reuse its memory."""
    if not torch.compiler.is_compiling() and parameter.grad is None and heap.suits(grad):
        shared = heap.empty(grad.shape, grad.dtype)
        shared.copy_(grad)
        return shared
    return None


def _out_of_heap(heap: Heap, parameter: Tensor) -> None:
    grad = parameter.grad
    if grad is not None and heap.suits(grad) and heap.offset_of(grad) is not None:
        parameter.grad = grad.clone()
