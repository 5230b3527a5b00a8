"""One model's part of a JointModule's checkpoint, which is what its hooks and its callbacks see."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.embedding.discovery import EMBEDDINGS
from lightning_sharedemb.files.checkpoint.format import KEY

from ..base import compat
from ..base.framework import CombinedLoader, pl
from ..loaders.position import is_stateful, loader_states
from .routing import JointRun

TRAINED = "current_model_state"
"""Where WeightAveraging keeps the trained weights, while ``state_dict`` has their average."""
WEIGHTS = ("state_dict", TRAINED)
LISTS_BY_OPTIMIZER = ("optimizer_states", "lr_schedulers")
_HYPERPARAMETERS = ("hyper_parameters", "hparams_name", "hparams_type")


def add_models(
    checkpoint: dict[str, Any],
    models: Mapping[str, pl.LightningModule],
    arguments: dict[str, Any],
    run: JointRun | None,
) -> None:
    """Run each model's hook on its part, and record what is whose. The parent of a spawn has no ``run``."""
    own = checkpoint.setdefault(KEY, {})
    own["arguments"] = arguments
    of_callbacks = {key: value for added in own.get("models", {}).values() for key, value in added.items()}
    for name, model in models.items():
        run_save_hook(checkpoint, name, model, model.on_save_checkpoint, run)
    own["models"] = {name: own["models"][name] for name in models}
    for key in of_callbacks.keys() - _HYPERPARAMETERS:  # where a reader of the file looks for a callback's entries
        checkpoint.setdefault(key, of_callbacks[key])


def run_save_hook(
    checkpoint: dict[str, Any],
    name: str,
    model: pl.LightningModule,
    hook: Callable[[dict[str, Any]], None],
    run: JointRun | None,
) -> None:
    """Call the model's hook, or a callback's, on its part, and keep the changes as its own. Every rank calls it."""
    own = checkpoint.setdefault(KEY, {})
    if run and "models" not in own:
        _record_owners(checkpoint, run)
    added = own.setdefault("models", {}).setdefault(name, _hyperparameters(model))
    part = model_part(checkpoint, name)
    before = dict(part)
    hook(part)
    _merge_weights(checkpoint, name, part)
    added = {
        key: value
        for key, value in part.items()
        if key not in (*WEIGHTS, *LISTS_BY_OPTIMIZER)
        and (key in added or key not in before or before[key] is not value)
    }
    if run:
        added = run.models.by_name[name].from_first_rank(added)
    own["models"][name] = added


def restore_models(checkpoint: dict[str, Any], models: Mapping[str, pl.LightningModule]) -> None:
    """Run each model's hook on its part, before the weights are loaded."""
    averaged = []
    for name, model in models.items():
        part = model_part(checkpoint, name)
        model.on_load_checkpoint(part)
        if not model.strict_loading:
            part["state_dict"] = {key: part["state_dict"].get(key, value) for key, value in model.state_dict().items()}
        _merge_weights(checkpoint, name, part)
        if TRAINED in part:
            averaged.append(name)
    if 0 < len(averaged) < len(models):
        _share_averages(checkpoint["state_dict"], models, averaged)


def model_part(checkpoint: dict[str, Any], name: str) -> dict[str, Any]:
    """The checkpoint with this model's weights, optimizers and entries in place of all. It shares the tensors."""
    part = {key: value for key, value in checkpoint.items() if key not in (KEY, TRAINED, *_HYPERPARAMETERS)}
    own = checkpoint.get(KEY, {})
    part["state_dict"] = torch_compat.state_of_child(checkpoint["state_dict"], name)
    if trained := torch_compat.state_of_child(checkpoint.get(TRAINED, {}), name):
        part[TRAINED] = trained
    for key in LISTS_BY_OPTIMIZER:
        if key in checkpoint:
            part[key] = [saved for saved, model in zip(checkpoint[key], own.get(key, ())) if model == name]
    return {**part, **own.get("models", {}).get(name, {})}


def _record_owners(checkpoint: dict[str, Any], run: JointRun) -> None:
    """Lightning keeps the optimizers, the schedulers and the loaders' positions of all models in three lists."""
    own, trainer = checkpoint[KEY], run.trainer
    if loader_states(checkpoint):
        own["positions"] = _models_of_positions(trainer.train_dataloader)
    if "optimizer_states" not in checkpoint:
        return
    managed = {each.optimizer: each for each in run.optimizers}
    lists = {
        "optimizer_states": [managed[optimizer] for optimizer in trainer.optimizers],
        "lr_schedulers": [managed[config.scheduler.optimizer] for config in trainer.lr_scheduler_configs],
    }
    for key, entries in lists.items():
        own[key] = [entry.model for entry in entries]  # A table's own optimizer belongs to no model.
        tables = {place: next(iter(each.parameters())) for place, each in enumerate(entries) if each.belongs_to_table}
        for model in run.models if tables else ():
            weights = dict.fromkeys(each.weight for each in model.module.modules() if isinstance(each, EMBEDDINGS))
            places = [place for weight in weights for place, table in tables.items() if table is weight]
            own.setdefault("tables", {}).setdefault(model.name, {})[key] = places


def _models_of_positions(loaders: Any) -> list[str | None]:
    """For each loader whose position Lightning saves, the model that reads it, or ``None`` if all do."""
    by_model: Mapping[Any, Any] = loaders if isinstance(loaders, Mapping) else {None: loaders}
    return [
        name for name, given in by_model.items() for loader in CombinedLoader(given).flattened if is_stateful(loader)
    ]


def _hyperparameters(model: pl.LightningModule) -> dict[str, Any]:
    """What Lightning saves of a lone model's."""
    if not model.hparams:
        return {}
    saved: dict[str, Any] = {"hyper_parameters": dict(model.hparams)}
    if name := getattr(model, compat.HYPERPARAMETERS_NAME, None):
        saved["hparams_name"] = name
    return saved


def _merge_weights(checkpoint: dict[str, Any], name: str, part: dict[str, Any]) -> None:
    """Take over whatever a hook did to the weights of a model's part."""
    prefix = f"{name}."
    for kind in WEIGHTS:
        if kind in part:
            state = checkpoint.setdefault(kind, {})
            for key in [key for key in state if key.startswith(prefix) and key.removeprefix(prefix) not in part[kind]]:
                del state[key]
            state.update({prefix + key: value for key, value in part[kind].items()})


def _share_averages(state: dict[str, Any], models: Mapping[str, pl.LightningModule], averaged: list[str]) -> None:
    """A parameter that one model averages is loaded as that average, as in validation, whichever model loads last."""
    averages = {}
    for name in sorted(models, key=lambda name: name not in averaged):
        for key, parameter in models[name].named_parameters(name, remove_duplicate=False):
            if key in state and name in averaged:
                averages[parameter] = state[key]
            elif key in state and parameter in averages:
                state[key] = averages[parameter]
