"""From ids to rows. While ``torch.compile`` traces these functions, they put an operator in its graph instead."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.table import compiled
from lightning_sharedemb.table.batch import Batch, Output, batch_of, batch_of_columns, batches_of, converted, joined
from lightning_sharedemb.table.features import Feature, Input, check_input, in_any_layout, is_jagged
from lightning_sharedemb.table.reading import Lookup, read


def look_up_one(feature: Feature, given: Input) -> Tensor:
    """``F.embedding``, or with a mode ``F.embedding_bag``."""
    if is_jagged(given.ids):
        return in_any_layout(partial(look_up_one, feature), given, feature.mode is not None)
    check_input(given, feature.mode, feature)
    if is_dynamo_compiling():
        return compiled.look_up_each([feature], [given])[0]
    if feature.mode is None:  # the most common call
        group, n = feature.table.group, given.ids.numel()
        ids = joined([given.ids], group.device_for(given.ids))
        batch = Batch(group, (feature,), (Output(n, n),), ids, (feature.id_range(1),))
    else:
        batch = batch_of([feature], [given])
    ((rows,),) = read([batch], Lookup.in_graph)
    if feature.mode is None and given.ids.dim() != 1:
        rows = torch_compat.reshaped(rows, (*given.ids.shape, feature.table.width))
    return converted(rows, given.ids.device, feature.dtype)


def look_up_each(features: Sequence[Feature], inputs: Sequence[Input]) -> list[Tensor]:
    """The rows of several features, whose inputs have been checked. It is one round on the collective transport."""
    if is_dynamo_compiling():
        return compiled.look_up_each(features, inputs)
    batches, all_places = batches_of(features, inputs)
    found: dict[int, Tensor] = {}
    for places, outputs in zip(all_places, read(batches, Lookup.in_graph)):
        found.update(zip(places, outputs))
    results = []
    for place, (feature, given) in enumerate(zip(features, inputs)):
        # This also gives each its own node in the graph, so that the hooks of an unused one are not called.
        shape = (*given.ids.shape, feature.table.width) if feature.mode is None else found[place].shape
        results.append(converted(torch_compat.reshaped(found[place], shape), given.ids.device, feature.dtype))
    return results


def look_up_columns(features: Sequence[Feature], ids: Tensor, weights: Tensor | None) -> Tensor | None:
    """``(samples, features, bag)`` ids to ``(samples, features * width)`` rows, if one kernel can read them all."""
    if is_dynamo_compiling():
        return compiled.look_up_columns(features, ids, weights)
    batch = batch_of_columns(features, ids, weights)
    if batch is None:
        return None
    ((rows,),) = read([batch], Lookup.in_graph)
    shape = len(ids), len(features) * batch.group.store.width
    return converted(torch_compat.reshaped(rows, shape), ids.device, features[0].dtype)
