"""Ordered messages between ranks, which also carry failures.

A rank that fails tells every other rank, and starts a new *generation*. Each of those raises the same error where it
would have waited, and follows it into that generation. Messages of older generations are dropped, so after a failure
the ranks are in step again and can save a checkpoint or start another run.

That does not hold if some ranks have made a collective or an update and others have not. Then the failure is *final*.
"""

import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

from lightning_sharedemb.ranks.failures import Description, Notice
from lightning_sharedemb.ranks.meetings import Headers, Hop, merge_headers
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.wires.wire import Kind, Wire

Pause = Callable[[list[int]], None]
"""Is called again and again with the ranks that a wait still lacks. It receives for a moment, or raises."""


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
        self.silent: set[int] = set()
        """The ranks whose host has stopped answering."""
        self.generations: Counter[int] = Counter()
        """Of the other ranks, as far as their notices have arrived."""
        self._rank = rank
        self._inboxes: dict[int, deque[tuple[int, Any]]] = defaultdict(deque)
        """Each sender's unread messages, with their generations."""
        self._notices: list[Notice] = []
        self._own_notices: list[Notice] = []
        """By generation."""

    def combine(self, message: Headers, hops: Sequence[Hop], pause: Pause) -> Headers:
        """Take this rank's headers through the hops of a meeting, and return them merged with those of the others."""
        for targets, sources in hops:
            if targets:
                body = self._body(message)
                for rank in targets:
                    self.wire.send(rank, body)
            found = self._collect([rank for rank in sources if rank != self._rank], targets, pause)
            found[self._rank] = message
            message = reduce(merge_headers, [found[rank] for rank in sources])
        return message

    def swap(self, messages: dict[int, Any], pause: Pause) -> dict[int, Any]:
        """Send each of some other ranks a message of its own, and return theirs."""
        for rank, message in messages.items():
            self.wire.send(rank, self._body(message))
        return self._collect(list(messages), messages, pause)

    def receive(self, seconds: float) -> None:
        for rank, kind, body in self.wire.receive(seconds):
            if kind is Kind.MESSAGE:
                self._inboxes[rank].append(pickle.loads(body))
            elif kind is Kind.NOTICE:
                self.generations[rank] += 1
                self._note(pickle.loads(body))
            elif kind is Kind.END:
                self.ended.add(rank)
            else:
                self.silent.add(rank)

    def raise_notice(self, concerns: Callable[[Notice], bool]) -> None:
        """Raise the error of a notice that is final, or that is of this generation and ``concerns`` the caller."""
        for notice in self._notices:
            if notice.is_final or (notice.generation == self.generation and concerns(notice)):
                raise notice.error.rebuilt()

    def report(self, error: Description, is_final: bool) -> bool:
        """Tell every other rank of a failure, and start the next generation. Returns whether the failure is final."""
        own = Notice(self._rank, self.generation, error, self.passed, self.committed, is_final)
        self._own_notices.append(own)
        self.generation, self.passed, self.committed = self.generation + 1, Counter(), Counter()
        notices, self._notices = self._notices, []
        for notice in notices:
            self._note(notice)
        own = own._replace(is_final=is_final or any(notice.is_final for notice in self._notices))
        self.wire.tell_all(pickle.dumps(own))
        return own.is_final

    def _note(self, notice: Notice) -> None:
        if notice.is_final or notice.generation >= self.generation:
            self._notices.append(notice)
        elif notice.contradicts(self._own_notices[notice.generation]):
            self._notices.append(notice._replace(is_final=True))

    def _body(self, message: Any) -> bytes:
        return pickle.dumps((self.generation, message), pickle.HIGHEST_PROTOCOL)

    def _collect(self, sources: list[int], targets: Iterable[int], pause: Pause) -> dict[int, Any]:
        """Wait for a message from each of the ``sources``, and for ours to have left for the ``targets``."""
        while True:
            late = [rank for rank in sources if not self._has_message(rank)]
            if not late:
                late = self._unsent(targets)
            if not late:
                break
            pause(late)
        found = {}
        for rank in sources:
            _, message = self._inboxes[rank].popleft()
            found[rank] = message
        return found

    def _unsent(self, targets: Iterable[int]) -> list[int]:
        return [rank for rank in targets if self.wire.is_sending(rank)]

    def _has_message(self, rank: int) -> bool:
        """Whether the rank's next message is of this generation. Those of older ones are dropped."""
        inbox = self._inboxes[rank]
        while inbox:
            generation, _ = inbox[0]
            if generation >= self.generation:
                return generation == self.generation
            inbox.popleft()
        return False
