"""Make parameters, buffers and computed values equal on the ranks of a model."""

from collections.abc import Callable, Iterable
from typing import Literal

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.sync import ddp, sums
from lightning_sharedemb.sync.buckets import buckets
from lightning_sharedemb.transport import fsdp, tensors

_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "avg": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}


def broadcast(tensor: Tensor, group_src: int = 0) -> Tensor:
    """The value that rank ``group_src`` of the running model has for ``tensor``, with no gradient.

    Call it inside ``forward``, a step or a hook, on every rank of that model, with one shape and dtype. Outside a run
    it returns ``tensor`` unchanged.

    >>> broadcast(torch.ones(2))
    tensor([1., 1.])
    """
    if Control.active is None and not ddp.is_running():
        return tensor
    return _broadcast(tensor, group_src)


def all_reduce(tensor: Tensor, op: Literal["sum", "mean"] = "sum") -> Tensor:
    """The sum or mean of ``tensor`` over the ranks of the running model, with first and second derivatives.

    Call it inside ``forward``, a step or a hook, on every rank of that model, with one shape and dtype. A rank that has
    no batch does not count. Outside a run it returns ``tensor`` unchanged.

    >>> all_reduce(torch.ones(2), "mean")
    tensor([1., 1.])
    """
    if op not in ("sum", "mean"):
        raise ValueError(f"all_reduce() has no op={op!r}. Use 'sum' or 'mean', or reduce the result of all_gather.")
    if Control.active is None and not ddp.is_running():
        return tensor
    return _all_reduce(tensor, op)


@never_compiled
def _broadcast(tensor: Tensor, group_src: int) -> Tensor:
    if (control := _control_for(Point.BROADCAST, tensor)) is None:
        return tensor
    source, ranks = source_rank(control.running, group_src), control.present
    if source not in ranks:
        raise RuntimeError(
            f"broadcast() needs the value of rank {source}, which has no batch in this step. Give all ranks the same"
            " number of batches, such as with drop_last=True, or use all_reduce()."
        )
    return tensors.broadcast(control, Point.BROADCAST, tensor, source, ranks).clone()


@never_compiled
def _all_reduce(tensor: Tensor, op: str) -> Tensor:
    if (control := _control_for(Point.ALL_REDUCE, tensor)) is None:
        return tensor
    ranks = control.present
    total = sums.add_up(control, Point.ALL_REDUCE.of(f"a {op}"), ranks, tensor if len(ranks) > 1 else tensor.clone())
    if op == "mean":
        total = total / len(ranks)
    return total.to(tensor.dtype) if tensor.is_floating_point() else total


def _control_for(call: Point, value: object) -> Control | None:
    """There is none outside a run, where code that was compiled in one still comes here."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{call} takes a tensor, not {type(value).__name__}. Wrap the value in torch.tensor.")
    if Control.active is None and ddp.is_running():
        return Control.join(one_host=False)  # gloo reaches the ranks wherever they are
    return Control.active


def source_rank(ranks: Ranks, group_src: int) -> int:
    if type(group_src) is not int or not 0 <= group_src < len(ranks):
        raise ValueError(
            f"group_src={group_src!r} is outside the model's {len(ranks)} ranks, {list(ranks)}. It counts within those:"
            f" use 0 to {len(ranks) - 1}."
        )
    return ranks[group_src]


def equalize(control: Control, where: Where, values: Iterable[Tensor], source: int, ranks: Ranks) -> None:
    """Overwrite ``values`` with those of ``source``, in one transfer for each dtype. FSDP's are left out."""
    if len(ranks) > 1:
        for bucket in packable(values):
            Packed(bucket).equalize(control, where, source, ranks)


def packable(values: Iterable[Tensor]) -> list[list[Tensor]]:
    return buckets(value for value in values if value.layout is torch.strided and not fsdp.holds(value))


class Packed:
    """Tensors of one dtype, and room for them end to end. Keeping it saves most of the work of sending them again."""

    @torch.inference_mode()  # which may write to any tensor, even one that was made during evaluation
    def __init__(self, values: list[Tensor]) -> None:
        self._values = values
        self._flat = values[0].new_empty(sum(value.numel() for value in values))
        self._parts = torch_compat.unflatten(self._flat, values)

    @torch.inference_mode()
    def equalize(self, control: Control, where: Where, source: int, ranks: Ranks, averaged: Ranks = ()) -> None:
        """Take the values of ``source``, or the mean of the ``averaged`` ranks if there are any. Integers have none."""
        flat = self._flat
        average = bool(averaged) and (flat.is_floating_point() or flat.is_complex())
        if average or control.rank == source:
            torch_compat.copy_all(self._parts, self._values)
        if average:
            parts = tensors.gather_alike(control, where, flat, ranks)
            if averaged != ranks:
                parts = parts[[ranks.index(rank) for rank in averaged]]
            torch.where((parts == parts[0]).all(0), parts[0], parts.mean(0), out=flat)  # constants must not drift
        else:
            flat.copy_(tensors.broadcast(control, where, flat, source, ranks))
        if average or control.rank != source:
            torch_compat.copy_all(self._values, self._parts)


def reduce(control: Control, tensor: Tensor, operation: object, ranks: Ranks) -> Tensor:
    """What ``all_reduce`` gives, in place as it does. The mean of integers is a new floating-point tensor."""
    function = _REDUCTIONS.get(_name_of(operation))
    if function is None:
        raise ValueError(f"Cannot reduce by {operation!r}. Use one of {list(_REDUCTIONS)}.")
    if len(ranks) == 1:
        return tensor
    parts = tensors.gather_alike(control, Point.REDUCTION.of(control.subject), tensor, ranks)
    if function is torch.mean and not tensor.is_floating_point():
        return parts.sum(0) / len(ranks)
    tensor.detach().copy_(function(parts, 0))
    return tensor


def _name_of(operation: object) -> str:
    """Of a ``ReduceOp``, a string or ``None``. It is empty for an unknown ``ReduceOp``."""
    if operation is None:
        return "sum"
    if isinstance(operation, str):
        return operation.lower()
    return next((name for name in _REDUCTIONS if getattr(ReduceOp, name.upper(), None) == operation), "")
