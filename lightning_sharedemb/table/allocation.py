"""Give a group of tables its store."""

from collections.abc import Mapping, Sequence

import torch

from lightning_sharedemb.store.store import Store
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.transport import Transport


def kept_stores(wanted: Mapping[Table, tuple[type[Store], torch.dtype]], transport: Transport) -> dict[Table, int]:
    """For the tables whose rows can stay in the memory of an earlier run, a number for that memory."""
    alike: dict[tuple[Store, torch.dtype, torch.dtype | None], list[Table]] = {}
    for table, (kind, dtype) in wanted.items():
        if table.last_group is not None and type(table.last_group.store) is kind:
            alike.setdefault((table.last_group.store, dtype, table.spec(dtype).storage_dtype), []).append(table)
    kept = {}
    for number, ((store, dtype, _), tables) in enumerate(alike.items()):
        if store.can_keep([table.spec(dtype) for table in tables], transport):
            kept.update(dict.fromkeys(tables, number))
    return kept


def new_store(kind: type[Store], tables: Sequence[Table], dtype: torch.dtype, transport: Transport) -> Store:
    """Every rank calls it."""
    rows = tables[0].movable_values(transport, dtype) if len(tables) == 1 else None
    return kind.allocate([table.spec(dtype) for table in tables], transport, rows)


def kept_store(tables: Sequence[Table], dtype: torch.dtype, transport: Transport) -> Store:
    """For tables that :func:`kept_stores` has given one number, in their old order. Every rank calls it."""
    earlier = tables[0].last_group
    assert earlier is not None
    return earlier.store.kept([table.number for table in tables], [table.spec(dtype) for table in tables], transport)


def keep_unset(kind: type[Store], tables: Sequence[Table], dtype: torch.dtype, transport: Transport) -> None:
    """Leave claimed tables as an earlier run would, with NaN in their rows. Every rank calls it."""
    group = TableGroup(new_store(kind, tables, dtype, transport), DeviceErrors(transport.device))
    for number, table in enumerate(tables):
        with group.store.editing(number) as shard:
            shard.fill_(torch.nan)
        table.become_sharded(group, number)
        table.release()
