"""A table whose rows are not in one ordinary tensor: not made yet, or sharded over the ranks."""

import weakref
from collections.abc import Iterator
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.points import Point
from lightning_sharedemb.distributed.row_map import RowMap
from lightning_sharedemb.distributed.tensors import whole_rows
from lightning_sharedemb.embedding.initializer import Initializer
from lightning_sharedemb.storage.memory import available_bytes, format_bytes

if TYPE_CHECKING:
    from lightning_sharedemb.embedding.gradient import GroupGradient
    from lightning_sharedemb.embedding.group import TableGroup


class TableState(Enum):
    """Where a table is in its life. The transitions are methods of :class:`Table`."""

    PENDING = auto()
    """No run has the table. Any use of its rows allocates all of them in this process."""
    CLAIMED = auto()
    """A run is being set up. Restoring a checkpoint and building optimizers cost no memory yet, so a table that cannot
    fit is refused in time."""
    SHARDED = auto()
    """A run has given each rank its rows."""
    KEPT = auto()
    """The run has ended, and each rank keeps its rows."""


class Values(NamedTuple):
    """All rows of a table, which wait to be sharded."""

    tensor: Tensor
    on_every_rank: bool = False
    """Whether every rank has passed them, as from a checkpoint. Otherwise those of one rank count."""


class Seat(NamedTuple):
    """A table's place in its group."""

    group: "TableGroup"
    number: int
    start: int
    """Its first row in each rank's store."""
    shard: Tensor


class Table:
    """The logical table, with its name and state. Its rows are the ``first_values`` if it has any, else its shards."""

    def __init__(self, count: int, width: int, first_values: Initializer | Values) -> None:
        self.count = count
        self.width = width
        self.first_values: Initializer | Values | None = first_values
        self.state = TableState.PENDING
        self.name = "the table"
        self.plain = False
        """Whether the table belongs to plain torch modules, which get it back whole when the run ends."""
        self.sparse = True
        self.control = Control()
        self.row_map = RowMap(count)
        self.seat: Seat | None = None
        self._home: tuple[weakref.ref[torch.UntypedStorage], int] | None = None

    # Transitions

    def start_from(self, first_values: Initializer | Values) -> None:
        self.first_values = first_values

    def claim(self, name: str, plain: bool, sparse: bool, control: Control, staggered: bool) -> None:
        """Hand the table to a run. Rows that it has kept stay where they are."""
        if self.in_run:
            raise RuntimeError(
                f"'{self.name}' is in use by a run that has not ended. Call the model directly from there."
            )
        if self.state is TableState.PENDING:
            self.row_map = RowMap.staggered(self.count, control.size) if staggered else RowMap(self.count, control.size)
        elif self.control is not control:
            raise RuntimeError(
                f"'{self.name}' is still sharded over {self.control.size} ranks. For a Trainer with others, build a new"
                " model and load a checkpoint, or first copy this one with `to_plain` on every rank."
            )
        self.name, self.plain, self.sparse, self.control = name, plain, sparse, control
        self.state = TableState.CLAIMED

    def become_sharded(self, seat: Seat, moved_from: Tensor | None) -> None:
        """If the user still holds the tensor that the rows have ``moved_from``, they return to it after the run."""
        if moved_from is not None:
            self._home = weakref.ref(moved_from.untyped_storage()), int(moved_from.storage_offset())
        self.seat, self.first_values, self.state = seat, None, TableState.SHARDED

    def release(self) -> Tensor | None:
        """End the run. Returns all rows, if this process has them."""
        if self.seat is None:
            self.state = TableState.PENDING
        else:
            self.state = TableState.KEPT
        if isinstance(self.first_values, Values):  # the run ended before it allocated
            return self.first_values.tensor
        if self.seat is not None and self.control.size == 1:
            return self._rows_at_home()
        return None

    def drop_rows(self) -> None:
        """The weight has become an ordinary parameter. Optimizer state may still follow the row map."""
        self.seat = self.first_values = None
        self.state = TableState.PENDING

    # Questions

    @property
    def in_run(self) -> bool:
        return self.state is TableState.CLAIMED or self.state is TableState.SHARDED

    @property
    def gradient(self) -> "GroupGradient | None":
        """That of the table's group, while a run can train it."""
        return None if self.seat is None else self.seat.group.gradient

    @property
    def has_gradient(self) -> bool:
        """Whether one has arrived at the owners of the rows."""
        seat = self.seat
        return seat is not None and seat.group.gradient is not None and seat.group.gradient.has_arrived(seat.number)

    @property
    def local_rows(self) -> range:
        """The ids that this rank holds."""
        return self.row_map.ids_of(self.control.rank)

    def seated(self) -> Seat:
        if self.seat is None:
            raise RuntimeError(f"'{self.name}' has no rows while the run is set up. Use it in `on_fit_start` or later.")
        return self.seat

    @property
    def rows(self) -> Tensor:
        """This rank's rows, ready for the host to use."""
        seat = self.seated()
        seat.group.store.wait_for_kernels()
        return seat.shard

    # The whole table

    def share_of(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that has an entry for each id."""
        return self.row_map.share(self.control.rank, whole)

    def assign(self, values: Tensor) -> None:
        """Take the whole table's values, which every rank passes."""
        values = values.detach().expand(self.count, self.width)
        if self.state is TableState.CLAIMED:
            self.first_values = Values(values, on_every_rank=True)
            return
        transport, where = self.seated().group.transport, Point.ASSIGNMENT.of(repr(self.name))
        transport.fence(where)
        self.rows.copy_(self.share_of(values))
        transport.fence(where)

    def chunks(self, point: Point, to: int | None = None) -> Iterator[Tensor]:
        """The whole table, in consecutive CPU chunks. Every rank must read to the end."""
        return whole_rows(self.control, point.of(repr(self.name)), self.rows, self.row_map, to)

    def gather(self, point: Point) -> Tensor:
        """The whole table on the CPU. Every rank calls it."""
        with self.control.together():
            whole = self.room_for_whole(self.rows.dtype, torch.device("cpu"), "Use `save_vectors` or a checkpoint.")
            start = 0
            for chunk in self.chunks(point):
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

    def _rows_at_home(self) -> Tensor:
        rows, home, self._home = self.rows, self._home, None
        if home is None or (storage := home[0]()) is None:
            return rows
        with torch.inference_mode(False):
            original = rows.new_empty(0).set_(storage, home[1], rows.shape, rows.stride())
        if original.data_ptr() == rows.data_ptr():
            return rows
        return original if torch.equal(original, rows) else original.copy_(rows)  # a frozen one may be read-only
