"""Build a run's optimizers, decide what each steps, and keep that up to date when callbacks change them."""

import inspect
from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.runs.optimizers import RunOptimizers
from lightning_sharedemb.runs.tables import Tables
from lightning_sharedemb.sync.dense import DenseGradients

from .base import compat
from .base.framework import LRSchedulerConfig, pl
from .models.model import Model, Models, prefixed


class Optimizers(RunOptimizers):
    """``trainer.optimizers`` holds the users' own objects: each model's in turn, then those of tables."""

    def __init__(self, trainer: pl.Trainer, models: Models, tables: Tables, dense: DenseGradients) -> None:
        super().__init__(tables, dense, compat.move_optimizer)
        self.table_schedulers: list[LRSchedulerConfig] = []
        self._trainer = trainer
        self._models = models
        self._automatic = trainer.lightning_module.automatic_optimization

    @property
    def step_together(self) -> bool:
        """Whether Lightning's one optimizer step has to stand for several."""
        return self._automatic and (not self._models.lone or len(self.managed) > 1)

    @property
    def of_tables(self) -> list[ManagedOptimizer]:
        return [managed for managed in self.managed if managed.belongs_to_table]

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

    def follow_changes(self, optimizer: Optimizer) -> bool:
        """Callbacks may change parameter groups, or replace a lone model's optimizers. Tells whether they have."""
        if self.find(optimizer) is None:
            model, of_tables = self._models.lone, self.of_tables
            if model is None:
                raise RuntimeError("The optimizers of a JointModule cannot be replaced in a run. Change them in place.")
            taken = [managed.optimizer for managed in of_tables]
            model.use_optimizers([each for each in self._trainer.optimizers if each not in taken])
            self.managed = [ManagedOptimizer(each, model.name, model.ranks) for each in model.optimizers] + of_tables
        elif not self.have_changed():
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

    def _assign(self) -> None:
        names: dict[Tensor, str] = {p: name for name, p in self._trainer.lightning_module.named_parameters()}
        users = {each: [model.ranks for model in models] for each, models in self._models.users_of_parameters().items()}
        shared = self.assign(names, users)
        for managed in self.managed:
            self._check(managed, names, shared)
            if self.step_together:
                torch_compat.leave_unscaling_to_scaler(managed.optimizer)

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
