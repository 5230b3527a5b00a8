"""The transport for any ranks: rows and gradients travel by ``all_to_all_single``, on gloo or NCCL alike.

Only small exchanges between CPU ranks take our own sockets instead.

Lookups go in rounds. A rank that wants rows says so in its header. Every other rank answers from wherever it next
meets the rest, so ranks may look up different tables, in any order, or nothing at all.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from itertools import count as counter
from pickle import PickleBuffer
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.distributed.placement import Group, rows_of
from lightning_sharedemb.distributed.tensors import gather_alike
from lightning_sharedemb.distributed.transport import SUM, Parcel, Piece, Reading, Shard, Transport, as_one
from lightning_sharedemb.distributed.world import LOOKUP, Header, World
from lightning_sharedemb.kernels import buffers

_SMALL_BYTES = 1 << 19


class _Request(NamedTuple):
    """The payload of a lookup's header: ``counts[r]`` rows of rank ``r``. A few rows are listed in it, as int64."""

    key: int
    counts: list[int]
    rows: bytes | None

    def rows_of(self, rank: int) -> bytes:
        assert self.rows is not None
        return self.rows[8 * sum(self.counts[:rank]) : 8 * sum(self.counts[: rank + 1])]


class Server:
    """Answers lookups in every shard that this process holds for a collective transport, of any run so far."""

    _of_world: WeakKeyDictionary[World, "Server"] = WeakKeyDictionary()

    def __init__(self) -> None:
        self.shards: WeakValueDictionary[int, _RemoteShard] = WeakValueDictionary()
        self.keys = counter()

    @classmethod
    def of(cls, world: World) -> "Server":
        return cls._of_world.setdefault(world, cls())

    def __call__(self, headers: dict[int, Header]) -> None:
        requests = {rank: header.payload for rank, header in headers.items() if header.tag == LOOKUP}
        for key in sorted({request.key for request in requests.values()}):
            if key not in self.shards:
                raise RuntimeError("A rank looked up a table that this one has dropped. Keep the model on every rank.")
            self.shards[key].answer({rank: request for rank, request in requests.items() if request.key == key})


class _RemoteShard(Shard):
    def __init__(self, world: World, key: int, rows: Tensor, count: int) -> None:
        super().__init__(rows)
        self._world = world
        self._key = key
        self._count = count
        self._wanted = self._nothing = torch.empty(0, dtype=torch.int64, device=rows.device)
        self._fetched: list[Tensor] = []

    def read(self, ids: Tensor) -> Reading:
        distinct = kernels.distinct(ids, self._world.size, self._count)
        self._wanted = rows = distinct.rows
        listed = rows.numpy().tobytes() if _is_small(rows, self._world.size) else None
        with self._world.together():
            self._world.round(Header(LOOKUP, self._world.everyone, _Request(self._key, distinct.counts, listed)))
        return Reading(self._fetched.pop(), distinct.inverse, distinct)

    def answer(self, requests: dict[int, _Request]) -> None:
        """Send each rank in ``requests`` the rows that it wants from here, and receive our own."""
        world = self._world
        asking = world.rank in requests
        wanted = requests[world.rank].counts if asking else [0] * world.size
        asked = [requests[rank].counts[world.rank] if rank in requests else 0 for rank in world.everyone]
        most = max(max(request.counts) for request in requests.values())
        if all(request.rows is not None for request in requests.values()):
            listed = bytearray().join(requests[rank].rows_of(world.rank) for rank in sorted(requests))
            rows = torch.from_numpy(np.frombuffer(listed, np.int64))
        else:
            rows = _all_to_all(world, self._wanted if asking else self._nothing, wanted, asked, most)
        fetched = _all_to_all(world, kernels.gather(self.rows, rows), asked, wanted, most)
        if asking:
            self._fetched = [fetched]


class Collective(Transport):
    def __init__(self, world: World, device: torch.device) -> None:
        super().__init__("collective", world, device)

    def allocate(self, count: int, width: int, dtype: torch.dtype) -> Shard:
        server = Server.of(self.world)
        key = max(self.world.meet("the allocation of a table", next(server.keys)))
        server.keys = counter(key + 1)
        rows = buffers.allocate((len(rows_of(self.world.rank, self.world.size, count)), width), dtype, self.device)
        shard = server.shards[key] = _RemoteShard(self.world, key, rows, count)
        return shard

    def deliver(
        self, tag: str, parcels: Sequence[Parcel], note: Any = None
    ) -> tuple[dict[int, list[Piece]], list[Any]]:
        """All tables travel together: one exchange of rows and one of values for each dtype."""
        own = [(p.table, p.values.shape[1], p.values.dtype, p.counts) for p in parcels]
        labels, notes = zip(*self.world.meet(tag, (own, note)))
        pieces: dict[int, list[Piece]] = {}
        for dtype in sorted({label[2] for posted in labels for label in posted}, key=str):
            outgoing = [parcel for parcel in parcels if parcel.values.dtype == dtype]
            incoming = [
                [(table, width, counts[self.world.rank]) for table, width, kind, counts in posted if kind == dtype]
                for posted in labels
            ]
            most = max(sum(max(counts) for *_, counts in posted) for posted in labels)
            widest = max(label[1] for posted in labels for label in posted)
            rows = self._send(
                [(parcel.rows, parcel.counts) for parcel in outgoing],
                [[count for _, _, count in posted] for posted in incoming],
                torch.int64,
                most,
            )
            values = self._send(
                [(p.values.view(-1), [count * p.values.shape[1] for count in p.counts]) for p in outgoing],
                [[count * width for _, width, count in posted] for posted in incoming],
                dtype,
                most * widest,
            )
            expected = [label for posted in incoming for label in posted]
            for (table, width, count), some_rows, some_values in zip(expected, rows, values):
                pieces.setdefault(table, []).append((some_rows, some_values.view(count, width)))
        return pieces, list(notes)

    def average(self, vectors: Sequence[Tensor], group: Group) -> None:
        with as_one(vectors) as flat:
            if _is_small(flat, len(group)):
                torch.mean(gather_alike(self.world, SUM, flat, group), 0, out=flat)
            else:
                self.world.meet(SUM, None, group)
                dist.all_reduce(flat.div_(len(group)), group=self.world.process_group(group))

    def _send(
        self, outgoing: list[tuple[Tensor, list[int]]], incoming: list[list[int]], dtype: torch.dtype, most: int
    ) -> Sequence[Tensor]:
        """Split each outgoing vector among the ranks. ``incoming`` has the sizes that each rank sends here."""
        world = self.world
        if len(outgoing) == 1:  # it is in the order of the ranks already
            received = _all_to_all(world, *outgoing[0], [sum(sizes) for sizes in incoming], most)
            return received.split([size for sizes in incoming for size in sizes])
        by_owner = [list(parts) for parts in zip(*(vector.split(sizes) for vector, sizes in outgoing))]
        by_owner = by_owner or [[] for _ in world.everyone]
        kept, by_owner[world.rank] = by_owner[world.rank], []
        incoming = [[] if rank == world.rank else sizes for rank, sizes in enumerate(incoming)]
        sent = [sum(part.numel() for part in parts) for parts in by_owner]
        flat = self.outbox((sum(sent),), dtype)
        if any(by_owner):
            torch.cat([part for parts in by_owner for part in parts], out=flat)
        received = _all_to_all(world, flat, sent, [sum(sizes) for sizes in incoming], most)
        pieces = received.split([size for sizes in incoming for size in sizes]) if any(incoming) else ()
        before = sum(map(len, incoming[: world.rank]))
        return [*pieces[:before], *kept, *pieces[before:]]


def _is_small(tensor: Tensor, copies: int) -> bool:
    return tensor.is_cpu and tensor.nbytes * copies <= _SMALL_BYTES


def _all_to_all(world: World, tensor: Tensor, sent: list[int], received: list[int], most: int) -> Tensor:
    """``most`` bounds the rows between any two ranks, and all ranks agree on it."""
    result = buffers.empty((sum(received), *tensor.shape[1:]), tensor.dtype, tensor.device)
    row_bytes = tensor.shape[1:].numel() * tensor.itemsize
    if not tensor.is_cpu or most * row_bytes > _SMALL_BYTES:
        dist.all_to_all_single(result, tensor, received, sent)
        return result
    # For so few bytes, gloo's threads take several times longer to hand over than our sockets take to deliver.
    source, target = (each.view(-1).view(torch.uint8).numpy().data for each in (tensor, result))
    parts = {rank: source[start * row_bytes : stop * row_bytes] for rank, (start, stop) in _spans(sent)}
    own = parts.pop(world.rank)
    parts = world.swap("an exchange of rows", {rank: PickleBuffer(part) for rank, part in parts.items()})
    parts[world.rank] = own
    for rank, (start, stop) in _spans(received):
        target[start * row_bytes : stop * row_bytes] = parts[rank]
    return result


def _spans(sizes: list[int]) -> Iterator[tuple[int, tuple[int, int]]]:
    return enumerate(pairwise(accumulate(sizes, initial=0)))
