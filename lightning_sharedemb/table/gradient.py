"""A group's gradient on the rank that owns the rows."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.buffers import constant
from lightning_sharedemb.kernels.reference import wide
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table import scoring
from lightning_sharedemb.table.outgoing import Note, OutgoingGradient, is_piled_up, sum_by_owner, without_tables
from lightning_sharedemb.table.shard_gradient import TableGradient, entries
from lightning_sharedemb.transport.transport import RowSums
from lightning_sharedemb.weight.gradient_view import GradientView, refuse_partial_edit

if TYPE_CHECKING:
    from lightning_sharedemb.table.group import TableGroup
    from lightning_sharedemb.table.table import Table


class Forms(NamedTuple):
    """The tables whose gradient some rank has in an unusual form. The ranks tell each other at an exchange."""

    dense: frozenset[int]
    """It would be dense in one process."""
    whole: frozenset[int]
    """User code has gathered or assigned it."""
    scored: frozenset[int]
    """It has notes from ``cross_entropy``."""


class GroupGradient:
    """The gradient of a group's tables, on the rank that owns the rows.

    It is one sum for all tables, until somebody reads a ``weight.grad``. Then each table gets its own tensor. A dense
    table always has its own. Tables are given by their number in the group.
    """

    def __init__(self, group: "TableGroup", is_wanted: Callable[[], bool], at_batch_end: bool) -> None:
        self.outgoing = OutgoingGradient(group)
        self.is_wanted = is_wanted
        """Whether backward should make notes now. In evaluation nothing would ever collect them."""
        self.at_batch_end = at_batch_end
        """Whether the exchange waits for the end of the batch, out of reach of any model's ``zero_grad``."""
        self.agreed_norms: Sequence[float] = [0.0] * len(group.tables)
        """Squared and over all ranks, as they last agreed on them. Only placement needs these. An edit drops them."""
        self.is_behind = False
        """Whether the ranks have run a backward pass since the last exchange."""
        self._exchange_early: Callable[[], None] | None = None
        self._group = group
        self._joined: RowSums | None = None
        """What has arrived for all tables, until it is split into ``_separate``."""
        self._separate: dict[int, TableGradient] = {}
        self._awaited: dict[int, TableGradient] = {}
        """Those that users have asked for before anything arrived."""
        self._dense: set[int] = set()
        self._resent: dict[int, Tensor] = {}
        """The whole gradients that are on their way through an exchange."""
        self._zeroed: set[int] = set()
        self.is_hidden = False

    # As ``weight.grad``

    def get(self, table: int, like: Callable[[], Tensor]) -> Tensor | None:
        """While a gradient is on its way this is not ``None``, so that ``zero_grad`` clears it."""
        if not self.exists(table):
            return None
        self._split()
        own = self._separate.get(table) or self._awaited.setdefault(table, self._new(table))
        if table in self.outgoing.dense:
            own.mark_dense()
        if own.whole is not None and not self._is_incomplete(table) and not self._group.control.is_placed:
            return own.whole
        return GradientView.of(own, like())

    def set(self, table: int, value: Tensor | None) -> None:
        if value is None:
            self.clear([table])
            return
        own = self._table(table)
        if isinstance(value, GradientView) and self.holds(value.gradient) and value.gradient.table is own:
            return
        if value.shape not in (own.seated().shard.shape, (own.count, own.width)):
            raise RuntimeError(
                f"The gradient of '{own.name}' has the shape {(own.count, own.width)}, so it cannot take the shape"
                f" {tuple(value.shape)}. Assign a tensor with a row for each id."
            )
        refuse_partial_edit(own)
        if type(value) is not Tensor:
            value = value.clone()
        self._split()
        if table in self._separate and self._separate[table].whole is None:  # else some ranks would keep their share
            own.control.barrier(Point.WHOLE_GRADIENT.of(repr(own.name)))
        self.clear([table])
        self._separate[table] = TableGradient(own)
        self._separate[table].assign(value)

    def clear(self, tables: Collection[int]) -> None:
        if not self.at_batch_end:
            self.outgoing.drop(tables)
        if self._joined is not None:
            self._joined = without_tables(self._group, self._joined, tables)
        if self._separate or self._awaited or self._dense:
            self._dense.difference_update(tables)
            for table in tables:
                self._separate.pop(table, None)
                self._awaited.pop(table, None)

    def holds(self, gradient: TableGradient) -> bool:
        number = gradient.table.seated().number
        return gradient is self._separate.get(number) or gradient is self._awaited.get(number)

    def exchange_early_with(self, exchange: Callable[[], None]) -> None:
        """Set how :meth:`catch_up` starts an exchange."""
        self._exchange_early = exchange

    def catch_up(self, table: int) -> None:
        """Before a use of the table's gradient, bring in what has accumulated on the ranks. Every rank calls it."""
        if self._is_incomplete(table) and self._exchange_early is not None:
            self._exchange_early()

    def note_zeroed(self, table: int) -> None:
        """The table's own tensor is about to be zeroed in place."""
        if not self.at_batch_end:
            self.outgoing.drop([table])
            if table in self._awaited:  # a gradient of zero is not the same as none
                no_ids = torch.empty(0, dtype=torch.int64)
                no_rows = self._table(table).seated().shard[:0]
                self.outgoing.add_rows(table, no_ids, no_rows, scale=1, is_dense=self._awaited[table].is_dense)
        self._zeroed.add(table)

    def hide(self, hidden: bool) -> None:
        """Optimizers and a GradScaler pass over a parameter that has no gradient."""
        self.is_hidden = hidden

    def exists(self, table: int) -> bool:
        return self.has_arrived(table) or (not self.at_batch_end and self.outgoing.has(table))

    def has_arrived(self, table: int) -> bool:
        return table in self._separate or (self._joined is not None and table in self._joined.tables)

    def is_zeroed(self, table: int) -> bool:
        return table in self._zeroed

    def is_dense(self, table: int) -> bool:
        """Whether the gradient that has arrived would be dense in one process."""
        if table in self._separate:
            return self._separate[table].is_dense
        return table in self._dense

    def has_every_row(self, table: int) -> bool:
        return table in self._separate and self._separate[table].has_every_row

    # In a step

    def prepare_exchange(self) -> Forms | None:
        """A whole gradient goes out again, since each rank may have changed or assigned it. The mean comes back."""
        self.is_behind = False
        for table, own in self._separate.items():
            whole = own.take_whole()
            if whole is not None:
                self._resent[table] = whole
                ids, values = entries(whole)
                self.outgoing.add_rows(table, ids, values, 1 / self._group.control.size, own.is_dense)
        forms = Forms(frozenset(self.outgoing.dense), frozenset(self._resent), self.outgoing.scored_tables())
        if forms.dense:
            self.outgoing.forget_dense()
        return forms if any(forms) else None

    def add_scorings(self, tables: Collection[int]) -> None:
        """Compute this rank's part of what all ranks have noted in ``cross_entropy``. Every rank calls it."""
        self._split()
        self._zeroed.difference_update(tables)
        for table in sorted(tables):
            with self._group.control.together():
                grad = self._separate_one(table).every_row()
            scoring.deliver(self._table(table), self.outgoing.take_scorings(table), grad)

    def resolve_scorings(self, table: int) -> None:
        """Turn such notes into ordinary sums, because they pile up or the rows will change. Every rank calls it."""
        own = self._table(table)
        with own.control.together():
            grad = torch.zeros_like(own.rows, dtype=self._group.store.dtype)
            scoring.deliver(own, self.outgoing.take_scorings(table), grad)
            ids = own.row_map.ids(own.control.rank, torch.arange(len(grad), device=grad.device))
            self.outgoing.add_rows(table, ids, grad, 1, is_dense=True)
            self.outgoing.coalesce()

    def follow(self, forms: Forms) -> None:
        """After an exchange, give each gradient the form that it had on any rank. Every rank calls it."""
        self._dense.update(forms.dense)
        if forms.whole:
            self._split()
        for table, own in self._separate.items():
            if table in self._dense:
                own.mark_dense()
        for table in sorted(forms.whole):
            earlier = self._resent.pop(table, None)
            like = torch.empty(0, dtype=self._group.store.dtype, device=self._group.device)
            self._separate[table].gather(like if earlier is None else earlier, into=earlier)

    def add(self, received: Sequence[RowSums]) -> None:
        """Add what the ranks have sent. The result never lies in a send buffer."""
        group = self._group
        parts = list(received)
        if self._joined is not None:
            parts.append(self._joined)
        if group.transport.is_local and len(parts) == 1:
            self._joined = parts[0]
        elif self._joined is not None and is_piled_up(group, parts):  # holes must not pile up over many exchanges
            self._joined = sum_by_owner(group, Note.join([Note.of(part) for part in parts]))
        else:
            self._joined = Note.join([Note.of(part) for part in parts]).coalesced(group)
        for part in received:
            self._zeroed -= part.tables
        if self._separate or self._awaited or not group.sparse:
            self._split()

    def squared_norms(self) -> Tensor:
        """Of this rank's part of each table's gradient. One is finite exactly when every element is."""
        group = self._group
        if self._joined is not None:
            return kernels.squared_norms(self._joined.addresses, self._joined.values, group.first_addresses)
        norms = torch.zeros(len(group.tables), dtype=torch.float64, device=group.device)
        for table in list(self._separate):
            norms[table] = kernels.squared_norms(None, self._separate[table].values().contiguous())[0]
        return norms

    def remember_norms(self, squared_norms: Sequence[float]) -> None:
        self.agreed_norms = squared_norms

    def edit(self, operation: Callable[[Tensor, Tensor], object], numbers: Tensor, tables: Collection[int]) -> None:
        """Call ``operation(values, number)`` with each table's number. Outside ``tables`` it must change nothing."""
        self.agreed_norms = ()
        if self._joined is None:
            for table in self._separate.keys() & tables:
                self._separate[table].edit(partial(_with_number, operation, numbers[table]))
            return
        addresses, values = self._joined.addresses, self._joined.values
        if len(numbers) > 1:
            numbers = numbers[self._group.table_numbers(addresses), None]
        operation(values, numbers.to(values.dtype))

    def for_update(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Unique addresses, with holes, and their values. A table that has every row comes apart, to spare a copy."""
        if self._joined is not None:
            yield self._joined.addresses, self._joined.values
            return
        group = self._group
        addresses = []
        values = []
        dtype = wide(group.store.dtype)
        for table, own in self._separate.items():
            first = group.first_addresses[table]
            if own.has_every_row:
                all_values = own.values().to(group.device, dtype)
                yield torch.arange(first, first + len(all_values), device=group.device), all_values
            elif group.sparse:
                rows, some = self.touched(table)
                addresses.append(rows + first)
                values.append(some)
        if values:
            joined = values[0] if len(values) == 1 else torch.cat(values)
            yield torch.cat(addresses).to(group.device), joined.to(group.device, dtype).contiguous()

    def touched(self, table: int) -> tuple[Tensor, Tensor]:
        """The unique rows of a sparse table's gradient, and their values."""
        rows, values = torch_compat.sparse_parts(self.own(table))
        return rows[0], values

    def own(self, table: int) -> Tensor:
        """This rank's rows of one table's gradient."""
        self._split()
        return self._separate[table].own()

    def _split(self) -> None:
        """Add each table's part of the joined sum to its own tensor. On a GPU this waits for the device."""
        if self._joined is None:
            return
        group = self._group
        addresses, values, tables, _ = self._joined
        firsts = constant(group.first_addresses, torch.int64, addresses.device)
        after = torch.bucketize(addresses, firsts, right=True)  # 0 for a hole
        holes, *counts = group.errors.read(torch.bincount(after, minlength=1 + len(firsts)))
        self._joined = None
        if max(counts) < len(addresses):
            order = after.argsort(stable=True)[holes:]
            addresses, values = addresses[order], values[order]
        parts = list(zip(addresses.split(counts), values.split(counts)))
        for table in tables:
            shard = self._table(table).seated().shard
            own_addresses, own_values = parts[table]
            rows = (own_addresses - group.first_addresses[table]).to(shard.device)
            self._separate_one(table).add(rows, own_values.to(shard.device, group.store.dtype))

    def _separate_one(self, table: int) -> TableGradient:
        if table not in self._separate:
            self._separate[table] = self._awaited.pop(table) if table in self._awaited else self._new(table)
        return self._separate[table]

    def _is_incomplete(self, table: int) -> bool:
        return not self.at_batch_end and (self.is_behind or self.outgoing.has(table))

    def _new(self, table: int) -> TableGradient:
        own = TableGradient(self._table(table))
        if table in self._dense:
            own.mark_dense()
        return own

    def _table(self, number: int) -> "Table":
        return self._group.tables[number]


def _with_number(operation: Callable[[Tensor, Tensor], object], number: Tensor, values: Tensor) -> None:
    operation(values, number.to(values.device))
