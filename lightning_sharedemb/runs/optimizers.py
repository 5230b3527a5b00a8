"""Decide what each of a run's optimizers steps, and keep its state where it is stepped."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.optim.formulas import Settings, describe, fused_step, settings_of
from lightning_sharedemb.optim.managed import ManagedOptimizer, ManagedTable, assign
from lightning_sharedemb.optim.probe import state_per_row
from lightning_sharedemb.optim.state import localize
from lightning_sharedemb.optim.whole_state import WholeState
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.runs.plan import UpdatePlan
from lightning_sharedemb.runs.tables import Tables
from lightning_sharedemb.sync.dense import DenseGradients
from lightning_sharedemb.sync.values import equalize
from lightning_sharedemb.transport import fsdp

Users = Mapping[Tensor, Sequence[Ranks]]
"""For each parameter, the ranks of each model that holds it."""


class RunOptimizers:
    """The users' own objects, each with the tables and shared parameters that the run steps on its behalf."""

    def __init__(self, tables: Tables, dense: DenseGradients, move: Callable[[Optimizer, torch.device], None]) -> None:
        """``move`` takes an optimizer's state to a device."""
        self.managed: list[ManagedOptimizer] = []
        self._control = tables.transport.control
        self._tables = tables
        self._dense = dense
        self._move = move
        self._assigned: list[list[int]] = []

    def find(self, optimizer: Optimizer) -> ManagedOptimizer | None:
        for managed in self.managed:
            if managed.optimizer is optimizer:
                return managed
        return None

    def assign(self, names: Mapping[Tensor, str], users: Users) -> set[Tensor]:
        """Every rank calls it, whenever ``managed`` or their groups change. Returns what several models hold."""
        shared = {parameter for parameter, models in users.items() if len(models) > 1}
        for managed in self.managed:
            if managed.shards_its_state:
                self._check_sharding_optimizer(managed, names, shared)
        assign(self.managed, self._tables.by_weight, names, shared, self._control.everyone)
        for managed in self.managed:
            self._track_new_parameters(managed, users)
            if managed.manages_any or any(map(fsdp.holds, managed.parameters())):
                torch_compat.leave_unscaling_to_scaler(managed.optimizer)
            if managed.belongs_to_table or self._control.rank not in managed.ranks:
                torch_compat.mark_stepped(managed.optimizer)
        self._assigned = self._parameter_ids()
        return shared

    def have_changed(self) -> bool:
        """Whether a parameter has come or gone since :meth:`assign`."""
        return self._parameter_ids() != self._assigned

    def updates(self) -> dict[Tensor, UpdatePlan]:
        """For the plan: how each embedding is stepped, by the first optimizer that holds it."""
        found: dict[Tensor, UpdatePlan] = {}
        replicated = {each.weight: each for each in self._tables.embeddings if each.why_whole}
        for managed in self.managed:
            settings = managed.settings()
            for each in managed.tables:
                found.setdefault(each.weight, _update_plan(managed, each, settings[each.group_index]))
            for group in managed.optimizer.param_groups:
                numbers = cache(partial(state_per_row, managed.optimizer, settings_of(group)))
                for weight in (parameter for parameter in group["params"] if parameter in replicated):
                    per_row = numbers(weight.shape[1], replicated[weight].sparse)
                    found.setdefault(weight, UpdatePlan(type(managed.optimizer).__name__, managed.model, per_row))
        return found

    def place_state(self) -> None:
        """Once shards exist: keep on this rank only the optimizer state that it steps, on the right device."""
        for managed in self.managed:
            state = managed.optimizer.state
            of_tables = [state.pop(table.weight, {}) for table in managed.tables]
            for parameter in managed.parameters():
                if not self._dense.is_held_here(parameter):
                    state.pop(parameter, None)
            self._move(managed.optimizer, self._tables.transport.device)
            for table, own in zip(managed.tables, of_tables):
                if own:
                    state[table.weight] = own
                    localize(managed.optimizer, table)

    def _parameter_ids(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for managed in self.managed for group in managed.optimizer.param_groups]

    def _track_new_parameters(self, managed: ManagedOptimizer, users: Users) -> None:
        new = [p for p in managed.parameters() if p not in self._tables.by_weight and p not in self._dense.holders]
        new = [parameter for parameter in new if not fsdp.holds(parameter)]
        for parameter in new:
            if fsdp.is_freed_copy(parameter):
                raise ValueError(
                    f"This {type(managed.optimizer).__name__} holds FSDP's passing copy of a parameter, which a forward"
                    " pass had left in the model. Build it before the first one, or after `reshard()` of each layer."
                )
            self._dense.track(parameter, users.get(parameter) or [managed.ranks])
        if new and self._control.rank in managed.ranks:
            values = [parameter.data for parameter in new]  # A graph that has used them stays valid.
            equalize(self._control, Point.WEIGHTS, values, managed.ranks[0], managed.ranks)

    def _check_sharding_optimizer(
        self, managed: ManagedOptimizer, names: Mapping[Tensor, str], shared: set[Tensor]
    ) -> None:
        kind = type(managed.optimizer).__name__
        if managed.ranks != self._control.everyone:
            raise ValueError(f"{kind} needs every rank, so `placement` cannot run its model on some. Use a plain one.")
        for parameter in managed.parameters():
            if parameter in self._tables.by_weight or parameter in shared:
                raise ValueError(
                    f"{kind} would step '{names[parameter]}' on one rank, but it is sharded or belongs to several"
                    " models. Leave it out of that optimizer. A table can have its own, with `optimizer=`."
                )


def _update_plan(managed: ManagedOptimizer, each: ManagedTable, settings: Settings) -> UpdatePlan:
    is_dense = each.steps_densely(managed.optimizer, settings)
    has_formula = fused_step(managed.optimizer, settings, is_dense, each.weight.dtype) is not None
    return UpdatePlan(
        how=describe(managed.optimizer, settings, is_dense, has_formula),
        model=managed.model,
        state_per_row=each.state.numbers_per_row(each.table.width),
        is_fused=has_formula,
        is_dense=is_dense and each.weight.requires_grad,
        has_state=isinstance(managed.optimizer.state.get(each.weight), WholeState),
    )
