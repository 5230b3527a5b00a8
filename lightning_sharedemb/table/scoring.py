"""Samples on their way to the rows that they are scored against."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.base.profiling import Stage
from lightning_sharedemb.kernels import softmax
from lightning_sharedemb.kernels.reference import wide
from lightning_sharedemb.kernels.softmax import LogitGradient, Samples, Summary
from lightning_sharedemb.queries import owners
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.transport import messages
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.row_map import RowMap

if TYPE_CHECKING:
    from lightning_sharedemb.table.table import Table


class Scoring(NamedTuple):
    """Samples to score against all rows. With a gradient it is a note, from which owners compute their gradient."""

    hidden: Tensor
    targets: Tensor
    bias: Tensor
    """A row for each owner, from :func:`bias_by_owner`."""
    logit_gradient: LogitGradient | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.hidden, self.targets, self.bias, *(self.logit_gradient or ())))

    def to_owners(self, row_map: RowMap) -> list[Message]:
        """A message for each."""
        holders, rows = row_map.owners(self.targets), row_map.rows(self.targets)
        return [
            (self.hidden, rows.masked_fill(holders != owner, -1), self.bias[owner], *(self.logit_gradient or ()))
            for owner in range(row_map.ranks)
        ]


def bias_by_owner(bias: Tensor | None, row_map: RowMap, like: Tensor) -> Tensor:
    """A copy with a row for each owner, padded to one length. Without a bias it has no columns."""
    if bias is None:
        return like.new_empty(row_map.ranks, 0)
    shares = like.new_zeros(row_map.ranks, row_map.height)
    for owner, room in enumerate(shares):
        share = row_map.share(owner, bias)
        room[: len(share)] = share
    return shares


def summarize(rows: "Table | Tensor", scoring: Scoring, with_rows: bool) -> Summary:
    """Over all rows, of a sharded table or an ordinary tensor. No other rank has to make the same call."""
    if isinstance(rows, Tensor):
        return softmax.summarize(rows, Samples(scoring.hidden, scoring.targets, scoring.bias[0]), with_rows)
    answers = owners.ask(rows, partial(_summarize_shard, with_rows), scoring.to_owners(rows.row_map))
    return softmax.merge([Summary(*answer) for answer in answers])


def bias_gradient(table: "Table", note: Scoring) -> Tensor:
    """No other rank has to make the same call."""
    answers = owners.ask(table, _bias_gradient_of_shard, note.to_owners(table.row_map))
    grad = answers[0][0].new_empty(table.count)
    for owner, (padded,) in enumerate(answers):
        share = table.row_map.share(owner, grad)
        share.copy_(padded[: len(share)])
    return grad


def add_whole_gradients(rows: Tensor, note: Scoring, of_rows: Tensor | None, of_bias: Tensor | None) -> None:
    """For a rank that has all ``rows``, and a note whose bias is laid out for one owner."""
    assert note.logit_gradient is not None
    softmax.add_gradients(rows, Samples(note.hidden, note.targets, note.bias[0]), note.logit_gradient, of_rows, of_bias)


def deliver(table: "Table", notes: Sequence[Scoring], grad: Tensor) -> None:
    """Add what all ranks' notes give this rank's rows to ``grad``. Every rank calls it, and they end at a meeting."""
    control = table.control
    where = Point.SCORING.of(repr(table.name))
    device = table.seated().group.device
    waiting = list(notes)
    with Stage.SCORE.range(), control.together(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        total = grad.to(wide(grad.dtype))
        while True:
            sent: dict[int, Message] = {}
            own_layout = {}
            if waiting:
                sent = dict(enumerate(waiting.pop(0).to_owners(table.row_map)))
                own_layout[control.rank] = messages.layout_of(sent[0])
            layouts = control.combine(where, own_layout)
            if not layouts:
                break
            for message in messages.swap(control, where, sent, layouts, device).values():
                softmax.add_gradients(table.rows, Samples(*message[:3]), LogitGradient(*message[3:]), total, None)
        if total is not grad:
            grad.copy_(total)


def _summarize_shard(with_rows: bool, shard: Tensor, row_map: RowMap, owner: int, question: Message) -> Summary:
    return softmax.summarize(shard, Samples(*question), with_rows)


def _bias_gradient_of_shard(shard: Tensor, row_map: RowMap, owner: int, question: Message) -> Message:
    logit_gradient = LogitGradient(*question[3:])
    grad = logit_gradient.top.new_zeros(row_map.height)
    softmax.add_gradients(shard, Samples(*question[:3]), logit_gradient, None, grad)
    return [grad]
