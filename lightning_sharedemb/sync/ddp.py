"""Tell whether the code at hand runs on all ranks under another strategy, such as ``"ddp"``."""

import inspect
import traceback

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from lightning_sharedemb.base import torch_compat

_TRAINER_MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_was_running = False


def is_running() -> bool:
    """A process group does not tell, since it outlives a run."""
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
