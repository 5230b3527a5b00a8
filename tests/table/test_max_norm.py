"""A lookup with `max_norm` shrinks rows of a sharded table as the whole batch would in one process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sharedemb import EmbeddingCollection, JointModule, SharedEmbedding
from tests.support.models import IDS, Scored, Tiny, plain, rank, shared, split_ids, start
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


def use_after_the_run(size, strategy, path):
    """Only the last rank uses the table, until all save it and train on."""
    model, found = Tiny(shared(**LIMIT)), {}
    table, hidden = model.embed, torch.tensor([1.0, -2, 3])
    (trainer := quiet_trainer(size, strategy, max_steps=1)).fit(model, IDS)
    is_last = trainer.global_rank == size - 1

    def look_up(*ids):
        return table(torch.tensor(ids)).detach() if is_last else None

    with torch.no_grad():
        if is_last:
            found["logits"] = F.linear(look_up(9, 4), table.weight)
            found["by index"] = table.weight[torch.tensor([9, 8])] + F.embedding(torch.tensor([4, 3]), table.weight)
            found["scores"], found["nearest"] = table.nearest(hidden, 10, metric="dot")
    found["whole"] = table.full_tensor()
    look_up(8)
    trainer.save_checkpoint(path)
    found["saved"] = torch.load(path)["state_dict"]["embed.weight"]
    look_up(3)
    table.weight.data.mul_(2)
    look_up(5)
    quiet_trainer(size, strategy, max_steps=1).fit(model, IDS)
    return found | model.weights()


def test_after_a_run_what_one_rank_looks_up_is_shrunk_for_all_that_follows(ranks, transport, tmp_path):
    expected = ranks(1).run(use_after_the_run, 1, "auto", tmp_path / "plain.ckpt")[0]
    assert_same(ranks(2).run(use_after_the_run, 2, {"transport": transport}, tmp_path / "a.ckpt")[1:], expected)
    assert expected["whole"][9].norm(1) < 1 < start()[9].norm(1)


def evaluate_unevenly(transport):
    def step(self, ids, *_):
        self.seen.append(self.embed(ids) @ self.embed.weight.T)
        self.seen.append(self.embed.nearest(9 - ids, 3, metric="dot")[0])

    model = Scored(shared(**LIMIT), validation_step=step, predict_step=step)
    trainer = quiet_trainer(2, {"transport": transport})
    trainer.validate(model, Loader(*IDS.batches[: 1 + rank()]), verbose=False)
    trainer.predict(model, Loader(*IDS.batches[: 1 + 2 * rank()]))
    return model.seen


def test_a_rank_that_has_run_out_of_batches_still_shrinks_its_rows(ranks, transport):
    table, expected = plain(**LIMIT).requires_grad_(False), []
    for ids in IDS.batches[:2] + IDS.batches[:3]:
        expected += [table(ids) @ table.weight.T, (table(9 - ids) @ table.weight.T).topk(3).values]
    torch.testing.assert_close(ranks(2).run(evaluate_unevenly, transport)[1], expected)


def read_in_two_ways_under_placement():
    words = shared(**LIMIT)
    reader = Tiny(words, training_step=lambda self, ids, _: self.loss(ids) + words.weight.sum())
    quiet_trainer(2, {"placement": {"a": [0], "b": [1]}}).fit(JointModule({"a": reader, "b": Tiny(words)}), IDS)


def test_an_order_that_placement_leaves_open_is_refused(ranks):
    ranks(2).fails(RuntimeError, ["max_norm", "order of models"], read_in_two_ways_under_placement)


def test_outside_a_run_max_norm_shrinks_only_the_rows_that_are_looked_up():
    table, ids = SharedEmbedding(5, 3, init=nn.init.ones_, max_norm=1.0), torch.tensor([[1, 2]])
    assert table.bag(ids).norm().item() == pytest.approx(1)
    assert table.full_tensor().norm(dim=1).tolist() == pytest.approx([3**0.5, 1, 1, 3**0.5, 3**0.5])
