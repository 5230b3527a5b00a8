"""Data that moves between a GPU's streams, or between the GPU and the host, without a wait for all queued work."""

import functools
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat


def current(device: torch.device) -> torch.Stream | None:
    return torch.accelerator.current_stream(device.index) if device.type == "cuda" else None


def take_over(other: torch.Stream | None, held: Any = ()) -> torch.Stream | None:
    """Let the current stream, which it returns, use what ``other`` has made: the tensors that are nested in ``held``.

    It must wait for them. And once they are freed, torch must not reuse their memory before it has read them.
    """
    if other is None or (own := torch.accelerator.current_stream(other.device_index)) == other:
        return other
    own.wait_stream(other)
    for tensor in torch_compat.leaves(held):
        if isinstance(tensor, Tensor) and tensor.is_cuda and not torch_compat.is_all_zeros(tensor):
            tensor.record_stream(own)
    return own


def constant(numbers: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A small read-only vector or matrix. It reaches a GPU without a wait, and only once while it stays in use.

    Each stream has its own, so none reads it before it has arrived or after it was freed.
    """
    return _constant(numbers, dtype, device, current(device))


@functools.lru_cache(1024)
def _constant(numbers: tuple[Any, ...], dtype: torch.dtype, device: torch.device, _: torch.Stream | None) -> Tensor:
    with torch.inference_mode(False), torch_compat.outside_dispatch_modes():
        on_host = torch.tensor(numbers, dtype=dtype, device="cpu")
        if device.type == "cuda":
            return on_host.pin_memory().to(device, non_blocking=True)
        return on_host


class HostCopy:
    """A few numbers on their way to the host. Reading them waits only for the work that was queued before the copy."""

    def __init__(self, vector: Tensor) -> None:
        self._vector = vector.to("cpu", non_blocking=True, copy=True)
        self._arrived = torch.cuda.current_stream(vector.device).record_event() if vector.is_cuda else None

    def numbers(self) -> list[int]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._vector.tolist()
