"""Hold signals back while a rank does something that it must see through."""

import signal
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from threading import current_thread, main_thread
from types import FrameType

from lightning_sharedemb.ranks import signal_compat
from lightning_sharedemb.ranks.signal_compat import Handler

PATIENCE_SECONDS = 2.0
"""A signal that has waited so long may end a wait for other ranks. A second Ctrl-C after it acts at once."""


@dataclass
class _State:
    """Which signals are being deferred. It needs no lock, since Python runs signal handlers only in the main thread."""

    depth: int = 0
    """How many blocks of :func:`held` are open."""
    stand_ins: "dict[int, _StandIn]" = field(default_factory=dict)
    """By the number of the signal."""
    waiting: dict[int, tuple[Handler, float]] = field(default_factory=dict)
    """The signals that have come, each with its handler and its time."""


_state = _State()


class _StandIn:
    """Stands in for a handler. Outside :func:`held` it only calls that, so it does no harm if somebody keeps it."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _, since = _state.waiting.setdefault(number, (self.handler, time.monotonic()))
        insists = number == signal.SIGINT and time.monotonic() - since > PATIENCE_SECONDS
        if not _state.depth or insists:
            del _state.waiting[number]
            self.handler(number, frame)


class _Holding:
    """The block of :func:`held`. A step enters several, and a class costs less than a generator."""

    def __enter__(self) -> None:
        if not _state.depth:
            for number, handler in signal_compat.python_handlers():
                stand_in = _StandIn(handler)
                _state.stand_ins[number] = stand_in
                signal_compat.set_handler(number, stand_in)
        _state.depth += 1

    def __exit__(self, *_: object) -> None:
        if _state.depth > 1:
            _state.depth -= 1
        else:
            release()


def held() -> AbstractContextManager[None]:
    """Python's signal handlers run after the block. Those of a DataLoader, for a worker that dies, are among them."""
    return _Holding() if current_thread() is main_thread() else nullcontext()


def release() -> None:
    """End all holding, which an error at the wrong line can have left in force."""
    if current_thread() is main_thread():
        _state.depth = 0
        while _state.stand_ins:
            number, stand_in = _state.stand_ins.popitem()
            if signal_compat.get_handler(number) is stand_in:
                signal_compat.set_handler(number, stand_in.handler)
        _deliver(0)


def is_waiting(number: int) -> bool:
    """Whether the signal has come, and is being held back."""
    return number in _state.waiting


def deliver_overdue() -> None:
    """Run the handlers of the signals that have waited for ``PATIENCE_SECONDS``."""
    if _state.waiting and current_thread() is main_thread():
        _deliver(PATIENCE_SECONDS)


def _deliver(age: float) -> None:
    """Run the handlers of the signals that have waited ``age`` seconds. If one raises, the others still run."""
    for number, (handler, since) in list(_state.waiting.items()):
        if time.monotonic() - since >= age and _state.waiting.pop(number, None) is not None:
            try:
                handler(number, None)
            finally:
                _deliver(age)
