"""`to_plain` on one rank."""

import pytest
import torch
from torch import nn

from lightning_sharedemb import KeyedEmbedding, SharedEmbedding, to_plain
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.transport import copies
from tests.support.models import IDS, Tiny, largest_copy, plain, rank, shared
from tests.support.scenario import quiet_trainer


def copy_on(receiver, transport, make):
    model = Tiny(make(), training_step=lambda self, batch, _: self.loss(batch) + self.keyed(batch).sum())
    model.keyed = KeyedEmbedding(2)
    quiet_trainer(3, {"transport": transport}).fit(model, IDS)
    ids = torch.arange(10)
    expected = model(ids), model.keyed(ids)
    with largest_copy() as sizes:
        copy = to_plain(model, rank=receiver)
    if copy is None:
        return sizes["copied"]
    assert type(copy.embed) is nn.Embedding and len(copy.keyed) == 10
    torch.testing.assert_close((copy(ids), copy.keyed(ids)), expected, rtol=0, atol=0)
    return "copy"


@pytest.mark.parametrize("make", [shared, plain])
def test_to_plain_gives_a_copy_only_to_the_named_rank(ranks, transport, make):
    assert ranks(3).run(copy_on, 0, transport, make) == ["copy", 0, 0]
    assert ranks(3).run(copy_on, 2, transport, make) == [0, 0, "copy"]


def copy_after_a_run(make, receiver, free=None):
    model = Tiny(make())
    quiet_trainer(2).fit(model, IDS)
    with patched(copies, _UNCHECKED_BYTES=0, available_bytes=lambda device: free):
        return to_plain(model, rank() if receiver == "own" else receiver) is not None


def test_without_sharded_tables_to_plain_takes_its_rank_from_the_process_group(ranks):
    assert ranks(2).run(copy_after_a_run, plain, 1) == [False, True]
    assert type(to_plain(SharedEmbedding(3, 2), rank=0)) is nn.Embedding


def test_to_plain_on_one_rank_needs_the_memory_of_one_copy(ranks):
    assert ranks(2).run(copy_after_a_run, shared, 0, 130) == [True, False]
    ranks(2).fails(MemoryError, "on each of the host's 2 ranks", copy_after_a_run, shared, None, 130)
    ranks(2).fails(MemoryError, "120 B", copy_after_a_run, shared, 1, 100)


def test_to_plain_refuses_a_rank_that_does_not_exist_or_that_differs(ranks):
    ranks(2).fails(ValueError, "ranks are 0 to 1", copy_after_a_run, shared, 2)
    ranks(2).fails(ValueError, "different ranks", copy_after_a_run, shared, "own")
