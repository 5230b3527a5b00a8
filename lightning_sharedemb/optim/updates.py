"""Update tables and shared parameters: by one kernel for a group where we know the formula, else by their own step."""

from typing import Any

import torch
from torch.optim import SGD

from lightning_sharedemb.embedding.group import TableGroup
from lightning_sharedemb.kernels.arguments import Formula, Rates, Target
from lightning_sharedemb.optim.formulas import Fused, Settings, fused_step, known_class, own_step, sign_of
from lightning_sharedemb.optim.managed import ManagedOptimizer, ManagedTable
from lightning_sharedemb.optim.state import State, column, localize


class Update:
    """One update, by any number of optimizers. :meth:`add` gathers the fused steps, and :meth:`launch` runs them."""

    def __init__(self) -> None:
        self._targets: dict[tuple[TableGroup, Formula], list[Target]] = {}
        self._counts_before: list[tuple[State, Any]] = []

    def add(self, managed: ManagedOptimizer, settings: dict[int, Settings]) -> None:
        """Step whatever the optimizer manages and has a gradient, with the ``settings`` of each parameter group."""
        optimizer = managed.optimizer
        fused = {index: fused_step(optimizer, some) for index, some in settings.items()}
        rates: dict[tuple[int, float], Rates] = {}
        for table in managed.tables:
            if not table.has_gradient:
                continue
            index = table.group_index
            step = fused[index]
            if step is None or not table.table.sparse:
                optimizer.param_groups[index].update(_own_step(managed, table, settings[index]))
                continue
            state = optimizer.state[table.weight]
            count = self._count_step(state, step)
            if (index, count) not in rates:
                rates[index, count] = step.rates(count)
            self._add_target(table, state, step, rates[index, count])
        for parameter, index in managed.shared:
            if parameter.grad is not None:
                changed = own_step(optimizer, settings[index], parameter, parameter.detach(), parameter.grad)
                optimizer.param_groups[index].update(changed)

    def launch(self) -> None:
        for (group, formula), targets in self._targets.items():
            assert group.gradient is not None
            targets.sort(key=_first_address)
            group.store.update(formula, *group.gradient.joined(), targets, group.errors.record)
        self._targets = {}

    def undo_counts(self) -> None:
        """For when the kernels turn out to have done nothing."""
        for state, count in self._counts_before:
            state["step"] = count

    def _count_step(self, state: State, step: Fused) -> float:
        if step.step_type is None:
            return 1
        before = state["step"] if "step" in state else step.step_type(0)
        count = float(before) + 1
        state["step"] = step.step_type(count)
        self._counts_before.append((state, before))
        return count

    def _add_target(self, managed: ManagedTable, state: State, step: Fused, rates: Rates) -> None:
        group, number, _, shard = managed.table.seated()
        shape = shard.shape[:1] if step.formula is Formula.ROWWISE_ADAGRAD else shard.shape
        columns = tuple([column(state, name, managed, shape, step.first_value) for name in step.columns])
        targets = self._targets.setdefault((group, step.formula), [])
        if shape[0]:
            targets.append(Target(group.first_addresses[number], shard, columns, rates))


def _first_address(target: Target) -> int:
    return target.first


def _own_step(managed: ManagedOptimizer, managed_table: ManagedTable, settings: Settings) -> Settings:
    optimizer, weight, table = managed.optimizer, managed_table.weight, managed_table.table
    group, number, *_ = table.seated()
    assert group.gradient is not None
    group.errors.raise_noted()  # only our kernels hold back after an error
    shard, state = table.rows, optimizer.state[weight]
    if any(managed_table.state.is_column(name, value) and len(value) != len(shard) for name, value in state.items()):
        localize(state, managed_table)  # the user has loaded whole state
    if not table.sparse:
        return own_step(optimizer, settings, weight, shard, group.gradient.values(number))
    rows, values = group.gradient.touched(number)
    if known_class(optimizer) is SGD and (decay := settings["weight_decay"]):  # which torch refuses on sparse gradients
        values = values + sign_of(settings) * decay * shard[rows]
        settings = {**settings, "weight_decay": 0}
    grad = torch.sparse_coo_tensor(rows[None], values, shard.shape, check_invariants=False).coalesce()
    changed = own_step(optimizer, settings, weight, shard, grad)
    state = optimizer.state[weight]
    state.update({name: value.coalesce() for name, value in state.items() if getattr(value, "is_sparse", False)})
    return changed
