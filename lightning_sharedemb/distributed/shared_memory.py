"""The transport for ranks on one host: every rank maps every store and every mailbox."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels, torch_compat
from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.heap import MIN_BYTES, Heap
from lightning_sharedemb.distributed.mapping import Region, SharedFile, use_huge_pages
from lightning_sharedemb.distributed.placement import Ranks
from lightning_sharedemb.distributed.points import Point, Where
from lightning_sharedemb.distributed.transport import Deliveries, RowMemory, RowSums, Transport, as_one


class SharedMemory(Transport):
    """A rank writes what it sends into its own mailbox, and the owners read it from there."""

    fence_waits = True

    def __init__(self, control: Control, device: torch.device) -> None:
        super().__init__("shared_memory", control, device)
        self._mailboxes = [Region(file) for file in SharedFile.one_per_rank(control)]
        self._heaps = [Region(file) for file in SharedFile.one_per_rank(control)]
        self._outboxes: dict[int, int] = {}
        """The offset in the mailbox of each outbox, by its memory."""
        self.heap = Heap(self._heaps[control.rank])

    @override
    def allocate(self, stride: int, width: int, dtype: torch.dtype) -> RowMemory:
        size = self.control.size * stride * width * dtype.itemsize
        file = SharedFile.one_per_rank(self.control)[0]
        file.resize(size)  # by every rank, so that none has to wait for another
        everyone = file.map(size).view(dtype).view(-1, width)
        own = everyone[self.control.rank * stride :][:stride]
        use_huge_pages(own.view(-1).view(torch.uint8))
        return RowMemory(own, everyone)

    @override
    def deliver(self, where: Where, outgoing: Deliveries, note: Any = None) -> tuple[Deliveries, list[Any]]:
        labels = []
        for group, some in outgoing.items():
            for addresses, values, tables, counts in some:
                places = self._post(addresses), self._post(values), [0, *accumulate(counts or ())]
                labels.append((group, tables, values.shape[1], values.dtype, *places))
        posts, notes = zip(*self.control.gather(where, (labels, note)))
        received: dict[int, list[RowSums]] = {}
        for mailbox, posted in zip(self._mailboxes, posts):
            for group, tables, width, dtype, addresses_at, values_at, bounds in posted:
                start, stop = bounds[self.control.rank : self.control.rank + 2]
                addresses = mailbox.view(addresses_at + start * 8, (stop - start,), torch.int64)
                values = mailbox.view(values_at + start * width * dtype.itemsize, (stop - start, width), dtype)
                received.setdefault(group, []).append(
                    RowSums(addresses.to(self.device), values.to(self.device), tables)
                )
        return received, list(notes)

    @override
    def fence(self, where: Where, note: Any = None) -> list[Any]:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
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
        if apart or count * dtype.itemsize >= MIN_BYTES:
            room = self.heap.empty((1 << (count - 1).bit_length(),), dtype)  # count varies with the layers in use
            with as_one(joined, room[:count]) as flat:
                return self._average_in_shares(self.heap, [*apart, flat], ranks)
        # For so little, summing all of it on every rank is quicker than meeting again.
        offsets = self.control.gather(Point.DENSE_SUM, self._post(torch.cat(joined)), ranks)
        parts = [self._mailboxes[rank].view(at, (count,), dtype) for rank, at in zip(ranks, offsets)]
        mean = torch.stack(parts).mean(0).to(joined[0].device)
        torch_compat.copy_all(joined, mean.split([vector.numel() for vector in joined]))

    def _average_in_shares(self, heap: Heap, vectors: Sequence[Tensor], ranks: Ranks) -> None:
        """Each rank averages its share of every vector, and writes it to all. Those in the heap need no copy."""
        own = ranks.index(self.control.rank)
        shared = [v if heap.offset_of(v) is not None else heap.empty(v.shape, v.dtype).copy_(v) for v in vectors]
        posted = self.control.gather(Point.DENSE_SUM, [heap.offset_of(vector) for vector in shared], ranks)
        for vector, offsets in zip(vectors, zip(*posted)):
            start, stop = (len(vector) * share // len(ranks) for share in (own, own + 1))
            skipped, shape = start * vector.itemsize, (stop - start,)
            kernels.average([self._heaps[r].view(at + skipped, shape, vector.dtype) for r, at in zip(ranks, offsets)])
        self.control.barrier(Point.DENSE_SUM_END, ranks)
        for vector, mean in zip(vectors, shared):
            if mean is not vector:
                vector.copy_(mean)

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
