"""Hold signals back while a rank does something that it must see through."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import current_thread, main_thread
from types import FrameType
from typing import Any

from lightning_sharedemb.distributed import signal_compat

PATIENCE_SECONDS = 2.0
"""A signal that has waited so long may end a wait for other ranks. A second Ctrl-C after it acts at once."""

Handler = Callable[[int, FrameType | None], Any]


@dataclass
class _Held:
    """Python runs signal handlers in the main thread, and only that thread comes here."""

    depth: int = 0
    swapped: "dict[int, _Holding]" = field(default_factory=dict)
    waiting: dict[int, tuple[Handler, float]] = field(default_factory=dict)
    """The signals that have come, each with its handler and its time."""


_state = _Held()


class _Holding:
    """Stands in for a handler. Outside :func:`held` it only calls that, so it does no harm if somebody keeps it."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _, since = _state.waiting.setdefault(number, (self.handler, time.monotonic()))
        insists = number == signal.SIGINT and time.monotonic() - since > PATIENCE_SECONDS
        if not _state.depth or insists:
            del _state.waiting[number]
            self.handler(number, frame)


@contextmanager
def held() -> Iterator[None]:
    """Python's signal handlers run after the block. Those of a DataLoader, for a worker that dies, are among them."""
    if current_thread() is not main_thread():
        yield
        return
    if not _state.depth:
        for number, handler in signal_compat.python_handlers():
            _state.swapped[number] = holding = _Holding(handler)
            signal_compat.set_handler(number, holding)
    _state.depth += 1
    try:
        yield
    finally:
        if _state.depth > 1:
            _state.depth -= 1
        else:
            release()


def release() -> None:
    """End all holding, which an error at the wrong line can have left in force."""
    if current_thread() is main_thread():
        _state.depth = 0
        while _state.swapped:
            number, holding = _state.swapped.popitem()
            if signal_compat.get_handler(number) is holding:
                signal_compat.set_handler(number, holding.handler)
        _deliver(0)


def deliver_overdue() -> None:
    if _state.waiting and current_thread() is main_thread():
        _deliver(PATIENCE_SECONDS)


def _deliver(age: float) -> None:
    """If one handler raises, the others still run."""
    for number, (handler, since) in list(_state.waiting.items()):
        if time.monotonic() - since >= age and _state.waiting.pop(number, None) is not None:
            try:
                handler(number, None)
            finally:
                _deliver(age)
