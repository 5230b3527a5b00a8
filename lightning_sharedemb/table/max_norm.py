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
        _apply(table)


def seen_alone(table: Table) -> Renormalized | None:
    """After a run no meeting is sure to come. Until one does, a rank shrinks the rows that it reads by itself."""
    return table.renormalized if _is_between_runs(table) else None


def pending_among(tables: Sequence[Table]) -> set[str]:
    """The names of those whose owners have yet to follow this rank's lookups."""
    return {table.name for table in tables if table.renormalized is not None}


def apply_all(control: Control, where: Where, tables: Sequence[Table]) -> None:
    """Meet, and shrink the rows that any rank has looked up."""
    apply_named(tables, control.combine(where, pending_among(tables)))


def apply_together(table: Table, where: Where) -> None:
    """Before a use that every rank makes, at ``where``. After a run, only some of them may have looked rows up."""
    if _is_between_runs(table):
        apply_all(table.control, where, [table])
    else:
        apply_before_use(table)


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
    _apply(table)


def answer_others(tables: Sequence[Table]) -> None:
    """Every rank calls it after its last batch. It joins those that still have batches in :func:`apply_before_use`."""
    while tables and (names := tables[0].control.combine(Point.MAX_NORM, set())):
        apply_named(tables, names)


def apply_named(tables: Sequence[Table], names: set[str]) -> None:
    """Every rank calls it, with the same ``names``."""
    for table in tables:
        if table.name in names:
            _apply(table)


@torch.no_grad()
def _apply(table: Table) -> None:
    """Shrink the rows of this shard that any rank has looked up. Every rank calls it."""
    control, where = table.control, Point.MAX_NORM.of(repr(table.name))
    own_limit, own_ids = table.renormalized or (None, torch.empty(0, dtype=torch.int64))
    table.renormalized = None
    limits, asked = control.gather(where, own_limit), gather(control, where, own_ids.cpu())
    with table.changing("max_norm") as shard:
        for limit in dict.fromkeys(filter(None, limits)):
            ids = torch.cat([some for some, theirs in zip(asked, limits) if theirs == limit])
            own = table.row_map.rows(ids[table.row_map.owners(ids) == control.rank]).unique().to(shard.device)
            rows = shard[own].to(table.store.dtype)
            limit.shrink(rows, torch.arange(len(rows), device=rows.device))
            shard[own] = rows.to(shard.dtype)


def _is_between_runs(table: Table) -> bool:
    return table.last_group is not None and table.gradient is None
