"""Showing the progress of reading or writing a file, and pieces of it in errors."""

import os

import torch
from tqdm.auto import tqdm

PROGRESS_DELAY_SECONDS = 2
_NAMES_SHOWN = 5
_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK"),  # Lightning and torchrun
    *("SLURM_PROCID", "JSM_NAMESPACE_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
)


def is_first_process() -> bool:
    """Whether this process reports for all. Every rank may read a file before there is a Trainer to number them."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return all(os.environ.get(name, "0") in ("0", "-1") for name in _RANK_VARIABLES)


def progress(verb: str, path: str, rows: int) -> tqdm:
    """Return a progress bar that shows only once the work has taken a while."""
    return tqdm(
        desc=f"{verb} {os.path.basename(path)}",
        total=rows or None,
        unit=" rows",
        unit_scale=True,
        delay=PROGRESS_DELAY_SECONDS,
        leave=False,
        disable=not is_first_process(),
    )


def quote(text: object) -> str:
    """Show a piece of a file in an error, however long it is."""
    shown = repr(text)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."


def quote_some(names: list[str]) -> str:
    """Show the first few of some names in an error."""
    shown = ", ".join(map(quote, names[:_NAMES_SHOWN]))
    if len(names) > _NAMES_SHOWN:
        return f"{shown} and {len(names) - _NAMES_SHOWN} more"
    return shown
