"""The numbers by which a lookup and a gradient refer to the rows of a store."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.base.streams import constant
from lightning_sharedemb.kernels.arguments import BagRange, Check, IdRange, Unique
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.store.spec import TableSpec


class Addresses(ABC):
    """Gives each id of a store's tables an *address*, which tells its owner, its table and its row.

    Negative ones stand for padding, and for holes among sums.
    """

    shape: tuple[int, ...]
    """That of one address, in int64."""
    starts: tuple[int, ...]
    """For each table, the ``start`` of its ``IdRange``."""
    count: int | None
    """How many this rank owns, if there is a limit."""

    def __init__(self, control: Control) -> None:
        self._rank, self._ranks = control.rank, control.size

    @abstractmethod
    def locate(self, ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
        """The addresses of a lookup's ids, in new memory. A bad id is reported to ``check``."""

    @abstractmethod
    def bound_bags(self, addresses: Tensor, offsets: Tensor, ranges: tuple[BagRange, ...], check: Check) -> Tensor:
        """As ``kernels.bound_bags``."""

    @abstractmethod
    def leading(self, addresses: Tensor) -> Tensor:
        """The first number of each, in a contiguous vector. It has the sign, and ``starts`` tell its table."""

    def unique(self, addresses: Tensor) -> Unique:
        """The unique ones, in the order of ``transport.shares``."""
        return kernels.unique(addresses, self._ranks, self._rank)

    @abstractmethod
    def of_ids(self, table: int, ids: Tensor) -> Tensor:
        """For ids that are known to be good."""

    @abstractmethod
    def ids(self, table: int, addresses: Tensor) -> Tensor:
        """The rows of a gradient with the table's shape that some of its addresses stand for."""

    @abstractmethod
    def of_rows(self, table: int, rows: Tensor) -> Tensor:
        """For rows of this rank's shard, as a gradient numbers them."""

    @abstractmethod
    def rows(self, table: int, addresses: Tensor) -> Tensor:
        """The inverse of :meth:`of_rows`."""

    def tables(self, addresses: Tensor) -> Tensor:
        """The table of each, or -1 for a hole."""
        starts = constant(self.starts, torch.int64, addresses.device)
        return torch.bucketize(self.leading(addresses), starts, right=True) - 1

    def pick(self, table: int, addresses: Tensor) -> tuple[Tensor, Tensor]:
        """A mask of those that belong to one table, and their :meth:`ids`."""
        is_own = self.tables(addresses) == table
        return is_own, self.ids(table, addresses[is_own])

    def without(self, addresses: Tensor, tables: Collection[int]) -> Tensor:
        """The addresses, with holes in place of those of some tables."""
        dropped = constant(tuple(n in tables for n in range(len(self.starts))), torch.bool, addresses.device)
        return addresses.masked_fill(dropped[self.tables(addresses)].view(-1, *[1] * len(self.shape)), -1)


class RowAddresses(Addresses):
    """An address is a row's number when the tables are laid end to end, each in the order of its ids.

    The ranks own the addresses in turn, so each table starts at one that belongs to the owner of its id 0.
    """

    shape = ()

    def __init__(self, specs: Sequence[TableSpec], starts: Sequence[int], control: Control) -> None:
        super().__init__(control)
        self.starts = tuple(starts)
        self.count = sum(spec.rows_of(control.rank) for spec in specs)
        self._row_maps = [spec.row_map for spec in specs]

    def first(self, table: int, owner: int) -> int:
        """The address of row 0 of an owner's shard."""
        return self.starts[table] + self._row_maps[table].ids_of(owner).start

    @override
    def locate(self, ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
        return kernels.locate(ids, ranges, check)

    @override
    def bound_bags(self, addresses: Tensor, offsets: Tensor, ranges: tuple[BagRange, ...], check: Check) -> Tensor:
        return kernels.bound_bags(addresses, offsets, ranges, check)

    @override
    def leading(self, addresses: Tensor) -> Tensor:
        return addresses

    @override
    def of_ids(self, table: int, ids: Tensor) -> Tensor:
        return ids + self.starts[table]

    @override
    def ids(self, table: int, addresses: Tensor) -> Tensor:
        return addresses - self.starts[table]

    @override
    def of_rows(self, table: int, rows: Tensor) -> Tensor:
        return rows * self._ranks + self.first(table, self._rank)

    @override
    def rows(self, table: int, addresses: Tensor) -> Tensor:
        return (addresses - self.starts[table]) // self._ranks
