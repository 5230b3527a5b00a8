"""A checkpoint that is saved after an error holds a whole step of a fully restored run, or it is not written."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

from typing_extensions import override

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import TrainerFn, pl, rank_zero_warn
from ..run import Run
from .progress import Progress

_UNTRAINED = (
    "This process has not trained the model, so its weights may be untrained or only partly restored. Spawned or"
    " forked ranks save after an error by themselves, if the Trainer has an `OnExceptionCheckpoint`."
)
_NO_STEP = "The run failed before its first optimizer step, so it may be untrained or only partly restored."
_HALF_A_STEP = (
    "The run failed in the middle of an optimizer step, so some of its weights, schedulers or averages have moved and"
    " others have not."
)
_OTHER_WEIGHTS = "The run failed with weights that were loaded for an evaluation, and are not those of a fit."


class _NotSaved(RuntimeError):
    """Ends the ``on_exception`` hook that was saving, which might go on to link that file or to remove an older one."""


class Rescue:
    """Knows, over all the runs of one Trainer, whether this process may save after an error."""

    def __init__(self) -> None:
        self.trained: pl.LightningModule | None = None
        """The model of the last fit."""
        self._flaw: str | None = None
        """What is wrong with its state, should the run fail now. Until a fit has ended, it assumes the worst."""
        self._trainer: pl.Trainer | None = None
        self._fit_has_failed = False
        """No evaluation mends what a fit has left."""
        self._progress: Progress | None = None
        """Of the last fit, if that has failed."""
        self._ended: Progress | None = None
        """Of the last fit, if that has succeeded in this process."""
        self._hooks = ExitStack()

    def begin_fit(self, model: pl.LightningModule) -> None:
        self.trained, self._flaw, self._fit_has_failed, self._progress = model, _NO_STEP, False, None
        self._ended = None

    def end_fit(self, model: pl.LightningModule) -> None:
        self.trained, self._flaw, self._fit_has_failed = model, None, False
        self._ended = self._of_the_fit()

    def note_loading(self) -> None:
        """An evaluation is about to replace the weights."""
        self._flaw = self._flaw or _OTHER_WEIGHTS

    def note_failure(self, run: Run) -> None:
        if run.progress.has_stepped:
            self._flaw = _HALF_A_STEP if run.holds_half_a_step() else None
            self._progress = run.progress
        elif run.averaging.is_unfinished:
            self._flaw, self._fit_has_failed = _HALF_A_STEP, True

    def check(self, model: pl.LightningModule, control: Control) -> None:
        """Refuse a checkpoint that could replace a better one. Every rank calls it, before any checkpoint."""
        flaw = None
        if self._has_failed():
            flaw = self._flaw if model is self.trained else _UNTRAINED
        if self._progress and not flaw:
            self._progress.restore_buffers()
            if name := self._progress.first_with_new_nan():
                flaw = f"The run failed with NaN in {name!r}. To look into it, `torch.save` that layer's state."
        batches = self._progress.whole()[0].batches if self._progress else None
        flaws, counts = zip(*control.gather(Point.SAVE, (flaw, batches)))
        flaw = next(filter(None, flaws), _HALF_A_STEP if len(set(counts)) > 1 else None)
        if flaw:
            raise RuntimeError(f"{flaw} Resume from an earlier checkpoint.")

    def rewind(self, checkpoint: dict[str, Any]) -> None:
        if progress := self._progress or self._of_the_fit() or self._ended:
            progress.rewind(checkpoint, has_failed=progress is self._progress)

    @contextmanager
    def guarding(self, trainer: pl.Trainer | None, ranks_save: bool = False) -> Iterator[None]:
        """After an error in the block, a save that fails in an ``on_exception`` hook only warns, until :meth:`end`.

        It must not hide the error that called for it, or stop the clean-up. With ``ranks_save``, other processes
        run the hooks of the checkpoint callbacks.
        """
        self.end()
        self._trainer = trainer
        try:
            yield
        except BaseException as error:
            if trainer is not None and not isinstance(error, compat.TunerExit):
                self._fit_has_failed |= trainer.state.fn == TrainerFn.FITTING
                self._hooks.enter_context(patched(trainer, save_checkpoint=partial(_save, trainer.save_checkpoint)))
                for owner in (*compat.callbacks(trainer), compat.data_module(trainer)):
                    if ranks_save and isinstance(owner, pl.callbacks.Checkpoint):
                        self._hooks.enter_context(patched(owner, on_exception=lambda *_: None))
                    elif owner is not None:
                        self._hooks.enter_context(patched(owner, on_exception=partial(_warning, owner.on_exception)))
            raise

    def end(self) -> None:
        self._hooks.close()

    def _of_the_fit(self) -> Progress | None:
        """If the latest run is a fit, and of this process."""
        if self._trainer is None or self._trainer.state.fn != TrainerFn.FITTING:
            return None
        strategy = cast(compat.StrategyBase, self._trainer.strategy)
        return strategy.run.progress if strategy.has_run else None

    def _has_failed(self) -> bool:
        if self._trainer is None:  # Ctrl-C may come before the Trainer has reached our launcher.
            return isinstance(sys.exception(), KeyboardInterrupt)
        return self._trainer.interrupted or self._fit_has_failed

    @override
    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy is in another process, or belongs to another Trainer."""
        return Rescue, ()


def save_in_rank(trainer: pl.Trainer, error: BaseException) -> None:
    """Lightning calls ``on_exception`` only in the parent of a spawn or fork, which does not have the training."""
    trainer.state.status = pl.trainer.states.TrainerStatus.INTERRUPTED
    for callback in compat.callbacks(trainer):
        if isinstance(callback, pl.callbacks.Checkpoint):
            callback.on_exception(trainer, trainer.lightning_module, error)


def _save(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    try:
        original(*args, **kwargs)
    except Exception as error:
        raise _NotSaved(error) from error


def _warning(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    try:
        hook(*args, **kwargs)
    except _NotSaved as error:
        rank_zero_warn(f"No checkpoint was saved after the error: {error}")
