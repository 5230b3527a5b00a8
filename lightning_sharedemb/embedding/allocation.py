"""Give a group of tables its store, and each shard its first values."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.distributed.mapping import round_up
from lightning_sharedemb.distributed.points import Point
from lightning_sharedemb.distributed.transport import RowMemory, RowSums, Transport
from lightning_sharedemb.embedding.errors import DeviceErrors
from lightning_sharedemb.embedding.group import TableGroup
from lightning_sharedemb.embedding.initializer import Initializer, block_rows
from lightning_sharedemb.embedding.store import RowStore
from lightning_sharedemb.embedding.table import Seat, Table, Values
from lightning_sharedemb.kernels import buffers


class Origin(NamedTuple):
    """Where one rank would get a table's rows from."""

    rank: int
    has_shard: bool
    has_values: bool
    values_on_every_rank: bool
    seed: int | None


def agree_on_origins(transport: Transport, sources: dict[Table, int]) -> dict[Table, Origin]:
    """Each table's origin, as the rank in ``sources`` has it. Every rank calls it."""
    control = transport.control
    found = control.gather(Point.FIRST_VALUES, [_origin(table, control.rank) for table in sources])
    chosen = {}
    for (table, source), origins in zip(sources.items(), zip(*found)):
        origin = chosen[table] = origins[source]
        alike = all(other.has_values == origin.has_values for other in origins)
        if len({other.has_shard for other in origins}) > 1 or not (alike or origin.has_values):
            raise RuntimeError(f"Only some ranks replaced the weight of '{table.name}'. Assign it on every rank.")
    return chosen


def kept_stores(dtypes: dict[Table, torch.dtype], transport: Transport) -> dict[Table, int]:
    """For the tables whose rows can stay in the store of an earlier run, a number for that store.

    Tables that fill less than half of one move out, so that the memory of those that were dropped is freed.
    """
    by_store: dict[RowStore, list[Table]] = {}
    for table, dtype in dtypes.items():
        if table.seat is not None and table.seat.group.store.suits(transport, dtype):
            by_store.setdefault(table.seat.group.store, []).append(table)
    kept = {}
    for number, (store, tables) in enumerate(by_store.items()):
        if 2 * round_up(sum(table.row_map.height for table in tables), buffers.CACHE_LINE) >= store.stride:
            kept.update(dict.fromkeys(tables, number))
    return kept


def movable_values(table: Table, transport: Transport, dtype: torch.dtype) -> Tensor | None:
    """On a lone rank, the table's own tensor if it lies where the store will, which then takes its place."""
    values = table.first_values
    if not transport.is_local or not isinstance(values, Values) or values.on_every_rank:
        return None
    tensor = values.tensor
    in_place = tensor.device == transport.device == transport.storage_device
    return tensor if in_place and tensor.dtype == dtype and tensor.is_contiguous() else None


def make_group(
    tables: Sequence[Table], dtype: torch.dtype, kept: bool, transport: Transport, errors: DeviceErrors
) -> TableGroup:
    """In a new store, or in the one that all the tables have ``kept``. Every rank calls it."""
    if kept:
        store = tables[0].seated().group.store
        return TableGroup(store, {table: table.seated().start for table in tables}, transport, errors)
    *starts, stride = accumulate((table.row_map.height for table in tables), initial=0)
    if len(tables) == 1 and (values := movable_values(tables[0], transport, dtype)) is not None:
        buffers.collapse(values)
        memory = RowMemory(values, values)
    else:
        stride = stride if transport.is_local else round_up(stride, buffers.CACHE_LINE)  # no two ranks share a line
        memory = transport.allocate(stride, tables[0].width, dtype)
    return TableGroup(RowStore(memory, transport), dict(zip(tables, starts)), transport, errors)


def fill(group: TableGroup, origins: dict[Table, Origin]) -> None:
    """Shard the tables one by one, so that each frees its whole values before the next. Every rank calls it."""
    for number, table in enumerate(group.tables):
        seat, origin, first_values = group.seat(number), origins[table], table.first_values
        if origin.values_on_every_rank or (origin.has_values and group.control.size == 1):
            assert isinstance(first_values, Values)
            _copy(seat.shard, table.share_of(first_values.tensor))
        elif origin.has_values:
            _scatter_values(table, seat, origin.rank)
        elif origin.has_shard:
            _copy(seat.shard, table.rows)
        else:
            assert isinstance(first_values, Initializer) and origin.seed is not None
            _initialize(table, seat, replace(first_values, seed=origin.seed))
        group.control.barrier(Point.FIRST_VALUES.of(repr(table.name)))
        table.become_sharded(seat, movable_values(table, group.transport, group.store.dtype))


def _origin(table: Table, rank: int) -> Origin:
    first_values, has_shard = table.first_values, table.seat is not None
    if isinstance(first_values, Values):
        return Origin(rank, has_shard, True, first_values.on_every_rank, None)
    return Origin(rank, has_shard, False, False, first_values.seed if first_values else None)


def _copy(shard: Tensor, rows: Tensor) -> None:
    if type(rows) is not Tensor or shard.data_ptr() != rows.data_ptr():
        buffers.copy_rows(shard, rows)


def _initialize(table: Table, seat: Seat, initializer: Initializer) -> None:
    """Ranks take turns at the blocks, so the work is shared and the result does not depend on their number."""
    rank, size = table.control.rank, table.control.size
    for turn in range(0, len(initializer.starts), size):
        own = initializer.starts[turn : turn + size][rank : rank + 1]
        _scatter(table, seat, {start: initializer.block(start) for start in own})
    initializer.overlay(seat.shard, table.row_map, rank)


def _scatter_values(table: Table, seat: Seat, source: int) -> None:
    step, values = 4 * block_rows(table.width), table.first_values
    for start in range(0, table.count, step):
        blocks = {}
        if table.control.rank == source and isinstance(values, Values):
            blocks[start] = values.tensor[start : start + step]
        _scatter(table, seat, blocks)


def _scatter(table: Table, seat: Seat, blocks: dict[int, Tensor]) -> None:
    """Write consecutive rows, keyed by their first id, into their owners' shards."""
    transport, row_map, shard = seat.group.transport, table.row_map, seat.shard
    outgoing = []
    for start, block in blocks.items():
        rows = row_map.rows(torch.arange(start, start + len(block), device=transport.device))
        rows_by_owner = [row_map.share(owner, rows, start) for owner in table.control.everyone]
        counts = [len(some) for some in rows_by_owner]
        values = transport.outbox(block.shape, shard.dtype)
        for owner, target in enumerate(values.split(counts)):
            target.copy_(row_map.share(owner, block, start))
        outgoing.append(RowSums(torch.cat(rows_by_owner), values, frozenset(), counts))
    where = Point.FIRST_VALUES.of(repr(table.name))
    received, _ = transport.deliver(where, {0: outgoing}, None)
    for part in received.get(0, ()):
        shard.index_copy_(0, part.addresses.to(shard.device), part.values.to(shard.device))
    table.control.barrier(where)
    transport.recycle()
