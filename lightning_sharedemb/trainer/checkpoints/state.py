"""What the strategy puts into a checkpoint and takes out of it, besides the tables."""

import copy
import os
import pickle
import re
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharedemb.embedding.module import SharedEmbedding
from lightning_sharedemb.files.checkpoint import writer
from lightning_sharedemb.files.checkpoint.format import read
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.optim.state import saved_state
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.precision import narrowed
from lightning_sharedemb.weight.views.view import TableView

from ..base import compat
from ..base.framework import fabric, move_data_to_device, pl


class CheckpointFiles(fabric.plugins.TorchCheckpointIO):
    """Writes beside the target and renames. Reads by mapping, and refuses a damaged file."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("storage_options needs a CheckpointIO plugin that uses it. Pass one in `plugins`.")
        writer.save(checkpoint, path)

    @override
    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_safely(path, weights_only)


def read_safely(path: Any, weights_only: bool | None, control: Control | None = None) -> dict[str, Any]:
    """With torch's default, which refuses unknown classes. torch's advice fails where the Trainer takes no argument."""
    try:
        return read(path, weights_only, control)
    except pickle.UnpicklingError as error:
        if not compat.LOADING_TAKES_WEIGHTS_ONLY:
            error.add_note(
                f"If you trust {path}, allow the class that is named above before the run, with"
                " `torch.serialization.add_safe_globals([TheClass])`. This Lightning's Trainer has no `weights_only`."
            )
        raise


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
    first = control.broadcast(Point.CHECKPOINT, move_data_to_device(sent, "cpu"), source)
    return {**first, "state": dict(sorted({**first["state"], **shards}.items()))}


def _consolidated(optimizer: Any, control: Control) -> dict[str, Any]:
    with control.lending_group(Point.CHECKPOINT, control.everyone):
        optimizer.consolidate_state_dict()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # torch does not wait for its copies to the host.
    return optimizer.state_dict() if control.rank == 0 else {}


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


def _savers(trainer: pl.Trainer) -> list[pl.callbacks.ModelCheckpoint]:
    return [callback for callback in compat.callbacks(trainer) if isinstance(callback, pl.callbacks.ModelCheckpoint)]


def share_paths(trainer: pl.Trainer, control: Control) -> None:
    """Give every rank the paths of the checkpoints that rank 0 has written."""
    paths = [(saver.best_model_path, saver.last_model_path) for saver in _savers(trainer)]
    for saver, first in zip(_savers(trainer), control.broadcast(Point.CHECKPOINT_PATHS, paths)):
        saver.best_model_path, saver.last_model_path = first


def is_named_last(path: Any, trainer: pl.Trainer | None) -> bool:
    """``save_last="link"`` makes such a name point to another checkpoint, often the best, which a save must spare."""
    names = {pl.callbacks.ModelCheckpoint.CHECKPOINT_NAME_LAST + pl.callbacks.ModelCheckpoint.FILE_EXTENSION}
    if trainer is not None:
        for saver in _savers(trainer):
            names |= {saver.CHECKPOINT_NAME_LAST + saver.FILE_EXTENSION, os.path.basename(saver.last_model_path)}
    return re.sub(r"-v\d+(?=\.\w+$)", "", os.path.basename(path)) in names
