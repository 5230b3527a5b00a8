"""Run ``on_after_backward`` as one process would: on every rank, and with the gradients of all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.optim.step import Step
from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import pl
from ..base.private import Patches
from ..joint.callbacks import unwrapped
from ..models.model import Models

_HOOK = "on_after_backward"


class AfterBackward:
    """The hook may read or change gradients, so each batch has an exchange, and ranks without a loss run it too."""

    def __init__(self, trainer: pl.Trainer, models: Models, step: Step) -> None:
        self._trainer = trainer
        self._models = models
        self._control = models.control
        self._step = step
        self._no_loss = torch.zeros(())
        """Takes a rank without a loss to where Lightning calls backward, which is after ``zero_grad``."""

    def attach(self, patches: Patches) -> None:
        """Every rank calls it. It changes nothing unless some model or callback has the hook."""
        trainer = self._trainer
        callbacks = map(unwrapped, compat.callbacks(trainer))
        in_callbacks = any(compat.is_overridden(_HOOK, each, pl.Callback) for each in callbacks)
        if any(self._control.agree(Point.SET_UP, in_callbacks, self._models.any_overrides(_HOOK))):
            patches.wrap(trainer, compat.TRAINING_STEP, self._training_step)
            patches.wrap(trainer.strategy, "backward", self._backward)
            patches.wrap(trainer.precision_plugin, "post_backward", self._post_backward)

    def _training_step(self, original: Callable[..., Any], *args: Any) -> Any:
        result = original(*args)
        if result.closure_loss is None:
            result.closure_loss = self._no_loss
        return result

    @never_compiled
    def _backward(self, original: Callable[..., Tensor], loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if loss is self._no_loss:
            return self._trainer.precision_plugin.post_backward(loss, self._trainer.lightning_module)
        return original(loss, *args, **kwargs)

    def _post_backward(self, original: Callable[..., Tensor], loss: Tensor, module: pl.LightningModule) -> Tensor:
        step = self._step
        with self._control.without(()):
            step.exchange()
            own = step.losses_in_batch
            step.losses_in_batch = self._control.combine(Point.AFTER_BACKWARD, set(own))
            if step.losses_in_batch or loss is not self._no_loss:
                loss = original(loss, module)
            if not step.is_exchanged and (own != step.losses_in_batch or self._models.placement.is_split):
                raise RuntimeError(
                    "`on_after_backward` has run a backward pass under `placement`, or on a rank that has no loss in"
                    " this batch. Add its loss to that of `training_step`, or run it in the model's `backward`."
                )
            step.follow_hooks()
        return loss
