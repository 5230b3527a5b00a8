"""Checksums by which ranks find out whether they hold the same values."""

import zlib
from collections.abc import Iterable
from numbers import Number

import torch
from torch import Tensor

_BLOCK_ELEMENTS = 1 << 20
_SAMPLED_ROWS = 256


def of_values(values: Iterable[object]) -> int:
    """Of the numbers and ordinary tensors among ``values``."""
    checksum = 0
    for value in values:
        if isinstance(value, Number):
            checksum = zlib.crc32(repr(value).encode(), checksum)
        elif isinstance(value, Tensor):
            for block in _blocks(value.detach()):
                flat = torch.empty(block.shape, dtype=block.dtype, device="cpu").copy_(block).view(-1)
                checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum


def of_sample(rows: Tensor) -> int:
    """Of a few rows, evenly spaced. It leaves a table that is mapped from a file on the disk."""
    return of_values([rows[:: max(1, len(rows) // _SAMPLED_ROWS)]])


def _blocks(tensor: Tensor) -> Iterable[Tensor]:
    if tensor.layout is not torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return [entries.indices(), *_blocks(entries.values())]
    if tensor.numel() <= _BLOCK_ELEMENTS:
        return [tensor]
    return tensor.split(max(1, _BLOCK_ELEMENTS // tensor.shape[1:].numel()))
