"""Memory that the kernels of an update can reach: that of their own device, or host memory that is pinned for them."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from lightning_sharedemb.base import buffers, warn
from lightning_sharedemb.kernels import dispatch
from lightning_sharedemb.transport.mapping import round_up

_BLOCK_BYTES = 64 << 20


class KernelMemory:
    """Allocates optimizer state beside some ``rows``. If those are in host memory, it lets a GPU work on both."""

    def __init__(self, rows: Tensor) -> None:
        self._device = rows.device
        self._block_bytes = min(rows.nbytes, _BLOCK_BYTES)
        self._gpu: torch.device | None = None
        self._pins = ExitStack()
        self._spare: Tensor | None = None
        """The bytes of the last block that no column has yet."""

    def open_to(self, device: torch.device, rows: Tensor) -> None:
        """If ``device`` is a GPU that does not hold the ``rows``, let its kernels reach them until :meth:`close`."""
        if device != self._device and dispatch.chosen() != "reference" and dispatch.triton_works(device):
            self._pin(rows, device)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """In host memory, small columns lie side by side in blocks, so that they share huge pages."""
        size = math.prod(shape) * dtype.itemsize
        if self._device.type != "cpu" or size == 0:
            return buffers.allocate(shape, dtype, self._device)
        room = self._spare
        if room is None or len(room) < size:
            for_several = self._block_bytes if size < _BLOCK_BYTES // 4 else 0
            room = buffers.allocate_pages((max(size, for_several),), torch.uint8)
            if self._gpu is not None:
                self._pin(room, self._gpu)
        rest = room[round_up(size, buffers.CACHE_LINE) :]
        self._spare = rest if len(rest) else None
        return torch.frombuffer(room[:size].numpy().data, dtype=dtype).resize_(shape)  # with a storage of its own

    def includes(self, column: Tensor) -> bool:
        return column.device == self._device and column.is_contiguous() and (self._gpu is None or column.is_pinned())

    def wait_for_kernels(self) -> None:
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)

    def close(self) -> None:
        self.wait_for_kernels()
        self._gpu = None
        self._pins.close()
        self._spare = None

    def _pin(self, memory: Tensor, gpu: torch.device) -> None:
        """If that fails nothing stays pinned, and torch ops serve the store."""
        try:
            self._pins.enter_context(buffers.pinned(memory))
        except torch.cuda.CudaError as error:
            self._give_up(f"could not be pinned ({error})")
            return
        self._gpu = gpu
        if dispatch.address_on(gpu, memory) != memory.data_ptr():  # An update hands its kernel the host's addresses.
            self._give_up("has other addresses on this GPU")

    def _give_up(self, reason: str) -> None:
        self.close()
        warn.on_first_rank(f"A table in host memory {reason}, so its steps are slow.")
