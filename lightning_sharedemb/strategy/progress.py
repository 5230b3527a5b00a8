"""Where in its data a fit stood at its last optimizer step, which is where a rescue checkpoint resumes."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_sharedemb import torch_compat

from ..joint import compat
from ..joint.compat import Position
from ..joint.framework import is_overridden, pl

_SMALL_BYTES = 1 << 20


class _Buffers:
    """Copies a model's buffers. A large one is copied only once it has changed, since most of those never do."""

    def __init__(self, root: nn.Module) -> None:
        self._first = {
            (module, name): _identity(buffer)
            for module in root.modules()
            for name, buffer in module.named_buffers(recurse=False)
        }

    def copies(self) -> dict[tuple[nn.Module, str], Tensor]:
        copies = {}
        for (module, name), first in self._first.items():
            buffer = getattr(module, name, None)
            if buffer is not None and (buffer.numel() * buffer.itemsize <= _SMALL_BYTES or _identity(buffer) != first):
                copies[module, name] = buffer.detach().clone()
        return copies


def _identity(buffer: Tensor) -> tuple[int, int]:
    return id(buffer), 0 if buffer.is_inference() else torch_compat.version(buffer)


class _Start(NamedTuple):
    """The moment before the first batch of a step is fetched. The states are pickled, and absent if there are none."""

    position: Position
    loaders: bytes | None
    data_module: bytes | None
    buffers: dict[tuple[nn.Module, str], Tensor]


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
        self._buffers: _Buffers | None = None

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
        now = compat.position(trainer)
        epochs = now.epochs
        if self._start is not None and before.epochs == epochs:
            return self._start.position, False
        after = Position(before.epochs, before.in_epoch + 1, before.batches + 1, before.logger_steps + 1)
        if before.epochs == epochs and not self._has_validated and compat.validation_follows(trainer):
            return after, True
        has_stopped = 0 <= trainer.max_steps <= trainer.global_step  # which Lightning counts as an epoch's end
        if compat.is_last_batch(trainer) or (before.epochs < epochs and not has_stopped):
            return Position(before.epochs + 1, 0, now.batches, after.logger_steps), False
        return after, False

    def restore_buffers(self) -> None:
        """The lost batches have moved running statistics, and a bad one may have made them NaN."""
        if self._start is not None and self._start.position == self.whole()[0]:
            for (module, name), saved in self._start.buffers.items():
                buffer = getattr(module, name)
                if buffer.shape == saved.shape and not buffer.is_inference():
                    buffer.detach().copy_(saved)
                else:
                    setattr(module, name, saved.to(buffer.device))
            self._start.buffers.clear()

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
        if any(map(_saves_after_errors, compat.callbacks(self._trainer))):  # Otherwise no step pays for these copies.
            self._follows_data_module = is_overridden("state_dict", compat.data_module(self._trainer))
            self._buffers = _Buffers(self._trainer.lightning_module)
        return original()

    def _run_batch(self, original: Callable[..., None], fetcher: Any) -> None:
        position = compat.position(self._trainer)
        if self._start is None or self._start.position.epochs != position.epochs:
            buffers = self._buffers.copies() if self._buffers else {}
            self._start = _Start(position, self._loader_states(), self._data_module_state(), buffers)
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


def _saves_after_errors(callback: pl.Callback) -> bool:
    if isinstance(callback, pl.callbacks.ModelCheckpoint) and hasattr(callback, "save_on_exception"):
        return callback.save_on_exception
    return isinstance(callback, pl.callbacks.Checkpoint) and is_overridden("on_exception", callback, pl.Callback)
