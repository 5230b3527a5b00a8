"""A trained table's rows on their way to a folder, one part at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels import quantized
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.serving.changes import Change, merged
from lightning_sharedemb.serving.manifest import TableEntry
from lightning_sharedemb.store.initializer import block_rows
from lightning_sharedemb.transport import messages
from lightning_sharedemb.transport.row_map import RowMap

PART_BYTES = 16 << 20
_ID_BYTES = 8

Round = dict[int, int]
"""Some ranks write the next parts, one each. It has the start of each rank's."""


class PartSource(ABC):
    """A table as its ``entry`` describes it, whose rows the ranks of ``control`` hold.

    Every one of them makes each call. A table that is not sharded has a ``control`` of one rank.
    """

    count: int | None = None
    """Of its rows, unless they come and go."""

    def __init__(self, entry: TableEntry, control: Control) -> None:
        self.entry, self.control = entry, control
        self.where = Point.PUBLISH.of(repr(entry.names[0]))
        self.rows_in_part = max(1, PART_BYTES // (entry.rows.row_bytes + _ID_BYTES))

    @abstractmethod
    def starts(self, earlier: Sequence[int]) -> list[int]:
        """The first id of each part, such that as many as possible stay what they were ``earlier``."""

    def parts(self, rounds: Sequence[Round]) -> Iterator[Change | None]:
        """For each round, the part that this rank gets."""
        shares = self._own_shares([start for each in rounds for start in each.values()])
        for each in rounds:
            sent = {writer: _as_message(next(shares)) for writer in each}
            received = messages.swap(self.control, self.where, sent, buffers.CPU).values()
            yield self._joined([Change(ids.numpy(), rows) for ids, rows in received]) if received else None

    @abstractmethod
    def _own_shares(self, starts: Sequence[int]) -> Iterator[Change]:
        """This rank's rows of each part, as they are stored."""

    def _joined(self, shares: Sequence[Change]) -> Change:
        return merged(shares)

    def _stored(self, ids: np.ndarray, rows: Tensor, places: Tensor | None = None) -> Change:
        """The ``rows`` of some ``ids``, or those at their ``places``, checked and in the folder's format."""
        stored, step = self.entry.rows, block_rows(self.entry.rows.width)
        is_ready = places is None and rows.is_cpu and rows.is_contiguous() and rows.dtype == stored.stored_dtype
        result = rows if is_ready else buffers.empty((len(ids), stored.stored_width), stored.stored_dtype, "cpu")
        for start in range(0, len(ids), step):
            span = slice(start, start + step)
            block = rows[span] if places is None else rows.index_select(0, places[span].to(rows.device))
            block = block.to("cpu", stored.trained_dtype).contiguous()
            self._check(ids[span], block)
            if not is_ready:
                result[span] = block if stored.bits is None else quantized.pack(block, stored.bits)
        return Change(ids, result)

    def _check(self, ids: np.ndarray, rows: Tensor) -> None:
        bits, name = self.entry.rows.bits, self.entry.names[0]
        largest = torch.finfo(rows.dtype).max if bits is None else quantized.LARGEST[bits]
        if all(abs(float(end)) <= largest for end in rows.aminmax()):
            return
        row, column = (~(rows.double().abs() <= largest)).nonzero()[0].tolist()
        value = float(rows[row, column])
        if math.isfinite(value):
            raise ValueError(
                f"Row {ids[row]} of '{name}' holds {value:g}, and rows of {bits} bits end at {largest:g}. Nothing was"
                " published. Use more bits."
            )
        raise ValueError(
            f"Row {ids[row]} of '{name}' is not finite: it holds {value}. Nothing was published. Resume from a"
            " checkpoint from before the training diverged, or overwrite the row."
        )


class FixedSource(PartSource):
    """This rank's ``shard`` of a table with a row for each id. If it sees the ``whole``, nothing has to travel."""

    count: int

    def __init__(
        self, entry: TableEntry, control: Control, row_map: RowMap, shard: Tensor, whole: Tensor | None
    ) -> None:
        super().__init__(entry, control)
        self.count, self._row_map, self._shard, self._whole = row_map.count, row_map, shard, whole

    @override
    def starts(self, earlier: Sequence[int]) -> list[int]:
        return list(range(0, self.count, self.rows_in_part))

    @override
    def parts(self, rounds: Sequence[Round]) -> Iterator[Change | None]:
        if self._whole is None:
            yield from super().parts(rounds)
            return
        for each in rounds:
            self.control.barrier(self.where)  # where a rank learns that another has failed
            if (start := each.get(self.control.rank)) is None:
                yield None
            else:
                rows = self._whole[start : start + self.rows_in_part]
                yield self._stored(np.arange(start, start + len(rows)), rows)

    @override
    def _own_shares(self, starts: Sequence[int]) -> Iterator[Change]:
        own = self._row_map.ids_of(self.control.rank)
        for low, high in pairwise(len(range(own.start, id_, own.step)) for id_ in (*starts, self.count)):
            ids = own[low:high]
            yield self._stored(np.arange(ids.start, ids.stop, ids.step), self._shard[low:high])

    @override
    def _joined(self, shares: Sequence[Change]) -> Change:
        start, count = min(int(each.ids[0]) for each in shares if len(each.ids)), sum(len(each.ids) for each in shares)
        rows = buffers.empty((count, self.entry.rows.stored_width), self.entry.rows.stored_dtype, "cpu")
        for rank, share in enumerate(shares):
            self._row_map.share(rank, rows, start).copy_(share.rows)
        return Change(np.arange(start, start + count), rows)


def _as_message(share: Change) -> messages.Message:
    return torch.from_numpy(share.ids), share.rows
