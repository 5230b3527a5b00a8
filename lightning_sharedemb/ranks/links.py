"""Ordered messages between ranks, which also carry failures.

A rank that fails tells every other rank, and starts a new *generation*. Each of those raises the same error where it
would have waited, and follows it into that generation. Messages of older generations are dropped, so after a failure
the ranks are in step again and can save a checkpoint or start another run.

That does not hold if some ranks have made a collective or an update and others have not. Then the failure is *final*.
"""

import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import Any

from lightning_sharedemb.ranks.failures import Notice, RelayedError
from lightning_sharedemb.ranks.meetings import Headers, Hop, merge_headers
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.wires.wire import Wire

FindLate = Callable[[], list[int]]
"""Gives the ranks that a wait still lacks."""
Wait = Callable[[FindLate], None]
"""Receives until no rank is late, or raises."""


class Links:
    """This rank's messages and notices, and its count of what it has done with the others."""

    def __init__(self, rank: int, wire: Wire) -> None:
        self.wire = wire
        self.generation = 0
        self.passed: Counter[Ranks] = Counter()
        """The meetings that this rank has passed in this generation, by their ranks."""
        self.committed: Counter[Ranks] = Counter()
        """The collectives and updates that it has begun in this generation, by their ranks."""
        self.ended: set[int] = set()
        """The partners that have closed their end."""
        self.is_on_wire = False
        """Whether an error now could leave a message half sent or half read, which makes it final."""
        self._rank = rank
        self._inboxes: dict[int, dict[int, deque[Any]]] = defaultdict(lambda: defaultdict(deque))
        """The unread messages, by their generation and their sender."""
        self._notices: list[Notice] = []
        self._own_notices: list[Notice] = []
        """By generation."""

    def combine(self, headers: Headers, hops: Sequence[Hop], wait: Wait) -> Headers:
        """Take this rank's headers through the hops of a meeting, and return them merged with those of the others."""
        for targets, sources in hops:
            self._send(headers, targets)
            found = self._collect([rank for rank in sources if rank != self._rank], targets, wait)
            found[self._rank] = headers
            headers = reduce(merge_headers, [found[rank] for rank in sources])
        return headers

    def swap(self, messages: dict[int, Any], wait: Wait) -> dict[int, Any]:
        """Send each of some other ranks a message of its own, and return theirs."""
        for rank, message in messages.items():
            self._send(message, [rank])
        return self._collect(messages, messages, wait)

    def receive(self, seconds: float) -> None:
        """Take in whatever has arrived. If nothing has, it waits up to ``seconds``."""
        self.is_on_wire = True
        for rank, body in self.wire.receive(seconds):
            if body is None:
                self.ended.add(rank)
            elif isinstance(arrived := pickle.loads(body), Notice):
                self._keep(arrived)
            elif (generation := arrived[0]) >= self.generation:
                self._inboxes[generation][rank].append(arrived[1])
        self.is_on_wire = False

    def raise_notice(self, concerns: Callable[[Notice], bool]) -> None:
        """Raise the error of a notice that is final, or that is of this generation and ``concerns`` the caller."""
        for notice in self._notices:
            if notice.is_final or (notice.generation == self.generation and concerns(notice)):
                raise notice.error.rebuilt()

    def report(self, error: RelayedError, is_final: bool) -> bool:
        """Tell every other rank of a failure, and start the next generation. Returns whether the failure is final."""
        own = Notice(self._rank, self.generation, error, self.passed, self.committed, is_final)
        self._own_notices.append(own)
        self._inboxes.pop(self.generation, None)
        self.generation, self.passed, self.committed = self.generation + 1, Counter(), Counter()
        notices, self._notices = self._notices, []
        for notice in notices:
            self._keep(notice)
        own = own._replace(is_final=is_final or any(notice.is_final for notice in self._notices))
        self.wire.tell_all(pickle.dumps(own))
        return own.is_final

    def _keep(self, notice: Notice) -> None:
        """One of a generation that this rank has left matters only if the two have left it at different points."""
        if notice.is_final or notice.generation >= self.generation:
            self._notices.append(notice)
        elif notice.contradicts(self._own_notices[notice.generation]):
            self._notices.append(notice._replace(is_final=True))

    def _send(self, message: Any, targets: Collection[int]) -> None:
        if targets:
            body = pickle.dumps((self.generation, message), pickle.HIGHEST_PROTOCOL)
            self.is_on_wire = True
            for rank in targets:
                self.wire.send(rank, body)
            self.is_on_wire = False

    def _collect(self, sources: Collection[int], targets: Collection[int], wait: Wait) -> dict[int, Any]:
        """Wait for a message from each of the ``sources``, and for ours to have left for the ``targets``."""

        def find_late() -> list[int]:
            inbox = self._inboxes[self.generation]
            return [rank for rank in sources if not inbox[rank]] or list(filter(self.wire.is_sending, targets))

        wait(find_late)
        return {rank: self._inboxes[self.generation][rank].popleft() for rank in sources}
