"""Buffers that only some ranks set, resize, cast or remove reach the others."""

import pytest
import torch
from torch import nn

from lightning_sharedemb import JointModule, StatisticsSync
from tests.support.models import IDS, Scored, Tiny, rank
from tests.support.ranks import Ranks
from tests.support.scenario import Loader, quiet_trainer


class Changing(nn.Module):
    """A call changes each of its buffers in another way."""

    def __init__(self):
        super().__init__()
        self.register_buffer("set", None)
        self.register_buffer("cache", None, persistent=False)
        for name in ("resized", "cast", "cleared", "removed"):
            self.register_buffer(name, torch.zeros(1))
        self.register_buffer("untied", self.cast)

    def forward(self, value):
        self.set, self.cache, self.cleared = torch.full((2,), value), torch.full((3,), value), None
        self.resized = torch.cat([self.resized, torch.full((1,), value)])
        self.cast = torch.tensor([int(value)])
        self.register_buffer("added", torch.tensor(value))
        if hasattr(self, "removed"):
            del self.removed


def contents(layer, saved_only=False):
    buffers = layer.state_dict().items() if saved_only else layer.named_buffers(remove_duplicate=False)
    return {name: (buffer.dtype, buffer.tolist()) for name, buffer in buffers}


def after(*values, saved_only=False):
    layer = Changing()
    for value in values:
        layer(float(value))
    return contents(layer, saved_only)


class Changed(Scored):
    """In the steps from `first` on, rank r calls the layer with 10 r plus the number of the step."""

    def __init__(self, first=0, only_on=None):
        super().__init__()
        self.layer, self.first, self.only_on = Changing(), first, only_on

    def training_step(self, batch, batch_idx):
        if batch_idx >= self.first and self.only_on in (None, rank()):
            self.layer(10.0 * rank() + batch_idx)
        return self.loss(batch)

    def on_train_batch_end(self, *_):
        self.seen.append(contents(self.layer))


TWO = Loader(*IDS.batches[:2])


def fit_placed(transport, path):
    joint = JointModule({"a": Changed(), "b": Changed()})
    trainer = quiet_trainer(2, {"transport": transport, "placement": {"a": [0], "b": [1]}})
    trainer.fit(joint, TWO, TWO)
    trainer.save_checkpoint(path)
    return [contents(model.layer) for model in joint.models.values()]


def test_a_placed_models_changed_buffers_reach_the_ranks_that_do_not_run_it(ranks, transport, tmp_path):
    assert ranks(2).run(fit_placed, transport, tmp_path / "a.ckpt") == [[after(0, 1), after(10, 11)]] * 2
    saved = torch.load(tmp_path / "a.ckpt")["state_dict"]
    assert [value.tolist() for name, value in saved.items() if name.endswith("b.layer.resized")] == [[0, 10, 11]]


def fit_placed_sparse():
    def step(self, batch, _):
        self.graph = self.graph * 2
        return self.loss(batch)

    joint = JointModule({"a": Tiny(), "b": Tiny(training_step=step)})
    joint["b"].graph = nn.Buffer(torch.eye(2).to_sparse())
    quiet_trainer(2, {"placement": {"a": [0], "b": [1]}}).fit(joint, TWO)
    return joint["b"].graph.to_dense().tolist()


def test_a_placed_models_sparse_buffer_reaches_the_ranks_that_do_not_run_it(ranks):
    assert ranks(2).run(fit_placed_sparse) == [[[4, 0], [0, 4]]] * 2


def fit_uneven(transport):
    model = Changed(first=1)
    quiet_trainer(2, {"transport": transport}, num_sanity_val_steps=0).fit(
        model, Loader(*IDS.batches[: 1 + 2 * rank()]), TWO
    )
    return contents(model.layer, saved_only=True)


def test_changed_buffers_reach_a_rank_that_has_no_batch(ranks, transport):
    assert ranks(2).run(fit_uneven, transport) == [after(11, 12, saved_only=True)] * 2


def fit_forked():
    model = Changed()
    quiet_trainer(2, {"start_method": "fork"}, limit_val_batches=0).fit(model, TWO)
    return contents(model.layer, saved_only=True)


def test_changed_buffers_reach_the_parent_of_forked_ranks():
    with Ranks(1) as parent:
        assert parent.run(fit_forked) == [after(0, 1, saved_only=True)]


def fit_with_callback(only_on, **arguments):
    model = Changed(first=1, only_on=only_on)
    quiet_trainer(2, callbacks=[StatisticsSync(**arguments)], limit_val_batches=0).fit(model, TWO)
    return model.seen[-1]


def test_statistics_sync_follows_buffers_that_change(ranks):
    assert ranks(2).run(fit_with_callback, 1, group_src=1) == [after(11)] * 2
    assert ranks(2).run(fit_with_callback, None, mode="average") == [after(6) | {"cast": after(1)["cast"]}] * 2


def fit_without_rank_0(**arguments):
    """It has no second batch. Each step sets a buffer and a parameter to 2 to the power of the rank."""

    def step(self, batch, batch_idx):
        for value in (self.level, self.limit):
            value.fill_(2**self.global_rank * batch_idx)
        return self.loss(batch)

    model = Tiny(training_step=step)
    model.level, model.limit = nn.Buffer(torch.zeros(())), nn.Parameter(torch.zeros(()), requires_grad=False)
    quiet_trainer(3, callbacks=[StatisticsSync("limit", **arguments)]).fit(
        model, Loader(*IDS.batches[: 1 + bool(rank())])
    )
    return float(model.level), float(model.limit)


@pytest.mark.parametrize(("arguments", "value"), [({}, 2), ({"group_src": 2}, 4), ({"mode": "average"}, 3)], ids=str)
def test_statistics_sync_leaves_out_a_rank_without_a_batch(ranks, arguments, value):
    assert ranks(3).run(fit_without_rank_0, **arguments) == [(value, value)] * 3
