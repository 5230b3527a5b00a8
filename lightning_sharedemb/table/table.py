"""A table whose rows are not in one ordinary tensor: not made yet, or sharded over the ranks."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb.base import warn
from lightning_sharedemb.base.memory import format_bytes
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.first_values import ShardFiller, Values
from lightning_sharedemb.store.initializer import Initializer
from lightning_sharedemb.store.precision import Precision
from lightning_sharedemb.store.spec import TableSpec
from lightning_sharedemb.store.store import Store
from lightning_sharedemb.table.gradient import GroupGradient
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.limit import Renormalized
from lightning_sharedemb.table.mirror import Mirror
from lightning_sharedemb.table.origin import Home, Origin
from lightning_sharedemb.transport.copies import room_for_copy
from lightning_sharedemb.transport.row_map import RowMap
from lightning_sharedemb.transport.tensors import broadcast
from lightning_sharedemb.transport.transport import Transport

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


class Table:
    """The logical table, which lasts from run to run. Its rows are the ``first_values``, or else in a group's store."""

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
        self.acts_as_dense = False
        """Whether the result must be that of a dense gradient, also where the gradient is kept sparse."""
        self.precision: Precision | None = None
        """If a run stores its rows in 16 bits."""
        self.control = Control()
        self.row_map = RowMap(count)
        self.last_group: TableGroup | None = None
        """That of this run once it has allocated, and else that of the last one which has left rows here."""
        self.number = 0
        """Its place in that group."""
        self.renormalized: Renormalized | None = None
        """What this rank has looked up with ``max_norm``, until the owners have shrunk those rows."""
        self.stays_sharded = False
        """Whether plain modules keep it sharded after a run, because it never was whole."""
        self.grown_from: int | None = None
        """The rows of the smaller table that it has been loaded from in this run."""
        self.version = 0
        """How often the sharded rows have been changed."""
        self.mirrors: dict[Hashable, Mirror] = {}
        """Of its rows and its optimizer state, in each dtype and on each device that somebody has wanted."""
        self.columns_made = 0
        """It numbers the columns of its optimizer state, alike on all ranks."""
        self.is_restoring = False
        """Whether first values come from the Trainer's checkpoint, which nobody changes, so that they need no copy."""
        self.assignments = 0
        """How often ``weight.data`` has been assigned."""
        self.assigned: Callable[[], object] | None = None
        """Gives the table or the storage that it was last assigned from, while torch would still share that memory."""
        self.lookups: dict[Hashable, Any] = {}
        """A ``BoundLookup`` for each way in which this run has looked it up, until its weight changes in any way."""
        self.anchor: Tensor | None = None
        """It stands for the table in a compiled graph, once a run has given it rows."""
        self.anchor_accumulator: torch.autograd.graph.Node | None = None
        self.has_had_hooks = False
        """Whether its weight has been given a gradient hook. ``torch.compile`` would not notice a new one there."""
        self._has_warned = False
        self._home: Home | None = None

    # Into a run, in this order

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
        self.is_restoring = True
        self.drop_mirrors()

    def start_with(self, saved: Tensor) -> None:
        """Take the rows of a smaller table. Unless its first values are still to be drawn, the caller writes them."""
        self.grown_from = len(saved)
        if isinstance(self.first_values, Initializer):
            self.first_values = replace(self.first_values, saved_rows=self._to_keep(saved))

    def spec(self, dtype: torch.dtype) -> TableSpec:
        """If its weight has that ``dtype``."""
        storage_dtype = None if self.precision is None else self.precision.dtype
        return TableSpec(self.name, self.row_map, self.width, dtype, storage_dtype, self.sparse)

    def agree_on_origin(self, source: int) -> Origin:
        """Its origin and its rounding, as the rank ``source`` has them. Every rank calls it."""
        precision = self.precision
        own = self._origin(), precision and (precision.seed, precision.updates)
        origins, roundings = zip(*self.control.gather(Point.FIRST_VALUES.of(repr(self.name)), own))
        if precision is not None:
            precision.continue_from(*roundings[source])
        return self._agreed(origins[source], origins)

    def movable_values(self, transport: Transport, dtype: torch.dtype) -> Tensor | None:
        """On a lone rank, the table's own tensor if it lies where the store will, which then takes its place."""
        values = self.first_values
        if not transport.is_local or not isinstance(values, Values) or values.on_every_rank:
            return None
        tensor = values.tensor
        in_place = tensor.device == transport.device == transport.storage_device
        if in_place and tensor.dtype == (self.spec(dtype).storage_dtype or dtype) and tensor.is_contiguous():
            return tensor
        return None

    def bytes_on(self, device: torch.device) -> int:
        """What its rows take there before they move into the run's store."""
        values = self.first_values
        if isinstance(values, Values):
            is_there = type(values.tensor) is Tensor and values.tensor.device == device
            return values.tensor.untyped_storage().nbytes() if is_there else 0
        is_there = self.count > 0 and self.last_group is not None and self.last_group.store.device == device
        return self.rows.nbytes if is_there else 0

    def move_into(self, group: TableGroup, number: int, origin: Origin) -> None:
        """Fill its place in the group's store. Every rank calls it.

        If the user still holds the tensor that the rows have moved from, they return to it after the run.
        """
        store, control, values = group.store, self.control, self.first_values
        with store.editing(number) as shard:
            filler = ShardFiller(shard, store.specs[number], store.transport)
            if origin.values_on_every_rank or (origin.has_values and control.size == 1):
                assert isinstance(values, Values)
                filler.copy(self.share_of(values.tensor))
            elif origin.has_values:
                filler.scatter(values.tensor if control.rank == origin.rank and isinstance(values, Values) else None)
            elif origin.has_shard:
                filler.copy(self.rows)
            else:
                assert isinstance(values, Initializer) and origin.seed is not None
                filler.draw(replace(values, seed=origin.seed))
        control.barrier(Point.FIRST_VALUES.of(repr(self.name)))
        if (moved := self.movable_values(store.transport, store.dtype)) is not None:
            self._home = Home(moved)
        self.become_sharded(group, number)

    def become_sharded(self, group: TableGroup, number: int) -> None:
        self.last_group, self.number = group, number
        self.first_values = None
        self.state = TableState.SHARDED
        self.drop_mirrors()  # of its first values, which may have changed since

    # Out of a run

    def release(self) -> Tensor | None:
        """End the run. Returns all rows, if this process has them. Those in 16 bits stay, since more may not fit."""
        self.state = TableState.PENDING if self.last_group is None else TableState.KEPT
        self.renormalized = None
        self.lookups = {}
        self.drop_mirrors()
        if self.precision is not None:
            return None
        if isinstance(self.first_values, Values):  # the run ended before it allocated
            return self.first_values.tensor if type(self.first_values.tensor) is Tensor else None
        if self.last_group is not None and self.control.size == 1:
            home, self._home = self._home, None
            return self.rows if home is None else home.take_back(self.rows)
        return None

    def leave_lone_store(self) -> None:
        """Rows that a lone rank has kept become first values, which any ranks can start from."""
        if self.state is TableState.KEPT and self.control.size == 1:
            self.first_values = Values(self.rows)
            self.last_group = None
            self.state = TableState.PENDING

    def drop_rows(self) -> None:
        """The weight has become an ordinary parameter. Optimizer state may still follow the row map."""
        self.last_group = self.first_values = None
        self.drop_mirrors()
        self.state = TableState.PENDING

    # Its shard

    @property
    def in_run(self) -> bool:
        return self.state is TableState.CLAIMED or self.state is TableState.SHARDED

    @property
    def group(self) -> TableGroup:
        if self.last_group is None:
            raise self._no_rows_yet()
        return self.last_group

    @property
    def store(self) -> Store:
        return self.group.store

    @property
    def gradient(self) -> GroupGradient | None:
        """That of the table's group, while a run can train it."""
        return None if self.last_group is None else self.last_group.gradient

    @property
    def has_gradient(self) -> bool:
        """Whether one has arrived at the owners of the rows."""
        group = self.last_group
        return group is not None and group.gradient is not None and group.gradient.has_arrived(self.number)

    @property
    def has_gradient_values(self) -> bool:
        """Whether a backward pass has given it a gradient, which has been neither cleared nor zeroed."""
        return self.gradient is not None and self.gradient.has_values(self.number)

    @property
    def local_rows(self) -> range:
        """The ids that this rank holds."""
        return self.row_map.ids_of(self.control.rank)

    @property
    def rows(self) -> Tensor:
        """This rank's rows as they are stored, only to be read."""
        return self.store.shard(self.number, self.control.rank)

    def total_rows(self) -> int:
        """On all ranks. As with a lookup, no other rank has to make the same call."""
        return self.count

    def share_of(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that has an entry for each id."""
        return self.row_map.share(self.control.rank, whole)

    @contextmanager
    def changing(self, change: str) -> Iterator[Tensor]:
        """Every rank changes its shard in the block, and no rank reads it. All must describe the ``change`` alike."""
        group = self.group
        control, transport, gradient = group.control, group.transport, group.gradient
        where = Point.WRITE.of(repr(self.name))
        is_scored = gradient is not None and self.number in gradient.outgoing.scored_tables()
        with control.uninterrupted():
            changes, is_scored = transport.fence(where, ({change: -control.rank}, is_scored))
            refuse_different_writes(repr(self.name), changes)
            if is_scored and gradient is not None:
                gradient.resolve_scorings(self.number)
                transport.fence(where)
            self.count_change()
            with transport.changing():
                with group.store.editing(self.number) as shard:
                    yield shard
                transport.fence(where)

    def count_change(self) -> None:
        self.version += 1
        if self.mirrors:
            self.drop_mirrors()

    def drop_mirrors(self) -> None:
        for mirror in self.mirrors.values():
            mirror.drop()

    # The whole table

    def start_from_whole(self, values: Tensor) -> None:
        """While a run is set up: take the whole table's values, which every rank passes."""
        self.first_values = Values(self._to_keep(values).expand(self.count, self.width), on_every_rank=True)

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
        self.first_values = Values(whole, on_every_rank=True)
        return whole

    def room_for(
        self, use: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device, remedy: str = _CHEAPER
    ) -> Tensor:
        """Memory for a copy of some rows. In a run, every rank of the host needs as much."""
        ranks = 1 if self.state is TableState.PENDING else self.control.ranks_on_host
        room = room_for_copy(use, self.name, shape, torch.empty(0, dtype=dtype, device=device), ranks, remedy)
        if remedy is _CHEAPER:
            self.warn_of_large_read(use, room.nbytes)
        return room

    def warn_of_large_read(self, use: str, size: int) -> None:
        if size > _LARGE_READ_BYTES and not self._has_warned and self.gradient and self.gradient.is_wanted():
            self._has_warned = True
            warn.on_first_rank(f"{use} reads {format_bytes(size)} of '{self.name}' in training. {_CHEAPER}")

    # What another kind of table says otherwise

    def pass_step(self) -> None:
        """Its optimizer has stepped, and no rank had a gradient for it."""
        self.store.pass_step(self.number, self.group.errors.record)

    def check_own_step(self, optimizer: str) -> None:
        """Raise if an optimizer that no kernel stands in for cannot run its own step on the shard."""

    def cannot_train(self) -> Exception:
        """For a backward pass outside a run."""
        if self.precision is not None:
            return RuntimeError(
                f"'{self.name}' keeps the 16-bit rows of its storage_dtype, so only a Trainer with"
                " SharedEmbeddingStrategy, or a Fabric with it, can train it. For an ordinary copy, use `to_plain`."
            )
        return RuntimeError(f"'{self.name}' is sharded, so only a run can train it. For a copy, use `to_plain`.")

    def cannot_trace(self) -> Exception:
        return RuntimeError(f"'{self.name}' is sharded, so it cannot be traced. Trace `to_plain(model)`.")

    def _to_keep(self, values: Tensor) -> Tensor:
        if self.is_restoring:
            return values.detach()
        if values.dim() < 2:
            return values.detach().clone()
        remedy = "Write to it in `on_fit_start` or later, when it is sharded."
        room = self.room_for("Writing, during set-up,", values.shape, values.dtype, values.device, remedy)
        return room.copy_(values.detach())

    def _origin(self) -> Origin:
        return Origin.of(self.first_values, self.control.rank, has_shard=self.last_group is not None)

    def _agreed(self, origin: Origin, origins: Sequence[Origin]) -> Origin:
        return origin.agreed_with(origins, self.name)

    def _no_rows_yet(self) -> RuntimeError:
        return RuntimeError(f"'{self.name}' has no rows while the run is set up. Use it in `on_fit_start` or later.")


def refuse_different_writes(what: str, changes: Mapping[str, int]) -> None:
    """Each rank has brought ``{change: -rank}`` to a meeting, which keeps the lowest rank of each description."""
    if len(changes) > 1:
        first, second, *_ = sorted(changes, key=changes.__getitem__, reverse=True)
        raise RuntimeError(
            f"The ranks make different writes to {what}: rank 0 has {first}, and rank"
            f" {-changes[second]} has {second}. The table was not changed.\nMake the same write on every rank."
            " If the ids or values come from a batch, first gather them from all ranks. If they are random,"
            " call `seed_everything`, or broadcast them."
        )
