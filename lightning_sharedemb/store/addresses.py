"""The numbers by which a lookup and a gradient refer to the rows of a store."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.base.streams import constant
from lightning_sharedemb.kernels.arguments import Check, IdRange, Unique
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.store.spec import TableSpec


class Addresses(ABC):
    """Gives each id of a store's tables an int64 *address*, which tells its owner, its table and its row."""

    has_holes: bool
    """Whether negative addresses are free to stand for padding, and for holes among sums."""
    starts: tuple[int, ...]
    """For each table, the ``start`` of its ``IdRange``."""

    @abstractmethod
    def locate(self, ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
        """The addresses of a lookup's ids, in new memory. A bad id is reported to ``check``."""

    @abstractmethod
    def unique(self, addresses: Tensor) -> Unique:
        """The unique ones, in the order of ``transport.shares``."""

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

    @abstractmethod
    def tables(self, addresses: Tensor) -> Tensor:
        """The table of each, or -1 for a hole."""

    def without(self, addresses: Tensor, tables: Collection[int]) -> Tensor:
        """The addresses, with holes in place of those of some tables."""
        dropped = constant(tuple(n in tables for n in range(len(self.starts))), torch.bool, addresses.device)
        return addresses.masked_fill(dropped[self.tables(addresses)], -1)


class RowAddresses(Addresses):
    """An address is a row's number when the tables are laid end to end, each in the order of its ids.

    The ranks own the addresses in turn, so each table starts at one that belongs to the owner of its id 0.
    """

    has_holes = True

    def __init__(self, specs: Sequence[TableSpec], starts: Sequence[int], control: Control) -> None:
        self.starts = tuple(starts)
        self._row_maps = [spec.row_map for spec in specs]
        self._rank, self._ranks = control.rank, control.size

    def first(self, table: int, owner: int) -> int:
        """The address of row 0 of an owner's shard."""
        return self.starts[table] + self._row_maps[table].ids_of(owner).start

    @override
    def locate(self, ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
        return kernels.locate(ids, ranges, check)

    @override
    def unique(self, addresses: Tensor) -> Unique:
        return kernels.unique(addresses, self._ranks, self._rank)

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

    @override
    def tables(self, addresses: Tensor) -> Tensor:
        return torch.bucketize(addresses, constant(self.starts, torch.int64, addresses.device), right=True) - 1
