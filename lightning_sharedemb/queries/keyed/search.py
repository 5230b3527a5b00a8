"""The keys whose rows score highest against some queries."""

from functools import partial

import torch
from torch import Tensor

from lightning_sharedemb.queries import search
from lightning_sharedemb.store.keyed import reading
from lightning_sharedemb.store.keyed.shard import KeyedShard
from lightning_sharedemb.table.keyed.table import KeyedTable
from lightning_sharedemb.transport.messages import Message


def nearest(
    table: KeyedTable, queries: Tensor, k: int, metric: str, exclude: Tensor | None, shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """For 2-D ``queries``, which the user has passed in ``shape``."""
    unwanted = search.excluded_ids(exclude, shape)
    is_doubtful = (unwanted == -1) & _may_be_padded(exclude, shape)
    excluded = torch.stack([(~is_doubtful).nonzero()[:, 0], unwanted[~is_doubtful]], dim=1)
    store = table.store
    question = search.prepared(queries, metric, store.dtype, torch.device("cpu")), excluded
    answers = reading.ask(store, table.number, partial(_search_shard, k, metric), [question] * store.control.size)
    scores, keys = search.merged(answers, queries, k)
    if (keys.cpu()[is_doubtful.any(1)] == -1).any():
        raise ValueError(
            f"The key -1 of '{table.name}' is among the nearest, and the -1 in `exclude` may mean that key or padding."
            " Pad with a key that the table lacks, or repeat a key of the same row. To leave the key -1 out, pass a"
            " batch of queries and one vector of unique keys for all of them."
        )
    return scores, keys


def _may_be_padded(exclude: Tensor | None, shape: torch.Size) -> bool:
    """One vector for several queries has no need of padding, so there a single -1 is a key."""
    if exclude is None:
        return False
    exclude = torch.as_tensor(exclude)
    return exclude.shape[:-1] == shape or int((exclude == -1).sum()) > 1


def _search_shard(k: int, metric: str, shard: KeyedShard, question: Message) -> Message:
    """It goes through the rows in the order of their keys, so that ties go to the lower key."""
    queries, excluded = (tensor.cpu() for tensor in question)
    keys, order = shard.stored.keys().sort()
    numbers, unwanted = excluded.T.contiguous()
    is_here = torch.from_numpy(shard.stored.find(unwanted.numpy()) >= 0)
    left_out = torch.stack([numbers, torch.searchsorted(keys, unwanted)], dim=1)[is_here]
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        rows = shard.rows
        scores, found = search.best_rows(
            lambda span: rows.index_select(0, order[span]), len(keys), queries, k, metric, left_out
        )
    return scores, keys[found] if len(keys) else found
