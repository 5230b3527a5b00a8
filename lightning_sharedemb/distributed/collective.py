"""The transport for any ranks: rows and gradients travel by ``all_to_all_single``, on gloo or NCCL alike.

Only small exchanges between CPU ranks take our own sockets instead.

Lookups go in rounds. A rank that wants rows says so in its header. Every other rank answers from wherever it next
meets the rest, so ranks may look up different tables, in any order, or nothing at all.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pickle import PickleBuffer
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary, proxy

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.placement import Ranks
from lightning_sharedemb.distributed.points import Point, Where
from lightning_sharedemb.distributed.tensors import gather_alike
from lightning_sharedemb.distributed.transport import Deliveries, Request, RowMemory, RowSums, Transport, as_one
from lightning_sharedemb.kernels import buffers

_SMALL_BYTES = 1 << 19

_Slot = tuple[int, int]
"""A request's memory and its place among those of the call. Requests of the same slot are answered together."""


class _Wanted(NamedTuple):
    """A request as a header carries it. A few addresses are listed in it, as int64."""

    counts: list[int]
    listed: bytes | None

    def listed_for(self, rank: int) -> bytes:
        assert self.listed is not None
        return self.listed[8 * sum(self.counts[:rank]) : 8 * sum(self.counts[: rank + 1])]


class _Label(NamedTuple):
    """What the other ranks must know of sums before they arrive."""

    group: int
    tables: frozenset[int]
    width: int
    dtype: torch.dtype
    counts: list[int]


class Server:
    """Answers lookups in all the memory that this process holds for a collective transport, of any run so far."""

    _of_control: WeakKeyDictionary[Control, "Server"] = WeakKeyDictionary()

    def __init__(self, control: Control) -> None:
        self.memories: WeakValueDictionary[int, RowMemory] = WeakValueDictionary()
        self._control = proxy(control)  # which is its key above
        self._next_key = 0
        self._asked: dict[_Slot, Tensor] = {}
        self._fetched: dict[_Slot, Tensor] = {}

    @classmethod
    def of(cls, control: Control) -> "Server":
        return cls._of_control.setdefault(control, cls(control))

    def add(self, rows: Tensor) -> RowMemory:
        """Every rank calls it."""
        key = max(self._control.gather(Point.ALLOCATION, self._next_key))
        self._next_key = key + 1
        memory = self.memories[key] = RowMemory(rows, key=key)
        return memory

    def fetch(self, requests: Sequence[Request]) -> list[Tensor]:
        header, self._asked = {}, {}
        for place, (memory, addresses, counts) in enumerate(requests):
            listed = addresses.numpy().tobytes() if _is_small(addresses, self._control.size) else None
            header[memory.key, place] = _Wanted(counts, listed)
            self._asked[memory.key, place] = addresses
        self._control.request_rows(header)
        return [self._fetched.pop(slot) for slot in header]

    def __call__(self, headers: dict[int, dict[_Slot, _Wanted]]) -> None:
        for slot in sorted(set().union(*headers.values())):
            self._answer(slot, {rank: header[slot] for rank, header in headers.items() if slot in header})

    def _answer(self, slot: _Slot, requests: dict[int, _Wanted]) -> None:
        """Send each rank in ``requests`` the rows that it wants from here, and receive our own."""
        control = self._control
        if (memory := self.memories.get(slot[0])) is None:
            raise RuntimeError("A rank looked up a table that this one has dropped. Keep the model on every rank.")
        addresses, wanted = memory.own.new_empty(0, dtype=torch.int64), [0] * control.size
        if control.rank in requests:
            addresses, wanted = self._asked.pop(slot), requests[control.rank].counts
        asked = [requests[rank].counts[control.rank] if rank in requests else 0 for rank in control.everyone]
        most = max(max(request.counts) for request in requests.values())
        if all(request.listed is not None for request in requests.values()):
            listed = bytearray().join(requests[rank].listed_for(control.rank) for rank in sorted(requests))
            addresses = torch.from_numpy(np.frombuffer(listed, np.int64))
        else:
            addresses = _all_to_all(control, addresses, wanted, asked, most)
        rows = kernels.gather(memory.own, addresses, first=control.rank * len(memory.own))
        fetched = _all_to_all(control, rows, asked, wanted, most)
        if control.rank in requests:
            self._fetched[slot] = fetched


class Collective(Transport):
    """Each rank keeps its rows on its own device."""

    def __init__(self, control: Control, device: torch.device) -> None:
        super().__init__("collective", control, device)
        self._server = Server.of(control)

    @override
    def allocate(self, stride: int, width: int, dtype: torch.dtype) -> RowMemory:
        return self._server.add(buffers.allocate((stride, width), dtype, self.device))

    @override
    def fetch(self, requests: Sequence[Request]) -> list[Tensor]:
        return self._server.fetch(requests)

    @override
    def deliver(self, where: Where, outgoing: Deliveries, note: Any = None) -> tuple[Deliveries, list[Any]]:
        """All groups travel together: one exchange of addresses and one of values for each dtype."""
        own = [(group, sums) for group, some in outgoing.items() for sums in some]
        labels = [_Label(group, s.tables, s.values.shape[1], s.values.dtype, s.counts or []) for group, s in own]
        posts, notes = zip(*self.control.gather(where, (labels, note)))
        received: dict[int, list[RowSums]] = {}
        for dtype in sorted({label.dtype for posted in posts for label in posted}, key=str):
            incoming = [[label for label in posted if label.dtype == dtype] for posted in posts]
            sent = [sums for _, sums in own if sums.values.dtype == dtype]
            addresses = self._send([sums.addresses for sums in sent], incoming, torch.int64)
            values = self._send([sums.values.view(-1) for sums in sent], incoming, dtype)
            in_order = [label for posted in incoming for label in posted]
            for label, some_addresses, some_values in zip(in_order, addresses, values):
                sums = RowSums(some_addresses, some_values.view(-1, label.width), label.tables)
                received.setdefault(label.group, []).append(sums)
        return received, list(notes)

    @override
    def average(self, vectors: Sequence[Tensor], ranks: Ranks) -> None:
        with as_one(vectors) as flat:
            if _is_small(flat, len(ranks)):
                torch.mean(gather_alike(self.control, Point.DENSE_SUM, flat, ranks), 0, out=flat)
            else:
                self.control.barrier(Point.DENSE_SUM, ranks)
                dist.all_reduce(flat.div_(len(ranks)), group=self.control.process_group(ranks))

    @override
    def add_up(self, where: Where, vector: Tensor) -> Tensor:
        if _is_small(vector, self.control.size):
            return super().add_up(where, vector)
        self.control.barrier(where)
        dist.all_reduce(total := vector.clone())
        return total

    def _send(self, vectors: list[Tensor], labels: list[list[_Label]], dtype: torch.dtype) -> Sequence[Tensor]:
        """Split this rank's vectors among the owners, and return its part of every rank's. ``labels`` describes all."""
        control, rank = self.control, self.control.rank

        def sizes(label: _Label) -> list[int]:
            return label.counts if dtype == torch.int64 else [count * label.width for count in label.counts]

        most = max(sum(max(sizes(label)) for label in posted) for posted in labels)
        incoming = [[sizes(label)[rank] for label in posted] for posted in labels]
        if all(len(posted) == 1 for posted in labels):  # each is in the order of the owners already
            totals = [sum(some) for some in incoming]
            return _all_to_all(control, vectors[0], sizes(labels[rank][0]), totals, most).split(totals)
        parts = [vector.split(sizes(label)) for vector, label in zip(vectors, labels[rank])]
        by_owner = [[some[owner] for some in parts] for owner in control.everyone]
        kept, by_owner[rank], incoming[rank] = by_owner[rank], [], []
        sent = [sum(part.numel() for part in some) for some in by_owner]
        flat = self.outbox((sum(sent),), dtype)
        if any(by_owner):
            torch.cat([part for some in by_owner for part in some], out=flat)
        received = _all_to_all(control, flat, sent, [sum(some) for some in incoming], most)
        pieces = received.split([size for some in incoming for size in some]) if any(incoming) else ()
        before = sum(map(len, incoming[:rank]))
        return [*pieces[:before], *kept, *pieces[before:]]


def _is_small(tensor: Tensor, copies: int) -> bool:
    return tensor.is_cpu and tensor.nbytes * copies <= _SMALL_BYTES


def _all_to_all(control: Control, tensor: Tensor, sent: list[int], received: list[int], most: int) -> Tensor:
    """``most`` bounds the rows between any two ranks, and all ranks agree on it."""
    result = buffers.empty((sum(received), *tensor.shape[1:]), tensor.dtype, tensor.device)
    row_bytes = tensor.shape[1:].numel() * tensor.itemsize
    if not tensor.is_cpu or most * row_bytes > _SMALL_BYTES:
        dist.all_to_all_single(result, tensor, received, sent)
        return result
    # For so few bytes, gloo's threads take several times longer to hand over than our sockets take to deliver.
    source, target = (each.view(-1).view(torch.uint8).numpy().data for each in (tensor, result))
    parts = {rank: source[start * row_bytes : stop * row_bytes] for rank, (start, stop) in _spans(sent)}
    own = parts.pop(control.rank)
    parts = control.swap(Point.ROWS, {rank: PickleBuffer(part) for rank, part in parts.items()})
    parts[control.rank] = own
    for rank, (start, stop) in _spans(received):
        target[start * row_bytes : stop * row_bytes] = parts[rank]
    return result


def _spans(sizes: list[int]) -> Iterator[tuple[int, tuple[int, int]]]:
    return enumerate(pairwise(accumulate(sizes, initial=0)))
