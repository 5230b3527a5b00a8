"""A few numbers that each rank of a host posts for the others, which take the place of meetings."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.mapping import SharedFile
from lightning_sharedemb.distributed.placement import Ranks
from lightning_sharedemb.distributed.points import Point, Where

T = TypeVar("T")


class Board:
    """Each rank writes only its own entry of each row."""

    def __init__(self, control: Control) -> None:
        size = 4 * control.size * 8
        file = SharedFile.of_rank(control, 0)
        file.resize(size)  # by every rank, so that none has to wait for another
        rows = file.map(size).numpy().view(np.int64).reshape(4, control.size)
        self.labels, self.vectors, self._fences, self._changes = rows
        """The first two say where in its mailbox a rank has described its gradients."""
        self._control = control
        self._own_changes = self._changes.tobytes()
        """What the row of changes holds when all ranks have finished as many as this one."""
        self._changer: int | None = None
        self._ordering = threading.Lock()

    def fence(self, where: Where, ranks: Ranks) -> None:
        """Wait until the ranks, which have just met, have come here too. Call it in ``committed``."""
        control = self._control
        if ranks != control.everyone:
            return control.barrier(where, ranks)
        self._order_memory()
        self._fences[control.rank] = count = self._fences[control.rank] + 1
        control.waiting.for_ranks(where, lambda: (self._fences < count).nonzero()[0].tolist())
        self._order_memory()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Every rank changes its rows in the block. Its count is odd meanwhile, and stays so if it fails."""
        rank = self._control.rank
        self._changer = threading.get_ident()
        try:
            self._changes[rank] += 1
            self._order_memory()
            yield
            self._order_memory()
            self._changes[rank] += 1
            self._own_changes = np.full_like(self._changes, self._changes[rank]).tobytes()
        finally:
            self._changer = None

    def read(self, read_rows: Callable[[], T]) -> T:
        """Call a function that reads rows, once no rank is changing any. If one began meanwhile, call it again."""
        if self._changer == threading.get_ident():
            return read_rows()
        while True:
            before = self._own_changes
            if self._changes.tobytes() != before:
                self._control.waiting.for_ranks(Point.UPDATE_END, self._not_yet_changed)
                before = self._own_changes
            self._order_memory()
            rows = read_rows()
            self._order_memory()
            if self._changes.tobytes() == before:
                return rows

    def _not_yet_changed(self) -> list[int]:
        counts = self._changes.tolist()
        finished = max(counts) + max(counts) % 2
        return [rank for rank, count in enumerate(counts) if count < finished]

    def _order_memory(self) -> None:
        """Python has no memory barrier, but a lock that is released and taken again acts as one."""
        with self._ordering:
            pass
        with self._ordering:
            pass
