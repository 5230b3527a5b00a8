"""An extracted file holds all of one model, and nothing of the others."""

import os
import struct
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks

from lightning_sharedemb import JointModule, extract_model
from tests.support.models import IDS, Tiny, plain, shared
from tests.support.ranks import Ranks
from tests.support.scenario import Loader, assert_same, quiet_trainer
from tests.support.versions import needs_lightning_2_6

SECRET = 1234.5678
KEY = "lightning_sharedemb"


def holds_secret(path):
    return any(mark in path.read_bytes() for mark in (b"private", struct.pack("<f", SECRET)))


class Noting(L.Callback):
    """It keeps all the weights that it can see, in its state and beside it."""

    def __init__(self, label):
        self.label, self.weights, self.loaded = label, None, []

    def on_train_start(self, trainer, module):
        self.weights = [buffer.clone() for buffer in module.buffers()]

    def state_dict(self):
        return {"label": self.label, "weights": self.weights}

    def load_state_dict(self, state):
        self.loaded.append(state["label"])

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint[f"of {self.label}"] = [value for key, value in checkpoint["state_dict"].items() if "mark" in key]
        checkpoint["same key"] = self.label

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.loaded.append(checkpoint["same key"])


class Marked(Tiny):
    def __init__(self, embed, mark, label, callback=None):
        super().__init__(embed)
        self.register_buffer("mark", mark)
        self.label, callback = label, callback or Noting(label)
        self.callback = lambda: callback  # which a copy of the model does not copy
        self.save_hyperparameters({"label": label})

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), batch_size=len(batch))
        return loss

    def configure_callbacks(self):
        return [self.callback()]

    def on_save_checkpoint(self, checkpoint):
        checkpoint[f"hook of {self.label}"] = self.mark.clone()


class Stream(Loader):
    def __init__(self, label):
        super().__init__(*IDS)
        self.state = {"label": label, "rank": int(os.environ.get("LOCAL_RANK", 0))}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return {"private": Stream("private"), "public": Stream("public")}

    def state_dict(self):
        return {"seen": "private"}


def marked(public=None, private=None):
    words, marks = shared(), torch.tensor([1.0, SECRET])  # The two marks share their memory.
    return {
        "private": Marked(words, marks[1:], "private", private),
        "public": Marked(words, marks[:1], "public", public),
    }


def save_marked(folder, placement):
    def new_trainer(epochs):
        others = [Noting("private trainer"), callbacks.EarlyStopping("private/loss", check_on_train_epoch_end=True)]
        return quiet_trainer(2, {"placement": placement}, callbacks=others, max_epochs=epochs)

    trainer, joint = new_trainer(1), JointModule(marked())
    trainer.fit(joint, datamodule=Data())
    trainer.save_checkpoint(folder / "joint.ckpt")
    resumed = marked()
    new_trainer(2).fit(JointModule(resumed), datamodule=Data(), ckpt_path=folder / "joint.ckpt")
    return joint["public"].weights(), resumed["public"].callback().loaded


@pytest.mark.parametrize("placement", [None, {"private": [0], "public": [1]}])
def test_an_extracted_file_holds_all_of_one_model_and_nothing_else(ranks, placement, tmp_path):
    weights, loaded = ranks(2).run(save_marked, tmp_path, placement)[1]
    assert loaded == ["public", "public"]
    extract_model(tmp_path / "joint.ckpt", "public", path := tmp_path / "public.ckpt")
    assert holds_secret(tmp_path / "joint.ckpt") and not holds_secret(path)
    saved = torch.load(path, weights_only=True)
    assert (
        saved["of public"] == [1] and saved["hook of public"] == 1 and saved["hyper_parameters"] == {"label": "public"}
    )
    assert saved[KEY]["loaders"]["states"] == [
        [{"label": "public", "rank": rank}] for rank in (0, 1)[bool(placement) :]
    ]
    model, loader = Marked(plain(), torch.zeros(1), "alone"), Stream("alone")
    assert_same([{name: saved["state_dict"][f"{name}.weight"] for name in weights}], weights)
    quiet_trainer(strategy="auto", max_epochs=2, max_steps=5).fit(model, loader, ckpt_path=path)
    assert model.callback().loaded == ["public", "public"]
    assert loader.state == {"label": "public", "rank": 1 if placement else 0}


def save_in_the_parent(path):
    os.environ.pop("MASTER_PORT")
    trainer = quiet_trainer(2, {"start_method": "fork"})
    trainer.fit(JointModule(marked()), IDS)
    trainer.save_checkpoint(path)


def test_the_parent_of_a_fork_saves_each_callbacks_entries_as_its_models(tmp_path):
    with Ranks(1) as own:
        own.run(save_in_the_parent, tmp_path / "joint.ckpt")
    for name in ("private", "public"):
        extract_model(tmp_path / "joint.ckpt", name, tmp_path / name)
        assert torch.load(tmp_path / name)["same key"] == name
    assert not holds_secret(tmp_path / "public")


def test_what_an_earlier_file_does_not_assign_to_the_model_stays_out(tmp_path):
    whole = {
        "state_dict": {"public.w": torch.ones(1), "private.w": torch.tensor([SECRET])},
        "callbacks": {"public/Noting": {"n": 1}, "private/Noting": {"n": 2}, "Noting": {"n": "private"}},
        "loops": {"fit_loop": {"state_dict": {"combined_loader": [{"at": "private"}]}}},
        "of a callback": "private",
        KEY: {"format": 1, "models": {"public": {"note": 3}, "private": {"other": 4}}},
    }
    torch.save(whole, tmp_path / "joint.ckpt")
    extract_model(tmp_path / "joint.ckpt", "public", tmp_path / "public.ckpt")
    assert torch.load(tmp_path / "public.ckpt") == {
        "state_dict": {"w": 1},
        "callbacks": {"Noting": {"n": 1}},
        "loops": {"fit_loop": {"state_dict": {"combined_loader": []}}},
        "note": 3,
        KEY: {"format": 1},
    }


def test_weights_are_recovered_from_an_earlier_file_in_which_one_models_average_replaced_all(tmp_path):
    whole = {
        "state_dict": {"w": torch.tensor([3.0])},
        "current_model_state": {"a.w": torch.tensor([1.0]), "b.w": torch.tensor([2.0])},
        "averaging_state": {"n_averaged": torch.tensor(5)},
        "callbacks": {"b/WeightAveraging": {"latest_update_step": 5}},
        KEY: {"format": 1, "models": {"a": {}, "b": {}}},
    }
    torch.save(whole, tmp_path / "joint.ckpt")
    for name in "ab":
        extract_model(tmp_path / "joint.ckpt", name, tmp_path / name)
    assert torch.load(tmp_path / "a") == {"state_dict": {"w": 1}, "callbacks": {}, KEY: {"format": 1}}
    saved = torch.load(tmp_path / "b")
    assert (saved["state_dict"], saved["current_model_state"]) == ({"w": 3}, {"w": 2})


def fit_averaged(where, folder, resume=False):
    averaging = callbacks.EMAWeightAveraging(decay=0.7)
    models = marked(**{where: averaging} if where != "trainer" else {})
    saver = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)
    others = [saver, averaging] if where == "trainer" else [saver]
    trainer = quiet_trainer(2, callbacks=others, enable_checkpointing=True, max_epochs=2)
    trainer.fit(JointModule(models), IDS, ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    return models["public"].weights()


@needs_lightning_2_6
@pytest.mark.parametrize("where", ["trainer", "private", "public"])
def test_averaged_models_resume_load_and_are_extracted(ranks, where, tmp_path):
    unbroken = ranks(2).run(fit_averaged, where, tmp_path)[0]
    assert_same(ranks(2).run(fit_averaged, where, tmp_path, True), unbroken)
    loaded = JointModule.load_from_checkpoint(tmp_path / "epoch=1.ckpt", models=marked())
    torch.testing.assert_close(loaded["public"].weights(), unbroken)
    extract_model(tmp_path / "epoch=1.ckpt", "public", path := tmp_path / "public.ckpt")
    saved = torch.load(path, weights_only=True)
    assert not holds_secret(path)
    assert torch.equal(saved["state_dict"]["head.weight"], unbroken["head"])
    if where == "private":
        assert not saved.keys() & {"current_model_state", "averaging_state"}
    else:
        assert saved["current_model_state"].keys() == saved["state_dict"].keys()
        assert saved["averaging_state"]["n_averaged"] == 8
        assert saved["callbacks"]["EMAWeightAveraging"] == {"latest_update_step": 8}


def with_own_optimizer(lr):
    def build(parameters):
        optimizer = torch.optim.Adagrad(parameters, lr=lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    return Tiny(shared(optimizer=build, storage_dtype=torch.bfloat16))


def fit_and_save(build, epochs, save, load=None):
    trainer = quiet_trainer(1, max_epochs=epochs)
    trainer.fit(build(), IDS, ckpt_path=load)
    trainer.save_checkpoint(save)


def two_with_own_optimizers():
    return JointModule({"a": with_own_optimizer(0.3), "b": with_own_optimizer(0.1)})


def test_an_extracted_model_resumes_with_its_tables_own_optimizer_and_rounding(ranks, tmp_path):
    half, unbroken, resumed = (tmp_path / name for name in ("half", "unbroken", "resumed"))
    ranks(1).run(fit_and_save, two_with_own_optimizers, 1, half)
    ranks(1).run(fit_and_save, two_with_own_optimizers, 2, unbroken, half)
    extract_model(half, "b", half)
    ranks(1).run(fit_and_save, partial(with_own_optimizer, 0.1), 2, resumed, half)
    assert torch.equal(*(torch.load(p)["state_dict"][k + "embed.weight"] for p, k in ((resumed, ""), (unbroken, "b."))))
    assert torch.load(half)["state_dict"]._metadata["embed"]["rounding"]
