"""The transport for ranks on one host: every rank maps every store and every mailbox."""

import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.distributed.board import Board
from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.heap import MIN_BYTES, Heap
from lightning_sharedemb.distributed.mapping import Region, SharedFile, use_huge_pages
from lightning_sharedemb.distributed.placement import Ranks
from lightning_sharedemb.distributed.points import Point, Where
from lightning_sharedemb.distributed.segments import FileSegments, Segments
from lightning_sharedemb.distributed.transport import Deliveries, OnMet, RowMemory, RowSums, Transport, as_one

T = TypeVar("T")


class SharedMemory(Transport):
    """A rank writes what it sends into its own mailbox, and the owners read it from there."""

    fence_waits = True

    def __init__(self, control: Control, device: torch.device) -> None:
        super().__init__("shared_memory", control, device)
        self._mailboxes = [Region(SharedFile.of_rank(control, rank)) for rank in control.everyone]
        self._heaps = [Region(SharedFile.of_rank(control, rank)) for rank in control.everyone]
        self._board = Board(control)
        self._outboxes: dict[int, int] = {}
        """The offset in the mailbox of each outbox, by its memory."""
        self.heap = Heap(self._heaps[control.rank])

    @override
    def allocate(self, stride: int, width: int, dtype: torch.dtype) -> RowMemory:
        size = self.control.size * stride * width * dtype.itemsize
        file = SharedFile.of_rank(self.control, 0)
        file.resize(size)  # by every rank, so that none has to wait for another
        everyone = file.map(size).view(dtype).view(-1, width)
        own = everyone[self.control.rank * stride :][:stride]
        use_huge_pages(own.view(-1).view(torch.uint8))
        return RowMemory(own, everyone)

    @override
    def segments(self) -> dict[int, Segments]:
        file = SharedFile.of_rank(self.control, 0)
        return {owner: FileSegments(file, owner, self.control.size) for owner in self.control.everyone}

    @override
    def read(self, read_rows: Callable[[], T]) -> T:
        return self._board.read(read_rows)

    @override
    @contextmanager
    def changing(self) -> Iterator[None]:
        with super().changing(), self._board.changing():
            yield
            self._wait_for_device()

    @override
    def deliver(self, where: Where, outgoing: Deliveries, note: Any, on_met: OnMet = None) -> tuple[Deliveries, Any]:
        labels = []
        for group, some in outgoing.items():
            for addresses, values, tables, counts in some:
                places = self._post(addresses), self._post(values), [0, *accumulate(counts or ())]
                labels.append((group, tables, values.shape[1], values.dtype, *places))
        self._describe(self._board.labels, labels)
        has_any, note = self.control.combine(where, (bool(labels), note))
        if not has_any:
            return {}, note
        received: dict[int, list[RowSums]] = {}
        for rank, mailbox in enumerate(self._mailboxes):
            for group, tables, width, dtype, addresses_at, values_at, bounds in self._described(
                self._board.labels, rank
            ):
                start, stop = bounds[self.control.rank : self.control.rank + 2]
                addresses = mailbox.view(addresses_at + start * 8, (stop - start,), torch.int64)
                values = mailbox.view(values_at + start * width * dtype.itemsize, (stop - start, width), dtype)
                received.setdefault(group, []).append(
                    RowSums(addresses.to(self.device), values.to(self.device), tables)
                )
        return received, note

    @override
    def fence(self, where: Where, note: Any = None) -> Any:
        self._wait_for_device()
        return super().fence(where, note)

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
        self._mailboxes[self.control.rank].recycle()

    @override
    def close(self) -> None:
        self._mailboxes, self._heaps, self.heap = [], [], None

    @override
    def average(self, vectors: Sequence[Tensor], ranks: Ranks) -> None:
        """Large vectors on the CPU are averaged one by one, and all others as one."""
        assert self.heap is not None
        apart = [vector for vector in vectors if vector.is_cpu and vector.nbytes >= MIN_BYTES]
        joined = [vector for vector in vectors if not (vector.is_cpu and vector.nbytes >= MIN_BYTES)]
        count, dtype = sum(vector.numel() for vector in joined), vectors[0].dtype
        if not count:
            return self._average_in_shares(self.heap, apart, ranks)
        room = self.heap.empty((1 << (count - 1).bit_length(),), dtype)  # count varies with the layers in use
        with as_one(joined, room[:count]) as flat:
            return self._average_in_shares(self.heap, [*apart, flat], ranks)

    def _average_in_shares(self, heap: Heap, vectors: Sequence[Tensor], ranks: Ranks) -> None:
        """Each rank averages its share of every vector, and writes it to all. Those in the heap need no copy."""
        own, board = ranks.index(self.control.rank), self._board
        shared = [v if heap.offset_of(v) is not None else heap.empty(v.shape, v.dtype).copy_(v) for v in vectors]
        self._describe(board.vectors, [heap.offset_of(vector) for vector in shared])
        board.fence(Point.DENSE_SUM, ranks)
        posted = [self._described(board.vectors, rank) for rank in ranks]
        for vector, offsets in zip(vectors, zip(*posted)):
            start, stop = (len(vector) * share // len(ranks) for share in (own, own + 1))
            skipped, shape = start * vector.itemsize, (stop - start,)
            kernels.average([self._heaps[r].view(at + skipped, shape, vector.dtype) for r, at in zip(ranks, offsets)])
        board.fence(Point.DENSE_SUM_END, ranks)
        for vector, mean in zip(vectors, shared):
            if mean is not vector:
                vector.copy_(mean)

    def _wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _describe(self, row: np.ndarray, items: list[Any]) -> None:
        """Put a list in the mailbox, and its place on the board, for the ranks to read after they next wait."""
        row[self.control.rank] = self._mailboxes[self.control.rank].put(pickle.dumps(items)) if items else -1

    def _described(self, row: np.ndarray, rank: int) -> list[Any]:
        return [] if row[rank] < 0 else pickle.loads(self._mailboxes[rank].get(int(row[rank])))

    def _post(self, tensor: Tensor) -> int:
        """The tensor's offset in the mailbox. It is copied there unless it is an outbox."""
        if tensor.data_ptr() in self._outboxes:
            return self._outboxes[tensor.data_ptr()]
        offset, room = self._take(tensor.shape, tensor.dtype)
        room.copy_(tensor)
        return offset

    def _take(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[int, Tensor]:
        mailbox = self._mailboxes[self.control.rank]
        offset = mailbox.take(math.prod(shape) * dtype.itemsize)
        return offset, mailbox.view(offset, shape, dtype)
