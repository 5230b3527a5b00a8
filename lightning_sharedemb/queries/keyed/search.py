"""The keys whose rows score highest against some queries."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lightning_sharedemb.queries import search
from lightning_sharedemb.store.keyed import reading
from lightning_sharedemb.store.keyed.shard import KeyedShard, is_absent
from lightning_sharedemb.table.keyed.table import KeyedTable
from lightning_sharedemb.transport.messages import Message

Search = Callable[[Tensor, int, str, Tensor], list[Message]]
"""From 2-D queries, ``k``, a metric and pairs of a query's number and a key to leave out, to each shard's best."""


def nearest(
    find: Search, queries: Tensor, k: int, metric: str, exclude: Tensor | None, shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """For 2-D ``queries``, which the user has passed in ``shape``."""
    unwanted = search.excluded_ids(exclude, shape)
    is_doubtful = (unwanted == -1) & _may_be_padded(exclude, shape)
    excluded = torch.stack([(~is_doubtful).nonzero()[:, 0], unwanted[~is_doubtful]], dim=1)
    scores, keys = search.merged(find(queries, k, metric, excluded), queries, k)
    if (keys.cpu()[is_doubtful.any(1)] == -1).any():
        raise ValueError(
            "The key -1 is among the nearest, and the -1 in `exclude` may mean that key or padding."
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


def in_table(table: KeyedTable, queries: Tensor, k: int, metric: str, excluded: Tensor) -> list[Message]:
    store = table.store
    question = search.prepared(queries, metric, store.dtype, torch.device("cpu")), excluded
    return reading.ask(store, table.number, partial(_search_shard, k, metric), [question] * store.control.size)


def in_sorted(
    keys: Tensor, read: search.Read, dtype: torch.dtype, queries: Tensor, k: int, metric: str, excluded: Tensor
) -> list[Message]:
    """Among the rows of rising ``keys``."""
    return [_search(keys, read, k, metric, (search.prepared(queries, metric, dtype, keys.device), excluded))]


def _search_shard(k: int, metric: str, shard: KeyedShard, question: Message) -> Message:
    """It goes through the rows in the order of their keys, so that ties go to the lower key."""
    (keys, order), rows = shard.stored.keys().sort(), shard.rows
    return _search(keys, lambda span: rows.index_select(0, order[span]), k, metric, [each.cpu() for each in question])


def _search(keys: Tensor, read: search.Read, k: int, metric: str, question: Message) -> Message:
    queries, excluded = question
    numbers, unwanted = excluded.to(keys.device).T.contiguous()
    left_out = torch.stack([numbers, torch.searchsorted(keys, unwanted)], dim=1)[~is_absent(unwanted, keys)]
    with torch.no_grad(), torch.autocast(queries.device.type, enabled=False):
        scores, found = search.best_rows(read, len(keys), queries, k, metric, left_out.cpu())
    return scores, keys[found] if len(keys) else found
