"""A lookup with `max_norm` shrinks rows of a sharded table as the whole batch would in one process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sharedemb import EmbeddingCollection, JointModule, SharedEmbedding
from tests.support.models import IDS, Scored, Tiny, plain, shared, split_ids, start
from tests.support.scenario import Loader, assert_same, quiet_trainer

LIMIT = {"max_norm": 0.9, "norm_type": 1.0}


def fit(way, size, strategy):
    model = Scored((plain if strategy == "auto" or way == "plain" else shared)(padding_idx=0, **LIMIT))
    if way == "bag":
        model.embed = nn.EmbeddingBag.from_pretrained(start(), freeze=False, padding_idx=0, **LIMIT)
        model.forward = lambda ids: model.head(model.embed(ids.view(-1, 1).repeat(1, 2)))
    elif way == "then the whole weight":
        model.forward = lambda ids: model.head(model.embed(ids)) + model.embed.weight.square().mean()
    elif way == "two limits":
        model.forward = lambda ids: model.head(
            model.embed(ids) + F.embedding(9 - ids, model.embed.weight, max_norm=0.3)
        )
    elif way == "collection":
        model.both = EmbeddingCollection({"a": model.embed, "b": plain()})
        model.forward = lambda ids: model.head(sum(model.both({"a": ids, "b": ids}).values()))
    trainer = quiet_trainer(size, strategy, accumulate_grad_batches=2, num_sanity_val_steps=0, max_epochs=2)
    trainer.fit(model, Loader(*split_ids(size).batches[:2]), Loader(*split_ids(size).batches[2:3]))
    return model.weights()


@pytest.mark.parametrize("way", ["shared", "plain", "bag", "then the whole weight", "two limits", "collection"])
def test_training_and_validation_shrink_the_rows_of_all_ranks(ranks, transport, way):
    expected = ranks(1).run(fit, way, 1, "auto")[0]
    assert_same(ranks(2).run(fit, way, 2, {"transport": transport, "shard": ["embed"]}), expected)
    assert expected["embed"][9].norm(1) < 1 < start()[9].norm(1)


def after_the_run():
    model = Tiny(shared(**LIMIT))
    quiet_trainer(2, max_steps=1).fit(model, IDS)
    return model.embed(torch.tensor([9])).detach(), model.embed.full_tensor()[9]


def test_outside_a_run_a_lookup_shrinks_only_what_it_returns(ranks):
    returned, stored = ranks(2).run(after_the_run)[0]
    torch.testing.assert_close(returned[0], 0.9 * F.normalize(start()[9], 1, 0))
    assert torch.equal(stored, start()[9])


def read_in_two_ways_under_placement():
    words = shared(**LIMIT)
    reader = Tiny(words, training_step=lambda self, ids, _: self.loss(ids) + words.weight.sum())
    quiet_trainer(2, {"placement": {"a": [0], "b": [1]}}).fit(JointModule({"a": reader, "b": Tiny(words)}), IDS)


def test_an_order_that_placement_leaves_open_is_refused(ranks):
    ranks(2).fails(RuntimeError, ["max_norm", "order of models"], read_in_two_ways_under_placement)


def test_in_one_process_it_is_torchs():
    table, ids = SharedEmbedding(5, 3, init=nn.init.ones_, max_norm=1.0), torch.tensor([[1, 2]])
    assert table.bag(ids).norm().item() == pytest.approx(1)
    assert table.full_tensor().norm(dim=1).tolist() == pytest.approx([3**0.5, 1, 1, 3**0.5, 3**0.5])
