"""A logged key's value for the epoch, from what each rank has logged under it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from ..base import compat
from ..base.framework import pl


class Tally(NamedTuple):
    """What one rank has logged under one key in an epoch. It can be pickled."""

    meta: Any
    """Lightning's description of the key."""
    value: Tensor | None
    """The sum, or the extreme. A torchmetrics object keeps its own state, and has none."""
    weight: Tensor | None
    """For a mean, the sum of the batch sizes."""


def own_tallies(trainer: pl.Trainer) -> dict[str, Tally]:
    """For the keys with a value for the epoch, less those that are for rank 0 or for a process group of the user's."""
    found = {}
    for key, item in compat.results(trainer).items():
        sync = item.meta.sync
        if item.has_reset or not item.meta.on_epoch or sync.rank_zero_only or not isinstance(sync.group, tuple | None):
            continue
        if item.is_tensor or item.value.sync_on_compute:
            value = item.value.detach().cpu() if item.is_tensor else None
            weight = item.cumulated_batch_size.cpu() if item.is_tensor and item.meta.is_mean_reduction else None
            found[key] = Tally(_reducing_with(None, item.meta), value, weight)
    return found


def joined(tallies: Sequence[Tally]) -> Tensor:
    values = torch.stack([tally.value for tally in tallies if tally.value is not None])
    if weights := [tally.weight for tally in tallies if tally.weight is not None]:
        return values.sum() / sum(weights)
    return tallies[0].meta.reduce_fx(values)


def set_epoch_value(trainer: pl.Trainer, key: str, meta: Any, value: Tensor | Metric) -> None:
    """Give the key its value for the epoch, or the object that computes it, whether or not this rank has logged it."""
    results = compat.results(trainer)
    if key not in results:
        results[key] = compat.ResultMetric(_reducing_with(trainer.strategy.reduce, meta), isinstance(value, Tensor))
    if isinstance(value, Metric):
        results.update_metrics(key, value, 0)
    else:
        results[key].has_reset = False
        compat.cached_result.set(results[key], value.to(trainer.strategy.root_device))


def _reducing_with(reduce: Any, meta: Any) -> Any:
    copy = replace(meta)
    copy.sync = replace(meta.sync, fn=reduce)
    return copy
