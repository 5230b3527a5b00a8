"""The transport for ranks on one host: every rank maps every shard and every mailbox."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb import kernels, torch_compat
from lightning_sharedemb.distributed.heap import MIN_BYTES, Heap
from lightning_sharedemb.distributed.mapping import Region, SharedFile, round_up, use_huge_pages
from lightning_sharedemb.distributed.placement import Group, rows_of
from lightning_sharedemb.distributed.transport import SUM, Parcel, Piece, Reading, Shard, Transport, as_one
from lightning_sharedemb.distributed.world import World
from lightning_sharedemb.kernels.buffers import CACHE_LINE, HUGE_PAGE


class _MappedShard(Shard):
    """The shards lie one after another in ``table``, ``stride`` rows apart."""

    def __init__(self, world: World, table: Tensor, stride: int, count: int) -> None:
        held = len(rows_of(world.rank, world.size, count))
        super().__init__(table[world.rank * stride :][:held])
        self._owners = world.size
        self._table = table
        self._stride = stride

    def read(self, ids: Tensor) -> Reading:
        return Reading(self._table, kernels.positions(ids, self._owners, self._stride))


class SharedMemory(Transport):
    def __init__(self, world: World) -> None:
        super().__init__("shared_memory", world, torch.device("cpu"))
        self._mailboxes = [Region(file) for file in SharedFile.one_per_rank(world)]
        self._heaps = [Region(file) for file in SharedFile.one_per_rank(world)]
        self._own = self._mailboxes[world.rank]
        self.heap: Heap = Heap(self._heaps[world.rank])

    def allocate(self, count: int, width: int, dtype: torch.dtype) -> Shard:
        stride = round_up(-(-count // self.world.size), CACHE_LINE)
        size = self.world.size * stride * width * dtype.itemsize
        file = SharedFile.one_per_rank(self.world)[0]
        file.resize(size)  # by every rank, so that none has to wait for another
        shard = _MappedShard(self.world, file.map(size).view(dtype).view(-1, width), stride, count)
        if shard.rows.nbytes >= HUGE_PAGE:
            use_huge_pages(shard.rows.view(-1).view(torch.uint8))
        return shard

    def outbox(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._own.view(self._own.take(math.prod(shape) * dtype.itemsize), shape, dtype)

    def recycle(self) -> None:
        self._own.used = 0

    def parcel(self, table: int, rows: Tensor, counts: list[int], width: int, dtype: torch.dtype) -> Parcel:
        return super().parcel(table, self.outbox(rows.shape, torch.int64).copy_(rows), counts, width, dtype)

    def deliver(
        self, tag: str, parcels: Sequence[Parcel], note: Any = None
    ) -> tuple[dict[int, list[Piece]], list[Any]]:
        labels = [
            (table, _offset(rows), _offset(values), values.shape[1], values.dtype, [0, *accumulate(counts)])
            for table, rows, values, counts in parcels
        ]
        pieces: dict[int, list[Piece]] = {}
        posts, notes = zip(*self.world.meet(tag, (labels, note)))
        for mailbox, posted in zip(self._mailboxes, posts):
            for table, rows_at, values_at, width, dtype, bounds in posted:
                start, stop = bounds[self.world.rank : self.world.rank + 2]
                rows = mailbox.view(rows_at + start * 8, (stop - start,), torch.int64)
                values = mailbox.view(values_at + start * width * dtype.itemsize, (stop - start, width), dtype)
                pieces.setdefault(table, []).append((rows, values))
        return pieces, list(notes)

    def average(self, vectors: Sequence[Tensor], group: Group) -> None:
        """Large vectors on the CPU are averaged one by one, and all others as one."""
        apart = [vector for vector in vectors if vector.is_cpu and vector.nbytes >= MIN_BYTES]
        joined = [vector for vector in vectors if not (vector.is_cpu and vector.nbytes >= MIN_BYTES)]
        count, dtype = sum(vector.numel() for vector in joined), vectors[0].dtype
        if not count:
            return self._average_in_shares(apart, group)
        if apart or count * dtype.itemsize >= MIN_BYTES:
            room = self.heap.empty((1 << (count - 1).bit_length(),), dtype)  # count varies with the layers in use
            with as_one(joined, room[:count]) as flat:
                return self._average_in_shares([*apart, flat], group)
        # For so little, summing all of it on every rank is quicker than meeting again.
        flat = self.outbox((count,), dtype).copy_(torch.cat(joined))
        offsets = self.world.meet(SUM, _offset(flat), group)
        parts = [self._mailboxes[rank].view(at, (count,), dtype) for rank, at in zip(group, offsets)]
        mean = torch.stack(parts).mean(0).to(joined[0].device)
        torch_compat.copy_all(joined, mean.split([vector.numel() for vector in joined]))

    def _average_in_shares(self, vectors: Sequence[Tensor], group: Group) -> None:
        """Each rank averages its share of every vector, and writes it to all. Those in the heap need no copy."""
        heap, own = self.heap, group.index(self.world.rank)
        shared = [v if heap.offset_of(v) is not None else heap.empty(v.shape, v.dtype).copy_(v) for v in vectors]
        posted = self.world.meet(SUM, [heap.offset_of(vector) for vector in shared], group)
        for vector, offsets in zip(vectors, zip(*posted)):
            start, stop = (len(vector) * share // len(group) for share in (own, own + 1))
            skipped, shape = start * vector.itemsize, (stop - start,)
            kernels.average([self._heaps[r].view(at + skipped, shape, vector.dtype) for r, at in zip(group, offsets)])
        self.world.meet("the summed dense gradients", None, group)
        for vector, mean in zip(vectors, shared):
            if mean is not vector:
                vector.copy_(mean)


def _offset(view: Tensor) -> int:
    return int(view.storage_offset()) * view.itemsize
