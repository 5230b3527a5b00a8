"""Drive the step from a loop's own calls of backward, clipping and its optimizers."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.patching import patched, unfrozen
from lightning_sharedemb.optim.gradients import RunGradients
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.optim.step import Step
from lightning_sharedemb.optim.takeover import Takeover
from lightning_sharedemb.ranks import interrupts
from lightning_sharedemb.runs.optimizers import RunOptimizers
from lightning_sharedemb.runs.tables import Tables
from lightning_sharedemb.sync.buffers import ChangedBuffers
from lightning_sharedemb.sync.dense import DenseGradients
from lightning_sharedemb.sync.values import reduce

_BACKWARD, _BUFFERS = "in backward", "has changed its buffers"
"""What a rank may say in an exchange. Otherwise it names the call that waits for complete gradients."""


class LoopDriver:
    """Backward exchanges the gradients. Clipping and a step *settle* them first, since a rank may have had no loss."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        tables: Tables,
        dense: DenseGradients,
        optimizers: RunOptimizers,
        scaler: torch.GradScaler | None,
        calling: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """``calling`` is the context for each call that needs the other ranks."""
        transport = tables.transport
        gradients = RunGradients(tables.groups, transport, tables.errors)
        self.step = Step(transport, gradients, dense, tables.errors, self._count, None, bool(scaler), False)
        self.tables, self.dense, self.optimizers = tables, dense, optimizers
        self.steps = 0
        self.holds_half_a_step = False
        self._models, self.scaler, self._calling = models, scaler, calling
        self._control = transport.control
        self._names: dict[Tensor, str] = {
            parameter: name for model in models for name, parameter in model.named_parameters()
        }
        self._buffers = ChangedBuffers(models)
        self._takeovers = ExitStack()
        self._accumulating: Counter[nn.Module] = Counter()
        self._is_in_backward = self._is_in_step = self._has_failed = False
        self._after_backward: list[object] | None = None
        """Tells the gradients as this step's last backward pass has left them."""
        self._was_edited = self._was_uneven = False
        """In this step: whether the loop has changed gradients, and whether ranks have differed in their passes."""

    def attach(self, stack: ExitStack) -> None:
        stack.enter_context(self._takeovers)
        stack.enter_context(register_optimizer_step_pre_hook(self._refuse_other_optimizer))
        for parameter in self.dense.holders:
            if parameter.is_floating_point() or parameter.is_complex():
                with torch.inference_mode(False), torch.enable_grad(), unfrozen(parameter):
                    accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
                # The parameter holds its accumulator only weakly.
                stack.callback(
                    lambda hook, _: hook.remove(), accumulator.register_prehook(self._refuse_bare), accumulator
                )
        if self.scaler:  # A copy of a model's wrapper has the scaler too, and copies no function.
            stack.enter_context(torch_compat.wrapped_unscaling(self.scaler, lambda *given: self.step.unscale(*given)))
        self._take_over()

    # Backward

    @contextmanager
    def accumulating(self, model: nn.Module) -> Iterator[None]:
        self._accumulating[model] += 1
        try:
            yield
        finally:
            self._accumulating -= Counter([model])

    def backward(self, run_backward: Callable[[], None]) -> None:
        self._check_gradients()
        self.step.models_with_loss.clear()
        self.step.record_losses([_BACKWARD])
        self._is_in_backward = self._has_failed = True
        try:
            self.step.backward(run_backward, then_exchange=not self._is_accumulating(), is_plain=True)
        finally:
            self._is_in_backward = False
        self._has_failed = False
        self._was_uneven |= len(self.step.models_with_loss) > 1
        self._after_backward = self._describe_gradients()

    # Clipping and the step

    def find(self, optimizer: Optimizer) -> ManagedOptimizer:
        managed = self.optimizers.find(optimizer)
        if managed is None:
            raise RuntimeError(
                f"This {type(optimizer).__name__} was not set up, or holds a table whose model was not. Pass every"
                " model to `fabric.setup`, and every optimizer with it or to `fabric.setup_optimizers`."
            )
        return managed

    def settle(self, optimizer: Optimizer, call: str) -> ManagedOptimizer:
        """Exchange gradients until every rank has come to this call, and check that it is the same one."""
        managed = self.find(optimizer)
        self.follow_changes()
        self._check_gradients()
        rates = [group["lr"] for group in optimizer.param_groups if isinstance(group.get("lr"), int | float)]
        own = f"{call} for optimizer {self.optimizers.managed.index(managed)} with the learning rates {rates}"
        self._has_failed = True
        said = self.exchange([own, _BUFFERS] if self._control.size > 1 and self._buffers.may_differ() else [own])
        while _BACKWARD in said:
            said = self.exchange([own, _BUFFERS] if _BUFFERS in said else [own])
        self._has_failed = False
        was_mixed = self._was_edited and self._was_uneven
        self._after_backward, self._was_edited, self._was_uneven = None, False, False
        if len(calls := sorted(said - {_BUFFERS})) > 1:
            raise RuntimeError(
                f"The ranks are out of step: one calls {calls[0]}, and another {calls[1]}. Step the same optimizers and"
                " schedulers on every rank. Give a scheduler only metrics that `fabric.all_reduce` has made equal."
            )
        if was_mixed:
            raise RuntimeError(
                "Some ranks have left out a `fabric.backward` in this step, so they missed what the loop then did to"
                " the gradients. Call it on every rank, or clip with `fabric.clip_gradients` and zero them beforehand."
            )
        if _BUFFERS in said:
            self._buffers.equalize(self._control)
        if self.scaler:  # it starts lazily, and this rank may have had no loss
            self.scaler.scale(torch.zeros((), device=self.tables.transport.device))
        return managed

    def clip(self, managed: ManagedOptimizer, limit: float, order: float | None) -> Tensor | None:
        """By value if there is no ``order``. Otherwise it returns the norm."""
        (clip,) = self.step.clip([managed], limit, order is None, order or 2)
        self.dense.assume_equal()
        return clip.norm

    def _step(self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Around the whole of an optimizer's ``step``. Signals wait for its end."""
        if self.follow_changes():
            return optimizer.step(*args, **kwargs)
        if isinstance(optimizer, LBFGS):  # which decides by the loss
            closure = kwargs.pop("closure", None) or args[0]
            args = (lambda: reduce(self._control, closure().detach().clone(), "mean", self._control.everyone),)
        with self._calling(), interrupts.held(), patched(self, _is_in_step=True):
            was_half = self.holds_half_a_step
            result = original(optimizer, *args, **kwargs)
            self.holds_half_a_step = was_half
            return result

    def _take_over(self) -> None:
        self.step.manage(self.optimizers.managed)
        for managed in self.optimizers.managed:
            optimizer = managed.optimizer
            takeover = Takeover(managed, self.step, functools.partial(self._prepare, optimizer), self._step)
            self._takeovers.enter_context(takeover.attached([]))

    def follow_changes(self) -> bool:
        """Whether parameter groups have changed. Within a step that waits until the next."""
        if self._is_in_step or not self.optimizers.have_changed():
            return False
        self._takeovers.close()
        try:
            with patched(self, _is_in_step=True):  # An optimizer is tried on toys, and may step others of its own.
                self.optimizers.assign(self._names, {})
            self.optimizers.place_state()
        finally:
            self._take_over()
        return True

    def _prepare(self, optimizer: Optimizer) -> None:
        self.settle(optimizer, "`step`")

    def _count(self) -> None:
        self.steps += 1
        self.holds_half_a_step = True
        self.tables.note_step(self.steps)

    def exchange(self, own: list[str]) -> set[str]:
        """Bring in what has accumulated on any rank. Returns what all ranks say."""
        self.step.models_with_loss.clear()
        self.step.record_losses(own)
        self.step.accumulate()
        self.step.exchange()
        return self.step.models_with_loss

    # What a loop can get wrong

    def _is_accumulating(self) -> bool:
        """As under DDP, a model outside ``no_backward_sync`` shows averaged gradients after backward."""
        others = [model for model in self._models if model not in self._accumulating]
        return bool(self._accumulating) and not any(p.requires_grad for model in others for p in model.parameters())

    def _describe_gradients(self) -> list[object]:
        grads = [parameter.grad for parameter in self.dense.holders] if self._control.size > 1 else []
        tables = [table.gradient.has_values(table.number) for table in self.step.tables.tables if table.gradient]
        return [*tables, *[grad is not None and (id(grad), torch_compat.version(grad)) for grad in grads]]

    def _check_gradients(self) -> None:
        self._was_edited |= self._after_backward is not None and self._after_backward != self._describe_gradients()
        if self._has_failed:
            tables = [
                each for each in self.step.tables.tables if each.gradient and each.gradient.has_values(each.number)
            ]
            held = {parameter for managed in self.optimizers.managed for parameter in managed.parameters()}
            grads = [each.grad for each in self.dense.holders if each in held and each.grad is not None]
            if any(self.tables.by_weight.get(each) in tables for each in held) or any(map(torch.any, grads)):
                raise RuntimeError(
                    "The last backward pass has failed, and left a part of its gradients. Call `zero_grad()` on each"
                    " optimizer before you go on."
                )
            self._has_failed, self._after_backward, self._was_edited, self._was_uneven = False, None, False, False

    def _refuse_bare(self, _: object) -> None:
        if not self._is_in_backward:
            self._has_failed = True
            with self._control.together():
                raise RuntimeError(
                    "`loss.backward()` would leave each rank with only its own gradients. Call `fabric.backward(loss)`."
                )

    def _refuse_other_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        """An optimizer that is stepping may have inner ones."""
        if not self._is_in_step:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            if any(parameter in self.dense.holders or parameter in self.tables.by_weight for parameter in parameters):
                with self._control.together():
                    self.find(optimizer)
