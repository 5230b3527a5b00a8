"""Owners answer other ranks' lookups and questions, for stores that those cannot read directly.

That goes in rounds. A rank that wants something says so in its header. Every other rank answers from wherever it next
meets the rest, so ranks may look up different tables, in any order, or nothing at all.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary, proxy

from torch import Tensor

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.transport import messages
from lightning_sharedemb.transport.all_to_all import (
    Announcement,
    Sizes,
    all_to_all,
    allocating,
    announce,
    find_sizes,
    room_for,
    start_all_to_all,
)
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.tensors import bytes_per_row
from lightning_sharedemb.transport.transport import Answer, Asked, Request, Served

_Slot = tuple[int, int, int]
"""A request's store, its place in the call, and the bytes of a row. Requests of one slot are answered together."""
_Questions = dict[int, tuple[Hashable, Answer]]
"""For each rank that has a question, its store and the function that answers it."""


class _Wanted(NamedTuple):
    """This rank's request in a round, with room for its ``rows``."""

    addresses: Tensor
    counts: list[int]
    rows: Tensor


class Server:
    """Answers from all the stores that this process holds for a collective transport, of any run so far."""

    _of_control: WeakKeyDictionary[Control, "Server"] = WeakKeyDictionary()

    def __init__(self, control: Control) -> None:
        self.stores: WeakValueDictionary[int, Served] = WeakValueDictionary()
        self.columns: WeakValueDictionary[Hashable, Asked] = WeakValueDictionary()
        """Optimizer state, which only its owner can read on any transport."""
        self._control = proxy(control)  # which is its key above
        self._next_key = 0
        self._requests: dict[_Slot, _Wanted] = {}
        self._questions: dict[int, Message] = {}
        self._answers: dict[int, Message] = {}

    @classmethod
    def of(cls, control: Control) -> "Server":
        return cls._of_control.setdefault(control, cls(control))

    def new_key(self) -> int:
        """Every rank calls it."""
        key = self._control.combine(Point.ALLOCATION, self._next_key)
        self._next_key = key + 1
        return key

    def fetch(self, requests: Sequence[Request]) -> list[Tensor]:
        """The rows of each request, from their owners."""
        control, own, announced = self._control, {}, {}
        for place, (store, addresses, counts) in enumerate(requests):
            slot = store.key, place, bytes_per_row(store.no_rows)
            own[slot] = _Wanted(addresses, counts, room_for(len(addresses), store.no_rows))
            announced[slot] = announce(control, counts)
        with control.uninterrupted():
            try:
                self._requests = own
                control.request_rows((announced, {}))
            finally:
                self._requests = {}
        return [wanted.rows for wanted in own.values()]

    def ask(self, store: Asked, answer: Answer, questions: Sequence[Message]) -> list[Message]:
        """Each owner's answer to its question, on the device of the questions."""
        control, device = self._control, questions[0][0].device
        with control.uninterrupted():
            try:
                self._questions = dict(enumerate(questions))
                control.request_rows(({}, {control.rank: (store.key, answer)}))
                return [[tensor.to(device) for tensor in message] for message in self._answers.values()]
            finally:
                self._questions, self._answers = {}, {}

    def __call__(self, header: tuple[dict[_Slot, Announcement], _Questions]) -> None:
        lookups, questions = header
        if lookups:
            self._send_rows(lookups)
        if questions:
            self._answer(questions)

    def _send_rows(self, announced: dict[_Slot, Announcement]) -> None:
        """Send each rank the rows that it wants from here, and receive our own."""
        control, own = self._control, self._requests
        sizes = find_sizes(control, announced, {slot: wanted.counts for slot, wanted in own.items()})
        size = sum([most * row_bytes for (_, _, row_bytes), (most, _) in announced.items()])
        prepared = []
        with allocating(control, "rows", size) as sending:
            for slot, with_own in sizes.items():
                store, travelling = self._store(slot[0]), with_own.travelling(control.rank)
                asked = room_for(sum(travelling.received), store.no_addresses)
                wanted = own.get(slot) or _Wanted(asked[:0], with_own.sent, room_for(0, store.no_rows))
                prepared.append((store, travelling, asked, room_for(len(asked), store.no_rows), wanted))
            with sending:
                for store, (sent, received, most), asked, answers, wanted in prepared:
                    others = sum(sent)
                    all_to_all(control, wanted.addresses[:others], asked, Sizes(sent, received, most))
                    self._read(store, answers, asked)
                    flight = start_all_to_all(control, answers, wanted.rows[:others], Sizes(received, sent, most))
                    try:
                        self._read(store, wanted.rows[others:], wanted.addresses[others:])  # while the others travel
                    finally:
                        if flight:
                            flight.wait(control)

    def _read(self, store: Served, out: Tensor, addresses: Tensor) -> None:
        counts = [0] * self._control.size
        counts[self._control.rank] = len(addresses)
        store.read_into(out, addresses, counts)

    def _answer(self, questions: _Questions) -> None:
        """Work out each rank's question on the rows here, and receive the answers to our own."""
        control, device = self._control, self._control.groups.device
        answers = {}
        for rank, question in messages.swap(control, Point.SCORING, self._questions, device).items():
            key, answer = questions[rank]
            store = self._store(key)
            answers[rank] = answer(store, control.rank, [tensor.to(store.no_rows.device) for tensor in question])
        self._answers = messages.swap(control, Point.SCORING, answers, device)

    def _store(self, key: Any) -> Any:
        store = self.stores.get(key) or self.columns.get(key)
        if store is None:
            raise RuntimeError(
                "A rank read a table or its optimizer state, which this one has dropped. Keep the model"
                " and the optimizer on every rank."
            )
        return store
