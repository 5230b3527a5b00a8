"""Make parameters, buffers and computed values equal on the ranks of a model."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ReduceOp
from torchmetrics import Metric
from typing_extensions import override

from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed import tensors
from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.placement import Ranks
from lightning_sharedemb.distributed.points import Point, Where
from lightning_sharedemb.sync.buckets import buckets

_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "avg": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}
_NAMED = {name: getattr(ReduceOp, name.upper()) for name in _REDUCTIONS if name != "mean"}


def broadcast(tensor: Tensor, group_src: int = 0) -> Tensor:
    """The value that rank ``group_src`` of the running model has for ``tensor``, with no gradient.

    Call it inside ``forward``, a step or a hook, on every rank of that model, with one shape and dtype. Outside a run
    it returns ``tensor`` unchanged.

    >>> broadcast(torch.ones(2))
    tensor([1., 1.])
    """
    control = Control.active
    if control is None and not torch_compat.inside_ddp_forward():
        return tensor
    if not isinstance(tensor, Tensor):
        raise TypeError(f"broadcast() takes a tensor, not {type(tensor).__name__}. Wrap the value in torch.tensor.")
    if control is None:
        return _broadcast_under_ddp(tensor, group_src)
    return _broadcast(control, tensor, group_src)


@torch.compiler.disable
def _broadcast(control: Control, tensor: Tensor, group_src: int) -> Tensor:
    ranks = control.running
    return tensors.broadcast(control, Point.BROADCAST, tensor, source_rank(ranks, group_src), ranks).clone()


@torch.compiler.disable
def _broadcast_under_ddp(tensor: Tensor, group_src: int) -> Tensor:
    """On the default group alone. The ranks compare their shapes first, since a backend would not."""
    ranks = tuple(range(dist.get_world_size()))
    source = source_rank(ranks, group_src)
    offers = [tensor] * len(ranks)
    dist.all_gather_object(offers, torch.empty_like(tensor, device="meta"))
    tensors.check_alike(Point.BROADCAST, ranks, offers)
    on_gpu = "nccl" in dist.get_backend_config()
    result = tensor.detach().to("cuda" if on_gpu else tensor.device, copy=True, memory_format=torch.contiguous_format)
    dist.broadcast(result.view(-1).view(torch.uint8), source)
    return result.to(tensor.device)


def source_rank(ranks: Ranks, group_src: int) -> int:
    if type(group_src) is not int or not 0 <= group_src < len(ranks):
        raise ValueError(
            f"group_src={group_src!r} is outside the model's {len(ranks)} ranks, {list(ranks)}. It counts within those:"
            f" use 0 to {len(ranks) - 1}."
        )
    return ranks[group_src]


def modules_outside_metrics(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Named modules, less torchmetrics, whose state belongs to each rank."""
    if not isinstance(module, Metric):
        yield path, module
        for name, child in module.named_children():
            yield from modules_outside_metrics(child, f"{path}.{name}" if path else name)


def common_buffers(control: Control, module: nn.Module, ranks: Ranks) -> list[Tensor]:
    """The buffers that have one shape on all of ``ranks``. Only a cache, which is not saved, may differ."""
    buffers: dict[str, Tensor] = {}
    holders: dict[str, nn.Module] = {}
    for path, part in modules_outside_metrics(module):
        for name, buffer in part.named_buffers(path, recurse=False):
            buffers[name] = buffer
            holders[name] = part
    shapes = control.gather(Point.BUFFERS, {name: tuple(buffer.shape) for name, buffer in buffers.items()}, ranks)
    differing = {name for name in buffers if len({some.get(name) for some in shapes}) > 1}
    for name in sorted(differing):
        if name.rpartition(".")[2] in holders[name].state_dict():
            raise ValueError(
                f"The buffer '{name}' has the shapes {[some.get(name) for some in shapes]} on ranks {list(ranks)}, so"
                " it cannot be kept equal. Give it one shape, or register it with persistent=False."
            )
    return [buffer for name, buffer in buffers.items() if name not in differing]


def equalize(control: Control, where: Where, values: Iterable[Tensor], source: int, ranks: Ranks) -> None:
    """Overwrite ``values`` with those of ``source``, in one transfer for each dtype."""
    if len(ranks) > 1:
        for bucket in packable(values):
            Packed(bucket).equalize(control, where, source, ranks)


def packable(values: Iterable[Tensor]) -> list[list[Tensor]]:
    return buckets(value for value in values if value.layout is torch.strided)


class Packed:
    """Tensors of one dtype, and room for them end to end. Keeping it saves most of the work of sending them again."""

    @torch.inference_mode()  # which may write to any tensor, even one that was made during evaluation
    def __init__(self, values: list[Tensor]) -> None:
        self._values = values
        self._flat = values[0].new_empty(sum(value.numel() for value in values))
        self._parts = torch_compat.unflatten(self._flat, values)

    @torch.inference_mode()
    def equalize(self, control: Control, where: Where, source: int, ranks: Ranks, average: bool = False) -> None:
        flat = self._flat
        average = average and (flat.is_floating_point() or flat.is_complex())
        if average or control.rank == source:
            torch_compat.copy_all(self._parts, self._values)
        if average:
            parts = tensors.gather_alike(control, where, flat, ranks)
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
    for name, known in _NAMED.items():
        if known == operation:
            return name
    return ""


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
        total = tensors.add_up(control, Point.BACKWARD.of(str(where)), grad, ranks)
        return total[ranks.index(control.rank)].clone(), None, None, None
