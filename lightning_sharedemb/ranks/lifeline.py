"""Tie spawned or forked ranks to the call of their parent, so that none outlives it."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from typing_extensions import override

from lightning_sharedemb.ranks import interrupts

_NOTICE_SECONDS = 8.0
"""A rank that has been asked to stop is ended if it has not left its run by then."""
_FOLLOW_SECONDS = 2.0
"""Once one rank has exited, the others cannot save anything."""
_TICK_SECONDS = 0.1


class Lifeline:
    """Two pipes that carry nothing. The parent closes one to stop the ranks, and both when it has gone."""

    def __init__(self) -> None:
        self._stop, stop = multiprocessing.Pipe(duplex=False)
        self._gone, gone = multiprocessing.Pipe(duplex=False)
        self._parents_ends = [stop, gone]
        self._is_leaving = False
        self._was_interrupted = False

    def end_ranks(self, ranks: Sequence[BaseProcess], seconds: float) -> None:
        """In the parent: interrupt the ranks, and give them ``seconds`` to save. Another error kills them at once."""
        try:
            self._parents_ends[0].close()
            if ranks:
                wait([rank.sentinel for rank in ranks], seconds)
            deadline = time.monotonic() + _FOLLOW_SECONDS
            for rank in ranks:
                rank.join(max(0, deadline - time.monotonic()))
        finally:
            with interrupts.held():
                for rank in ranks:
                    rank.kill()
                for rank in ranks:
                    rank.join()
                for end in (*self._parents_ends, self._stop, self._gone):
                    end.close()

    @contextmanager
    def followed(self, abandon: Callable[[], None]) -> Iterator[None]:
        """In a rank: a stop is one Ctrl-C. If the parent has gone, ``abandon`` is called and the process ends."""
        for end in self._parents_ends:
            end.close()
        interrupts.release()  # A fork has inherited the parent's holding of signals, and its handlers.
        if isinstance(handler := signal.getsignal(signal.SIGTERM), _Forwarder):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if handler.received:
                signal.raise_signal(signal.SIGTERM)
        signal.signal(signal.SIGINT, partial(self._interrupt, signal.getsignal(signal.SIGINT)))
        threading.Thread(target=self._follow, args=(abandon,), name="sharedemb-lifeline", daemon=True).start()
        try:
            yield
        finally:
            self.mark_leaving()
            if wait([self._gone], 0):
                abandon()

    def mark_leaving(self) -> bool:
        """The rank has left its run, and is interrupted no more. Returns whether the parent still waits for it."""
        self._is_leaving = True
        return not wait([self._gone], 0)

    def _interrupt(self, inherited: Any, number: int, frame: FrameType | None) -> None:
        """Ctrl-C reaches a rank twice: from the terminal and from the parent."""
        is_stopped = bool(wait([self._stop], 0))
        if self._is_leaving or (is_stopped and self._was_interrupted):
            return
        if is_stopped or inherited in (signal.SIG_DFL, signal.default_int_handler):
            self._was_interrupted = True
            raise KeyboardInterrupt
        if callable(inherited):
            inherited(number, frame)

    def _follow(self, abandon: Callable[[], None]) -> None:
        wait([self._stop])
        deadline = time.monotonic() + _NOTICE_SECONDS
        while self._is_leaving or time.monotonic() < deadline:
            # A signal that comes just before the main thread blocks does not wake it, so it is sent until it is seen.
            if not (self._was_interrupted or self._is_leaving or interrupts.is_waiting(signal.SIGINT)):
                os.kill(os.getpid(), signal.SIGINT)
            if wait([self._gone], _TICK_SECONDS):
                break
        abandon()
        os._exit(1)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_parents_ends": []}


@dataclass
class _Forwarder:
    """The parent's handler of SIGTERM."""

    forward: Callable[[int], None]
    received: list[int]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.received.append(number)
        self.forward(number)


@contextmanager
def forwarding_sigterm(forward: Callable[[int], None]) -> Iterator[list[int]]:
    """In the block, a SIGTERM that would end this process goes to ``forward``. Gives a list of those that came."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield received
        return
    signal.signal(signal.SIGTERM, _Forwarder(forward, received))
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
