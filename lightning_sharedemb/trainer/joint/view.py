"""The Trainer as one model sees it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from ..base import compat
from ..base.framework import pl
from ..loaders.routes import Loaders
from ..models.model import Model, sampler_arguments

_BATCH_COUNTS = {"sanity_val": "val", "val": "val", "test": "test", "predict": "predict"}
_LOADERS = ("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders")
_METRICS = ("callback_metrics", "logged_metrics", "progress_bar_metrics")


class Proxy:
    """Stands for ``target``, but for the attributes in ``own``, each a function that gives the present value."""

    def __init__(self, target: Any, **own: Callable[[], Any]) -> None:
        vars(self).update(_target=target, _own=own)

    def __getattr__(self, name: str) -> Any:
        own = vars(self)["_own"]
        return own[name]() if name in own else getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._own:
            raise AttributeError(f"One model cannot replace trainer.{name} for the others. Change it in place.")
        setattr(self._target, name, value)

    @override
    def __reduce__(self) -> Any:
        return type(None), ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)


def trainer_view(trainer: pl.Trainer, model: Model, loaders: Loaders) -> Any:
    """A Trainer that has only this model, its optimizers and its loaders, and that files its logs under its name."""
    shared: dict[str, Callable[[], Any]] = {
        "lightning_module": lambda: model.module,
        "model": lambda: model.module,
        "distributed_sampler_kwargs": lambda: sampler_arguments(model.ranks, model.control.rank),
        "optimizers": lambda: model.optimizers,
        "lr_scheduler_configs": lambda: model.schedulers,
    }
    of_strategy: dict[str, Callable[[], Any]] = {
        **shared,
        compat.lightning_optimizers.name: partial(_wrappers, trainer, model),
    }
    if not model.is_lone and model.module.automatic_optimization:
        of_strategy["optimizer_step"] = lambda: _step_directly
    strategy = Proxy(trainer.strategy, **of_strategy)
    own = {**shared, "strategy": lambda: strategy}
    if model.is_lone:
        return Proxy(trainer, **own)
    for name, stage in _BATCH_COUNTS.items():
        own[f"num_{name}_batches"] = partial(_batch_counts, trainer, model, loaders, f"num_{name}_batches", stage)
    for name in _METRICS:
        own[name] = partial(_metrics, trainer, model, name)
    for name in _LOADERS:
        own[name] = partial(_loaders, trainer, model, name)
    own["estimated_stepping_batches"] = lambda: model.own_steps(trainer.estimated_stepping_batches)
    own[compat.results.name] = lambda: None if compat.results(trainer) is None else _Results(trainer, model)
    return Proxy(trainer, **own)


def _step_directly(optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
    """A model's ``optimizer_step`` hook runs inside the step of all, which the precision plugin has already begun."""
    return optimizer.step(closure, **kwargs)


def _wrappers(trainer: pl.Trainer, model: Model) -> list[Any]:
    if model.is_lone:
        return compat.lightning_optimizers(trainer.strategy)[: len(model.optimizers)]
    return model.lightning_optimizers


def _batch_counts(trainer: pl.Trainer, model: Model, loaders: Loaders, name: str, stage: str) -> list[Any]:
    routes = loaders.routes.get(stage, ())
    return [count for count, route in zip(getattr(trainer, name), routes) if model in route.models]


def _metrics(trainer: pl.Trainer, model: Model, name: str) -> dict[str, Any]:
    values, prefix = getattr(trainer, name), f"{model.name}/"
    return {**values, **{key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}}


def _loaders(trainer: pl.Trainer, model: Model, name: str) -> Any:
    found = getattr(trainer, name)
    return found.get(model.name) if isinstance(found, dict) else found


class _Results:
    """Where one model's ``self.log`` goes."""

    def __init__(self, trainer: pl.Trainer, model: Model) -> None:
        self._all = compat.results(trainer)
        self._model = model

    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        model = self._model
        name = f"{model.name}/{name}"
        if options["add_dataloader_idx"] and model.loader_index is not None:
            name += f"/dataloader_idx_{model.loader_index}"
        # Lightning numbers the loaders of all models together, and would take the batch size from all their batches.
        self._all.dataloader_idx, self._all.batch, self._all.batch_size = None, model.batch, None
        options["sync_dist_group"] = model.control.ranks_of(options["sync_dist_group"])
        self._all.log(hook, name, value, **options)

    def reset(self, metrics: bool, fx: str) -> None:
        for item in self._all.values():
            if item.is_tensor != metrics and item.meta.fx == fx and item.meta.name.startswith(f"{self._model.name}/"):
                item.reset()
