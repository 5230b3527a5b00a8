"""Step the schedulers of several optimizers, each by its own steps."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from torch.optim import Optimizer

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.optim.managed import ManagedOptimizer

from .base import compat
from .base.framework import LRSchedulerConfig, pl
from .models.model import Models
from .optimizers import Optimizers


class Schedulers:
    """A scheduler that counts steps skips those that its optimizer sat out. That of a lone model is Lightning's."""

    def __init__(self, trainer: pl.Trainer, models: Models, optimizers: Optimizers) -> None:
        self._trainer = trainer
        self._models = models
        self._optimizers = optimizers
        self._moved: set[Optimizer] = set()

    def record_step(self, moved: Iterable[ManagedOptimizer]) -> None:
        self._moved = {managed.optimizer for managed in moved}

    def any_reads_metric(self, interval: str) -> bool:
        """Lightning steps such a scheduler after the others, and after any validation."""
        configs = self._trainer.lr_scheduler_configs
        return any(config.reduce_on_plateau and config.interval == interval for config in configs)

    def step(self, original: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        trainer, of_tables = self._trainer, self._optimizers.table_schedulers
        configs = trainer.strategy.lr_scheduler_configs
        followed = of_tables if self._models.lone else configs
        if not followed:
            return original(interval=interval, update_plateau_schedulers=update_plateau_schedulers)
        if not trainer.lightning_module.automatic_optimization:
            configs = of_tables
        idle = {id(config) for config in followed if self._sits_out(config)}
        due = []
        for config in configs:
            if id(config) not in idle and (own := self._in_own_steps(config)):
                due.append(own)
        as_automatic = compat.is_automatic.patched(trainer.lightning_module, True)  # or Lightning would step none
        with as_automatic, patched(trainer.strategy, lr_scheduler_configs=due):
            original(interval=interval, update_plateau_schedulers=update_plateau_schedulers)
        if interval == "step" and update_plateau_schedulers:  # the last call of a batch
            self._moved = set()

    def _sits_out(self, config: LRSchedulerConfig) -> bool:
        return config.interval == "step" and config.scheduler.optimizer not in self._moved

    def _in_own_steps(self, config: LRSchedulerConfig) -> LRSchedulerConfig | None:
        """With turns, Lightning's count of batches says nothing about a scheduler's ``frequency``."""
        model = next((model for model in self._models if config.scheduler.optimizer in model.optimizers), None)
        if model is None or not model.turns or config.interval != "step":
            return config
        if model.own_steps(self._trainer.global_step) % config.frequency:
            return None
        return replace(config, frequency=1)
