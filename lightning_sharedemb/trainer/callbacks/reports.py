"""Show the tables in Lightning's model summary and in its simple profiler."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from lightning_sharedemb.base import profiling
from lightning_sharedemb.table.table import Table

from ..base import compat
from ..base.framework import pl
from ..base.private import Patches


def attach(trainer: Any, tables: Mapping[Tensor, Table], patches: Patches) -> None:
    for callback in compat.callbacks(trainer):
        if isinstance(callback, pl.callbacks.ModelSummary):
            patches.wrap(callback, "on_fit_start", partial(_summarize, tables))
    if isinstance(trainer.profiler, pl.profilers.SimpleProfiler):  # Its `start` would refuse a second thread's lookup.
        durations = compat.recorded_durations(trainer.profiler)
        patches.set(profiling, timer=lambda stage, seconds: durations[stage].append(seconds))


def _summarize(tables: Mapping[Tensor, Table], original: Callable[..., None], *args: Any) -> None:
    """The summary asks each parameter for its size, and that of a keyed table has no rows."""
    with Patches() as patches:
        for weight, table in tables.items():
            patches.set(weight, numel=partial(int, table.total_rows() * table.width))
        original(*args)
