"""Give a table's shards their first values."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.initializer import Initializer, block_rows
from lightning_sharedemb.store.precision import check_range
from lightning_sharedemb.store.spec import TableSpec
from lightning_sharedemb.transport import shares
from lightning_sharedemb.transport.transport import RowSums, Transport


class Values(NamedTuple):
    """All rows of a table, which wait to be sharded."""

    tensor: Tensor
    on_every_rank: bool = False
    """Whether every rank has passed them, as from a checkpoint. Otherwise those of one rank count."""


class ShardFiller:
    """Fills this rank's ``shard`` of a table. Every rank makes the same call."""

    def __init__(self, shard: Tensor, spec: TableSpec, transport: Transport) -> None:
        self._shard = shard
        self._spec = spec
        self._transport = transport
        self._control = transport.control

    def copy(self, rows: Tensor) -> None:
        """From this rank's own rows, which may lie in the shard already."""
        if type(rows) is not Tensor or self._shard.data_ptr() != rows.data_ptr():
            check_range(rows, self._spec.storage_dtype, self._spec.name)
            buffers.copy_rows(self._shard, rows)

    def scatter(self, whole: Tensor | None) -> None:
        """From the ``whole`` table, which one rank passes."""
        step = 4 * block_rows(self._spec.width)
        for start in range(0, self._spec.row_map.count, step):
            self._send(start, None if whole is None else whole[start : start + step])

    def draw(self, initializer: Initializer) -> None:
        """Ranks take turns at the blocks, so the work is shared and the result does not depend on their number."""
        initializer = replace(initializer, storage_dtype=self._spec.storage_dtype)
        rank, size = self._control.rank, self._control.size
        starts = initializer.starts
        for turn in range(rank, len(starts) + rank, size):
            if turn < len(starts):
                self._send(starts[turn], initializer.block(starts[turn]))
            else:
                self._send(0, None)
        initializer.overlay(self._shard, self._spec.row_map, rank)

    def _send(self, start: int, block: Tensor | None) -> None:
        """Each rank writes any consecutive rows that it has, from the id ``start`` on, into their owners' shards."""
        transport, row_map, shard = self._transport, self._spec.row_map, self._shard
        outgoing = []
        if block is not None:
            check_range(block, self._spec.storage_dtype, self._spec.name)
            rows = row_map.rows(torch.arange(start, start + len(block), device=transport.device))
            counts = [len(row_map.share(owner, rows, start)) for owner in self._control.everyone]
            addresses, values = torch.empty_like(rows), transport.outbox(block.shape, shard.dtype)
            for owner, span in enumerate(shares.spans(counts, self._control.rank)):
                addresses[span] = row_map.share(owner, rows, start)
                values[span] = row_map.share(owner, block, start)
            outgoing.append(RowSums(addresses, values, frozenset(), counts))
        where = Point.FIRST_VALUES.of(repr(self._spec.name))
        received, _ = transport.deliver(where, {0: outgoing}, None)
        for part in received.get(0, ()):
            shard.index_copy_(0, part.addresses.to(shard.device), part.values.to(shard.device))
        self._control.barrier(where)
        transport.recycle()
