"""Python's signal handlers without the enums of ``signal``, which make each call several times as slow."""

import _signal
import signal
from typing import Any

_NUMBERS = tuple(int(number) for number in signal.Signals if number < 32)

get_handler = _signal.getsignal
set_handler = _signal.signal


def python_handlers() -> list[tuple[int, Any]]:
    return [pair for pair in zip(_NUMBERS, map(get_handler, _NUMBERS)) if callable(pair[1])]
