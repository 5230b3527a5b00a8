"""The strategy's arguments, checked, and the transport and backend that follow from them."""

import math
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real

import torch

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.sync.dense import GradientSync
from lightning_sharedemb.transport.collective import Collective
from lightning_sharedemb.transport.server import Server
from lightning_sharedemb.transport.shared_memory import SharedMemory
from lightning_sharedemb.transport.transport import Alone, Transport

_TRANSPORTS = ("auto", "shared_memory", "collective")
_START_METHODS = ("auto", "popen", "spawn", "fork", "forkserver")


@dataclass(frozen=True)
class Layout:
    """The strategy's arguments that say where ranks, rows and gradients go."""

    shard: Sequence[str] | None
    placement: Mapping[str, Sequence[int]] | None
    transport: str
    processes_per_device: int
    start_method: str
    backend: str | None
    timeout: timedelta
    gradient_sync: GradientSync | None = None
    device_memory: float | None = None

    def __post_init__(self) -> None:
        is_list = isinstance(self.shard, Collection | None) and not isinstance(self.shard, str)
        if not is_list or not all(isinstance(path, str) for path in self.shard or ()):
            raise TypeError(
                f"shard must be a list of module paths, such as ['embed'], or ['*'] for all, not {self.shard!r}."
            )
        if not isinstance(self.placement, Mapping | None):
            raise TypeError("placement must map each model's name to its ranks, such as {'lm': [0], 'tag': [1]}.")
        if self.transport not in _TRANSPORTS:
            raise ValueError(f"transport must be one of {_TRANSPORTS}, not {self.transport!r}.")
        if self.start_method not in _START_METHODS:
            raise ValueError(f"start_method must be one of {_START_METHODS}, not {self.start_method!r}.")
        if type(self.processes_per_device) is not int or self.processes_per_device < 1:
            raise ValueError(
                f"processes_per_device must be an integer of 1 or more, not {self.processes_per_device!r}."
            )
        if not isinstance(self.timeout, timedelta) or self.timeout <= timedelta(0):
            raise TypeError(
                f"timeout must be a positive timedelta, such as timedelta(minutes=5), not {self.timeout!r}."
            )
        size = 0 if self.device_memory is None else self.device_memory
        if isinstance(size, bool) or not isinstance(size, Real) or not 0 <= float(size) < math.inf:
            raise ValueError(f"device_memory must be a number of bytes, such as 20e9, not {size!r}.")
        if self.gradient_sync is not None and not callable(self.gradient_sync):
            raise TypeError("gradient_sync must be a function of a flat tensor and a process group.")

    @property
    def needs_group(self) -> bool:
        """Whether even a lone rank uses a process group."""
        return bool(self.transport == "collective" or self.backend or self.gradient_sync)

    def choose(self, devices: Sequence[torch.device], hosts: int) -> tuple[str, str]:
        """The transport and the backend for these devices of each host."""
        on_gpu = devices[0].type == "cuda"
        if not on_gpu and devices[0].type != "cpu":
            raise ValueError(f"Tables can be sharded on CPU and CUDA, not {devices[0].type}. Pass accelerator='cpu'.")
        gpu_is_shared = on_gpu and (self.processes_per_device > 1 or len(set(devices)) < len(devices))
        backend = self.backend or ("nccl" if on_gpu and not gpu_is_shared else "gloo")
        if "nccl" in backend and (gpu_is_shared or not on_gpu):
            raise ValueError(
                "NCCL needs a GPU of its own for each rank, and takes no two ranks on one GPU. Leave"
                " process_group_backend out, or pass 'gloo'."
            )
        one_linux_host = hosts == 1 and sys.platform == "linux"
        if self.transport == "shared_memory" and not one_linux_host:
            raise ValueError(
                f"transport='shared_memory' needs one Linux host, and this run has {hosts} on {sys.platform}."
                " Use transport='collective', or leave it at 'auto'."
            )
        if self.transport != "auto":
            return self.transport, backend
        if one_linux_host and (gpu_is_shared or not on_gpu):
            return "shared_memory", backend
        return "collective", backend


def open_transport(name: str, control: Control, device: torch.device, automatic: bool, is_split: bool) -> Transport:
    """Every rank calls it. A lone rank skips all exchanges, unless it was asked for collectives by name."""
    if control.size == 1 and (automatic or name == "shared_memory"):
        return Alone(name, control, device)
    server = Server.of(control)
    with control.uninterrupted():  # A server draws all ranks into every meeting, which would hold up placed models.
        (any_served,) = control.agree(Point.SET_UP, name == "collective" or not is_split or bool(server.stores))
        control.prepare_meetings(server if any_served else None, is_split)
    return Collective(control, device) if name == "collective" else SharedMemory(control, device)
