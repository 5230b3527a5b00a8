"""A group's gradient on the rank that owns the rows."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_sharedemb import kernels, torch_compat
from lightning_sharedemb.distributed.transport import RowSums
from lightning_sharedemb.embedding.outgoing import Note, OutgoingGradient, is_piled_up, sum_by_owner, without_tables
from lightning_sharedemb.embedding.shard_gradient import ShardGradient, refuse_partial_edit
from lightning_sharedemb.kernels.buffers import constant
from lightning_sharedemb.kernels.reference import wide

if TYPE_CHECKING:
    from lightning_sharedemb.embedding.group import TableGroup


class GroupGradient:
    """It is one sum for all tables, until somebody reads a ``weight.grad``. Then each table gets its own tensor.

    A dense table always has its own. Tables are given by their number in the group.
    """

    def __init__(self, group: "TableGroup", is_wanted: Callable[[], bool], at_batch_end: bool) -> None:
        self.outgoing = OutgoingGradient(group)
        self.is_wanted = is_wanted
        """Whether backward should make notes now. In evaluation nothing would ever collect them."""
        self.at_batch_end = at_batch_end
        """Whether the exchange waits for the end of the batch, out of reach of any model's ``zero_grad``."""
        self.agreed_norms: Sequence[float] = [0.0] * len(group.tables)
        """Squared and over all ranks, as they last agreed on them. Only placement needs these."""
        self._group = group
        self._joined: RowSums | None = None
        self._separate: dict[int, Tensor] = {}
        self._distinct_rows: dict[int, Tensor] = {}
        self._zeroed: set[int] = set()
        self._hidden = False

    # As ``weight.grad``

    def get(self, table: int) -> Tensor | None:
        """While a gradient is on its way this is not ``None``, so that ``zero_grad`` clears it."""
        if self._hidden or not self.exists(table):
            return None
        if not self.has_arrived(table):
            shard = self._shard(table)
            return self._published(table, _sparse(shard, shard.new_empty(0, dtype=torch.int64), shard[:0]))
        self._split()
        return self._separate[table]

    def set(self, table: int, value: Tensor | None) -> None:
        if value is None:
            return self.clear([table])
        shard, own = self._shard(table), self._group.tables[table]
        if value.shape != shard.shape:
            raise RuntimeError(
                f"The gradient of '{own.name}' holds this rank's rows, {tuple(shard.shape)}, so it cannot take"
                f" the shape {tuple(value.shape)}. Change `weight.grad` in place."
            )
        refuse_partial_edit(own)
        self._split()
        self._separate[table] = self._published(table, value)

    def clear(self, tables: Collection[int]) -> None:
        if not self.at_batch_end:
            self.outgoing.drop(tables)
        if self._joined is not None:
            self._joined = without_tables(self._group, self._joined, tables)
        if self._separate:
            for table in tables:
                self._separate.pop(table, None)
                self._distinct_rows.pop(table, None)

    def note_zeroed(self, table: int) -> None:
        """The table's own tensor is about to be zeroed in place."""
        if not self.at_batch_end:
            self.outgoing.drop([table])
        self._zeroed.add(table)

    def hide(self, hidden: bool) -> None:
        """Optimizers and a GradScaler pass over a parameter that has no gradient."""
        self._hidden = hidden

    def exists(self, table: int) -> bool:
        return self.has_arrived(table) or (not self.at_batch_end and self.outgoing.has(table))

    def has_arrived(self, table: int) -> bool:
        return table in self._separate or (self._joined is not None and table in self._joined.tables)

    def is_zeroed(self, table: int) -> bool:
        return table in self._zeroed

    # In a step

    def add(self, received: Sequence[RowSums]) -> None:
        """Add what the ranks have sent. The result never lies in a mailbox."""
        group = self._group
        parts = [*received] if self._joined is None else [*received, self._joined]
        if group.transport.is_local and len(parts) == 1:
            self._joined = parts[0]
        elif self._joined is not None and is_piled_up(group, parts):  # holes must not pile up over many exchanges
            self._joined = sum_by_owner(group, Note.join([Note.of(part) for part in parts]))
        else:
            self._joined = Note.join([Note.of(part) for part in parts]).folded()
        for part in received:
            self._zeroed -= part.tables
        if self._separate or not group.sparse:
            self._split()

    def squared_norms(self) -> Tensor:
        """Of this rank's part of each table's gradient. One is finite exactly when every element is."""
        group = self._group
        if self._joined is not None:
            return kernels.squared_norms(self._joined.addresses, self._joined.values, group.first_addresses)
        norms = torch.zeros(len(group.tables), dtype=torch.float64, device=group.device)
        for table in list(self._separate):
            norms[table] = kernels.squared_norms(None, self.values(table).contiguous())[0]
        return norms

    def remember_norms(self, squared_norms: Sequence[float]) -> None:
        self.agreed_norms = squared_norms

    def edit(self, operation: Callable[[Tensor, Tensor], object], numbers: Tensor, tables: Collection[int]) -> None:
        """Call ``operation(values, number)`` with each table's number. Outside ``tables`` it must change nothing."""
        if self._joined is None:
            for table in self._separate.keys() & tables:
                values = self.values(table)
                operation(values, numbers[table].to(values.device))
            return
        addresses, values, *_ = self._joined
        if len(numbers) > 1:
            numbers = numbers[self._group.table_numbers(addresses), None]
        operation(values, numbers.to(values.dtype))

    def joined(self) -> tuple[Tensor, Tensor]:
        """The distinct addresses of a sparse group's gradient, with holes, and their values."""
        if self._joined is not None:
            return self._joined.addresses, self._joined.values
        group, touched = self._group, {table: self.touched(table) for table in list(self._separate)}
        addresses = [rows + group.first_addresses[table] for table, (rows, _) in touched.items()]
        values = [some for _, some in touched.values()]
        joined = values[0] if len(values) == 1 else torch.cat(values)
        return torch.cat(addresses).to(group.device), joined.to(group.device, wide(group.store.dtype)).contiguous()

    def touched(self, table: int) -> tuple[Tensor, Tensor]:
        """The distinct rows of a sparse table's gradient, and their values."""
        self._split()
        grad = self._separate[table]
        known = self._distinct_rows.get(table)
        if not grad.is_sparse:  # the user has assigned a dense one
            self._keep_sparse(table, grad.as_subclass(Tensor).to_sparse(1))
        elif known is None or not torch_compat.sparse_parts(grad)[0].is_set_to(known):  # its structure has changed
            self._keep_sparse(table, grad.coalesce())
        rows, values = torch_compat.sparse_parts(self._separate[table])
        return rows[0], values

    def values(self, table: int) -> Tensor:
        """The numbers in one table's gradient, as a plain tensor that can be changed in place."""
        self._split()
        grad = self._separate[table]
        return self.touched(table)[1] if grad.is_sparse else grad.as_subclass(Tensor)

    def _split(self) -> None:
        """Add each table's part of the joined sum to its own tensor. On a GPU this waits for the device."""
        if self._joined is None:
            return
        group, (addresses, values, tables, _) = self._group, self._joined
        firsts = constant(group.first_addresses, torch.int64, addresses.device)
        after = torch.bucketize(addresses, firsts, right=True)  # 0 for a hole
        holes, *counts = group.errors.read(torch.bincount(after, minlength=1 + len(firsts)))
        self._joined = None
        if max(counts) < len(addresses):
            order = after.argsort(stable=True)[holes:]
            addresses, values = addresses[order], values[order]
        parts = list(zip(addresses.split(counts), values.split(counts)))
        for table in tables:
            shard, (own_addresses, own_values) = self._shard(table), parts[table]
            self._add_to(table, (own_addresses - group.first_addresses[table]).to(shard.device), own_values.to(shard))

    def _add_to(self, table: int, rows: Tensor, values: Tensor) -> None:
        shard = self._shard(table)
        if not self._group.sparse:
            if table not in self._separate:
                self._separate[table] = self._published(table, torch.zeros_like(shard))
            self.values(table).index_add_(0, rows, values)
        elif table in self._separate:
            earlier_rows, earlier_values = self.touched(table)
            both = _sparse(shard, torch.cat([earlier_rows, rows]), torch.cat([earlier_values, values]))
            self._keep_sparse(table, both.coalesce())
        else:
            self._keep_sparse(table, _sparse(shard, rows, values))

    def _keep_sparse(self, table: int, grad: Tensor) -> None:
        """``grad`` has no row twice."""
        self._separate[table] = self._published(table, grad)
        self._distinct_rows[table] = torch_compat.sparse_parts(grad)[0]

    def _shard(self, table: int) -> Tensor:
        return self._group.tables[table].seated().shard

    def _published(self, table: int, grad: Tensor) -> Tensor:
        return ShardGradient.of(self._group.tables[table], grad)


def _sparse(shard: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(rows[None], values, shard.shape, device=shard.device, check_invariants=False)
