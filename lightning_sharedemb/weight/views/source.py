"""What a view can stand for: a table's rows, or other values that are spread over the ranks as those are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.precision import Precision
from lightning_sharedemb.table import max_norm, whole
from lightning_sharedemb.table.features import Feature, Input
from lightning_sharedemb.table.lookup import look_up_one
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.sharded import Sharded, SparseRows
from lightning_sharedemb.weight.views.geometry import Ids, as_tensor, own_slice, rows_at


class RowSource(ABC):
    """Values of some ``shape`` that belong to a ``table``, and change when it is stepped."""

    def __init__(self, table: Table, shape: tuple[int, ...], key: Hashable) -> None:
        self.table = table
        self.shape = shape
        self.key = key
        """It tells the sources of one table apart."""

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """That in which the values are stored."""

    @property
    def precision(self) -> Precision | None:
        return None

    @abstractmethod
    def rows(self, ids: Ids, dtype: torch.dtype, device: torch.device) -> Tensor:
        """At least one. They may be the very memory of a shard. No other rank has to make the same call."""

    def in_place(self, is_lent: bool = False) -> Tensor | None:
        """All rows, if this rank has their memory. One that ``is_lent`` goes to code that is not ours."""
        return None

    @property
    def is_settled(self) -> bool:
        """Whether its values stay as they are until the table counts a change."""
        return True

    @abstractmethod
    def blocks(self) -> Sharded | SparseRows | None:
        """For a checkpoint, unless an ordinary copy must do. Every rank calls it."""

    @property
    def takes_whole(self) -> bool:
        """Whether a write goes through :meth:`replace`, and not through :meth:`changing`."""
        return False

    def replace(self, values: Tensor) -> None:
        """Every rank calls it, with all rows."""
        raise NotImplementedError

    def changing(self, change: str) -> AbstractContextManager[Tensor]:
        """As ``Table.changing``. The shard is a matrix."""
        raise NotImplementedError


class TableRows(RowSource):
    """The weight of a table that has a row for each id."""

    def __init__(self, table: Table) -> None:
        super().__init__(table, (table.count, table.width), "weight")

    @property
    @override
    def dtype(self) -> torch.dtype:
        return self.table.store.no_rows.dtype

    @property
    @override
    def precision(self) -> Precision | None:
        return self.table.precision

    @override
    def rows(self, ids: Ids, dtype: torch.dtype, device: torch.device) -> Tensor:
        table = self.table
        if table.first_values is not None:
            return rows_at(table.whole_first_values(), ids).to(device, dtype)
        pending = max_norm.seen_alone(table)
        if pending is None:
            max_norm.apply_before_use(table)
        read_dtype = dtype if pending is None else table.store.dtype
        if (own := own_slice(table.local_rows, ids)) is not None:
            rows = table.rows[own].to(device, read_dtype)
        elif isinstance(ids, range) and (memory := self.in_place()) is not None:
            rows = rows_at(memory, ids).to(device, read_dtype)
        else:
            rows = look_up_one(Feature(table, read_dtype), Input(as_tensor(ids, device)))
        return rows if pending is None else pending.shrunk(rows, as_tensor(ids, device)).to(dtype)

    @override
    def in_place(self, is_lent: bool = False) -> Tensor | None:
        table = self.table
        if table.first_values is not None or max_norm.seen_alone(table):
            return None
        max_norm.apply_before_use(table)
        table.control.refuse_fork(Point.LOOKUP)
        return table.group.transport.read(lambda: table.store.whole(table.number, is_lent))

    @property
    @override
    def is_settled(self) -> bool:
        return self.table.first_values is None and self.table.renormalized is None

    @override
    def blocks(self) -> Sharded:
        return whole.blocks(self.table, Point.CHECKPOINT, "weight")

    @property
    @override
    def takes_whole(self) -> bool:
        """While a run is set up, the table has no shards."""
        return self.table.first_values is not None

    @override
    def replace(self, values: Tensor) -> None:
        self.table.start_from_whole(values)

    @override
    def changing(self, change: str) -> AbstractContextManager[Tensor]:
        return self.table.changing(change)


class CopiedRows(RowSource):
    """Values of one moment, whose rows come and go with the table's keys. They are read whole, and only once.

    A write gives them all to ``write``, provided that the table has not changed in another way since that moment.
    """

    def __init__(self, table: Table, name: str, values: Sharded | Tensor, write: Callable[[Tensor], None]) -> None:
        self._value = None if isinstance(values, Tensor) else values
        self._copy = values if isinstance(values, Tensor) else None
        self._like = values if isinstance(values, Tensor) else values.local[:0].clone()
        count = len(values) if isinstance(values, Tensor) else values.row_count()
        super().__init__(table, (count, *self._like.shape[1:]), object())
        self.version = table.version
        self._name = name
        self._write = write

    @property
    @override
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    @override
    def rows(self, ids: Ids, dtype: torch.dtype, device: torch.device) -> Tensor:
        return rows_at(self.in_place(), ids).to(device, dtype)

    @override
    def in_place(self, is_lent: bool = False) -> Tensor:
        if self._copy is None:
            assert self._value is not None
            self._refuse_if_old("its old values cannot be read any more. To keep them, clone the tensor at once")
            self._copy = self._value.whole()
        return torch.from_dlpack(self._copy) if is_lent else self._copy

    @override
    def blocks(self) -> Sharded | None:
        return self._value if self.version == self.table.version else None

    @property
    @override
    def takes_whole(self) -> bool:
        return True

    @override
    def replace(self, values: Tensor) -> None:
        self._refuse_if_old("a write to it would be lost. Take it again, or write to a clone for `load_state_dict`")
        copy = self.in_place()
        values = values.expand(self.shape) if values.dim() <= len(self.shape) else values.view(self.shape)
        self._write(values.to(copy))
        with torch.inference_mode():
            copy.copy_(values)
        self.version = self.table.version

    def _refuse_if_old(self, consequence: str) -> None:
        if self.version != self.table.version:
            raise RuntimeError(
                f"'{self.table.name}' has changed since this `{self._name}` was taken, so {consequence}."
            )
