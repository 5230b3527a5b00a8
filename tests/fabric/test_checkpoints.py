"""A file that `fabric.save` has written is an ordinary one, and resumes on any ranks."""

from functools import partial

import pytest
import torch
from lightning.fabric.plugins import TorchCheckpointIO
from torch import nn
from torch.utils.data import DataLoader

from lightning_sharedemb import KeyedEmbedding, SharedEmbedding
from tests.support.loops import Net, OneProcess, launched, on_ranks, result_of, squared_error
from tests.support.models import IDS, plain, rank, shared, start
from tests.support.scenario import MAKERS, assert_same

BATCHES = [torch.cat([ids, ids.flip(0), 9 - ids]) for ids in IDS]


def with_keys(**options):
    torch.manual_seed(0)
    return KeyedEmbedding(3, init_std=1.0, **options)


def in_16_bits():
    torch.manual_seed(0)
    return SharedEmbedding(10, 3, storage_dtype=torch.bfloat16)


TABLES = {"shared": shared, "plain": plain, "keyed": partial(with_keys, evict_after=2), "16 bits": in_16_bits}


def train(fabric, kind, path, until, loads="after"):
    model = Net(fabric.table(TABLES[kind]))
    optimizer = MAKERS["adagrad"](model.parameters())
    state = {"optimizer": optimizer, "model": model, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}
    state["step"] = 0
    if path.exists() and loads == "before":
        fabric.load(path, state)
    state["model"], state["optimizer"] = model, optimizer = fabric.setup(model, optimizer)
    if path.exists() and loads != "before":
        assert fabric.load(path, state) == {"note": "rank 0"}
    for ids in BATCHES[state["step"] : until]:
        fabric.backward(fabric.loss(model, ids))
        optimizer.step()
        optimizer.zero_grad()
        state["scheduler"].step()
    if loads == "dicts":
        state |= {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    fabric.save(path, {**state, "step": until, "note": f"rank {fabric.global_rank}"})
    return result_of(model)


@pytest.mark.sweep
@pytest.mark.parametrize("loads", ["after", "before", "dicts"])
@pytest.mark.parametrize("kind", TABLES)
def test_a_loop_resumes_on_other_ranks(ranks, transport, tmp_path, kind, loads):
    (unbroken,) = ranks(1).run(on_ranks, 1, "auto", train, kind, tmp_path / "whole.pt", 4)
    for size, until in [(2, 1), (3, 2), (1, 3), (2, 4)]:
        results = ranks(size).run(on_ranks, size, transport, train, kind, tmp_path / "a.pt", until, loads)
    assert_same(results, unbroken)


@pytest.mark.parametrize("plugins", [[], [TorchCheckpointIO()]], ids=["our files", "a plugin"])
def test_the_file_is_that_of_one_process_which_resumes_from_it(ranks, transport, tmp_path, plugins):
    path, alone = tmp_path / "a.pt", OneProcess(accelerator="cpu", devices=1)
    ranks(2).run(on_ranks, 2, transport, train, "shared", path, 2, plugins=plugins)
    train(alone, "shared", tmp_path / "alone.pt", 2)
    saved, expected = (torch.load(each, weights_only=True) for each in (path, tmp_path / "alone.pt"))
    assert saved.keys() == expected.keys()
    torch.testing.assert_close(saved["optimizer"]["state"], expected["optimizer"]["state"])
    (model := Net(nn.Embedding(10, 3))).load_state_dict(saved["model"])
    torch.testing.assert_close(model.state_dict(), expected["model"])
    resumed = ranks(2).run(on_ranks, 2, transport, train, "shared", tmp_path / "alone.pt", 4, plugins=plugins)
    assert_same(resumed, train(alone, "shared", path, 4))


def filtered_and_raw(path):
    fabric = launched()
    model = fabric.setup(Net(in_16_bits(), with_keys()))
    fabric.save(path / "a.pt", {"model": model}, filter={"model": lambda name, _: "head" not in name})
    assert not any("head" in name for name in fabric.load(path / "a.pt")["model"])
    with pytest.raises(RuntimeError, match="Missing key"):
        fabric.load(path / "a.pt", {"model": model})
    with pytest.raises(KeyError, match="optimizer"):
        fabric.load(path / "a.pt", {"optimizer": None})
    assert fabric.load(path / "a.pt", {"model": model, "optimizer": None}, strict=False) == {}
    other = fabric.setup(Net(SharedEmbedding(12, 3, growable=True)))
    fabric.load_raw(path / "raw.pt", other)
    return other.embed.full_tensor()[:10]


def test_filters_strictness_and_raw_files_work_as_in_fabric(ranks, tmp_path):
    torch.save(Net(plain()).state_dict(), tmp_path / "raw.pt")
    assert all(torch.equal(rows, start()) for rows in ranks(2).run(filtered_and_raw, tmp_path))


class Resumable(DataLoader):
    def state_dict(self):
        return {"place": 10 + rank()}

    def load_state_dict(self, state):
        self.sampler.restored = state["place"]


def loaders_place(size, path):
    fabric = launched(size)
    loader = fabric.setup_dataloaders(Resumable(torch.arange(6), 2, shuffle=True))
    if not path.exists():
        list(loader), list(loader)
        return fabric.save(path, {"loader": loader})
    fabric.load(path, {"loader": loader})
    next(iter(loader))
    return loader.sampler.restored, loader.sampler.epoch


def test_each_rank_gets_its_own_place_in_a_loader_back(ranks, tmp_path):
    ranks(2).run(loaders_place, 2, tmp_path / "a.pt")
    assert ranks(2).run(loaders_place, 2, tmp_path / "a.pt") == [(10, 1), (11, 1)]
    ranks(3).fails(ValueError, "for 2 ranks, and this run has 3", loaders_place, 3, tmp_path / "a.pt")


def save_on_one_rank(transport, path):
    fabric = launched(2, transport)
    model = fabric.setup(Net(shared()))
    if fabric.is_global_zero:
        fabric.save(path, {"model": model})
    fabric.barrier()


def test_a_save_on_one_rank_is_refused(ranks, transport, tmp_path):
    ranks(2).fails(RuntimeError, ["is at fabric.save()", "on every rank"], save_on_one_rank, transport, tmp_path / "a")
    assert not list(tmp_path.iterdir())


def rescued(transport, path, where, step):
    fabric, model = launched(2, transport), Net(shared())
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))

    def fail(place):
        if place == where and number == step and rank() == 1:
            raise KeyboardInterrupt(place)

    optimizer.register_step_post_hook(lambda *_: fail("step"))
    try:
        for number, ids in enumerate(BATCHES):
            fail("loop")
            fabric.backward(fabric.loss(model, ids))
            optimizer.step()
            optimizer.zero_grad()
            if where == "nan" and number == step:
                model.head.bias.data.fill_(torch.nan)
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        fabric.save(path, {"model": model})


def test_a_save_after_an_error_on_one_rank_holds_the_last_step(ranks, transport, tmp_path):
    ranks(2).run(rescued, transport, tmp_path / "a.pt", "loop", 2)
    model = Net(plain())
    optimizer = MAKERS["sgd"](model.parameters())
    for ids in BATCHES[:2]:
        optimizer.step(lambda ids=ids: (optimizer.zero_grad(), squared_error(model, ids).backward()))
    torch.testing.assert_close(torch.load(tmp_path / "a.pt")["model"], model.state_dict())


@pytest.mark.parametrize(
    ("where", "step", "reason"), [("loop", 0, "before its first step"), ("step", 1, "halfway"), ("nan", 1, "with NaN")]
)
def test_a_save_after_an_error_never_replaces_a_file_by_a_worse_one(ranks, transport, tmp_path, where, step, reason):
    (tmp_path / "a.pt").write_text("better")
    ranks(2).fails(RuntimeError, reason, rescued, transport, tmp_path / "a.pt", where, step)
    assert (tmp_path / "a.pt").read_text() == "better"
