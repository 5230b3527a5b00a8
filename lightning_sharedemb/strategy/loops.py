"""Keep Lightning's loops in step: whatever ends a batch, an epoch or a run on one rank ends it on all."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities import move_data_to_device

from lightning_sharedemb.distributed.world import World
from lightning_sharedemb.joint import compat
from lightning_sharedemb.joint.model import Member

log = logging.getLogger("lightning.pytorch.sharedemb")


class Loops:
    def __init__(self, trainer: pl.Trainer, world: World, members: Sequence[Member]) -> None:
        self._trainer = trainer
        self._world = world
        self._members = members
        self._terminate = False
        self._requeue: Callable[[], None] | None = None
        self._requeue_asked = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        wrappers: dict[compat.TrainerMethod, Callable[..., Any]] = {}
        if self._world.size > 1:
            wrappers = {
                compat.SIGTERM_BROADCAST: lambda original: None,
                compat.SIGTERM_HANDLER: self._note_sigterm,
                compat.REQUEUE_HANDLER: self._note_requeue,
                compat.AFTER_BATCH: self._after_batch,
                compat.AFTER_EPOCH: self._after_epoch,
                compat.MONITORED_VALUE: self._monitored_value,
                compat.TRAINING_STEP: lambda original, arguments: compat.run_training_step(self._trainer, arguments),
            }
            if compat.validates_by_time(self._trainer):
                wrappers[compat.VALIDATION_IS_DUE] = lambda original, *args: self._world.meet(
                    "the clock", original(*args)
                )[0]
            method = compat.REQUEUE_HANDLER
            self._requeue = partial(getattr(method.of(self._trainer), method.name), 0, None)
        ends: dict[str, Callable[[], None]] = {}
        if self._members[0].name:  # the loaders of a JointModule report together, after the last one
            for method in compat.LOADER_ENDS:
                ends[method.path] = getattr(method.of(self._trainer), method.name)
                wrappers[method] = lambda original: None
        wrappers |= {method: partial(self._end_evaluation, ends.get(method.path)) for method in compat.EVALUATION_ENDS}
        with ExitStack() as stack:
            for method, wrapper in wrappers.items():
                stack.enter_context(method.wrapped(self._trainer, wrapper))
            yield

    def agree(self, where: str) -> None:
        """Stop everywhere if any rank should. Signals act only here, because a handler may run in mid-collective."""
        trainer = self._trainer
        flags = self._world.meet(where, (trainer.should_stop, self._terminate, self._requeue_asked))
        stop, terminate, requeue = map(any, zip(*flags))
        trainer.should_stop = stop
        if requeue and self._requeue:
            self._requeue_asked = False
            self._requeue()
        if terminate:
            compat.mark_sigterm(trainer)

    def check(self) -> None:
        """Between evaluation batches, where ranks do not meet: leave if this rank was told to or another has failed."""
        self._world.links.check()
        if self._terminate:
            compat.mark_sigterm(self._trainer)

    def _note_sigterm(self, original: Any, *_: Any) -> None:
        log.info(f"rank {self._world.rank} received SIGTERM. All ranks stop after this batch.")
        self._terminate = True

    def _note_requeue(self, original: Any, *_: Any) -> None:
        self._requeue_asked = True

    def _after_batch(self, original: Callable[..., None], *args: Any) -> None:
        self.agree("the end of a training batch")
        original(*args)

    def _after_epoch(self, original: Callable[[], None]) -> None:
        self.agree("the end of a training epoch")
        compat.compute_epoch_values(self._trainer)  # else rank 0's progress bar would reduce them ahead of the others
        original()
        self.agree("the start of the next epoch")

    def _end_evaluation(self, report: Callable[[], None] | None, original: Callable[[], Any]) -> Any:
        self._world.meet("the end of an evaluation epoch")
        if report:
            report()
        return original()

    def _monitored_value(self, original: Callable[[str], Any], key: str) -> Any:
        """Schedulers follow the first rank's value, or an unsynced metric would give each rank its own rate."""
        source = next((member.ranks[0] for member in self._members if key.startswith(f"{member.name}/")), 0)
        return self._world.meet(f"the scheduler that monitors {key!r}", move_data_to_device(original(key), "cpu"))[
            source
        ]
