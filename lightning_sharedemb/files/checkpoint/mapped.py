"""Tensors of any size that take no memory of their own."""

import errno
import mmap
import sys
import warnings
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from lightning_sharedemb.base.buffers import CACHE_LINE
from lightning_sharedemb.transport.mapping import round_up
from lightning_sharedemb.transport.sharded import Sharded

NO_FILE = -1
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.


def map_privately(descriptor: int, size: int) -> tuple[memoryview, bool]:
    """Map a file, or zeros, without setting memory aside for changes. Returns whether the result can be changed.

    A change never reaches the file. Where Linux insists on setting the memory aside and has too little, the mapping is
    read-only.
    """
    if sys.platform != "linux":
        return memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)), True
    try:
        return memoryview(mmap.mmap(descriptor, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)), True
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        return memoryview(mmap.mmap(descriptor, size, mmap.MAP_PRIVATE, mmap.PROT_READ)), False


def as_tensor(memory: memoryview, dtype: torch.dtype) -> Tensor:
    """A vector with a storage of its own."""
    if not len(memory):
        return torch.empty(0, dtype=dtype, device="cpu")
    with warnings.catch_warnings(action="ignore"):  # of memory that is read-only
        return torch.frombuffer(memory, dtype=dtype)


def side_by_side(tensors: Sequence[Sharded]) -> list[range]:
    """Positions for their bytes in one file."""
    starts = accumulate((round_up(tensor.nbytes, CACHE_LINE) for tensor in tensors), initial=0)
    return [range(start, start + tensor.nbytes) for start, tensor in zip(starts, tensors)]


def map_tensors(descriptor: int, like: Sequence[Sharded]) -> list[Tensor]:
    """Tensors that lie :func:`side_by_side` in a file, or zeros. However many they are, they hold one descriptor."""
    spans = side_by_side(like)
    size = max((span.stop for span in spans if span), default=0)
    memory = memoryview(b"")
    if size:
        memory, _ = map_privately(descriptor, size)
    tensors = []
    for span, sharded in zip(spans, like):
        flat = as_tensor(memory[span.start : span.stop], sharded.dtype)
        tensors.append(flat.view(sharded.shape))
    return tensors
