"""A sharded table as a whole, for a checkpoint, a vector file or a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.sharded import Purpose, Sharded

is_saving = ContextVar("is_saving", default=False)


@contextmanager
def saving() -> Iterator[None]:
    """A state that is made in the block goes to a file, so it may have sharded values in place of large tensors."""
    token = is_saving.set(True)
    try:
        yield
    finally:
        is_saving.reset(token)


def blocks(table: Table, point: Point, name: str = "") -> Sharded:
    """Its rows as they are stored, once the lookups of all ranks have shrunk them. Every rank calls it."""
    max_norm.apply_together(table, Purpose(point, table.name, name).where)
    return table.store.blocks(table.number, point, name)


def gather(table: Table, point: Point) -> Tensor:
    """A copy on the CPU. Every rank calls it."""
    whole = blocks(table, point).gather(None, table.store.dtype)
    assert whole is not None
    return whole
