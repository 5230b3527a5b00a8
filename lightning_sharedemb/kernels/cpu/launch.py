"""Calling a kernel on tensors, on several threads when there is enough work.

The threads are our own: numba's threading layers hold global state, and some abort after a fork.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import chain

import numpy as np
import torch
from torch import Tensor

MIN_ELEMENTS_PER_THREAD = 1 << 18
"""Below this, waking a thread takes about as long as the work it would take over."""
MAX_THREADS = 64

ZEROS = {
    torch.float32: np.float32(0),
    torch.float64: np.float64(0),
    torch.bfloat16: np.uint16(0),
    torch.float16: np.int16(0),
}
"""The scalar that tells a kernel each dtype. Integers stand for those that numba lacks."""


def memory(tensor: Tensor | None, dtype: torch.dtype = torch.int64) -> int:
    """Where a tensor's memory starts, or 0 for None. Any other layout would be misread in silence, so it is refused."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise TypeError(
            f"The kernel needs a contiguous {dtype} tensor on the CPU, but got {tensor.dtype} on {tensor.device}"
            f" with shape {tuple(tensor.shape)} and strides {tensor.stride()}."
        )
    return tensor.data_ptr()


def matrix(rows: Sequence[Sequence[float]], dtype: type = np.int64) -> np.ndarray:
    """As `np.array`, which is several times slower for named tuples."""
    return np.fromiter(chain.from_iterable(rows), dtype).reshape(len(rows), -1)


def launch(
    kernel: Callable[..., None],
    elements: int,
    reals: tuple[Tensor, *tuple[Tensor | None, ...]],
    integers: Sequence[Tensor | None],
    *scalars: object,
    keep: object = None,
) -> None:
    """Run `kernel(part, parts, zero, *reals, *integers, *scalars)` for each part, with each tensor's memory.

    `keep` holds the tensors that the kernel reaches through its scalars.
    """
    dtype = reals[0].dtype
    args = (ZEROS[dtype], *[memory(tensor, dtype) for tensor in reals], *map(memory, integers), *scalars)
    run(kernel, elements, args, (reals, integers, keep))


def run(kernel: Callable[..., None], elements: int, args: Sequence[object], keep: object) -> None:
    """Run `kernel(part, parts, *args)` for each part. `keep` holds the tensors whose memory is among the `args`."""
    parts = elements // MIN_ELEMENTS_PER_THREAD
    if parts > 1:  # Executors stop with the main thread.
        parts = min(parts, torch.get_num_threads(), MAX_THREADS) if threading.main_thread().is_alive() else 1
    if parts <= 1:
        kernel(0, 1, *args)
        return

    def run_part(part: int, keep_alive: object) -> None:
        kernel(part, parts, *args)

    # The tasks hold the tensors, in case a KeyboardInterrupt unwinds the caller first.
    others = [_workers.submit(run_part, part, keep) for part in range(1, parts)]
    try:
        kernel(0, parts, *args)
    finally:
        wait(others)
    for other in others:
        other.result()


def _new_workers() -> None:
    """An executor starts threads only as they are needed. A forked child inherits none, so it needs a new one."""
    global _workers
    _workers = ThreadPoolExecutor(MAX_THREADS - 1, thread_name_prefix="sharedemb-kernel")


_workers: ThreadPoolExecutor
_new_workers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_workers)
