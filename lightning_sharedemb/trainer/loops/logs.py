"""Give every rank the values that the models log, also those of batches that it has had no part in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Placement
from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import move_data_to_device, pl
from ..models.model import NEEDS_A_BATCH, Model
from .metrics import sync_metric

Values = dict[str, dict[str, Any]]


class Logs:
    """Wraps the Trainer's logging for one run."""

    def __init__(self, trainer: pl.Trainer, control: Control, models: Sequence[Model], placement: Placement) -> None:
        self._trainer = trainer
        self._control = control
        self._models = models
        self._placement = placement
        self._evaluating: tuple[int, Sequence[Model]] = 0, models
        self._remote: dict[tuple[int, bool], Values] = {}
        self._unlogged: list[tuple[int, int, dict[str, Any]]] = []
        """The loader, step and values of evaluation batches that rank 0, which has the loggers, has not run."""
        self._computed: WeakValueDictionary[int, Metric] = WeakValueDictionary()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(compat.wrapped_metric_sync(self._sync_metric))
            if self._control.size > 1:
                for values, logging in zip(compat.LOGGED_VALUES, compat.LOGGING):
                    stack.enter_context(values.wrapped(self._trainer, partial(self._values, values.of(self._trainer))))
                    stack.enter_context(logging.wrapped(self._trainer, self._update))
                    collected = logging.of(self._trainer)
                    log = torch.compiler.disable(partial(self._log, collected.log))  # as Lightning's own is
                    stack.enter_context(patched(collected, log=log))
            stack.enter_context(compat.LOG_EVALUATION_STEP.wrapped(self._trainer, self._log_evaluation_step))
            yield

    def share(self) -> None:
        """Send each model's values from its first rank with a batch to those without. Every rank calls it."""
        trainer, rank = self._trainer, self._control.rank
        if not (self._placement.is_split or any(model.absent for model in self._models)):
            return
        on_step, values = compat.logged_values(trainer)
        sent = _of(values, [model for model in self._models if model.present[0] == rank])
        remote: Values = {kind: {} for kind in values}
        for posted in self._control.gather(Point.LOGGED_VALUES, move_data_to_device(sent, "cpu")):
            for kind, some in _of(posted, [model for model in self._models if rank not in model.present]).items():
                remote[kind].update(move_data_to_device(some, trainer.strategy.root_device))
        self._remote[id(compat.results(trainer)), on_step] = remote
        compat.show_values(trainer, remote)

    def forget_results(self) -> None:
        """After a step that some ranks have left out. What torchmetrics has cached then differs between the ranks."""
        for metric in self._computed.values():
            compat.forget_result(metric)

    def begin_batch(self) -> None:
        if not self._placement.is_split:
            self._remote.clear()

    def begin_evaluation_batch(self, loader: int, models: Sequence[Model]) -> None:
        self._evaluating = loader, models

    def join_epoch(self) -> None:
        """After a pass over a loader, make each value for the epoch that of all batches. Every rank calls it."""
        control, trainer = self._control, self._trainer
        if control.size == 1:
            return
        own = compat.tallies(compat.results(trainer))
        own = {key: each for key, each in own.items() if each.is_synced or NEEDS_A_BATCH.search(each.meta.fx)}
        unlogged, self._unlogged = move_data_to_device(self._unlogged, "cpu"), []
        by_key: dict[str, list[compat.Tally]] = {}
        steps = []
        for tallies, some_steps in control.gather(Point.LOGGED_VALUES, (own, unlogged)):
            steps += some_steps
            for key, tally in tallies.items():
                if control.rank in (tally.ranks or control.everyone):
                    by_key.setdefault(key, []).append(tally)
        for key, (first, *others) in by_key.items():
            if first.value is not None:
                compat.set_epoch_value(trainer, key, first, _joined([first, *others]))
            elif key not in own and (metric := self._metric(first.meta)) is not None:
                compat.set_epoch_value(trainer, key, first, metric)
        for _, step, values in sorted(steps, key=lambda entry: entry[:2]) if control.rank == 0 else ():
            compat.log_values(trainer, values, step)

    def _sync_metric(self, original: Callable[..., None], metric: Metric, *args: Any) -> None:
        self._computed[id(metric)] = metric
        sync_metric(self._control, self._models, original, metric, *args)

    def _log(self, original: Callable[..., None], hook: str, *args: Any, **kwargs: Any) -> None:
        """What the hooks of a rank without a batch log is about no samples, so it does not count."""
        first = self._models[0]
        if not (first.absent and first.is_lone and NEEDS_A_BATCH.search(hook)):
            original(hook, *args, **kwargs)
        elif self._control.rank not in first.absent:
            with self._control.without(first.absent):
                original(hook, *args, **kwargs)

    def _update(self, original: Callable[..., None], key: str, *args: Any) -> None:
        with self._control.within(self._control.running, repr(key)):
            original(key, *args)

    def _log_evaluation_step(self, original: Callable[[int], None], step: int) -> None:
        """Lightning would also log the last step's values of the models that have evaluated before."""
        loader, fed = self._evaluating
        if not self._trainer.loggers or self._control.rank != fed[0].present[0]:
            return
        others = tuple(f"{model.name}/" for model in self._models if model not in fed)
        logged = compat.logged_values(self._trainer)[1]["log"]
        values = {key: value for key, value in logged.items() if not key.startswith(others)}
        if self._control.rank == 0:
            compat.log_values(self._trainer, values, step)
        elif values:
            self._unlogged.append((loader, step, values))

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

    def _metric(self, meta: Any) -> Metric | None:
        """This rank's twin of a torchmetrics object that others have logged."""
        holders = [model.module for model in self._models if meta.name.startswith(f"{model.name}/")]
        found = dict([*holders, self._trainer.lightning_module][0].named_modules()).get(meta.metric_attribute)
        return found if isinstance(found, Metric) else None


def _joined(tallies: Sequence[compat.Tally]) -> Tensor:
    values = torch.stack([tally.value for tally in tallies if tally.value is not None])
    if weights := [tally.weight for tally in tallies if tally.weight is not None]:
        return values.sum() / sum(weights)
    return tallies[0].meta.reduce_fx(values)


def _of(values: Values, models: Sequence[Model]) -> Values:
    prefixes = tuple("" if model.is_lone else f"{model.name}/" for model in models)
    found = {}
    for kind, some in values.items():
        found[kind] = {key: value for key, value in some.items() if key.startswith(prefixes)}
    return found
