"""Update tables and shared parameters: by one kernel for a group where we know the formula, else by their own step."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.kernels.arguments import Formula, Rates
from lightning_sharedemb.optim import gaps
from lightning_sharedemb.optim.formulas import (
    Fused,
    Settings,
    fused_step,
    known_class,
    name_of,
    needs_every_row,
    own_step,
    sign_of,
)
from lightning_sharedemb.optim.managed import ManagedOptimizer, ManagedTable
from lightning_sharedemb.optim.probe import watched
from lightning_sharedemb.optim.snapshot import Snapshot
from lightning_sharedemb.optim.state import column
from lightning_sharedemb.optim.whole_state import WholeState
from lightning_sharedemb.store.precision import store_update
from lightning_sharedemb.store.store import Column, Rule, TableUpdate
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.table import Table


class PreparedTable:
    """A table's state as its store takes it. Checking it takes longer than the rest of a step's Python for the table.

    So it serves until the user, or the loading of a checkpoint, puts other tensors there.
    """

    def __init__(self, table: Table, state: WholeState, step: Fused) -> None:
        self.table = table
        self.formula = step.formula
        shape = () if step.formula is Formula.ROWWISE_ADAGRAD else (table.width,)
        self.columns = tuple([column(state, name, table, shape, step.first_value) for name in step.columns])
        self._is_counted = step.count_type is not None
        self._count: np.ndarray | None = None
        names = list(step.columns)
        if step.count_type is Tensor:  # NumPy changes one number several times as fast
            self._count = np.array(float(state.get("step", 0)), np.float32)
            state["step"] = torch.from_numpy(self._count)
            names.append("step")
        self._state = state
        self._entries = [(name, state[name], _memory_of(state[name])) for name in names]

    def is_current(self, state: object, step: Fused) -> bool:
        if state is not self._state or step.formula is not self.formula:
            return False
        for name, value, memory in self._entries:
            if (memory and value.data_ptr() != memory) or self._state.raw(name) is not value:
                return False
        return True

    def count(self, change: int) -> float:
        """Change the state's count of steps, and return it."""
        if self._count is not None:
            count = self._count.item() + change
            self._count[()] = count
            return count
        if not self._is_counted:
            return 1
        count = int(self._state.raw("step") or 0) + change
        self._state.set_raw("step", count)
        return count


class Update:
    """One update of tables and shared parameters.

    :meth:`add` prepares the steps of any number of optimizers, and :meth:`launch` changes the rows.
    """

    def __init__(self, prepared: dict[Table, PreparedTable]) -> None:
        """``prepared`` lasts from one update to the next."""
        self._prepared = prepared
        self._steps: list[tuple[PreparedTable, Rates, bool]] = []
        """With whether every row moves."""
        self._own_steps: list[Callable[[], None]] = []
        self._passed: list[Table] = []
        """Those that are not frozen, and have no gradient."""
        self._narrow: dict[TableGroup, None] = {}
        """The groups whose 16-bit rows change."""

    def add(self, managed: ManagedOptimizer, settings: dict[int, Settings]) -> None:
        """Step whatever the optimizer manages and has a gradient, with the ``settings`` of each parameter group."""
        optimizer = managed.optimizer
        fused: dict[tuple[int, bool, torch.dtype], tuple[Fused | None, bool]] = {}
        rates: dict[tuple[int, float], Rates] = {}
        snapshot = managed.take_snapshot()
        for each in managed.tables:
            weight, index, table = each.weight, each.group_index, each.table
            if not table.has_gradient:
                with torch_compat.without_subclass_dispatch():
                    if weight.requires_grad:
                        self._passed.append(table)
                continue
            table.count_change()
            group = table.group
            if table.precision:
                self._narrow[group] = None
            if (key := (index, is_dense := _counts_as_dense(table), group.store.dtype)) not in fused:
                some = settings[index]
                step = fused_step(optimizer, some, is_dense, group.store.dtype)
                fused[key] = step, is_dense and needs_every_row(optimizer, some)
            step, every_row = fused[key]
            if step is None:
                table.check_own_step(name_of(optimizer, settings[index]))
                table.group.errors.raise_reported()  # only a store's update holds back after an error
                own = partial(_own_step, managed, each, settings[index])
                self._own_steps.append(partial(_step_from, snapshot, optimizer.param_groups[index], own))
                continue
            prepared = self._prepared.get(table)
            if prepared is None or not prepared.is_current(optimizer.state[weight], step):
                with each.plain_state(optimizer) as state:
                    prepared = PreparedTable(table, state, step)
                self._prepared[table] = prepared
            count = prepared.count(+1)
            if (index, count) not in rates:
                rates[index, count] = step.rates(count)
            self._steps.append((prepared, rates[index, count], every_row))
        for parameter, index in managed.shared:
            if parameter.grad is not None:
                own = partial(own_step, optimizer, settings[index], parameter, parameter.detach(), parameter.grad)
                _step_from(snapshot, optimizer.param_groups[index], own)

    def launch(self) -> None:
        for table in self._passed:
            table.pass_step()
        for step in self._own_steps:
            step()
        alike: dict[tuple[TableGroup, Formula, bool], dict[int, TableUpdate]] = defaultdict(dict)
        for prepared, rates, every_row in self._steps:
            table = prepared.table
            salt = table.precision.count_update() if table.precision else None
            update = TableUpdate(table.number, prepared.columns, rates, salt)
            alike[table.group, prepared.formula, every_row][table.number] = update
        for (group, formula, every_row), updates in alike.items():
            assert group.gradient is not None
            for tables, addresses, sums, has_every_row in group.gradient.for_update(updates):
                own = [updates[table] for table in sorted(tables)]
                rule = Rule(formula, own, group.errors.record, group.overflow, every_row and not has_every_row)
                group.store.update(addresses, sums, rule)

    def undo_counts(self) -> None:
        """For when the kernels turn out to have done nothing."""
        for prepared, *_ in self._steps:
            prepared.count(-1)
            if prepared.table.precision:
                prepared.table.precision.take_back_update()

    def refuse_overflow(self) -> None:
        """Call it once the ranks' commitment to the update has ended."""
        for group in self._narrow:
            group.refuse_overflow()


def moves_every_row(optimizer: Optimizer, each: ManagedTable, settings: Settings) -> bool:
    """Whether the step at hand also goes through the rows that have no gradient."""
    return each.state.takes_dense and _counts_as_dense(each.table) and needs_every_row(optimizer, settings)


def _memory_of(column: Column) -> int:
    """A tensor can be given other memory. Other columns have none to check."""
    return column.data_ptr() if isinstance(column, Tensor) else 0


def _counts_as_dense(table: Table) -> bool:
    """Whether the step must be that of a dense gradient, which may move the rows that were not touched too."""
    return not table.lazy or ((gradient := table.gradient) is not None and gradient.is_dense(table.number))


def _step_from(snapshot: Snapshot | None, parameter_group: Settings, step: Callable[[], Settings]) -> None:
    """One more call of an optimizer's step, which finds it as the first did. The group takes the changed settings."""
    with snapshot.rewound() if snapshot else nullcontext():
        changed = step()
    parameter_group.update(changed)


def _own_step(managed: ManagedOptimizer, managed_table: ManagedTable, settings: Settings) -> Settings:
    """16-bit rows step in a copy that has the table's dtype."""
    table = managed_table.table
    group, number = table.group, table.number
    with group.store.editing(number) as shard:
        values = shard.to(group.store.dtype, copy=True) if table.precision else shard
        with managed_table.plain_state(managed.optimizer):
            changed = _step_rows(managed, managed_table, settings, values)
        if table.precision and store_update(shard, values, table.local_rows, table.precision.count_update()):
            group.overflow.fill_(group.store.addresses.starts[number])
    return changed


def _dense(table: Table, shard: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """The check at set-up has not counted it, if weight decay or a dense use of the weight has begun since."""
    if table.shows_dense:
        return torch.zeros_like(shard).index_add_(0, rows, values)
    remedy = "With sparse=True, and lookups alone, a step changes only the rows in use and needs no such gradient."
    room = table.room_for("A step on every row", shard.shape, shard.dtype, shard.device, remedy)
    return room.zero_().index_add_(0, rows, values)


def _step_rows(managed: ManagedOptimizer, managed_table: ManagedTable, settings: Settings, shard: Tensor) -> Settings:
    optimizer, weight, table = managed.optimizer, managed_table.weight, managed_table.table
    assert table.gradient is not None
    state = optimizer.state[weight]
    rows, values = table.gradient.of(table.number).own()
    if not table.sparse or moves_every_row(optimizer, managed_table, settings):
        state.update({name: value.to_dense() for name, value in state.items() if getattr(value, "is_sparse", False)})
        grad = values if rows is None else _dense(table, shard, rows, values)
        takes_gaps = known_class(optimizer) and not settings.get("fused")
        with watched(optimizer, table), nullcontext(shard) if takes_gaps else gaps.closed(shard) as stepped:
            return own_step(optimizer, settings, weight, stepped, grad)
    if rows is None:
        rows = torch.arange(len(values), device=values.device)
    if known_class(optimizer) is SGD and settings["weight_decay"]:  # which torch refuses on sparse gradients
        values = values + sign_of(settings) * settings["weight_decay"] * shard[rows]
        settings = {**settings, "weight_decay": 0}
    grad = torch.sparse_coo_tensor(rows[None], values, shard.shape, check_invariants=False).coalesce()
    if known_class(optimizer) is SGD and not state.get("momentum_buffer", grad).is_sparse:
        grad = grad.to_dense()  # after a dense step, since torch adds no dense tensor to a sparse one
    with nullcontext() if shard.is_contiguous() else gaps.SparseByRows(), watched(optimizer, table):
        changed = own_step(optimizer, settings, weight, shard, grad)
    state = optimizer.state[weight]
    state.update({name: value.coalesce() for name, value in state.items() if getattr(value, "is_sparse", False)})
    return changed
