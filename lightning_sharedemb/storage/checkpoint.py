"""The format of a checkpoint, which `docs/checkpoints.md` describes."""

from typing import Any

from lightning_sharedemb.storage import archive

KEY = "lightning_sharedemb"
FORMAT = 2
"""The highest that this release reads. A checkpoint without a keyed table is written as format 1."""


def format_of(checkpoint: dict[str, Any]) -> int:
    """Told by the names in a keyed table's state."""
    names = checkpoint.get("state_dict", {})
    prefixes = [name.removesuffix("waiting_keys") for name in names if name.endswith("waiting_keys")]
    return 2 if any(f"{prefix}waiting_counts" in names for prefix in prefixes) else 1


def read(path: Any, weights_only: bool | None, verify: bool = True) -> dict[str, Any]:
    checkpoint = archive.load(path, weights_only=weights_only, verify=verify)
    if not isinstance(checkpoint, dict):
        raise ValueError(f"{path} holds a {type(checkpoint).__name__}. Pass a file that a Lightning Trainer saved.")
    if (found := checkpoint.get(KEY, {}).get("format", 1)) > FORMAT:
        raise ValueError(f"{path} has checkpoint format {found}, and this release reads up to {FORMAT}. Upgrade it.")
    return checkpoint
