"""Whole runs on one GPU, with the torch reference kernels and with Triton's."""

from dataclasses import replace

import lightning as L
import pytest
import torch
from torch import nn

from lightning_sharedemb import SharedEmbedding, to_plain
from lightning_sharedemb.kernels import dispatch
from tests.strategy.test_lightning import check_precision
from tests.support.ranks import Ranks
from tests.support.scenario import Case, Loader, Model, Table, assert_same, quiet_trainer, reference, train
from tests.sync.test_statistics import check_joined_batch

pytestmark = pytest.mark.gpu

LAYOUTS = {
    "one rank": (1, "auto"),
    "one rank on NCCL": (1, "collective"),
    "a table in host memory": (1, "shared_memory"),
    "four ranks on one GPU": (4, "auto"),
    "two ranks on gloo": (2, "collective"),
}


@pytest.fixture(
    scope="module", params=[(kernels, name) for kernels in ("reference", "auto") for name in LAYOUTS], ids=str
)
def layout(request):
    kernels, name = request.param
    size, transport = LAYOUTS[name]

    def environment(rank, host, local):
        return {"LIGHTNING_SHAREDEMB_KERNELS": kernels, **({"LOCAL_RANK": local} if size > 1 else {})}

    with Ranks(size, environment=environment) as ranks:
        yield ranks, Case(size, transport)


def on_gpu(case):
    return {
        "strategy": {"processes_per_device": case.size, "transport": case.transport},
        "accelerator": "cuda",
        "devices": 1,
    }


def test_the_result_is_that_of_one_cpu_process(layout):
    ranks, base = layout
    tables = Table(padding=1), Table(11, 3, plain=True), Table(6, 3, sparse=False)
    uses = (0, "rows"), (1, "mean"), (2, "rows"), (0, "weighted"), (0, "max"), (1, "learned")
    for name in ("sgd", "adagrad", "rowwise", "adamw", "amsgrad", "momentum"):
        models = {"a": Model(name, uses, scheduler=True), "b": Model("momentum", ((0, "sum"),))}
        case = replace(
            base, tables=tables, models=models, accumulate=2, clip=0.3, erratic=name != "sgd", shared_layer=True
        )
        assert_same(ranks.run(train, case, **on_gpu(case)), reference(case))


def test_placement_and_resuming(layout, tmp_path):
    ranks, case = layout
    if case.size > 1:
        models = {"a": Model("adagrad", ranks=(case.size - 1,)), "b": Model("adam", ranks=tuple(range(case.size - 1)))}
        case = replace(case, models=models, shared_layer=True, clip=0.3)
    ranks.run(train, case, save=tmp_path / "half.ckpt", **on_gpu(case))
    case = replace(case, epochs=2)
    assert_same(ranks.run(train, case, ckpt_path=tmp_path / "half.ckpt", **on_gpu(case)), reference(case))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true"])
def test_reduced_precision(layout, precision):
    ranks, case = layout
    check_precision(ranks, precision, **on_gpu(case))


class Scorer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.words = SharedEmbedding(50, 4)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, ids):
        return self.norm(self.words(ids))

    def training_step(self, ids, _):
        assert self.words.weight.device == self.device
        self.held_on = self.words.weight.table.rows.device.type
        return self(ids).sin().mean()

    def validation_step(self, ids, _):
        self.log("score", self(ids).sin().mean(), sync_dist=True)
        self.neighbours = self.words.nearest(ids, 3)[1].cpu()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=True)


def evaluate(case):
    L.seed_everything(0)
    model, data = Scorer(), Loader(torch.arange(8), torch.arange(8, 20))
    trainer = quiet_trainer(**on_gpu(case), max_epochs=2)
    trainer.fit(model, data, data)
    score = trainer.validate(model, data, verbose=False)[0]["score"]
    predicted = torch.cat(trainer.predict(model, data))
    return score, predicted, to_plain(model).eval()(torch.arange(20)).detach(), model.neighbours[:, 0], model.held_on


def test_evaluation_and_search(layout):
    ranks, case = layout
    for score, predicted, expected, nearest, held_on in ranks.run(evaluate, case):
        torch.testing.assert_close(predicted, expected, rtol=0, atol=2e-5)
        assert score == pytest.approx(float(expected.sin().mean()), abs=2e-5)
        assert nearest.tolist() == list(range(8, 20))
        on_host = case.transport == "shared_memory" or (case.transport == "auto" and case.size > 1)
        assert held_on == ("cpu" if on_host else "cuda")


def test_sync_batchnorm(layout):
    ranks, case = layout
    check_joined_batch(ranks, (5, 0, 2, 3)[: case.size], 1, {}, **on_gpu(case))


def test_triton_is_the_default():
    assert dispatch.backend(torch.ones(1, device="cuda")).__name__.endswith("cuda")
