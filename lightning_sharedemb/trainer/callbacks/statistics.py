"""The callback that keeps buffers and computed parameters equal on a model's ranks."""

from collections.abc import Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.sync.buffers import common_buffers, modules_outside_metrics
from lightning_sharedemb.sync.values import Packed, packable, source_rank
from lightning_sharedemb.weight.weight import TableWeight

from ..base import compat
from ..base.framework import pl, refuse_other_namespace
from ..joint.callbacks import CollectiveCallback
from ..models.model import LONE, Model


class _Tracked:
    """The tensors of one model that are kept equal. The model may add, replace or resize them between batches."""

    def __init__(self, model: Model, source: int, parameters: list[tuple[dict[str, Any], str]]) -> None:
        self._model = model
        self._source = source
        self._parameters = parameters
        self._holders: list[dict[str, Any]] = []
        """Each layer's buffers and children, in the dictionaries that it changes."""
        self._contents: list[Any] = []
        self._layout: list[Any] | None = None
        self._packed: list[Packed] = []

    def sync(self, average: bool, after_step: bool) -> None:
        """``after_step``, the ranks that had no batch have nothing new to tell."""
        model, control = self._model, self._model.control
        present = model.present if after_step else model.ranks
        source = self._source if self._source in present else present[0]
        if control.agree(Point.STATISTICS_SYNC, _layout_of(self._held()) != self._layout, ranks=model.ranks)[0]:
            self._pack(source, idle=() if average else model.ranks)
        for packed in self._packed:
            packed.equalize(control, Point.STATISTICS_SYNC, source, model.ranks, present if average else ())

    def _held(self) -> list[Any]:
        held = [value for holder in self._holders for _, value in holder.items()]
        return held + [holder.get(key) for holder, key in self._parameters]

    def _pack(self, source: int, idle: Ranks) -> None:
        model = self._model
        values = common_buffers(model.control, model.module, model.ranks, source, idle)
        values += [holder[key] for holder, key in self._parameters if holder.get(key) is not None]
        self._packed = [Packed(bucket) for bucket in packable(values)]
        self._holders = []
        for _, layer in modules_outside_metrics(model.module):
            self._holders += [torch_compat.own_buffers(layer), torch_compat.own_modules(layer)]
        self._contents = self._held()  # while they live, no other object has their ids
        self._layout = _layout_of(self._contents)


def _layout_of(values: list[Any]) -> list[Any]:
    return [(id(value), value.shape, value.dtype) if isinstance(value, Tensor) else id(value) for value in values]


class StatisticsSync(CollectiveCallback):
    """After each training batch, make buffers such as BatchNorm's equal on all ranks of their model.

    It covers every buffer outside torchmetrics. It also works under ``strategy="ddp"``, and does nothing on one rank.

    Args:
        names: Glob patterns for parameters to cover too, such as one that a formula sets on the source rank.
        mode: ``"broadcast"`` copies from the source rank. ``"average"`` takes the mean, and copies integers.
        group_src: The source, counted within the ranks of each model.
    """

    _tracked: Sequence[_Tracked] = ()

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
        self._changes_between_batches = False
        self._under_ddp: ExitStack | None = None

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        refuse_other_namespace(trainer, "The Trainer", "StatisticsSync")

    @override
    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        matched: set[str] = set()
        models = self._models(trainer, pl_module)
        self._tracked = tracked = []
        for model in models:
            each = _Tracked(model, source_rank(model.ranks, self.group_src), self._named_parameters(model, matched))
            if model.runs_here and len(model.ranks) > 1:
                tracked.append(each)
        if unmatched := [pattern for pattern in self.names if pattern not in matched]:
            raise ValueError(
                f"The StatisticsSync pattern {unmatched[0]!r} matches no buffer or parameter. Use a name from"
                f" `named_parameters()`, such as {[name for name, _ in pl_module.named_parameters()][:5]}, or a glob."
            )
        # Callbacks run before the module's on_train_batch_end, which is where formulas often are.
        late = any(compat.is_overridden("on_train_batch_end", model.module) for model in models)
        self._changes_between_batches = bool(self.names) or late

    @override
    def on_train_batch_start(self, *_: Any) -> None:
        if self._changes_between_batches:
            self._sync(after_step=False)

    @override
    def on_train_batch_end(self, *_: Any) -> None:
        self._sync(after_step=True)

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
        self._tracked = []
        if self._under_ddp:
            self._under_ddp.close()
            self._under_ddp = None

    @override
    def on_exception(self, *_: Any) -> None:
        self.teardown()

    def _models(self, trainer: pl.Trainer, root: pl.LightningModule) -> list[Model]:
        strategy = trainer.strategy
        if run := getattr(strategy, "last_run", None):
            return [model for model in run.models if model.module is root] or list(run.models)
        if trainer.world_size > 1 and not isinstance(strategy, pl.strategies.DDPStrategy):
            raise ValueError(f"StatisticsSync needs SharedEmbeddingStrategy or DDP, not {type(strategy).__name__}.")
        control = Control.join(one_host=trainer.num_nodes == 1) if trainer.world_size > 1 else Control()
        self._under_ddp = ExitStack()
        self._under_ddp.enter_context(control.activated())  # for `broadcast` and `all_reduce`
        return [Model(LONE, root, control.everyone, control)]

    def _named_parameters(self, model: Model, matched: set[str]) -> list[tuple[dict[str, Any], str]]:
        """Where those that match are kept, since a module may replace one. It adds the patterns to ``matched``."""
        slots = []
        for path, module in modules_outside_metrics(model.module):
            buffers = torch_compat.own_buffers(module)
            for holder in (buffers, torch_compat.own_parameters(module)):
                for key in holder:
                    name = f"{path}.{key}".lstrip(".")
                    hits = self._patterns_for(name) | self._patterns_for(f"{model.name}.{name}")
                    matched |= hits
                    if hits and holder is not buffers and not isinstance(holder[key], TableWeight):
                        slots.append((holder, key))
        return slots

    def _patterns_for(self, name: str) -> set[str]:
        return {pattern for pattern in self.names if fnmatchcase(name, pattern)}

    def _sync(self, after_step: bool) -> None:
        for tracked in self._tracked:
            tracked.sync(self.mode == "average", after_step)
