"""Gradient clipping that counts a table by its whole summed gradient. torch's own refuses sparse gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.streams import constant
from lightning_sharedemb.optim.gradients import RunGradients
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport import fsdp


class Clip(NamedTuple):
    """What clipping did to an optimizer's gradients, so that other ranks can do it to their shards."""

    factor: Tensor | None = None
    limit: float | None = None
    norm: Tensor | None = None
    """Of the gradients before it."""

    def apply(self, dense: Sequence[Tensor], tables: Sequence[Table], gradients: RunGradients) -> None:
        for values in dense:
            if self.factor is not None:
                values.mul_(self.factor.to(values.device))
            if self.limit is not None:
                values.clamp_(-self.limit, self.limit)
        if tables and self.factor is not None:
            gradients.scale(tables, self.factor)
        if tables and self.limit is not None:
            gradients.clamp(tables, self.limit)


def clip_by_value(optimizers: Sequence[ManagedOptimizer], gradients: RunGradients, limit: float) -> list[Clip]:
    clip = Clip(limit=limit)
    clip.apply([values for managed in optimizers for values in _dense(managed)], _tables(optimizers), gradients)
    return [clip] * len(optimizers)


def clip_by_norm(
    optimizers: Sequence[ManagedOptimizer], gradients: RunGradients, limit: float, everyone: Ranks, order: float
) -> list[Clip]:
    """Each optimizer has its own norm, but their tables are scaled together. No number leaves the device."""
    places = {table: place for place, managed in enumerate(optimizers) for table in _tables([managed])}
    numbers = tuple([places.get(table, -1) for table in gradients.tables])
    place_of = constant(numbers, torch.int64, gradients.squared_norms.device)
    if order == 2:
        has_all_owners = optimizers[0].ranks == everyone
        if places and has_all_owners:
            gradients.agree_on_norms()
        squared = gradients.squared_norms if has_all_owners else gradients.known_squared_norms(places)
        holds = place_of == torch.arange(len(optimizers), device=place_of.device)[:, None]
        norms = torch.where(holds, squared, 0).sum(1).sqrt()
    else:
        norms = torch.stack([gradients.norm_over_ranks(_own_rows(managed), order) for managed in optimizers])
    for place, managed in enumerate(optimizers):
        parameters, parts = dense_parameters(managed), [norms[place]]
        if replicated := [gradient_values(each) for each in parameters if not fsdp.holds(each)]:
            parts.append(torch.nn.utils.get_total_norm(replicated, order).to(norms))
        if shards := [
            fsdp.counted_here(each.grad) for each in parameters if each.grad is not None and fsdp.holds(each)
        ]:
            parts.append(gradients.norm_over_ranks(shards, order))
        if len(parts) > 1:
            norms[place] = torch.linalg.vector_norm(torch.stack(parts), order)
    factors = (limit / (norms + 1e-6)).clamp_(max=1)
    if places:
        gradients.scale(list(places), factors[place_of])
    clips = [Clip(factor, norm=norm) for factor, norm in zip(factors, norms)]
    for clip, managed in zip(clips, optimizers):
        clip.apply(_dense(managed), (), gradients)
    return clips


def repeat(clip: Clip, managed: ManagedOptimizer, gradients: RunGradients) -> None:
    """On a rank that does not run the optimizer's model."""
    shared = [gradient_values(parameter) for parameter, _ in managed.shared if parameter.grad is not None]
    clip.apply(shared, _tables([managed]), gradients)


def dense_parameters(managed: ManagedOptimizer) -> list[Tensor]:
    """Those that have a gradient, apart from the tables."""
    weights = {table.weight for table in managed.tables}
    return [parameter for parameter in managed.parameters() if parameter not in weights and parameter.grad is not None]


def with_gradients(optimizers: Sequence[ManagedOptimizer]) -> frozenset[Tensor]:
    """Their tables and shared parameters whose gradient has been neither cleared nor zeroed."""
    tables = [each.weight for managed in optimizers for each in managed.tables if each.table.has_gradient_values]
    shared = [each for managed in optimizers for each, _ in managed.shared if each.grad is not None]
    return frozenset([*tables, *(each for each in shared if gradient_values(each).any())])


def _dense(managed: ManagedOptimizer) -> list[Tensor]:
    return [gradient_values(parameter) for parameter in dense_parameters(managed)]


def _tables(optimizers: Sequence[ManagedOptimizer]) -> list[Table]:
    return [each.table for managed in optimizers for each in managed.tables if each.table.has_gradient]


def _own_rows(managed: ManagedOptimizer) -> list[Tensor]:
    """This rank's part of the gradient of each of its tables."""
    return [table.gradient.of(table.number).values() for table in _tables([managed]) if table.gradient]


def gradient_values(parameter: Tensor) -> Tensor:
    """This rank's numbers of a dense parameter's gradient, with repeated rows summed, to change in place."""
    assert parameter.grad is not None
    if not parameter.grad.is_sparse:
        return fsdp.local(parameter.grad)
    parameter.grad = parameter.grad.coalesce()
    return torch_compat.sparse_parts(parameter.grad)[1]
