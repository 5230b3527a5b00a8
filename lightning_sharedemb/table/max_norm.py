"""``max_norm`` on a sharded table. A lookup shrinks the rows that it returns, and their owners follow later."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.table.limit import Limit, Renormalized
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.tensors import gather


def record(table: Table, limit: Limit, ids: Tensor) -> None:
    """``ids`` are unique."""
    if table.renormalized is not None:
        ids = torch.cat([table.renormalized.ids.to(ids.device), ids]).unique()
    table.renormalized = Renormalized(limit, ids)
    if table.control.size == 1 and _is_between_runs(table):
        apply(table)


def seen_alone(table: Table) -> Renormalized | None:
    """After a run no meeting is sure to come. Until one does, a rank shrinks the rows that it reads by itself."""
    return table.renormalized if _is_between_runs(table) else None


def pending_among(tables: Sequence[Table]) -> set[int]:
    """The places of those whose owners have yet to follow this rank's lookups."""
    return {place for place, table in enumerate(tables) if table.renormalized is not None}


def apply_pending(tables: Sequence[Table], places: set[int]) -> None:
    """Every rank calls it, with what :func:`pending_among` has given on any of them."""
    for place in sorted(places):
        apply(tables[place])


def apply_all(control: Control, where: Where, tables: Sequence[Table]) -> None:
    """Meet, and shrink the rows that any rank has looked up."""
    apply_pending(tables, control.combine(where, pending_among(tables)))


def apply_together(table: Table, where: Where) -> None:
    """Before a use that every rank makes, at ``where``. After a run, only some of them may have looked rows up."""
    if not _is_between_runs(table):
        apply_before_use(table)
    elif table.control.agree(where, table.renormalized is not None)[0]:
        apply(table)


def apply_before_use(table: Table, limit: Limit | None = None) -> None:
    """Any use but a lookup with the same ``limit`` must see the rows that the lookups of all ranks have shrunk."""
    if table.renormalized is None or table.renormalized.limit == limit:
        return
    if table.control.is_placed:
        raise RuntimeError(
            f"Under `placement`, '{table.name}' cannot be read in two ways between steps if one has max_norm: the"
            " result would depend on the order of models that run at once. Use the same max_norm in every lookup,"
            " and leave it off on a table that is read whole or scored."
        )
    table.control.combine(Point.MAX_NORM, {table.name})  # which calls in the ranks that have no batch
    apply(table)


def answer_others(tables: Sequence[Table]) -> None:
    """Every rank calls it after its last batch. It joins those that still have batches in :func:`apply_before_use`."""
    by_name = {table.name: table for table in tables}
    while tables and (names := tables[0].control.combine(Point.MAX_NORM, set())):
        apply(by_name[min(names)])


@torch.no_grad()
def apply(table: Table) -> None:
    """Shrink the rows of this shard that any rank has looked up. Every rank calls it."""
    pending, table.renormalized = table.renormalized, None
    control = table.control
    where = Point.MAX_NORM.of(repr(table.name))
    if pending is None:
        limits = control.gather(where, None)
        asked = gather(control, where, torch.empty(0, dtype=torch.int64))
    else:
        limits = control.gather(where, pending.limit)
        asked = gather(control, where, pending.ids.cpu())
    with table.changing("max_norm") as shard:
        for limit in dict.fromkeys(filter(None, limits)):
            ids = torch.cat([some for some, theirs in zip(asked, limits) if theirs == limit])
            own = table.row_map.rows(ids[table.row_map.owners(ids) == control.rank]).unique().to(shard.device)
            rows = shard[own].to(table.store.dtype)
            limit.shrink(rows, torch.arange(len(rows), device=rows.device))
            shard[own] = rows.to(shard.dtype)


def _is_between_runs(table: Table) -> bool:
    return table.last_group is not None and table.gradient is None
