"""Give a group of tables its store, and each shard its first values."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store import fingerprint
from lightning_sharedemb.store.fixed import RowStore
from lightning_sharedemb.store.initializer import Initializer, block_rows
from lightning_sharedemb.store.precision import check_range
from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.table import Seat, Table, Values
from lightning_sharedemb.transport.mapping import round_up
from lightning_sharedemb.transport.transport import RowMemory, RowSums, Transport


class Origin(NamedTuple):
    """Where one rank would get a table's rows from."""

    rank: int
    has_shard: bool
    """Whether the table has kept its rows from an earlier run."""
    has_values: bool = False
    values_on_every_rank: bool = False
    seed: int | None = None
    """That of its initializer, if its rows are still to be drawn."""
    sample: int | None = None
    """A checksum of the values that every rank has passed."""


def agree_on_origins(transport: Transport, sources: dict[Table, int]) -> dict[Table, Origin]:
    """Each table's origin, as the rank in ``sources`` has it. Every rank calls it."""
    control = transport.control
    tables = list(sources)  # which ranks may have looked up since their last run
    max_norm.apply_pending(tables, control.combine(Point.FIRST_VALUES, max_norm.pending_among(tables)))
    found = control.gather(Point.FIRST_VALUES, [_origin(table, control.rank) for table in sources])
    chosen = {}
    for (table, source), origins in zip(sources.items(), zip(*found)):
        origin = origins[source]
        shards_agree = all(other.has_shard == origin.has_shard for other in origins)
        source_lacks_values = not origin.has_values and any(other.has_values for other in origins)
        if not shards_agree or source_lacks_values:
            raise RuntimeError(f"Only some ranks replaced the weight of '{table.name}'. Assign it on every rank.")
        if any(other.sample != origin.sample for other in origins):  # as for any other weight, one rank's count
            origin = origin._replace(values_on_every_rank=False)
        chosen[table] = origin
    return chosen


def agree_on_rounding(transport: Transport, sources: dict[Table, int]) -> None:
    """Give each 16-bit table the seed and the count that its rank in ``sources`` has. Every rank calls it."""
    precisions = {table.precision: source for table, source in sources.items() if table.precision}
    if precisions:
        found = transport.control.gather(Point.FIRST_VALUES, [(each.seed, each.updates) for each in precisions])
        for (precision, source), by_rank in zip(precisions.items(), zip(*found)):
            precision.continue_from(*by_rank[source])


def kept_stores(dtypes: dict[Table, torch.dtype], transport: Transport) -> dict[Table, int]:
    """For the tables whose rows can stay in the store of an earlier run, a number for that store.

    Tables that fill less than half of one move out, so that the memory of those that were dropped is freed.
    """
    by_store: dict[RowStore, list[Table]] = {}
    for table, dtype in dtypes.items():
        if table.seat is not None and table.seat.group.store.suits(transport, dtype, table.stored_as(dtype)):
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
    if in_place and tensor.dtype == table.stored_as(dtype) and tensor.is_contiguous():
        return tensor
    return None


def make_group(
    tables: Sequence[Table], dtype: torch.dtype, kept: bool, transport: Transport, errors: DeviceErrors
) -> TableGroup:
    """Group the tables in a new store, or in the one that they have all ``kept``. Every rank calls it."""
    if kept:
        store = tables[0].seated().group.store
        return TableGroup(store, {table: table.seated().start for table in tables}, transport, errors)
    *starts, stride = accumulate((table.row_map.height for table in tables), initial=0)
    values = movable_values(tables[0], transport, dtype) if len(tables) == 1 else None
    if values is not None:
        buffers.collapse(values)
        memory = RowMemory(values, values)
    else:
        if not transport.is_local:
            stride = round_up(stride, buffers.CACHE_LINE)  # no two ranks share a line
        memory = transport.allocate(stride, tables[0].width, tables[0].stored_as(dtype))
    return TableGroup(RowStore(memory, transport, dtype), dict(zip(tables, starts)), transport, errors)


def fill(group: TableGroup, origins: dict[Table, Origin]) -> None:
    """Shard the tables one by one, so that each frees its whole values before the next. Every rank calls it."""
    for number, table in enumerate(group.tables):
        seat = group.seat(number)
        origin = origins[table]
        first_values = table.first_values
        if origin.values_on_every_rank or (origin.has_values and group.control.size == 1):
            assert isinstance(first_values, Values)
            _copy(table, seat.shard, table.share_of(first_values.tensor))
        elif origin.has_values:
            _scatter_values(table, seat, origin.rank)
        elif origin.has_shard:
            _copy(table, seat.shard, table.rows)
        else:
            assert isinstance(first_values, Initializer) and origin.seed is not None
            storage_dtype = table.precision.dtype if table.precision else None
            _initialize(table, seat, replace(first_values, seed=origin.seed, storage_dtype=storage_dtype))
        group.control.barrier(Point.FIRST_VALUES.of(repr(table.name)))
        table.become_sharded(seat, movable_values(table, group.transport, group.store.dtype))


def _origin(table: Table, rank: int) -> Origin:
    first_values = table.first_values
    has_shard = table.seat is not None
    if isinstance(first_values, Values):
        values, on_every_rank = first_values
        sample = fingerprint.of_sample(values) if on_every_rank and type(values) is Tensor else None
        return Origin(rank, has_shard, has_values=True, values_on_every_rank=on_every_rank, sample=sample)
    if isinstance(first_values, Initializer):
        return Origin(rank, has_shard, seed=first_values.seed)
    return Origin(rank, has_shard)


def _copy(table: Table, shard: Tensor, rows: Tensor) -> None:
    if type(rows) is not Tensor or shard.data_ptr() != rows.data_ptr():
        _check_range(table, rows)
        buffers.copy_rows(shard, rows)


def _check_range(table: Table, rows: Tensor) -> None:
    if table.precision is not None:
        check_range(rows, table.precision.dtype, table.name)


def _initialize(table: Table, seat: Seat, initializer: Initializer) -> None:
    """Ranks take turns at the blocks, so the work is shared and the result does not depend on their number."""
    rank, size = table.control.rank, table.control.size
    starts = initializer.starts
    for turn in range(0, len(starts), size):
        blocks = {}
        if turn + rank < len(starts):
            start = starts[turn + rank]
            blocks[start] = initializer.block(start)
        _scatter(table, seat, blocks)
    initializer.overlay(seat.shard, table.row_map, rank)


def _scatter_values(table: Table, seat: Seat, source: int) -> None:
    step = 4 * block_rows(table.width)
    values = table.first_values
    for start in range(0, table.count, step):
        blocks = {}
        if table.control.rank == source and isinstance(values, Values):
            blocks[start] = values.tensor[start : start + step]
        _scatter(table, seat, blocks)


def _scatter(table: Table, seat: Seat, blocks: dict[int, Tensor]) -> None:
    """Write consecutive rows, keyed by their first id, into their owners' shards."""
    transport = seat.group.transport
    row_map = table.row_map
    shard = seat.shard
    outgoing = []
    for start, block in blocks.items():
        _check_range(table, block)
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
