"""Adagrad with one accumulator for each row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT
from typing_extensions import override

from lightning_sharedemb.embedding.outside_runs import is_never_lazy
from lightning_sharedemb.transport import fsdp


class RowWiseAdagrad(Optimizer):
    """Adagrad whose state is one number for each row: the running sum of the row's mean squared gradient.

    It needs 1/width of Adagrad's memory. It takes sparse and dense gradients, and works without the strategy too. A
    parameter's rows lie along its first dimension. For an embedding that was given ``sparse=True``, weight decay
    reaches only the touched rows.

    >>> weight = torch.nn.Parameter(torch.zeros(2, 2))
    >>> weight.grad = torch.tensor([[3.0, 3.0], [0.0, 0.0]])
    >>> RowWiseAdagrad([weight], lr=0.5).step()
    >>> weight.tolist()
    [[-0.5, -0.5], [0.0, 0.0]]
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
        }
        for name, value in defaults.items():
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value}.")
        super().__init__(params, {**defaults, "maximize": maximize})

    @torch.no_grad()
    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if (grad := parameter.grad) is not None:
                    if group["weight_decay"] and is_never_lazy(parameter):
                        grad = grad.to_dense()
                    self._update(torch.atleast_1d(parameter), grad, self.state[parameter], group)
        return loss

    @staticmethod
    def _update(weight: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32)
            first = fsdp.local(weight).new_full((len(weight),), group["initial_accumulator_value"])
            state["sum"] = fsdp.spread_like(weight, first)
        if fsdp.local(weight).shape[1:] != weight.shape[1:]:
            raise ValueError("RowWiseAdagrad needs whole rows. Let FSDP shard the first dimension, its default.")
        weight, grad, sums = map(fsdp.local, (weight, grad, state["sum"]))
        state["step"] += 1
        rows: Tensor | slice = slice(None)
        if grad.is_sparse and grad.sparse_dim() == 1:
            grad = grad.coalesce()
            rows = grad.indices()[0]
            grad = grad.values()
        else:
            grad = torch.atleast_1d(grad.to_dense())
        if group["maximize"]:
            grad = -grad
        if group["weight_decay"]:
            grad = grad + group["weight_decay"] * weight[rows]
        sums[rows] += grad.square().unsqueeze(-1).flatten(1).mean(1)
        divisor = sums[rows].sqrt().add_(group["eps"]).view(-1, *[1] * (grad.dim() - 1))
        lr = group["lr"] / (1 + (float(state["step"]) - 1) * group["lr_decay"])
        weight[rows] -= lr * grad / divisor
