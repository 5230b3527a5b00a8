"""The sharded value: a tensor whose rows are spread over the ranks, and which comes together block by block.

It is how rows leave a store, for a checkpoint, a vector file or a whole copy.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import buffers, torch_compat
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.transport import messages
from lightning_sharedemb.transport.copies import room_for_copy
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.row_map import RowMap
from lightning_sharedemb.transport.tensors import bytes_per_row

BLOCK_BYTES = 4 << 20

Orders = dict[tuple[int, int], tuple[Tensor, Tensor]]
"""For some keys, by their memory and number: those keys in rising order, and the place that each had."""


class Purpose(NamedTuple):
    """Why the ranks bring a value together, and which it is: the rows of a ``table``, or another ``part`` of it."""

    point: Point
    table: str
    part: str = ""

    @property
    def where(self) -> Where:
        return self.point.of(f"{self.table!r} ({self.part})" if self.part else repr(self.table))


class Sharded(ABC):
    """A tensor of which this rank has the ``local`` rows. A block is some consecutive rows of the whole."""

    shape: tuple[int, ...]
    """It is known after :meth:`prepare`."""
    _block_count: int

    def __init__(self, control: Control, purpose: Purpose, local: Tensor) -> None:
        self.control = control
        self.purpose = purpose
        self.local = local.detach()
        self.dtype = local.dtype
        self.row_bytes = bytes_per_row(local)
        self.source: Hashable = self
        """Values that have the same one are equal, so a file needs them only once."""
        self.as_tensor: Tensor | None = None
        """The whole value, if it is an ordinary tensor that can be saved as it is."""

    def prepare(self, orders: Orders) -> None:  # noqa: B027
        """Every rank calls it before :meth:`blocks`. Values that are saved together share their ``orders``."""

    def blocks(self, receivers: Sequence[int] | None) -> Iterator[tuple[int, Tensor]]:
        """Yield this rank's blocks on the CPU, each with its first row. Every rank must read to the end.

        The ``receivers`` get the blocks in turn. Without them, every rank gets every block.
        """
        control = self.control
        turns = [control.everyone] if receivers is None else [[receiver] for receiver in receivers]
        for first in range(0, self._block_count, len(turns)):
            block_of = {rank: block for ranks, block in zip(turns, range(first, self._block_count)) for rank in ranks}
            if parts := self._collect(block_of):
                yield self._join(block_of[control.rank], parts)

    def gather(self, rank: int | None, dtype: torch.dtype) -> Tensor | None:
        """All of it on the CPU, for one ``rank`` or for all. Every rank calls it."""
        control = self.control
        self.prepare({})
        whole = None
        with control.together():
            if rank in (None, control.rank):
                whole = self._room_for_whole(self.shape, dtype, control.ranks_on_host if rank is None else 1)
            control.barrier(self.purpose.where)  # no rank fills its copy before all have checked
            for first, rows in self.blocks(None if rank is None else [rank]):
                assert whole is not None
                whole[first : first + len(rows)] = rows
        return whole

    def whole(self) -> Tensor:
        """All of it on the CPU. Every rank calls it."""
        whole = self.gather(None, self.dtype)
        assert whole is not None
        return whole

    def row_count(self) -> int:
        """Any rank may call it alone."""
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.row_bytes

    def _collect(self, block_of: dict[int, int]) -> list[Message]:
        """Some ranks get a block each. Returns every rank's part of this one's, if it gets one."""
        sent = {receiver: self._own_part(block) for receiver, block in block_of.items()}
        return list(messages.swap(self.control, self.purpose.where, sent, torch.device("cpu")).values())

    def _room_for_whole(self, shape: Sequence[int], dtype: torch.dtype, copies: int) -> Tensor:
        remedy = "Read rows with `table(ids)`, or write them to a file with `save_vectors` or a checkpoint."
        like = torch.empty(0, dtype=dtype, device="cpu")
        return room_for_copy(str(self.purpose.point), self.purpose.table, shape, like, copies, remedy)

    def _room(self, parts: Sequence[Message]) -> Tensor:
        """For the block that they make up."""
        return buffers.empty((sum(len(part[0]) for part in parts), *self.shape[1:]), self.dtype, "cpu")

    @abstractmethod
    def _own_part(self, block: int) -> Message:
        """This rank's rows of it, and whatever else :meth:`_join` needs."""

    @abstractmethod
    def _join(self, block: int, parts: Sequence[Message]) -> tuple[int, Tensor]:
        """Its first row and its values, from every rank's part."""


class ById(Sharded):
    """A row for each id of a table. If this rank can read all ``shards`` by itself, nothing has to travel."""

    def __init__(
        self, control: Control, purpose: Purpose, local: Tensor, row_map: RowMap, shards: Sequence[Tensor] | None = None
    ) -> None:
        super().__init__(control, purpose, local)
        self.shape = (row_map.count, *local.shape[1:])
        if control.size == 1 and local.is_cpu and local.untyped_storage().nbytes() == local.nbytes:
            self.as_tensor = self.local
        self._step = _rows_of_each_rank(self.row_bytes, control)
        self._block_count = math.ceil(row_map.height / self._step)
        self._row_map = row_map
        self._shards = shards

    @override
    def _collect(self, block_of: dict[int, int]) -> list[Message]:
        if self._shards is None:
            return super()._collect(block_of)
        own = block_of.get(self.control.rank)
        return [] if own is None else [[shard[self._span(own)]] for shard in self._shards]

    def _span(self, block: int) -> slice:
        return slice(block * self._step, (block + 1) * self._step)

    @override
    def _own_part(self, block: int) -> Message:
        return [self.local[self._span(block)]]

    @override
    def _join(self, block: int, parts: Sequence[Message]) -> tuple[int, Tensor]:
        rows = self._room(parts)
        for rank, (part,) in enumerate(parts):
            self._row_map.share(rank, rows).copy_(part)
        return block * self._step * self.control.size, rows


class ByKey(Sharded):
    """A row for each key, in rising order. The ``local`` rows are in the order of this rank's ``keys``."""

    def __init__(self, control: Control, purpose: Purpose, local: Tensor, keys: Tensor) -> None:
        super().__init__(control, purpose, local)
        self._keys = keys

    @override
    def prepare(self, orders: Orders) -> None:
        """Each rank sorts only its own keys. The blocks end at a sample of those, so none has over twice its share."""
        control, where = self.control, self.purpose.where
        memory = self._keys.data_ptr(), len(self._keys)
        if memory not in orders:
            keys = self._keys.cpu()
            places = torch.from_numpy(np.argsort(keys.numpy()))
            orders[memory] = keys[places], places
        self._rising, self._places = orders[memory]
        rising = self._rising.numpy()
        step = _rows_of_each_rank(self.row_bytes + rising.itemsize, control)
        samples = np.sort(np.concatenate(control.gather(where, rising[step::step].copy())))
        first_keys = samples[:: control.size]  # of every block but the first
        self._own_starts = np.concatenate([[0], np.searchsorted(rising, first_keys), [len(rising)]])
        *self._starts, count = control.combine(where, self._own_starts).tolist()
        self._block_count = len(self._starts)
        self.shape = (count, *self.local.shape[1:])

    @override
    def _own_part(self, block: int) -> Message:
        span = slice(*self._own_starts[block : block + 2].tolist())
        return [self.local.index_select(0, self._places[span].to(self.local.device)), self._rising[span]]

    @override
    def _join(self, block: int, parts: Sequence[Message]) -> tuple[int, Tensor]:
        values, keys = zip(*parts)
        order = torch.from_numpy(np.argsort(torch.cat(keys).numpy(), kind="stable"))
        unsorted = torch.cat(values, out=self._room(parts))
        return self._starts[block], torch.index_select(unsorted, 0, order, out=self._room(parts))


class SparseRows(NamedTuple):
    """The two parts of a sparse tensor that has rows for only some ids of a table."""

    ids: Sharded
    values: Sharded
    shape: tuple[int, ...]

    @classmethod
    def of(cls, control: Control, purpose: Purpose, local: Tensor, row_map: RowMap) -> Self:
        rows, values = torch_compat.sparse_parts(local)
        ids = row_map.ids(control.rank, rows[0])
        shape = row_map.count, *local.shape[1:]
        return cls(ByKey(control, purpose, ids, ids), ByKey(control, purpose, values, ids), shape)


def _rows_of_each_rank(row_bytes: int, control: Control) -> int:
    """In a block."""
    return max(1, BLOCK_BYTES // max(1, row_bytes * control.size))
