"""Which models of a JointModule get a hook, and with which arguments."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.optim.step import Step

from ..base import compat
from ..base.framework import pl
from ..loaders.rank_loaders import NoBatch
from ..loaders.routes import Loaders
from ..loops.logs import Logs
from ..models.model import Model, Models

_STAGES = {"train": "train", "validation": "val", "test": "test", "predict": "predict"}
_OPTIMIZING = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")
SEEING_GRADIENTS = ("on_after_backward", "on_before_optimizer_step")
"""Under placement, models take turns at these hooks."""
Calls = list[tuple[Model, tuple[Any, ...]]]


class JointRun(Protocol):
    """What a JointModule needs of the strategy's run."""

    trainer: pl.Trainer
    models: Models
    loaders: Loaders
    logs: Logs

    @property
    def optimizers(self) -> Sequence[ManagedOptimizer]: ...

    @property
    def step(self) -> Step: ...


def run_of(joint: pl.LightningModule) -> JointRun | None:
    """The latest run of its Trainer in this process. The parent of a spawn has none."""
    return getattr(joint.trainer.strategy, "last_run", None) if compat.trainer_of(joint) else None


class PerModel(dict[str, Any]):
    """One value for each model, as opposed to a batch or an output that happens to be a dict."""


class Router:
    """Hands each model its part of a batch, and later its own output."""

    def __init__(self, run: JointRun) -> None:
        self.run = run
        self.outputs: dict[str, Any] = {}
        """What the models that ran the last training batch returned."""
        self._copies: tuple[Any, PerModel] = (None, PerModel())

    def route(self, hook: str, *args: Any) -> Calls:
        """The calls to make for a hook of a LightningModule or a Callback, less a callback's first two arguments."""
        here = [model for model in self.run.models if model.runs_here]
        stage = _STAGES.get(hook.split("_")[1]) if hook.startswith("on_") else None
        if stage and hook.endswith("_batch_start"):
            batch, index, *loader = args
            return [(model, (own, index, *_loader_index(model))) for model, own in self.batches(stage, batch, *loader)]
        if stage and hook.endswith("_batch_end"):
            outputs, batch, index, *loader = args
            outputs = PerModel(self.outputs) if stage == "train" else outputs
            found = self.batches(stage, batch, *loader, ended=True)
            return [(model, (_part(outputs, model), own, index, *_loader_index(model))) for model, own in found]
        if stage and stage != "train" and "_model_" not in hook:
            fed = {model for route in self.run.loaders.routes.get(stage, ()) for model in route.models}
            return [(model, args) for model in here if model in fed]
        if hook in _OPTIMIZING:
            return self._optimizing(hook, here, args)
        return [(model, args) for model in here]

    def batches(self, stage: str, batch: Any, loader: int = 0, *, ended: bool = False) -> Iterator[tuple[Model, Any]]:
        """The models that this batch is for, each with its part."""
        routes = self.run.loaders.routes[stage]
        models = routes[loader].models
        if stage == "train":
            models = self._training(ended)
            batch = PerModel(batch) if routes[0].keyed else batch
        models = [model for model in models if model.runs_here]
        if len(models) > 1 and not isinstance(batch, PerModel | NoBatch | None):
            batch = self._one_each(batch, models)
        for model in models:
            own = _part(batch, model)
            if own is not None and not isinstance(own, NoBatch):
                model.batch, model.loader_index = own, routes[loader].number
                yield model, own

    def step(self, model: Model, hook: str, batch: Any, batch_idx: int) -> Any:
        arguments = [batch]
        if model.takes_batch_idx(hook):
            arguments.append(batch_idx)
        if model.loader_index is not None:
            arguments.append(model.loader_index)
        return model.call(hook, *arguments)

    def end_batch(self) -> None:
        self._copies = None, PerModel()
        for model in self.run.models:
            model.batch = model.loader_index = None

    def _training(self, ended: bool) -> list[Model]:
        """The models that have a training loader. At the end of a batch, those that have run it."""
        models = list(dict.fromkeys(model for route in self.run.loaders.routes["train"] for model in route.models))
        return [model for model in models if not ended or model.name in self.outputs]

    def _one_each(self, batch: Any, models: list[Model]) -> PerModel:
        """Models may change their batch in place, so all but the first get a copy."""
        if self._copies[0] is not batch:
            copies = {model.name: _copy_of(batch) for model in models[1:]}
            self._copies = batch, PerModel({models[0].name: batch, **copies})
        return self._copies[1]

    def _optimizing(self, hook: str, here: list[Model], args: tuple[Any, ...]) -> Calls:
        if not self.run.trainer.lightning_module.automatic_optimization:
            return [(model, args) for model in here if model.is_running]
        if hook.endswith("backward"):
            return [(model, args) for model in here if model.name in self.run.step.losses_in_batch]
        if hook == "on_before_optimizer_step":
            here = [model for model in here if model.name in self.run.step.models_with_loss]
        return [(model, (model.optimizers[0],)) for model in here]


class _Cloning(TorchFunctionMode):
    """A deep copy of a slice would copy the whole dataset that it is a slice of."""

    @override
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def _copy_of(batch: Any) -> Any:
    try:
        with _Cloning():
            return copy.deepcopy(batch)
    except TypeError as error:
        raise TypeError(
            f"Models that share a loader each get a copy of the batch, and this one cannot be copied: {error}. Give its"
            " class a `__deepcopy__`, or pass a dict with a loader for each model."
        ) from error


def _part(value: Any, model: Model) -> Any:
    return value.get(model.name) if isinstance(value, PerModel) else value


def _loader_index(model: Model) -> tuple[int, ...]:
    return () if model.loader_index is None else (model.loader_index,)
