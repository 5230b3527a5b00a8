"""Drive the step from a loop's own calls of backward, clipping and its optimizers."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.optim.gradients import RunGradients
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.optim.step import Step
from lightning_sharedemb.optim.takeover import Takeover
from lightning_sharedemb.ranks import interrupts
from lightning_sharedemb.runs.optimizers import RunOptimizers
from lightning_sharedemb.runs.tables import Tables
from lightning_sharedemb.store import fingerprint
from lightning_sharedemb.sync.buffers import ChangedBuffers
from lightning_sharedemb.sync.dense import DenseGradients
from lightning_sharedemb.sync.values import reduce
from lightning_sharedemb.transport import fsdp

from .guards import NOT_SET_UP, Guards

_BACKWARD, _BUFFERS = "in backward", "has changed its buffers"
"""What a rank may say in an exchange. All else that it says is ``subject: value``, on which the ranks must agree."""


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
        self.epochs: dict[int, int] = {}
        """Of the loaders that the ranks shuffle together and that have given a batch since the last settling."""
        self.steps = 0
        self.holds_half_a_step = False
        self._models, self.scaler, self._calling = models, scaler, calling
        self._control = transport.control
        self._names: dict[Tensor, str] = {
            parameter: name for model in models for name, parameter in model.named_parameters()
        }
        self.buffers = ChangedBuffers(models)
        self._takeovers = ExitStack()
        self._accumulating: Counter[nn.Module] = Counter()
        self._guards = Guards(tables, dense, optimizers)
        self._has_settled = False
        self._under_fsdp = [model for model in models if fsdp.is_in(model)]

    def attach(self, stack: ExitStack) -> None:
        stack.enter_context(self._takeovers)
        self._guards.attach(stack)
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

    def backward(self, run_backward: Callable[[], None], is_plain: bool) -> None:
        self.follow_changes()
        with self._guards.exchanging(), patched(self._guards, is_in_backward=True):
            self.step.models_with_loss.clear()
            self.step.record_losses([_BACKWARD])
            self.step.backward(run_backward, then_exchange=not self._is_accumulating(), is_plain=is_plain)
        self._guards.after_backward(is_uneven=len(self.step.models_with_loss) > 1)

    # Clipping and the step

    def find(self, optimizer: Optimizer) -> ManagedOptimizer:
        managed = self.optimizers.find(optimizer)
        if managed is None:
            raise RuntimeError(NOT_SET_UP.format(type(optimizer).__name__))
        return managed

    def settle(self, optimizer: Optimizer, call: str) -> ManagedOptimizer:
        """Exchange gradients until every rank has come to this call, and check that it is the same one."""
        managed = self.find(optimizer)
        self.follow_changes()
        with self._guards.exchanging():
            own = [self._describe(managed, call), *[f"loader {number}: epoch {n}" for number, n in self.epochs.items()]]
            own += [_BUFFERS] if self._control.size > 1 and self.buffers.may_differ() else []
            while _BACKWARD in (said := self.exchange(own)):
                pass
        self._guards.after_settling()
        _refuse_differences(said)
        self._has_settled = True
        self.epochs.clear()
        if _BUFFERS in said:
            self.buffers.equalize(self._control)
        if self.scaler:  # it starts lazily, and this rank may have had no loss
            self.scaler.scale(torch.zeros((), device=self.tables.transport.device))
        return managed

    def clip(self, managed: ManagedOptimizer, limit: float, order: float | None) -> Tensor | None:
        """By value if there is no ``order``. Otherwise it returns the norm."""
        (clip,) = self.step.clip([managed], limit, order is None, order or 2)
        return clip.norm

    @never_compiled
    def _step(self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Around the whole of an optimizer's ``step``. Signals wait for its end."""
        if self.follow_changes():
            return optimizer.step(*args, **kwargs)
        if isinstance(optimizer, LBFGS):  # which decides by the loss
            closure = kwargs.pop("closure", None) or args[0]
            args = (lambda: reduce(self._control, closure().detach().clone(), "mean", self._control.everyone),)
        with self._calling(), interrupts.held(), patched(self._guards, is_in_step=True):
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
        if self._guards.is_in_step or not self.optimizers.have_changed():
            return False
        self._takeovers.close()
        try:
            with patched(self._guards, is_in_step=True):  # An optimizer is tried on toys.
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
        for model in self._under_fsdp:  # or its next forward pass might use copies from before the step
            fsdp.reshard(model)

    def exchange(self, own: list[str]) -> set[str]:
        """Bring in what has accumulated on any rank. Returns what all ranks say."""
        self.step.models_with_loss.clear()
        self.step.record_losses(own)
        self.step.accumulate()
        self.step.exchange()
        return self.step.models_with_loss

    def _is_accumulating(self) -> bool:
        """As under DDP, a model outside ``no_backward_sync`` shows averaged gradients after backward."""
        others = [model for model in self._models if model not in self._accumulating]
        return bool(self._accumulating) and not any(p.requires_grad for model in others for p in model.parameters())

    def _describe(self, managed: ManagedOptimizer, call: str) -> str:
        """What must be the same on every rank. The first time, that includes the weights."""
        rates = [float(group["lr"]) for group in managed.optimizer.param_groups if group.get("lr") is not None]
        text = (
            f"the call: {call} for optimizer {self.optimizers.managed.index(managed)} with the learning rates {rates}"
        )
        if not self._has_settled and self._control.size > 1:
            shrunk = {each.weight for each in self.tables.embeddings if any(part.max_norm for part in each.modules)}
            weights = [each for each in self.dense.holders if each not in shrunk]  # which differ until an exchange
            text += f" on weights whose checksum is {fingerprint.of_values(weights):08x}"
        return text


def _refuse_differences(said: set[str]) -> None:
    for one, other in itertools.pairwise(sorted(said)):
        if one.partition(":")[0] == other.partition(":")[0]:
            raise RuntimeError(
                f"The ranks are out of step. One has {one}, and another has {other}.\nStep the same optimizers and"
                " schedulers on every rank, and give those only metrics that `fabric.all_reduce` has made equal. Start"
                " each pass over a loader on every rank. Initialise weights before `fabric.setup`, or with one seed."
            )
