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

from lightning_sharedemb.distributed import messages
from lightning_sharedemb.distributed.all_to_all import Carried, Transfer, for_header, swap_counts
from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.messages import Layout, Message
from lightning_sharedemb.distributed.placement import Ranks
from lightning_sharedemb.distributed.points import Point, Where
from lightning_sharedemb.distributed.shipment import Part, Shipment
from lightning_sharedemb.distributed.transport import (
    Answer,
    Deliveries,
    OnMet,
    Request,
    RowMemory,
    RowSums,
    Transport,
    as_one,
)
from lightning_sharedemb.kernels import buffers

T = TypeVar("T")

_Slot = tuple[int, int]
"""A request's memory and its place among those of the call. Requests of the same slot are answered together."""
_Kind = tuple[int, int, torch.dtype]
"""The group, width and dtype of some sums."""


class _Question(NamedTuple):
    """What a header says of a rank's question to all owners."""

    memory: int
    answer: Answer
    layout: Layout


class _Room:
    """Memory for what arrives can be taken only after the meeting, when a failure is final.

    So if more is due than has ever been found, the ranks meet once more after they have allocated it.
    """

    def __init__(self) -> None:
        self._proven = 0
        self._generation = 0

    @contextmanager
    def allocated(
        self, control: Control, size: int, count: Callable[[], T], allocate: Callable[[T], Any]
    ) -> Iterator[Any]:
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
    """Answers lookups in all the memory that this process holds for a collective transport, of any run so far."""

    _of_control: WeakKeyDictionary[Control, "Server"] = WeakKeyDictionary()

    def __init__(self, control: Control) -> None:
        self.memories: WeakValueDictionary[int, RowMemory] = WeakValueDictionary()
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

    def add(self, memory: RowMemory) -> None:
        """Every rank calls it."""
        memory.key = self._control.combine(Point.ALLOCATION, self._next_key)
        self._next_key = memory.key + 1
        self.memories[memory.key] = memory

    def fetch(self, requests: Sequence[Request]) -> list[Tensor]:
        """The header has, for each slot, the most rows that any rank wants of any other, and the bytes of a row."""
        asked = {(request.memory.key, place): request for place, request in enumerate(requests)}
        fetched = {slot: _room_for_rows(request.memory, len(request.addresses)) for slot, request in asked.items()}
        header = {
            slot: (max(request.counts), _row_bytes(request.memory), for_header(self._control, request.counts))
            for slot, request in asked.items()
        }
        with self._control.uninterrupted():
            try:
                self._asked, self._fetched = asked, fetched
                self._control.request_rows((header, {}))
            finally:
                self._asked, self._fetched = {}, {}
        return list(fetched.values())

    def ask(self, memory: RowMemory, answer: Answer, questions: Sequence[Message]) -> list[Message]:
        control, device = self._control, questions[0][0].device
        header = {control.rank: _Question(memory.key, answer, messages.layout_of(questions[0]))}
        with control.uninterrupted():
            try:
                self._questions = dict(enumerate(questions))
                control.request_rows(({}, header))
                return [[tensor.to(device) for tensor in message] for message in self._answers.values()]
            finally:
                self._questions, self._answers = {}, {}

    def __call__(self, header: tuple[dict[_Slot, tuple[int, int, Carried]], dict[int, _Question]]) -> None:
        lookups, questions = header
        if lookups:
            self._send_rows(lookups)
        if questions:
            self._answer(questions)

    def _answer(self, questions: dict[int, _Question]) -> None:
        """Work out each rank's question on the rows here, and receive the answers to our own."""
        control, device = self._control, self._control.groups.device
        layouts = {rank: question.layout for rank, question in questions.items()}
        answers = {}
        for rank, message in messages.swap(control, Point.SCORING, self._questions, layouts, device).items():
            memory = self._memory(questions[rank].memory)
            question = [tensor.to(memory.own.device) for tensor in message]
            answers[rank] = questions[rank].answer(memory.part(control.rank), control.rank, question)
        expected = {}
        if control.rank in answers:
            expected = dict.fromkeys(control.everyone, messages.layout_of(answers[control.rank]))
        self._answers = messages.swap(control, Point.SCORING, answers, expected, device)

    def _memory(self, key: int) -> RowMemory:
        if (memory := self.memories.get(key)) is None:
            raise RuntimeError("A rank looked up a table that this one has dropped. Keep the model on every rank.")
        return memory

    def _send_rows(self, header: dict[_Slot, tuple[int, int, Carried]]) -> None:
        """Send each rank the rows that it wants from here, and receive our own."""
        control, slots, nothing = self._control, sorted(header), [0] * self._control.size
        wanted = [self._asked[slot].counts if slot in self._asked else nothing for slot in slots]

        def allocate(counts: list[list[int]]) -> list[Callable[[], None]]:
            return [self._prepare(slot, header[slot][0], *both) for slot, *both in zip(slots, wanted, counts)]

        size = sum(most * row_bytes for most, row_bytes, _ in header.values())
        count = partial(swap_counts, control, wanted, [header[slot][2] for slot in slots])
        with self._room.allocated(control, size, count, allocate) as answers:
            for answer in answers:
                answer()

    def _prepare(self, slot: _Slot, most: int, wanted: list[int], asked: list[int]) -> Callable[[], None]:
        control, memory = self._control, self._memory(slot[0])
        own = self._asked[slot].addresses if slot in self._asked else memory.own.new_empty(0, dtype=torch.int64)
        addresses = Transfer(own, wanted, asked, most)
        rows = Transfer(memory.own, asked, wanted, most, self._fetched.get(slot))
        spare = [_room_for_rows(memory, sum(asked))]  # the kernel allocates for itself, and will find this free

        def answer() -> None:
            spare.clear()
            rows.run(control, memory.read_own(control.rank, addresses.run(control, own)))

        return answer


class Collective(Transport):
    """Each rank keeps its rows on its own device."""

    overlaps_backward = True

    def __init__(self, control: Control, device: torch.device) -> None:
        super().__init__("collective", control, device)
        self.sums_on_device = _sums_on(device)
        self._server = Server.of(control)
        self._room = _Room()

    @override
    def allocate(self, stride: int, width: int, dtype: torch.dtype) -> RowMemory:
        memory = RowMemory(buffers.allocate((stride, width), dtype, self.device))
        self.serve(memory)
        return memory

    @override
    def serve(self, memory: RowMemory) -> None:
        self._server.add(memory)

    @override
    def fetch(self, requests: Sequence[Request]) -> list[Tensor]:
        return self._server.fetch(requests)

    @override
    def ask_owners(self, memory: RowMemory, answer: Answer, questions: Sequence[Message]) -> list[Message]:
        return self._server.ask(memory, answer, questions)

    @override
    def deliver(self, where: Where, outgoing: Deliveries, note: Any, on_met: OnMet = None) -> tuple[Deliveries, Any]:
        """All groups travel together: one exchange of counts, and one of addresses and of values for each dtype."""
        control = self.control
        own: dict[_Kind, list[RowSums]] = {}
        for group, some in outgoing.items():
            for sums in some:
                own.setdefault((group, sums.values.shape[1], sums.values.dtype), []).append(sums)
        counts = {kind: [sum(each) for each in zip(*[s.counts or () for s in some])] for kind, some in own.items()}
        header = {
            kind: (frozenset().union(*[s.tables for s in some]), max(counts[kind]), for_header(control, counts[kind]))
            for kind, some in own.items()
        }
        with control.uninterrupted():
            header, note = control.combine(where, (header, note))
            if on_met:
                on_met(note)
            if not header:
                return {}, note
            kinds, nothing = sorted(header, key=str), [0] * control.size
            sent = [counts.get(kind, nothing) for kind in kinds]

            def allocate(received: list[list[int]]) -> list[Shipment]:
                parts: dict[torch.dtype, list[Part]] = {}
                for kind, some in zip(kinds, received):
                    (group, width, dtype), (tables, most, _) = kind, header[kind]
                    parts.setdefault(dtype, []).append(Part(group, width, dtype, tables, most, own.get(kind, ()), some))
                return [Shipment(self, some) for some in parts.values()]

            size = sum(header[kind][1] * kind[1] for kind in kinds)
            count = partial(swap_counts, control, sent, [header[kind][2] for kind in kinds])
            with self._room.allocated(control, size, count, allocate) as shipments:
                for shipment in shipments:
                    shipment.run()
        arrived: dict[int, list[RowSums]] = {}
        for shipment in shipments:
            for group, sums in shipment.arrived():
                arrived.setdefault(group, []).append(sums)
        return arrived, note

    @override
    def average(self, vectors: Sequence[Tensor], ranks: Ranks) -> None:
        with as_one(vectors) as flat:
            self.control.run(Point.DENSE_SUM, dist.all_reduce, flat.div_(len(ranks)), ranks=ranks)

    @override
    def add_up(self, where: Where, vector: Tensor, has_met: bool = False) -> Tensor:
        if not self.sums_on_device:
            return super().add_up(where, vector)
        total = vector.clone()
        with self.control.committed() if has_met else self.control.announced(where):
            self.control.run(where, dist.all_reduce, total)
        return total


def _sums_on(device: torch.device) -> bool:
    return device.type != "cpu"


def _row_bytes(memory: RowMemory) -> int:
    return memory.own.shape[1] * memory.own.itemsize


def _room_for_rows(memory: RowMemory, count: int) -> Tensor:
    return buffers.empty((count, memory.own.shape[1]), memory.own.dtype, memory.own.device)
