"""The package for `pytorch_lightning`. Importing it redirects Lightning's log, so it gets its own ranks."""

import importlib
import inspect
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch

from tests.support.models import IDS, Tiny, by_hand, same_everywhere, shared, split_ids, whole
from tests.support.ranks import Ranks
from tests.support.scenario import assert_same
from tests.support.versions import needs_lightning_2_6

PACKAGES = {"lightning.pytorch": "lightning_sharedemb", "pytorch_lightning": "lightning_sharedemb.pytorch_lightning"}
BOTH_WAYS = [tuple(PACKAGES), tuple(reversed(PACKAGES))]
QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


@pytest.fixture(scope="module")
def two_ranks():
    with Ranks(2) as own:
        yield own


def modules_of(namespace):
    return importlib.import_module(namespace), importlib.import_module(PACKAGES[namespace])


def model_of(pl, embed):
    """`Tiny`, for either namespace."""

    class Model(pl.LightningModule):
        def __init__(self, embed, lr=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.embed, self.head = embed, torch.nn.Linear(3, 1)
            self.head.weight.data = torch.tensor([[0.5, -1.0, 2.0]])
            self.head.bias.data.fill_(0.1)
            self.register_buffer("last", torch.tensor(0))

        def training_step(self, ids, batch_idx):
            self.last.copy_(ids[0])
            loss = (self.head(self.embed(ids)) - 1).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)

    return Model(embed)


def compare_names():
    (_, first), (pl, second) = map(modules_of, PACKAGES)
    assert second.__all__ == first.__all__
    for name in first.__all__:
        assert inspect.getsourcefile(getattr(second, name)) == inspect.getsourcefile(getattr(first, name))
    assert second.SharedEmbedding is first.SharedEmbedding
    assert isinstance(pl.Trainer(strategy="shared_embedding").strategy, second.SharedEmbeddingStrategy)
    for made in (second.SharedEmbeddingStrategy(), second.StatisticsSync(), second.TableMonitor()):
        assert type(pickle.loads(pickle.dumps(made))) is type(made)


def test_both_packages_offer_the_same_names_from_the_same_files(two_ranks):
    two_ranks.run(compare_names)


def loop_in_the_other_namespace():
    first, second = (modules_of(namespace)[1].fabric.SharedEmbeddingStrategy for namespace in PACKAGES)
    make = partial(importlib.import_module("lightning_fabric").Fabric, accelerator="cpu", devices=2)
    with pytest.raises(TypeError, match=r"Use `from lightning_sharedemb.pytorch_lightning.fabric import"):
        make(strategy=first())
    fabric, model = make(strategy="shared_embedding"), Tiny()
    assert type(fabric.strategy) is second
    fabric.launch()
    wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
    for ids in split_ids(2):
        fabric.backward((wrapped(ids) - 1).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return model.weights()


def test_a_loop_runs_under_lightning_fabric(two_ranks):
    assert_same(two_ranks.run(loop_in_the_other_namespace), same_everywhere())


def train_in_turn(namespaces, transport, path):
    """One epoch in each namespace, the second from the first one's checkpoint. Only 'a' has a loss that counts."""
    for epochs, namespace in enumerate(namespaces, 1):
        pl, package = modules_of(namespace)
        words = shared()
        joint = package.JointModule({"a": model_of(pl, words), "b": model_of(pl, words)}, loss_weights={"b": 0})
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=package.SharedEmbeddingStrategy(transport=transport),
            callbacks=[package.StatisticsSync()],
            max_epochs=epochs,
            **QUIET,
        )
        trainer.fit(joint, split_ids(2), ckpt_path=path if epochs > 1 else None)
        trainer.save_checkpoint(path)
        assert words.weight.sharded and "b/loss" in trainer.callback_metrics and dict(joint["a"].hparams) == {"lr": 0.1}
    return {"embed": whole(words), "head": joint["a"].head.weight.detach()}, int(joint["a"].last)


@pytest.mark.parametrize("namespaces", BOTH_WAYS)
def test_a_run_resumes_in_the_other_namespace_as_one_process_would(two_ranks, namespaces, transport, tmp_path):
    expected = by_hand([[ids[0::2], ids[1::2]] for ids in IDS] * 2)
    for weights, last in two_ranks.run(train_in_turn, namespaces, transport, tmp_path / "a.ckpt"):
        torch.testing.assert_close(weights, expected)
        assert last == 5


def mix(namespace, other, name):
    (pl, _), (_, package) = modules_of(namespace), modules_of(other)
    if name == "SharedEmbeddingStrategy":
        pl.Trainer(strategy=package.SharedEmbeddingStrategy())
    elif name == "JointModule":
        package.JointModule({"a": pl.LightningModule(), "b": torch.compile(pl.LightningModule())})
    else:
        trainer = pl.Trainer(accelerator="cpu", devices=1, callbacks=[package.StatisticsSync()], **QUIET)
        trainer.fit(model_of(pl, shared()), IDS)


@pytest.mark.parametrize(
    "name", ["SharedEmbeddingStrategy", "JointModule", pytest.param("StatisticsSync", marks=needs_lightning_2_6)]
)
@pytest.mark.parametrize(("namespace", "other"), BOTH_WAYS)
def test_mixing_the_namespaces_gives_the_right_import(two_ranks, namespace, other, name):
    two_ranks.fails(TypeError, f"Use `from {PACKAGES[namespace]} import {name}`", mix, namespace, other, name)


WITHOUT_LIGHTNING = """
import sys
sys.modules["lightning"] = None
import pytorch_lightning as pl, torch
from lightning_sharedemb.pytorch_lightning import SharedEmbeddingStrategy

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)

    def training_step(self, ids):
        return self.embed(ids).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

model, strategy = Model(), SharedEmbeddingStrategy(start_method="fork")
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, barebones=True)
trainer.fit(model, torch.utils.data.DataLoader([2, 2, 2, 1], batch_size=2))
print(model.embed.weight.flatten().tolist())
from lightning_sharedemb import JointModule
print("imported")
JointModule({})
"""


def test_a_model_trains_where_only_pytorch_lightning_is_installed():
    done = subprocess.run([sys.executable, "-c", WITHOUT_LIGHTNING], capture_output=True, text=True, timeout=240)
    assert "[0.0, -0.5, -1.5]\nimported" in done.stdout, done.stderr
    assert "use `from lightning_sharedemb.pytorch_lightning import JointModule`" in done.stderr
