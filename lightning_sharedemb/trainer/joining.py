"""Join the default process group, as the cluster environment describes it."""

import atexit
import os
import signal
from datetime import timedelta

import torch
import torch.distributed as dist

from .base.framework import fabric, log


def join_default_group(
    cluster: fabric.plugins.ClusterEnvironment, backend: str, device: torch.device, timeout: timedelta
) -> None:
    """A group that exists already is kept."""
    if dist.is_initialized():
        return
    rank, size = cluster.global_rank(), cluster.world_size()
    os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    log.info(f"Rank {rank} of {size} joins the others at {cluster.main_address}:{cluster.main_port}, on {backend}.")
    if backend == "nccl":
        dist.init_process_group(backend, rank=rank, world_size=size, timeout=timeout, device_id=device)
        atexit.register(_leave)  # or torch warns
    else:
        dist.init_process_group(backend, rank=rank, world_size=size, timeout=timeout)


def _leave() -> None:
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C must not cut NCCL's teardown short.
    if dist.is_initialized():
        dist.destroy_process_group()
    signal.signal(signal.SIGINT, before)
