"""``max_norm`` on a sharded table. A lookup shrinks the rows that it returns, and their owners follow later."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.distributed.points import Point
from lightning_sharedemb.distributed.tensors import gather

if TYPE_CHECKING:
    from lightning_sharedemb.embedding.table import Table


class Limit(NamedTuple):
    """A lookup's ``max_norm`` and ``norm_type``: how long a row may be, and by which norm."""

    max_norm: float
    norm_type: float

    def shrink(self, rows: Tensor, which: Tensor) -> None:
        torch.embedding_renorm_(rows, which, self.max_norm, self.norm_type)


class Pending(NamedTuple):
    """The ids that this rank has looked up with a limit, and whose rows their owners have yet to shrink."""

    limit: Limit
    ids: Tensor


def note(table: "Table", limit: Limit, ids: Tensor) -> None:
    """``ids`` are distinct. Outside a run, no meeting is sure to come, so the table stays as it is."""
    if not table.in_run:
        return
    if table.renormalized is not None:
        ids = torch.cat([table.renormalized.ids, ids]).unique()
    table.note_renormalized(Pending(limit, ids))


def pending_among(tables: Sequence["Table"]) -> set[int]:
    """The places of those whose owners have yet to follow this rank's lookups."""
    return {place for place, table in enumerate(tables) if table.renormalized is not None}


def apply_pending(tables: Sequence["Table"], places: set[int]) -> None:
    """Every rank calls it, with what :func:`pending_among` has given on any of them."""
    for place in sorted(places):
        apply(tables[place])


def apply_before_use(table: "Table", limit: Limit | None = None) -> None:
    """Any use but a lookup with the same ``limit`` must see the rows that the lookups of all ranks have shrunk."""
    if table.renormalized is None or table.renormalized.limit == limit:
        return
    if table.control.is_placed:
        raise RuntimeError(
            f"Under `placement`, '{table.name}' cannot be read in two ways between steps if one has max_norm: the"
            " result would depend on the order of models that run at once. Use the same max_norm in every lookup,"
            " and leave it off on a table that is read whole or scored."
        )
    apply(table)


@torch.no_grad()
def apply(table: "Table") -> None:
    """Shrink the rows of this shard that any rank has looked up. Every rank calls it."""
    pending = table.take_renormalized()
    control = table.control
    where = Point.MAX_NORM.of(repr(table.name))
    shard = table.rows
    if pending is None:
        limits = control.gather(where, None)
        asked = gather(control, where, torch.empty(0, dtype=torch.int64))
    else:
        limits = control.gather(where, pending.limit)
        asked = gather(control, where, pending.ids.cpu())
    with table.changing("max_norm"):
        for limit in dict.fromkeys(filter(None, limits)):
            ids = torch.cat([some for some, theirs in zip(asked, limits) if theirs == limit])
            own = table.row_map.rows(ids[table.row_map.owners(ids) == control.rank]).unique().to(shard.device)
            rows = shard[own].to(table.seated().group.store.dtype)
            limit.shrink(rows, torch.arange(len(rows), device=rows.device))
            shard[own] = rows.to(shard.dtype)
