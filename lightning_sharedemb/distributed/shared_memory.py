"""The transport for ranks on one host: every rank maps every shard and every mailbox."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb import kernels, torch_compat
from lightning_sharedemb.distributed.mapping import HUGE_PAGE, SharedFile, round_up, use_huge_pages
from lightning_sharedemb.distributed.placement import Group, rows_of
from lightning_sharedemb.distributed.transport import Parcel, Piece, Reading, Shard, Transport, as_one
from lightning_sharedemb.distributed.world import World

_CACHE_LINE = 64
_SMALL_BYTES = 1 << 18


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


class _Mailbox:
    """One rank's outgoing memory. It grows, and a rank maps it anew when it needs more than it sees."""

    def __init__(self, file: SharedFile) -> None:
        self.file = file
        self._mapped = 0
        self._memory: dict[torch.dtype, Tensor] = {}

    def view(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A vector or a matrix that starts ``offset`` bytes in."""
        end = offset + math.prod(shape) * dtype.itemsize
        if end >= self._mapped:
            self._mapped = round_up(2 * end + 1, HUGE_PAGE)  # the part past the file's end is never read
            self._memory = {torch.uint8: self.file.map(self._mapped)}
        if dtype not in self._memory:
            self._memory[dtype] = self._memory[torch.uint8].view(dtype)
        return self._memory[dtype].as_strided(shape, (*shape[1:], 1), offset // dtype.itemsize)


class SharedMemory(Transport):
    def __init__(self, world: World) -> None:
        super().__init__("shared_memory", world, torch.device("cpu"))
        self._mailboxes = [_Mailbox(file) for file in SharedFile.one_per_rank(world)]
        self._own = self._mailboxes[world.rank]
        self._used = self._size = 0

    def allocate(self, count: int, width: int, dtype: torch.dtype) -> Shard:
        stride = round_up(-(-count // self.world.size), _CACHE_LINE)
        size = self.world.size * stride * width * dtype.itemsize
        file = SharedFile.one_per_rank(self.world)[0]
        file.resize(size)  # by every rank, so that none has to wait for another
        shard = _MappedShard(self.world, file.map(size).view(dtype).view(-1, width), stride, count)
        if shard.rows.nbytes >= HUGE_PAGE:
            use_huge_pages(shard.rows.view(-1).view(torch.uint8))
        return shard

    def outbox(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        offset = self._used
        self._used += round_up(math.prod(shape) * dtype.itemsize, _CACHE_LINE)
        if self._used > self._size:
            before, self._size = self._size, round_up(self._used, HUGE_PAGE)
            self._own.file.resize(self._size)
            use_huge_pages(self._own.view(before, (self._size - before,), torch.uint8))
        return self._own.view(offset, shape, dtype)

    def recycle(self) -> None:
        self._used = 0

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
        """Each rank sums one share. It posts only the others' shares, and takes only theirs back."""
        if not vectors[0].is_cpu:
            with as_one(vectors, self.device) as staged:
                return self.average([staged], group)
        flat = self.outbox((sum(vector.numel() for vector in vectors),), vectors[0].dtype)
        if flat.nbytes <= _SMALL_BYTES:  # summing all of it on every rank is quicker than meeting again
            mean = torch.stack(self._posted(torch.cat(list(vectors), out=flat), group)).mean(0)
            return torch_compat.copy_all(vectors, mean.split([vector.numel() for vector in vectors]))
        shares, own = _shares(vectors, len(group)), group.index(self.world.rank)
        others = [index for index in range(len(group)) if index != own and shares[index].pieces]
        for index in others:
            torch_compat.copy_all(shares[index].within(flat), shares[index].pieces)
        posted = self._posted(flat, group)
        ours = [shares[own].within(part) for part in (posted[own], *posted[:own], *posted[own + 1 :])]
        block = _SMALL_BYTES // flat.itemsize  # stays in the cache from the first addition to the copy
        for views in zip(shares[own].pieces, *ours):
            for total, result, *terms in zip(*(view.split(block) for view in views)):
                for term in terms:
                    total += term
                result.copy_(total.mul_(1 / len(group)))
        self.world.meet("the summed dense gradients", None, group)
        for index in others:
            torch_compat.copy_all(shares[index].pieces, shares[index].within(posted[index]))

    def _posted(self, flat: Tensor, group: Group) -> list[Tensor]:
        """Every rank's counterpart of an outbox, once all have filled theirs."""
        offsets = self.world.meet("the sum of dense gradients", _offset(flat), group)
        return [self._mailboxes[rank].view(at, flat.shape, flat.dtype) for rank, at in zip(group, offsets)]


class _Share(NamedTuple):
    """Consecutive pieces of some vectors, which start at ``start`` when the vectors lie end to end."""

    start: int
    pieces: list[Tensor]

    def within(self, flat: Tensor) -> Sequence[Tensor]:
        sizes = [piece.numel() for piece in self.pieces]
        return flat[self.start : self.start + sum(sizes)].split(sizes) if sizes else ()


def _shares(vectors: Sequence[Tensor], count: int) -> list[_Share]:
    size = -(-sum(vector.numel() for vector in vectors) // count)
    shares, at = [_Share(index * size, []) for index in range(count)], 0
    for vector in vectors:
        while left := vector.numel():
            taken = min(left, size - at % size)
            shares[at // size].pieces.append(vector[:taken])
            vector, at = vector[taken:], at + taken
    return shares


def _offset(view: Tensor) -> int:
    return int(view.storage_offset()) * view.itemsize
