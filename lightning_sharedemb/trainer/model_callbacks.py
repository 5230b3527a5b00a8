"""The callbacks that the models of a JointModule ask for."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import callbacks

from lightning_sharedemb.trainer import compat
from lightning_sharedemb.trainer.member import Member
from lightning_sharedemb.trainer.optimization import prefixed

_FOR_THE_WHOLE_RUN = (
    callbacks.Checkpoint,
    callbacks.EarlyStopping,
    callbacks.ProgressBar,
    callbacks.ModelSummary,
    callbacks.Timer,
    callbacks.LearningRateMonitor,
    callbacks.GradientAccumulationScheduler,
    callbacks.DeviceStatsMonitor,
    callbacks.LearningRateFinder,
    callbacks.BatchSizeFinder,
)


def adopt(callback: pl.Callback, name: str, models: Mapping[str, Any]) -> pl.Callback:
    """Callbacks that steer the Trainer run as they are, on the model's logged names. Others see only their model."""
    if not isinstance(callback, _FOR_THE_WHOLE_RUN):
        return ModelCallback(callback, name)
    if isinstance(callback, callbacks.ModelCheckpoint | callbacks.EarlyStopping):
        if callback.monitor not in (None, "step", "epoch"):
            callback.monitor = prefixed(str(callback.monitor), name, models)
        if isinstance(callback, callbacks.ModelCheckpoint) and callback.filename:
            labelled = callback.auto_insert_metric_name  # a label with the model's name would start a folder

            def rename(field: re.Match[str]) -> str:
                key = field[1] if field[1] in ("step", "epoch") else prefixed(field[1], name, models)
                return f"{field[1]}{callback.CHECKPOINT_EQUALS_CHAR}" * labelled + "{" + key

            callback.filename = re.sub(r"\{([^:}]+)", rename, callback.filename)
            callback.auto_insert_metric_name = False
    return callback


class ModelCallback(pl.Callback):
    """Calls ``callback`` with one model, its Trainer, its batches and its optimizer, on the ranks that run it."""

    def __init__(self, callback: pl.Callback, name: str) -> None:
        self.callback = callback
        self.name = name
        self._member: Member | None = None

    @property
    def state_key(self) -> str:
        return f"{self.name}/{self.callback.state_key}"

    def state_dict(self) -> dict[str, Any]:
        member, state = self._member, self.callback.state_dict()
        if member is None or member.ranks[0] == 0:
            return state
        return member.world.meet("a checkpoint", move_data_to_device(state, "cpu"))[member.ranks[0]]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.callback.load_state_dict(state_dict)

    def _forward(self, hook: str, joint: Any, *args: Any, **kwargs: Any) -> None:
        if not joint.trainer.strategy.has_run:  # the parent of a spawn, hearing of an error
            return
        self._member = next(member for member in joint.router.run.members if member.name == self.name)
        for member, own_args in joint.router.route(hook, *args):
            if member is self._member:
                model = member.module
                vars(self.callback).update(log=model.log, log_dict=model.log_dict)
                with member.running(), compat.inside_hook(model, hook):
                    getattr(self.callback, hook)(model.trainer, model, *own_args, **kwargs)


def _forwarding(hook: str) -> Callable[..., None]:
    def method(self: ModelCallback, trainer: pl.Trainer, joint: Any, *args: Any, **kwargs: Any) -> None:
        self._forward(hook, joint, *args, **kwargs)

    return method


for _hook in vars(pl.Callback):
    if _hook.startswith("on_") or _hook in ("setup", "teardown"):
        setattr(ModelCallback, _hook, _forwarding(_hook))
