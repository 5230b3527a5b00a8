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

    def search_shards(own: Tensor) -> list[Message]:
        return reading.ask(table.store, partial(_search_shard, k, metric), [(own, excluded)] * table.group.control.size)

    like = torch.empty(0, dtype=table.store.dtype, device="cpu")
    scores, keys = search.best(
        search_shards, partial(reading.sorted_keys, table.store), like, queries, k, metric, excluded
    )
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
    left_out = torch.stack([torch.searchsorted(keys, unwanted), numbers], dim=1)[is_here]
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        rows = shard.rows
        scores, found = search.search_rows(
            rows, lambda span: rows.index_select(0, order[span]), queries, k, metric, left_out
        )
    if not len(keys):
        return scores, found
    return scores, keys[found]
