"""Stop a run whose update has taken 16-bit rows beyond their range."""

from collections.abc import Iterable

from lightning_sharedemb.store.precision import remedy_for_overflow
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.table import Table


def narrow_groups(tables: Iterable[Table]) -> list[TableGroup]:
    return list(dict.fromkeys(table.seated().group for table in tables if table.precision))


def refuse_overflow(groups: Iterable[TableGroup]) -> None:
    """Call it once the ranks' commitment to the update has ended, and while the step still counts as unfinished."""
    for group in groups:
        address = group.store.take_overflow()
        if address is not None:
            table = group.tables[int(group.table_numbers(address)) if len(group.tables) > 1 else 0]
            raise RuntimeError(
                f"The step has taken a row of '{table.name}' beyond what it can store, so the step is incomplete and"
                f" cannot be saved. {remedy_for_overflow(table.rows.dtype)} If training has diverged, lower the"
                " learning rate."
            )
