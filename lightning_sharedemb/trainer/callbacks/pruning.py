"""Make each round of Lightning's lottery ticket reset a model's ordinary weights, as it does its sharded tables."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.weight.weight import TableWeight

from ..base import compat
from ..base.framework import pl


@contextmanager
def resetting_alike(trainer: pl.Trainer) -> Iterator[None]:
    with ExitStack() as stack:
        for callback in compat.callbacks(trainer):
            if isinstance(callback, pl.callbacks.ModelPruning):
                reset = partial(_reset, callback.apply_lottery_ticket_hypothesis, trainer.lightning_module)
                stack.enter_context(patched(callback, apply_lottery_ticket_hypothesis=reset))
        yield


def _reset(original: Callable[[], None], root: nn.Module) -> None:
    """On the CPU the callback lends a weight the memory of its first values, which training would then overwrite."""
    weights = list(root.parameters())
    versions = {each.table: each.table.version for each in weights if isinstance(each, TableWeight)}
    addresses = {each: each.data_ptr() for each in weights if not isinstance(each, TableWeight)}
    original()
    if any(table.version != version for table, version in versions.items()):
        for weight, address in addresses.items():
            if weight.data_ptr() != address:
                weight.data = weight.data.clone()
