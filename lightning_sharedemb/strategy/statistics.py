"""The callback that keeps buffers and computed parameters equal on a model's ranks."""

import operator
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

import lightning.pytorch as pl
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from typing_extensions import override

from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.points import Point
from lightning_sharedemb.embedding.weight import TableWeight
from lightning_sharedemb.joint import compat
from lightning_sharedemb.joint.callbacks import CollectiveCallback
from lightning_sharedemb.joint.model import LONE, Model
from lightning_sharedemb.sync.values import Packed, modules_outside_metrics, packable, source_rank


@dataclass
class _Tracked:
    """The tensors of one model that are kept equal."""

    model: Model
    source: int
    slots: list[tuple[dict[str, Any], str]]
    """Where the tensors are kept, since a module may replace a buffer instead of changing it."""
    _values: list[Any] = field(default_factory=list)
    _packed: list[Packed] = field(default_factory=list)

    def packed(self) -> list[Packed]:
        values = [holder[key] for holder, key in self.slots]
        if len(values) != len(self._values) or any(map(operator.is_not, values, self._values)):
            self._values = values
            self._packed = [Packed(bucket) for bucket in packable(value for value in values if value is not None)]
        return self._packed


class StatisticsSync(CollectiveCallback):
    """After each training batch, make buffers such as BatchNorm's equal on all ranks of their model.

    It covers every buffer outside torchmetrics. It also works under ``strategy="ddp"``, and does nothing on one rank.

    Args:
        names: Glob patterns for parameters to cover too, such as one that a formula sets on the source rank.
        mode: ``"broadcast"`` copies from the source rank. ``"average"`` takes the mean, and copies integers.
        group_src: The source, counted within the ranks of each model.
    """

    def __init__(
        self,
        names: str | Sequence[str] | None = None,
        *,
        mode: Literal["broadcast", "average"] = "broadcast",
        group_src: int = 0,
    ) -> None:
        if mode not in ("broadcast", "average"):
            raise ValueError(f"mode must be 'broadcast' or 'average', not {mode!r}.")
        self.names = [names] if isinstance(names, str) else list(names or ())
        self.mode = mode
        self.group_src = group_src
        self._plans: list[_Tracked] = []
        self._changes_between_batches = False
        self._under_ddp: ExitStack | None = None

    @override
    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        matched: set[str] = set()
        models = self._models(trainer, pl_module)
        plans = [_Tracked(m, source_rank(m.ranks, self.group_src), self._slots(m, matched)) for m in models]
        if unmatched := [pattern for pattern in self.names if pattern not in matched]:
            raise ValueError(
                f"The StatisticsSync pattern {unmatched[0]!r} matches no buffer or parameter. Use a name from"
                f" `named_parameters()`, such as {[name for name, _ in pl_module.named_parameters()][:5]}, or a glob."
            )
        self._plans = [plan for plan in plans if plan.model.runs_here and len(plan.model.ranks) > 1]
        # Callbacks run before the module's on_train_batch_end, which is where formulas often are.
        late = any(is_overridden("on_train_batch_end", model.module) for model in models)
        self._changes_between_batches = bool(self.names) or late

    @override
    def on_train_batch_start(self, *_: Any) -> None:
        if self._changes_between_batches:
            self._sync()

    @override
    def on_train_batch_end(self, *_: Any) -> None:
        self._sync()

    @override
    def on_train_epoch_end(self, *_: Any) -> None:
        self.on_train_batch_start()

    @override
    def on_validation_start(self, *_: Any) -> None:
        self.on_train_batch_start()

    @override
    def on_train_end(self, *_: Any) -> None:
        self.on_train_batch_start()

    @override
    def teardown(self, *_: Any, **__: Any) -> None:
        self._plans = []
        if self._under_ddp:
            self._under_ddp.close()
            self._under_ddp = None

    @override
    def on_exception(self, *_: Any) -> None:
        self.teardown()

    def _models(self, trainer: pl.Trainer, root: pl.LightningModule) -> list[Model]:
        strategy = trainer.strategy
        if isinstance(strategy, compat.StrategyBase):
            return [model for model in strategy.run.models if model.module is root] or strategy.run.models
        if trainer.world_size > 1 and not isinstance(strategy, DDPStrategy):
            raise ValueError(f"StatisticsSync needs SharedEmbeddingStrategy or DDP, not {type(strategy).__name__}.")
        control = Control.join(one_host=trainer.num_nodes == 1) if trainer.world_size > 1 else Control()
        self._under_ddp = ExitStack()
        self._under_ddp.enter_context(control.activated())  # for `broadcast`
        return [Model(LONE, root, control.everyone, control)]

    def _slots(self, model: Model, matched: set[str]) -> list[tuple[dict[str, Any], str]]:
        slots = []
        for path, module in modules_outside_metrics(model.module):
            buffers = torch_compat.own_buffers(module)
            for holder in (buffers, torch_compat.own_parameters(module)):
                for key in holder:
                    name = f"{path}.{key}".lstrip(".")
                    hits = {p for p in self.names if fnmatchcase(name, p) or fnmatchcase(f"{model.name}.{name}", p)}
                    matched |= hits
                    if holder is buffers or (hits and not isinstance(holder[key], TableWeight)):
                        slots.append((holder, key))
        return slots

    def _sync(self) -> None:
        for plan in self._plans:
            for packed in plan.packed():
                packed.equalize(
                    plan.model.control, Point.STATISTICS_SYNC, plan.source, plan.model.ranks, self.mode == "average"
                )
