"""A kernel is compiled at its first use and kept on disk. One process does that while the others wait."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock
from lightning_utilities.core import rank_zero

PATIENCE_SECONDS = 20.0
"""A process that has waited so long compiles the kernel itself, since the other one may have been stopped."""


@contextmanager
def in_turn(folder: str, kernel: str) -> Iterator[None]:
    """Keep others from compiling the kernel into that cache folder. Without a lock, the work is merely done twice."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # a timeout, or a file system that has no locks
            stack.enter_context(FileLock(Path(folder, f"{kernel}.lock")).acquire(PATIENCE_SECONDS, poll_interval=0.01))
        yield


@cache
def announce(outlook: str = "Later runs find them on disk.") -> None:
    """Explain the wait, once and on rank 0. A progress bar may be on the current line."""
    if not getattr(rank_zero.rank_zero_only, "rank", 0):
        rank_zero.log.info(f"\nCompiling the embedding kernels, which takes some seconds. {outlook}")
