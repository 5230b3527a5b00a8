"""The format of a checkpoint, which `docs/checkpoints.md` describes."""

from typing import Any

from lightning_sharedemb.files.checkpoint import reader
from lightning_sharedemb.ranks.control import Control

KEY = "lightning_sharedemb"
FORMAT = 2
"""The highest that this release reads. A checkpoint without a keyed table is written as format 1."""


def format_of(checkpoint: dict[str, Any]) -> int:
    """The format to write: 2 if the names in the state show a keyed table, and otherwise 1."""
    names = checkpoint.get("state_dict", {})
    for name in names:
        if name.endswith("waiting_keys"):
            prefix = name.removesuffix("waiting_keys")
            if f"{prefix}waiting_counts" in names:
                return 2
    return 1


def read(path: Any, weights_only: bool | None, control: Control | None = None) -> dict[str, Any]:
    checkpoint = reader.load(path, weights_only=weights_only, control=control)
    if not isinstance(checkpoint, dict):
        raise ValueError(f"{path} holds a {type(checkpoint).__name__}. Pass a file that a Lightning Trainer saved.")
    found = checkpoint.get(KEY, {}).get("format", 1)
    if found > FORMAT:
        raise ValueError(f"{path} has checkpoint format {found}, and this release reads up to {FORMAT}. Upgrade it.")
    return checkpoint
