"""Gather the state of torchmetrics objects among a model's ranks, however many batches each has had."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.transport import tensors

from ..base import compat
from ..loaders.rank_loaders import EQUAL_BATCHES
from ..models.model import Models

_FILLER = (0,) * 7
"""The shape of a tensor that only makes a rank's list as long as the others'."""


def sync_metric(
    models: Models,
    original: Callable[..., None],
    metric: Metric,
    dist_sync_fn: Any = gather_all_tensors,
    process_group: Any = None,
) -> None:
    """Stands for the method with which any torchmetrics object gathers its state."""
    control, group = models.control, process_group or metric.process_group
    ranks = control.ranks_of(group)
    is_outside_any_model = group is None and ranks == control.everyone  # as when Lightning computes it
    if is_outside_any_model and models.placement.is_split:
        holders = (model for model in models if any(part is metric for part in model.module.modules()))
        ranks = next((model.ranks for model in holders if model.runs_here), ranks)
    where = Point.METRIC.of(f"{type(metric).__name__} {control.subject}".strip())
    if (absent := set(control.absent) & set(ranks)) and compat.will_unsync(metric):
        raise ValueError(
            f"{type(metric).__name__}.compute() needs what rank {min(absent)} has counted so far, but that rank has no"
            f" batch in this step. Compute it at the end of the epoch. {EQUAL_BATCHES}"
        )
    if dist_sync_fn is not gather_all_tensors and len(ranks) > 1:  # the user's own function
        with control.lending_group(where, ranks) as public:
            original(metric, dist_sync_fn, process_group=public)
    elif len(ranks := control.present_among(ranks)) > 1:
        _even_lists(control, where, metric, ranks)
        original(metric, partial(_gather, control, where, ranks))


def _even_lists(control: Control, where: Where, metric: Metric, ranks: Ranks) -> None:
    """torchmetrics gathers a list item by item, unless it concatenates them first. It puts the own lists back later."""
    reductions = compat.state_reductions(metric)
    lists = {name: state for name in reductions if isinstance(state := getattr(metric, name), list)}
    counts = {name: sum(isinstance(item, Tensor) for item in items) for name, items in lists.items()}
    for name, most in control.combine(where, counts, ranks).items():
        wanted = min(most, 1) if reductions[name] is dim_zero_cat else most
        setattr(metric, name, lists[name] + [torch.empty(_FILLER, device=metric.device)] * (wanted - counts[name]))


def _gather(control: Control, where: Where, ranks: Ranks, tensor: Tensor, group: Any = None) -> list[Tensor]:
    parts = tensors.gather(control, where, tensor, ranks)
    parts[ranks.index(control.rank)] = tensor  # with its graph
    return [part for part in parts if part.shape != _FILLER]
