"""A few numbers that each rank of a host posts for the others, which take the place of meetings."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.transport.mapping import map_on_all_ranks

T = TypeVar("T")

_ROWS = 4


class Board:
    """Four rows of integers in shared memory, with a column for each rank. A rank writes only its own column."""

    def __init__(self, control: Control) -> None:
        memory = map_on_all_ranks(control, _ROWS * control.size * torch.int64.itemsize)
        rows = memory.numpy().view(np.int64).reshape(_ROWS, control.size)
        self.labels = rows[0]
        """Where in its send buffer a rank has described its sums for the tables' owners."""
        self.vectors = rows[1]
        """Where in its send buffer a rank has described its dense gradients."""
        self._fences = rows[2]
        """How many fences a rank has reached."""
        self._changes = rows[3]
        """How often a rank has begun or finished a change of its rows."""
        self._control = control
        self._own_changes = self._changes.tobytes()
        """What the row of changes holds when all ranks have finished as many as this one."""
        self._changing_thread: int | None = None
        self._ordering = threading.Lock()

    def fence(self, where: Where, ranks: Ranks) -> None:
        """Wait until the ranks, which have just met, have come here too. Call it in ``committed``."""
        control = self._control
        if ranks != control.everyone:
            control.barrier(where, ranks)
            return
        self._order_memory()
        count = self._fences[control.rank] + 1
        self._fences[control.rank] = count

        def find_late() -> list[int]:
            (late,) = (self._fences < count).nonzero()
            return late.tolist()

        control.waiting.for_ranks(where, find_late)
        self._order_memory()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Every rank changes its rows in the block. Its count is odd meanwhile, and stays so if it fails."""
        rank = self._control.rank
        self._changing_thread = threading.get_ident()
        try:
            self._changes[rank] += 1
            self._order_memory()
            yield
            self._order_memory()
            self._changes[rank] += 1
            self._own_changes = np.full_like(self._changes, self._changes[rank]).tobytes()
        finally:
            self._changing_thread = None

    def wait_for_others(self) -> None:
        """Until every rank has finished as many changes as this one."""
        own = self._changes[self._control.rank]
        self._control.waiting.for_ranks(Point.UPDATE_END, lambda: (self._changes < own).nonzero()[0].tolist())
        self._order_memory()

    def read(self, read_rows: Callable[..., T], *arguments: Any) -> T:
        """Call a function that reads rows, once no rank is changing any. If one began meanwhile, call it again."""
        if self._changing_thread == threading.get_ident():
            return read_rows(*arguments)
        while True:
            before = self._own_changes
            if self._changes.tobytes() != before:
                self._control.waiting.for_ranks(Point.UPDATE_END, self._not_yet_changed)
                before = self._own_changes
            self._order_memory()
            rows = read_rows(*arguments)
            self._order_memory()
            if self._changes.tobytes() == before:
                return rows

    def _not_yet_changed(self) -> list[int]:
        counts = self._changes.tolist()
        finished = max(counts) + max(counts) % 2  # an odd count is that of a change in progress
        return [rank for rank, count in enumerate(counts) if count < finished]

    def _order_memory(self) -> None:
        """Python has no memory barrier, but a lock that is released and taken again acts as one."""
        with self._ordering:
            pass
        with self._ordering:
            pass
