"""The keys whose rows score highest against some queries."""

from functools import partial

import torch
from torch import Tensor

from lightning_sharedemb.distributed.messages import Message
from lightning_sharedemb.embedding import search
from lightning_sharedemb.embedding.keyed import reading
from lightning_sharedemb.embedding.keyed.shard import KeyedShard
from lightning_sharedemb.embedding.keyed.table import KeyedTable


def nearest(table: KeyedTable, queries: Tensor, k: int, metric: str, exclude: Tensor) -> tuple[Tensor, Tensor]:
    """For 2-D ``queries``, each with a row of ``exclude``."""
    is_key = exclude != -1
    excluded = torch.stack([is_key.nonzero()[:, 0], exclude[is_key]], dim=1)

    def search_shards(own: Tensor) -> list[Message]:
        return reading.ask(table, partial(_search_shard, k, metric), [(own, excluded)] * table.group.control.size)

    like = torch.empty(0, dtype=table.dtype, device="cpu")
    return search.best(search_shards, partial(reading.sorted_keys, table), like, queries, k, metric, excluded)


def _search_shard(k: int, metric: str, shard: KeyedShard, owner: int, question: Message) -> Message:
    """It goes through the rows in the order of their keys, so that ties go to the lower key."""
    queries, excluded = (tensor.cpu() for tensor in question)
    keys, order = shard.stored.keys().sort()
    numbers, unwanted = excluded.T.contiguous()
    is_here = torch.from_numpy(shard.stored.find(unwanted.numpy()) >= 0)
    left_out = torch.stack([torch.searchsorted(keys, unwanted), numbers], dim=1)[is_here]
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        scores, found = search.search_rows(shard.rows, queries, k, metric, left_out, order)
    if not len(keys):
        return scores, found
    return scores, keys[found]
