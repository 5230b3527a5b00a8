"""Add up gradients, so that each address has one sum."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers, streams
from lightning_sharedemb.kernels.arguments import Term, Unique, wide
from lightning_sharedemb.store.store import Store
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.transport.transport import RowSums

PILE_BYTES = 4 << 20
_PILE_BYTES_ON_GPU = 256 << 20  # There it takes a wait to count the rows.
_COUNTED_BYTES = 64 << 20
"""Sums that might take more are worth the launches that count their rows ahead."""


class FetchedRows(NamedTuple):
    """The unique addresses that a lookup has asked their owners for. Its gradient goes the same way."""

    addresses: Tensor
    inverse: Tensor
    counts: list[int]


class CountedRows(NamedTuple):
    """The unique addresses of a lookup on a GPU, whose count is on its way to the host."""

    unique: Unique
    counts: streams.HostCopy

    def arrived(self) -> FetchedRows:
        """It waits only for the lookup. The device has the rest of forward to run meanwhile, and backward."""
        counts = self.counts.numbers()
        return FetchedRows(self.unique.addresses[: sum(counts)], self.unique.inverse, counts)


class RowGradients(NamedTuple):
    """Addresses, which may repeat, and a gradient for each. It is what backward records of a lookup."""

    addresses: Tensor
    terms: Sequence[Term]
    tables: frozenset[int]
    fetched: FetchedRows | CountedRows | None = None

    @classmethod
    def of(cls, some: Sequence[RowSums]) -> "RowGradients":
        return cls.join([cls(sums.addresses, [Term(len(sums.addresses), sums.values)], sums.tables) for sums in some])

    @classmethod
    def join(cls, some: Sequence["RowGradients"]) -> "RowGradients":
        if len(some) == 1:
            return some[0]
        terms = [term for each in some for term in each.terms]
        tables = frozenset().union(*[each.tables for each in some])
        return cls(torch.cat([each.addresses for each in some]), terms, tables)


class Coalescer:
    """Makes the sums for one store."""

    def __init__(self, store: Store, errors: DeviceErrors) -> None:
        self.store = store
        self.errors = errors
        self._rows = store.addresses.count
        self._most_uncounted = _COUNTED_BYTES // max(1, store.width * wide(store.dtype).itemsize)
        is_large = self._rows is None or self._rows > self._most_uncounted
        self._may_count = errors.is_asynchronous and store.transport.is_local and is_large

    def count_ahead(self, addresses: Tensor) -> CountedRows | None:
        """In a large lookup on a lone GPU, so that its sums need no room for holes. Other ranks count as they send."""
        if not self._may_count or len(addresses) <= self._most_uncounted:
            return None
        unique = self.store.addresses.unique(addresses)
        return CountedRows(unique, streams.HostCopy(unique.counts))

    def in_any_order(self, gradients: RowGradients) -> RowSums:
        """For rows that this rank owns. Holes spare counting them."""
        return RowSums(*kernels.coalesce(gradients.addresses, gradients.terms, self._rows), gradients.tables)

    def by_owner(self, gradients: RowGradients, into_outbox: bool = False) -> RowSums:
        """In the order of the owners, and in no more memory than that takes."""
        store, transport = self.store, self.store.transport
        if gradients.fetched is None:
            found, inverse, counted = store.addresses.unique(gradients.addresses)
            counts = self.errors.read(counted)
            addresses = found[: sum(counts)].clone()
        elif isinstance(gradients.fetched, CountedRows):
            addresses, inverse, counts = gradients.fetched.arrived()
        else:
            addresses, inverse, counts = gradients.fetched
        shape, dtype = (len(addresses), store.width), wide(store.dtype)
        values = transport.outbox(shape, dtype) if into_outbox else buffers.empty(shape, dtype, transport.device)
        kernels.sum_rows(values, inverse, gradients.terms)
        return RowSums(addresses, values, gradients.tables, counts)

    def is_piled_up(self, some: Sequence[RowSums]) -> bool:
        """Whether the later sums outweigh the first. Merging only then keeps the work in proportion to the rows."""
        first, *later = (sums.values.nbytes + sums.addresses.nbytes for sums in some)
        return sum(later) > max(first, _PILE_BYTES_ON_GPU if self.errors.is_asynchronous else PILE_BYTES)

    def without(self, sums: RowSums, tables: Collection[int]) -> RowSums | None:
        """What is left of ``sums`` for the other tables, if anything."""
        remaining = sums.tables.difference(tables)
        if not remaining:
            return None
        if len(remaining) == len(sums.tables):
            return sums
        addresses = self.store.addresses.without(sums.addresses, sums.tables - remaining)
        return RowSums(addresses, sums.values, remaining, sums.counts)
