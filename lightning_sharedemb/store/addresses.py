"""The numbers by which a lookup and a gradient refer to the rows of a store."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.base.buffers import constant
from lightning_sharedemb.kernels.arguments import Check, IdRange, Unique
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.store.spec import TableSpec


class Addresses(ABC):
    """Gives each id of a store's tables an int64 *address*, which tells its owner, its table and its row."""

    has_holes: bool
    """Whether negative addresses are free to stand for padding, and for holes among sums."""
    starts: tuple[int, ...]
    """For each table, the ``start`` of its ``IdRange``."""
    firsts: tuple[int, ...]
    """For each table, the address of row 0 of this rank's shard."""

    @abstractmethod
    def locate(self, ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
        """The addresses of a lookup's ids, in new memory. A bad id is reported to ``check``."""

    @abstractmethod
    def unique(self, addresses: Tensor) -> Unique:
        """The unique ones, grouped by owner."""

    @abstractmethod
    def of_ids(self, table: int, ids: Tensor) -> Tensor:
        """For ids that are known to be good."""

    @abstractmethod
    def ids(self, table: int, addresses: Tensor) -> Tensor:
        """The rows of a gradient with the table's shape that some of its addresses stand for."""

    @abstractmethod
    def tables(self, addresses: Tensor) -> Tensor:
        """The table of each, or -1 for a hole."""

    def without(self, addresses: Tensor, tables: Collection[int]) -> Tensor:
        """The addresses, with holes in place of those of some tables."""
        dropped = constant(tuple(n in tables for n in range(len(self.starts))), torch.bool, addresses.device)
        return addresses.masked_fill(dropped[self.tables(addresses)], -1)


class RowAddresses(Addresses):
    """Each rank has ``stride`` rows, and an address is a row's number when those of all ranks are laid end to end.

    A table's shard is a slice of them, which has the same start on every rank.
    """

    has_holes = True

    def __init__(self, specs: Sequence[TableSpec], starts: Sequence[int], stride: int, control: Control) -> None:
        self.starts = tuple(starts)
        self.firsts = tuple(control.rank * stride + start for start in starts)
        self.stride = stride
        self._row_maps = [spec.row_map for spec in specs]
        self._ranks = control.size

    @override
    def locate(self, ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
        return kernels.locate(ids, ranges, self._ranks, self.stride, check)

    @override
    def unique(self, addresses: Tensor) -> Unique:
        return kernels.unique(addresses, self._ranks, self.stride)

    @override
    def of_ids(self, table: int, ids: Tensor) -> Tensor:
        row_map = self._row_maps[table]
        return row_map.owners(ids) * self.stride + self.starts[table] + row_map.rows(ids)

    @override
    def ids(self, table: int, addresses: Tensor) -> Tensor:
        return self._row_maps[table].ids(addresses // self.stride, addresses % self.stride - self.starts[table])

    @override
    def tables(self, addresses: Tensor) -> Tensor:
        later_starts = constant(self.starts[1:], torch.int64, addresses.device)
        return torch.bucketize(addresses % self.stride, later_starts, right=True).masked_fill_(addresses < 0, -1)
