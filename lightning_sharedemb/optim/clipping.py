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


class Clip(NamedTuple):
    """What clipping did to an optimizer's gradients, so that other ranks can do it to their shards."""

    factor: Tensor | None = None
    limit: float | None = None

    def apply(self, dense: Sequence[Tensor], tables: Sequence[Table], gradients: RunGradients) -> None:
        for values in dense:
            if self.factor is not None:
                values.mul_(self.factor)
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
    optimizers: Sequence[ManagedOptimizer], gradients: RunGradients, limit: float, everyone: Ranks
) -> list[Clip]:
    """Each optimizer has its own norm, but their tables are scaled together. No number leaves the device."""
    places = {table: place for place, managed in enumerate(optimizers) for table in _tables([managed])}
    if places and optimizers[0].ranks == everyone:  # else some owners are not here, and all have just agreed
        gradients.agree_on_norms()
    norms = gradients.squared_norms
    place_of = constant(tuple([places.get(table, -1) for table in gradients.tables]), torch.int64, norms.device)
    holds = place_of == torch.arange(len(optimizers), device=norms.device)[:, None]
    squares = torch.where(holds, norms, 0).sum(1)
    dense = [_dense(managed) for managed in optimizers]
    for place, some in enumerate(dense):
        if some:
            squares[place] += torch.nn.utils.get_total_norm(some).double().square()
    factors = (limit / (squares.sqrt() + 1e-6)).clamp_(max=1)
    if places:
        gradients.scale(list(places), factors[place_of])
    clips = [Clip(factor) for factor in factors]
    for clip, some in zip(clips, dense):
        clip.apply(some, (), gradients)
    return clips


def repeat(clip: Clip, managed: ManagedOptimizer, gradients: RunGradients) -> None:
    """On a rank that does not run the optimizer's model."""
    shared = [_gradient_values(parameter) for parameter, _ in managed.shared if parameter.grad is not None]
    clip.apply(shared, _tables([managed]), gradients)


def dense_parameters(managed: ManagedOptimizer) -> list[Tensor]:
    """The replicated parameters that have a gradient."""
    weights = {table.weight for table in managed.tables}
    return [parameter for parameter in managed.parameters() if parameter not in weights and parameter.grad is not None]


def _dense(managed: ManagedOptimizer) -> list[Tensor]:
    return [_gradient_values(parameter) for parameter in dense_parameters(managed)]


def _tables(optimizers: Sequence[ManagedOptimizer]) -> list[Table]:
    return [each.table for managed in optimizers for each in managed.tables if each.table.has_gradient]


def _gradient_values(parameter: Tensor) -> Tensor:
    """The numbers in a replicated parameter's gradient, with repeated rows summed, to change in place."""
    assert parameter.grad is not None
    if not parameter.grad.is_sparse:
        return parameter.grad
    parameter.grad = parameter.grad.coalesce()
    return torch_compat.sparse_parts(parameter.grad)[1]
