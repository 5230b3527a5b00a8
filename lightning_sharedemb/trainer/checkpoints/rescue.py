"""A checkpoint that is saved after an error holds a whole step of a fully restored run, or it is not written."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from typing_extensions import override

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import TrainerFn, pl, rank_zero_warn
from ..base.private import Patches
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
        self.progress: Progress | None = None
        """Of the last fit, if this process has run it."""
        self._hooks = Patches()

    def begin_fit(self, model: pl.LightningModule) -> None:
        self.trained, self._flaw, self._fit_has_failed, self.progress = model, _NO_STEP, False, None

    def end_fit(self, model: pl.LightningModule) -> None:
        self.trained, self._flaw, self._fit_has_failed = model, None, False

    def record_loading(self) -> None:
        """An evaluation is about to replace the weights."""
        self._flaw = self._flaw or _OTHER_WEIGHTS

    def record_failure(self, progress: Progress, has_half_a_step: bool) -> None:
        """Of any run. An evaluation can stop in the middle of a change too, where it swaps an average in."""
        if progress.has_stepped:
            self._flaw, progress.has_failed = None, True
        if has_half_a_step:
            self._flaw, self._fit_has_failed = _HALF_A_STEP, True

    def check(self, model: pl.LightningModule, control: Control, swap_back: Callable[[], None] | None) -> None:
        """After an error, take the model back to its last whole step, or refuse. Every rank calls it, for any save."""
        flaw = None
        if self._has_failed():
            flaw = self._flaw if model is self.trained else _UNTRAINED
        failed = self.progress if self.progress and self.progress.has_failed else None
        flaws, counts = zip(*control.gather(Point.SAVE, (flaw, failed and failed.whole()[0].batches)))
        _refuse([*flaws, _HALF_A_STEP if len(set(counts)) > 1 else None])
        if swap_back:
            swap_back()
        if failed:
            failed.restore_buffers()
            name = failed.first_with_new_nan()
            flaw = name and f"The run failed with NaN in {name!r}. To look into it, `torch.save` that layer's state."
            _refuse(control.gather(Point.SAVE, flaw))

    @contextmanager
    def guarding(self, trainer: pl.Trainer, ranks_save: bool = False) -> Iterator[None]:
        """After an error in the block, a save that fails in an ``on_exception`` hook only warns, until :meth:`end`.

        It must not hide the error that called for it, or stop the clean-up. With ``ranks_save``, other processes
        run the hooks of the checkpoint callbacks.
        """
        self.end()
        self._trainer = trainer
        try:
            yield
        except BaseException as error:
            if not isinstance(error, compat.TunerExit):
                self._fit_has_failed |= trainer.state.fn == TrainerFn.FITTING
                self._hooks.wrap(trainer, "save_checkpoint", _save)
                for owner in (*compat.callbacks(trainer), compat.data_module(trainer)):
                    if ranks_save and isinstance(owner, pl.callbacks.Checkpoint):
                        self._hooks.set(owner, on_exception=lambda *_: None)
                    elif owner is not None:
                        self._hooks.wrap(owner, "on_exception", _warning)
            raise

    def end(self) -> None:
        self._hooks.close()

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


def _refuse(flaws: Sequence[str | None]) -> None:
    if flaw := next(filter(None, flaws), None):
        raise RuntimeError(f"{flaw} Resume from an earlier checkpoint.")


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
