"""Tensors that live in a temporary file, so that a whole table needs no memory of its own."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_sharedemb.storage.files import NO_ROOM, PathLike, local_path
from lightning_sharedemb.storage.memory import format_bytes


def spool(chunks: Iterable[Tensor], shape: Sequence[int], dtype: torch.dtype, beside: PathLike | None) -> Tensor:
    """Write consecutive chunks to an unnamed file, and return a tensor of ``shape`` that maps it.

    The file is in the folder of ``beside``, or in the system's temporary folder if that is ``None`` or remote, and
    goes away with the tensor. ``chunks`` is consumed to its end even when the disk fills up, since other ranks may be
    waiting to send theirs.
    """
    local = None if beside is None else local_path(beside)
    folder = tempfile.gettempdir() if local is None else os.path.dirname(local)
    remaining = iter(chunks)
    try:
        return _write_and_map(remaining, shape, dtype, folder)
    except OSError as error:
        for _ in remaining:
            pass
        if error.errno not in NO_ROOM:
            raise
        needed = format_bytes(math.prod(shape) * dtype.itemsize)
        remedy = "set TMPDIR to a folder on" if local is None else "save to"
        raise OSError(
            error.errno,
            f"Could not write a temporary file of {needed} in {folder}: {error.strerror}. "
            f"Free some space there, or {remedy} another disk.",
        ) from error


def _write_and_map(chunks: Iterator[Tensor], shape: Sequence[int], dtype: torch.dtype, folder: str) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        # write() reports a full disk, where a store through the map would die of SIGBUS.
        for chunk in chunks:
            flat = chunk.detach().to("cpu", dtype).contiguous().as_strided((chunk.numel(),), (1,))
            file.write(flat.view(torch.uint8).numpy().data)
        file.flush()
        if file.tell() != size:
            raise ValueError(f"The chunks hold {file.tell()} bytes, but shape {tuple(shape)} of {dtype} takes {size}.")
        if size == 0:
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(tuple(shape))
