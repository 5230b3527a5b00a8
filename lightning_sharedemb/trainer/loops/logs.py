"""Give every rank the values that the models log, also those of batches that it has had no part in."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any
from weakref import WeakValueDictionary

from torchmetrics import Metric

from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import move_data_to_device, pl
from ..base.private import Patches
from ..models.model import Model, Models
from .metrics import sync_metric
from .tallies import Tally, joined, own_tallies, set_epoch_value

Values = dict[str, dict[str, Any]]
_ABOUT_A_BATCH = re.compile("(training|validation|test|predict)_step|_batch_|backward")
_WITHIN_A_STEP = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")


class Logs:
    """Wraps the Trainer's logging for one run."""

    def __init__(self, trainer: pl.Trainer, models: Models) -> None:
        self.evaluating: tuple[int, Sequence[Model]] = 0, list(models)
        """The loader of the latest evaluation batch, and the models that it feeds."""
        self._trainer = trainer
        self._control = models.control
        self._models = models
        self._remote: dict[tuple[int, bool], Values] = {}
        self._unlogged: list[tuple[int, int, dict[str, Any]]] = []
        """The loader, step and values of evaluation batches that rank 0, which has the loggers, has not run."""
        self._computed: WeakValueDictionary[int, Metric] = WeakValueDictionary()

    def attach(self, patches: Patches) -> None:
        trainer = self._trainer
        patches.wrap(Metric, compat.SYNC_METRIC, self._sync_metric)
        patches.wrap(trainer, compat.LOG_EVALUATION_STEP, self._log_evaluation_step)
        for loader_end, end in zip(compat.LOADER_ENDS, compat.EVALUATION_ENDS):
            if self._models.lone:
                patches.wrap(trainer, loader_end, self._end_loader)
            else:  # the loaders of a JointModule report together, after the last one
                patches.wrap(trainer, end, partial(self._end_all_loaders, loader_end(trainer)))
                patches.enter_context(loader_end.patched(trainer, lambda: None))
        for values, logging in zip(compat.LOGGED_VALUES, compat.LOGGING) if self._control.size > 1 else ():
            results = values.holder(trainer)
            patches.wrap(trainer, values, partial(self._values, results))
            patches.wrap(trainer, logging, self._update)
            patches.set(results, log=never_compiled(partial(self._log, results.log)))  # as Lightning's own is
        if self._models.placement.is_split:
            patches.wrap(trainer, compat.RESET_LOGGED, self._reset)

    def share_within_steps(self, patches: Patches, callbacks: Sequence[pl.Callback]) -> None:
        """Before the hooks that one of the callbacks has on any rank, since each costs a meeting."""
        flags = [any(compat.is_overridden(hook, each, pl.Callback) for each in callbacks) for hook in _WITHIN_A_STEP]
        if hooks := set(compress(_WITHIN_A_STEP, self._control.agree(Point.SET_UP, *flags))):
            patches.wrap(*compat.CALL_CALLBACKS, partial(self._call_callbacks, hooks))

    def share(self) -> None:
        """Send each model's values from its first rank with a batch to those without. Every rank calls it."""
        trainer, rank = self._trainer, self._control.rank
        if not self._models.any_idle:
            return
        on_step, values = compat.is_first_batch(trainer) is not None, compat.logger_connector(trainer).metrics
        sent = _of(values, [model for model in self._models if model.present[0] == rank])
        remote: Values = {kind: {} for kind in values}
        for posted in self._control.gather(Point.LOGGED_VALUES, move_data_to_device(sent, "cpu")):
            for kind, some in _of(posted, [model for model in self._models if rank not in model.present]).items():
                remote[kind].update(move_data_to_device(some, trainer.strategy.root_device))
        self._remote[id(compat.results(trainer)), on_step] = remote
        trainer.callback_metrics.update(remote["callback"])
        trainer.logged_metrics.update(remote["log"])
        trainer.progress_bar_metrics.update(remote["pbar"])

    def forget_results(self) -> None:
        """After a step that some ranks have left out. What torchmetrics has cached then differs between the ranks."""
        for metric in self._computed.values():
            compat.cached_result.set(metric, None)

    def begin_batch(self) -> None:
        if not self._models.placement.is_split:
            self._remote.clear()

    def end_training_epoch(self) -> None:
        """Reduce the epoch's values now, or rank 0's progress bar would do so ahead of the other ranks."""
        self._join_epoch()
        compat.end_logged_epoch(self._trainer)()
        _ = compat.logger_connector(self._trainer).metrics
        self.share()

    def _call_callbacks(
        self, hooks: set[str], original: Callable[..., None], trainer: pl.Trainer, hook: str, *args: Any, **kwargs: Any
    ) -> None:
        if hook in hooks and trainer is self._trainer:
            self.share()
        original(trainer, hook, *args, **kwargs)

    def _reset(self, original: Callable[[], None]) -> None:
        """When a loop forgets what this rank has logged, it forgets the others' values too."""
        loop = id(compat.results(self._trainer))
        self._remote = {key: values for key, values in self._remote.items() if key[0] != loop}
        original()

    def _end_loader(self, report: Callable[[], None]) -> None:
        if self._control.size > 1:
            self._join_epoch()
        report()

    def _end_all_loaders(self, report: Callable[[], None], original: Callable[[], Any]) -> Any:
        compat.results(self._trainer).dataloader_idx = None  # as for all that the models log
        self._end_loader(report)
        self.share()
        return original()

    def _join_epoch(self) -> None:
        """After a pass over a loader, make each value for the epoch that of all batches. Every rank calls it."""
        control, trainer = self._control, self._trainer
        own = own_tallies(trainer)
        own = {key: each for key, each in own.items() if each.meta.sync.should or _ABOUT_A_BATCH.search(each.meta.fx)}
        unlogged, self._unlogged = move_data_to_device(self._unlogged, "cpu"), []
        by_key: dict[str, list[Tally]] = {}
        steps = []
        for tallies, some_steps in control.gather(Point.LOGGED_VALUES, (own, unlogged)):
            steps += some_steps
            for key, tally in tallies.items():
                if control.rank in (tally.meta.sync.group or control.everyone):
                    by_key.setdefault(key, []).append(tally)
        for key, (first, *others) in by_key.items():
            if first.value is not None:
                set_epoch_value(trainer, key, first.meta, joined([first, *others]))
            elif key not in own and (metric := self._metric(first.meta)) is not None:
                set_epoch_value(trainer, key, first.meta, metric)
        for _, step, values in sorted(steps, key=lambda entry: entry[:2]) if control.rank == 0 else ():
            compat.logger_connector(trainer).log_metrics(values, step=step)

    @never_compiled
    def _sync_metric(self, original: Callable[..., None], metric: Metric, *args: Any, **kwargs: Any) -> None:
        self._computed[id(metric)] = metric
        sync_metric(self._models, original, metric, *args, **kwargs)

    def _log(self, original: Callable[..., None], hook: str, *args: Any, **kwargs: Any) -> None:
        """What the hooks of a rank without a batch log is about no samples, so it does not count."""
        if not (self._models.any_absent and _ABOUT_A_BATCH.search(hook)):
            return original(hook, *args, **kwargs)
        absent = next((model.absent for model in self._models if model.is_running), self._models.absent_from_lone)
        if self._control.rank not in absent:
            with self._control.without(absent):
                original(hook, *args, **kwargs)

    def _update(self, original: Callable[..., None], key: str, *args: Any) -> None:
        with self._control.within(self._control.running, repr(key)):
            original(key, *args)

    def _log_evaluation_step(self, original: Callable[[int], None], step: int) -> None:
        """Lightning would also log the last step's values of the models that have evaluated before."""
        loader, fed = self.evaluating
        if not self._trainer.loggers or self._control.rank != fed[0].present[0]:
            return
        logs = compat.logger_connector(self._trainer)
        values = {
            key: value for key, value in logs.metrics["log"].items() if self._models.owner_of(key) in (None, *fed)
        }
        if self._control.rank == 0:
            logs.log_metrics(values, step=step)
        elif values:
            self._unlogged.append((loader, step, values))

    def _values(self, results: Any, original: Callable[[bool], Values], on_step: bool) -> Values:
        """Reduce in the order of the names, since ranks may have logged them first in different orders."""
        items = {} if on_step else dict(compat.valid_results(results))
        for key in sorted(items):
            if items[key].meta.on_epoch and compat.cached_result(items[key]) is None:
                with self._control.within(self._control.running, repr(key)):
                    compat.compute_result(items[key], False)
        values = original(on_step)
        for kind, some in self._remote.get((id(results), on_step), {}).items():
            values[kind].update(some)
        return values

    def _metric(self, meta: Any) -> Metric | None:
        """This rank's twin of a torchmetrics object that others have logged."""
        model = self._models.owner_of(meta.name)
        module = model.module if model else self._trainer.lightning_module
        found = dict(module.named_modules()).get(meta.metric_attribute)
        return found if isinstance(found, Metric) else None


def _of(values: Values, models: Sequence[Model]) -> Values:
    prefixes = tuple("" if model.is_lone else f"{model.name}/" for model in models)
    found = {}
    for kind, some in values.items():
        found[kind] = {key: value for key, value in some.items() if key.startswith(prefixes)}
    return found
