"""The memory that caches and keyed tables may take on a GPU as a run goes on."""

import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

_MARGIN = 0.05
"""The share of a GPU that stays free, for a batch that needs more than those so far."""


class Budget:
    """Allocates up to ``limit`` bytes on a device. Memory that is freed can be taken again.

    A limit that ``is_estimate`` falls to what the GPU turns out to have left once the model has run.
    """

    def __init__(self, device: torch.device, limit: int, is_estimate: bool) -> None:
        self.device = device
        self._limit = limit
        self._is_estimate = is_estimate and device.type == "cuda"
        self._held: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._ever_taken = 0
        if self._is_estimate:
            torch.cuda.empty_cache()

    def left(self) -> int:
        """What torch has cached does not count as free, since the model's next step needs it again."""
        if self._is_estimate:
            free, total = torch.cuda.mem_get_info(self.device)
            self._limit = min(self._limit, free + self._ever_taken - int(total * _MARGIN))
        return max(0, self._limit - sum(storage.nbytes() for storage in self._held))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """It raises ``torch.OutOfMemoryError`` beyond the limit, as it does beyond the device's memory."""
        size = math.prod(shape) * dtype.itemsize
        if size > self.left():
            raise torch.OutOfMemoryError(f"{size:,} more bytes would exceed the memory for tables on {self.device}.")
        with torch.inference_mode(False):
            tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self._held.add(tensor.untyped_storage())
        self._ever_taken += size
        return tensor
