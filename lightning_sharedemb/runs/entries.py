"""The entries of a checkpoint for a model and for an optimizer."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_sharedemb.embedding.base import TableModule
from lightning_sharedemb.embedding.module import SharedEmbedding
from lightning_sharedemb.files.checkpoint.format import KEY
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.optim.state import saved_state
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.precision import Precision, narrowed
from lightning_sharedemb.weight.views.view import TableView


def complete(checkpoint: dict[str, Any], root: nn.Module) -> None:
    """Keep what belongs to a table together, whatever a hook has done to the ``state_dict``. Every rank calls it."""
    if "state_dict" not in checkpoint:
        return
    state = checkpoint["state_dict"] = copy.copy(checkpoint["state_dict"])
    for prefix, module in _modules(root).items():
        module.complete_state(state, prefix)
    precisions = _precisions(state, root)
    if precisions:  # a state dict has these in its metadata, which a hook that builds another one drops
        checkpoint.setdefault(KEY, {})["rounding"] = {name: [p.seed, p.updates] for name, p in precisions.items()}


def restore_rounding(checkpoint: Mapping[str, Any], root: nn.Module) -> None:
    saved = checkpoint.get(KEY, {}).get("rounding", {})
    for name, precision in _precisions(checkpoint["state_dict"], root).items():
        if name in saved:
            precision.continue_from(*saved[name])


def without_aliases_of_grown(state: dict[str, Any], root: nn.Module) -> dict[str, Any]:
    """A growable table loads its own rows. A layer that is tied to it would refuse their shape, so it gets itself."""
    modules = dict(root.named_modules(remove_duplicate=False))
    growable = {path: each for path, each in modules.items() if isinstance(each, SharedEmbedding) and each.growable}
    weights = {table.weight for path, table in growable.items() if f"{path}.weight" in state}
    state = copy.copy(state)
    for name, parameter in root.named_parameters(remove_duplicate=False):
        if parameter in weights and name in state and name.removesuffix(".weight") not in growable:
            state[name] = parameter
    return state


def with_16_bit_rows(state: dict[str, Any], root: nn.Module) -> dict[str, Any]:
    """A table that no run holds, as in the parent of a spawn, has its whole dtype. It is saved as a run would."""
    tables = [table for table in root.modules() if isinstance(table, SharedEmbedding)]
    dtypes = {table.weight: table.storage_dtype for table in tables if table.storage_dtype}
    stored = {}
    for name, weight in root.named_parameters(remove_duplicate=False):
        if weight in dtypes and type(state.get(name)) is Tensor:
            if weight not in stored:
                stored[weight] = narrowed(state[name], dtypes[weight])
            state[name] = stored[weight]
    return state


def optimizer_state(managed: ManagedOptimizer, control: Control) -> dict[str, Any]:
    """An optimizer's state as its model's first rank has it, with views for columns. Every rank calls it."""
    if managed.shards_its_state:
        return _consolidated(managed.optimizer, control)
    saved, source = saved_state(managed), managed.ranks[0]
    if source == 0:
        return saved
    shards = {
        number: state
        for number, state in saved["state"].items()
        if any(isinstance(value, TableView) for value in state.values())
    }
    sent = {}
    if control.rank == source:
        sent = {**saved, "state": {n: state for n, state in saved["state"].items() if n not in shards}}
    first = control.broadcast(Point.CHECKPOINT, apply_to_collection(sent, Tensor, Tensor.cpu), source)
    return {**first, "state": dict(sorted({**first["state"], **shards}.items()))}


def _consolidated(optimizer: Any, control: Control) -> dict[str, Any]:
    with control.lending_group(Point.CHECKPOINT, control.everyone):
        optimizer.consolidate_state_dict()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # torch does not wait for its copies to the host.
    return optimizer.state_dict() if control.rank == 0 else {}


def _precisions(state: dict[str, Any], root: nn.Module) -> dict[str, Precision]:
    """Of the 16-bit tables in the state, by the name of their rows."""
    precisions = {f"{prefix}weight": module.row_precision for prefix, module in _modules(root).items()}
    return {name: precision for name, precision in precisions.items() if precision and name in state}


def _modules(root: nn.Module) -> dict[str, TableModule]:
    modules = root.named_modules(remove_duplicate=False)
    return {f"{path}.": module for path, module in modules if isinstance(module, TableModule)}
