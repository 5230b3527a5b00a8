"""What is checked and shown before tables are allocated."""

import gc
import itertools
import socket
from collections.abc import Mapping, Sequence

from torch import Tensor

from lightning_sharedemb.distributed.transport import Transport
from lightning_sharedemb.distributed.world import World
from lightning_sharedemb.embedding.discovery import Embedding
from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.optim.ownership import Owner
from lightning_sharedemb.optim.updates import describe
from lightning_sharedemb.storage.memory import available_bytes, format_bytes


def check_agreement(world: World, facts: list[str]) -> None:
    """Refuse a run whose ranks describe it differently, and show both sides of the first difference."""
    first, *others = world.meet("the set-up", facts)
    for rank, other in enumerate(others, 1):
        for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                raise ValueError(
                    f"The ranks disagree: rank 0 has {ours}, and rank {rank} has {theirs}.\n"
                    "Build the same models, tables and strategy on every rank."
                )


def check_memory(transport: Transport, needed: int) -> None:
    """Refuse tables that cannot fit. Ranks that draw on the same memory are counted together."""
    gc.collect(0 if needed < 1 << 30 else 2)  # an earlier run's tables may be waiting in a cycle
    place = f"{transport.device} of {socket.gethostname()}"
    found = transport.world.meet("the memory check", (place, needed, available_bytes(transport.device)))
    for place in dict.fromkeys(where for where, _, _ in found):
        total = sum(need for where, need, _ in found if where == place)
        free = min((free for where, _, free in found if where == place and free is not None), default=total)
        if total > free:
            elsewhere = "more hosts" if transport.device.type == "cpu" else 'more GPUs, transport="shared_memory"'
            raise MemoryError(
                f"The tables and their optimizer state need {format_bytes(total)} ({total:,} bytes) on {place}, and"
                f" {format_bytes(free)} is available. Nothing was allocated.\nUse {elsewhere}, fewer or narrower rows,"
                " a smaller dtype, or an optimizer with less state: SGD has none, and RowWiseAdagrad one number a row."
            )


def extra_bytes(embedding: Embedding, table: Table, state_per_row: Mapping[Tensor, int]) -> int:
    """This rank's optimizer state for a table, and its gradient if that is dense."""
    if embedding.weight not in state_per_row:
        return 0
    numbers = state_per_row[embedding.weight] + (0 if embedding.sparse else table.width)
    return len(table.local_rows) * numbers * embedding.weight.itemsize


def summary(
    embeddings: Sequence[Embedding],
    tables: Mapping[Tensor, Table],
    owners: Sequence[Owner],
    state_per_row: Mapping[Tensor, int],
    transport: Transport,
) -> str:
    rows = [("embedding", "size", "used by", "optimizer", "per rank", "layout")]
    for embedding in embeddings:
        weight, table = embedding.weight, tables.get(embedding.weight)
        owner = next((owner for owner in owners if any(held is weight for held in owner.parameters())), None)
        optimizer = type(owner.optimizer).__name__ if owner else "-"
        size, layout = weight.nbytes, f"replicated: {embedding.why_whole}"
        if table:
            size = len(table.local_rows) * table.width * weight.itemsize + extra_bytes(embedding, table, state_per_row)
            layout = "sharded"
        if table and owner:
            charge = next(charge for charge in owner.charges if charge.table is table)
            optimizer = describe(owner.optimizer, owner.settings(charge), embedding.sparse)
        if owner and owner.model != "":
            optimizer += ", its own" if owner.model is None else f" of {owner.model}"
        shape = f"{weight.shape[0]:,} x {weight.shape[1]}"
        rows.append(
            (embedding.name, shape, ", ".join(embedding.models) or "the model", optimizer, format_bytes(size), layout)
        )
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = (
        ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if embeddings else ["  no embeddings"]
    )
    ranks = transport.world.size
    return "\n".join([f"Shared embeddings: {ranks} rank{'s' * (ranks > 1)}, {transport.name} transport", *lines])
