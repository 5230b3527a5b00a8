"""Make each round of Lightning's lottery ticket reset a model's ordinary weights, as it does its sharded tables."""

from collections.abc import Callable
from functools import partial

from torch import nn

from lightning_sharedemb.weight.weight import TableWeight

from ..base import compat
from ..base.framework import pl
from ..base.private import Patches


def reset_alike(trainer: pl.Trainer, patches: Patches) -> None:
    for callback in compat.callbacks(trainer):
        if isinstance(callback, pl.callbacks.ModelPruning):
            patches.wrap(callback, "apply_lottery_ticket_hypothesis", partial(_reset, trainer.lightning_module))


def _reset(root: nn.Module, original: Callable[[], None]) -> None:
    """On the CPU the callback lends a weight the memory of its first values, which training would then overwrite."""
    weights = list(root.parameters())
    versions = {each.table: each.table.version for each in weights if isinstance(each, TableWeight)}
    addresses = {each: each.data_ptr() for each in weights if not isinstance(each, TableWeight)}
    original()
    if any(table.version != version for table, version in versions.items()):
        for weight, address in addresses.items():
            if weight.data_ptr() != address:
                weight.data = weight.data.clone()
