"""Where in its data a fit stood at its last optimizer step, which is where a rescue checkpoint resumes."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..joint import compat
from ..joint.compat import Position
from ..joint.framework import is_overridden, pl


class _Start(NamedTuple):
    """The moment before the first batch of a step is fetched. The states are pickled, and absent if there are none."""

    position: Position
    loaders: bytes | None
    data_module: bytes | None


class Progress:
    """Lightning counts a batch, and a loader moves on, before the batch's gradient has reached the weights.

    After an error the batches since the last step are lost with their gradients, so a resume must fetch them again.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self.has_stepped = False
        """Whether the weights have stepped since everything was restored."""
        self._trainer = trainer
        self._is_restored = False
        self._start: _Start | None = None
        """Of the step that is being prepared."""
        self._before_batch = Position(0, 0, 0, 0)
        self._has_validated = False
        """Since the latest training batch."""
        self._loader_without_state: object = None
        self._follows_data_module = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            compat.wrapped_stage(trainer, self._run_stage),
            compat.RUN_BATCH.wrapped(trainer, self._run_batch),
            compat.VALIDATION_END.wrapped(trainer, self._end_validation),
        ):
            yield

    def note_step(self) -> None:
        self.has_stepped = self._is_restored  # Lightning's tuner steps before that, and takes its steps back.
        self._start = None

    def whole(self) -> tuple[Position, bool]:
        """The position after the last step, and whether a validation is still due there."""
        trainer, before = self._trainer, self._before_batch
        epochs = trainer.fit_loop.epoch_progress.current.processed
        if self._start is not None and before.epochs == epochs:
            return self._start.position, False
        after = Position(before.epochs, before.in_epoch + 1, before.batches + 1, before.logger_steps + 1)
        if before.epochs == epochs and not self._has_validated and compat.validation_follows(trainer):
            return after, True
        if before.epochs < epochs or compat.is_last_batch(trainer):
            return after._replace(epochs=before.epochs + 1, in_epoch=0), False
        return after, False

    def rewind(self, checkpoint: dict[str, Any]) -> None:
        position, validates = self.whole()
        if "loops" in checkpoint:
            compat.write_position(checkpoint, position, validates)
        if self._start is None or self._start.position != position:
            return
        if self._start.loaders and (states := compat.loader_states(checkpoint)):
            states[:] = pickle.loads(self._start.loaders)
        if self._start.data_module:
            checkpoint[type(compat.data_module(self._trainer)).__qualname__] = pickle.loads(self._start.data_module)

    def _run_stage(self, original: Callable[[], Any]) -> Any:
        self._is_restored = True
        # A data module's state may be large, so it is taken at each step only where a callback is there to save it.
        self._follows_data_module = is_overridden("state_dict", compat.data_module(self._trainer)) and any(
            isinstance(callback, pl.callbacks.OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False)
            for callback in compat.callbacks(self._trainer)
        )
        return original()

    def _run_batch(self, original: Callable[..., None], fetcher: Any) -> None:
        position = compat.position(self._trainer)
        if self._start is None or self._start.position.epochs != position.epochs:
            self._start = _Start(position, self._loader_states(), self._data_module_state())
        self._before_batch, self._has_validated = position, False
        original(fetcher)

    def _end_validation(self, original: Callable[[], Any]) -> Any:
        result = original()
        self._has_validated = True
        return result

    def _loader_states(self) -> bytes | None:
        loader = compat.training_loader(self._trainer)
        if loader is not self._loader_without_state:
            if states := compat.states_of(loader):
                return pickle.dumps(states)
            self._loader_without_state = loader
        return None

    def _data_module_state(self) -> bytes | None:
        return pickle.dumps(compat.data_module(self._trainer).state_dict()) if self._follows_data_module else None
