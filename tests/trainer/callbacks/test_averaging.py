"""Lightning's weight-averaging callbacks give one process's result, and no rank holds a whole table for it."""

import copy

import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn

from lightning_sharedemb import JointModule, SharedEmbedding
from lightning_sharedemb.weight.views.view import TableView
from tests.support.models import IDS, Scored, largest_copy, shared, split_ids
from tests.support.scenario import assert_same, quiet_trainer
from tests.support.versions import needs_lightning_2_6

CALLBACKS = {
    "ema": lambda: callbacks.EMAWeightAveraging(decay=0.7),
    "late ema": lambda: callbacks.EMAWeightAveraging(decay=0.7, update_starting_at_step=6, use_buffers=False),
    "mean": lambda: callbacks.WeightAveraging(),
    "swa": lambda: callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=2),
}


def build(kind):
    torch.manual_seed(0)
    table = SharedEmbedding(1000, 3)
    if kind != "shared":
        table = nn.Embedding.from_pretrained(table.full_tensor(), freeze=False, sparse=True)
    return Scored(table, on_validation_end=lambda self: self.seen.append(self.trainer.callback_metrics["score"]))


def fit(name, kind, transport, folder, resume=False, fits=1):
    model, size = build(kind), 2 if transport else 1
    with largest_copy() as sizes:
        for _ in range(fits):
            saver = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)
            strategy = {"transport": transport} if transport else "auto"
            trainer = quiet_trainer(
                size, strategy, callbacks=[CALLBACKS[name](), saver], max_epochs=3, enable_checkpointing=True
            )
            trainer.fit(model, split_ids(size), IDS, ckpt_path=folder / "epoch=1.ckpt" if resume else None)
        trainer.validate(model, IDS, verbose=False)
    saved = torch.load(folder / "epoch=2.ckpt")["state_dict"]["embed.weight"]
    return {**model.weights(), "scores": torch.stack(model.seen), "saved": saved}, sizes


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "swa" else needs_lightning_2_6) for name in CALLBACKS]
)
@pytest.mark.parametrize(
    ("kind", "transport"), [("shared", "shared_memory"), ("shared", "collective"), ("plain", "auto")]
)
def test_an_average_of_a_sharded_table_is_that_of_one_process_through_a_resume_and_a_second_fit(
    ranks, tmp_path, name, kind, transport
):
    for options in ({}, {"resume": True}, {"fits": 2}):
        expected, _ = ranks(1).run(fit, name, "plain", None, tmp_path / "one", **options)[0]
        results = ranks(2).run(fit, name, kind, transport, tmp_path / "two", **options)
        assert_same([weights for weights, _ in results], expected)
        assert kind == "plain" or all(sizes["copied"] <= 500 and not sizes["fetched"] for _, sizes in results)


def fit_jointly(size, strategy, of_model):
    words = shared()
    models, averaging = {"a": Scored(words), "b": Scored(words)}, callbacks.EMAWeightAveraging(decay=0.7)
    if of_model:
        models["a"].configure_callbacks = lambda: averaging
    trainer = quiet_trainer(size, strategy, callbacks=[] if of_model else [averaging])
    trainer.fit(JointModule(models), split_ids(size), IDS)
    return models["a"].weights()


def average_by_hand():
    a, b = Scored(shared()), Scored()
    b.embed = a.embed
    optimizer, average = torch.optim.SGD(nn.ModuleList([a, b]).parameters(), lr=0.1), None
    for ids in IDS:
        optimizer.zero_grad()
        (a.loss(ids) + b.loss(ids)).backward()
        optimizer.step()
        average = {key: (average or a.weights())[key].lerp(value, 0.3) for key, value in a.weights().items()}
    return average


@needs_lightning_2_6
@pytest.mark.parametrize("of_model", [False, True])
def test_a_joint_module_or_one_of_its_models_is_averaged_unless_it_is_placed(ranks, of_model):
    assert_same(ranks(2).run(fit_jointly, 2, {}, of_model), average_by_hand())
    placement = {"placement": {"a": [0], "b": [1]}}
    ranks(2).fails(ValueError, ["EMAWeightAveraging", "`placement`"], fit_jointly, 2, placement, of_model)


def convert_a_sharded_copy():
    model = Scored()
    quiet_trainer(2).fit(model, IDS)
    with TableView.sharded_copies():
        weight = copy.deepcopy(model.embed.weight)
    with torch.no_grad():
        converted = weight.to("cpu", copy=True)
        return converted.clone(), weight.clone(), model.embed.full_tensor()


def test_converting_the_copy_of_a_sharded_weight_leaves_its_rows(ranks):
    for converted, weight, expected in ranks(2).run(convert_a_sharded_copy):
        assert torch.equal(converted, expected) and torch.equal(weight, expected)
