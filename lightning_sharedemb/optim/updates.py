"""Update tables and shared parameters: by one kernel for a group where we know the formula, else by their own step."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.kernels.arguments import Formula, Rates, Rounding, Target
from lightning_sharedemb.optim.formulas import (
    Fused,
    Settings,
    fused_step,
    is_lazy,
    known_class,
    needs_every_row,
    own_step,
    sign_of,
)
from lightning_sharedemb.optim.keyed import KeyedUpdate, fused_or_refused
from lightning_sharedemb.optim.managed import ManagedOptimizer, ManagedTable
from lightning_sharedemb.optim.probe import watched
from lightning_sharedemb.optim.snapshot import Snapshot
from lightning_sharedemb.optim.state import State, column, localize
from lightning_sharedemb.store.precision import store_update
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.keyed.table import KeyedTable
from lightning_sharedemb.table.table import Table


class _PreparedTable:
    """A table's state as a kernel takes it. Checking it takes longer than the rest of a step's Python for the table.

    So it serves until the user, or the loading of a checkpoint, puts other tensors there.
    """

    def __init__(self, managed: ManagedTable, state: State, step: Fused) -> None:
        seat = managed.table.seated()
        shard = seat.shard
        self.group = seat.group
        self.table = managed.table
        self.formula = step.formula
        shape = shard.shape[:1] if step.formula is Formula.ROWWISE_ADAGRAD else shard.shape
        columns = tuple([column(state, name, managed, shape, step.first_value).detach() for name in step.columns])
        self.target = Target(self.group.first_addresses[seat.number], shard, columns)
        self._count: np.ndarray | None = None
        names = list(step.columns)
        if step.count_type is Tensor:  # NumPy changes one number several times as fast
            self._count = np.array(float(state.get("step", 0)), np.float32)
            state["step"] = torch.from_numpy(self._count)
            names.append("step")
        self._state = state
        self._entries: list[tuple[str, Tensor, int]] = [(name, state[name], state[name].data_ptr()) for name in names]

    def is_current(self, state: State, step: Fused) -> bool:
        if state is not self._state or step.formula is not self.formula:
            return False
        with torch_compat.without_subclass_dispatch():
            for name, tensor, memory in self._entries:
                if tensor.data_ptr() != memory or state.get(name) is not tensor:
                    return False
        return True

    def count(self, change: int) -> float:
        """Change the state's count of steps, and return it."""
        if self._count is not None:
            count = self._count.item() + change
            self._count[()] = count
            return count
        if self.formula is Formula.SGD:
            return 1
        count = int(self._state.get("step", 0)) + change
        self._state["step"] = count
        return count


class Updater:
    """Updates tables and shared parameters.

    :meth:`add` prepares the steps of any number of optimizers, and :meth:`launch` changes the rows.
    """

    def __init__(self) -> None:
        self._prepared: dict[Table, _PreparedTable] = {}
        self._steps: list[tuple[_PreparedTable, Rates]] = []
        self._own_steps: list[Callable[[], None]] = []
        self._keyed: list[KeyedUpdate] = []

    def add(self, managed: ManagedOptimizer, settings: dict[int, Settings]) -> None:
        """Step whatever the optimizer manages and has a gradient, with the ``settings`` of each parameter group."""
        optimizer = managed.optimizer
        fused = {index: fused_step(optimizer, some) for index, some in settings.items()}
        lazy = {index: is_lazy(optimizer, some) for index, some in settings.items()}
        rates: dict[tuple[int, float], Rates] = {}
        snapshot = managed.take_snapshot()
        for each in managed.tables:
            weight, index, table, _ = each
            if isinstance(table, KeyedTable):
                if weight.requires_grad or table.has_gradient:  # the keys of a frozen table do not age
                    formula = fused_or_refused(optimizer, settings[index], table)
                    self._keyed.append(KeyedUpdate(table, optimizer.state[weight], formula))
                continue
            if not table.has_gradient:
                continue
            table.note_change()
            step = fused[index]
            if step is None or _kernel_misses_rows(table, lazy[index]):
                table.seated().group.errors.raise_noted()  # only our kernels hold back after an error
                own = partial(_own_step, managed, each, settings[index])
                self._own_steps.append(partial(_step_from, snapshot, optimizer.param_groups[index], own))
                continue
            state = optimizer.state[weight]
            prepared = self._prepared.get(table)
            if prepared is None or not prepared.is_current(state, step):
                with each.plain_state(optimizer):
                    prepared = _PreparedTable(each, state, step)
                self._prepared[table] = prepared
            count = prepared.count(+1)
            if (index, count) not in rates:
                rates[index, count] = step.rates(count)
            self._steps.append((prepared, rates[index, count]))
        for parameter, index in managed.shared:
            if parameter.grad is not None:
                own = partial(own_step, optimizer, settings[index], parameter, parameter.detach(), parameter.grad)
                _step_from(snapshot, optimizer.param_groups[index], own)

    def launch(self) -> Callable[[], None]:
        """Returns what takes back the counts, for when the kernels turn out to have done nothing."""
        steps, self._steps = self._steps, []
        own_steps, self._own_steps = self._own_steps, []
        keyed, self._keyed = self._keyed, []
        for update in keyed:
            update()
        for own in own_steps:
            own()
        salts = {}
        for prepared, _ in steps:
            if prepared.table.precision:
                salts[prepared.table] = prepared.table.precision.count_update()
        alike: dict[tuple[TableGroup, Formula], list[tuple[_PreparedTable, Rates]]] = defaultdict(list)
        for prepared, rates in sorted(steps, key=lambda step: step[0].target.first):
            if prepared.target.rows.numel():
                alike[prepared.group, prepared.formula].append((prepared, rates))
        for (group, formula), some in alike.items():
            assert group.gradient is not None
            targets = [(prepared.target, rates) for prepared, rates in some]
            rounding = _rounding([prepared.table for prepared, _ in some], salts) if salts else None
            for addresses, grad in group.gradient.for_update():
                group.store.update(formula, addresses, grad, targets, group.errors.record, rounding)

        def undo_counts() -> None:
            for prepared, _ in steps:
                prepared.count(-1)
                if prepared.table.precision:
                    prepared.table.precision.take_back_update()

        return undo_counts


def _rounding(tables: Sequence[Table], salts: Mapping[Table, int]) -> Rounding | None:
    """For some tables of one group."""
    if tables[0] not in salts:
        return None
    first_ids = tuple([table.local_rows.start for table in tables])
    return Rounding(tuple([salts[table] for table in tables]), first_ids, tables[0].control.size)


def _kernel_misses_rows(table: Table, is_lazy: bool) -> bool:
    """A kernel steps only the rows that the gradient lists. Where it lists all, it spares torch's temporary tensors."""
    if table.gradient is not None and table.gradient.has_every_row(table.seated().number):
        return False
    return not table.sparse or (is_lazy and _counts_as_dense(table))


def _counts_as_dense(table: Table) -> bool:
    """Whether the step must be torch's own on a dense gradient, which may move the rows that were not touched too."""
    return not table.lazy or (table.gradient is not None and table.gradient.is_dense(table.seated().number))


def _step_from(snapshot: Snapshot | None, parameter_group: Settings, step: Callable[[], Settings]) -> None:
    """One more call of an optimizer's step, which finds it as the first did. The group takes the changed settings."""
    with snapshot.rewound() if snapshot else nullcontext():
        changed = step()
    parameter_group.update(changed)


def _own_step(managed: ManagedOptimizer, managed_table: ManagedTable, settings: Settings) -> Settings:
    """16-bit rows step in a copy that has the table's dtype."""
    table = managed_table.table
    values = table.rows.to(table.seated().group.store.dtype, copy=True) if table.precision else table.rows
    with managed_table.plain_state(managed.optimizer):
        changed = _step_rows(managed, managed_table, settings, values)
    if table.precision and store_update(table.rows, values, table.local_rows, table.precision.count_update()):
        table.seated().group.store.note_overflow(table.seated().start)
    return changed


def _dense(table: Table, grad: Tensor) -> Tensor:
    """The check at set-up has not counted it, if weight decay or a dense use of the weight has begun since."""
    if not grad.is_sparse or table.shows_dense:
        return grad.to_dense()
    remedy = "With sparse=True, and lookups alone, a step changes only the rows in use and needs no such gradient."
    return table.room_for("A step on every row", grad.shape, grad.dtype, grad.device, remedy).zero_().add_(grad)


def _step_rows(managed: ManagedOptimizer, managed_table: ManagedTable, settings: Settings, shard: Tensor) -> Settings:
    optimizer = managed.optimizer
    weight = managed_table.weight
    table = managed_table.table
    seat = table.seated()
    group, number = seat.group, seat.number
    assert group.gradient is not None
    state = optimizer.state[weight]
    if any(managed_table.state.is_column(name, value) and len(value) != len(shard) for name, value in state.items()):
        localize(state, managed_table)  # the user has loaded whole state
    may_be_dense = managed_table.state.takes_dense and needs_every_row(optimizer, settings)
    if not table.sparse or (may_be_dense and _counts_as_dense(table)):
        state.update({name: value.to_dense() for name, value in state.items() if getattr(value, "is_sparse", False)})
        grad = _dense(table, group.gradient.own(number))
        with watched(optimizer, table):
            return own_step(optimizer, settings, weight, shard, grad)
    rows, values = group.gradient.touched(number)
    if known_class(optimizer) is SGD and settings["weight_decay"]:  # which torch refuses on sparse gradients
        values = values + sign_of(settings) * settings["weight_decay"] * shard[rows]
        settings = {**settings, "weight_decay": 0}
    grad = torch.sparse_coo_tensor(rows[None], values, shard.shape, check_invariants=False).coalesce()
    if known_class(optimizer) is SGD and not state.get("momentum_buffer", grad).is_sparse:
        grad = grad.to_dense()  # after a dense step, since torch adds no dense tensor to a sparse one
    with watched(optimizer, table):
        changed = own_step(optimizer, settings, weight, shard, grad)
    state = optimizer.state[weight]
    state.update({name: value.coalesce() for name, value in state.items() if getattr(value, "is_sparse", False)})
    return changed
