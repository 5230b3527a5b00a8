"""The interface of a store. Nothing outside a store knows where its rows live."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels.arguments import Bags, Check, Formula, IdRange, Pooling, Rates, Reader, SplitRows
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.addresses import Addresses
from lightning_sharedemb.store.budget import Budget
from lightning_sharedemb.store.spec import TableSpec
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.sharded import ById, Purpose, Sharded
from lightning_sharedemb.transport.transport import Answer, Transport

_PLACE_BITS = 40


class StoredColumn(ABC):
    """Optimizer state that only its store can read."""

    shape: tuple[int, ...]

    @abstractmethod
    def blocks(self, point: Point, name: str) -> Sharded:
        """That of all ranks. One rank can take its ``whole`` alone."""

    @abstractmethod
    def writer(self, whole: Tensor) -> Callable[[], None]:
        """A function that gives this rank's rows their values in ``whole``, once the ranks have met for a write."""


Column = Tensor | StoredColumn
"""An entry of an optimizer's state that has a value for each of this rank's rows of a table."""


class TableUpdate(NamedTuple):
    """One table's part in an update."""

    table: int
    columns: tuple[Column, ...]
    """The same tuple in each step, until a column is replaced."""
    rates: Rates
    salt: int | None
    """For the stochastic rounding of 16-bit rows."""


class Rule(NamedTuple):
    """How to update some tables of a store, which stand in their order."""

    formula: Formula
    tables: Sequence[TableUpdate]
    record: Tensor
    """While it holds a report of bad input, the update does nothing."""
    overflow: Tensor
    """If the update takes a 16-bit row beyond their range, it gets a number that `Store.table_of` can tell from."""
    every_row: bool = False
    """Whether the rows that have no gradient step too, with one of zero. A keyed table's never do."""


class Store(ABC):
    """One rank's rows of some tables, with their optimizer state. The tables have one width, dtype and kind of update.

    A table is given by its number in ``specs``. Every rank makes its store at the same time. A store outlives its run,
    and serves lookups until a later run moves the rows.
    """

    reads_in_place = False
    """Whether it has :meth:`read`. If not, a lookup first copies each unique row with :meth:`read_into`.

    It may change between steps."""

    is_on_host = False
    """Whether its shards are in host memory under any transport."""

    grows = False
    """Whether its tables gain and lose rows."""

    needs_flush = False
    """Whether columns that are tensors may be read only after :meth:`flush`, and changed only in :meth:`editing`."""

    def __init__(
        self,
        specs: Sequence[TableSpec],
        transport: Transport,
        addresses: Addresses,
        device: torch.device,
        is_readable: bool,
    ) -> None:
        self.specs = specs
        self.transport = transport
        self.control = transport.control
        self.addresses = addresses
        self.device = device
        """That of shards and optimizer state. Lookups and gradients are on the transport's."""
        self.is_readable = is_readable
        """Whether this rank can read every owner's rows by itself. If not, the transport asks the owners."""
        self.width = specs[0].width
        self.dtype = specs[0].dtype
        self.no_rows = torch.empty(0, self.width, dtype=specs[0].storage_dtype or self.dtype, device=transport.device)
        """It is like what :meth:`read_into` fills."""
        self.no_addresses = torch.empty((0, *addresses.shape), dtype=torch.int64, device=transport.device)
        self.key = transport.serve(self)

    # From run to run

    @classmethod
    def device_under(cls, transport: Transport) -> torch.device:
        """The ``device`` that such a store gets."""
        return torch.device("cpu") if cls.is_on_host else transport.storage_device

    @classmethod
    @abstractmethod
    def allocate(cls, specs: Sequence[TableSpec], transport: Transport, rows: Tensor | None) -> Self:
        """A store whose rows are still to be set. On a lone rank, it may keep a lone table in that one's ``rows``."""

    def can_keep(self, specs: Sequence[TableSpec], transport: Transport) -> bool:
        """Whether some of its tables should stay in this memory for a later run."""
        return False

    def kept(self, tables: Sequence[int], specs: Sequence[TableSpec], transport: Transport) -> Self:
        """That run's store, for tables that :meth:`can_keep` has accepted."""
        raise NotImplementedError

    def open(self) -> None:  # noqa: B027
        """The rows are set, and the run begins."""

    def use_gpu(self, budget: Budget, cache_bytes: int) -> None:  # noqa: B027
        """From now on it may take memory out of the ``budget``. Each rank says when, between lookups and updates."""

    def close(self) -> None:  # noqa: B027
        """Give back what only training needs."""

    def flush(self) -> None:  # noqa: B027
        """Bring shards and columns up to date, if a GPU is working on them in host memory or has newer copies."""

    def take_hit_rate(self) -> float | None:
        """Of the rows that this rank's cache was asked for since the last call, if there were any."""
        return None

    def count_rows(self, table: int) -> int:
        """Those that this rank holds."""
        return self.specs[table].rows_of(self.control.rank)

    def count_held(self, addresses: Tensor) -> list[int]:
        """For each table, how many of some of this rank's addresses have a row. Holes have none."""
        return torch.bincount(self.addresses.tables(addresses) + 1, minlength=1 + len(self.specs))[1:].tolist()

    # Lookups

    @abstractmethod
    def read_into(self, out: Tensor, addresses: Tensor, counts: Sequence[int]) -> None:
        """Copy the rows as they are stored. Each rank has its count of the addresses, in the order of ``shares``.

        Unless the store is readable, all are this rank's.
        """

    def read(self, addresses: Tensor, bags: Bags | None) -> tuple[Tensor, Pooling | None]:
        """What :func:`read_rows` gives, for any owner's addresses, with repeats and padding."""
        raise NotImplementedError

    def reader(self, ranges: tuple[IdRange, ...], device: torch.device) -> Reader:
        """It gives the addresses of some ids on ``device``, and what :meth:`read` gives for them."""

        def look_up(ids: Tensor, check: Check) -> tuple[Tensor, Tensor]:
            addresses = self.addresses.locate(ids, ranges, check)
            return addresses, self.read(addresses, None)[0]

        return look_up

    # Updates

    @abstractmethod
    def column(self, table: int, shape: tuple[int, ...], fill: float) -> Column:
        """New optimizer state, with a value of that ``shape`` for each row."""

    @abstractmethod
    def adopt(self, table: int, name: str, values: Column, fill: float, saved_rows: int | None = None) -> Column:
        """The optimizer's state ``name`` as :meth:`update` needs it, from ``values`` for this rank's rows or for all.

        With ``saved_rows`` they lie in a file, which was saved when the table had so many. New rows get ``fill``.
        """

    def reserve(self, arrived: Iterable[Tensor]) -> None:  # noqa: B027
        """Gradients for these addresses have arrived. Take any memory for them now, while no weight has changed."""

    @abstractmethod
    def update(self, addresses: Tensor, sums: Tensor, rule: Rule) -> None:
        """Step this rank's rows at unique addresses, as ``kernels.update`` does."""

    def pass_step(self, table: int, record: Tensor) -> None:  # noqa: B027
        """The table's optimizer has stepped, and no rank had a gradient for it. ``record`` is as in a ``Rule``."""

    def table_of(self, address: int) -> int:
        """The table that an address in an update belongs to, which may count from :func:`first_place`."""
        if address >= first_place(0):
            return (address - first_place(0)) >> _PLACE_BITS
        return bisect_right(self.addresses.starts, address) - 1

    # Whole shards

    @abstractmethod
    def shard(self, table: int, owner: int) -> Tensor:
        """An owner's rows as they are stored, only to be read. Unless the store is readable, that is this rank.

        Other owners' rows may lie between them.
        """

    def whole(self, table: int, is_lent: bool = False) -> Tensor | None:
        """The very memory of all rows, in id order and only to be read, if this rank has that.

        If it ``is_lent`` to code that is not ours, and other ranks share it, the system refuses any write to it.
        """
        return None

    @abstractmethod
    def editing(self, table: int) -> AbstractContextManager[Tensor]:
        """This rank's shard, to be changed in the block, as its columns may be. :meth:`shard` shows that at once."""

    def blocks(self, table: int, point: Point, name: str = "") -> Sharded:
        """The whole table, which errors call by ``name`` besides its own."""
        control, spec = self.control, self.specs[table]
        shards = [self.shard(table, owner) for owner in control.everyone] if self.is_readable else None
        own = self.shard(table, control.rank) if shards is None else shards[control.rank]
        return ById(control, Purpose(point, spec.name, name), own, spec.row_map, shards)

    def ask(self, answer: Answer, questions: Sequence[Message]) -> list[Message]:
        """Each owner's answer to its question. As with a lookup, no other rank has to make the same call."""
        self.control.refuse_fork(Point.LOOKUP)
        return self.transport.ask_owners(self, answer, questions)


def first_place(table: int) -> int:
    """Where a table starts, if a store gives its update kernel the places of rows in memory instead of addresses."""
    return (1 << 60) + (table << _PLACE_BITS)


def read_rows(
    source: Tensor | SplitRows, index: Tensor, bags: Bags | None, dtype: torch.dtype
) -> tuple[Tensor, Pooling | None]:
    """Some rows of a matrix in ``dtype``, or with ``bags`` their sums and how each row went into those."""
    if bags is None:
        return kernels.gather(source, index, dtype=dtype), None
    return kernels.pool(source, index, bags, dtype)
