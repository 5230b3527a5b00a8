"""``F.embedding`` and ``F.embedding_bag`` on a sharded weight."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.features import Feature, Input, bag_starts, check_input, in_any_layout, without_rest
from lightning_sharedemb.table.limit import Limit
from lightning_sharedemb.table.lookup import look_up_one
from lightning_sharedemb.weight.views import storage
from lightning_sharedemb.weight.views.geometry import place_of

_OF_EMBEDDING = {name: each.default for name, each in inspect.signature(F.embedding).parameters.items()}
_OF_BAG = {name: each.default for name, each in inspect.signature(F.embedding_bag).parameters.items()}


def options_of(func: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments by name. Unlike the functions themselves, ``torch.compile`` passes them on as they were given."""
    defaults = _OF_EMBEDDING if func is F.embedding else _OF_BAG
    return {**defaults, **dict(zip(defaults, args)), **kwargs}


def look_up(make_feature: Callable[..., Feature], ids: Tensor, pooled: bool, **options: Any) -> Tensor:
    """``options`` are those of the torch function."""
    limit = None
    if options["max_norm"] is not None:
        limit = Limit(options["max_norm"], options["norm_type"])
    mode = options["mode"] if pooled else None
    feature = make_feature(options["padding_idx"], mode, limit=limit)
    given = Input(ids)
    if pooled:
        given = Input(ids, options["offsets"], options["per_sample_weights"], options["include_last_offset"])
    if limit is None and not options["scale_grad_by_freq"]:
        return look_up_one(feature, given)
    read = partial(_look_up_unique, feature._replace(mode=None), limit)
    return in_any_layout(partial(_through_unique_rows, feature, read, options["scale_grad_by_freq"]), given, pooled)


def _through_unique_rows(feature: Feature, read: Callable[[Tensor], Tensor], is_scaled: bool, given: Input) -> Tensor:
    """Let torch work on a small dense copy of the rows in use. It counts the ids of this call."""
    check_input(given, feature.mode, feature)
    if feature.mode is None:
        return of_unique_rows(read, given.ids, is_scaled)
    padding = None if feature.padding_idx is None else feature.padding_idx % feature.table.count
    options = {"offsets": given.offsets, "per_sample_weights": given.weights, "scale_grad_by_freq": is_scaled}
    return bag_of_unique_rows(
        read, given.ids, padding, mode=feature.mode, include_last_offset=given.include_last_offset, **options
    )


def of_unique_rows(look_up: Callable[[Tensor], Tensor], ids: Tensor, scale_grad_by_freq: bool) -> Tensor:
    unique, inverse = ids.unique(return_inverse=True)
    return F.embedding(inverse, look_up(unique), scale_grad_by_freq=scale_grad_by_freq)


def bag_of_unique_rows(
    look_up: Callable[[Tensor], Tensor], ids: Tensor, padding_idx: int | None, **options: Any
) -> Tensor:
    """Let torch pool a small dense copy of the rows in use."""
    unique, inverse = ids.unique(return_inverse=True)
    padding = None if padding_idx is None else place_of(padding_idx, unique)
    return F.embedding_bag(inverse.to(ids.dtype), look_up(unique), padding_idx=padding, **options)


def pool_rows(rows: Tensor, given: Input, mode: str, padding_idx: int | None) -> Tensor:
    """Let torch pool the ``rows`` that have been read for the ids, along a last dimension.

    Padding is masked here, since torch's own ``padding_idx`` would fix the number of ids in an exported graph.
    """
    ids = given.ids
    rows, places = rows.flatten(0, -2), torch.arange(ids.numel(), device=rows.device)
    starts = bag_starts(given).to(rows.device, torch.int64)
    weights = None if given.weights is None else given.weights.to(rows.dtype).flatten()

    def pool(values: Tensor, **options: Any) -> Tensor:
        return without_rest(F.embedding_bag(places, values, starts, **options), given)

    if padding_idx is None:
        return pool(rows, mode=mode, per_sample_weights=weights)
    is_kept = (ids != padding_idx).reshape(-1, 1)
    kept = torch.where(is_kept, rows, -torch.inf if mode == "max" else 0.0)
    pooled = pool(kept, mode="max" if mode == "max" else "sum", per_sample_weights=weights)
    if mode == "sum":
        return pooled
    counts = pool(is_kept.float(), mode="sum")
    return torch.where(counts > 0, pooled, 0.0) if mode == "max" else (pooled / counts.clamp(min=1)).to(rows.dtype)


def _look_up_unique(feature: Feature, limit: Limit | None, ids: Tensor) -> Tensor:
    """The rows of unique ids. As in torch, the gradient passes through the shrinking unchanged."""
    if limit is None:
        return look_up_one(feature, Input(ids))
    storage.before_change([feature.table])
    rows = look_up_one(feature, Input(ids))
    limit.shrink(rows.data, torch.arange(len(ids), device=rows.device))
    max_norm.record(feature.table, limit, ids.long())
    return rows
