"""Add up gradients, so that each address has one sum."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels.arguments import Term
from lightning_sharedemb.kernels.reference import wide
from lightning_sharedemb.store.store import Store
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.transport.transport import RowSums

PILE_BYTES = 4 << 20
_PILE_BYTES_ON_GPU = 256 << 20  # There it takes a wait to count the rows.


class FetchedRows(NamedTuple):
    """The unique addresses that a lookup has asked their owners for. Its gradient goes the same way."""

    addresses: Tensor
    inverse: Tensor
    counts: list[int]


class RowGradients(NamedTuple):
    """Addresses, which may repeat, and a gradient for each. It is what backward records of a lookup."""

    addresses: Tensor
    terms: Sequence[Term]
    tables: frozenset[int]
    fetched: FetchedRows | None = None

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

    def in_any_order(self, gradients: RowGradients) -> RowSums:
        """They are not counted if holes can spare that."""
        if not self.store.addresses.has_holes:
            return self.by_owner(gradients)
        return RowSums(*kernels.coalesce(gradients.addresses, gradients.terms), gradients.tables)

    def by_owner(self, gradients: RowGradients, into_outbox: bool = False) -> RowSums:
        """In the order of the owners, and in no more memory than that takes."""
        store, transport = self.store, self.store.transport
        if gradients.fetched is None:
            found, inverse, counted = store.addresses.unique(gradients.addresses)
            counts = self.errors.read(counted)
            addresses = found[: sum(counts)].clone()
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
