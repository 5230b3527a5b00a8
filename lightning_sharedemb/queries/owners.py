"""Work on every shard of a table, for a rank that asks for it alone. An ordinary tensor is a table of one shard."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_sharedemb.base.profiling import Stage
from lightning_sharedemb.store.store import Store
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.row_map import RowMap

Work = Callable[[Tensor, RowMap, int, Message], Message]
"""Takes a shard, the row map, its owner and a question. It can be pickled."""


def row_map_of(rows: Table | Tensor) -> RowMap:
    return RowMap(len(rows)) if isinstance(rows, Tensor) else rows.row_map


def ask(rows: Table | Tensor, work: Work, questions: Sequence[Message]) -> list[Message]:
    """Each owner's answer to its question."""
    if isinstance(rows, Tensor):
        return [work(rows, row_map_of(rows), 0, questions[0])]
    return rows.store.ask(partial(_answer, work, rows.number), questions)


def _answer(work: Work, table: int, store: Store, owner: int, question: Message) -> Message:
    """An owner may run it from any meeting, so it sets the modes that it needs."""
    with Stage.SCORE.range(), torch.no_grad(), torch.autocast(question[0].device.type, enabled=False):
        return work(store.shard(table, owner), store.specs[table].row_map, owner, question)
