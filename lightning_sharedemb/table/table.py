"""A table whose rows are not in one ordinary tensor: not made yet, or sharded over the ranks."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.base import warn
from lightning_sharedemb.base.memory import available_bytes, format_bytes
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.initializer import Initializer
from lightning_sharedemb.store.precision import Precision
from lightning_sharedemb.table import max_norm
from lightning_sharedemb.transport.row_map import RowMap
from lightning_sharedemb.transport.sharded import ById
from lightning_sharedemb.transport.tensors import broadcast, whole_rows

if TYPE_CHECKING:
    from lightning_sharedemb.table.gradient import GroupGradient
    from lightning_sharedemb.table.group import TableGroup

_UNCHECKED_BYTES = 1 << 24  # Asking for the free memory takes longer than reading less.
_LARGE_READ_BYTES = 256_000_000
_CHEAPER = "Read only the rows that you need, with `table(ids)` or `weight[ids]`, which keep the gradient."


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


class _Home(NamedTuple):
    """Where a user's tensor had the rows, before they moved into a store."""

    storage: weakref.ref[torch.UntypedStorage]
    offset: int


class Table:
    """The logical table, with its name and state. Its rows are the ``first_values`` if it has any, else its shards."""

    def __init__(self, count: int, width: int, first_values: Initializer | Values | None) -> None:
        self.count = count
        self.width = width
        self.first_values = first_values
        self.state = TableState.PENDING
        self.name = "the table"
        self.plain = False
        """Whether the table belongs to plain torch modules, which get it back whole when the run ends."""
        self.sparse = True
        """Whether its gradient is kept as a list of rows."""
        self.lazy = True
        """Whether a step may pass over rows that torch's would move, were the gradient dense."""
        self.shows_dense = False
        """Whether users see a dense gradient, as they do if the table's optimizer takes one."""
        self.precision: Precision | None = None
        """If a run stores its rows in 16 bits."""
        self.control = Control()
        self.row_map = RowMap(count)
        self.seat: Seat | None = None
        self.renormalized: max_norm.Pending | None = None
        """What this rank has looked up with ``max_norm``, until the owners have shrunk those rows."""
        self.stays_sharded = False
        """Whether plain modules keep it sharded after a run, because it never was whole."""
        self.grown_from: int | None = None
        """The rows of the smaller table that it has been loaded from in this run."""
        self.version = 0
        """How often the sharded rows have been changed."""
        self._has_warned = False
        self._home: _Home | None = None

    # Transitions

    def start_from(self, first_values: Initializer | Values) -> None:
        self.first_values = first_values

    def start_with(self, saved: Tensor) -> None:
        """Note the rows of a smaller table. Unless its first values are still to be drawn, the caller writes them."""
        self.grown_from = len(saved)
        if isinstance(self.first_values, Initializer):
            self.first_values = replace(self.first_values, saved_rows=saved.detach())

    def claim(
        self,
        name: str,
        plain: bool,
        sparse: bool,
        control: Control,
        staggered: bool,
        precision: Precision | None = None,
    ) -> None:
        """Hand the table to a run. Rows that it has kept stay where they are."""
        if self.in_run:
            raise RuntimeError(
                f"'{self.name}' is in use by a run that has not ended. Call the model directly from there."
            )
        self.leave_lone_store()
        if self.state is TableState.PENDING:
            self.row_map = RowMap.staggered(self.count, control.size) if staggered else RowMap(self.count, control.size)
        elif self.control is not control:
            raise RuntimeError(
                f"'{self.name}' is still sharded over {self.control.size} ranks. For a Trainer with others, build a new"
                " model and load a checkpoint, or first copy this one with `to_plain` on every rank."
            )
        self.name = name
        self.plain = plain
        self.sparse = sparse
        self.shows_dense = not sparse
        self.control = control
        self.state = TableState.CLAIMED
        self.grown_from = None
        self.precision = precision

    def leave_lone_store(self) -> None:
        """Rows that a lone rank has kept become first values, which any ranks can start from."""
        if self.state is TableState.KEPT and self.control.size == 1:
            self.first_values = Values(self.rows)
            self.seat = None
            self.state = TableState.PENDING

    def become_sharded(self, seat: Seat, moved_from: Tensor | None) -> None:
        """If the user still holds the tensor that the rows have ``moved_from``, they return to it after the run."""
        if moved_from is not None:
            self._home = _Home(weakref.ref(moved_from.untyped_storage()), int(moved_from.storage_offset()))
        self.seat = seat
        self.first_values = None
        self.state = TableState.SHARDED

    def release(self) -> Tensor | None:
        """End the run. Returns all rows, if this process has them. Those in 16 bits stay, since more may not fit."""
        self.state = TableState.PENDING if self.seat is None else TableState.KEPT
        self.renormalized = None
        if self.precision is not None:
            return None
        if isinstance(self.first_values, Values):  # the run ended before it allocated
            return self.first_values.tensor if type(self.first_values.tensor) is Tensor else None
        if self.seat is not None and self.control.size == 1:
            return self._rows_at_home()
        return None

    def drop_rows(self) -> None:
        """The weight has become an ordinary parameter. Optimizer state may still follow the row map."""
        self.seat = self.first_values = None
        self.state = TableState.PENDING

    def note_change(self) -> None:
        self.version += 1

    def note_renormalized(self, pending: max_norm.Pending) -> None:
        self.renormalized = pending

    def take_renormalized(self) -> max_norm.Pending | None:
        pending, self.renormalized = self.renormalized, None
        return pending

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

    def stored_as(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the rows, if that of the weight is ``dtype``."""
        return dtype if self.precision is None else self.precision.dtype

    def seated(self) -> Seat:
        if self.seat is None:
            raise self._no_rows_yet()
        return self.seat

    @property
    def rows(self) -> Tensor:
        """This rank's rows as they are stored, ready for the host to use."""
        seat = self.seated()
        seat.group.store.wait_for_kernels()
        return seat.shard

    def readable_shards(self) -> list[Tensor] | None:
        """Every rank's rows, if this one can read them by itself."""
        seat = self.seated()
        memory = seat.group.store.memory
        if not memory.is_readable:
            return None
        shards = []
        for rank in self.control.everyone:
            stop = seat.start + len(self.row_map.ids_of(rank))
            shards.append(memory.part(rank)[seat.start : stop])
        return shards

    # The whole table

    def share_of(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that has an entry for each id."""
        return self.row_map.share(self.control.rank, whole)

    def start_from_whole(self, values: Tensor) -> None:
        """While a run is set up: take the whole table's values, which every rank passes."""
        self.first_values = Values(values.detach().expand(self.count, self.width), on_every_rank=True)

    def fill_with_first_values(self, whole: Tensor) -> None:
        if isinstance(self.first_values, Values):
            whole.copy_(self.first_values.tensor)
        elif self.first_values is not None:
            self.first_values.fill(whole)

    def whole_first_values(self) -> Tensor:
        """While a run is set up. The first call, which every rank makes, gives them all those of rank 0."""
        values = self.first_values
        assert values is not None
        if isinstance(values, Values) and (values.on_every_rank or self.control.size == 1):
            return values.tensor.contiguous()
        dtype = values.tensor.dtype if isinstance(values, Values) else values.dtype
        remedy = "Use its values in `on_fit_start` or later, when it is sharded."
        whole = self.room_for("Reading, during set-up,", (self.count, self.width), dtype, torch.device("cpu"), remedy)
        self.fill_with_first_values(whole)
        whole = broadcast(self.control, Point.FIRST_VALUES.of(repr(self.name)), whole, 0, self.control.everyone)
        self.start_from_whole(whole)
        return whole

    @contextmanager
    def changing(self, change: str) -> Iterator[None]:
        """Every rank changes its rows in the block, and no rank reads them. All must describe the ``change`` alike."""
        seat = self.seated()
        where = Point.WRITE.of(repr(self.name))
        transport, gradient = seat.group.transport, seat.group.gradient
        is_scored = gradient is not None and seat.number in gradient.outgoing.scored_tables()
        with self.control.uninterrupted():
            own = {change: -self.control.rank}  # so that the meeting keeps the lowest rank of each
            changes, is_scored = transport.fence(where, (own, is_scored))
            if len(changes) > 1:
                first, second, *_ = sorted(changes, key=changes.get, reverse=True)
                raise RuntimeError(
                    f"The ranks make different writes to '{self.name}': rank 0 has {first}, and rank"
                    f" {-changes[second]} has {second}. The table was not changed.\nMake the same write on every rank."
                    " If the ids or values come from a batch, first gather them from all ranks. If they are random,"
                    " call `seed_everything`, or broadcast them."
                )
            if is_scored and gradient is not None:
                gradient.resolve_scorings(seat.number)
                transport.fence(where)
            self.note_change()
            with transport.changing():
                yield
                transport.fence(where)

    def chunks(self, point: Point, shard: Tensor, to: int | None) -> Iterator[Tensor]:
        """Consecutive CPU chunks of the matrix that each rank has a ``shard`` of, for the rank ``to`` or for all.

        Every rank must read to the end.
        """
        where = point.of(repr(self.name))
        if to is None:
            return whole_rows(self.control, where, shard, self.row_map)
        return (rows for _, rows in ById(self.control, where, shard, self.row_map).blocks([to]))

    def gather(self, point: Point, shard: Tensor | None = None) -> Tensor:
        """The whole table on the CPU, or another matrix of which each rank has a ``shard``. Every rank calls it."""
        whole = self.gather_on(None, point, shard)
        assert whole is not None
        return whole

    def gather_on(self, rank: int | None, point: Point, shard: Tensor | None = None) -> Tensor | None:
        """As :meth:`gather`, but with a ``rank`` only that one gets it."""
        if shard is None:
            dtype = self.seated().group.store.dtype
            max_norm.apply_together(self, point.of(repr(self.name)))
            shard = self.rows
        else:
            dtype = shard.dtype
        where = point.of(repr(self.name))
        cpu = torch.device("cpu")
        shape = (self.count, shard.shape[1])
        remedy = "Read rows with `table(ids)`, or write them to a file with `save_vectors` or a checkpoint."
        whole = None
        refusal = ""
        try:
            if rank in (None, self.control.rank):
                whole = self.room_for(str(point), shape, dtype, cpu, remedy, alone=rank is not None)
        except MemoryError as error:
            refusal = str(error)
        refusal = max(self.control.gather(where, refusal))  # no rank fills its copy before all have checked
        if refusal:
            raise MemoryError(refusal)
        with self.control.together():
            start = 0
            for chunk in self.chunks(point, shard, rank):
                assert whole is not None
                whole[start : start + len(chunk)] = chunk
                start += len(chunk)
        return whole

    def room_for(
        self,
        use: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        remedy: str = _CHEAPER,
        alone: bool = False,
    ) -> Tensor:
        """Memory for a copy of some rows. Unless this rank is ``alone`` in that, all of the host need as much."""
        size = shape[0] * shape[1] * dtype.itemsize
        is_shared = device.type == "cpu" and self.state is not TableState.PENDING
        copies = self.control.ranks_on_host if is_shared and not alone else 1
        free = available_bytes(device) if size > _UNCHECKED_BYTES else None
        if free is not None and size * copies > free:
            for_each = f" on each of the host's {copies} ranks" if copies > 1 else ""
            raise MemoryError(
                f"{use} needs {shape[0]:,} x {shape[1]} numbers of '{self.name}' at once, which is {format_bytes(size)}"
                f"{for_each}, and {format_bytes(free)} is available on {device}. The table was not changed.\n{remedy}"
            )
        if remedy is _CHEAPER:
            self.warn_of_large_read(use, size)
        with torch.inference_mode(False):
            return torch.empty(*shape, dtype=dtype, device=device)

    def warn_of_large_read(self, use: str, size: int) -> None:
        if size > _LARGE_READ_BYTES and not self._has_warned and self.gradient and self.gradient.is_wanted():
            self._has_warned = True
            warn.on_first_rank(f"{use} reads {format_bytes(size)} of '{self.name}' in training. {_CHEAPER}")

    def _no_rows_yet(self) -> RuntimeError:
        return RuntimeError(f"'{self.name}' has no rows while the run is set up. Use it in `on_fit_start` or later.")

    def _rows_at_home(self) -> Tensor:
        """The rows, in the user's own tensor if that still exists."""
        rows = self.rows
        home, self._home = self._home, None
        if home is None:
            return rows
        storage = home.storage()
        if storage is None:
            return rows
        with torch.inference_mode(False):
            original = rows.new_empty(0).set_(storage, home.offset, rows.shape, rows.stride())
        if original.data_ptr() == rows.data_ptr():
            return rows
        if not torch.equal(original, rows):  # a frozen one may be read-only
            original.copy_(rows)
        return original
