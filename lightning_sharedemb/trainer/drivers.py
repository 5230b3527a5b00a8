"""Drive the step from Lightning's backward, clipping and optimizer step, under automatic or manual optimization."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.optim.clipping import dense_parameters, with_gradients
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.optim.step import Step
from lightning_sharedemb.optim.takeover import AllOptimizers, Takeover
from lightning_sharedemb.ranks import interrupts
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.transport import fsdp

from .base import compat
from .base.framework import is_lightnings_own, pl
from .base.private import Patches
from .loaders.position import is_last_batch
from .loops.after_backward import AfterBackward
from .loops.agreement import Agreement
from .models.model import LONE, Model, Models
from .optimizers import Optimizers
from .schedulers import Schedulers


def grad_scaler(trainer: pl.Trainer) -> torch.GradScaler | None:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


class Driver(ABC):
    """What both kinds of optimization have in common."""

    def __init__(
        self,
        trainer: pl.Trainer,
        models: Models,
        agreement: Agreement,
        optimizers: Optimizers,
        step: Step,
        has_averages: bool,
    ) -> None:
        """``has_averages`` says whether a callback averages the weights, which is part of a step."""
        self.step = step
        self.optimizers = optimizers
        self.awaits_metric = False
        """Whether an epoch has had its last step, and a scheduler has yet to read that epoch's metric."""
        self.is_accumulating = False
        """Whether backward is to make no exchange."""
        self._trainer = trainer
        self._agreement = agreement
        self._models = models
        self._schedulers = Schedulers(trainer, models, optimizers)
        self._scaler = grad_scaler(trainer)
        self._takeovers = ExitStack()
        self._has_averages = has_averages
        self._has_own_backward = (
            models.any_overrides("backward")
            or (not models.lone and models.any_overrides("on_before_backward"))
            or not is_lightnings_own(trainer.precision_plugin)
        )
        self._has_own_step = not models.lone and models.any_overrides("optimizer_step")

    def attach(self, patches: Patches) -> None:
        trainer = self._trainer
        patches.enter_context(self._takeovers)
        patches.wrap(trainer, compat.BEFORE_STEP, self._before_step)
        patches.wrap(trainer.precision_plugin, "clip_grad_by_norm", partial(self._clip, by_value=False))
        patches.wrap(trainer.precision_plugin, "clip_grad_by_value", partial(self._clip, by_value=True))
        patches.wrap(trainer, compat.STEP_SCHEDULERS, self._schedulers.step)
        patches.wrap(trainer, compat.AFTER_STEP, self._after_step)
        patches.wrap(trainer, compat.AFTER_BATCH, self._after_batch)
        AfterBackward(trainer, self._models, self.step).attach(patches)
        if self._scaler:
            patches.enter_context(torch_compat.wrapped_unscaling(self._scaler, self._unscale))
        self.take_over_optimizers()

    def take_over_optimizers(self) -> None:
        self._takeovers.close()
        self.step.manage(self.optimizers.managed)
        wrappers: list[Any] = list(compat.lightning_optimizers(self._trainer.strategy))
        wrappers += [wrapper for model in self._models for wrapper in model.lightning_optimizers]
        for managed in self.optimizers.managed:
            own = [wrapper for wrapper in wrappers if wrapper.optimizer is managed.optimizer]
            self._takeovers.enter_context(Takeover(managed, self.step, self._before_update).attached(own))

    def follow_changes(self, optimizer: Optimizer) -> None:
        if self.optimizers.follow_changes(optimizer):
            self.take_over_optimizers()

    @abstractmethod
    def training_step(self, run_step: Callable[[], Any]) -> Any: ...

    def backward(self, run_backward: Callable[[], None]) -> None:
        self.step.backward(run_backward, not self.is_accumulating, is_plain=not self._has_own_backward)

    @abstractmethod
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any: ...

    @abstractmethod
    def _before_update(self) -> None:
        """An optimizer's ``step`` calls it, whether Lightning, a GradScaler or the user has called that."""

    @abstractmethod
    def _exchange_anew(self) -> None:
        """Before clipping. The last backward pass may have made no exchange."""

    @never_compiled
    def _unscale(self, *arguments: Any) -> Any:
        self._before_update()
        return self.step.unscale(*arguments)

    def _before_step(self, original: Callable[..., None], module: pl.LightningModule, optimizer: Optimizer) -> None:
        """Run the hooks and the clipping."""
        original(module, optimizer)

    def _after_step(self, original: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        """Lightning has counted the step.

        After an epoch's last one, it comes here again for the epoch's schedulers. It comes for those that watch a
        metric after any validation that is due, until when signals cannot wait.
        """
        with interrupts.held() if interval == "epoch" else nullcontext():
            original(interval, update_plateau_schedulers)
            if interval == "epoch" or not update_plateau_schedulers:
                is_first_call = interval == "epoch" and not update_plateau_schedulers
                self.awaits_metric = is_first_call and self._schedulers.any_reads_metric("epoch")
        if update_plateau_schedulers:
            self.step.mark_whole()
        elif interval == "epoch" or not is_last_batch(self._trainer):
            if not self._schedulers.any_reads_metric("step"):
                self.step.mark_whole()
            if not self._has_averages:
                self.step.end()

    def _after_batch(self, original: Callable[..., None], fetcher: Any) -> None:
        """The callbacks have updated their averages. The ranks meet to agree on whether to go on."""
        self.step.end()
        if piled_up := self._agreement.meet(Point.BATCH_END, self.step.tables.piled_up_scorings()):
            self.step.tables.resolve_scorings(piled_up)
        original(fetcher)

    def _updating(self, optimizers: Sequence[ManagedOptimizer]) -> AbstractContextManager[bool]:
        has_hooks = any(any(torch_compat.step_hooks(managed.optimizer)) for managed in optimizers)
        return self.step.updating(optimizers, has_hooks or self._has_own_step)

    def _step_in_precision(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        return self._trainer.precision_plugin.optimizer_step(
            optimizer, self._trainer.lightning_module, closure, **kwargs
        )

    def _agreed_loss(self, optimizer: Optimizer, loss: Any) -> Any:
        """What the closure gives the optimizer. Only LBFGS reads it."""
        if self._scaler:  # it starts lazily, and this rank may have had no loss
            self._scaler.scale(torch.zeros((), device=self._trainer.strategy.root_device))
        if loss is not None and isinstance(optimizer, LBFGS):
            return self._trainer.strategy.reduce(loss.detach().clone())
        return loss

    def _step_own_optimizers(self) -> None:
        for managed in self.optimizers.of_tables:
            managed.optimizer.step()

    @never_compiled
    def _clip(self, original: Callable[..., None], optimizer: Any, limit: float, *, by_value: bool) -> None:
        self._exchange_anew()
        managed = self.optimizers.find(getattr(optimizer, "optimizer", optimizer))
        if managed is None or not all(map(is_lightnings_own, (original, self._trainer.precision_plugin.main_params))):
            return original(optimizer, limit)  # A user's own clipping is an edit like that of any hook.
        dense = dense_parameters(managed)
        if managed.manages_any or any(
            fsdp.holds(each) or (each.grad is not None and each.grad.is_sparse) for each in dense
        ):
            self.step.clip([managed], limit, by_value)
        elif dense:
            with self.step.dense.changing_alike():
                original(optimizer, limit)  # which fails by value when no rank had a loss


class AutomaticDriver(Driver):
    """Lightning makes one optimizer step, which stands for those of all models and tables."""

    _loss: Any = None
    _is_stepping = False
    _waiting: Sequence[ManagedOptimizer] = ()
    """Those that come after the joined model which is stepping, if that has hooks."""
    _unapplied: frozenset[Tensor] = frozenset()
    """What they had gradients for, as that model's optimizer stepped."""

    @override
    def training_step(self, run_step: Callable[[], Any]) -> Any:
        self.step.begin_batch()
        output = run_step()
        if output is not None and self._models.lone:
            self.step.record_losses([LONE])
        return output

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        self.follow_changes(optimizer)
        if self.optimizers.step_together:
            optimizer = AllOptimizers([managed.optimizer for managed in self.optimizers.managed], self._step_all)
        with patched(self, _is_stepping=True):
            result = self._step_in_precision(optimizer, partial(self._evaluate, optimizer, closure), **kwargs)
        self.step.count()
        self._schedulers.record_step(self.step.finish())
        return result

    @override
    def _before_update(self) -> None:
        self.step.exchange()
        self._unapplied = with_gradients(self._waiting)

    @override
    def _exchange_anew(self) -> None:
        if self._models.control.is_placed and not (self._is_stepping and self.step.is_exchanged):
            raise RuntimeError(
                "Under `placement`, a model's hook cannot clip while batches accumulate or after the step, since that"
                " needs ranks that do not run the model. Clip in `configure_gradient_clipping`."
            )
        self.step.exchange_for_clipping()

    def _evaluate(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """Run the closure. Afterwards all ranks have the same gradients, and agree on whether there is a loss."""
        loss = closure()
        self._before_update()  # a rank without a loss has had no backward
        if not self.step.models_with_loss:
            return None
        if loss is None:
            loss = torch.zeros((), device=self._trainer.strategy.root_device)
        self._loss = self._agreed_loss(optimizer, loss)
        return self._loss

    @override
    def _before_step(self, original: Callable[..., None], module: pl.LightningModule, optimizer: Optimizer) -> None:
        """A lone model's hooks get its own optimizer. Those of tables are clipped as the Trainer says."""
        if not isinstance(optimizer, AllOptimizers):
            return original(module, optimizer)
        self.step.share_norms()
        original(module, self.optimizers.managed[0].optimizer if self._models.lone else optimizer)
        limit, of_tables = self._trainer.gradient_clip_val, self.optimizers.of_tables
        plugin = self._trainer.precision_plugin
        algorithm = self._trainer.gradient_clip_algorithm or pl.utilities.GradClipAlgorithmType.NORM
        if limit and not is_lightnings_own(plugin):
            for managed in of_tables:
                plugin.clip_gradients(managed.optimizer, limit, algorithm)
        elif limit and of_tables:
            self.step.clip(of_tables, limit, algorithm == "value")

    def _step_all(self) -> None:
        """A model's tables are updated within its step. Placed models step side by side if no hook could tell."""
        stepping = [model for model in self._models if model.name in self.step.models_with_loss]
        is_split = self._models.placement.is_split
        with self._updating(self.optimizers.managed) as has_hooks:
            side_by_side = is_split and not has_hooks
            waiting = self.optimizers.managed if has_hooks and not self._models.lone else ()
            for model in () if side_by_side else stepping:
                waiting = [managed for managed in waiting if managed.model != model.name]
                with self.step.taking_turn() if is_split else nullcontext():
                    self._step_model(model, waiting)
            with self.step.collecting():
                for model in stepping if side_by_side else ():
                    self._step_model(model)
                for managed in self.optimizers.managed:
                    if not managed.belongs_to_table and managed.model not in self.step.models_with_loss:
                        self.step.apply(managed, managed.settings())  # another model may have used what it manages
                self._step_own_optimizers()

    def _step_model(self, model: Model, waiting: Sequence[ManagedOptimizer] = ()) -> None:
        if model.is_lone:
            model.optimizers[0].step()
        elif model.runs_here:
            arguments = self._trainer.current_epoch, self._trainer.fit_loop.batch_idx, model.lightning_optimizers[0]
            with patched(self, _waiting=waiting, _unapplied=frozenset()):
                model.call("optimizer_step", *arguments, lambda: self._loss)
                if self._unapplied - with_gradients(waiting):
                    raise RuntimeError(
                        f"After its step, '{model.name}' has cleared the gradient of a table or shared layer that"
                        " another optimizer has yet to apply. Call `optimizer.zero_grad()` there, which clears only"
                        " what that optimizer steps, or leave the clearing to Lightning."
                    )


class ManualDriver(Driver):
    """The models call backward and their optimizers. The tables' own optimizers step at the end of each batch."""

    _is_exchanged = False
    """Whether the driver sees to the exchange for the optimizer that is stepping."""

    @override
    def attach(self, patches: Patches) -> None:
        super().attach(patches)
        patches.wrap(self._trainer, compat.COUNT_MANUAL_STEP, self._count_step)

    @override
    def training_step(self, run_step: Callable[[], Any]) -> Any:
        self.step.begin_batch()
        output = run_step()
        if of_tables := self.optimizers.of_tables:
            self.step.accumulate()
            self.step.exchange(at_batch_end=True)
            tables = [managed.tables[0].table for managed in of_tables]
            if not (self._scaler and self.step.overflow(tables)):
                with patched(self, _is_exchanged=True), self._updating(of_tables), self.step.collecting():
                    self._step_own_optimizers()
        self._schedulers.record_step(self.step.finish())
        return output

    @override
    def backward(self, run_backward: Callable[[], None]) -> None:
        if self._scaler and self.optimizers.of_tables:  # the scale may change before those tables are stepped
            self.step.tables.scale_those_at_batch_end(1 / self._scaler.get_scale())
        super().backward(run_backward)

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        self.follow_changes(optimizer)
        with patched(self, _is_exchanged=True):
            result = self._step_in_precision(optimizer, partial(self._evaluate, optimizer, closure), **kwargs)
        if self._is_one_call():
            self.step.mark_whole()
        return result

    @override
    def _before_update(self) -> None:
        if not self._is_exchanged:
            self._exchange_anew()

    def _evaluate(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._exchange_anew()
        return self._agreed_loss(optimizer, loss)

    def _count_step(self, original: Callable[[], None]) -> None:
        original()
        if self._is_one_call():
            self.step.let_signals_act()

    def _is_one_call(self) -> bool:
        """Whether a call of ``step`` is a whole step, with nothing to follow it. Otherwise the batch is."""
        follows = not self._models.lone or self._has_averages or self._trainer.lr_scheduler_configs
        return len(self.optimizers.managed) == 1 and not follows

    @override
    def _exchange_anew(self) -> None:
        """A plain ``loss.backward()`` on some rank would have passed unseen."""
        self.step.accumulate()
        self.step.exchange()
