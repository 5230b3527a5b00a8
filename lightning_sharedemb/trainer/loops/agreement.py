"""Keep Lightning's loops in step: whatever ends a batch, an epoch or a run on one rank ends it on all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_sharedemb.optim.gradients import TableGradients
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import log, move_data_to_device, pl
from ..models.model import Model
from .logs import Logs


class Loops:
    """Wraps the Trainer's loops for one run. ``raise_late`` raises the errors that a GPU has found."""

    def __init__(
        self,
        trainer: pl.Trainer,
        control: Control,
        models: Sequence[Model],
        logs: Logs,
        raise_late: Callable[[], None],
        meet_after_evaluation: Callable[[], None],
        gradients: Callable[[], TableGradients],
    ) -> None:
        self._trainer = trainer
        self._control = control
        self._models = models
        self._logs = logs
        self._raise_late = raise_late
        self._meet_after_evaluation = meet_after_evaluation
        self._gradients = gradients
        self._terminate = False
        self._requeue: Callable[[], None] | None = None
        self._requeue_asked = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        trainer = self._trainer
        wrappers: dict[compat.TrainerMethod, Callable[..., Any]] = {compat.AFTER_EPOCH: self._after_epoch}
        wrappers[compat.AFTER_BATCH] = self._after_batch
        if self._control.size > 1:
            if compat.SIGTERM_BROADCAST.exists(trainer):
                wrappers[compat.SIGTERM_BROADCAST] = _leave_out
            wrappers[compat.SIGTERM_HANDLER] = self._note_sigterm
            wrappers[compat.REQUEUE_HANDLER] = self._note_requeue
            wrappers[compat.MONITORED_VALUE] = self._monitored_value
            wrappers[compat.TRAINING_STEP] = self._training_step
            if compat.validates_by_time(trainer):
                wrappers[compat.VALIDATION_IS_DUE] = self._by_first_clock
            self._requeue = partial(compat.REQUEUE_HANDLER.original(trainer), 0, None)
        reports: dict[str, Callable[[], None]] = {}
        for method in compat.LOADER_ENDS:
            if self._models[0].is_lone:
                wrappers[method] = self._end_loader
            else:  # the loaders of a JointModule report together, after the last one
                reports[method.path] = method.original(trainer)
                wrappers[method] = _leave_out
        for method in compat.EVALUATION_ENDS:
            wrappers[method] = partial(self._end_evaluation, reports.get(method.path))
        with ExitStack() as stack:
            for method, wrapper in wrappers.items():
                stack.enter_context(method.wrapped(trainer, wrapper))
            yield

    def agree(self, where: Point, note: Any = None) -> Any:
        """Stop everywhere if any rank should, and return the merged note. SIGTERM and a requeue act only here."""
        trainer = self._trainer
        flags = bool(trainer.should_stop), self._terminate, self._requeue_asked
        (stop, terminate, requeue), note = self._control.combine(where, (flags, note))
        trainer.should_stop = stop
        if requeue and self._requeue:
            self._requeue_asked = False
            self._requeue()
        if terminate:
            compat.mark_sigterm(trainer)
        return note

    def check(self) -> None:
        """Between evaluation batches, where ranks do not meet: leave if this rank was told to or another has failed."""
        self._control.waiting.raise_reported(Point.EVALUATION_END)
        if self._terminate:
            compat.mark_sigterm(self._trainer)

    def _note_sigterm(self, original: Any, *_: Any) -> None:
        log.info(f"rank {self._control.rank} received SIGTERM. All ranks stop after this batch.")
        self._terminate = True

    def _note_requeue(self, original: Any, *_: Any) -> None:
        self._requeue_asked = True

    def _training_step(self, original: Any, arguments: dict[str, Any]) -> Any:
        return compat.run_training_step(self._trainer, arguments)

    def _by_first_clock(self, original: Callable[..., bool], *args: Any) -> bool:
        return self._control.broadcast(Point.CLOCK, original(*args))

    def _after_batch(self, original: Callable[..., None], fetcher: Any) -> None:
        gradients = self._gradients()
        piled_up = gradients.piled_up_scorings()
        if self._control.size > 1:
            piled_up = self.agree(Point.BATCH_END, piled_up)
        gradients.resolve_scorings(piled_up)
        original(fetcher)

    def _after_epoch(self, original: Callable[[], None]) -> None:
        self._raise_late()
        if self._control.size == 1:
            return original()
        for model in self._models:
            model.absent = ()  # a hook may have ended the epoch in the middle of a batch
        self.agree(Point.EPOCH_END)
        self._logs.join_epoch()
        compat.compute_epoch_values(self._trainer)  # else rank 0's progress bar would reduce them ahead of the others
        original()
        self.agree(Point.EPOCH_START)

    def _end_loader(self, report: Callable[[], None]) -> None:
        self._logs.join_epoch()
        report()

    def _end_evaluation(self, report: Callable[[], None] | None, original: Callable[[], Any]) -> Any:
        self._meet_after_evaluation()
        if report:
            compat.results(self._trainer).dataloader_idx = None  # as for all that the models log
            self._end_loader(report)
        return original()

    def _monitored_value(self, original: Callable[[str], Any], key: str) -> Any:
        """Schedulers follow the first rank's value, or an unsynced metric would give each rank its own rate."""
        source = next((model.ranks[0] for model in self._models if key.startswith(f"{model.name}/")), 0)
        return self._control.broadcast(Point.MONITOR.of(repr(key)), move_data_to_device(original(key), "cpu"), source)


def _leave_out(original: Any) -> None:
    pass
