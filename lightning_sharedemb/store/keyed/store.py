"""A keyed table as lookups and the step see it: a group of one, whose addresses are the keys themselves."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels.arguments import Unique
from lightning_sharedemb.kernels.reference import wide
from lightning_sharedemb.store.fixed import RowStore
from lightning_sharedemb.store.keyed.key_set import cannot_map
from lightning_sharedemb.store.keyed.shard import FirstValues, KeyedShard
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.gradient import GroupGradient
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.shard_gradient import TableGradient
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.transport import RowMemory, RowSums, Transport
from lightning_sharedemb.weight.gradient_view import GradientView

if TYPE_CHECKING:
    from lightning_sharedemb.table.keyed.table import KeyedTable


class KeyedMemory(RowMemory):
    """The shards of a keyed table that this rank can read, in host memory. ``own`` only tells where their rows go."""

    def __init__(
        self, shards: dict[int, KeyedShard], first_values: FirstValues, transport: Transport, name: str
    ) -> None:
        rows = shards[transport.control.rank].rows
        super().__init__(torch.empty(0, rows.shape[1], dtype=rows.dtype, device=transport.device))
        self.shards = shards
        self.first_values = first_values
        self._name = name
        self._ranks = transport.control.size

    @property
    @override
    def is_readable(self) -> bool:
        return len(self.shards) == self._ranks

    @override
    def part(self, owner: int) -> Any:
        return self.shards[owner]

    @override
    def read_own(self, rank: int, addresses: Tensor) -> Tensor:
        counts = [0] * self._ranks
        counts[rank] = len(addresses)
        return self.read(addresses, counts)

    @override
    def read(self, addresses: Tensor, counts: Sequence[int]) -> Tensor:
        keys = addresses.cpu().numpy()
        out = buffers.empty((len(keys), self.own.shape[1]), self.own.dtype, "cpu")
        try:
            for owner, (start, stop) in enumerate(pairwise(accumulate(counts, initial=0))):
                if start < stop:
                    self.shards[owner].read(out[start:stop], keys[start:stop], self.first_values)
        except MemoryError as error:
            raise cannot_map(self._name) from error
        return out.to(addresses.device)


class KeyedGroup(TableGroup):
    """The group of one keyed table. Its addresses are the keys, so no address stands for padding or a hole."""

    is_keyed = True

    def __init__(self, table: "KeyedTable", memory: KeyedMemory, transport: Transport, errors: DeviceErrors) -> None:
        super().__init__(RowStore(memory, transport, table.dtype), {table: 0}, transport, errors)
        self.memory = memory
        self.shard = memory.shards[transport.control.rank]

    @override
    def open(self, is_training: Callable[[], bool], at_batch_end: bool) -> None:
        self.gradient = KeyedGradient(self, is_training, at_batch_end)

    @override
    def device_for(self, ids: Tensor) -> torch.device:
        if self.gradient is None and self.memory.is_readable:
            return ids.device
        return self.device

    @override
    def unique(self, addresses: Tensor) -> Unique:
        found = kernels.on_keys().unique(addresses.cpu().numpy(), self.control.size)
        return Unique(*[torch.from_numpy(part).to(addresses.device) for part in found])


class KeyedGradient(GroupGradient):
    """A keyed table's gradient. It stays one sum for each key, which users may measure, scale, clamp and clear."""

    def __init__(self, group: KeyedGroup, is_wanted: Callable[[], bool], at_batch_end: bool) -> None:
        super().__init__(group, is_wanted, at_batch_end)
        self._shown: _KeyedTableGradient | None = None

    def sums(self) -> tuple[Tensor, Tensor]:
        """The unique keys that have arrived here, and their gradients."""
        if self._joined is not None:
            return self._joined.addresses, self._joined.values
        own = self._group.store.memory.own
        return own.new_empty(0, dtype=torch.int64), own.new_empty(own.shape, dtype=wide(self._group.store.dtype))

    @override
    def get(self, table: int, like: Callable[[], Tensor]) -> Tensor | None:
        if not self.exists(table):
            return None
        if self._shown is None:
            self._shown = _KeyedTableGradient(self._table(table), self)
        return GradientView.of(self._shown, like())

    @override
    def set(self, table: int, value: Tensor | None) -> None:
        if value is None:
            self.clear([table])
        elif not (isinstance(value, GradientView) and self.holds(value.gradient)):
            refuse_gradient(self._table(table), "assigned")

    @override
    def clear(self, tables: Collection[int]) -> None:
        super().clear(tables)
        self._shown = None

    @override
    def holds(self, gradient: TableGradient) -> bool:
        return gradient is self._shown

    @override
    def note_zeroed(self, table: int) -> None:
        """As in torch, a sparse gradient that is zeroed has no rows, and still counts as a step."""
        super().note_zeroed(table)
        keys, values = self.sums()
        keys, values = keys[:0], values[:0]
        if self._joined is not None:
            self._joined = RowSums(keys, values, self._joined.tables)
        elif not self.at_batch_end:  # the other ranks have yet to learn of it
            self.outgoing.add_rows(table, keys, values, 1, is_dense=False)

    @override
    def add(self, received: Sequence[RowSums]) -> None:
        """It takes the memory for new keys now, while a failure still leaves every weight as it was."""
        super().add(received)
        keys, _ = self.sums()
        table: Any = self._table(0)  # a KeyedTable, whose module imports this one
        table.reserve(len(keys))

    @override
    def squared_norms(self) -> Tensor:
        return kernels.squared_norms(None, self.sums()[1])


class _KeyedTableGradient(TableGradient):
    """The sums of a :class:`KeyedGradient`, in the form that a ``weight.grad`` works on. It cannot be gathered."""

    def __init__(self, table: Table, gradient: KeyedGradient) -> None:
        super().__init__(table)
        self._gradient = gradient

    @override
    def values(self) -> Tensor:
        values = self._gradient.sums()[1]
        return values if self._gradient.holds(self) else values[:0]

    @override
    def gather(self, like: Tensor, into: Tensor | None = None) -> NoReturn:
        refuse_gradient(self.table, "read")


def refuse_gradient(table: Table, use: str) -> NoReturn:
    raise RuntimeError(
        f"'{table.name}' is keyed, so its gradient is no tensor, and cannot be {use}. You can take its norm, scale it,"
        " clamp it and clear it. For anything else, put a hook on the rows that a lookup returns."
    )
