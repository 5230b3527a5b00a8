"""One model's part of a JointModule's checkpoint."""

import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from lightning_sharedemb.storage import archive
from lightning_sharedemb.storage.checkpoint import KEY, format_of, read

from . import compat
from .framework import pl
from .routing import JointRun

_LISTS_BY_OPTIMIZER = ("optimizer_states", "lr_schedulers")
_PER_MODEL = ("state_dict", *_LISTS_BY_OPTIMIZER)
_HYPERPARAMETERS = ("hyper_parameters", "hparams_name", "hparams_type")


def extract_model(
    checkpoint: str | os.PathLike[str],
    name: str,
    destination: str | os.PathLike[str],
    *,
    weights_only: bool | None = None,
) -> None:
    """Write the model ``name`` of a JointModule's checkpoint as a checkpoint of its own, with its tables whole.

    The model's class loads the result with ``load_from_checkpoint``. No table is read into memory. ``weights_only`` is
    that of ``torch.load``.
    """
    whole = read(checkpoint, weights_only)
    names = list(whole.get(KEY, {}).get("models", ()))
    if name not in names:
        remedy = f"Choose from {names}." if names else "It is one model's checkpoint already, so load it as it is."
        raise ValueError(f"{checkpoint} holds no model {name!r}. {remedy}")
    part = model_part(whole, name)
    archive.save({**part, KEY: {"format": format_of(part)}}, destination)


def add_models(
    checkpoint: dict[str, Any],
    models: Mapping[str, pl.LightningModule],
    arguments: dict[str, Any],
    run: JointRun | None,
) -> None:
    """Run each model's hook on its part, and record what is whose. The parent of a spawn has no ``run``."""
    own = checkpoint.setdefault(KEY, {})
    own.update(arguments=arguments, models={})
    if run and "optimizer_states" in checkpoint:  # a table's own optimizer belongs to no model
        names = {managed.optimizer: managed.model for managed in run.optimizers}
        own["optimizer_states"] = [names[optimizer] for optimizer in run.trainer.optimizers]
        own["lr_schedulers"] = [names[config.scheduler.optimizer] for config in run.trainer.lr_scheduler_configs]
    for number, (name, model) in enumerate(models.items()):
        part = model_part(checkpoint, name) | _hyperparameters(model)
        model.on_save_checkpoint(part)
        _merge_weights(checkpoint, name, part)
        added = {}
        for key, value in part.items():
            is_unchanged = key in checkpoint and checkpoint[key] is value
            if key not in _PER_MODEL and not is_unchanged:
                added[key] = value
        if run:
            added = run.models[number].from_first_rank(added)
        own["models"][name] = added


def restore_models(checkpoint: dict[str, Any], models: Mapping[str, pl.LightningModule]) -> None:
    """Run each model's hook on its part, before the weights are loaded."""
    for name, model in models.items():
        part = model_part(checkpoint, name)
        model.on_load_checkpoint(part)
        if not model.strict_loading:
            part["state_dict"] = {key: part["state_dict"].get(key, value) for key, value in model.state_dict().items()}
        _merge_weights(checkpoint, name, part)


def _hyperparameters(model: pl.LightningModule) -> dict[str, Any]:
    """What Lightning saves of a lone model's."""
    if not model.hparams:
        return {}
    saved: dict[str, Any] = {"hyper_parameters": dict(model.hparams)}
    name = compat.hyperparameters_name(model)
    if name is not None:
        saved["hparams_name"] = name
    return saved


def model_part(checkpoint: dict[str, Any], name: str) -> dict[str, Any]:
    """What the checkpoint would be if the model had been trained alone. It shares the tensors."""
    part = {key: value for key, value in checkpoint.items() if key not in (KEY, *_HYPERPARAMETERS)}
    own = checkpoint.get(KEY, {})
    prefix = f"{name}."
    state = checkpoint["state_dict"]
    part["state_dict"] = OrderedDict(
        (key.removeprefix(prefix), value) for key, value in state.items() if key.startswith(prefix)
    )
    for key in _LISTS_BY_OPTIMIZER:
        if key in checkpoint:
            part[key] = [saved for saved, model in zip(checkpoint[key], own.get(key, ())) if model == name]
    return {**part, **own.get("models", {}).get(name, {})}


def _merge_weights(checkpoint: dict[str, Any], name: str, part: dict[str, Any]) -> None:
    """Take over whatever a model's hook did to the ``state_dict`` of its part."""
    state, prefix = checkpoint["state_dict"], f"{name}."
    for key in [key for key in state if key.startswith(prefix) and key.removeprefix(prefix) not in part["state_dict"]]:
        del state[key]
    state.update({prefix + key: value for key, value in part["state_dict"].items()})
