"""A sharded weight in the autograd graph.

It is a real leaf, but a lookup's backward only notes rows for their owners. A tensor with the table's shape is built
when something will see it: a hook, ``autograd.grad``, or the backward of a read of the whole table.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb import torch_compat
from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.embedding.table_gradient import entries


class Route(Enum):
    """Where a backward pass sends a weight's gradient."""

    NOWHERE = auto()
    """The weight was frozen after the forward, or is not among the pass's ``inputs``."""
    NOTE = auto()
    TENSOR = auto()


def route(table: Table, weight: Any, accumulator: Any) -> Route:
    """From inside a backward pass, and in ``without_subclass_dispatch``."""
    receives = torch_compat.receives_gradient(accumulator)
    if receives is None:
        return Route.TENSOR
    if not (receives and weight.requires_grad):
        return Route.NOWHERE
    if table.gradient is None:
        raise RuntimeError(f"'{table.name}' is sharded, so only a run can train it. For a copy, use `to_plain`.")
    return Route.TENSOR if has_hooks(weight) else Route.NOTE


def has_hooks(weight: Any) -> bool:
    """Besides that of :func:`collecting`. Ask in ``without_subclass_dispatch``."""
    return torch_compat.gradient_hooks(weight) > 1


def note(table: Table, ids: Tensor, values: Tensor, is_dense: bool) -> None:
    """From inside a backward pass. A model's loss is the mean over its ranks."""
    gradient = table.gradient
    if gradient is not None and gradient.is_wanted():
        scale = gradient.outgoing.scale / len(table.control.running)
        gradient.outgoing.add_rows(table.seated().number, ids, values, scale, is_dense)
        gradient.outgoing.fold_after_backward()


@contextmanager
def collecting(table: Table, weight: Tensor) -> Iterator[None]:
    """When a backward pass ends, turn what it has put in ``.grad`` into a note."""
    trainable = weight.requires_grad
    hook = weight.requires_grad_().register_post_accumulate_grad_hook(partial(_collect_later, table))
    weight.requires_grad_(trainable)
    try:
        yield
    finally:
        hook.remove()
        torch_compat.set_grad(weight, None)


def _collect_later(table: Table, weight: Tensor) -> None:
    if torch_compat.get_grad(weight) is not None:
        torch_compat.after_backward(partial(_collect, table, weight))


@torch.compiler.disable
def _collect(table: Table, weight: Tensor) -> None:
    if (grad := torch_compat.get_grad(weight)) is not None:
        torch_compat.set_grad(weight, None)
        note(table, *entries(grad.detach()), is_dense=not grad.is_sparse)
