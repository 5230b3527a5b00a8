"""Keep torchmetrics within a model's ranks, and show every model's logged values on every rank."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torchmetrics import Metric

from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.placement import Placement
from lightning_sharedemb.distributed.points import Point

from . import compat
from .framework import move_data_to_device, pl
from .model import Model

Values = dict[str, dict[str, Any]]


class Logs:
    """Wraps the Trainer's logging for one run."""

    def __init__(self, trainer: pl.Trainer, control: Control, models: Sequence[Model], placement: Placement) -> None:
        self._trainer = trainer
        self._control = control
        self._models = models
        self._placement = placement
        self._remote: dict[tuple[int, bool], Values] = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(compat.wrapped_metric_sync(self._sync_metric))
            if self._control.size > 1:
                for values, logging in zip(compat.LOGGED_VALUES, compat.LOGGING):
                    stack.enter_context(values.wrapped(self._trainer, partial(self._values, values.of(self._trainer))))
                    stack.enter_context(logging.wrapped(self._trainer, self._log))
            yield

    def share(self) -> None:
        """Send each model's values from its first rank to the ranks that do not run it. Every rank calls it."""
        trainer = self._trainer
        if not self._placement.is_split:
            return
        on_step, values = compat.logged_values(trainer)
        sent = _of(values, [model for model in self._models if model.ranks[0] == self._control.rank])
        remote: Values = {kind: {} for kind in values}
        for posted in self._control.gather(Point.LOGGED_VALUES, move_data_to_device(sent, "cpu")):
            for kind, some in _of(posted, [model for model in self._models if not model.runs_here]).items():
                remote[kind].update(move_data_to_device(some, trainer.strategy.root_device))
        self._remote[id(compat.results(trainer)), on_step] = remote
        compat.show_values(trainer, remote)

    def _log(self, original: Callable[..., None], key: str, *args: Any) -> None:
        with self._control.within(self._control.running, repr(key)):
            original(key, *args)

    def _values(self, collected: Any, original: Callable[[bool], Values], on_step: bool) -> Values:
        """Reduce in the order of the names, since ranks may have logged them first in different orders."""
        if not on_step:
            for key, compute in sorted(compat.epoch_computations(collected).items()):
                with self._control.within(self._control.running, repr(key)):
                    compute()
        values = original(on_step)
        for kind, some in self._remote.get((id(collected), on_step), {}).items():
            values[kind].update(some)
        return values

    def _sync_metric(self, original: Callable[..., None], metric: Metric, process_group: Any) -> None:
        control = self._control
        ranks = control.ranks_of(process_group)
        is_outside_any_model = process_group is None and ranks == control.everyone  # as when Lightning computes it
        if self._placement.is_split and is_outside_any_model:
            holders = (model for model in self._models if any(part is metric for part in model.module.modules()))
            ranks = next((model.ranks for model in holders if model.runs_here), ranks)
        if len(ranks) > 1:
            where = Point.METRIC.of(f"{type(metric).__name__} {control.subject}".strip())
            with control.lending_group(where, ranks) as group:
                original(process_group=group)


def _of(values: Values, models: Sequence[Model]) -> Values:
    prefixes = tuple(f"{model.name}/" for model in models)
    found = {}
    for kind, some in values.items():
        found[kind] = {key: value for key, value in some.items() if key.startswith(prefixes)}
    return found
