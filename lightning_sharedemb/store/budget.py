"""The memory that caches and keyed tables may take on a GPU as a run goes on."""

import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor


class Budget:
    """Allocates up to ``limit`` bytes on a device. Memory that is freed can be taken again."""

    def __init__(self, device: torch.device, limit: int) -> None:
        self.device = device
        self._limit = limit
        self._held: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def left(self) -> int:
        return max(0, self._limit - sum(storage.nbytes() for storage in self._held))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """It raises ``torch.OutOfMemoryError`` beyond the limit, as it does beyond the device's memory."""
        size = math.prod(shape) * dtype.itemsize
        if size > self.left():
            raise torch.OutOfMemoryError(f"{size:,} more bytes would exceed the memory for tables on {self.device}.")
        with torch.inference_mode(False):
            tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self._held.add(tensor.untyped_storage())
        return tensor
