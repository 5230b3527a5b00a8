"""``broadcast`` and ``all_reduce`` under another strategy, such as ``"ddp"``, on torch's default process group."""

import inspect
import traceback
from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import get_worker_info

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.sync.sums import Facts
from lightning_sharedemb.transport import tensors

T = TypeVar("T")
_TRAINER_MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_was_running = False


def is_running() -> bool:
    """Whether all ranks run the code at hand. A process group does not tell, since it outlives a run."""
    return _is_running() or torch_compat.inside_ddp_forward()  # compiled code checks only the second again


@torch.compiler.assume_constant_result
def _is_running() -> bool:
    global _was_running
    if not dist.is_initialized() or get_worker_info() is not None:
        return False
    if not torch_compat.inside_backward():  # which may be on another thread, and repeats what forward did
        _was_running = torch_compat.inside_ddp_forward() or _ranks_of_calling_trainer() > 1
    return _was_running


def _ranks_of_calling_trainer() -> int:
    """Only the stack shows a layer that a Trainer has called it."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") in _TRAINER_MODULES and "self" in frame.f_locals:
            return frame.f_locals["self"].world_size
    return 0


def everyone() -> Ranks:
    return tuple(range(dist.get_world_size()))


def broadcast(tensor: Tensor, source: int) -> Tensor:
    _meet(Point.BROADCAST.of(f"rank {source}"), tensor, None)
    result = _travelling_copy(tensor, tensor.dtype)
    dist.broadcast(result.view(-1).view(torch.uint8), source)
    return result.to(tensor.device)


def add_up(where: Where, tensor: Tensor, facts: Facts) -> tuple[Tensor, Facts]:
    all_facts = _meet(where, tensor, facts)
    if len({each.requires_grad for each in all_facts}) > 1:  # DDP would send its buckets in between, on some ranks
        raise ValueError(
            f"Under DDP, {where} needs a tensor that requires a gradient on all ranks or on none. Compute it from the"
            " parameters on every rank, if need be from an empty batch."
        )
    total = _travelling_copy(tensor, tensors.wide(tensor.dtype))
    dist.all_reduce(total)
    return total.to(tensor.device), max(all_facts)


def _meet(where: Where, tensor: Tensor, facts: T) -> Sequence[T]:
    """Compare the ranks' calls and shapes, since a backend would not. Returns each rank's ``facts``."""
    own = str(where), torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), facts
    offers = [own] * dist.get_world_size()
    with torch.inference_mode(False):  # gloo's thread writes to the tensors that this makes
        dist.all_gather_object(offers, own)
    places, kinds, all_facts = zip(*offers)
    if len(set(places)) > 1:
        raise RuntimeError(f"The ranks are out of step: they are at {list(places)}. Make the same calls on every rank.")
    tensors.check_alike(where, everyone(), kinds)
    return all_facts


def _travelling_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    device = "cuda" if "nccl" in dist.get_backend_config() else tensor.device
    return tensor.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format)
