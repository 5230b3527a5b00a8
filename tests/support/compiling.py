"""Processes take turns at compiling a numba kernel, so one does the work and the others find it in the cache."""

import fcntl
from contextlib import ExitStack, suppress
from pathlib import Path

from numba.core.registry import CPUDispatcher

_compile = CPUDispatcher.compile


def _compile_in_turn(kernel, signature):
    with ExitStack() as stack:
        if folder := kernel.stats.cache_path:
            with suppress(OSError):
                fcntl.lockf(stack.enter_context(Path(folder, f"{kernel.__name__}.lock").open("w")), fcntl.LOCK_EX)
        return _compile(kernel, signature)


def take_turns():
    CPUDispatcher.compile = _compile_in_turn
