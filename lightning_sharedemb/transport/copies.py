"""Memory for a copy of a table's rows, or a refusal before the system would end the process."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_sharedemb.base.memory import available_bytes, format_bytes

_UNCHECKED_BYTES = 1 << 24  # Asking for the free memory takes longer than reading less.


def room_for_copy(use: str, name: str, shape: Sequence[int], like: Tensor, ranks_on_host: int, remedy: str) -> Tensor:
    """An empty tensor, for a ``use`` of the table ``name``. On the CPU, so many ranks each need one."""
    size = math.prod(shape) * like.itemsize
    copies = ranks_on_host if like.is_cpu else 1
    free = available_bytes(like.device) if size > _UNCHECKED_BYTES else None
    if free is not None and size * copies > free:
        for_each = f" on each of the host's {copies} ranks" if copies > 1 else ""
        raise MemoryError(
            f"{use} needs {shape[0]:,} x {math.prod(shape[1:])} numbers of '{name}' at once, which is"
            f" {format_bytes(size)}{for_each}, and {format_bytes(free)} is available on {like.device}. The table was"
            f" not changed.\n{remedy}"
        )
    with torch.inference_mode(False):
        return torch.empty(*shape, dtype=like.dtype, device=like.device)
