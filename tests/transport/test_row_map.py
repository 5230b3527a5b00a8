"""Every way to ask a row map gives the same owner and row."""

import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from lightning_sharedemb.transport.row_map import RowMap


@seed(0)
@settings(deadline=None, database=None)
@given(count=st.integers(1, 40), ranks=st.integers(1, 7), shift=st.integers(0, 6), first=st.integers(0, 40))
def test_each_id_has_one_owner_and_row(count, ranks, shift, first):
    row_map, ids = RowMap(count, ranks, shift % ranks), torch.arange(count)
    shards = [list(row_map.ids_of(rank)) for rank in range(ranks)]
    assert [shards[owner][row] for owner, row in zip(row_map.owners(ids), row_map.rows(ids))] == ids.tolist()
    assert sum(map(len, shards)) == count and max(map(len, shards)) == row_map.height
    for rank, shard in enumerate(shards):
        assert row_map.ids(rank, torch.arange(len(shard))).tolist() == shard
        assert row_map.share(rank, ids[first:], first).tolist() == [each for each in shard if each >= first]
