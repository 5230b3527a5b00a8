"""Gradient clipping that counts a table by its whole summed gradient. torch's own refuses sparse gradients."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb import torch_compat


class Clip(NamedTuple):
    """What clipping did to an optimizer's gradients, so that other ranks can do it to their shards."""

    factor: float = 1.0
    limit: float = math.inf

    def apply(self, values: Iterable[Tensor]) -> None:
        for tensor in values:
            if self.factor != 1.0:
                tensor.mul_(self.factor)
            if self.limit != math.inf:
                tensor.clamp_(-self.limit, self.limit)


def by_norm(dense: list[Tensor], tables_squared: float, limit: float) -> Clip:
    norm = math.sqrt(float(torch.nn.utils.get_total_norm(dense)) ** 2 + tables_squared)
    return Clip(factor=min(limit / (norm + 1e-6), 1.0))


def gradient_values(parameter: Tensor) -> Tensor:
    """The numbers in a replicated parameter's gradient, with repeated rows summed, to change in place."""
    assert parameter.grad is not None
    if not parameter.grad.is_sparse:
        return parameter.grad
    parameter.grad = parameter.grad.coalesce()
    return torch_compat.sparse_parts(parameter.grad)[1]
