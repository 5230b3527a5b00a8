"""Where in its data a fit stood at its last optimizer step, which is where a checkpoint resumes."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.runs.checks import have_nan

from ..base import compat
from ..base.framework import TrainerFn, pl
from ..base.private import Patches
from ..joint.callbacks import unwrapped
from ..loaders.position import Position, is_last_batch, is_stateful, loader_states, write_loader_states

_SMALL_BYTES = 1 << 20

_Place = tuple[nn.Module, str]
"""Of a buffer, which the layer may replace."""


class _Start(NamedTuple):
    """The moment before the first batch of a step is fetched. The data module's state is pickled, if it is followed."""

    position: Position
    data_module: bytes | None
    buffers: dict[_Place, Tensor]


class Progress:
    """Lightning counts a batch, and a loader moves on, before the batch's gradient has reached the weights.

    A checkpoint has no gradients, so a resume must fetch the batches since the last step again. So it must the one
    that Lightning has read ahead from a loader without a length.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self.has_stepped = False
        """Whether the weights have stepped since everything was restored."""
        self.has_failed = False
        self.resumed_path: object = None
        """The checkpoint with which the run has begun. Lightning's tuner loads another, to take its steps back."""
        self._trainer = trainer
        self._is_restored = False
        self._start: _Start | None = None
        """Of the step that is being prepared."""
        self._before_batch = Position(0, 0, 0, 0)
        self._has_validated = False
        """Since the latest training batch."""
        self._loaders: dict[int, bytes] = {}
        """The pickled states of the loaders, by the number of batches after which a resume would need them."""
        self._follows_data_module = False
        self._buffers: dict[_Place, tuple[int, int]] = {}
        """Those to copy at each step, with their identities at the start."""
        self._without_nan: set[str] = set()
        """The dense weights and buffers that had none at the start."""

    def attach(self, patches: Patches) -> None:
        patches.wrap(self._trainer, compat.RUN_STAGE, self._run_stage)
        patches.wrap(self._trainer, compat.RUN_BATCH, self._run_batch)
        patches.wrap(self._trainer, compat.VALIDATION_END, self._end_validation)

    def resume(self, loaders: list[Any] | None) -> None:
        self._loaders = {Position.of(self._trainer).batches: pickle.dumps(loaders)} if loaders else {}

    def record_step(self) -> None:
        self.has_stepped = self._is_restored  # Lightning's tuner steps before that, and takes its steps back.
        self._start = None

    def whole(self) -> tuple[Position, bool]:
        """The position after the last step, and whether a validation is still due there."""
        trainer, before = self._trainer, self._before_batch
        now = Position.of(trainer)
        epochs = now.epochs
        if self._start is not None and before.epochs == epochs:
            return self._start.position, False
        after = Position(before.epochs, before.in_epoch + 1, before.batches + 1, before.logger_steps + 1)
        may_validate = before.epochs == epochs and not (self._has_validated or compat.validates_by_time(trainer))
        if may_validate and compat.VALIDATION_IS_DUE(trainer)(None):
            return after, True
        has_stopped = 0 <= trainer.max_steps <= trainer.global_step  # which Lightning counts as an epoch's end
        if is_last_batch(trainer) or (before.epochs < epochs and not has_stopped):
            return Position(before.epochs + 1, 0, now.batches, after.logger_steps), False
        return after, False

    def restore_buffers(self) -> None:
        """The lost batches have moved running statistics, and a bad one may have made them NaN."""
        if self._start is not None and self._start.position == self.whole()[0]:
            for (module, name), saved in self._start.buffers.items():
                buffer = getattr(module, name)
                if buffer.shape == saved.shape and buffer.layout is torch.strided and not buffer.is_inference():
                    buffer.detach().copy_(saved)
                else:
                    setattr(module, name, saved.to(buffer.device))
            self._start.buffers.clear()

    def first_with_new_nan(self) -> str | None:
        found = have_nan(self._trainer.lightning_module)
        return next((name for name, has_nan in found.items() if has_nan and name in self._without_nan), None)

    def rewind(self, checkpoint: dict[str, Any]) -> None:
        """While all is well, only a checkpoint with stateful loaders changes, since no other resumes at its batch."""
        trainer, start, states = self._trainer, self._start, loader_states(checkpoint)
        position = Position.of(trainer)
        if self.has_failed or (states and self._would_skip_batches(position)):
            position, validates = self.whole()
            if "loops" in checkpoint:
                position.write(checkpoint, validates)
        goes_back = start is not None and start.position == position
        saved = self._loaders.get(position.batches)
        if saved and "loops" in checkpoint and (goes_back or not (states and trainer.is_last_batch)):
            write_loader_states(checkpoint, pickle.loads(saved))
        if start and start.data_module and goes_back:
            checkpoint[type(compat.data_module(trainer)).__qualname__] = pickle.loads(start.data_module)

    def _would_skip_batches(self, position: Position) -> bool:
        """So would a resume within a step, and one that gave a used-up loader to an epoch that has begun."""
        trainer, start = self._trainer, self._start
        if start is not None and start.position.epochs == position.epochs:
            return start.position.batches < position.batches and trainer.lightning_module.automatic_optimization
        is_in_epoch = trainer.fit_loop.epoch_progress.current.ready > position.epochs
        return self.has_stepped and is_in_epoch and trainer.training and trainer.is_last_batch

    def _run_stage(self, original: Callable[[], Any]) -> Any:
        if self._trainer.training and self.resumed_path and self.resumed_path != self._trainer.ckpt_path:
            raise ValueError(
                "After a LearningRateFinder or a BatchSizeFinder, Lightning restores neither the optimizers nor the"
                f" progress of {self.resumed_path}. Resume without that callback, and set the value that it found."
            )
        self._is_restored, self._start = True, None
        if self._trainer.training:
            self._without_nan = {name for name, found in have_nan(self._trainer.lightning_module).items() if not found}
        if any(map(_saves_after_errors, compat.callbacks(self._trainer))):  # Otherwise no step pays for these copies.
            self._follows_data_module = compat.is_overridden("state_dict", compat.data_module(self._trainer))
            for layer in self._trainer.lightning_module.modules():
                self._buffers |= {(layer, name): _identity(each) for name, each in layer.named_buffers(recurse=False)}
        result = original()
        if self._trainer.state.fn == TrainerFn.FITTING and self._loaders:
            batches = Position.of(self._trainer).batches
            if batches not in self._loaders:  # An evaluation makes the Trainer forget its training loaders.
                self._keep_loader_states(batches)
        return result

    def _run_batch(self, original: Callable[..., None], fetcher: Any) -> None:
        position = Position.of(self._trainer)
        is_ahead = bool(getattr(fetcher, "batches", None))
        if is_ahead:
            self._keep_loader_states(position.batches + 1)
        if self._start is None or self._start.position.epochs != position.epochs:
            data = pickle.dumps(compat.data_module(self._trainer).state_dict()) if self._follows_data_module else None
            self._start = _Start(position, data, self._copy_buffers() if self._buffers else {})
            if not is_ahead:
                self._keep_loader_states(position.batches)
        self._before_batch, self._has_validated = position, False
        original(fetcher)
        if is_ahead and fetcher.done:  # Only now do the loaders know that they have ended.
            self._keep_loader_states(position.batches + 1)

    def _end_validation(self, original: Callable[[], Any]) -> Any:
        result = original()
        self._has_validated = True
        return result

    def _keep_loader_states(self, batches: int) -> None:
        loader = compat.training_loader(self._trainer)
        if loader is not None and any(map(is_stateful, loader.flattened)):
            needed = batches - 1, self._start and self._start.position.batches
            self._loaders = {count: saved for count, saved in self._loaders.items() if count in needed}
            self._loaders[batches] = pickle.dumps(compat.loader_positions(loader)())

    def _copy_buffers(self) -> dict[_Place, Tensor]:
        """A large one is copied only once it has changed, since most of those never do."""
        copies = {}
        for place, first in self._buffers.items():
            buffer = getattr(*place, None)
            if buffer is not None and (buffer.numel() * buffer.itemsize <= _SMALL_BYTES or _identity(buffer) != first):
                copies[place] = buffer.detach().clone()
        return copies


def _identity(buffer: Tensor) -> tuple[int, int]:
    return id(buffer), 0 if buffer.is_inference() else torch_compat.version(buffer)


def _saves_after_errors(callback: pl.Callback) -> bool:
    callback = unwrapped(callback)
    if isinstance(callback, pl.callbacks.ModelCheckpoint) and hasattr(callback, "save_on_exception"):
        return callback.save_on_exception
    return compat.is_overridden("on_exception", callback, pl.Callback) and not isinstance(
        callback, pl.callbacks.ProgressBar
    )
