"""Python's signal handlers without the enums of ``signal``, which make each call several times as slow."""

import _signal
import signal
from collections.abc import Callable
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_NUMBERS = tuple(int(number) for number in signal.Signals if number < 32)

get_handler = _signal.getsignal
set_handler = _signal.signal


def python_handlers() -> list[tuple[int, Handler]]:
    """The number and the handler of each signal that is handled in Python."""
    handlers = zip(_NUMBERS, map(get_handler, _NUMBERS))
    return [(number, handler) for number, handler in handlers if callable(handler)]
