"""Build a run's optimizers, decide what each steps, and keep that up to date when callbacks change them."""

import inspect
from collections.abc import Mapping
from functools import cache, partial

from torch import Tensor
from torch.optim import Optimizer

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.optim.formulas import Settings, describe, fused_step, settings_of
from lightning_sharedemb.optim.managed import ManagedOptimizer, ManagedTable, assign
from lightning_sharedemb.optim.probe import state_per_row
from lightning_sharedemb.optim.state import localize
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.sync.dense import DenseGradients
from lightning_sharedemb.sync.values import equalize

from .base import compat
from .base.framework import LRSchedulerConfig, pl
from .models.model import Model, Models, prefixed
from .plan import UpdatePlan
from .tables import Tables


class Optimizers:
    """``trainer.optimizers`` holds the users' own objects: each model's in turn, then those of tables."""

    def __init__(self, trainer: pl.Trainer, models: Models, tables: Tables, dense: DenseGradients) -> None:
        self.managed: list[ManagedOptimizer] = []
        self.table_schedulers: list[LRSchedulerConfig] = []
        self._trainer = trainer
        self._control = models.control
        self._models = models
        self._tables = tables
        self._dense = dense
        self._automatic = trainer.lightning_module.automatic_optimization
        self._assigned: list[list[int]] = []

    @property
    def step_together(self) -> bool:
        """Whether Lightning's one optimizer step has to stand for several."""
        return self._automatic and (not self._models.lone or len(self.managed) > 1)

    @property
    def of_tables(self) -> list[ManagedOptimizer]:
        return [managed for managed in self.managed if managed.belongs_to_table]

    def find(self, optimizer: Optimizer) -> ManagedOptimizer | None:
        for managed in self.managed:
            if managed.optimizer is optimizer:
                return managed
        return None

    def configure(self) -> None:
        """Build every optimizer on every rank, so that schedulers run everywhere. State stays with a model's ranks."""
        self.managed, self.table_schedulers = [], []
        for model in self._models:
            optimizers, model.schedulers = compat.model_optimizers(model.module)
            model.use_optimizers(optimizers)
            self.managed += [ManagedOptimizer(optimizer, model.name, model.ranks) for optimizer in model.optimizers]
            if not model.is_lone:
                self._name_schedulers(model)
        for embedding in self._tables.sharded:
            if callable(embedding.make_optimizer):
                optimizers, schedulers, monitor = compat.parse_optimizers(embedding.make_optimizer([embedding.weight]))
                managed = ManagedOptimizer(optimizers[0], None, self._control.everyone)
                if len(optimizers) != 1 or list(map(id, managed.parameters())) != [id(embedding.weight)]:
                    raise ValueError(
                        f"optimizer= of '{embedding.name}' must return one optimizer, of its argument alone."
                    )
                self.managed.append(managed)
                self.table_schedulers += compat.parse_schedulers(schedulers, monitor)
        strategy = self._trainer.strategy
        of_models = [config for model in self._models for config in model.schedulers]
        strategy.optimizers = [managed.optimizer for managed in self.managed]
        strategy.lr_scheduler_configs = of_models + self.table_schedulers
        self._assign()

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
            compat.move_optimizer(managed.optimizer, self._trainer.strategy.root_device)
            for table, own in zip(managed.tables, of_tables):
                if own:
                    state[table.weight] = own
                    localize(managed.optimizer, table)

    def follow_changes(self, optimizer: Optimizer) -> bool:
        """Callbacks may change parameter groups, or replace a lone model's optimizers. Tells whether they have."""
        if self.find(optimizer) is None:
            model, of_tables = self._models.lone, self.of_tables
            if model is None:
                raise RuntimeError("The optimizers of a JointModule cannot be replaced in a run. Change them in place.")
            taken = [managed.optimizer for managed in of_tables]
            model.use_optimizers([each for each in self._trainer.optimizers if each not in taken])
            self.managed = [ManagedOptimizer(each, model.name, model.ranks) for each in model.optimizers] + of_tables
        elif self._parameter_ids() == self._assigned:
            return False
        self._assign()
        self.place_state()
        return True

    def _name_schedulers(self, model: Model) -> None:
        for config in model.schedulers:
            if config.monitor:
                config.monitor = prefixed(config.monitor, model.name, self._models.by_name)
            if config.name:
                config.name = f"{model.name}/{config.name}"

    def _parameter_ids(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for managed in self.managed for group in managed.optimizer.param_groups]

    def _assign(self) -> None:
        names: dict[Tensor, str] = {p: name for name, p in self._trainer.lightning_module.named_parameters()}
        users = self._models.users_of_parameters()
        shared = {parameter for parameter, models in users.items() if len(models) > 1}
        for managed in self.managed:
            if managed.shards_its_state:
                self._check_sharding_optimizer(managed, names, shared)
        assign(self.managed, self._tables.by_weight, names, shared, self._control.everyone)
        for managed in self.managed:
            self._track_new_parameters(managed, users)
            self._check(managed, names, shared)
            if managed.manages_any or self.step_together:
                torch_compat.leave_unscaling_to_scaler(managed.optimizer)
            if managed.belongs_to_table or self._control.rank not in managed.ranks:
                torch_compat.mark_stepped(managed.optimizer)
        self._assigned = self._parameter_ids()

    def _track_new_parameters(self, managed: ManagedOptimizer, users: Mapping[Tensor, list[Model]]) -> None:
        new = [p for p in managed.parameters() if p not in self._tables.by_weight and p not in self._dense.holders]
        for parameter in new:
            self._dense.track(parameter, [model.ranks for model in users.get(parameter, ())] or [managed.ranks])
        if new and self._control.rank in managed.ranks:
            equalize(self._control, Point.WEIGHTS, new, managed.ranks[0], managed.ranks)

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

    def _check(self, managed: ManagedOptimizer, names: Mapping[Tensor, str], shared: set[Tensor]) -> None:
        held = [names[parameter] for parameter in managed.parameters() if parameter in shared]
        if held and not self._automatic and not managed.belongs_to_table:
            raise ValueError(
                f"Under manual optimization no model can step '{held[0]}', which several share."
                " Make it a SharedEmbedding with its own `optimizer=`, or use automatic optimization."
            )
        closure = inspect.signature(type(managed.optimizer).step).parameters.get("closure")
        if self.step_together and closure is not None and closure.default is closure.empty:
            raise ValueError(
                f"{type(managed.optimizer).__name__} evaluates the loss repeatedly, and a step of several optimizers"
                " evaluates it once. Use an optimizer that needs no closure."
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
    )
