"""Python's signal handlers without the enums of ``signal``, which make each call several times as slow."""

import _signal
import signal
from collections.abc import Callable
from itertools import compress
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_NUMBERS = tuple(int(number) for number in signal.Signals if number < 32)

get_handler = _signal.getsignal
set_handler = _signal.signal


def python_handlers() -> list[tuple[int, Handler]]:
    """The number and the handler of each signal that is handled in Python."""
    handlers = list(map(get_handler, _NUMBERS))
    return list(compress(zip(_NUMBERS, handlers), map(callable, handlers)))
