"""Hold signals back while a rank does something that it must see through."""

import signal
import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from threading import current_thread, get_ident, main_thread
from types import FrameType

from lightning_sharedemb.ranks import signal_compat
from lightning_sharedemb.ranks.signal_compat import Handler

PATIENCE_SECONDS = 2.0
"""A signal that has waited so long may end a wait for other ranks. A second Ctrl-C after it acts at once."""

# These need no lock, since Python runs signal handlers only in the main thread.
_depth = 0
"""How many blocks of :func:`held` are open."""
_replaced: dict[int, tuple[Handler, Handler]] = {}
"""Each signal's own handler, and the one that stands in for it."""
_waiting: dict[int, tuple[Handler, float]] = {}
"""The signals that have come, each with its handler and its time."""


class _Holding:
    """The block of :func:`held`. A generator that an error has left unfinished would end a later block when freed."""

    def __enter__(self) -> None:
        global _depth
        if not _depth:
            for number, handler in signal_compat.python_handlers():
                stand_in = partial(_stand_in, handler)
                _replaced[number] = handler, stand_in
                signal_compat.set_handler(number, stand_in)
        _depth += 1

    def __exit__(self, *_: object) -> None:
        global _depth
        if _depth > 1:
            _depth -= 1
        else:
            release()


_HOLDING = _Holding()
_NOT_HOLDING = nullcontext()


def held() -> AbstractContextManager[None]:
    """Python's signal handlers run after the block. Those of a DataLoader, for a worker that dies, are among them."""
    return _HOLDING if get_ident() == main_thread().ident else _NOT_HOLDING


def release() -> None:
    """End all holding, which an error at the wrong line can have left in force."""
    global _depth
    if current_thread() is main_thread():
        _depth = 0
        while _replaced:
            number, (handler, stand_in) = _replaced.popitem()
            if signal_compat.get_handler(number) is stand_in:
                signal_compat.set_handler(number, handler)
        if _waiting:
            _deliver(0)


def is_waiting(number: int) -> bool:
    """Whether the signal has come, and is being held back."""
    return number in _waiting


def deliver_overdue() -> None:
    """Run the handlers of the signals that have waited for ``PATIENCE_SECONDS``."""
    if _waiting and current_thread() is main_thread():
        _deliver(PATIENCE_SECONDS)


def _stand_in(handler: Handler, number: int, frame: FrameType | None) -> None:
    """Outside :func:`held` it only calls the handler, so it does no harm if somebody keeps it."""
    _, since = _waiting.setdefault(number, (handler, time.monotonic()))
    insists = number == signal.SIGINT and time.monotonic() - since > PATIENCE_SECONDS
    if not _depth or insists:
        del _waiting[number]
        handler(number, frame)


def _deliver(age: float) -> None:
    """Run the handlers of the signals that have waited ``age`` seconds. If one raises, the others still run."""
    for number, (handler, since) in list(_waiting.items()):
        if time.monotonic() - since >= age and _waiting.pop(number, None) is not None:
            try:
                handler(number, None)
            finally:
                _deliver(age)
