"""Read the rows of some batches from their stores, in place or from their owners."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.base.profiling import Stage
from lightning_sharedemb.kernels.arguments import BagRange, Bags, Pooling
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.store import read_rows
from lightning_sharedemb.table.backward import RecordGradient, Trace
from lightning_sharedemb.table.batch import Batch, Output, torch_pools
from lightning_sharedemb.table.coalescing import FetchedRows
from lightning_sharedemb.table.features import Feature, bad_id, bad_offsets
from lightning_sharedemb.transport.transport import Request

T = TypeVar("T")


def read(batches: Sequence[Batch], finish: Callable[["Lookup"], T]) -> list[T]:
    """``finish`` gets each batch's lookup once its rows are at hand. It is one round on the collective transport."""
    group = batches[0].group
    group.control.refuse_fork(Point.LOOKUP)
    with Stage.LOOKUP.range():
        return group.transport.read(_read_now, batches, finish)


def _read_now(batches: Sequence[Batch], finish: Callable[["Lookup"], T]) -> list[T]:
    lookups = [Lookup(batch) for batch in batches]
    to_fetch = [lookup for lookup in lookups if not lookup.store.reads_in_place]
    if to_fetch:
        _fetch(to_fetch)
    return list(map(finish, lookups))


def _fetch(lookups: Sequence["Lookup"]) -> None:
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
                addresses = lookup.fetched.addresses
                lookup.rows = buffers.empty((len(addresses), store.width), store.no_rows.dtype, addresses.device)
                store.read_into(lookup.rows, addresses, counts)
            else:
                waiting.append(lookup)
                requests.append(Request(store, lookup.fetched.addresses, counts))
        if requests:
            for lookup, rows in zip(waiting, waiting[0].store.transport.fetch(requests)):
                lookup.rows = rows


class Lookup:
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

        explain = partial(explain_id, batch.features)
        if store.reads_in_place and batch.features[0].mode is None:
            self.addresses, self.rows = errors.checked(
                explain, device, store.reader(batch.id_ranges, device), batch.ids
            )
        else:
            self.addresses = errors.checked(explain, device, store.addresses.locate, batch.ids, batch.id_ranges)
        if batch.bag_ranges:
            explain = partial(_bad_offsets, batch.features, batch.bag_ranges)
            arguments = self.addresses, batch.offsets, batch.bag_ranges
            self._bounds = errors.checked(explain, device, store.addresses.bound_bags, *arguments)

    def traced(self) -> tuple[Sequence[Tensor], Trace]:
        """The rows of each output, and what backward needs. Those that torch is to pool are not pooled yet."""
        batch, mode, outputs, pooling = self.batch, self.batch.features[0].mode, self.batch.outputs, None
        if mode is None:
            rows = self.rows if self.fetched is None else self._read(None)[0]
            assert rows is not None
        elif torch_pools(mode, batch.weights):
            rows = self._read(None)[0]
            outputs = [Output(len(rows), len(rows))]
        else:
            weights = None if batch.weights is None else batch.weights.detach()
            bags = Bags(sum(output.rows for output in outputs), self._bounds, weights, mode == "mean")
            rows, pooling = self._read(bags)
        # The parts never overlap, so autograd need not treat them as views, which could not be changed in place.
        parts = (rows,) if len(outputs) == 1 else rows.unsafe_split_with_sizes([output.rows for output in outputs])
        group = batch.group
        return parts, Trace(
            group, batch.features, outputs, self.addresses, pooling, self.fetched, len(group.control.running)
        )

    def in_graph(self) -> Sequence[Tensor]:
        """The rows of each output, in the autograd graph."""
        batch, first = self.batch, self.batch.features[0]
        parts, trace = self.traced()
        if first.trainable and torch.is_grad_enabled():
            leaf = first.weight if len(batch.features) == 1 else batch.group.anchor
            weights = None if trace.pooling is None else batch.weights
            parts = RecordGradient.apply(leaf, weights, trace.before_backward(), parts)
        if first.mode is None or trace.pooling is not None:
            return parts
        index = self.store.addresses.leading(self.addresses) if self.fetched is None else self.fetched.inverse
        return [self._pool_with_torch(parts[0], index < 0, batch.outputs[0].rows, first.mode)]

    def _read(self, bags: Bags | None) -> tuple[Tensor, Pooling | None]:
        if self.fetched is None:
            return self.store.read(self.addresses, bags)
        assert self.rows is not None
        return read_rows(self.rows, self.fetched.inverse, bags, self.store.dtype)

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


def explain_id(features: Sequence[Feature], place: int, value: int) -> Exception:
    return bad_id(features[place], value, features[place].table.count)


def _bad_offsets(features: Sequence[Feature], ranges: Sequence[BagRange], place: int, value: int) -> Exception:
    return bad_offsets(features[place], ranges[place].ids)
