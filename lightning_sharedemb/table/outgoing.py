"""A group's gradient on the rank that ran backward, until it goes to the owners of the rows."""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers, torch_compat
from lightning_sharedemb.base.profiling import Stage
from lightning_sharedemb.kernels.arguments import Term
from lightning_sharedemb.kernels.reference import wide
from lightning_sharedemb.table.scoring import Scoring
from lightning_sharedemb.transport.transport import RowSums

if TYPE_CHECKING:
    from lightning_sharedemb.table.group import TableGroup

_PILE_BYTES = 4 << 20
_PILE_BYTES_ON_GPU = 256 << 20  # There it takes a wait to count the rows.


class Fetched(NamedTuple):
    """The unique addresses that a lookup sent to their owners. Its gradient goes the same way."""

    addresses: Tensor
    inverse: Tensor
    counts: list[int]


class Note(NamedTuple):
    """What backward records of a lookup: its addresses, which may repeat, and the gradient for each."""

    addresses: Tensor
    terms: Sequence[Term]
    tables: frozenset[int]
    fetched: Fetched | None = None

    @classmethod
    def of(cls, sums: RowSums) -> "Note":
        return cls(sums.addresses, [Term(len(sums.addresses), sums.values)], sums.tables)

    @classmethod
    def join(cls, notes: Sequence["Note"]) -> "Note":
        if len(notes) == 1:
            return notes[0]
        terms = [term for note in notes for term in note.terms]
        tables = frozenset().union(*[note.tables for note in notes])
        return cls(torch.cat([note.addresses for note in notes]), terms, tables)

    def coalesced(self, group: "TableGroup") -> RowSums:
        """The sum for each address. They are not counted if holes can spare that."""
        if group.is_keyed:
            return sum_by_owner(group, self)
        return RowSums(*kernels.coalesce(self.addresses, self.terms), self.tables)


class OutgoingGradient:
    """What this rank's backward passes have produced for a group, until an exchange takes it to the owners.

    Lookups add notes during backward, which are coalesced into sums when the pass ends. That cannot wait longer,
    because a note's gradient may share memory with a parameter's, which the next pass changes.
    """

    def __init__(self, group: "TableGroup") -> None:
        self.scale = 1.0
        """An extra factor for the notes that are made from now on."""
        self.dense: set[int] = set()
        """The tables whose gradient would be dense in one process."""
        self._group = group
        self._notes: list[Note] = []
        self._sums: list[RowSums] = []
        self._leaves_soon = False
        self._scorings: dict[int, list[Scoring]] = {}

    def set_scale(self, scale: float) -> None:
        self.scale = scale

    def expect_exchange(self, expected: bool) -> None:
        """Sums that the next exchange is about to take are written straight into the transport's outbox."""
        self._leaves_soon = expected

    def add(self, note: Note, is_dense: bool) -> None:
        if note.terms:
            self._notes.append(note)
        if is_dense:
            self.dense |= note.tables

    def add_rows(self, table: int, ids: Tensor, values: Tensor, scale: float, is_dense: bool) -> None:
        group = self._group
        term = Term(len(ids), values.detach().to(group.device, group.store.dtype), scale)
        addresses = group.addresses_of(table, ids.to(group.device))
        self.add(Note(addresses, [term], frozenset([table])), is_dense)

    def forget_dense(self) -> None:
        self.dense = set()

    def add_scorings(self, table: int, notes: Iterable[Scoring]) -> None:
        """Samples that were scored against every row. Their owners will compute the gradient."""
        self._scorings.setdefault(table, []).extend(notes)
        self.dense.add(table)

    def scored_tables(self) -> frozenset[int]:
        return frozenset(self._scorings)

    def piled_up_scorings(self) -> list[int]:
        tables = []
        for table, notes in self._scorings.items():
            shard = self._group.tables[table].seated().shard
            if sum(note.nbytes for note in notes) > max(shard.nbytes, _PILE_BYTES):
                tables.append(table)
        return tables

    def take_scorings(self, table: int) -> list[Scoring]:
        return self._scorings.pop(table, [])

    def coalesce_after_backward(self) -> None:
        torch_compat.after_backward(self.coalesce)

    def has(self, table: int) -> bool:
        if table in self._scorings:
            return True
        return any(table in note.tables for note in self._notes) or any(table in sums.tables for sums in self._sums)

    def take(self) -> list[RowSums]:
        self.coalesce()
        sums, self._sums = self._sums, []
        return sums

    def drop(self, tables: Collection[int]) -> None:
        self.coalesce()
        self.dense.difference_update(tables)
        self._scorings = {table: notes for table, notes in self._scorings.items() if table not in tables}
        remaining = (without_tables(self._group, sums, tables) for sums in self._sums)
        self._sums = [sums for sums in remaining if sums is not None]

    def coalesce(self) -> None:
        notes, self._notes = self._notes, []
        if not notes:
            return
        group = self._group
        with Stage.COALESCE.range(), torch.no_grad():
            if group.transport.is_local:
                self._sums.append(Note.join(notes).coalesced(group))
            elif group.errors.is_asynchronous and all(note.fetched for note in notes):  # spares counting them again
                self._sums += [sum_by_owner(group, note, self._leaves_soon) for note in notes]
            else:
                self._sums.append(sum_by_owner(group, Note.join(notes), self._leaves_soon))
            if not self._leaves_soon and is_piled_up(group, self._sums):
                self._sums = [sum_by_owner(group, Note.join([Note.of(sums) for sums in self._sums]))]


def sum_by_owner(group: "TableGroup", note: Note, into_outbox: bool = False) -> RowSums:
    """The sum for each address, in the order of the owners and in no more memory than that takes."""
    if note.fetched is None:
        found, inverse, counted = group.unique(note.addresses)
        counts = group.errors.read(counted)
        addresses = found[: sum(counts)].clone()
    else:
        addresses, inverse, counts = note.fetched
    shape = (len(addresses), group.store.width)
    dtype = wide(group.store.dtype)
    values = group.transport.outbox(shape, dtype) if into_outbox else buffers.empty(shape, dtype, group.device)
    kernels.sum_rows(values, inverse, note.terms)
    return RowSums(addresses, values, note.tables, counts)


def is_piled_up(group: "TableGroup", sums: Sequence[RowSums]) -> bool:
    """Whether the later sums outweigh the first. Merging only then keeps the work in proportion to what is added."""
    first, *later = (part.values.nbytes + part.addresses.nbytes for part in sums)
    least = _PILE_BYTES_ON_GPU if group.errors.is_asynchronous else _PILE_BYTES
    return sum(later) > max(first, least)


def without_tables(group: "TableGroup", sums: RowSums, tables: Collection[int]) -> RowSums | None:
    """What is left of ``sums`` for the other tables, if anything."""
    remaining = sums.tables.difference(tables)
    if not remaining:
        return None
    if len(remaining) == len(sums.tables):
        return sums
    return RowSums(group.without(sums.addresses, sums.tables - remaining), sums.values, remaining, sums.counts)
