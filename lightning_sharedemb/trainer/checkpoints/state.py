"""The files of checkpoints, and their paths."""

import os
import pickle
import re
from typing import Any

from typing_extensions import override

from lightning_sharedemb.files.checkpoint import writer
from lightning_sharedemb.files.checkpoint.format import read
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import fabric, pl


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
