"""A whole copy of values that this rank cannot see in place, which is fetched once for each version of its table."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_sharedemb.base import buffers


class Mirror:
    """A copy that lasts until the table changes. On the CPU it always has the same address."""

    def __init__(self) -> None:
        self.values: Tensor | None = None
        """While they are up to date."""
        self._memory: Tensor | None = None
        self._loans: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def fill(self, room: Tensor, fetch_into: Callable[[Tensor], object]) -> Tensor:
        """``room`` is a new tensor of the right kind. On the CPU, it only shows that there is memory for one."""
        if room.is_cpu:
            if self._memory is None:
                with torch.inference_mode(False):
                    self._memory = buffers.allocate_pages(room.shape, room.dtype)
            room = self._memory
        fetch_into(room)
        self.values = room
        return room

    def lend(self) -> Tensor:
        """The values, on a storage of their own. While that lives, they are not freed."""
        assert self.values is not None
        lent = torch.from_dlpack(self.values)
        self._loans.add(lent.untyped_storage())
        return lent

    def drop(self) -> None:
        if self.values is not None and self._memory is not None and not self._loans:
            buffers.give_back(self._memory)
        self.values = None
