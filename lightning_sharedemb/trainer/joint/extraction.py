"""Write one model of a JointModule's checkpoint as a checkpoint of its own, with nothing of the others."""

import copy
import os
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.files.checkpoint import writer
from lightning_sharedemb.files.checkpoint.format import KEY, format_of, read

from ..loaders.position import loader_states
from .checkpoint import LISTS_BY_OPTIMIZER, TRAINED, WEIGHTS, model_part

_OF_THE_RUN = ("epoch", "global_step", "pytorch-lightning_version", "loops", "callbacks", "MixedPrecision")
"""Any other entry may hold anything of any model, so it goes along only if this model has added it."""
_AVERAGING_STATE = {"latest_update_step"}
"""All that WeightAveraging keeps among the callbacks' states."""


def extract_model(
    checkpoint: str | os.PathLike[str],
    name: str,
    destination: str | os.PathLike[str],
    *,
    weights_only: bool | None = None,
) -> None:
    """Write the model ``name`` of a JointModule's checkpoint as a checkpoint of its own, with its tables whole.

    The model's class loads the result with ``load_from_checkpoint``. It holds nothing of the other models but what they
    share with this one. No table is read into memory. ``weights_only`` is that of ``torch.load``.
    """
    whole = read(checkpoint, weights_only)
    own = whole.get(KEY, {})
    names = list(own.get("models", ()))
    if name not in names:
        remedy = f"Choose from {names}." if names else "It is one model's checkpoint already, so load it as it is."
        raise ValueError(f"{checkpoint} holds no model {name!r}. {remedy}")
    wanted = {*_OF_THE_RUN, *WEIGHTS, *LISTS_BY_OPTIMIZER, *own["models"][name]}
    part = model_part(whole, name)
    if TRAINED in part:
        wanted.add("averaging_state")
    part = {key: value for key, value in part.items() if key in wanted}
    if whole["state_dict"] and not any(key.partition(".")[0] in names for key in whole["state_dict"]):
        _recover_weights(whole, name, part, checkpoint)
    for key, places in own.get("tables", {}).get(name, {}).items():
        if key in part:
            part[key] += [whole[key][place] for place in places]
    if "callbacks" in part:
        part["callbacks"] = _own_callbacks(part["callbacks"], name, TRAINED in part)
    part[KEY] = {"format": format_of(part)}
    _keep_own_positions(own, name, part)
    if rounding := _under(f"{name}.", own.get("rounding", {})):
        part[KEY]["rounding"] = rounding
    for tensor in filter(_is_part_of_a_buffer, torch_compat.leaves(part)):
        tensor.data = tensor.data.clone()
    writer.save(part, destination)


def _recover_weights(whole: dict[str, Any], name: str, part: dict[str, Any], path: object) -> None:
    """Up to 0.2.0, a model's own WeightAveraging put its average in the place of all models' weights."""
    states = whole.get("callbacks", {})
    averaged = [key.partition("/")[0] for key, state in states.items() if _is_averaging(state)]
    if len(averaged) != 1 or TRAINED not in part:
        raise ValueError(f"{path} holds no weights of {name!r}: a callback has replaced them. Use another checkpoint.")
    if averaged == [name]:
        part["state_dict"] = whole["state_dict"]
    else:
        part["state_dict"] = part.pop(TRAINED)
        part.pop("averaging_state", None)


def _is_part_of_a_buffer(value: Any) -> bool:
    """torch would save the whole buffer, in which other models' weights may lie."""
    return (
        isinstance(value, Tensor) and value.layout is torch.strided and value.nbytes < value.untyped_storage().nbytes()
    )


def _own_callbacks(states: dict[Any, Any], name: str, is_averaged: bool) -> dict[str, Any]:
    """By the keys that they have when the model is trained alone. Of the Trainer's, only WeightAveraging stays."""
    found = {key: state for key, state in states.items() if is_averaged and "/" not in key and _is_averaging(state)}
    return found | _under(f"{name}/", states)


def _is_averaging(state: Any) -> bool:
    return isinstance(state, dict) and state.keys() == _AVERAGING_STATE


def _keep_own_positions(own: dict[str, Any], name: str, part: dict[str, Any]) -> None:
    """Those of the loaders that the model reads, on the ranks that run it."""
    if not loader_states(part):
        return
    part["loops"] = copy.deepcopy(part["loops"])
    states = loader_states(part)
    assert states is not None
    places = [place for place, model in enumerate(own.get("positions", ())) if model in (name, None)]
    if places and (saved := own.get("loaders")):
        ranks = saved["placement"].get(name, range(len(saved["states"])))
        by_rank = [[saved["states"][rank][place] for place in places] for rank in ranks]
        part[KEY]["loaders"] = {"placement": {}, "states": by_rank}
        states[:] = by_rank[0]
    else:
        states[:] = [states[place] for place in places]


def _under(prefix: str, entries: dict[Any, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in entries.items() if str(key).startswith(prefix)}
