"""What a rank does after an error, and when its script ends."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_sharedemb.distributed.collective import Server
from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.points import Point

from ..joint.framework import pl

_LINGER_SECONDS = 8.0


def save_checkpoint(
    trainer: pl.Trainer, control: Control, original: Callable[..., None], *args: Any, **kw: Any
) -> None:
    """A rescue checkpoint that cannot be written must not hide the error that called for it, or stop the clean-up."""
    try:
        with control.together():
            original(*args, **kw)
    except Exception as error:
        if not trainer.interrupted:
            raise
        warnings.warn(f"No checkpoint was saved after the error: {error}", stacklevel=1)


def answer_until_all_exit(control: Control) -> None:
    """A rank that has finished its script still holds rows that the others may look up."""
    held = list(Server.of(control).memories.values())  # the script's models may be garbage by now
    if hasattr(sys, "last_value") or Control.current is not control or not held:
        return
    # The others may instead be waiting for this rank in a call that we cannot see. That must fail, as if it had exited.
    with suppress(Exception), control.waiting.after(_LINGER_SECONDS, control.groups.abort_others):
        control.barrier(Point.SCRIPT_END)
