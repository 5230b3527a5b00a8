"""Keep what belongs to a table together in a checkpoint, whatever a hook has done to its ``state_dict``."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_sharedemb.embedding.base import TableModule
from lightning_sharedemb.files.checkpoint.format import KEY
from lightning_sharedemb.store.precision import Precision


def complete(checkpoint: dict[str, Any], root: nn.Module) -> None:
    """Call it after the hooks, on every rank."""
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


def _precisions(state: dict[str, Any], root: nn.Module) -> dict[str, Precision]:
    """Of the 16-bit tables in the state, by the name of their rows."""
    precisions = {f"{prefix}weight": module.row_precision for prefix, module in _modules(root).items()}
    return {name: precision for name, precision in precisions.items() if precision and name in state}


def _modules(root: nn.Module) -> dict[str, TableModule]:
    modules = root.named_modules(remove_duplicate=False)
    return {f"{path}.": module for path, module in modules if isinstance(module, TableModule)}
