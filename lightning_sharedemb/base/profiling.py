"""Name the stages of a step in ``torch.profiler``, and time them for a profiler of Lightning's."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from typing import Any

import torch

from lightning_sharedemb.base import torch_compat

Timer = Callable[[str, float], None]
"""It gets the name of a stage that has ended, and its seconds."""

_NOTHING = nullcontext()
timer: Timer | None = None
"""A run sets it, if its Trainer has a profiler that takes times."""


class Stage(Enum):
    """A stage shows under a name such as ``sharedemb::lookup``."""

    LOOKUP = "lookup"
    FETCH = "fetch_rows"
    SCORE = "score"
    COALESCE = "coalesce_gradients"
    EXCHANGE = "exchange"
    DENSE = "average_dense"
    CLIP = "clip"
    UPDATE = "update"

    def range(self) -> AbstractContextManager[Any]:
        """A range costs as much as a small kernel, so there is none unless a profiler is running."""
        if torch_compat.profiler_is_running():
            return torch.profiler.record_function(f"sharedemb::{self.value}")
        return _NOTHING if timer is None else _timed(timer, f"sharedemb::{self.value}")


def is_watched() -> bool:
    """Whether a profiler is running, or TorchScript's tracer."""
    return timer is not None or torch_compat.profiler_is_running() or torch_compat.jit_is_tracing()


@contextmanager
def _timed(record: Timer, name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    record(name, time.perf_counter() - start)
