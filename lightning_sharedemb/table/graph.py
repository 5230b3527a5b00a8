"""A sharded weight in the autograd graph.

It is a real leaf, but a lookup's backward only records rows for their owners. A tensor with the table's shape is built
when something will see it: a hook, ``autograd.grad``, or the backward of a read of the whole table.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from lightning_sharedemb.base import streams, torch_compat
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.base.patching import unfrozen
from lightning_sharedemb.table.features import Feature
from lightning_sharedemb.table.shard_gradient import entries
from lightning_sharedemb.table.table import Table


class Destination(Enum):
    """Where a backward pass sends a weight's gradient."""

    NOWHERE = auto()
    """The weight was frozen after the forward, or is not among the pass's ``inputs``."""
    OWNERS = auto()
    """To the owners of the rows, without a tensor of the table's shape."""
    TENSOR = auto()
    """Into a tensor of the table's shape, for a hook or for ``autograd.grad``."""


class _PartialBackward(NamedTuple):
    """A backward pass that is for some ``inputs`` only, with the tables among them."""

    tables: set[Table]
    found: dict[Table, Tensor] | None
    """For ``autograd.grad``: what has come through an anchor."""
    creates_graph: bool


class _ForLateHooks(dict[Table, tuple[Feature, Tensor]]):
    """What has come through anchors in one backward pass, for weights that were given a hook after the forward."""

    def deliver(self) -> None:
        for feature, grad in self.values():
            torch.autograd.backward([_edge(feature.weight)], [grad])


_partial_passes: list[_PartialBackward] = []
_for_late_hooks: WeakValueDictionary[int, _ForLateHooks] = WeakValueDictionary()
"""By the number of the pass, which holds each until it ends."""


def destination(feature: Feature, accumulator: Node) -> Destination:
    """From inside a backward pass, for a use that has the weight itself as its leaf."""
    receives = torch_compat.receives_gradient(accumulator)
    if receives is None:
        return Destination.TENSOR
    if not receives:
        return Destination.NOWHERE
    with torch_compat.without_subclass_dispatch():
        return _destination(feature)


def detours(features: Sequence[Feature], is_compiled: bool) -> dict[int, tuple[Feature, Destination]]:
    """From inside a backward pass, for uses whose leaf is an anchor: the tables that do not just go to the owners.

    A compiled backward runs whatever the pass is for, so it must ask whether that reaches each table's own anchor.
    """
    others: dict[int, tuple[Feature, Destination]] = {}
    with torch_compat.without_subclass_dispatch():
        for feature in features:
            is_unreached = is_compiled and torch_compat.receives_gradient(feature.table.anchor_accumulator) is False
            if is_unreached or (_partial_passes and feature.table not in _partial_passes[-1].tables):
                destination = Destination.NOWHERE
            elif _partial_passes and _partial_passes[-1].found is not None:
                destination = Destination.TENSOR
            else:
                destination = _destination(feature)
            if destination is not Destination.OWNERS:
                others[feature.table.number] = feature, destination
    return others


def deliver(feature: Feature, grad: Tensor, is_compiled: bool) -> None:
    """Past an anchor: to ``autograd.grad``, or to a hook that was registered after the forward."""
    table, request = feature.table, _partial_passes[-1] if _partial_passes else None
    if request is not None and request.found is not None:
        if is_compiled and request.creates_graph:
            raise RuntimeError(
                f"The gradient of '{table.name}' cannot be differentiated again, since torch.compile has no double"
                " backward. Leave create_graph=True out, or look the rows up outside the compiled function."
            )
        request.found[table] = _sum(request.found.get(table), grad)
        return
    if request is None and torch_compat.receives_gradient(_edge(feature.weight).node):
        raise RuntimeError(
            f"A hook on '{table.name}' would see its gradient in two parts, since it was registered after the lookup."
            " Register it before the forward pass."
        )
    if (parts := _for_late_hooks.get(number := torch_compat.backward_pass_number())) is None:
        parts = _for_late_hooks[number] = _ForLateHooks()
        torch_compat.after_backward(parts.deliver)
    parts[table] = feature, _sum(parts[table][1] if table in parts else None, grad)


def differentiate(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], kind: type[Any]) -> Any:
    """``autograd.grad`` or ``backward``, with weights of the class ``kind`` among the inputs.

    They go in as edges of the graph, because the pass may run model code again, which must still reach that class.
    """
    captures = func is torch.autograd.grad
    inputs = args[1] if captures else kwargs["inputs"]
    tables = [leaf.table if isinstance(leaf, kind) else None for leaf in inputs]
    anchors = {table.last_group.anchor for table in tables if table and table.last_group}
    anchors |= {table.anchor for table in tables if table and table.anchor is not None}
    edges = [*torch_compat.map_only(kind, _edge, list(inputs)), *anchors]
    request = _PartialBackward(set(filter(None, tables)), {} if captures else None, bool(kwargs.get("create_graph")))
    _partial_passes.append(request)
    try:
        if request.found is None:
            return func(*args, **kwargs | {"inputs": edges})
        native = func(args[0], edges, **kwargs | {"allow_unused": True, "materialize_grads": False})
    finally:
        _partial_passes.pop()
    grads = []
    for table, grad in zip(tables, native):
        if table in request.found:
            grad = _sum(grad, request.found[table])
        grads.append(grad)
    if kwargs.get("materialize_grads"):
        return tuple(torch.zeros_like(leaf) if grad is None else grad for leaf, grad in zip(inputs, grads))
    if not kwargs.get("allow_unused") and any(grad is None for grad in grads):
        raise RuntimeError("One of the inputs was not used in the graph. Set allow_unused=True if that is intended.")
    return tuple(grads)


def has_hooks(weight: Tensor) -> bool:
    """Besides that of :func:`collecting`. Ask in ``without_subclass_dispatch``."""
    return torch_compat.gradient_hooks(weight) > 1


def record(table: Table, ids: Tensor, values: Tensor, is_dense: bool) -> None:
    """From inside a backward pass. A model's loss is the mean over its ranks."""
    gradient = table.gradient
    if gradient is not None and gradient.is_wanted():
        scale = gradient.outgoing.scale / len(table.control.running)
        gradient.outgoing.add_rows(table.number, ids, values, scale, is_dense)
        gradient.outgoing.coalesce_after_backward()


@contextmanager
def collecting(table: Table, weight: Tensor) -> Iterator[None]:
    """When a backward pass ends, record what it has put in ``.grad`` for the owners."""
    with unfrozen(weight):
        hook = weight.register_post_accumulate_grad_hook(partial(_collect_later, table))
    torch_compat.run_first(weight, hook)
    try:
        yield
    finally:
        hook.remove()
        torch_compat.set_grad(weight, None)


def _destination(feature: Feature) -> Destination:
    weight = feature.weight
    assert weight is not None
    if not weight.requires_grad:
        return Destination.NOWHERE
    if feature.table.gradient is None:
        raise feature.table.cannot_train()
    return Destination.TENSOR if has_hooks(weight) else Destination.OWNERS


def _edge(weight: Tensor | None) -> GradientEdge:
    assert weight is not None
    with torch_compat.without_subclass_dispatch(), torch_compat.untrapped(), torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(weight)


def _sum(earlier: Tensor | None, grad: Tensor) -> Tensor:
    """torch adds a sparse tensor to a dense one, and not the other way round."""
    if earlier is None:
        return grad
    return grad + earlier if earlier.is_sparse else earlier + grad


@never_compiled
def _collect_later(table: Table, weight: Tensor) -> None:
    """The user's post-accumulate hooks come next. They must find the gradient of earlier passes in ``.grad`` too."""
    grad, gradient = torch_compat.get_grad(weight), table.gradient
    if grad is None:
        return
    torch_compat.after_backward(partial(_collect, table, weight, streams.current(grad.device)))
    if gradient is None or not gradient.is_wanted() or not _has_accumulation_hooks(weight):
        return
    if (earlier := gradient.take_back_whole(table.number)) is not None:
        is_in_place = not torch.is_grad_enabled() and (grad.is_sparse or not earlier.is_sparse)  # as in torch
        torch_compat.set_grad(weight, earlier.add_(grad) if is_in_place else _sum(earlier, grad))
    elif gradient.has_values(table.number):
        torch_compat.set_grad(weight, None)
        raise RuntimeError(
            f"A post-accumulate hook on '{table.name}' would see only part of its gradient, since earlier backward"
            " passes have sent theirs to the owners of the rows. Register the hook before the step's first backward."
            " Under `placement`, or under manual optimization with `optimizer=`, a step can have only one."
        )


@never_compiled
def _collect(table: Table, weight: Tensor, made_on: torch.Stream | None) -> None:
    grad, gradient = torch_compat.get_grad(weight), table.gradient
    if grad is None:
        return
    streams.take_over(made_on, torch_compat.sparse_parts(grad) if grad.is_sparse else grad)
    torch_compat.set_grad(weight, None)
    if gradient is None or not gradient.is_wanted():
        return
    if _has_accumulation_hooks(weight) and not (gradient.at_batch_end or table.control.is_placed):
        gradient.keep_whole(table.number, grad.detach() if grad.requires_grad else grad)
    elif grad.is_sparse:
        record(table, *entries(grad.detach()), is_dense=False)
    else:
        gradient.outgoing.add_full(table.number, grad.detach(), gradient.outgoing.scale / len(table.control.running))


def _has_accumulation_hooks(weight: Tensor) -> bool:
    with torch_compat.without_subclass_dispatch():
        return torch_compat.accumulation_hooks(weight) > 1
