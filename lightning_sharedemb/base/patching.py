"""Temporary changes to objects that we do not own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override


@contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    """Replace attributes of an object, a class or a module, and put back what it had."""
    for name in attributes:
        if not hasattr(target, name):
            raise AttributeError(
                f"{target!r} has no {name!r} to replace. Install versions of torch and Lightning that"
                " lightning_sharedemb supports."
            )
    before = {name: vars(target)[name] for name in attributes if name in vars(target)}
    for name, value in attributes.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name in attributes:
            if name in before:
                setattr(target, name, before[name])
            else:
                delattr(target, name)


@contextmanager
def unfrozen(parameter: Tensor) -> Iterator[None]:
    """torch takes a gradient hook only from a tensor that requires a gradient. A frozen one may be thawed later."""
    trainable = parameter.requires_grad
    parameter.requires_grad_()
    try:
        yield
    finally:
        parameter.requires_grad_(trainable)


class Forward:
    """A module's ``forward`` during a run: ``around(original, *args, **kwargs)``. ``torch.compile`` gets the original.

    A copy or a pickle of the module gets the ordinary ``forward`` of that copy.
    """

    def __init__(self, module: nn.Module, around: Callable[..., Any]) -> None:
        self._module = module
        self._original = module.forward
        self._around = torch.compiler.disable(around)
        self.wraps_class_method = "forward" not in vars(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._original(*args, **kwargs)
        return self._around(self._original, *args, **kwargs)

    @override
    def __reduce__(self) -> Any:
        return partial, (type(self._module).forward, self._module) if self.wraps_class_method else (self._original,)
