"""The format of a checkpoint, which `docs/checkpoints.md` describes."""

from typing import Any

from lightning_sharedemb.storage import archive

KEY = "lightning_sharedemb"
FORMAT = 1


def read(path: Any, weights_only: bool | None, verify: bool = True) -> dict[str, Any]:
    checkpoint = archive.load(path, weights_only=weights_only, verify=verify)
    if not isinstance(checkpoint, dict):
        raise ValueError(f"{path} holds a {type(checkpoint).__name__}. Pass a file that a Lightning Trainer saved.")
    if (found := checkpoint.get(KEY, {}).get("format", FORMAT)) > FORMAT:
        raise ValueError(f"{path} has checkpoint format {found}, and this release reads up to {FORMAT}. Upgrade it.")
    return checkpoint
