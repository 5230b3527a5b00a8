"""Ask the owners of the rows for the parts of a softmax. No other rank has to make the same call."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels import softmax
from lightning_sharedemb.kernels.softmax import LogitGradient, Samples, Summary
from lightning_sharedemb.queries import owners
from lightning_sharedemb.table.scoring import Scoring
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.row_map import RowMap

_SAMPLES_ON_CPU = 1024
_SAMPLES_ON_GPU = 8192
_ELEMENTS_IN_FLIGHT = 1 << 24
"""Of the samples that all ranks send one owner at a time."""


def parts(row_map: RowMap, samples: Samples, logit_gradient: LogitGradient | None = None) -> Iterator[Scoring]:
    """Equal runs of the samples, each of which is scored at once. There is one even without samples."""
    hidden, targets, bias = samples
    bias_by_owner = bias.new_zeros(row_map.ranks, row_map.height if len(bias) else 0)
    for owner, room in enumerate(bias_by_owner):
        share = row_map.share(owner, bias)
        room[: len(share)] = share
    most = _SAMPLES_ON_CPU if hidden.is_cpu else _SAMPLES_ON_GPU
    most = max(1, min(most, _ELEMENTS_IN_FLIGHT // (row_map.ranks * hidden.shape[1])))
    count = max(1, -(-len(hidden) // most))
    split = [tensor.tensor_split(count) for tensor in (hidden, targets, *(logit_gradient or ()))]
    for some_hidden, some_targets, *factors in zip(*split):
        yield Scoring(some_hidden, some_targets, bias_by_owner, LogitGradient(*factors) if factors else None)


def summarize(rows: Table | Tensor, samples: Samples, with_rows: bool) -> Summary:
    """Over all rows."""
    row_map = owners.row_map_of(rows)
    summaries = []
    for part in parts(row_map, samples):
        answers = owners.ask(rows, partial(_summarize_shard, with_rows), part.to_owners(row_map))
        summaries.append(softmax.merge([Summary(*answer) for answer in answers]))
    if len(summaries) == 1:
        return summaries[0]
    *by_sample, row_sums = zip(*summaries)  # the sum of the rows is the same in every part
    return Summary._make([*map(torch.cat, by_sample), row_sums[0]])


def add_gradients(
    rows: Table | Tensor,
    samples: Samples,
    logit_gradient: LogitGradient,
    of_rows: Tensor | None,
    of_bias: Tensor | None,
) -> None:
    """Add to the whole gradients of the rows and of the bias, where those are given."""
    row_map = owners.row_map_of(rows)
    wanted = [each for each in (of_rows, of_bias) if each is not None]
    work = partial(_gradients_of_shard, of_rows is not None, of_bias is not None)
    for part in parts(row_map, samples, logit_gradient) if wanted else ():
        questions = part.to_owners(row_map)
        if isinstance(rows, Tensor):  # in place, which spares a second tensor of its size
            _add_gradients(rows, questions[0], of_rows, of_bias)
            continue
        for owner, answer in enumerate(owners.ask(rows, work, questions)):
            for whole, padded in zip(wanted, answer):
                share = row_map.share(owner, whole)
                share += padded[: len(share)].to(share.device)


def _summarize_shard(with_rows: bool, shard: Tensor, row_map: RowMap, owner: int, question: Message) -> Summary:
    return kernels.summarize(shard, Samples(*question), with_rows)


def _gradients_of_shard(
    with_rows: bool, with_bias: bool, shard: Tensor, row_map: RowMap, owner: int, question: Message
) -> Message:
    of_rows = question[-1].new_zeros(row_map.height, shard.shape[1]) if with_rows else None
    of_bias = question[-1].new_zeros(row_map.height) if with_bias else None
    _add_gradients(shard, question, of_rows, of_bias)
    return [each for each in (of_rows, of_bias) if each is not None]


def _add_gradients(shard: Tensor, question: Message, of_rows: Tensor | None, of_bias: Tensor | None) -> None:
    kernels.add_gradients(shard, Samples(*question[:3]), LogitGradient(*question[3:]), of_rows, of_bias)
