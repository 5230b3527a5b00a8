"""Warnings that every rank would give."""

import warnings

import torch.distributed as dist


def on_first_rank(message: str) -> None:
    """Python itself shows the same message only once."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0:
        warnings.warn(message, stacklevel=2)
