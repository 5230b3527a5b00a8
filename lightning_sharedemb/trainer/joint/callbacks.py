"""The callbacks that the models of a JointModule ask for."""

import re
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial, partialmethod
from typing import Any

from typing_extensions import override

from ..base import compat
from ..base.framework import pl
from ..callbacks.monitor import TableMonitor
from ..models.model import Model, prefixed
from .checkpoint import model_part, run_save_hook
from .routing import SEEING_GRADIENTS, run_of

_FOR_THE_WHOLE_RUN = (
    pl.callbacks.Checkpoint,
    pl.callbacks.EarlyStopping,
    pl.callbacks.ProgressBar,
    pl.callbacks.ModelSummary,
    pl.callbacks.Timer,
    pl.callbacks.BasePredictionWriter,
    pl.callbacks.LearningRateMonitor,
    pl.callbacks.GradientAccumulationScheduler,
    pl.callbacks.DeviceStatsMonitor,
    pl.callbacks.LearningRateFinder,
    pl.callbacks.BatchSizeFinder,
    TableMonitor,
)


class CollectiveCallback(pl.Callback):
    """A callback that communicates, so its hooks run on all ranks of its model, even those that have no batch."""


def adopt(callback: pl.Callback, name: str, models: Mapping[str, Any]) -> pl.Callback:
    """Callbacks that steer the Trainer run as they are, on the model's logged names. Others see only their model."""
    if not isinstance(callback, _FOR_THE_WHOLE_RUN):
        return ModelCallback(callback, name)
    if isinstance(callback, pl.callbacks.ModelCheckpoint | pl.callbacks.EarlyStopping):
        if callback.monitor not in (None, "step", "epoch"):
            callback.monitor = prefixed(str(callback.monitor), name, models)
        if isinstance(callback, pl.callbacks.ModelCheckpoint) and callback.filename:
            callback.filename = re.sub(
                r"\{([^:}]+)", partial(_prefixed_field, callback, name, models), callback.filename
            )
            callback.auto_insert_metric_name = False  # a label with the model's name would start a folder
    return callback


def unwrapped(callback: pl.Callback) -> pl.Callback:
    """The callback as the user has given it."""
    return callback.callback if isinstance(callback, ModelCallback) else callback


def _prefixed_field(
    saver: pl.callbacks.ModelCheckpoint, name: str, models: Mapping[str, Any], field: re.Match[str]
) -> str:
    """Turn ``{loss`` in a checkpoint's file name into ``loss={lm/loss``."""
    label = key = field[1]
    if key not in ("step", "epoch"):
        key = prefixed(key, name, models)
    if saver.auto_insert_metric_name:
        return label + saver.CHECKPOINT_EQUALS_CHAR + "{" + key
    return "{" + key


class ModelCallback(pl.Callback):
    """Calls ``callback`` with one model, its Trainer, its batches and its optimizer, on the ranks that run it."""

    _model: Model | None = None

    def __init__(self, callback: pl.Callback, name: str) -> None:
        self.callback = callback
        self.name = name

    @property
    @override
    def state_key(self) -> str:
        return f"{self.name}/{self.callback.state_key}"

    @override
    def state_dict(self) -> dict[str, Any]:
        state = self.callback.state_dict()
        return self._model.from_first_rank(state) if self._model else state

    @override
    def on_save_checkpoint(self, trainer: pl.Trainer, joint: Any, checkpoint: dict[str, Any]) -> None:
        if run := run_of(joint):
            hook = partial(self._forward, "on_save_checkpoint", trainer, joint)
            run_save_hook(checkpoint, self.name, joint[self.name], hook, run)

    @override
    def on_load_checkpoint(self, trainer: pl.Trainer, joint: Any, checkpoint: dict[str, Any]) -> None:
        self._forward("on_load_checkpoint", trainer, joint, model_part(checkpoint, self.name))

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.callback.load_state_dict(state_dict)

    def _forward(self, hook: str, trainer: pl.Trainer, joint: Any, *args: Any, **kwargs: Any) -> None:
        if (run := run_of(joint)) is None:
            return
        model = self._model = run.models.by_name[self.name]
        if hook in ("setup", "teardown"):  # on every rank, as the model's own, since they shape what every rank builds
            return self._call(hook, model.module, args, kwargs)
        calls = dict(joint.router.route(hook, *args))
        is_collective = isinstance(self.callback, CollectiveCallback)
        if is_collective and model.runs_here:
            calls[model] = args
        sees_gradients = hook in SEEING_GRADIENTS and compat.is_overridden(hook, self.callback, pl.Callback)
        with run.step.following() if sees_gradients else nullcontext():
            if model in calls:
                with model.running("" if is_collective else hook):
                    self._call(hook, model.module, calls[model], kwargs)

    def _call(self, hook: str, module: pl.LightningModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        vars(self.callback).update(log=module.log, log_dict=module.log_dict)
        with compat.current_hook.patched(module, hook):
            getattr(self.callback, hook)(module.trainer, module, *args, **kwargs)


for _hook in vars(pl.Callback):
    if (_hook.startswith("on_") or _hook in ("setup", "teardown")) and _hook not in vars(ModelCallback):
        setattr(ModelCallback, _hook, partialmethod(ModelCallback._forward, _hook))
