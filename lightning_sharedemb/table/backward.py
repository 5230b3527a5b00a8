"""A lookup's backward: from the rows' gradients to the gradient of the table's group."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from typing_extensions import override

from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.kernels.arguments import Pooling, Term
from lightning_sharedemb.table import graph
from lightning_sharedemb.table.batch import Output
from lightning_sharedemb.table.coalescing import CountedRows, FetchedRows, RowGradients
from lightning_sharedemb.table.features import Feature
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.shard_gradient import sparse_rows


class Trace(NamedTuple):
    """What backward needs of a lookup."""

    group: TableGroup
    features: Sequence[Feature]
    outputs: Sequence[Output]
    addresses: Tensor
    pooling: Pooling | None
    fetched: FetchedRows | CountedRows | None
    ranks: int
    """A model's loss is the mean over its ranks."""

    def before_backward(self) -> "Trace":
        """For a lookup that is likely to get a gradient."""
        gradient = self.group.gradient
        if gradient is None or not self.group.errors.is_asynchronous or self.fetched or not gradient.is_wanted():
            return self
        counted = gradient.coalescer.count_ahead(self.addresses)
        return self if counted is None else self._replace(fetched=counted)


class RecordGradient(torch.autograd.Function):
    """Puts a lookup's rows in the autograd graph. Its backward only records gradients, and never changes a table."""

    @staticmethod
    @override
    def forward(
        ctx: Any, leaf: Tensor, weights: Tensor | None, trace: Trace, parts: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """``leaf`` is the weight of a lone feature, or the anchor of their group."""
        ctx.set_materialize_grads(False)
        if weights is not None:
            ctx.save_for_backward(weights)
        ctx.trace = trace
        return tuple(parts)

    @staticmethod
    @override
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if len(grads) == 1:  # Several features have a copy of their weights, and may each have their own backward pass.
            _ = ctx.saved_tensors  # As in torch, this raises if the weights were changed in place.
        return send(ctx.trace, grads, ctx.next_functions[0][0]), None, None, None


@never_compiled
def send(trace: Trace, grads: Sequence[Tensor | None], accumulator: Node | None) -> Tensor | None:
    """Record what goes to the owners. Returns the gradient of the leaf, if autograd must see one.

    A compiled lookup has no ``accumulator``. Its gradients are summed at once, since the graph reuses their memory.
    """
    if grads[0] is None and all(grad is None for grad in grads):
        return None
    group, features, gradient = trace.group, trace.features, trace.group.gradient
    if gradient is None and features[0].table.last_group not in (None, group):  # which has other addresses
        raise RuntimeError(
            f"These rows of {features[0]} were looked up before its latest run, so their gradient cannot reach the"
            " table. Look them up again in the step, or `detach` them."
        )
    scale = 1.0 if gradient is None else gradient.outgoing.scale / trace.ranks
    if len(grads) > 1:
        gradients = _of_parts(trace, grads, scale)
    else:
        assert grads[0] is not None
        gradients = _of_all(trace, grads[0], scale)
    if len(features) == 1 and accumulator is not None:
        destination = graph.destination(features[0], accumulator)
        if destination is graph.Destination.TENSOR:
            return _as_tensor(features[0], gradients)
        if destination is graph.Destination.NOWHERE:
            return None
    elif others := graph.detours(features, is_compiled=accumulator is None):
        for number, (feature, destination) in others.items():
            if destination is graph.Destination.TENSOR and number in gradients.tables:
                graph.deliver(feature, _as_tensor(feature, gradients), is_compiled=accumulator is None)
        gradients = RowGradients(
            group.store.addresses.without(gradients.addresses, others),
            gradients.terms,
            gradients.tables.difference(others),
        )
    if gradients.tables and gradient is not None and gradient.is_wanted():
        gradient.outgoing.add(gradients, features[0].is_dense)
        if accumulator is None:
            gradient.outgoing.coalesce()
        else:
            gradient.outgoing.coalesce_after_backward()
        if gradient.outgoing.after_lookup is not None:
            gradient.outgoing.after_lookup()
    return None


def _of_all(trace: Trace, grad: Tensor, scale: float) -> RowGradients:
    tables = frozenset([feature.table.number for feature in trace.features])
    return RowGradients(
        trace.addresses, [Term(trace.outputs[0].ids, grad, scale, trace.pooling)], tables, trace.fetched
    )


def _of_parts(trace: Trace, grads: Sequence[Tensor | None], scale: float) -> RowGradients:
    """A feature whose output was not used gets no gradient, which differs from a gradient of zero."""
    sizes = [output.ids for output in trace.outputs]
    poolings: Sequence[Pooling | None] = [None] * len(sizes)
    if trace.pooling is not None:
        poolings = list(map(Pooling, trace.pooling.bags.split(sizes), trace.pooling.factors.split(sizes)))
    terms = []
    tables = set()
    first_bag = 0
    for feature, output, grad, pooling in zip(trace.features, trace.outputs, grads, poolings):
        if grad is not None:
            terms.append(Term(output.ids, grad, scale, pooling, first_bag))
            tables.add(feature.table.number)
        first_bag += output.rows
    if len(terms) == len(grads):
        return RowGradients(trace.addresses, terms, frozenset(tables), trace.fetched)
    used = [some for some, grad in zip(trace.addresses.split(sizes), grads) if grad is not None]
    return RowGradients(torch.cat([trace.addresses[:0], *used]), terms, frozenset(tables))


def _as_tensor(feature: Feature, gradients: RowGradients) -> Tensor:
    """One table's gradient on this rank, as torch would give it. Autograd can differentiate it again."""
    table, weight = feature.table, feature.weight
    assert weight is not None
    all_ids, all_values = [], []
    for addresses, term in zip(gradients.addresses.split([term.ids for term in gradients.terms]), gradients.terms):
        is_own, ids = table.store.addresses.pick(table.number, addresses)
        all_ids.append(ids)
        if term.pooling is None:
            all_values.append(term.grad[is_own])
        else:
            factors = term.pooling.factors[is_own, None]
            all_values.append(term.grad[term.pooling.bags[is_own] - term.first_bag] * factors)
    ids = torch.cat(all_ids).to(weight.device)
    values = torch.cat(all_values).to(weight.device, weight.dtype)
    if not (table.shows_dense or feature.is_dense):
        return sparse_rows(weight.shape, ids, values)
    return values.new_zeros(weight.shape).index_add_(0, ids, values)
