"""A table's optimizer state has a row for each id or key, wherever users meet it."""

import copy
import io

import pytest
import torch

from lightning_sharedemb import JointModule
from tests.support.models import IDS, Tiny, keyed, largest_copy, plain, rank, shared
from tests.support.ranks import Ranks
from tests.support.scenario import OPTIMIZERS, assert_same, quiet_trainer

MAKERS = {name: OPTIMIZERS[name] for name in ("adagrad", "adamw", "rowwise", "rmsprop", "momentum")}


def columns(optimizer, weight):
    state = optimizer.state[weight]
    return {name: value for name, value in state.items() if torch.is_tensor(value) and value.dim()}


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def edit_state(self, _, __, index):
    optimizer, weight = self.trainer.optimizers[0], self.embed.weight
    for name, column in columns(optimizer, weight).items():
        assert len(column) == 10
        column[torch.tensor([1, 2])] = 0.1
        column[column > 0.3] = 0.3
        column[7:].mul_(0.5)
        optimizer.state[weight][name] *= 0.9
        if index == 1:
            optimizer.state[weight][name] = column.flip(0) * 2
        if index == 3:
            optimizer.state[weight][name].data = column + 1
        self.seen += [column[3].clone(), column.sum()]
    if index == 2:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    if rank() == 0:  # alone
        self.alone = saved(optimizer.state_dict())["state"][0]


def model_for(name, table, **hooks):
    return Tiny(table, configure_optimizers=lambda self: MAKERS[name](self.parameters()), **hooks)


def fit(name, make, size, strategy):
    model = model_for(name, make(), on_train_batch_end=edit_state)
    (trainer := quiet_trainer(size, strategy)).fit(model, IDS)
    after = dict(trainer.optimizers[0].state_dict()["state"][0])
    found = {"rows": model.embed(torch.arange(10)).detach(), **dict(enumerate(model.seen))}
    states = {"after": after, "alone": getattr(model, "alone", after)}
    found |= {
        (when, key): torch.as_tensor(value).float().clone()
        for when, state in states.items()
        for key, value in state.items()
    }
    trainer.strategy.barrier()
    return found


def dense():
    return plain(sparse=False)


@pytest.mark.sweep
@pytest.mark.parametrize("name", MAKERS)
def test_state_is_read_and_written_by_id_in_a_run_and_after_it(ranks, transport, name):
    (expected,) = ranks(1).run(fit, name, dense, 1, "auto")
    for make in (shared, dense, *([keyed] if name in ("adagrad", "rowwise") else [])):
        for found in ranks(2).run(fit, name, make, 2, {"transport": transport, "shard": ["*"]}):
            torch.testing.assert_close(found, expected)


def hold_state(size, strategy):
    def at_end(self, _, __, index):
        optimizer = self.trainer.optimizers[0]
        if index == 0:
            self.held = optimizer.state[self.embed.weight]["exp_avg"]
            optimizer.load_state_dict(optimizer.state_dict())
        if index == 2:
            self.held.zero_()
        if rank() == 0:
            self.held.sum()
        if size > 1:
            torch.distributed.barrier()  # from which the other rank must answer

    model = model_for("adamw", dense(), on_train_batch_end=at_end)
    quiet_trainer(size, strategy).fit(model, IDS)
    return model.weights()


def test_state_that_is_held_follows_the_optimizer_through_a_load_of_itself(ranks, transport):
    (expected,) = ranks(1).run(hold_state, 1, "auto")
    assert_same(ranks(2).run(hold_state, 2, {"transport": transport, "shard": ["*"]}), expected)


def sparse_momentum(size):
    def at_end(self, _, __, index):
        buffer = self.trainer.optimizers[0].state[self.embed.weight]["momentum_buffer"]
        self.seen.append(buffer.to_dense().clone())
        if index == 2:
            buffer.mul_(0.5)

    model = model_for("momentum", plain(), on_train_batch_end=at_end)
    quiet_trainer(size, {} if size > 1 else "auto").fit(model, IDS)
    return {**model.weights(), "seen": torch.stack(model.seen)}


def test_sparse_state_shows_its_values(ranks):
    assert_same(ranks(2).run(sparse_momentum, 2), ranks(1).run(sparse_momentum, 1)[0])


def in_a_hook(make, size, path):
    def keep_tensors(self, checkpoint):
        for state in (checkpoint["state_dict"], checkpoint["optimizer_states"][0]["state"][0]):
            assert all(map(torch.is_tensor, state.values()))
        checkpoint["sizes"] = [checkpoint["state_dict"]["embed.weight"].shape, state["sum"].shape]
        state["sum"] = state["sum"] * 2

    model = model_for("adagrad", make(), on_save_checkpoint=keep_tensors)
    (trainer := quiet_trainer(size, {} if size > 1 else "auto")).fit(model, IDS)
    trainer.save_checkpoint(path)
    checkpoint = torch.load(path)
    assert checkpoint["sizes"] == [(10, 3)] * 2
    return {"sum": checkpoint["optimizer_states"][0]["state"][0]["sum"]}


@pytest.mark.parametrize("make", [shared, keyed])
def test_a_checkpoints_hook_gets_whole_tensors(ranks, make, tmp_path):
    (expected,) = ranks(1).run(in_a_hook, dense, 1, tmp_path / "one.ckpt")
    assert_same(ranks(2).run(in_a_hook, make, 2, tmp_path / "two.ckpt"), expected)


def decay_large_state(transport):
    def decay(self, *_):
        self.trainer.optimizers[0].state[self.large.weight]["sum"].mul_(0.5)

    model = model_for("adagrad", shared(), on_train_batch_end=decay)
    model.large = type(model.embed)(1000, 3)
    with largest_copy() as sizes:
        quiet_trainer(2, {"transport": transport}).fit(model, IDS)
    return sizes["copied"]


def test_neither_building_nor_scaling_the_state_makes_it_whole(ranks, transport):
    assert max(ranks(2).run(decay_large_state, transport)) <= 500


def read_under_placement(transport):
    def read(self, *_):
        self.seen.append(self.trainer.optimizers[0].state[words.weight]["sum"].clone())

    words = shared()
    joint = JointModule({"a": model_for("adagrad", words, on_train_epoch_end=read), "b": Tiny(words)})
    quiet_trainer(2, {"transport": transport, "placement": {"a": [0], "b": [1]}}).fit(joint, IDS)
    return [bool(each.all()) for each in joint["a"].seen]


def test_under_placement_the_state_is_read_or_refused(ranks):
    assert ranks(2).run(read_under_placement, "collective") == [[True], []]
    with Ranks(2) as new:  # Ranks that still hold a table of the collective transport answer each other.
        new.fails(RuntimeError, "transport='collective'", read_under_placement, "shared_memory")
