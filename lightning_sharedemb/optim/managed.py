"""Decide which optimizer steps each table, and each parameter that several models hold."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sharedemb.base import warn
from lightning_sharedemb.optim.formulas import (
    PARAMETER_LISTS,
    Settings,
    fused_step,
    known_class,
    name_of,
    needs_every_row,
    settings_of,
)
from lightning_sharedemb.optim.probe import StateLayout, probe, probe_shared
from lightning_sharedemb.optim.snapshot import Snapshot
from lightning_sharedemb.optim.trial import Candidate, toy_shape
from lightning_sharedemb.optim.whole_state import WholeState
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.table.table import Table


@dataclass(eq=False)
class ManagedTable:
    """A table in one of an optimizer's parameter groups."""

    weight: Tensor
    group_index: int
    table: Table
    state: StateLayout
    _shown: WholeState | None = None
    """Other ranks may still be reading it after this one has loaded another."""

    def steps_densely(self, optimizer: Optimizer, settings: Settings) -> bool:
        """Whether its optimizer gets a dense gradient even from a step that has only looked rows up."""
        if not self.table.sparse:
            return True
        return not self.table.lazy and self.state.takes_dense and needs_every_row(optimizer, settings)

    @contextmanager
    def plain_state(self, optimizer: Optimizer) -> Iterator[WholeState]:
        """Its columns are this rank's rows in the block, and after it users see them whole. Every rank calls it."""
        state = optimizer.state[self.weight]
        if not isinstance(state, WholeState):
            state = optimizer.state[self.weight] = WholeState(state)
        state.open()
        try:
            yield state
        finally:
            if (replaced := optimizer.state[self.weight]) is not state:  # by the optimizer's own step
                state.clear()
                state.update(replaced)
                optimizer.state[self.weight] = state
            state.close(self.table, self.state.is_column)
            self._shown = state


class SharedParameter(NamedTuple):
    """A replicated parameter of several models, in one of an optimizer's parameter groups."""

    parameter: Tensor
    group_index: int


class ManagedOptimizer:
    """A user's optimizer, with the tables and shared parameters that the run steps on its behalf.

    Those are stepped whenever any model has used them, and on every rank that holds them. ``model`` is ``None`` for a
    table's own optimizer.
    """

    def __init__(self, optimizer: Optimizer, model: str | None, ranks: Ranks) -> None:
        self.optimizer = optimizer
        self.model = model
        self.ranks = ranks
        self.tables: list[ManagedTable] = []
        self.shared: list[SharedParameter] = []
        self._managed_groups: set[int] = set()
        self._before_step: Snapshot | None = None
        self._as_built: dict[int, dict[str, Any]] = {}
        """The lists of the groups that lost a parameter to another optimizer."""

    @property
    def belongs_to_table(self) -> bool:
        return self.model is None

    @property
    def manages_any(self) -> bool:
        return bool(self.tables or self.shared)

    @property
    def shards_its_state(self) -> bool:
        """Whether it deals its parameters to the ranks by itself, as ``ZeroRedundancyOptimizer`` does."""
        return hasattr(self.optimizer, "consolidate_state_dict")

    @override
    def __str__(self) -> str:
        if self.belongs_to_table:
            return "its own"
        return f"model {self.model}'s" if self.model else "the model's"

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def settings(self) -> dict[int, Settings]:
        """Of the groups that hold a table or a shared parameter, by their index."""
        return {index: settings_of(self.optimizer.param_groups[index]) for index in self._managed_groups}

    def begin_step(self) -> None:
        """Its ``step`` is about to run for the parameters that it does not manage."""
        self._before_step = None if known_class(self.optimizer) else Snapshot(self.optimizer)

    def take_snapshot(self) -> Snapshot | None:
        """Of the optimizer as this step found it, unless we know that it keeps nothing but state."""
        if self._before_step is None:
            self.begin_step()
        snapshot, self._before_step = self._before_step, None
        return snapshot

    def manage(self, tables: Mapping[Tensor, Table], shared: set[Tensor], everyone: Ranks) -> None:
        """Find its tables and shared parameters. A table that it cannot step shard by shard is refused."""
        self.tables = []
        self.shared = []
        is_known = known_class(self.optimizer) is not None
        for index, group in enumerate(self.optimizer.param_groups):
            layouts: dict[tuple[object, ...], StateLayout] = {}
            for parameter in dict.fromkeys(group["params"]):
                candidate = Candidate(self.optimizer, index, parameter, self.belongs_to_table, self.ranks != everyone)
                if table := tables.get(parameter):
                    is_fused = fused_step(self.optimizer, settings_of(group), not table.lazy, parameter.dtype)
                    if parameter.requires_grad and not is_fused:
                        table.check_own_step(name_of(self.optimizer, settings_of(group)))
                    kind = table.sparse, table.lazy, is_known or toy_shape(parameter)
                    if kind not in layouts:
                        layouts[kind] = probe(candidate, table)
                    self.tables.append(ManagedTable(parameter, index, table, layouts[kind]))
                    table.acts_as_dense = not table.lazy and self.tables[-1].state.takes_dense
                    table.shows_dense = self.tables[-1].steps_densely(self.optimizer, settings_of(group))
                elif parameter in shared:
                    if not self.shared or self.shared[-1].group_index != index:
                        probe_shared(candidate)
                    self.shared.append(SharedParameter(parameter, index))
        self._managed_groups = {each.group_index for each in self.tables} | {each.group_index for each in self.shared}

    def give_up(self, group_index: int, parameter: Tensor) -> None:
        group = self.optimizer.param_groups[group_index]
        lists = {key: group[key] for key in PARAMETER_LISTS if key in group}
        self._as_built.setdefault(group_index, lists)
        kept = [place for place, held in enumerate(group["params"]) if held is not parameter]
        for key, items in lists.items():
            group[key] = [items[place] for place in kept]
        self.optimizer.state.pop(parameter, None)

    @contextmanager
    def groups_as_built(self) -> Iterator[None]:
        """Number the parameters as the model's code does, so that saved state fits the optimizer without us too."""
        groups = self.optimizer.param_groups
        now = {index: {key: groups[index][key] for key in lists} for index, lists in self._as_built.items()}
        try:
            self._set_lists(self._as_built)
            yield
        finally:
            self._set_lists(now)

    def _set_lists(self, lists: dict[int, dict[str, Any]]) -> None:
        for index, values in lists.items():
            self.optimizer.param_groups[index].update(values)


class _Holder(NamedTuple):
    """An optimizer, and which of its parameter groups holds some parameter."""

    managed: ManagedOptimizer
    group_index: int

    def settings(self) -> Settings:
        return settings_of(self.managed.optimizer.param_groups[self.group_index])

    def describe(self, keys: Sequence[str]) -> str:
        settings = ", ".join(f"{key}={self.settings()[key]}" for key in keys)
        return f"{self.managed} {type(self.managed.optimizer).__name__}({settings})"


@contextmanager
def plain_states(optimizers: Sequence[ManagedOptimizer]) -> Iterator[None]:
    """``plain_state`` for all that have any. What users have put there whole stays so."""
    with ExitStack() as stack:
        for managed in optimizers:
            for each in managed.tables:
                if isinstance(managed.optimizer.state.get(each.weight), WholeState):
                    stack.enter_context(each.plain_state(managed.optimizer))
        yield


def assign(
    optimizers: Sequence[ManagedOptimizer],
    tables: Mapping[Tensor, Table],
    names: Mapping[Tensor, str],
    shared: set[Tensor],
    everyone: Ranks,
) -> None:
    """Give each parameter to its table's own optimizer, else to the first model that holds it. Others lose it."""
    first: dict[Tensor, _Holder] = {}
    contested = set()
    for managed in sorted(optimizers, key=lambda managed: not managed.belongs_to_table):
        for index, group in enumerate(managed.optimizer.param_groups):
            for parameter in group["params"]:
                if managed.belongs_to_table and parameter is not managed.parameters()[0]:
                    managed.give_up(index, parameter)  # a callback has added it to every optimizer
                    continue
                keeper = first.setdefault(parameter, _Holder(managed, index))
                if keeper.managed.model != managed.model:
                    _warn_if_different(names.get(parameter, "a parameter"), keeper, _Holder(managed, index))
                    managed.give_up(index, parameter)
                    contested.add(parameter)
    for managed in optimizers:
        managed.manage(tables, shared | contested, everyone)


def _warn_if_different(name: str, keeper: _Holder, loser: _Holder) -> None:
    kept = keeper.settings()
    lost = loser.settings()
    differing = [key for key in kept if key in lost and repr(kept[key]) != repr(lost[key])]
    if differing or type(keeper.managed.optimizer) is not type(loser.managed.optimizer):
        warn.on_first_rank(
            f"'{name}' is stepped once, by {keeper.describe(differing)}, and is taken out of"
            f" {loser.describe(differing)}, whose settings differ. Leave it out of that optimizer to silence this."
        )
