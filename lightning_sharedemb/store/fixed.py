"""One rank's rows of some tables, and the columns of optimizer state beside them."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers, warn
from lightning_sharedemb.kernels import dispatch
from lightning_sharedemb.kernels.arguments import Formula, Rounding, Targets
from lightning_sharedemb.transport.mapping import round_up
from lightning_sharedemb.transport.transport import RowMemory, Transport

_BLOCK_BYTES = 64 << 20


class RowStore:
    """One rank's memory for a group's rows. It also allocates their optimizer state.

    It has ``stride`` rows on each rank, and each table's shard is a slice of them, at the same place on every rank. A
    store outlives a run, and a later one takes it over if it wants the rows in the same place.
    """

    def __init__(self, memory: RowMemory, transport: Transport, dtype: torch.dtype) -> None:
        self.memory = memory
        self.stride, self.width = memory.own.shape
        self.dtype = dtype
        """That of lookups, gradients and optimizer state. The rows may be stored in fewer bits."""
        self.device = memory.own.device
        self.first_address = transport.control.rank * self.stride
        self._transport_name = transport.name
        self._gpu: torch.device | None = None
        """The GPU whose kernels read and write the rows in host memory."""
        self._pins = ExitStack()
        self._spare: Tensor | None = None
        """The bytes of the last block that no column has yet."""
        self._overflow: Tensor | None = None
        """The address of a 16-bit row that an update has taken beyond their range, or -1."""

    def suits(self, transport: Transport, dtype: torch.dtype, storage_dtype: torch.dtype) -> bool:
        return (
            self._transport_name == transport.name
            and self.device == transport.storage_device
            and self.dtype == dtype
            and self.memory.own.dtype == storage_dtype
        )

    def shard(self, start: int, rows: int) -> Tensor:
        """Some rows, with a storage of their own, so that saving or pickling them does not take along the rest."""
        if rows == self.stride:
            return self.memory.own
        if rows == 0:
            return self.memory.own.new_empty(0, self.width)
        return torch.from_dlpack(self.memory.own[start : start + rows])

    def new_column(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Uninitialised room for a shard's optimizer state, where the update can reach it.

        In host memory, small columns lie side by side in blocks, so that they share huge pages.
        """
        size = math.prod(shape) * dtype.itemsize
        if self.device.type != "cpu" or size == 0:
            return buffers.allocate(shape, dtype, self.device)
        room = self._spare
        if room is None or len(room) < size:
            for_several = min(self.memory.own.nbytes, _BLOCK_BYTES) if size < _BLOCK_BYTES // 4 else 0
            room = buffers.allocate_pages((max(size, for_several),), torch.uint8)
            if self._gpu is not None:
                self._pin(room, self._gpu)
        rest = room[round_up(size, buffers.CACHE_LINE) :]
        self._spare = rest if len(rest) else None
        return torch.frombuffer(room[:size].numpy().data, dtype=dtype).resize_(shape)  # with a storage of its own

    def can_update(self, column: Tensor) -> bool:
        """Whether :meth:`update` can use a tensor as state, just as it is."""
        if column.dtype != self.dtype or column.device != self.device or not column.is_contiguous():
            return False
        return self._gpu is None or column.is_pinned()

    def update(
        self,
        formula: Formula,
        addresses: Tensor,
        grad: Tensor,
        targets: Targets,
        record: Tensor,
        rounding: Rounding | None,
    ) -> None:
        if rounding is not None:
            earlier = self._overflow
            self._overflow = addresses.new_full((1,), -1) if earlier is None else earlier.to(addresses.device)
            rounding = rounding._replace(overflow=self._overflow)
        kernels.update(formula, addresses, grad, targets, record, rounding)

    def note_overflow(self, start: int) -> None:
        """For an update that no kernel has made, of the table whose rows have that ``start``."""
        self._overflow = torch.tensor([self.first_address + start], device="cpu")

    def take_overflow(self) -> Tensor | None:
        """The address of a row that an update since the last call could not store. It waits for the device.

        The largest bfloat16 is a fair rounding of any larger float32, so that needs neither a report nor the wait.
        """
        overflow = self._overflow
        if overflow is None or (self.memory.own.dtype == torch.bfloat16 and self.dtype != torch.float64):
            return None
        if overflow.item() < 0:
            return None
        self._overflow = None
        return overflow

    def open_to(self, device: torch.device) -> None:
        """If the rows are in host memory and ``device`` is a GPU, let its kernels reach them until :meth:`close`."""
        if device == self.device or self.memory.everyone is None or dispatch.chosen() == "reference":
            return
        if dispatch.triton_works(device, on_host=True):
            self._pin(self.memory.everyone, device)

    def wait_for_kernels(self) -> None:
        """Call this before the host touches the rows or their state."""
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
            self._gpu = gpu
        except torch.cuda.CudaError as error:
            self.close()
            warn.on_first_rank(f"A table in host memory could not be pinned ({error}), so its steps are slow.")
