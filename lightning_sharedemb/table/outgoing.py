"""A group's gradient on the rank that ran backward, until it goes to the owners of the rows."""

from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext

import torch
from torch import Tensor

from lightning_sharedemb.base import streams, torch_compat
from lightning_sharedemb.base.profiling import Stage
from lightning_sharedemb.kernels.arguments import Term, wide
from lightning_sharedemb.table.coalescing import PILE_BYTES, Coalescer, CountedRows, RowGradients
from lightning_sharedemb.table.scoring import Scoring
from lightning_sharedemb.table.shard_gradient import entries
from lightning_sharedemb.transport.transport import RowSums


class OutgoingGradient:
    """What this rank's backward passes have produced for a group, until an exchange takes it to the owners.

    Lookups add their gradients during backward, and those are coalesced into sums when the pass ends. That cannot wait
    longer, because one may share memory with a parameter's gradient, which the next pass changes.
    """

    def __init__(self, coalescer: Coalescer) -> None:
        self.scale = 1.0
        """An extra factor for the gradients that are added from now on."""
        self.leaves_soon = False
        """Whether the next exchange is about to take the sums, which then go straight into a send buffer."""
        self.dense: set[int] = set()
        """The tables whose gradient would be dense in one process."""
        self.after_lookup: Callable[[], None] | None = None
        """Called once a lookup's backward has added its gradient."""
        self._coalescer = coalescer
        self._store = coalescer.store
        self._added: list[RowGradients] = []
        self._awaited_pass: int | None = None
        """The backward pass at whose end those will be coalesced."""
        self._sums: list[RowSums] = []
        self._scorings: dict[int, list[Scoring]] = {}
        self._full: dict[int, Tensor] = {}
        """Gradients that have the shape of their table."""
        self._stream = streams.current(self._store.transport.device)
        """The one that has last used all this, on a GPU."""

    def add(self, gradients: RowGradients, is_dense: bool) -> None:
        self._follow_stream()
        if gradients.terms:
            self._added.append(gradients)
        if is_dense:
            self.dense |= gradients.tables

    def add_rows(self, table: int, ids: Tensor, values: Tensor, scale: float, is_dense: bool) -> None:
        store, device = self._store, self._store.transport.device
        term = Term(len(ids), values.detach().to(device, store.dtype), scale)
        self.add(RowGradients(store.addresses.of_ids(table, ids.to(device)), [term], frozenset([table])), is_dense)

    def coalesce_after_backward(self) -> None:
        if self._awaited_pass != (number := torch_compat.backward_pass_number()):
            torch_compat.after_backward(self.coalesce)
            self._awaited_pass = number

    def coalesce(self) -> None:
        self._follow_stream()
        added, self._added, self._awaited_pass = self._added, [], None
        if not added:
            return
        coalescer = self._coalescer
        with Stage.COALESCE.range(), torch.no_grad() if torch.is_grad_enabled() else nullcontext():
            if self._store.transport.is_local:
                self._sums += [coalescer.by_owner(each) for each in added if isinstance(each.fetched, CountedRows)]
                if others := [each for each in added if not isinstance(each.fetched, CountedRows)]:
                    self._sums.append(coalescer.in_any_order(RowGradients.join(others)))
            elif coalescer.errors.is_asynchronous and all(each.fetched for each in added):  # spares counting again
                self._sums += [coalescer.by_owner(each, self.leaves_soon) for each in added]
            else:
                self._sums.append(coalescer.by_owner(RowGradients.join(added), self.leaves_soon))
            if not self.leaves_soon and coalescer.is_piled_up(self._sums):
                self._sums = [coalescer.by_owner(RowGradients.of(self._sums))]

    def sums(self) -> list[RowSums]:
        self.coalesce()
        return self._sums

    def take(self) -> list[RowSums]:
        sums, self._sums = self.sums(), []
        return sums

    def take_table(self, table: int) -> list[tuple[Tensor, Tensor]]:
        """The parts of one table's gradient, as ids and their rows."""
        assert table not in self._scorings
        parts = []
        for sums in self.sums():
            is_own, ids = self._store.addresses.pick(table, sums.addresses)
            parts.append((ids, sums.values[is_own]))
        if (full := self.take_full(table)) is not None:
            parts.append(entries(full))
        self.drop([table])
        return parts

    @property
    def is_empty(self) -> bool:
        return not (self._added or self._sums or self._scorings or self._full)

    def has(self, table: int) -> bool:
        return self._covers(table) or any(table in each.tables for each in self._added + self._sums)

    def has_rows(self, table: int) -> bool:
        """Unlike :meth:`has`, it passes over what only marks a gradient as zero."""
        sums = self._added + self._sums
        return self._covers(table) or any(table in each.tables and len(each.addresses) for each in sums)

    def drop(self, tables: Collection[int]) -> None:
        self.dense.difference_update(tables)
        if self.is_empty:
            return
        self.coalesce()
        self._scorings = {table: some for table, some in self._scorings.items() if table not in tables}
        self._full = {table: full for table, full in self._full.items() if table not in tables}
        remaining = (self._coalescer.without(sums, tables) for sums in self._sums)
        self._sums = [sums for sums in remaining if sums is not None]

    # Gradients for every row

    def add_full(self, table: int, grad: Tensor, scale: float) -> None:
        """It keeps a copy, because ``grad`` may share memory with another parameter's."""
        self._follow_stream()
        if table in self._full:
            self._full[table].add_(grad, alpha=scale)
        else:
            self._full[table] = grad.to(wide(self._store.dtype), copy=True).mul_(scale)
        self.dense.add(table)

    def full_tables(self) -> set[int]:
        return set(self._full)

    def take_full(self, table: int) -> Tensor | None:
        self._follow_stream()
        return self._full.pop(table, None)

    def add_scorings(self, table: int, scorings: Iterable[Scoring]) -> None:
        """Samples that were scored against every row. Their owners will compute the gradient."""
        self._follow_stream()
        self._scorings.setdefault(table, []).extend(scorings)
        self.dense.add(table)

    def scored_tables(self) -> set[int]:
        return set(self._scorings)

    def piled_up_scorings(self) -> list[int]:
        """The tables whose scorings outweigh their shard."""
        store, tables = self._store, []
        for table, scorings in self._scorings.items():
            shard_bytes = store.specs[table].rows_of(store.control.rank) * store.width * store.no_rows.itemsize
            if sum(scoring.nbytes for scoring in scorings) > max(shard_bytes, PILE_BYTES):
                tables.append(table)
        return tables

    def take_scorings(self, table: int) -> list[Scoring]:
        self._follow_stream()
        return self._scorings.pop(table, [])

    def _follow_stream(self) -> None:
        """Autograd runs a lookup's backward on the stream of its forward, and the end of a pass on the caller's."""
        if self._stream is not None:
            self._stream = streams.take_over(self._stream, (self._added, self._sums, self._scorings, self._full))

    def _covers(self, table: int) -> bool:
        return table in self._scorings or table in self._full
