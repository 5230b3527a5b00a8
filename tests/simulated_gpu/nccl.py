"""Process groups that call themselves NCCL's and take only CUDA tensors, while gloo does the work."""

import functools
import weakref
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

COLLECTIVES = ["allgather", "allreduce", "alltoall_base", "broadcast", "recv", "send"]
IN_FLIGHT = weakref.WeakKeyDictionary()
"""The group of each collective that has not been waited for. Two groups at once can deadlock on NCCL."""


def install():
    new_group = c10d._new_process_group_helper

    def new_nccl_group(size, rank, ranks, backend, *arguments, **options):
        if backend != "nccl":
            return new_group(size, rank, ranks, backend, *arguments, **options)
        with patch.object(c10d, "_get_split_source", return_value=None):  # gloo cannot split a communicator.
            group, store = new_group(size, rank, ranks, dist.Backend.GLOO, *arguments, **options)
        if isinstance(group, dist.ProcessGroup):
            c10d._world.pg_map[group] = backend, store
            c10d._world.pg_backend_config[group] = "cuda:nccl"
        return group, store

    c10d._new_process_group_helper = new_nccl_group
    c10d._get_object_coll_device = lambda group=None: "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    torch.cuda.nccl.version = lambda: (2, 28, 0)
    dist.Work.wait = ending_flight(dist.Work.wait)
    for name in COLLECTIVES:
        setattr(dist.ProcessGroup, name, checked(getattr(dist.ProcessGroup, name)))


def checked(collective):
    @functools.wraps(collective)
    def call(group, *arguments, **options):
        if c10d._world.pg_backend_config.get(group) == "cuda:nccl":
            for tensor in tree_leaves(arguments):
                if isinstance(tensor, torch.Tensor) and tensor.is_cpu:
                    raise RuntimeError("No backend type associated with device type cpu")
                if isinstance(tensor, torch.Tensor) and not tensor.is_contiguous():
                    raise ValueError("Tensors must be contiguous")
            if any(other is not group for other in IN_FLIGHT.values()):
                raise RuntimeError("A collective began while another NCCL group had work that nobody had waited for.")
            IN_FLIGHT[work := collective(group, *arguments, **options)] = group
            return work
        return collective(group, *arguments, **options)

    return call


def ending_flight(wait):
    def call(work, *arguments, **options):
        IN_FLIGHT.pop(work, None)
        return wait(work, *arguments, **options)

    return call
