"""Group tensors so that each group travels as one vector."""

from collections.abc import Iterable

import torch
from torch import Tensor

_BUCKET_BYTES = 1 << 25


def buckets(tensors: Iterable[Tensor], size: int = _BUCKET_BYTES) -> list[list[Tensor]]:
    """One list for each dtype, and a further one whenever it is full. Equal inputs give equal lists on every rank."""
    result: list[list[Tensor]] = []
    filling: dict[torch.dtype, list[Tensor]] = {}
    filled: dict[torch.dtype, int] = {}
    for tensor in tensors:
        dtype = tensor.dtype
        if dtype not in filling or filled[dtype] >= size:
            filling[dtype] = []
            filled[dtype] = 0
            result.append(filling[dtype])
        filling[dtype].append(tensor)
        filled[dtype] += tensor.nbytes
    return result
