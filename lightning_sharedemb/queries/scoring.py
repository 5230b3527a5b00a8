"""Ask the owners of the rows for the parts of a softmax."""

from functools import partial

from torch import Tensor

from lightning_sharedemb.kernels import softmax
from lightning_sharedemb.kernels.softmax import LogitGradient, Samples, Summary
from lightning_sharedemb.queries import owners
from lightning_sharedemb.table.scoring import Scoring
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.row_map import RowMap


def bias_by_owner(bias: Tensor | None, row_map: RowMap, like: Tensor) -> Tensor:
    """A copy with a row for each owner, padded to one length. Without a bias it has no columns."""
    if bias is None:
        return like.new_empty(row_map.ranks, 0)
    shares = like.new_zeros(row_map.ranks, row_map.height)
    for owner, room in enumerate(shares):
        share = row_map.share(owner, bias)
        room[: len(share)] = share
    return shares


def summarize(rows: Table | Tensor, scoring: Scoring, with_rows: bool) -> Summary:
    """Over all rows, of a sharded table or an ordinary tensor. No other rank has to make the same call."""
    if isinstance(rows, Tensor):
        return softmax.summarize(rows, Samples(scoring.hidden, scoring.targets, scoring.bias[0]), with_rows)
    answers = owners.ask(rows, partial(_summarize_shard, with_rows), scoring.to_owners(rows.row_map))
    return softmax.merge([Summary(*answer) for answer in answers])


def bias_gradient(table: Table, scoring: Scoring) -> Tensor:
    """No other rank has to make the same call."""
    answers = owners.ask(table, _bias_gradient_of_shard, scoring.to_owners(table.row_map))
    grad = answers[0][0].new_empty(table.count)
    for owner, (padded,) in enumerate(answers):
        share = table.row_map.share(owner, grad)
        share.copy_(padded[: len(share)])
    return grad


def add_whole_gradients(rows: Tensor, scoring: Scoring, of_rows: Tensor | None, of_bias: Tensor | None) -> None:
    """For a rank that has all ``rows``, and a scoring whose bias is laid out for one owner."""
    assert scoring.logit_gradient is not None
    softmax.add_gradients(
        rows, Samples(scoring.hidden, scoring.targets, scoring.bias[0]), scoring.logit_gradient, of_rows, of_bias
    )


def _summarize_shard(with_rows: bool, shard: Tensor, row_map: RowMap, owner: int, question: Message) -> Summary:
    return softmax.summarize(shard, Samples(*question), with_rows)


def _bias_gradient_of_shard(shard: Tensor, row_map: RowMap, owner: int, question: Message) -> Message:
    logit_gradient = LogitGradient(*question[3:])
    grad = logit_gradient.top.new_zeros(row_map.height)
    softmax.add_gradients(shard, Samples(*question[:3]), logit_gradient, None, grad)
    return [grad]
