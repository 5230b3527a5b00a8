"""Memory that the ranks of one Linux host share.

It comes from ``memfd_create``: nothing is left after a kill, and the size of ``/dev/shm`` is no limit.
"""

import ctypes
import errno
import math
import mmap
import os
import weakref
from collections import deque
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.base.buffers import CACHE_LINE, HUGE_PAGE, anonymous_mapping, collapse
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.failures import with_remedy

_MAP_FIXED = 0x10
_CLOSE_ON_EXEC = 1
_LENGTH_BYTES = 8
_STEPS_REMEMBERED = 8
_SPARE_BYTES = 16 << 20
_private_in_forks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class SharedFile:
    """A file in memory, closed when dropped. Its mappings stay valid after that."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def new(cls) -> "SharedFile":
        return cls(_create_file())

    @classmethod
    def of_rank(cls, control: Control, source: int) -> "SharedFile":
        """A new empty file, which rank ``source`` makes. Every rank calls it.

        Files are handed over one at a time, because Linux counts all that are on their way against one ``ulimit -n``.
        """
        own = cls.new() if control.rank == source else None
        descriptor = control.pass_descriptor(source, None if own is None else own.descriptor)
        if descriptor is None:
            raise OSError(
                errno.EMFILE, "Too many open files to receive the other ranks' shared memory. Raise `ulimit -n`."
            )
        os.set_inheritable(descriptor, False)
        return own or cls(descriptor)

    def resize(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)

    def map(self, size: int, private_in_forks: bool = False, offset: int = 0, is_writable: bool = True) -> Tensor:
        """``size`` bytes from ``offset`` on, at an address that huge pages can back.

        With ``private_in_forks``, what a forked process such as a DataLoader worker writes there stays its own.
        """
        reserved = anonymous_mapping(size + HUGE_PAGE, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        address = round_up(np.frombuffer(reserved, np.uint8).ctypes.data, HUGE_PAGE)
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if is_writable else 0)
        self._map_at(address, offset, size, protection, mmap.MAP_SHARED)
        view = (ctypes.c_uint8 * size).from_address(address)
        vars(view)["reserved"] = reserved  # unmaps the range when the last tensor on it is dropped
        if private_in_forks:
            vars(view)["make_private"] = partial(self._map_at, address, offset, size, protection, mmap.MAP_PRIVATE)
            _private_in_forks[address] = view
        return torch.frombuffer(view, dtype=torch.uint8)

    def _map_at(self, address: int, offset: int, size: int, protection: int, sharing: int) -> None:
        call = ctypes.CDLL(None, use_errno=True).mmap
        call.restype = ctypes.c_void_p
        call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
        if call(address, size, protection, sharing | _MAP_FIXED, self.descriptor, offset) != address:
            raise OSError(ctypes.get_errno(), f"Could not map {size} bytes of shared memory")


def map_on_all_ranks(control: Control, size: int) -> Tensor:
    """``size`` new bytes, which are zeros and which all ranks share. Every rank calls it."""
    file = SharedFile.of_rank(control, 0)
    file.resize(size)  # by every rank, so that none has to wait for another
    return file.map(size)


def _create_file() -> int:
    """Through libc, since conda-forge's Python is built without ``os.memfd_create``."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"sharedemb", _CLOSE_ON_EXEC)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise with_remedy(OSError(code, f"Could not create shared memory: {os.strerror(code)}"))
    return descriptor


def _after_fork() -> None:
    for view in list(_private_in_forks.values()):
        view.make_private()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class SharedArena:
    """Memory that one rank hands out and all can see. It grows, and a rank maps it anew when it needs to see more."""

    def __init__(self, file: SharedFile) -> None:
        self.used = 0
        self._recent: deque[int] = deque(maxlen=_STEPS_REMEMBERED)
        self._file = file
        self._size = 0
        self._mapped = 0
        self._memory: dict[torch.dtype, Tensor] = {}
        self._raw = memoryview(b"")

    def take(self, size: int) -> int:
        """The offset of ``size`` further bytes. Only the rank that the arena belongs to calls it."""
        offset = self.used
        self.used += round_up(size, CACHE_LINE)
        if self.used > self._size:
            before = self._size
            self._size = round_up(self.used, HUGE_PAGE)
            self._file.resize(self._size)
            use_huge_pages(self.view(before, (self._size - before,), torch.uint8))
        return offset

    def put(self, data: bytes) -> int:
        """Store some bytes, and return the offset for :meth:`get`."""
        data = len(data).to_bytes(_LENGTH_BYTES) + data
        offset = self.take(len(data))
        self._bytes(offset, len(data))[:] = data
        return offset

    def get(self, offset: int) -> bytes:
        length = int.from_bytes(self._bytes(offset, _LENGTH_BYTES))
        return bytes(self._bytes(offset + _LENGTH_BYTES, length))

    def recycle(self) -> None:
        """Hand out all of it anew, and give back what recent uses have not needed. No rank may still be reading."""
        self._recent.append(self.used)
        self.used = 0
        needed = round_up(max(self._recent), HUGE_PAGE)
        if self._size > 2 * needed + _SPARE_BYTES:
            self._size = needed
            self._file.resize(needed)

    def view(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A vector or a matrix that starts ``offset`` bytes in."""
        self._map_up_to(offset + math.prod(shape) * dtype.itemsize)
        if dtype not in self._memory:
            self._memory[dtype] = self._memory[torch.uint8].view(dtype)
        strides = (*shape[1:], 1)
        return self._memory[dtype].as_strided(shape, strides, offset // dtype.itemsize)

    def _bytes(self, offset: int, size: int) -> memoryview:
        self._map_up_to(offset + size)
        return self._raw[offset : offset + size]

    def _map_up_to(self, end: int) -> None:
        if end >= self._mapped:
            size = round_up(2 * end + 1, HUGE_PAGE)  # the part past the file's end is never read
            memory = self._file.map(size, private_in_forks=True)
            self._mapped, self._memory, self._raw = size, {torch.uint8: memory}, memory.numpy().data


def use_huge_pages(memory: Tensor) -> None:
    """Back untouched shared memory with huge pages if the kernel can. It only merges ranges that hold a page."""
    if len(memory) >= HUGE_PAGE:
        memory[::HUGE_PAGE] = 0
        collapse(memory)
