"""What a rank does when its script ends."""

import atexit
import sys
from contextlib import suppress

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.transport.server import Server

_LINGER_SECONDS = 8.0


def linger_at_exit(control: Control | None, always: bool = False) -> None:
    """It replaces any earlier call. ``always`` is for a run without an end, which would take an exit for a death."""
    atexit.unregister(answer_until_all_exit)
    if control is not None and control.size > 1:
        atexit.register(answer_until_all_exit, control, always)


def answer_until_all_exit(control: Control, always: bool = False) -> None:
    """A rank that has finished its script still holds rows that the others may look up."""
    if hasattr(sys, "last_value") and Control.current is control:  # An error has ended it, maybe in a loop of its own.
        with suppress(Exception):
            control.waiting.report(sys.last_value or RuntimeError())
        return
    server = Server.of(control)
    held = [*server.stores.values(), *server.columns.values()]  # the script's models may be garbage by now
    if Control.current is not control or not (held or always):
        return
    # The others may instead be waiting for this rank in a call that we cannot see. That must fail, as if it had exited.
    with suppress(Exception), control.waiting.after(_LINGER_SECONDS, control.groups.abort_others):
        control.barrier(Point.SCRIPT_END)
