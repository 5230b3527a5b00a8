"""A group's gradient on the rank that owns the rows."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, SupportsFloat

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels.arguments import Check, wide
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.store import Store
from lightning_sharedemb.table import full_gradient, scoring
from lightning_sharedemb.table.coalescing import Coalescer, RowGradients
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.outgoing import OutgoingGradient
from lightning_sharedemb.table.shard_gradient import ShardGradient, entries
from lightning_sharedemb.transport.transport import RowSums

_CONVERTED_ELEMENTS = 1 << 24


class UnusualTables(NamedTuple):
    """The tables of a group that an exchange must do more for than to add up sums."""

    dense: set[int]
    """The gradient would be dense in one process."""
    whole: set[int]
    """User code has gathered or assigned the gradient."""
    scored: set[int]
    """``cross_entropy`` has scored samples against it."""
    full: set[int]
    """A use of all rows has given it a gradient of its own shape."""


class UpdateSums(NamedTuple):
    """The gradient of some tables, at unique addresses. Holes and other tables' addresses may be among them."""

    tables: Collection[int]
    addresses: Tensor
    values: Tensor
    has_every_row: bool = False


class GroupGradient:
    """The gradient of a group's tables, on the rank that owns the rows.

    It is one sum for all tables, until somebody reads a ``weight.grad``. Then that is split, and each table has its
    own :class:`ShardGradient`. Tables are given by their number in the store.
    """

    def __init__(self, store: Store, errors: DeviceErrors, is_wanted: Callable[[], bool], at_batch_end: bool) -> None:
        self.coalescer = Coalescer(store, errors)
        self.outgoing = OutgoingGradient(self.coalescer)
        self.is_wanted = is_wanted
        """Whether backward should record gradients now. In evaluation nothing would ever collect them."""
        self.at_batch_end = at_batch_end
        """Whether the exchange waits for the end of the batch, out of reach of any model's ``zero_grad``."""
        self.agreed_norms = dict.fromkeys(range(len(store.specs)), 0.0)
        """Over all ranks, as they last agreed on them. Only placement needs these. An edit drops that of its table."""
        self.is_behind = False
        """Whether the ranks have run a backward pass since the last exchange."""
        self.passes = 0
        """The number of this rank's backward passes."""
        self.is_hidden = False
        """Optimizers and a GradScaler pass over a parameter that shows no gradient."""
        self.exchange_early: Callable[[], None] | None = None
        """How :meth:`catch_up` starts an exchange."""
        self._store = store
        self._errors = errors
        self._device = store.transport.device
        self._is_sparse = store.specs[0].sparse
        self._arrived: set[int] = set()
        """The tables whose gradient has reached the owners."""
        self._joined: RowSums | None = None
        """All that has arrived, until it is split. Meanwhile those in ``_separate`` are empty."""
        self._separate: dict[int, ShardGradient] = {}

    # A step, in this order

    def end_pass(self, then_exchange: bool) -> None:
        """While batches accumulate, a whole gradient gets this rank's part, since users may hold it and change it."""
        self.passes += 1
        if then_exchange:
            return
        self.is_behind = True
        for table in filter(self.is_whole, self._separate):
            if self.outgoing.has(table) and not self.at_batch_end:
                self.of(table).add_to_whole(self.outgoing.take_table(table))

    def take_outgoing(self) -> tuple[list[RowSums], UnusualTables | None]:
        """This rank's sums, and what it must tell the others.

        A whole gradient goes out again, since each rank may have changed or assigned it. The mean comes back.
        """
        outgoing, resent = self.outgoing, set()
        for table, own in self._separate.items():
            if (whole := own.take_whole()) is not None:
                outgoing.add_rows(table, *entries(whole), 1 / self._store.control.size, own.is_dense)
                resent.add(table)
        dense, outgoing.dense = outgoing.dense, set()
        self.is_behind = False
        unusual = UnusualTables(dense, resent, outgoing.scored_tables(), outgoing.full_tables())
        return outgoing.take(), unusual if any(unusual) else None

    @torch.no_grad()
    def add_to_every_row(self, unusual: UnusualTables) -> None:
        """Get this rank's part of all ranks' scorings and full gradients. Every rank calls it."""
        for table in sorted(unusual.scored | unusual.full):
            with self._store.control.together():
                grad = self.of(table).every_row()
            self._arrived.add(table)
            if table in unusual.scored:
                scoring.deliver(self._store, table, self.outgoing.take_scorings(table), grad)
            if table in unusual.full:
                full_gradient.deliver(self._store, table, self.outgoing.take_full(table), grad)

    def add(self, received: Sequence[RowSums]) -> None:
        """Add what the ranks have sent. The result never lies in a send buffer."""
        parts = list(received) if self._joined is None else [*received, self._joined]
        if self._store.transport.is_local and len(parts) == 1:
            self._joined = parts[0]
        elif self._joined is not None and self.coalescer.is_piled_up(parts):  # holes must not pile up
            self._joined = self.coalescer.by_owner(RowGradients.of(parts))
        else:
            self._joined = self.coalescer.in_any_order(RowGradients.of(parts))
        self._arrived |= self._joined.tables
        if self._separate:
            self._split()
        self._store.reserve(each.addresses for each in self.for_update(self._arrived))

    @torch.no_grad()
    def follow(self, unusual: UnusualTables) -> None:
        """Give each gradient the form that it had on any rank before the exchange. Every rank calls it."""
        for table in unusual.dense:
            self._separate_one(table).is_dense = True
        for table in sorted(unusual.whole):
            self.of(table).gather(torch.empty(0, dtype=self._store.dtype, device=self._device))

    def squared_norms(self) -> Tensor:
        """Of this rank's part of each table's gradient. One is finite exactly when every element is."""
        addresses = self._store.addresses
        if self._joined is not None:
            return kernels.squared_norms(
                addresses.leading(self._joined.addresses), self._joined.values, addresses.starts
            )
        norms = torch.zeros(len(addresses.starts), dtype=torch.float64, device=self._device)
        for table in self._arrived:
            norms[table] = kernels.squared_norms(None, self._separate[table].values().contiguous())[0]
        return norms

    def check_finite(self, check: Check) -> None:
        """Report a table whose gradient is not finite on this rank."""
        addresses = self._store.addresses
        if self._joined is not None:
            kernels.check_sums(addresses.leading(self._joined.addresses), self._joined.values, addresses.starts, check)
        elif self._arrived:
            kernels.check_finite(self.squared_norms(), check)

    def edit(self, operation: Callable[[Tensor, Tensor], object], numbers: Tensor, tables: Collection[int]) -> None:
        """Call ``operation(values, number)`` with each table's number. Outside ``tables`` it must change nothing."""
        for table in tables:
            self.agreed_norms.pop(table, None)
        if self._joined is None:
            for table in self._arrived.intersection(tables):
                self._separate[table].edit(operation, numbers[table])
            return
        addresses, values = self._joined.addresses, self._joined.values
        if len(numbers) > 1:
            numbers = numbers[self._store.addresses.tables(addresses), None]
        operation(values, numbers.to(values.dtype))

    def for_update(self, tables: Collection[int]) -> Iterator[UpdateSums]:
        """The gradient of some tables that have one. A table that has every row comes apart, to spare a copy.

        If that must be converted or moved all the same, it comes in blocks.
        """
        if self._joined is not None:
            yield UpdateSums(tables, self._joined.addresses, self._joined.values)
            return
        device, dtype, addresses = self._device, wide(self._store.dtype), self._store.addresses
        joined, all_addresses, all_values = set(), [], []
        for table in tables:
            rows, values = self._separate[table].own()
            if rows is None:
                every_row = addresses.of_rows(table, torch.arange(len(values), device=device))
                is_ready = (values.device, values.dtype) == (device, dtype)
                step = max(1, len(values) if is_ready else _CONVERTED_ELEMENTS // max(1, self._store.width))
                for some, block in zip(every_row.split(step), values.split(step)):
                    yield UpdateSums({table}, some, block.to(device, dtype).contiguous(), has_every_row=True)
            else:
                joined.add(table)
                all_addresses.append(addresses.of_rows(table, rows))
                all_values.append(values)
        if joined:
            values = all_values[0] if len(all_values) == 1 else torch.cat(all_values)
            yield UpdateSums(joined, torch.cat(all_addresses).to(device), values.to(device, dtype).contiguous())

    def count_touched(self, tables: Collection[int]) -> Counter[int]:
        """For some tables that have a gradient, this rank's rows in it. Those of a dense one must not be zero."""
        counts: Counter[int] = Counter()
        for own, addresses, values, has_every_row in self.for_update(tables):
            held = self._store.count_held(addresses[values.any(1)] if has_every_row else addresses)
            counts.update({table: held[table] for table in own})
        return counts

    def kept(self) -> list[int]:
        """The tables whose gradient has arrived, and has been neither cleared nor zeroed."""
        return [table for table in self._arrived if not self.is_zeroed(table)]

    def clear(self, tables: Collection[int]) -> None:
        for table in filter(self.is_incomplete, self._separate.keys() & tables):
            self._separate[table].why_unusable = (
                f"This gradient of '{self._store.specs[table].name}' was cleared while batches were accumulating,"
                " before the ranks had brought it together. Keep `weight.grad.clone()` instead."
            )
        if not self.at_batch_end:
            self.outgoing.drop(tables)
        if self._joined is not None:
            self._joined = self.coalescer.without(self._joined, tables)
        self._arrived.difference_update(tables)
        for table in self._separate.keys() & tables:
            del self._separate[table]

    # One table's gradient

    def exists(self, table: int) -> bool:
        """Also while it is on its way, so that ``zero_grad`` clears it."""
        return self.has_arrived(table) or (not self.at_batch_end and self.outgoing.has(table))

    def withheld(self, table: int) -> ShardGradient | None:
        """A stand-in that refuses any use, if the table's gradient is waiting for the end of the batch."""
        if not (self.at_batch_end and self.outgoing.has(table)):
            return None
        stand_in = ShardGradient(self._store, table, is_dense=not self._is_sparse)
        stand_in.why_unusable = (
            f"'{self._store.specs[table].name}' has its own optimizer, which under manual optimization takes its"
            " gradient when the batch ends. Clip or read only the other parameters' gradients, as `self.clip_gradients`"
            " does, and this one in a step pre-hook of that optimizer."
        )
        return stand_in

    def has_arrived(self, table: int) -> bool:
        return table in self._arrived

    def has_values(self, table: int) -> bool:
        """Whether a backward pass has given it a gradient, which has been neither cleared nor zeroed."""
        return self.outgoing.has_rows(table) or (self.has_arrived(table) and not self.is_zeroed(table))

    def is_incomplete(self, table: int) -> bool:
        """Whether some rank may have a part that has not been exchanged."""
        return not self.at_batch_end and (self.is_behind or self.outgoing.has(table))

    def is_whole(self, table: int) -> bool:
        return table in self._separate and self._separate[table].whole is not None

    def is_zeroed(self, table: int) -> bool:
        return table in self._separate and self._separate[table].is_zeroed

    def is_dense(self, table: int) -> bool:
        """Whether the gradient that has arrived would be dense in one process."""
        return table in self._separate and self._separate[table].is_dense

    def scalars(self, table: int) -> Sequence[SupportsFloat]:
        """Those of users' edits to the table's gradient."""
        return self._separate[table].scalars if table in self._separate else ()

    def known_norm(self, table: int) -> float:
        """Over all ranks, for code that only some of them run."""
        if not self.is_incomplete(table):
            if self.is_zeroed(table):
                return 0.0
            if table in self._separate and (whole := self._separate[table].whole) is not None:
                values = whole.coalesce().values() if whole.is_sparse else whole
                return float(torch.linalg.vector_norm(values.detach(), dtype=wide(values.dtype)))
            if table in self.agreed_norms:
                return self.agreed_norms[table]
        raise RuntimeError(
            "Under `placement`, a model's hook cannot take or clip the norm of the gradient of"
            f" '{self._store.specs[table].name}' while batches accumulate or after clipping or another change, since"
            " that needs ranks that do not run the model. Do it first in `configure_gradient_clipping`, or take the"
            " norm in a Trainer callback, which every rank runs."
        )

    def of(self, table: int) -> ShardGradient:
        """For a table whose gradient exists."""
        self._split()
        own = self._separate_one(table)
        own.is_dense |= table in self.outgoing.dense
        return own

    @torch.no_grad()
    def continue_from(self, table: int, earlier: ShardGradient) -> None:
        """Take this rank's part of the table's gradient from the group that had it before."""
        store, own, (rows, values) = self._store, self.of(table), earlier.own()
        if rows is None:
            own.every_row().copy_(values)
        else:
            own.add(rows.to(store.device), values.to(store.device, store.dtype))
        own.is_dense, own.was_zeroed = earlier.is_dense, earlier.is_zeroed
        self._arrived.add(table)

    def holds(self, own: ShardGradient) -> bool:
        return own is self._separate.get(own.table)

    def assign(self, table: int, whole: Tensor) -> None:
        self._split()
        if table in self._arrived and self._separate[table].whole is None:  # else some ranks would keep their share
            self._store.control.barrier(Point.WHOLE_GRADIENT.of(repr(self._store.specs[table].name)))
        self.clear([table])
        self.keep_whole(table, whole)

    def keep_whole(self, table: int, whole: Tensor) -> None:
        """As under DDP, this rank has a whole gradient of its own, which the exchange averages."""
        own = self.of(table)
        own.whole, own.was_zeroed = whole, False
        own.is_dense |= not whole.is_sparse
        self._arrived.add(table)

    def take_back_whole(self, table: int) -> Tensor | None:
        """The whole gradient, if this rank has that and nothing else. The table then has none."""
        if not self.is_whole(table) or self.outgoing.has(table):
            return None
        self._arrived.discard(table)
        own = self._separate[table]
        whole, own.whole = own.whole, None
        return whole

    def catch_up(self, table: int) -> None:
        """Before a use of the table's gradient, bring in what has accumulated on the ranks. Every rank calls it."""
        if self.is_incomplete(table) and self.exchange_early is not None:
            self.exchange_early()

    def mark_zeroed(self, table: int) -> None:
        """The table's own gradient is about to be zeroed in place."""
        if not self.at_batch_end:
            has_dense_part = table in self.outgoing.dense
            self.outgoing.drop([table])
            if has_dense_part or table not in self._arrived:  # The others must learn of a gradient, and its layout.
                no_ids = torch.empty(0, dtype=torch.int64)
                self.outgoing.add_rows(table, no_ids, self._store.no_rows, 1, has_dense_part or self.is_dense(table))

    def resolve_scorings(self, table: int) -> None:
        """Turn scorings into ordinary sums, because they pile up or the rows will change. Every rank calls it."""
        store, spec, rank = self._store, self._store.specs[table], self._store.control.rank
        with store.control.together():
            grad = torch.zeros(spec.rows_of(rank), store.width, dtype=store.dtype, device=store.device)
            scoring.deliver(store, table, self.outgoing.take_scorings(table), grad)
            ids = spec.row_map.ids(rank, torch.arange(len(grad), device=grad.device))
            self.outgoing.add_rows(table, ids, grad, 1, is_dense=True)
            self.outgoing.coalesce()

    def _split(self) -> None:
        """Add each table's part of the joined sum to its own gradient.

        On a GPU this waits for the device, unless each of those has every row already, as an output layer's does.
        """
        if self._joined is None:
            return
        if self._errors.is_asynchronous and self._add_to_full_shards(self._joined):
            self._joined = None
            return
        store = self._store
        addresses, values, tables, _ = self._joined
        places = store.addresses.tables(addresses) + 1  # 0 for a hole
        holes, *counts = self._errors.read(torch.bincount(places, minlength=1 + len(store.specs)))
        self._joined = None
        if max(counts) < len(addresses):
            order = places.argsort(stable=True)[holes:]
            addresses, values = addresses[order], values[order]
        parts = list(zip(addresses.split(counts), values.split(counts)))
        for table in tables:
            own_addresses, own_values = parts[table]
            rows = store.addresses.rows(table, own_addresses).to(store.device)
            self._separate_one(table).add(rows, own_values.to(store.device, store.dtype))

    def _add_to_full_shards(self, sums: RowSums) -> bool:
        """Without counting each table's entries: the others add zero, each to another row. Returns whether it could."""
        store = self._store
        if store.device != self._device:
            return False
        if not all(table in self._separate and self._separate[table].has_every_row for table in sums.tables):
            return False
        tables, places = store.addresses.tables(sums.addresses), torch.arange(len(sums.addresses), device=self._device)
        for table in sums.tables:
            self._separate[table].was_zeroed = False  # also on a rank that owns no row
            if height := store.specs[table].rows_of(store.control.rank):
                is_own = tables == table
                rows = torch.where(is_own, store.addresses.rows(table, sums.addresses), places % height)
                self._separate[table].add(rows, sums.values.where(is_own[:, None], 0).to(store.dtype))
        return True

    def _separate_one(self, table: int) -> ShardGradient:
        if table not in self._separate:
            self._separate[table] = ShardGradient(self._store, table, is_dense=not self._is_sparse)
        return self._separate[table]
