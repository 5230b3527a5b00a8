"""A frozen description of a run. Making one takes no process, device or memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from typing_extensions import override

from lightning_sharedemb.base.memory import format_bytes
from lightning_sharedemb.ranks.placement import Placement
from lightning_sharedemb.store.fixed import FixedStore
from lightning_sharedemb.store.keyed.store import KeyedSpec, KeyedStore
from lightning_sharedemb.store.spec import TableSpec
from lightning_sharedemb.store.store import Store
from lightning_sharedemb.transport.row_map import RowMap

_LARGE_TABLE = 500_000
"""From this many numbers on, a step on every row takes a millisecond or more."""


class UpdatePlan(NamedTuple):
    """Who steps an embedding, and how."""

    how: str
    """The optimizer's class, and for a table the kind of its update."""
    model: str | None
    """Whose optimizer it is, or ``None`` for a table's own."""
    state_per_row: int = 0
    is_fused: bool = True
    """Whether a kernel has the optimizer's formula."""
    is_dense: bool = False
    """Whether each step has the result of a dense gradient. That of a frozen table does not."""


@dataclass(frozen=True)
class TablePlan:
    """One embedding. It is sharded if it has a ``row_map``, and else replicated for the reason ``why_whole``."""

    name: str
    count: int
    width: int
    dtype: torch.dtype
    models: tuple[str, ...]
    sparse: bool = True
    plain: bool = False
    row_map: RowMap | None = None
    why_whole: str | None = None
    update: UpdatePlan | None = None
    kept_in: int | None = None
    """A number for the store of an earlier run, if its rows stay there."""
    is_keyed: bool = False
    storage_dtype: torch.dtype | None = None

    def sharded(self, spec: TableSpec, kept_in: int | None) -> Self:
        is_keyed = isinstance(spec, KeyedSpec)
        return replace(self, row_map=spec.row_map, storage_dtype=spec.storage_dtype, is_keyed=is_keyed, kept_in=kept_in)

    @property
    def store(self) -> type[Store]:
        """Where its rows live. This is the only place that chooses."""
        return KeyedStore if self.is_keyed else FixedStore

    @property
    def has_own_optimizer(self) -> bool:
        return self.update is not None and self.update.model is None

    @property
    def bytes_per_row(self) -> int:
        return self.width * (self.storage_dtype or self.dtype).itemsize

    @property
    def has_dense_gradient(self) -> bool:
        """Whether each step builds one. A kernel needs none."""
        if self.update is None or self.row_map is None:
            return self.update is not None and not self.sparse
        return not self.update.is_fused and (self.update.is_dense or not self.sparse)

    @property
    def could_be_lazy(self) -> bool:
        """Whether ``sparse=True`` would spare its fused update the rows that are not in use."""
        return self.sparse and self.update is not None and self.update.is_dense and self.update.is_fused

    @property
    def steps_in_a_copy(self) -> bool:
        """Whether its optimizer's own step needs all of a 16-bit shard in ``dtype``."""
        return (
            self.storage_dtype is not None and self.update is not None and not (self.update.is_fused or self.is_keyed)
        )

    def copy_bytes(self, rank: int) -> int:
        return self._rows(rank) * self.width * self.dtype.itemsize if self.steps_in_a_copy else 0

    def row_bytes(self, rank: int) -> int:
        return self._rows(rank) * self.bytes_per_row

    def training_bytes(self, rank: int) -> int:
        """The optimizer's state, and the gradient if that is dense."""
        if self.update is None:
            return 0
        numbers = self.update.state_per_row + (self.width if self.has_dense_gradient else 0)
        return self._rows(rank) * numbers * self.dtype.itemsize

    def _rows(self, rank: int) -> int:
        return self.count if self.row_map is None else len(self.row_map.ids_of(rank))


@dataclass(frozen=True)
class Plan:
    """The models and their ranks, the tables and their groups, and who steps what. It prints as the summary."""

    placement: Placement
    transport: str
    tables: tuple[TablePlan, ...]
    groups: tuple[tuple[TablePlan, ...], ...]

    def first_rank(self, table: TablePlan) -> int:
        """The rank whose first values count."""
        return self.placement.models[table.models[0]][0]

    def bytes_to_allocate(self, rank: int) -> int:
        sharded = [table for group in self.groups for table in group]
        rows = sum(table.row_bytes(rank) for table in sharded if table.kept_in is None)
        largest_copy = max((table.copy_bytes(rank) for table in sharded), default=0)
        return rows + sum(table.training_bytes(rank) for table in sharded) + largest_copy

    @override
    def __str__(self) -> str:
        ranks = "1 rank" if self.placement.size == 1 else f"{self.placement.size} ranks"
        lines = [f"Shared embeddings: {ranks}, {self.transport} transport"]
        if not self.tables:
            return f"{lines[0]}\n  no embeddings"
        rows = [("embedding", "size", "used by", "optimizer", "per rank", "layout"), *map(self._cells, self.tables)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        for group in self.groups:
            if len(group) > 1:
                lines.append(f"  {len(group)} tables, from {group[0].name} to {group[-1].name}, step as one group.")
        slow = [each.name for each in self.tables if each.could_be_lazy and each.count * each.width >= _LARGE_TABLE]
        if slow:
            names = slow[0] if len(slow) == 1 else f"{len(slow)} tables, from {slow[0]} to {slow[-1]}"
            lines += [
                f"  Each step moves every row of {names}, as it does in an nn.Embedding.",
                "  With sparse=True, a lazy step moves only the rows in use. That is faster, and gives other weights.",
            ]
        return "\n".join(lines)

    def _cells(self, table: TablePlan) -> tuple[str, ...]:
        used_by, optimizer = "the model", "-"
        if table.update is not None:
            optimizer = table.update.how
        if self.placement.is_joint:
            used_by = ", ".join(table.models)
        if table.has_own_optimizer:
            optimizer += ", its own"
        elif table.update is not None and self.placement.is_joint:
            optimizer += f" of {table.update.model}"
        rank = 0 if table.row_map is None else table.row_map.shift  # which holds the most rows
        size = format_bytes(table.row_bytes(rank) + table.training_bytes(rank))
        layout = "sharded" if table.row_map else f"replicated: {table.why_whole}"
        if table.storage_dtype is not None:
            layout += f", in {str(table.storage_dtype).removeprefix('torch.')}"
        if table.is_keyed:
            state = table.update.state_per_row * table.dtype.itemsize if table.update else 0
            size = f"{format_bytes(table.bytes_per_row + state)} a key"
            return table.name, f"keyed x {table.width}", used_by, optimizer, size, layout
        return table.name, f"{table.count:,} x {table.width}", used_by, optimizer, size, layout


def make_plan(placement: Placement, transport: str, tables: Sequence[TablePlan]) -> Plan:
    """Group the sharded tables that can share a store, a gradient and a kernel.

    Plain tables are kept apart from the others, because their store is freed when the run ends.
    """
    groups: dict[tuple[object, ...], list[TablePlan]] = {}
    for table in tables:
        if table.row_map is not None:
            how = table.update and table.update.how
            dtypes = table.dtype, table.storage_dtype
            key = table.width, dtypes, table.sparse, table.plain, table.kept_in, how, table.has_own_optimizer
            groups.setdefault((table.store, *key), []).append(table)
    return Plan(placement, transport, tuple(tables), tuple(map(tuple, groups.values())))
