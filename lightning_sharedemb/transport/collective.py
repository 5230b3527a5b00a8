"""The transport for any ranks: rows and gradients travel by ``all_to_all_single``, on gloo or NCCL alike.

Lookups go in rounds. A rank that wants rows says so in its header. Every other rank answers from wherever it next
meets the rest, so ranks may look up different tables, in any order, or nothing at all. A question that each owner
works out on its rows goes the same way.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary, proxy

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import buffers
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.transport import messages
from lightning_sharedemb.transport.all_to_all import Carried, Transfer, for_header, swap_counts
from lightning_sharedemb.transport.messages import Layout, Message
from lightning_sharedemb.transport.shipment import Part, Shipment
from lightning_sharedemb.transport.tensors import bytes_per_row
from lightning_sharedemb.transport.transport import (
    Answer,
    Deliveries,
    Request,
    RowMemory,
    RowSums,
    Served,
    Transport,
    as_one,
)

T = TypeVar("T")

_Slot = tuple[int, int]
"""A request's store and its place among those of the call. Requests of the same slot are answered together."""
_SumsKey = tuple[int, int, torch.dtype]
"""The group, width and dtype of some sums."""
_Counts = list[list[int]]
"""For each slot or kind, the rows that each rank has for this one."""

# Headers hold plain tuples, which pickle faster than named ones.
_LookupHeader = dict[_Slot, tuple[int, int, Carried]]
"""For each slot: the most rows that any rank wants of any other, the bytes of a row, and the ranks' counts."""
_SumsHeader = dict[_SumsKey, tuple[frozenset[int], int, Carried]]
"""For each kind: the tables that have a gradient, the most rows between any two ranks, and the ranks' counts."""


class _Question(NamedTuple):
    """What a header says of a rank's question to all owners."""

    store: int
    answer: Answer
    layout: Layout


class _Room:
    """Allocates the memory for what arrives in an exchange.

    Its size is known only after the meeting, when a failure is final. So if an exchange is larger than any that has
    fitted so far, the ranks allocate first and then meet once more, which lets them recover from a lack of memory.
    """

    def __init__(self) -> None:
        self._proven = 0
        self._generation = 0

    @contextmanager
    def allocated(
        self, control: Control, size: int, count: Callable[[], _Counts], allocate: Callable[[_Counts], T]
    ) -> Iterator[T]:
        """The block is committed. All ranks agree on ``size``, a bound on the bytes between any two."""
        if self._generation != control.generation:
            self._proven, self._generation = 0, control.generation
        if size <= self._proven:
            with control.committed():
                yield allocate(count())
            return
        with control.committed():
            counts = count()
        with control.together():
            allocation = allocate(counts)
        with control.announced(Point.ALLOCATION):
            self._proven = size + size // 4
            yield allocation


class Server:
    """Answers lookups in all the stores that this process holds for a collective transport, of any run so far."""

    _of_control: WeakKeyDictionary[Control, "Server"] = WeakKeyDictionary()

    def __init__(self, control: Control) -> None:
        self.stores: WeakValueDictionary[int, Served] = WeakValueDictionary()
        self._control = proxy(control)  # which is its key above
        self._next_key = 0
        self._room = _Room()
        self._asked: dict[_Slot, Request] = {}
        self._fetched: dict[_Slot, Tensor] = {}
        self._questions: dict[int, Message] = {}
        self._answers: dict[int, Message] = {}

    @classmethod
    def of(cls, control: Control) -> "Server":
        return cls._of_control.setdefault(control, cls(control))

    def add(self, store: Served) -> int:
        """Returns its key. Every rank calls it."""
        key = self._control.combine(Point.ALLOCATION, self._next_key)
        self._next_key = key + 1
        self.stores[key] = store
        return key

    def fetch(self, requests: Sequence[Request]) -> list[Tensor]:
        """The rows of each request, from their owners."""
        asked: dict[_Slot, Request] = {}
        fetched: dict[_Slot, Tensor] = {}
        header: _LookupHeader = {}
        for place, request in enumerate(requests):
            store, addresses, counts = request
            slot = store.key, place
            asked[slot] = request
            fetched[slot] = _room_for_rows(store, len(addresses))
            header[slot] = max(counts), bytes_per_row(store.no_rows), for_header(self._control, counts)
        with self._control.uninterrupted():
            try:
                self._asked, self._fetched = asked, fetched
                self._control.request_rows((header, {}))
            finally:
                self._asked, self._fetched = {}, {}
        return list(fetched.values())

    def ask(self, store: Served, answer: Answer, questions: Sequence[Message]) -> list[Message]:
        """Each owner's answer to its question, on the device of the questions."""
        control = self._control
        device = questions[0][0].device
        header = {control.rank: _Question(store.key, answer, messages.layout_of(questions[0]))}
        with control.uninterrupted():
            try:
                self._questions = dict(enumerate(questions))
                control.request_rows(({}, header))
                return [[tensor.to(device) for tensor in message] for message in self._answers.values()]
            finally:
                self._questions, self._answers = {}, {}

    def __call__(self, header: tuple[_LookupHeader, dict[int, _Question]]) -> None:
        lookups, questions = header
        if lookups:
            self._send_rows(lookups)
        if questions:
            self._answer(questions)

    def _answer(self, questions: dict[int, _Question]) -> None:
        """Work out each rank's question on the rows here, and receive the answers to our own."""
        control = self._control
        device = control.groups.device
        layouts = {rank: question.layout for rank, question in questions.items()}
        answers = {}
        for rank, message in messages.swap(control, Point.SCORING, self._questions, layouts, device).items():
            store = self._store(questions[rank].store)
            question = [tensor.to(store.no_rows.device) for tensor in message]
            answers[rank] = questions[rank].answer(store, control.rank, question)
        expected = {}
        if control.rank in answers:
            expected = dict.fromkeys(control.everyone, messages.layout_of(answers[control.rank]))
        self._answers = messages.swap(control, Point.SCORING, answers, expected, device)

    def _store(self, key: int) -> Served:
        store = self.stores.get(key)
        if store is None:
            raise RuntimeError("A rank looked up a table that this one has dropped. Keep the model on every rank.")
        return store

    def _send_rows(self, header: _LookupHeader) -> None:
        """Send each rank the rows that it wants from here, and receive our own."""
        control = self._control
        slots = sorted(header)
        wanted: _Counts = []
        carried: list[Carried] = []
        size = 0
        for slot in slots:
            most, row_bytes, carried_counts = header[slot]
            size += most * row_bytes
            carried.append(carried_counts)
            if slot in self._asked:
                wanted.append(self._asked[slot].counts)
            else:
                wanted.append([0] * control.size)

        def allocate(asked: _Counts) -> list[Callable[[], None]]:
            prepared = []
            for slot, wanted_by_us, asked_of_us in zip(slots, wanted, asked):
                most, _, _ = header[slot]
                prepared.append(self._prepare(slot, most, wanted_by_us, asked_of_us))
            return prepared

        count = partial(swap_counts, control, wanted, carried)
        with self._room.allocated(control, size, count, allocate) as answers:
            for answer in answers:
                answer()

    def _prepare(self, slot: _Slot, most: int, wanted: list[int], asked: list[int]) -> Callable[[], None]:
        """Allocate for one slot, and return the function that exchanges its addresses and rows."""
        control = self._control
        key, _ = slot
        store = self._store(key)
        own = self._asked[slot].addresses if slot in self._asked else store.no_rows.new_empty(0, dtype=torch.int64)
        addresses = Transfer(own, wanted, asked, most)
        rows = Transfer(store.no_rows, asked, wanted, most, self._fetched.get(slot))
        # The kernel that reads the rows allocates for itself. This holds the memory for it until then.
        reserved = [_room_for_rows(store, sum(asked))]

        def answer() -> None:
            reserved.clear()
            counts = [sum(asked) * (rank == control.rank) for rank in control.everyone]
            rows.run(control, store.rows_at(addresses.run(control, own), counts))

        return answer


class Collective(Transport):
    """The transport in which each rank keeps its rows on its own device, and sends them to the ranks that ask."""

    overlaps_backward = True

    def __init__(self, control: Control, device: torch.device) -> None:
        super().__init__("collective", control, device)
        self.sums_on_device = _sums_on(device)
        self._server = Server.of(control)
        self._room = _Room()

    @override
    def allocate(self, stride: int, width: int, dtype: torch.dtype) -> RowMemory:
        return RowMemory(buffers.allocate((stride, width), dtype, self.device))

    @override
    def serve(self, store: Served) -> int:
        return self._server.add(store)

    @override
    def fetch(self, requests: Sequence[Request]) -> list[Tensor]:
        return self._server.fetch(requests)

    @override
    def ask_owners(self, store: Served, answer: Answer, questions: Sequence[Message]) -> list[Message]:
        return self._server.ask(store, answer, questions)

    @override
    def do_all_come(self, where: Where, seconds: float) -> bool:
        """It needs no time limit, since the others have to answer this rank from their next meeting in any case."""
        return self.control.are_all_at(where)

    @override
    def deliver(self, where: Where, outgoing: Deliveries, header: Any) -> tuple[Deliveries, Any]:
        """All groups travel together: one exchange of counts, and one of addresses and of values for each dtype."""
        control = self.control
        own: dict[_SumsKey, list[RowSums]] = {}
        for group, some in outgoing.items():
            for sums in some:
                own.setdefault((group, sums.values.shape[1], sums.values.dtype), []).append(sums)
        counts: dict[_SumsKey, list[int]] = {}
        sizes: _SumsHeader = {}
        for kind, some in own.items():
            by_owner = zip(*[sums.counts or () for sums in some])
            counts[kind] = list(map(sum, by_owner))
            tables = frozenset().union(*[sums.tables for sums in some])
            sizes[kind] = tables, max(counts[kind]), for_header(control, counts[kind])
        with control.uninterrupted():
            sizes, header = control.combine(where, (sizes, header))
            if not sizes:
                return {}, header
            kinds = sorted(sizes, key=str)
            sent: _Counts = []
            carried: list[Carried] = []
            size = 0
            for kind in kinds:
                _, width, _ = kind
                _, most, carried_counts = sizes[kind]
                size += most * width
                carried.append(carried_counts)
                sent.append(counts.get(kind, [0] * control.size))

            def allocate(received: _Counts) -> list[Shipment]:
                by_dtype: dict[torch.dtype, list[Part]] = {}
                for kind, from_each_rank in zip(kinds, received):
                    group, width, dtype = kind
                    tables, most, _ = sizes[kind]
                    part = Part(group, width, dtype, tables, most, own.get(kind, ()), from_each_rank)
                    by_dtype.setdefault(dtype, []).append(part)
                return [Shipment(self, parts) for parts in by_dtype.values()]

            count = partial(swap_counts, control, sent, carried)
            with self._room.allocated(control, size, count, allocate) as shipments:
                for shipment in shipments:
                    shipment.run()
        arrived: dict[int, list[RowSums]] = {}
        for shipment in shipments:
            for group, sums in shipment.arrived():
                arrived.setdefault(group, []).append(sums)
        return arrived, header

    @override
    def average(self, vectors: Sequence[Tensor], ranks: Ranks) -> None:
        with as_one(vectors) as flat:
            self.control.run(Point.DENSE_SUM, dist.all_reduce, flat.div_(len(ranks)), ranks=ranks)

    @override
    def add_up(self, where: Where, vector: Tensor, has_met: bool = False) -> Tensor:
        if not self.sums_on_device:
            return super().add_up(where, vector)
        total = vector.clone()
        commitment = self.control.committed() if has_met else self.control.announced(where)
        with commitment:
            self.control.run(where, dist.all_reduce, total)
        return total


def _sums_on(device: torch.device) -> bool:
    return device.type != "cpu"


def _room_for_rows(store: Served, count: int) -> Tensor:
    return buffers.empty((count, store.no_rows.shape[1]), store.no_rows.dtype, store.no_rows.device)
