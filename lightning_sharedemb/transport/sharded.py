"""Tensors whose rows are spread over the ranks, and which come together block by block."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import buffers
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Where
from lightning_sharedemb.transport import messages
from lightning_sharedemb.transport.messages import Layout, Message
from lightning_sharedemb.transport.row_map import RowMap
from lightning_sharedemb.transport.tensors import bytes_per_row, rows_of_each_rank

BLOCK_BYTES = 4 << 20


class Sharded(ABC):
    """A tensor of ``count`` rows, of which this rank has the ``local`` ones. A block is some consecutive rows."""

    def __init__(self, control: Control, where: Where, local: Tensor, count: int, block_count: int) -> None:
        self.control = control
        self.where = where
        self.local = local.detach()
        self.shape = (count, *local.shape[1:])
        self.dtype = local.dtype
        self.row_bytes = bytes_per_row(local)
        self.nbytes = count * self.row_bytes
        self._block_count = block_count

    def blocks(self, receivers: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Deal the blocks to the ``receivers`` in turn, and yield this rank's, on the CPU, with their first rows.

        Every rank must read to the end.
        """
        control = self.control
        for first in range(0, self._block_count, len(receivers)):
            block_of = dict(zip(receivers, range(first, self._block_count)))
            sent = {receiver: self._own_part(block) for receiver, block in block_of.items()}
            own = block_of.get(control.rank)
            expected = {}
            if own is not None:
                expected = {rank: self._layout(count) for rank, count in enumerate(self._counts(own))}
            most_rows = max(max(self._counts(block)) for block in block_of.values())
            parts = messages.swap(control, self.where, sent, expected, torch.device("cpu"), self._layout(most_rows))
            if own is not None:
                yield self._join(own, list(parts.values()))

    def _room(self, block: int) -> Tensor:
        return buffers.empty((sum(self._counts(block)), *self.shape[1:]), self.dtype, "cpu")

    def _layout(self, count: int) -> Layout:
        """That of a part with so many rows."""
        return [(self.dtype, (count, *self.shape[1:]))]

    @abstractmethod
    def _counts(self, block: int) -> Sequence[int]:
        """How many of its rows each rank has."""

    @abstractmethod
    def _own_part(self, block: int) -> Message:
        """This rank's rows of it, and whatever else :meth:`_join` needs."""

    @abstractmethod
    def _join(self, block: int, parts: Sequence[Message]) -> tuple[int, Tensor]:
        """Its first row and its values, from every rank's part."""


class ById(Sharded):
    """A row for each id of a table. If this rank can read all ``shards`` by itself, nothing has to travel."""

    def __init__(
        self, control: Control, where: Where, local: Tensor, row_map: RowMap, shards: Sequence[Tensor] | None = None
    ) -> None:
        self._step = rows_of_each_rank(BLOCK_BYTES, bytes_per_row(local), control.size)
        super().__init__(control, where, local, row_map.count, math.ceil(row_map.height / self._step))
        self._row_map = row_map
        self._shards = shards

    @override
    def blocks(self, receivers: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        if self._shards is None:
            yield from super().blocks(receivers)
        elif self.control.rank in receivers:
            for block in range(receivers.index(self.control.rank), self._block_count, len(receivers)):
                span = self._span(block)
                yield self._join(block, [[shard[span]] for shard in self._shards])

    def _span(self, block: int) -> slice:
        return slice(block * self._step, (block + 1) * self._step)

    @override
    def _counts(self, block: int) -> Sequence[int]:
        return [len(self._row_map.ids_of(rank)[self._span(block)]) for rank in self.control.everyone]

    @override
    def _own_part(self, block: int) -> Message:
        return [self.local[self._span(block)]]

    @override
    def _join(self, block: int, parts: Sequence[Message]) -> tuple[int, Tensor]:
        rows = self._room(block)
        for rank, (part,) in enumerate(parts):
            self._row_map.share(rank, rows).copy_(part)
        return block * self._step * self.control.size, rows


class KeyOrder:
    """The ranks' ``keys``, cut into blocks that follow each other in rising order. Every rank makes one.

    Each rank sorts only its own. The blocks end at a sample of those, so none has more than twice its share.
    """

    def __init__(self, control: Control, where: Where, keys: Tensor, row_bytes: int) -> None:
        self.control = control
        self.keys = keys.cpu()
        self.places = torch.from_numpy(np.argsort(self.keys.numpy()))
        rising = self.keys[self.places].numpy()
        step = rows_of_each_rank(BLOCK_BYTES, row_bytes, control.size)
        samples = np.sort(np.concatenate(control.gather(where, rising[step::step].copy())))
        first_keys = samples[:: control.size]  # of every block but the first
        own_edges = np.concatenate([[0], np.searchsorted(rising, first_keys), [len(rising)]])
        self.edges = np.stack(control.gather(where, own_edges), axis=1)
        """For each block and rank, how many of the rank's keys come before the block. The last line has the totals."""


class ByKey(Sharded):
    """A row for each key, in rising order. The ``local`` rows are in the order of this rank's keys."""

    def __init__(self, order: KeyOrder, where: Where, local: Tensor) -> None:
        super().__init__(order.control, where, local, int(order.edges[-1].sum()), len(order.edges) - 1)
        self._order = order

    @override
    def _layout(self, count: int) -> Layout:
        return [*super()._layout(count), (torch.int64, (count,))]

    @override
    def _counts(self, block: int) -> Sequence[int]:
        return (self._order.edges[block + 1] - self._order.edges[block]).tolist()

    @override
    def _own_part(self, block: int) -> Message:
        start, stop = self._order.edges[block : block + 2, self.control.rank].tolist()
        places = self._order.places[start:stop]
        return [self.local.index_select(0, places.to(self.local.device)), self._order.keys[places]]

    @override
    def _join(self, block: int, parts: Sequence[Message]) -> tuple[int, Tensor]:
        values, keys = zip(*parts)
        order = torch.from_numpy(np.argsort(torch.cat(keys).numpy(), kind="stable"))
        unsorted = torch.cat(values, out=self._room(block))
        first_row = int(self._order.edges[block].sum())
        return first_row, torch.index_select(unsorted, 0, order, out=self._room(block))
