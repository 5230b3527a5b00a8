"""Keep Lightning's loops in step: whatever ends a batch, an epoch or a run on one rank ends it on all."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import log, move_data_to_device, pl
from ..base.private import Patches
from ..models.model import Models
from .logs import Logs


class Agreement:
    """Makes the decisions of a Trainer's loops those of all ranks."""

    def __init__(self, trainer: pl.Trainer, models: Models, logs: Logs) -> None:
        self._trainer = trainer
        self._control = models.control
        self._models = models
        self._logs = logs
        self._terminate = False
        self._requeue = partial(compat.REQUEUE_HANDLER(trainer), 0, None)
        self._requeue_asked = False

    def attach(self, patches: Patches) -> None:
        trainer = self._trainer
        if self._control.size == 1:
            return
        if hasattr(trainer.fit_loop.epoch_loop, compat.SIGTERM_BROADCAST):
            patches.set(trainer.fit_loop.epoch_loop, **{compat.SIGTERM_BROADCAST: lambda: None})
        patches.wrap(trainer, compat.SIGTERM_HANDLER, self._record_sigterm)
        patches.wrap(trainer, compat.REQUEUE_HANDLER, self._record_requeue)
        patches.wrap(trainer, compat.TRAINING_STEP, self._training_step)
        patches.wrap(trainer, compat.MONITORED_VALUE, self._monitored_value)
        patches.wrap(trainer, compat.AFTER_EPOCH, self._after_epoch)
        for batch in compat.EVALUATION_BATCHES:
            patches.wrap(trainer, batch, self._evaluate)
        if compat.validates_by_time(trainer):
            patches.wrap(trainer, compat.VALIDATION_IS_DUE, self._by_first_clock)

    def meet(self, where: Point, value: Any = None) -> Any:
        """Stop everywhere if any rank should, and return the merged value. SIGTERM and a requeue act only here."""
        if self._control.size == 1:
            return value
        flags = bool(self._trainer.should_stop), self._terminate, self._requeue_asked
        (self._trainer.should_stop, terminate, requeue), value = self._control.combine(where, (flags, value))
        if requeue:
            self._requeue_asked = False
            self._requeue()
        if terminate:
            compat.received_sigterm.set(self._trainer, True)
        return value

    def _evaluate(self, original: Callable[..., None], *args: Any) -> None:
        """Between evaluation batches, where ranks do not meet: leave if this rank was told to or another has failed."""
        self._control.waiting.raise_reported(Point.EVALUATION_END)
        if self._terminate:
            compat.received_sigterm.set(self._trainer, True)
        original(*args)

    def _record_sigterm(self, *_: Any) -> None:
        log.info(f"rank {self._control.rank} received SIGTERM. All ranks stop after this batch.")
        self._terminate = True

    def _record_requeue(self, *_: Any) -> None:
        self._requeue_asked = True

    def _training_step(self, _: Any, arguments: dict[str, Any]) -> Any:
        """What Lightning does, less its refusal of ``None`` on several ranks."""
        output = compat.call_strategy_hook(self._trainer, "training_step", *arguments.values())
        self._trainer.strategy.post_training_step()
        return compat.ClosureResult.from_training_step_output(output, self._trainer.accumulate_grad_batches)

    def _monitored_value(self, original: Callable[[str], Any], key: str) -> Any:
        """Schedulers follow the first rank's value, or an unsynced metric would give each rank its own rate."""
        source = model.ranks[0] if (model := self._models.owner_of(key)) else 0
        return self._control.broadcast(Point.MONITOR.of(repr(key)), move_data_to_device(original(key), "cpu"), source)

    def _after_epoch(self, original: Callable[[], None]) -> None:
        self._models.set_absences({})  # a hook may have ended the epoch in the middle of a batch
        self.meet(Point.EPOCH_END)
        self._logs.end_training_epoch()
        original()
        self.meet(Point.EPOCH_START)

    def _by_first_clock(self, original: Callable[..., bool], *args: Any) -> bool:
        return self._control.broadcast(Point.CLOCK, original(*args))
