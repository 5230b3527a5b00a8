"""A table whose rows are not in one ordinary tensor: not made yet, or sharded over the ranks."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lightning_sharedemb.distributed.placement import rows_of
from lightning_sharedemb.distributed.tensors import whole_rows
from lightning_sharedemb.distributed.transport import Shard, Transport
from lightning_sharedemb.distributed.world import World
from lightning_sharedemb.embedding.gradient import Gradient
from lightning_sharedemb.embedding.initializer import Initializer, block_rows
from lightning_sharedemb.kernels import buffers
from lightning_sharedemb.storage.memory import available_bytes, format_bytes


class Table:
    """The rows are the first of ``values``, ``shard`` and ``initializer`` that is set.

    A run claims a table, which gives it a ``transport``, and later calls :meth:`allocate`. Between the two, restoring
    a checkpoint and building optimizers cost no memory, so a table that cannot fit is refused in time.
    """

    def __init__(
        self, count: int, width: int, initializer: Initializer | None = None, values: Tensor | None = None
    ) -> None:
        self.count = count
        self.width = width
        self.initializer = initializer
        self.values = values
        self.values_on_every_rank = False
        self.shard: Shard | None = None
        self.transport: Transport | None = None
        self.gradient: Gradient | None = None
        """Set while a run trains the table."""
        self.name = "the table"
        self.key = 0
        self.plain = False
        """Whether the table belongs to plain torch modules, which get it back whole when the run ends."""
        self.in_run = False
        self._layout: object = None

    @property
    def world(self) -> World:
        assert self.transport is not None
        return self.transport.world

    @property
    def rows(self) -> Tensor:
        """This rank's rows."""
        if self.shard is None:
            raise RuntimeError(f"'{self.name}' has no rows while the run is set up. Use it in `on_fit_start` or later.")
        return self.shard.rows

    @property
    def local_rows(self) -> range:
        if self.transport is None:
            return range(self.count)
        return rows_of(self.world.rank, self.world.size, self.count)

    def bytes_to_allocate(self, dtype: torch.dtype) -> int:
        """What :meth:`allocate` will add on this rank."""
        return 0 if self._reusable(dtype) else len(self.local_rows) * self.width * dtype.itemsize

    def allocate(self, dtype: torch.dtype, source: int) -> None:
        """Give every rank its rows, with the values that rank ``source`` has. Every rank calls it."""
        assert self.transport is not None
        own = (
            self.values is not None,
            self.values_on_every_rank,
            self.shard is not None,
            self.initializer and self.initializer.seed,
        )
        states = self.world.meet(f"the sharding of '{self.name}'", own)
        whole, everywhere, sharded, seed = states[source]
        if not whole and any(state[:3] != states[source][:3] for state in states if sharded or state[3] is None):
            raise RuntimeError(f"Only some ranks replaced the weight of '{self.name}'. Assign it on every rank.")
        before = self.shard
        if self.values is not None and self._reusable(dtype) and before is None:
            self.shard = Shard(self.values)
            if self.values.is_cpu:
                buffers.collapse(self.values)
        elif not self._reusable(dtype):
            self.shard = self.transport.allocate(self.count, self.width, dtype)
        try:
            if whole and (everywhere or self.world.size == 1):
                assert self.values is not None
                if self.rows is not self.values:
                    self.rows.copy_(self.values[self.world.rank :: self.world.size])
            elif whole:
                self._scatter_values(source)
            elif before is None:
                assert self.initializer is not None
                self._initialise(replace(self.initializer, seed=seed))
            elif before is not self.shard:
                self.rows.copy_(before.rows)
            self.world.meet(f"the first values of '{self.name}'")
        except BaseException:
            self.shard = before
            raise
        self.values, self.values_on_every_rank = None, False
        self._layout = (self.transport.name, self.transport.device, dtype)

    def assign(self, values: Tensor) -> None:
        """Take the whole table's values, which every rank passes."""
        values = values.detach().expand(self.count, self.width)
        if self.in_run and self.gradient is None:  # not allocated yet
            self.values, self.values_on_every_rank = values, True
            return
        tag = f"the assignment of new values to '{self.name}'"
        self.world.meet(tag)
        self.rows.copy_(values[self.world.rank :: self.world.size])
        self.world.meet(tag)

    def chunks(self, call: str, to: int | None = None) -> Iterator[Tensor]:
        """The whole table, in consecutive CPU chunks. Every rank must read to the end."""
        return whole_rows(self.world, f"{call} of '{self.name}'", self.rows, self.count, to)

    def gather(self, call: str) -> Tensor:
        """The whole table on the CPU. Every rank calls it."""
        with self.world.together():
            whole = self.room_for_whole(self.rows.dtype, torch.device("cpu"), "Use `save_vectors` or a checkpoint.")
            start = 0
            for chunk in self.chunks(call):
                whole[start : start + len(chunk)] = chunk
                start += len(chunk)
        return whole

    def room_for_whole(self, dtype: torch.dtype, device: torch.device, remedy: str) -> Tensor:
        needed, free = self.count * self.width * dtype.itemsize, available_bytes(device)
        if free is not None and needed > free:
            raise MemoryError(
                f"All of a {self.count:,} x {self.width} table in one process needs {format_bytes(needed)}, and"
                f" {format_bytes(free)} is available on {device}. {remedy}"
            )
        return torch.empty(self.count, self.width, dtype=dtype, device=device)

    def _reusable(self, dtype: torch.dtype) -> bool:
        """Whether the rows already lie where this run wants them."""
        assert self.transport is not None
        if self.shard is not None:
            return self._layout == (self.transport.name, self.transport.device, dtype)
        values = self.values
        return (
            self.transport.holds_everything
            and values is not None
            and not self.values_on_every_rank  # those belong to a checkpoint
            and (values.device, values.dtype, values.is_contiguous()) == (self.transport.device, dtype, True)
        )

    def _initialise(self, initializer: Initializer) -> None:
        """Ranks take turns at the blocks, so the work is shared and the result does not depend on their number."""
        rank, size = self.world.rank, self.world.size
        for turn in range(0, len(initializer.starts), size):
            starts = initializer.starts[turn : turn + size][rank : rank + 1]
            self._scatter({start: initializer.block(start) for start in starts})
        initializer.overlay(self.rows, rank, size)

    def _scatter_values(self, source: int) -> None:
        step = 4 * block_rows(self.width)
        for start in range(0, self.count, step):
            sending = self.world.rank == source and self.values is not None
            self._scatter({start: self.values[start : start + step]} if sending else {})  # type: ignore[index]

    def _scatter(self, blocks: dict[int, Tensor]) -> None:
        """Write consecutive rows, keyed by their first id, into their owners' shards."""
        assert self.transport is not None
        size, parcels = self.world.size, []
        for start, block in blocks.items():
            firsts = [(owner - start) % size for owner in range(size)]
            parts = [block[first::size] for first in firsts]
            rows = torch.cat([torch.arange(len(part)) + (start + first) // size for first, part in zip(firsts, parts)])
            parcel = self.transport.parcel(self.key, rows, [len(part) for part in parts], self.width, self.rows.dtype)
            for target, part in zip(parcel.values.split(parcel.counts), parts):
                target.copy_(part)
            parcels.append(parcel)
        pieces, _ = self.transport.deliver(f"the first values of '{self.name}'", parcels)
        for rows, values in pieces.get(self.key, ()):
            self.rows.index_copy_(0, rows, values)
        self.world.meet(f"the next values of '{self.name}'")
        self.transport.recycle()
