"""``F.embedding`` and ``F.embedding_bag`` on a sharded weight."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.features import Feature, Input, check_input
from lightning_sharedemb.table.limit import Limit
from lightning_sharedemb.table.lookup import look_up_one
from lightning_sharedemb.weight.views import storage
from lightning_sharedemb.weight.views.geometry import place_of

_POOLING = ("offsets", "per_sample_weights", "mode", "include_last_offset")


def look_up(make_feature: Callable[..., Feature], ids: Tensor, pooled: bool, **options: Any) -> Tensor:
    """``options`` are those of the torch function."""
    limit = None
    if options["max_norm"] is not None:
        limit = Limit(options["max_norm"], options["norm_type"])
    mode = options["mode"] if pooled else None
    feature = make_feature(options["padding_idx"], mode, limit=limit)
    if options["scale_grad_by_freq"]:
        raise RuntimeError(
            f"{feature} is sharded, and scale_grad_by_freq would count each id in one rank's batch only. Leave it off."
        )
    given = Input(ids)
    if pooled:
        given = Input(ids, options["offsets"], options["per_sample_weights"], options["include_last_offset"])
    if limit is None:
        return look_up_one(feature, given)
    check_input(given, feature.mode, feature)
    read = partial(_look_up_limited, feature._replace(mode=None), limit)
    if pooled:
        padding = None if feature.padding_idx is None else feature.padding_idx % feature.table.count
        return bag_of_unique_rows(read, ids, padding, **{name: options[name] for name in _POOLING})
    unique, inverse = ids.unique(return_inverse=True)
    return F.embedding(inverse, read(unique))


def bag_of_unique_rows(
    look_up: Callable[[Tensor], Tensor], ids: Tensor, padding_idx: int | None, **options: Any
) -> Tensor:
    """Let torch pool a small dense copy of the rows in use."""
    unique, inverse = ids.unique(return_inverse=True)
    padding = None if padding_idx is None else place_of(padding_idx, unique)
    return F.embedding_bag(inverse.to(ids.dtype), look_up(unique), padding_idx=padding, **options)


def _look_up_limited(feature: Feature, limit: Limit, ids: Tensor) -> Tensor:
    """The rows of unique ids. As in torch, the gradient passes through the shrinking unchanged."""
    storage.before_change([feature.table])
    rows = look_up_one(feature, Input(ids))
    limit.shrink(rows.data, torch.arange(len(ids), device=rows.device))
    max_norm.record(feature.table, limit, ids.long())
    return rows
