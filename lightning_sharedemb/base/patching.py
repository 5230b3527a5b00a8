"""Temporary changes to objects that we do not own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor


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


def can_thaw(parameter: Tensor) -> bool:
    return (parameter.is_floating_point() or parameter.is_complex()) and not parameter.is_inference()


@contextmanager
def unfrozen(parameter: Tensor) -> Iterator[None]:
    """torch takes a gradient hook only from a tensor that requires a gradient. A frozen one may be thawed later."""
    trainable = parameter.requires_grad
    parameter.requires_grad_()
    try:
        yield
    finally:
        parameter.requires_grad_(trainable)
