"""Dense gradients in shared memory, where the ranks average them without copying."""

import os
import weakref
from collections import defaultdict

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.transport.mapping import SharedArena

MIN_BYTES = 1 << 18
"""Smaller gradients cost less to copy together than to handle one by one."""


class Heap:
    """Tensors of this rank that the others can reach. Memory is reused once no tensor refers to it.

    So a gradient that the user keeps past ``zero_grad`` keeps its values, as an ordinary one does.
    """

    def __init__(self, arena: SharedArena) -> None:
        self._arena = arena
        self._process = os.getpid()
        self._free: dict[int, list[int]] = defaultdict(list)
        """The offsets of unused memory, by its size."""
        self._offsets: dict[int, int] = {}
        """The offset of each live tensor, by its ``data_ptr``."""

    def suits(self, tensor: Tensor) -> bool:
        """Whether a copy from :meth:`empty` can stand for it. Only the rank may allocate, not a fork of it."""
        if type(tensor) is not Tensor or not torch_compat.has_storage(tensor) or tensor.requires_grad:
            return False
        return tensor.is_cpu and tensor.nbytes >= MIN_BYTES and tensor.is_contiguous() and os.getpid() == self._process

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Freed memory serves only tensors of the same size, so callers must keep to a few sizes."""
        size = torch.Size(shape).numel() * dtype.itemsize
        offset = self._free[size].pop() if self._free[size] else self._arena.take(size)
        lease = self._arena.view(offset, (size,), torch.uint8).numpy().data  # only the new storage holds it
        tensor = torch.frombuffer(lease, dtype=dtype).resize_(shape)
        self._offsets[tensor.data_ptr()] = offset
        weakref.finalize(lease, self._give_back, tensor.data_ptr(), size)
        return tensor

    def offset_of(self, tensor: Tensor) -> int | None:
        """Where the other ranks find a contiguous tensor, if it starts where one from :meth:`empty` does."""
        return self._offsets.get(tensor.data_ptr())

    def _give_back(self, address: int, size: int) -> None:
        self._free[size].append(self._offsets.pop(address))
