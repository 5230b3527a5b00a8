"""Sums and gathers over ranks, with derivatives of any order.

Every rank's loss may depend on the result, so the gradient of either is again a sum over the ranks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.transport import tensors

_last_number = 0


class _SumHeader(NamedTuple):
    """What the ranks settle while they add. Each field becomes the maximum of theirs."""

    requires_grad: bool
    number: int
    """It names the sum in backward, so that ranks which differentiate different sums do not mix their gradients."""


def add_up(control: Control, where: Where, ranks: Ranks, tensor: Tensor) -> Tensor:
    """The sum of the ranks' tensors, in a wide dtype. It requires a gradient on every rank if it does on one."""
    global _last_number
    own = _SumHeader(tensor.requires_grad and torch.is_grad_enabled(), _last_number + 1)
    total, header = tensors.add_up(control, where, tensor, ranks, own)
    _last_number = header.number
    if not header.requires_grad:
        return total
    if not tensor.requires_grad:  # this rank's loss still has a gradient for the tensors of the others
        tensor = torch.zeros_like(tensor, requires_grad=True)
    backward = partial(add_up, control, Point.BACKWARD.of(f"{where} (sum {_last_number})"), ranks)
    return _Sum.apply(tensor, lambda: total, backward)


class _Sum(torch.autograd.Function):
    """Puts a sum that is known already into the graph. Passed as a tensor, it would come back as a read-only view."""

    @staticmethod
    @override
    def forward(ctx: Any, tensor: Tensor, total: Callable[[], Tensor], backward: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.add_up = backward
        return total()

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.add_up(grad), None, None


class AllGather(torch.autograd.Function):
    """Every rank's tensor, stacked. Backward gives each rank the sum of all ranks' gradients for its own."""

    @staticmethod
    @override
    def forward(ctx: Any, tensor: Tensor, control: Control, where: Where, ranks: Ranks) -> Tensor:
        ctx.meeting = control, where, ranks
        return tensors.gather_alike(control, where, tensor, ranks)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        control, where, ranks = ctx.meeting
        total = add_up(control, Point.BACKWARD.of(where), ranks, grad)
        return total[ranks.index(control.rank)].to(grad.dtype, copy=True), None, None, None
