"""What a transport does, and the one that a lone rank needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import buffers, torch_compat
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Where
from lightning_sharedemb.transport import segments, tensors
from lightning_sharedemb.transport.heap import Heap
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.segments import Segments

T = TypeVar("T")
Answer = Callable[[Any, int, Message], Message]
"""Works out an answer from a store, an owner's rank and a question. It can be pickled."""


class RowSums(NamedTuple):
    """A value for each of some unique addresses of one group. An entry with a negative address is a hole."""

    addresses: Tensor
    values: Tensor
    tables: frozenset[int]
    """The tables that it is the gradient of, by their number in the group, even if it has none of their rows."""
    counts: list[int] | None = None
    """While it is on its way to the owners: how many entries go to each rank, in the order of ``shares``."""


Deliveries = Mapping[int, Sequence[RowSums]]
"""The sums of each group, by the group's number."""


class RowMemory(NamedTuple):
    """A matrix whose rows the ranks own in turn."""

    own: Tensor
    everyone: Tensor | None = None
    """All of it, where this rank can read it directly. Its ``own`` rows then lie among the others'."""
    lent: Tensor | None = None
    """The same rows, for code that is not ours. Where several ranks would each make a write, they are read-only."""


class Asked(Protocol):
    """Something that other ranks put questions to. Those arrive on the device of ``no_rows``."""

    no_rows: Tensor

    @property
    def key(self) -> Hashable: ...


class Served(Asked, Protocol):
    """A store, as far as other ranks ask it for rows."""

    key: int
    no_addresses: Tensor

    def read_into(self, out: Tensor, addresses: Tensor, counts: Sequence[int]) -> None: ...


class Request(NamedTuple):
    """Unique addresses to read, with each owner's count. They are in the order of ``shares``."""

    store: Served
    addresses: Tensor
    counts: list[int]


class Transport(ABC):
    """Carries rows and gradients between ranks. Kernels run on ``device``, and rows live on ``storage_device``."""

    is_local = False
    """Whether nothing travels, so that nothing has to be counted or sorted by owner."""
    fence_waits = False
    """Whether :meth:`fence` waits for the device."""
    sums_on_device = False
    """Whether :meth:`add_up` is a collective, so that the host does not wait to read its numbers."""
    overlaps_backward = False
    """Whether gradients should set out during backward."""
    heap: Heap | None = None
    """Where dense gradients are quickest to average, if that is not ordinary memory."""

    def __init__(self, name: str, control: Control, device: torch.device) -> None:
        self.name = name
        self.control = control
        self.device = device
        self.storage_device = torch.device("cpu") if name == "shared_memory" else device

    @abstractmethod
    def allocate(self, height: int, width: int, dtype: torch.dtype) -> RowMemory:
        """Room for ``height`` rows on each rank. Every rank calls it."""

    def segments(self) -> dict[int, Segments]:
        """Host memory that grows, for this rank and for any other whose memory it can read. Every rank calls it."""
        return {self.control.rank: segments.private()}

    def serve(self, store: Served) -> int:
        """Answer other ranks from a store that they cannot read, and return its key. Every rank calls it."""
        return 0

    def fetch(self, requests: Sequence[Request]) -> list[Tensor]:
        """The rows of each request, for stores that this rank cannot read directly. Other ranks need not call it."""
        raise NotImplementedError

    def ask_owners(self, store: Served, answer: Answer, questions: Sequence[Message]) -> list[Message]:
        """Each owner's answer to its question. Other ranks need not call it.

        A rank that can read all rows works the answers out by itself.
        """

        def answer_all() -> list[Message]:
            return [answer(store, owner, question) for owner, question in enumerate(questions)]

        return self.read(answer_all)

    def read(self, read_rows: Callable[..., T], *arguments: Any) -> T:
        """Call a function that reads rows directly, at a time when no owner is changing them."""
        with self.control.waiting.lock:
            return read_rows(*arguments)

    def changing(self) -> AbstractContextManager[None]:
        """The ranks have just met at a :meth:`fence`, and each changes its rows in the block."""
        return self.control.committed()

    @abstractmethod
    def deliver(self, where: Where, outgoing: Deliveries, header: Any) -> tuple[Deliveries, Any]:
        """Meet, and take sums to their owners. Returns this rank's part, even if empty, and the merged ``header``."""

    def send_ahead(self, outgoing: Deliveries) -> None:  # noqa: B027
        """During backward, start what :meth:`deliver` is likely to get next. Other ranks need not call it.

        It only saves time: unless every rank then delivers these very sums, all are sent again.
        """

    @abstractmethod
    def average(self, vectors: Sequence[Tensor], ranks: Ranks) -> None:
        """Replace vectors of one dtype and device by their mean over ``ranks``, inside ``committed``."""

    def add_up(self, where: Where, vector: Tensor, has_met: bool = False) -> Tensor:
        """The sum of a short vector over all ranks. If it is a collective, ranks that have just met need no meeting."""
        return tensors.add_up(self.control, where, vector, self.control.everyone).total

    def fence(self, where: Where, header: Any = None) -> Any:
        """Meet once this rank has finished with any rows that others can reach, and return the merged header."""
        return self.control.combine(where, header)

    def outbox(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Room on ``device`` for values to deliver. It, and whatever is received, is valid until :meth:`recycle`."""
        return buffers.empty(shape, dtype, self.device)

    def recycle(self) -> None:  # noqa: B027
        """Reuse all outboxes. The ranks must have met since they last read from one."""

    def close(self) -> None:  # noqa: B027
        """Give back all that only gradients need. Rows can still be read."""


class Alone(Transport):
    """The transport of a lone rank, which holds every row."""

    is_local = True

    @override
    def allocate(self, height: int, width: int, dtype: torch.dtype) -> RowMemory:
        if self.storage_device == self.device:
            rows = buffers.allocate((height, width), dtype, self.device)
        else:
            rows = buffers.allocate_pages((height, width), dtype)
        return RowMemory(rows, rows, rows)

    @override
    def changing(self) -> AbstractContextManager[None]:
        """Its callers are ``uninterrupted``, and no other rank depends on the outcome."""
        return nullcontext()

    @override
    def deliver(self, where: Where, outgoing: Deliveries, header: Any) -> tuple[Deliveries, Any]:
        return outgoing, header

    @override
    def average(self, vectors: Sequence[Tensor], ranks: Ranks) -> None:
        pass


@contextmanager
def as_one(vectors: Sequence[Tensor], room: Tensor | None = None) -> Iterator[Tensor]:
    """A copy of the vectors, end to end, in ``room`` if given. What the block makes of it is copied back."""
    device = vectors[0].device
    if room is None or room.device == device:
        flat = torch.cat(list(vectors), out=room)
    else:
        flat = room.copy_(torch.cat(list(vectors)))
    yield flat
    torch_compat.copy_all(vectors, flat.to(device).split([vector.numel() for vector in vectors]))
