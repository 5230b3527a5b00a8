"""What a transport does, and the one that a lone rank needs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed.heap import Heap
from lightning_sharedemb.distributed.placement import Group
from lightning_sharedemb.distributed.world import World
from lightning_sharedemb.kernels import Distinct, buffers

SUM = "the sum of dense gradients"

Piece = tuple[Tensor, Tensor]
"""Distinct local rows of a shard, and a value for each."""


class Parcel(NamedTuple):
    """Values on their way to the owners of some rows. The first ``counts[0]`` go to rank 0, and so on."""

    table: int
    rows: Tensor
    values: Tensor
    counts: list[int]


class Reading(NamedTuple):
    """Looked-up rows, as ``source[index]``, and the distinct ids if finding the rows took them."""

    source: Tensor
    position: Tensor
    distinct: Distinct | None = None


class Shard:
    """This rank's rows of one table, and the way to everyone else's."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def read(self, ids: Tensor) -> Reading:
        """Find the rows of ``ids``, which are in range and on the shard's device."""
        return Reading(self.rows, ids)


class Transport(ABC):
    """Carries rows and gradients between ranks. ``device`` is where shards live."""

    holds_everything = False
    """Whether any ordinary tensor of all the rows can serve as the shard."""
    heap: Heap | None = None
    """Where dense gradients are quickest to average, if that is not ordinary memory."""

    def __init__(self, name: str, world: World, device: torch.device) -> None:
        self.name = name
        self.world = world
        self.device = device

    @abstractmethod
    def allocate(self, count: int, width: int, dtype: torch.dtype) -> Shard:
        """This rank's uninitialised rows of a new table. Every rank calls it."""

    @abstractmethod
    def deliver(
        self, tag: str, parcels: Sequence[Parcel], note: Any = None
    ) -> tuple[dict[int, list[Piece]], list[Any]]:
        """Take parcels to their owners. Returns the pieces for this rank, by table, and every rank's note.

        A table is in the result if any rank made a parcel for it, even an empty one.
        """

    @abstractmethod
    def average(self, vectors: Sequence[Tensor], group: Group) -> None:
        """Replace vectors of one dtype and device by their mean over ``group``."""

    def outbox(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Room for something that will be sent. It, and whatever is received, is valid until :meth:`recycle`."""
        return buffers.empty(shape, dtype, self.device)

    def recycle(self) -> None:  # noqa: B027
        """Reuse all outboxes. The ranks must have met since they last read from one."""

    def parcel(self, table: int, rows: Tensor, counts: list[int], width: int, dtype: torch.dtype) -> Parcel:
        """A parcel whose values the caller fills in."""
        return Parcel(table, rows.to(self.device), self.outbox((len(rows), width), dtype), counts)


class Alone(Transport):
    """One rank holds every row, so nothing travels."""

    holds_everything = True

    def allocate(self, count: int, width: int, dtype: torch.dtype) -> Shard:
        return Shard(buffers.allocate((count, width), dtype, self.device))

    def deliver(
        self, tag: str, parcels: Sequence[Parcel], note: Any = None
    ) -> tuple[dict[int, list[Piece]], list[Any]]:
        pieces: dict[int, list[Piece]] = {}
        for parcel in parcels:
            pieces.setdefault(parcel.table, []).append((parcel.rows, parcel.values))
        return pieces, [note]

    def average(self, vectors: Sequence[Tensor], group: Group) -> None:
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
