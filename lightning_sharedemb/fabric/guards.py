"""Refuse what a loop may do to its gradients that would give another result than one process's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.patching import can_thaw, unfrozen
from lightning_sharedemb.runs.optimizers import RunOptimizers
from lightning_sharedemb.runs.tables import Tables
from lightning_sharedemb.sync.dense import DenseGradients
from lightning_sharedemb.transport import fsdp

NOT_SET_UP = (
    "This {} was not set up, or holds a table whose model was not. Pass every model to `fabric.setup`, and every"
    " optimizer with it or to `fabric.setup_optimizers`."
)
_Stamp = tuple[int, int] | bool
"""Tells a gradient from another, or from itself after a change. It is false if there is none."""


class Guards:
    """Follows the gradients from a step's first backward pass until they are settled."""

    def __init__(self, tables: Tables, dense: DenseGradients, optimizers: RunOptimizers) -> None:
        self.is_in_backward = self.is_in_step = False
        self._tables, self._dense, self._optimizers = tables, dense, optimizers
        self._control = tables.transport.control
        self._hooks = ExitStack()
        self._watched = WeakIdKeyDictionary()
        self._has_failed = False
        self._stamps: dict[Tensor, _Stamp] = {}
        """Of the gradients as this step's last backward pass has left them."""
        self._was_edited = self._was_uneven = False

    def attach(self, stack: ExitStack) -> None:
        stack.enter_context(self._hooks)
        stack.enter_context(register_optimizer_step_pre_hook(self._check_optimizer))
        for parameter in self._dense.holders:
            if can_thaw(parameter):
                with torch.inference_mode(False), torch.enable_grad(), unfrozen(parameter):
                    accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
                hook = accumulator.register_prehook(self._refuse_bare_backward)
                stack.callback(lambda hook, _: hook.remove(), hook, accumulator)  # which its parameter holds weakly
        for group in self._tables.groups:
            if group.gradient and (exchange := group.gradient.exchange_early):
                group.gradient.exchange_early = partial(self._exchange_early, exchange)

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """Around a backward pass or a settling."""
        if self.is_in_backward:
            raise RuntimeError(
                "An optimizer cannot step during `fabric.backward`, before the ranks have exchanged their gradients."
                " Step it afterwards."
            )
        self._check_failure()
        self._note_edits()
        self._has_failed = True
        yield
        self._has_failed = False

    def after_backward(self, is_uneven: bool) -> None:
        """``is_uneven`` says whether some ranks have joined its exchange from a later call."""
        self._was_uneven |= is_uneven
        self._stamps = self._stamp()

    def after_settling(self) -> None:
        is_wrong = self._was_edited and self._was_uneven
        self._reset()
        if is_wrong:
            raise RuntimeError(
                "Some ranks have left out a `fabric.backward` in this step, so they missed what the loop then did to"
                " the gradients. Call it on every rank, or clip with `fabric.clip_gradients` and zero them beforehand."
            )

    def _reset(self) -> None:
        self._stamps, self._was_edited, self._was_uneven = {}, False, False

    def _stamp(self) -> dict[Tensor, _Stamp]:
        if self._control.size == 1:
            return {}
        tables = self._tables.by_weight
        stamps: dict[Tensor, _Stamp] = {weight: table.has_gradient_values for weight, table in tables.items()}
        for parameter in self._dense.holders:
            stamps[parameter] = (grad := parameter.grad) is not None and (id(grad), torch_compat.version(grad))
        return stamps

    def _note_edits(self) -> None:
        now = self._stamp() if self._stamps else {}
        self._was_edited |= any(now[parameter] != stamp for parameter, stamp in self._stamps.items())

    def _exchange_early(self, exchange: Callable[[], None]) -> None:
        """For a read of a table's gradient. What the exchange changes is no edit."""
        self._note_edits()
        exchange()
        self._stamps = self._stamp() if self._stamps else {}

    def _is_nonzero(self, parameter: Tensor) -> bool:
        if table := self._tables.by_weight.get(parameter):
            return table.has_gradient_values
        return parameter.grad is not None and bool(fsdp.local(parameter.grad).any())

    def _check_failure(self) -> None:
        if self._has_failed:
            if any(self._is_nonzero(each) for managed in self._optimizers.managed for each in managed.parameters()):
                raise RuntimeError(
                    "The last backward pass has failed, and left a part of its gradients. Call `zero_grad()` on each"
                    " optimizer before you go on."
                )
            self._reset()

    def _refuse_bare_backward(self, _: object) -> None:
        if not self.is_in_backward:
            self._has_failed = True
            with self._control.together():
                raise RuntimeError(
                    "`loss.backward()` would leave each rank with only its own gradients. Call `fabric.backward(loss)`."
                )

    def _check_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        """Before the step of any optimizer. One that is stepping may have inner ones.

        Parameters that the run does not know may be one rank's own business, until ``fabric.backward`` reaches them.
        """
        if self.is_in_step:
            return
        refuse = partial(self._refuse_optimizer, type(optimizer).__name__)
        for parameter in [parameter for group in optimizer.param_groups for parameter in group["params"]]:
            if parameter in self._dense.holders or parameter in self._tables.by_weight:
                refuse()
            if type(parameter) is nn.Parameter and parameter.requires_grad and parameter not in self._watched:
                self._watched[parameter] = None
                hook = parameter.register_post_accumulate_grad_hook(lambda _: refuse() if self.is_in_backward else None)
                self._hooks.callback(hook.remove)

    def _refuse_optimizer(self, name: str) -> None:
        with self._control.together():
            raise RuntimeError(NOT_SET_UP.format(name))
