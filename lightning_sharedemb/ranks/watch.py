"""Notice the death of a rank while this one computes, or waits inside gloo or NCCL."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_sharedemb.ranks.wires.wire import Wire

_GRACE_SECONDS = 3.0
_TICK_SECONDS = 0.1


class Watch:
    """A thread that looks out for dead ranks while the connections last. Outside :meth:`exposed`, a rank may exit."""

    def __init__(self, rank: int, wire: Wire | None) -> None:
        self._rank = rank
        self._depth = 0
        self._named: set[int] = set()
        self._is_stopped = False
        if wire is not None:
            threading.Thread(target=self._watch, args=(wire,), name="sharedemb-watch", daemon=True).start()

    @contextmanager
    def exposed(self) -> Iterator[None]:
        """Name a rank that is dead during the block. End this process if it is still in one a few seconds later."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def name(self, ranks: set[int]) -> None:
        """Print which ranks have died, once for each, inside :meth:`exposed`."""
        if not self._depth:
            return
        for rank in sorted(ranks - self._named):
            self._named.add(rank)
            print(f"rank {self._rank}: rank {rank} died, so this run cannot go on.", file=sys.stderr, flush=True)

    def stop(self) -> None:
        self._is_stopped = True

    def _watch(self, wire: Wire) -> None:
        dead: set[int] = set()
        while not self._is_stopped and not dead:
            dead = wire.wait_for_deaths(1.0)
        ticks = 0
        while not self._is_stopped:
            ticks = ticks + 1 if self._depth else 0
            if ticks == 2:  # by now a collective that a rank had finished before its exit has ended here too
                self.name(dead)
            if ticks * _TICK_SECONDS >= _GRACE_SECONDS:
                os._exit(1)
            time.sleep(_TICK_SECONDS)
