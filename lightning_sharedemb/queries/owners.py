"""Work on every shard of a table, for a rank that asks for it alone."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_sharedemb.base.profiling import Stage
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.row_map import RowMap

if TYPE_CHECKING:
    from lightning_sharedemb.table.table import Table

Work = Callable[[Tensor, RowMap, int, Message], Message]
"""Takes a shard, the row map, its owner and a question. It can be pickled, and all shards give the same layout."""


def ask(table: "Table", work: Work, questions: Sequence[Message]) -> list[Message]:
    """Each owner's answer to its question. The questions have one layout."""
    seat = table.seated()
    group = seat.group
    group.control.refuse_fork(Point.LOOKUP)
    group.store.wait_for_kernels()
    answer = partial(_answer, work, seat.start, table.row_map)
    return group.transport.ask_owners(group.store.memory, answer, questions)


def _answer(work: Work, start: int, row_map: RowMap, store: Tensor, owner: int, question: Message) -> Message:
    """An owner may run it from any meeting, so it sets the modes that it needs."""
    with Stage.SCORE.range(), torch.no_grad(), torch.autocast(question[0].device.type, enabled=False):
        return work(store[start : start + len(row_map.ids_of(owner))], row_map, owner, question)
