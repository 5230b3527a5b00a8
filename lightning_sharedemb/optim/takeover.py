"""Take over an optimizer's ``step`` and ``zero_grad``, so that they are right whoever calls them."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.optim.formulas import known_class
from lightning_sharedemb.optim.gradients import by_group
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.optim.probe import refusal
from lightning_sharedemb.optim.step import Step
from lightning_sharedemb.transport import fsdp


class Takeover:
    """Replaces one optimizer's ``step`` and ``zero_grad`` during a run, so that they cover what the run manages."""

    def __init__(
        self,
        managed: ManagedOptimizer,
        step: Step,
        prepare: Callable[[], None],
        around: Callable[..., Any] | None = None,
    ) -> None:
        """``prepare`` makes sure that the gradients have been exchanged.

        ``around(step, optimizer, ...)`` is called in place of each ``step(optimizer, ...)``.
        """
        self._around = around
        self._managed = managed
        self._weights = {id(each.weight) for each in managed.tables}
        self._numbers = by_group(each.table for each in managed.tables)
        self._step = step
        self._prepare = prepare
        self._original = managed.optimizer.step
        self._has_fsdp = any(map(fsdp.holds, managed.parameters()))
        self._is_known = known_class(managed.optimizer) is not None

    @contextmanager
    def attached(self, wrappers: Sequence[Optimizer]) -> Iterator[None]:
        """``wrappers`` are Lightning's for this optimizer, which have a ``zero_grad`` of their own."""
        optimizer = self._managed.optimizer

        @functools.wraps(self._original)
        def step(*args: Any, **kwargs: Any) -> Any:
            return (
                self._around(self._whole_step, *args, **kwargs) if self._around else self._whole_step(*args, **kwargs)
            )

        del step.__wrapped__  # it is unbound, and the original is not
        with ExitStack() as stack:
            stack.enter_context(patched(optimizer, step=MethodType(step, optimizer)))
            for each in (optimizer, *wrappers):
                if self._weights and getattr(each.zero_grad, "__func__", None) is Optimizer.zero_grad:
                    stack.enter_context(patched(each, zero_grad=self._zero_grad))
            yield

    @never_compiled
    def _whole_step(self, *args: Any, **kwargs: Any) -> Any:
        with fsdp.stepping(self._managed.optimizer) if self._has_fsdp else nullcontext():
            if self._managed.manages_any:
                return self._step_with_hooks(args, kwargs)
            return self._plain_step(*args, **kwargs)

    @never_compiled
    def _zero_grad(self, set_to_none: bool = True) -> None:
        """torch reads each ``.grad`` before it drops it, which would build those of the tables."""
        if not set_to_none:
            Optimizer.zero_grad(self._managed.optimizer, set_to_none)
            return
        for gradient, numbers in self._numbers.items():
            gradient.clear(numbers)
        for parameter in self._managed.parameters():
            if id(parameter) not in self._weights:
                parameter.grad = None

    def _plain_step(self, _: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        def evaluate() -> Any:
            loss = self._evaluate(closure)
            with self._step.updating([self._managed], has_hooks=False):  # only to meet before torch changes a weight
                return loss

        if closure is None:
            evaluate()
            return self._original(**kwargs)
        return self._original(evaluate, **kwargs)

    def _step_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As in torch, the pre-hooks come before the closure, and the post-hooks see everything updated."""
        optimizer = self._managed.optimizer
        before, after = torch_compat.step_hooks(optimizer)
        for hook in before:
            args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)

        def call_post_hooks() -> None:
            for hook in after:
                hook(optimizer, args, kwargs)

        options = dict(kwargs)
        positional_closure = args[1] if len(args) > 1 else None  # the optimizer itself comes first
        closure = options.pop("closure", positional_closure)
        if options and not self._is_known:
            raise TypeError(
                f"{type(optimizer).__name__}.step got {list(options)}, which would not reach the tables and shared"
                " parameters that it holds. Put such settings in its parameter groups."
            )
        loss = self._evaluate(closure)
        settings = self._managed.settings()  # before the step, which may count itself there
        with self._step.updating([self._managed], has_hooks=bool(after)):
            if not self._managed.belongs_to_table or self._may_count_an_empty_step():
                with torch_compat.without_step_hooks(optimizer) if before or after else nullcontext():
                    self._step_the_rest(options)
            self._step.apply(self._managed, settings, call_post_hooks if after else None)
        return loss

    def _evaluate(self, closure: Callable[[], Any] | None) -> Any:
        with nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
            loss = None if closure is None else closure()
        self._prepare()
        return loss

    def _may_count_an_empty_step(self) -> bool:
        return not self._is_known and not self._managed.tables[0].table.has_gradient

    def _step_the_rest(self, options: dict[str, Any]) -> None:
        """The optimizer's own step, which passes over what we manage because that shows no gradient."""
        self._managed.begin_step()
        versions = {} if self._is_known else {each.table: each.table.version for each in self._managed.tables}
        shared = [(parameter, parameter.grad) for parameter, _ in self._managed.shared]
        try:
            for parameter, _ in shared:
                parameter.grad = None
            self._step.tables.while_hidden(self._original, **options)
        finally:
            for parameter, grad in shared:
                parameter.grad = grad
        for table, version in versions.items():
            if table.version != version and table.has_gradient:
                reason = "it also changes parameters that have no gradient, and would change this one twice in a step"
                raise refusal(self._managed.optimizer, table, reason)


class AllOptimizers(Optimizer):
    """Every optimizer of a step, as the one that a precision plugin expects."""

    def __init__(self, optimizers: Sequence[Optimizer], step_all: Callable[[], None]) -> None:
        self._optimizers = optimizers
        self._step_all = step_all
        self.__setstate__({"defaults": {}})

    @property
    @override
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    @property
    @override
    def state(self) -> Mapping[Tensor, Any]:  # type: ignore[override]
        return {key: value for optimizer in self._optimizers for key, value in optimizer.state.items()}

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step_all()
        return loss

    step.hooked = True  # type: ignore[attr-defined]  # so that global step hooks fire for the real optimizers only
