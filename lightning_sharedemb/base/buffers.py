"""Memory for the kernels: large CPU tensors without page faults, and host memory that a GPU can reach.

The C allocator gives large blocks back to the system, so each step would fault its outputs in again, 4 kB at a time,
which takes longer than filling them. Huge pages also spare random row accesses most of their TLB misses.
"""

import ctypes
import errno
import math
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

CPU = torch.device("cpu")
CACHE_LINE = 64
HUGE_PAGE = 2 << 20
MIN_POOLED_BYTES = 128 << 10
MAX_POOL_BYTES = 512 << 20
MAX_POOL_BLOCKS = 128

_LINUX = sys.platform == "linux"
_LIBC: Any = ctypes.CDLL(None) if _LINUX else None
_COPY_ELEMENTS = 1 << 22
_MADV_DONTNEED = 4
_MADV_REMOVE = 9
_MADV_DONTFORK = 10
_MADV_DOFORK = 11
_MADV_HUGEPAGE = 14
_MADV_COLLAPSE = 25
_PORTABLE_AND_MAPPED = 3


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """An uninitialised, short-lived tensor. A large one on the CPU reuses memory that no tensor refers to any more.

    As with `torch.from_numpy`, the storage of such a tensor cannot grow.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < MIN_POOLED_BYTES or not _LINUX or torch.device(device).type != "cpu":
        return torch.empty(size=shape, dtype=dtype, device=device)
    if size > MAX_POOL_BYTES:
        return allocate(shape, dtype, device)
    # Unlike view(), resize_() leaves a tensor that autograd lets a custom Function's caller modify in place.
    return torch.frombuffer(_pool.lend(size), dtype=dtype).resize_(shape)


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """An uninitialised, long-lived tensor, which asks for huge pages as it is first written."""
    return with_huge_pages(torch.empty(shape, dtype=dtype, device=device))


def with_huge_pages(tensor: Tensor) -> Tensor:
    _advise(tensor, _MADV_HUGEPAGE)
    return tensor


def allocate_pages(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As `allocate` on the CPU, but sharing no page with other memory, so that it can be pinned."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(_private_pages(size), dtype=dtype).resize_(shape)


def anonymous_mapping(size: int, **options: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, **options)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise MemoryError(
            f"The system has refused {size:,} more bytes of address space. If `ulimit -v` or `ulimit -d` is set, raise"
            " it: shared memory counts against it on every rank. Otherwise use smaller tables or batches."
        ) from error


@contextmanager
def pinned(tensor: Tensor) -> Iterator[None]:
    """Let a GPU's kernels read and write whole pages of host memory across the bus, during the block.

    A forked process, such as a DataLoader worker, does not get them: Linux would copy every pinned page for it.
    """
    runtime = torch.cuda.cudart()
    start = tensor.data_ptr()
    with ExitStack() as stack:
        _madvise(start, tensor.nbytes, _MADV_DONTFORK)
        stack.callback(_madvise, start, tensor.nbytes, _MADV_DOFORK)
        result = runtime.cudaHostRegister(start, tensor.nbytes, _PORTABLE_AND_MAPPED)
        if result != runtime.cudaError.success:
            with suppress(RuntimeError):  # CUDA reports the failure once more, to the next launch
                torch.zeros(1, device="cuda")
            raise torch.cuda.CudaError(result)
        stack.callback(runtime.cudaHostUnregister, start)
        yield


def copy_rows(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)` in blocks. On its way to a GPU, torch first packs all of a strided source on the host."""
    rows = max(_COPY_ELEMENTS // max(target.shape[1:].numel(), 1), 1)
    for block, values in zip(target.split(rows), source.split(rows)):
        block.copy_(values)
    return target


def collapse(tensor: Tensor) -> None:
    """Move memory that is already filled to huge pages, if the system can. Its values and address stay the same."""
    _advise(tensor, _MADV_COLLAPSE)


def discard(tensor: Tensor) -> None:
    """Give the whole pages of a shared mapping back to the system. They then read as zeros."""
    _madvise(tensor.data_ptr(), tensor.nbytes, _MADV_REMOVE)


def give_back(tensor: Tensor) -> None:
    """Free the memory of a tensor from :func:`allocate_pages`, and keep its address. Its values are lost."""
    _madvise(tensor.data_ptr(), tensor.nbytes, _MADV_DONTNEED)


def trim() -> None:
    """Give the system what glibc has kept of freed memory, which after reading a large file is tens of megabytes."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def release() -> None:
    """Give the pool's memory back to the system. Live tensors keep theirs until they die."""
    global _pool
    _pool = _Pool()


class _Loan(NamedTuple):
    """A block of the pool, and the lease of the storage that has had it last."""

    block: memoryview
    lease: "weakref.ref[memoryview]"


class _Pool:
    """The most recently lent blocks, oldest first.

    A storage holds the only strong reference to its lease, so a block is free exactly when the lease is dead, whatever
    views, saved tensors or arrays were made from it. A block that the pool drops is unmapped once it is free.
    """

    def __init__(self) -> None:
        self.loans: list[_Loan] = []
        self.lock = threading.RLock()

    def lend(self, size: int) -> memoryview:
        with self.lock:
            block = self._take_free(size) or self._make(size)
            lease = block[:size]
            self.loans.append(_Loan(block, weakref.ref(lease)))
        return lease

    def _take_free(self, size: int) -> memoryview | None:
        for place in reversed(range(len(self.loans))):  # The newest is the likeliest to be in the cache.
            block, lease = self.loans[place]
            if lease() is None and size <= len(block) <= 2 * size:
                return self.loans.pop(place).block
        return None

    def _make(self, size: int) -> memoryview:
        step = 1 << (size.bit_length() - 3)  # Four sizes per doubling, so that batches of varying size share blocks.
        block = _private_pages(-(-size // step) * step)
        held = len(block) + sum(len(loan.block) for loan in self.loans)
        while self.loans and (held > MAX_POOL_BYTES or len(self.loans) >= MAX_POOL_BLOCKS):
            held -= len(self.loans.pop(0).block)
        return block


def _private_pages(size: int) -> memoryview:
    # Untouched slack costs no memory, and lets the pages start on a huge one.
    mapping = anonymous_mapping(size + HUGE_PAGE, access=mmap.ACCESS_COPY)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(mapping)) % HUGE_PAGE
    pages = memoryview(mapping)[start : start + size]
    _advise(torch.frombuffer(pages, dtype=torch.uint8), _MADV_HUGEPAGE)
    return pages


def _advise(tensor: Tensor, advice: int) -> None:
    """Advise on the whole huge pages inside a tensor. A refusal only costs speed, so it is ignored."""
    if not (_LINUX and tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous()):
        return
    start = -(-tensor.data_ptr() // HUGE_PAGE) * HUGE_PAGE
    stop = (tensor.data_ptr() + tensor.nbytes) // HUGE_PAGE * HUGE_PAGE
    if start < stop:
        _madvise(start, stop - start, advice)


def _madvise(start: int, size: int, advice: int) -> None:
    if _LINUX:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


_pool = _Pool()
if _LINUX:
    os.register_at_fork(after_in_child=release)  # Another thread may have held the lock.
