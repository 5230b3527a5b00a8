"""The transport for ranks on one host: every rank maps every store and every send buffer."""

import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.transport import shares
from lightning_sharedemb.transport.board import Board
from lightning_sharedemb.transport.heap import MIN_BYTES, Heap
from lightning_sharedemb.transport.mapping import SharedArena, SharedFile, use_huge_pages
from lightning_sharedemb.transport.segments import FileSegments, Segments
from lightning_sharedemb.transport.server import Server
from lightning_sharedemb.transport.transport import Deliveries, RowMemory, RowSums, Served, Transport, as_one

T = TypeVar("T")

_NOTHING = -1
"""On the board, in place of the offset of an empty list."""


class SharedMemory(Transport):
    """The transport in which ranks read each other's rows directly.

    A rank writes its gradients into an arena of its own, its *send buffer*, and the owners read them from there.
    """

    fence_waits = True

    def __init__(self, control: Control, device: torch.device) -> None:
        super().__init__("shared_memory", control, device)
        self._send_buffers = [SharedArena(SharedFile.of_rank(control, rank)) for rank in control.everyone]
        self._heaps = [SharedArena(SharedFile.of_rank(control, rank)) for rank in control.everyone]
        self._board = Board(control)
        self._outboxes: dict[int, int] = {}
        """The offset in the send buffer of each outbox, by its memory."""
        self.heap = Heap(self._heaps[control.rank])

    @override
    def allocate(self, height: int, width: int, dtype: torch.dtype) -> RowMemory:
        control = self.control
        share = height * width * dtype.itemsize
        file = SharedFile.of_rank(control, 0)
        file.resize(control.size * share)
        memory, read_only = file.map(control.size * share), file.map(control.size * share, is_writable=False)
        use_huge_pages(memory[control.rank * share :][:share])
        control.barrier(Point.ALLOCATION)  # since that has written among the other ranks' rows
        everyone = memory.view(dtype).view(-1, width)
        return RowMemory(everyone[control.rank :: control.size], everyone, read_only.view(dtype).view(-1, width))

    @override
    def segments(self) -> dict[int, Segments]:
        file = SharedFile.of_rank(self.control, 0)
        return {owner: FileSegments(file, owner, self.control.size) for owner in self.control.everyone}

    @override
    def serve(self, store: Served) -> int:
        return Server.of(self.control).new_key()

    @override
    def read(self, read_rows: Callable[..., T], *arguments: Any) -> T:
        return self._board.read(read_rows, *arguments)

    @override
    @contextmanager
    def changing(self) -> Iterator[None]:
        with super().changing(), self._board.changing():
            yield
            self._wait_for_device()
        self._board.wait_for_others()  # since compiled extensions read the rows without a look at the board

    @override
    def deliver(self, where: Where, outgoing: Deliveries, header: Any) -> tuple[Deliveries, Any]:
        labels = []  # plain tuples, which pickle faster than named ones
        for group, some in outgoing.items():
            for addresses, values, tables, counts in some:
                addresses_at = self._post(addresses)
                values_at = self._post(values)
                shape = tuple(addresses.shape[1:])
                labels.append((group, tables, shape, values.shape[1], values.dtype, addresses_at, values_at, counts))
        self._describe(self._board.labels, labels)
        has_any, header = self.control.combine(where, (bool(labels), header))
        if not has_any:
            return {}, header
        received: dict[int, list[RowSums]] = {}
        for rank, send_buffer in enumerate(self._send_buffers):
            for label in self._described(self._board.labels, rank):
                group, tables, shape, width, dtype, addresses_at, values_at, counts = label
                start, rows = shares.spans(counts, rank)[self.control.rank].start, counts[self.control.rank]
                addresses_at += start * math.prod(shape) * torch.int64.itemsize
                addresses = send_buffer.view(addresses_at, (rows, *shape), torch.int64)
                values = send_buffer.view(values_at + start * width * dtype.itemsize, (rows, width), dtype)
                sums = RowSums(addresses.to(self.device), values.to(self.device), tables)
                received.setdefault(group, []).append(sums)
        return received, header

    @override
    def fence(self, where: Where, header: Any = None) -> Any:
        self._wait_for_device()
        return super().fence(where, header)

    @override
    def outbox(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type == "cuda":
            return super().outbox(shape, dtype)
        offset, room = self._take(shape, dtype)
        self._outboxes[room.data_ptr()] = offset
        return room

    @override
    def recycle(self) -> None:
        self._outboxes = {}
        self._send_buffers[self.control.rank].recycle()

    @override
    def close(self) -> None:
        self._send_buffers, self._heaps, self.heap = [], [], None

    @override
    def average(self, vectors: Sequence[Tensor], ranks: Ranks) -> None:
        """Large vectors on the CPU are averaged one by one, and all others as one."""
        assert self.heap is not None
        apart = []
        joined = []
        count = 0
        for vector in vectors:
            if vector.is_cpu and vector.nbytes >= MIN_BYTES:
                apart.append(vector)
            else:
                joined.append(vector)
                count += vector.numel()
        if not count:
            self._average_in_shares(self.heap, apart, ranks)
            return
        power_of_two = 1 << (count - 1).bit_length()  # count varies with the layers in use, and a heap wants few sizes
        room = self.heap.empty((power_of_two,), vectors[0].dtype)
        with as_one(joined, room[:count]) as flat:
            self._average_in_shares(self.heap, [*apart, flat], ranks)

    def _average_in_shares(self, heap: Heap, vectors: Sequence[Tensor], ranks: Ranks) -> None:
        """Each rank averages its share of every vector, and writes it to all. Those in the heap need no copy."""
        board = self._board
        place = ranks.index(self.control.rank)
        shared = []
        for vector in vectors:
            if heap.offset_of(vector) is None:
                shared.append(heap.empty(vector.shape, vector.dtype).copy_(vector))
            else:
                shared.append(vector)
        self._describe(board.vectors, [heap.offset_of(vector) for vector in shared])
        board.fence(Point.DENSE_SUM, ranks)
        posted = [self._described(board.vectors, rank) for rank in ranks]
        for vector, offsets in zip(vectors, zip(*posted)):
            start = len(vector) * place // len(ranks)
            stop = len(vector) * (place + 1) // len(ranks)
            parts = []
            for rank, offset in zip(ranks, offsets):
                parts.append(self._heaps[rank].view(offset + start * vector.itemsize, (stop - start,), vector.dtype))
            kernels.average(parts)
        board.fence(Point.DENSE_SUM_END, ranks)
        for vector, mean in zip(vectors, shared):
            if mean is not vector:
                vector.copy_(mean)

    def _wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _describe(self, row: np.ndarray, items: list[Any]) -> None:
        """Put a list in the send buffer, and its place on the board, for the ranks to read after they next wait."""
        rank = self.control.rank
        if items:
            row[rank] = self._send_buffers[rank].put(pickle.dumps(items))
        else:
            row[rank] = _NOTHING

    def _described(self, row: np.ndarray, rank: int) -> list[Any]:
        """The list that a rank has given to :meth:`_describe`."""
        offset = int(row[rank])
        if offset == _NOTHING:
            return []
        return pickle.loads(self._send_buffers[rank].get(offset))

    def _post(self, tensor: Tensor) -> int:
        """The tensor's offset in the send buffer. It is copied there unless it is an outbox."""
        if tensor.data_ptr() in self._outboxes:
            return self._outboxes[tensor.data_ptr()]
        offset, room = self._take(tensor.shape, tensor.dtype)
        room.copy_(tensor)
        return offset

    def _take(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[int, Tensor]:
        send_buffer = self._send_buffers[self.control.rank]
        offset = send_buffer.take(math.prod(shape) * dtype.itemsize)
        return offset, send_buffer.view(offset, shape, dtype)
