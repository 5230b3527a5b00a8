"""Stop a loop on all ranks, between two batches, when any of them receives SIGTERM."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from lightning_sharedemb.ranks.control import Control

_PATIENCE_SECONDS = 5.0
"""A loop that has not begun another batch by then is stopped wherever it is."""


class Termination:
    """Turns SIGTERM into a ``SystemExit`` on every rank, unless the script handles that signal itself."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._process = os.getpid()
        self._received_in: int | None = None
        """The ranks' generation when the signal came. A later one shows that they are stopping already."""

    @contextmanager
    def handled(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGTERM) == self._handle:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def check(self) -> None:
        """Before a batch."""
        if self._received_in is not None:
            self._received_in = None
            with self._control.together():
                raise SystemExit(128 + signal.SIGTERM)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A fork, such as a pool's worker, has inherited the handler.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif self._received_in is None:
            self._received_in = self._control.generation
            timer = threading.Timer(_PATIENCE_SECONDS, self._insist)
            timer.daemon = True
            timer.start()
        elif self._received_in == self._control.generation:
            self.check()

    def _insist(self) -> None:
        if self._received_in == self._control.generation:
            os.kill(self._process, signal.SIGTERM)
