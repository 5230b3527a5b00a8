"""Tables that are looked up, exchanged and updated as one."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base.buffers import constant
from lightning_sharedemb.kernels.arguments import Unique
from lightning_sharedemb.store.fixed import RowStore
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.gradient import GroupGradient
from lightning_sharedemb.table.table import Seat, Table
from lightning_sharedemb.transport.transport import Transport


class TableGroup:
    """Tables of one width, dtype and update, as slices of one store. A lone table is a group of one.

    Once a lookup has turned ids into addresses, nothing tells its tables apart until the update, which has settings for
    each. A group lasts until the next run, but it has a gradient only during its own.
    """

    is_keyed = False

    def __init__(self, store: RowStore, starts: dict[Table, int], transport: Transport, errors: DeviceErrors) -> None:
        """``starts`` has each table's first row in the store."""
        self.store = store
        self.tables: Sequence[Table] = sorted(starts, key=starts.__getitem__)
        self.starts = tuple(sorted(starts.values()))
        self.first_addresses = tuple(store.first_address + start for start in self.starts)
        """Of each table's shard on this rank."""
        self.sparse = self.tables[0].sparse
        self.transport = transport
        self.control = transport.control
        self.device = transport.device
        self.errors = errors
        self.gradient: GroupGradient | None = None
        self.anchor = torch.empty(0, dtype=torch.float32, device=self.device, requires_grad=True)
        """The leaf of a lookup of several tables. Autograd would spend microseconds on each of their weights."""

    def seat(self, number: int) -> Seat:
        start, table = self.starts[number], self.tables[number]
        return Seat(self, number, start, self.store.shard(start, len(table.local_rows)))

    def open(self, is_training: Callable[[], bool], at_batch_end: bool) -> None:
        """Start to collect gradients, once every table has its rows."""
        self.store.open_to(self.device)
        self.gradient = GroupGradient(self, is_training, at_batch_end)

    def close(self) -> None:
        self.gradient = None
        self.tables = ()
        self.store.close()

    def device_for(self, ids: Tensor) -> torch.device:
        """Where a lookup runs. After a run, rows in host memory are read from wherever the ids are."""
        if self.gradient is None and self.store.device != self.device:
            return ids.device
        return self.device

    def unique(self, addresses: Tensor) -> Unique:
        return kernels.unique(addresses, self.control.size, self.store.stride)

    def addresses_of(self, number: int, ids: Tensor) -> Tensor:
        row_map = self.tables[number].row_map
        return row_map.owners(ids) * self.store.stride + self.starts[number] + row_map.rows(ids)

    def table_numbers(self, addresses: Tensor) -> Tensor:
        """The table of each address, of any owner. That of a hole is arbitrary."""
        later_starts = constant(self.starts[1:], torch.int64, addresses.device)
        return torch.bucketize(addresses % self.store.stride, later_starts, right=True)

    def without(self, addresses: Tensor, numbers: Collection[int]) -> Tensor:
        """The addresses, with holes in place of those of some tables."""
        dropped = constant(tuple(n in numbers for n in range(len(self.tables))), torch.bool, addresses.device)
        return addresses.masked_fill(dropped[self.table_numbers(addresses)], -1)
