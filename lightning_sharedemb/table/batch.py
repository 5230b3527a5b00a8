"""The inputs of a lookup, laid out as the kernels take them."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.kernels.arguments import BagRange, IdRange
from lightning_sharedemb.table.features import Feature, Input
from lightning_sharedemb.table.group import TableGroup


class Output(NamedTuple):
    """The size of one tensor that a lookup gives."""

    ids: int
    rows: int


class Batch(NamedTuple):
    """The ids of features that one kernel reads: of one group and mode, and trainable or not alike."""

    group: TableGroup
    features: Sequence[Feature]
    outputs: Sequence[Output]
    """One for each feature, or one for all."""
    ids: Tensor
    id_ranges: tuple[IdRange, ...]
    weights: Tensor | None = None
    offsets: Tensor | None = None
    bag_ranges: tuple[BagRange, ...] = ()
    """Empty unless the bags may differ in size."""


def batches_of(features: Sequence[Feature], inputs: Sequence[Input]) -> tuple[list[Batch], list[list[int]]]:
    """As few as will do for features that each have their own input, and the places of each one's features."""
    alike: dict[Hashable, list[int]] = {}
    for place, (feature, given) in enumerate(zip(features, inputs)):
        kind = feature.table.group, feature.mode, feature.trainable, given.weights is None, given.ids.is_cpu
        is_apart = feature.has_hooks or torch_pools(feature.mode, given.weights)
        alike.setdefault(place if is_apart else kind, []).append(place)
    all_places = list(alike.values())
    return [batch_of([features[n] for n in places], [inputs[n] for n in places]) for places in all_places], all_places


def batch_of_columns(features: Sequence[Feature], ids: Tensor, weights: Tensor | None) -> Batch | None:
    """For ``(samples, features, bag)`` ids and one output, if one kernel can read them all."""
    kinds = {(each.table.group, each.mode, each.trainable, each.dtype, each.has_hooks) for each in features}
    first = features[0]
    if len(kinds) > 1 or first.has_hooks or torch_pools(first.mode, weights):
        return None
    if weights is not None and first.mode != "sum":
        return None
    group = first.table.group
    device = group.device_for(ids)
    samples, columns, size = ids.shape
    id_ranges = tuple([feature.id_range(size * (column + 1)) for column, feature in enumerate(features)])
    if weights is not None:
        weights = joined([weights], device, group.store.dtype)
    return Batch(group, features, (Output(ids.numel(), samples * columns),), joined([ids], device), id_ranges, weights)


def batch_of(features: Sequence[Feature], inputs: Sequence[Input]) -> Batch:
    """Features that each have their own input, and get their own output."""
    group = features[0].table.group
    device = group.device_for(inputs[0].ids)
    pooled = features[0].mode is not None
    outputs, id_ranges, bag_ranges = [], [], []
    id_count = bag_count = offset_count = 0
    for feature, (ids, offsets, _, include_last_offset) in zip(features, inputs):
        rows = own_ids = ids.numel()
        if pooled:
            own_offsets = 0 if offsets is None else len(offsets)
            rows = ids.shape[0] if offsets is None else own_offsets - include_last_offset
            bag_ranges.append(BagRange(bag_count, rows, id_count, own_ids, offset_count, own_offsets))
            bag_count += rows
            offset_count += own_offsets
        id_count += own_ids
        outputs.append(Output(own_ids, rows))
        id_ranges.append(feature.id_range(id_count))
    batch = Batch(group, features, outputs, joined([given.ids for given in inputs], device), tuple(id_ranges))
    if inputs[0].weights is not None:
        batch = batch._replace(weights=joined([given.weights for given in inputs], device, group.store.dtype))
    if pooled and any(given.offsets is not None or given.ids.shape[1] != inputs[0].ids.shape[-1] for given in inputs):
        all_offsets = [given.offsets for given in inputs if given.offsets is not None]
        batch = batch._replace(offsets=joined(all_offsets or [batch.ids[:0]], device), bag_ranges=tuple(bag_ranges))
    return batch


def torch_pools(mode: str | None, weights: Tensor | None) -> bool:
    """Whether the pooling needs a gradient that our kernels do not give."""
    return mode == "max" or (weights is not None and weights.requires_grad and torch.is_grad_enabled())


def joined(tensors: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """The tensors' elements as one contiguous vector."""
    if len(tensors) == 1:
        tensor = converted(tensors[0], device, dtype)
        return tensor if tensor.stride() == (1,) else tensor.contiguous().view(-1)
    return torch.cat([tensor.reshape(-1) for tensor in tensors]).to(device, dtype)


def converted(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Comparing is quicker than a call of ``to`` that has nothing to do."""
    return tensor if tensor.dtype is dtype and tensor.device == device else tensor.to(device, dtype)
