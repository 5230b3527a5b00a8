"""From ids to rows."""

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.profiling import Stage
from lightning_sharedemb.kernels.arguments import BagRange, Bags, Pooling
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.store import read_rows
from lightning_sharedemb.table.backward import RecordGradient, Trace
from lightning_sharedemb.table.batch import Batch, Output, batch_of, converted, joined
from lightning_sharedemb.table.coalescing import FetchedRows
from lightning_sharedemb.table.features import (
    Feature,
    Input,
    bad_id,
    bad_offsets,
    check_input,
    in_any_layout,
    is_jagged,
)
from lightning_sharedemb.transport.transport import Request


def look_up_one(feature: Feature, given: Input) -> Tensor:
    """``F.embedding``, or with a mode ``F.embedding_bag``."""
    if is_jagged(given.ids):
        return in_any_layout(partial(look_up_one, feature), given, feature.mode is not None)
    check_input(given, feature.mode, feature)
    if feature.mode is None:  # the most common call
        group, n = feature.table.group, given.ids.numel()
        ids = joined([given.ids], group.device_for(given.ids))
        batch = Batch(group, (feature,), (Output(n, n),), ids, (feature.id_range(1),))
    else:
        batch = batch_of([feature], [given])
    ((rows,),) = _read([batch])
    if feature.mode is None and given.ids.dim() != 1:
        rows = torch_compat.reshaped(rows, (*given.ids.shape, feature.table.width))
    return converted(rows, given.ids.device, feature.dtype)


def look_up_each(features: Sequence[Feature], inputs: Sequence[Input]) -> list[Tensor]:
    """The rows of several features, whose inputs have been checked. It is one round on the collective transport."""
    alike: dict[Hashable, list[int]] = {}
    for place, (feature, given) in enumerate(zip(features, inputs)):
        kind = feature.table.group, feature.mode, feature.trainable, given.weights is None, given.ids.is_cpu
        is_apart = feature.has_hooks or _torch_pools(feature.mode, given.weights)
        alike.setdefault(place if is_apart else kind, []).append(place)
    batches = [batch_of([features[n] for n in places], [inputs[n] for n in places]) for places in alike.values()]
    found: dict[int, Tensor] = {}
    for places, outputs in zip(alike.values(), _read(batches)):
        found.update(zip(places, outputs))
    results = []
    for place, (feature, given) in enumerate(zip(features, inputs)):
        # This also gives each its own node in the graph, so that the hooks of an unused one are not called.
        shape = (*given.ids.shape, feature.table.width) if feature.mode is None else found[place].shape
        results.append(converted(torch_compat.reshaped(found[place], shape), given.ids.device, feature.dtype))
    return results


def look_up_columns(features: Sequence[Feature], ids: Tensor, weights: Tensor | None) -> Tensor | None:
    """``(samples, features, bag)`` ids to ``(samples, features * width)`` rows, if one kernel can read them all."""
    kinds = {(each.table.group, each.mode, each.trainable, each.dtype, each.has_hooks) for each in features}
    first = features[0]
    if len(kinds) > 1 or first.has_hooks or _torch_pools(first.mode, weights):
        return None
    if weights is not None and first.mode != "sum":
        return None
    group = first.table.group
    device = group.device_for(ids)
    samples, columns, size = ids.shape
    id_ranges = tuple([feature.id_range(size * (column + 1)) for column, feature in enumerate(features)])
    if weights is not None:
        weights = joined([weights], device, group.store.dtype)
    output = Output(ids.numel(), samples * columns)
    ((rows,),) = _read([Batch(group, features, (output,), joined([ids], device), id_ranges, weights)])
    return converted(torch_compat.reshaped(rows, (samples, columns * group.store.width)), ids.device, first.dtype)


def _read(batches: Sequence[Batch]) -> list[Sequence[Tensor]]:
    group = batches[0].group
    group.control.refuse_fork(Point.LOOKUP)
    with Stage.LOOKUP.range():
        return group.transport.read(partial(_read_now, batches))


def _read_now(batches: Sequence[Batch]) -> list[Sequence[Tensor]]:
    lookups = [_Lookup(batch) for batch in batches]
    to_fetch = [lookup for lookup in lookups if not lookup.store.reads_in_place]
    if to_fetch:
        _fetch(to_fetch)
    return [lookup.finish() for lookup in lookups]


def _fetch(lookups: Sequence["_Lookup"]) -> None:
    """Get each unique row from its owner. Sizes must be known on the host: this call's one wait for a GPU."""
    with Stage.FETCH.range():
        errors = lookups[0].batch.group.errors
        found = [lookup.store.addresses.unique(lookup.addresses) for lookup in lookups]
        all_counts = iter(errors.read(torch.cat([unique.counts for unique in found])))
        waiting, requests = [], []
        for lookup, unique in zip(lookups, found):
            store = lookup.store
            counts = list(islice(all_counts, len(unique.counts)))
            lookup.fetched = FetchedRows(unique.addresses[: sum(counts)], unique.inverse, counts)
            if store.is_readable:
                lookup.rows = store.rows_at(lookup.fetched.addresses, counts)
            else:
                waiting.append(lookup)
                requests.append(Request(store, lookup.fetched.addresses, counts))
        if requests:
            for lookup, rows in zip(waiting, waiting[0].store.transport.fetch(requests)):
                lookup.rows = rows


class _Lookup:
    """The lookup of one batch: it finds the addresses, gets the rows if they must be fetched, and is finished."""

    def __init__(self, batch: Batch) -> None:
        store, errors, device = batch.group.store, batch.group.errors, batch.ids.device
        if torch.jit.is_tracing():
            raise batch.features[0].table.cannot_trace()
        self.batch = batch
        self.store = store
        self.fetched: FetchedRows | None = None
        self.rows: Tensor | None = None
        """A row for each of the ``fetched`` addresses. Without those it is the result, if one kernel has made that."""
        self._bounds: Tensor | None = None

        explain = partial(_bad_id, batch.features)
        if store.reads_in_place and batch.features[0].mode is None:
            self.addresses, self.rows = errors.checked(explain, device, store.look_up, batch.ids, batch.id_ranges)
        else:
            self.addresses = errors.checked(explain, device, store.addresses.locate, batch.ids, batch.id_ranges)
        if batch.bag_ranges:
            explain = partial(_bad_offsets, batch.features, batch.bag_ranges)
            arguments = self.addresses, batch.offsets, batch.bag_ranges
            self._bounds = errors.checked(explain, device, kernels.bound_bags, *arguments)

    def finish(self) -> Sequence[Tensor]:
        batch, mode = self.batch, self.batch.features[0].mode
        if mode is None:
            rows = self.rows if self.fetched is None else self._read(None)[0]
            assert rows is not None
            return self._tracked(rows, batch.outputs, None)
        bag_count = sum(output.rows for output in batch.outputs)
        if _torch_pools(mode, batch.weights):
            index = self.addresses if self.fetched is None else self.fetched.inverse
            (rows,) = self._tracked(self._read(None)[0], [Output(len(index), len(index))], None)
            return [self._pool_with_torch(rows, index < 0, bag_count, mode)]
        weights = None if batch.weights is None else batch.weights.detach()
        rows, pooling = self._read(Bags(bag_count, self._bounds, weights, mode == "mean"))
        return self._tracked(rows, batch.outputs, pooling)

    def _read(self, bags: Bags | None) -> tuple[Tensor, Pooling | None]:
        if self.fetched is None:
            return self.store.read(self.addresses, bags)
        assert self.rows is not None
        return read_rows(self.rows, self.fetched.inverse, bags, self.store.dtype)

    def _tracked(self, rows: Tensor, outputs: Sequence[Output], pooling: Pooling | None) -> Sequence[Tensor]:
        """Split the rows into their outputs, and put those in the autograd graph."""
        batch = self.batch
        # The parts never overlap, so autograd need not treat them as views, which could not be changed in place.
        parts = (rows,) if len(outputs) == 1 else rows.unsafe_split_with_sizes([output.rows for output in outputs])
        if not (batch.features[0].trainable and torch.is_grad_enabled()):
            return parts
        group = batch.group
        trace = Trace(group, batch.features, outputs, self.addresses, pooling, self.fetched, len(group.control.running))
        leaf = batch.features[0].weight if len(batch.features) == 1 else group.anchor
        return RecordGradient.apply(leaf, None if pooling is None else batch.weights, trace, parts)

    def _pool_with_torch(self, rows: Tensor, is_padding: Tensor, bag_count: int, mode: str) -> Tensor:
        n = len(rows)
        if not bag_count:
            return rows[:0]
        if self._bounds is None:
            starts = torch.arange(bag_count, device=rows.device) * (n // bag_count)
        else:
            starts = self._bounds[:, 0].cummax(0).values  # bags with bad offsets are out of order
        index = torch.arange(n, device=rows.device).masked_fill_(is_padding, n)
        with_padding = F.pad(rows, (0, 0, 0, 1))
        return F.embedding_bag(
            index, with_padding, starts, mode=mode, per_sample_weights=self.batch.weights, padding_idx=n
        )


def _torch_pools(mode: str | None, weights: Tensor | None) -> bool:
    """Whether the pooling needs a gradient that our kernels do not give."""
    return mode == "max" or (weights is not None and weights.requires_grad and torch.is_grad_enabled())


def _bad_id(features: Sequence[Feature], place: int, value: int) -> Exception:
    return bad_id(features[place], value, features[place].table.count)


def _bad_offsets(features: Sequence[Feature], ranges: Sequence[BagRange], place: int, value: int) -> Exception:
    return bad_offsets(features[place], ranges[place].ids)
