"""A frozen description of a run. Making one takes no process, device or memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Self

import torch
from typing_extensions import override

from lightning_sharedemb.base.memory import format_bytes
from lightning_sharedemb.ranks.placement import Placement
from lightning_sharedemb.store.fixed import FixedStore
from lightning_sharedemb.store.host import HostStore
from lightning_sharedemb.store.keyed.device_store import DeviceKeyedStore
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
    has_state: bool = False
    """Whether the optimizer has its part of the state already, beside rows that are sharded."""


class Residence(Enum):
    """Where a sharded table lives in a run on GPUs."""

    GPU = auto()
    HOST = auto()
    """It does not fit the GPU."""
    SHARED_MEMORY = auto()
    """The transport needs it there."""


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
    residence: Residence | None = None
    cache_bytes: int = 0
    """Its part of the size of its group's cache."""

    def sharded(self, spec: TableSpec) -> Self:
        is_keyed = isinstance(spec, KeyedSpec)
        return replace(self, row_map=spec.row_map, storage_dtype=spec.storage_dtype, is_keyed=is_keyed)

    @property
    def store(self) -> type[Store]:
        """Where its rows live. This is the only place that chooses."""
        if self.is_keyed:
            return DeviceKeyedStore if self.residence is Residence.GPU else KeyedStore
        return HostStore if self.residence is Residence.HOST else FixedStore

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

    @property
    def steps_every_row(self) -> bool:
        """If so, it gains the most from a GPU's memory, and nothing from a cache."""
        return self.update is not None and (self.update.is_dense or not self.update.is_fused)

    @property
    def fullest_rank(self) -> int:
        return 0 if self.row_map is None else self.row_map.shift

    @property
    def most_bytes(self) -> int:
        """On the rank that holds the most rows."""
        return self.row_bytes(self.fullest_rank) + self.training_bytes(self.fullest_rank)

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
    gpu_bytes: int | None = None
    """What the tables may use of each rank's GPU."""

    @property
    def spare_bytes(self) -> int:
        """What the tables on a GPU leave of that, for caches and keyed tables."""
        on_gpu = [each for each in self.tables if each.residence is Residence.GPU]
        largest_copy = max((each.copy_bytes(each.fullest_rank) for each in on_gpu), default=0)
        return (self.gpu_bytes or 0) - sum(each.most_bytes for each in on_gpu) - largest_copy

    def first_rank(self, table: TablePlan) -> int:
        """The rank whose first values count."""
        return self.placement.models[table.models[0]][0]

    def bytes_to_allocate(self, rank: int, store: type[Store]) -> int:
        sharded = [table for group in self.groups for table in group if table.store is store]
        rows = sum(table.row_bytes(rank) for table in sharded if table.kept_in is None)
        largest_copy = max((table.copy_bytes(rank) for table in sharded), default=0)
        new = [table for table in sharded if table.kept_in is None or not (table.update and table.update.has_state)]
        return rows + sum(table.training_bytes(rank) for table in new) + largest_copy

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
        lines += self._on_memory()
        slow = [each.name for each in self.tables if each.could_be_lazy and each.count * each.width >= _LARGE_TABLE]
        if slow:
            names = slow[0] if len(slow) == 1 else f"{len(slow)} tables, from {slow[0]} to {slow[-1]}"
            lines += [
                f"  Each step moves every row of {names}, as it does in an nn.Embedding.",
                "  With sparse=True, a lazy step moves only the rows in use. That is faster, and gives other weights.",
            ]
        return "\n".join(lines)

    def _on_memory(self) -> list[str]:
        if self.gpu_bytes is None or not self.groups:
            return []
        lines = [f"  Tables may use {format_bytes(self.gpu_bytes)} of each rank's GPU. `device_memory` changes that."]
        if any(each.is_keyed for each in self.tables):
            left = self.spare_bytes - sum(each.cache_bytes for each in self.tables)
            lines.append(f"  Keyed tables move to host memory if they outgrow the {format_bytes(left)} that is left.")
        return lines

    def _cells(self, table: TablePlan) -> tuple[str, ...]:
        used_by, optimizer = "the model", "-"
        if table.update is not None:
            optimizer = table.update.how
        if self.placement.is_joint:
            used_by = ", ".join(table.models)
        if table.has_own_optimizer:
            optimizer += ", its own"
        elif table.update is not None and table.update.model and self.placement.is_joint:
            optimizer += f" of {table.update.model}"
        size = format_bytes(table.most_bytes)
        layout = "sharded" if table.row_map else f"replicated: {table.why_whole}"
        if table.storage_dtype is not None:
            layout += f", in {str(table.storage_dtype).removeprefix('torch.')}"
        if table.residence is not None:
            layout += f", {_where_and_why(table)}"
        if table.is_keyed:
            state = table.update.state_per_row * table.dtype.itemsize if table.update else 0
            size = f"{format_bytes(table.bytes_per_row + state)} a key"
            return table.name, f"keyed x {table.width}", used_by, optimizer, size, layout
        return table.name, f"{table.count:,} x {table.width}", used_by, optimizer, size, layout


def place_on_gpu(tables: Sequence[TablePlan], transport: str, gpu_bytes: int) -> list[TablePlan]:
    """Choose where each sharded table lives, if they may use ``gpu_bytes`` on each rank.

    The smallest get the GPU first, and before them those whose steps go through every row. The others share what is
    left for their caches, by size. Keyed tables start on the GPU, and keep half of that from the caches.
    """
    if transport == "shared_memory":
        return [replace(each, residence=Residence.SHARED_MEMORY) if each.row_map else each for each in tables]
    placed: dict[str, TablePlan] = {}
    on_host, held, largest_copy = [], 0, 0
    for table in sorted(tables, key=lambda each: (not each.steps_every_row, each.most_bytes)):
        if table.row_map is None:
            continue
        copy = max(largest_copy, table.copy_bytes(table.fullest_rank))
        if held + table.most_bytes + copy <= gpu_bytes:
            placed[table.name] = replace(table, residence=Residence.GPU)
            held, largest_copy = held + table.most_bytes, copy
        else:
            on_host.append(table)
    spare = (gpu_bytes - held - largest_copy) // (2 if any(each.is_keyed for each in tables) else 1)
    cached = {each.name: each.most_bytes for each in on_host if each.update and not each.steps_every_row}
    all_cached = max(1, sum(cached.values()))
    for each in on_host:
        cache_bytes = spare * cached.get(each.name, 0) // all_cached
        placed[each.name] = replace(each, residence=Residence.HOST, cache_bytes=cache_bytes)
    return [placed[each.name] if each.row_map else each for each in tables]


def make_plan(placement: Placement, transport: str, tables: Sequence[TablePlan], gpu_bytes: int | None = None) -> Plan:
    """Group the sharded tables that can share a store, a gradient and a kernel.

    Plain tables are kept apart from the others, because their store is freed when the run ends. Those in host memory
    come first, so that rows which leave a GPU make room for the others.
    """
    groups: dict[tuple[object, ...], list[TablePlan]] = {}
    for table in sorted(tables, key=lambda each: each.residence is not Residence.HOST):
        if table.row_map is not None:
            how = table.update and table.update.how
            dtypes = table.dtype, table.storage_dtype
            key = table.width, dtypes, table.sparse, table.plain, table.kept_in, how, table.has_own_optimizer
            groups.setdefault((table.store, *key), []).append(table)
    return Plan(placement, transport, tuple(tables), tuple(map(tuple, groups.values())), gpu_bytes)


def _where_and_why(table: TablePlan) -> str:
    if table.residence is Residence.GPU:
        return "on the GPU"
    if table.residence is Residence.SHARED_MEMORY:
        return "in host memory for its transport"
    if table.cache_bytes:
        return f"too large for the GPU: in host memory, with a cache of up to {format_bytes(table.cache_bytes)}"
    reason = ", since its steps take every row" if table.steps_every_row else ""
    return f"too large for the GPU: in host memory, with no cache{reason}"
