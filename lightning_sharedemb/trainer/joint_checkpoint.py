"""One model's part of a JointModule's checkpoint."""

import os
from collections import OrderedDict
from typing import Any

import lightning.pytorch as pl

from lightning_sharedemb.storage import archive
from lightning_sharedemb.trainer import compat
from lightning_sharedemb.trainer.checkpoint import FORMAT, KEY, read
from lightning_sharedemb.trainer.run import Run

_PER_MODEL = ("state_dict", "optimizer_states", "lr_schedulers")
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
    archive.save({**model_part(whole, name), KEY: {"format": FORMAT}}, destination)


def describe(checkpoint: dict[str, Any], run: Run) -> None:
    """Record which model each saved optimizer and scheduler belongs to. A table's own belongs to none."""
    own = checkpoint.setdefault(KEY, {})
    own["models"] = {}
    if "optimizer_states" in checkpoint:
        models = {optimizer: owner.model for optimizer, owner in run.owners.items()}
        own["optimizer_states"] = [models[optimizer] for optimizer in run.trainer.optimizers]
        own["lr_schedulers"] = [models[config.scheduler.optimizer] for config in run.trainer.lr_scheduler_configs]


def hyperparameters(model: pl.LightningModule) -> dict[str, Any]:
    """What Lightning saves of a lone model's."""
    if not model.hparams:
        return {}
    name = compat.hyperparameters_name(model)
    return {"hyper_parameters": dict(model.hparams), **({} if name is None else {"hparams_name": name})}


def model_part(checkpoint: dict[str, Any], name: str) -> dict[str, Any]:
    """What the checkpoint would be if the model had been trained alone. It shares the tensors."""
    part = {key: value for key, value in checkpoint.items() if key not in (KEY, *_HYPERPARAMETERS)}
    own = checkpoint.get(KEY, {})
    prefix = f"{name}."
    state = checkpoint["state_dict"]
    part["state_dict"] = OrderedDict(
        (key.removeprefix(prefix), v) for key, v in state.items() if key.startswith(prefix)
    )
    for key in _PER_MODEL[1:]:
        if key in checkpoint:
            part[key] = [saved for saved, owner in zip(checkpoint[key], own.get(key, ())) if owner == name]
    return {**part, **own.get("models", {}).get(name, {})}


def merge_weights(checkpoint: dict[str, Any], name: str, part: dict[str, Any]) -> None:
    """Take over whatever a model's hook did to the ``state_dict`` of its part."""
    state, prefix = checkpoint["state_dict"], f"{name}."
    for key in [key for key in state if key.startswith(prefix) and key.removeprefix(prefix) not in part["state_dict"]]:
        del state[key]
    state.update({prefix + key: value for key, value in part["state_dict"].items()})


def extras(checkpoint: dict[str, Any], part: dict[str, Any]) -> dict[str, Any]:
    """What a model's part holds beyond the joint checkpoint: its hyperparameters, and whatever its hook has added."""
    return {key: v for key, v in part.items() if key not in _PER_MODEL and checkpoint.get(key, checkpoint) is not v}
