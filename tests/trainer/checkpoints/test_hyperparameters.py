"""A checkpoint holds no table among its hyperparameters, and never builds another model than the one that it saved."""

from argparse import Namespace
from collections import OrderedDict
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn

from lightning_sharedemb import JointModule, KeyedEmbedding, extract_model
from tests.support.models import IDS, Tiny, plain, shared
from tests.support.scenario import quiet_trainer


@dataclass
class Settings:
    embed: nn.Module
    scale: int


class Configured(Tiny):
    """Without its argument it would load, with another scale and another padding."""

    def __init__(self, config=None):
        if isinstance(config, nn.Module):
            embed, scale = config, 8
        elif isinstance(config, list | tuple):
            embed, scale = config
        else:
            entries = vars(config) if isinstance(config, Namespace | Settings) else config or {}
            embed, scale = entries.get("embed"), entries.get("scale", 1)
        super().__init__(embed)
        self.save_hyperparameters()
        self.scale = scale


class SavesItsConfig(Tiny):
    def __init__(self, config=None):
        super().__init__(config.get("embed"))
        self.save_hyperparameters(config)
        self.scale = config.get("scale", 1)


FORMS = {
    "table": (Configured, lambda table: table),
    "dict": (Configured, lambda table: {"embed": table, "scale": 8, "share": Fraction(1, 3)}),
    "ordered dict": (Configured, lambda table: OrderedDict(embed=table, scale=8)),
    "list": (Configured, lambda table: [table, 8]),
    "namespace": (Configured, lambda table: Namespace(embed=table, scale=8)),
    "dataclass": (Configured, lambda table: Settings(table, 8)),
    "whole dict": (SavesItsConfig, lambda table: {"embed": table, "scale": 8}),
}


def fit_and_save(build, size, path):
    model, trainer = build(), quiet_trainer(size or 1, {} if size else "auto", max_steps=1)
    trainer.fit(model, IDS)
    trainer.save_checkpoint(path)
    return None if isinstance(model, JointModule) else model.weights()


def save_all_forms(size, make, folder):
    return {
        name: fit_and_save(partial(cls, form(make(padding_idx=0))), size, folder / name)
        for name, (cls, form) in FORMS.items()
    }


@pytest.mark.parametrize(("size", "make"), [(0, shared), (2, shared), (2, plain)])
def test_an_argument_that_held_a_table_must_be_passed_again(ranks, size, make, tmp_path):
    weights = ranks(size or 1).run(save_all_forms, size, make, tmp_path)[0]
    for name, (cls, form) in FORMS.items():
        saved = torch.load(tmp_path / name, weights_only=True)
        assert saved.get("hyper_parameters", {}) == ({} if cls is Configured else {"scale": 8})
        with pytest.raises(TypeError, match=rf"lacks the argument 'config'.*{cls.__name__}.load_from.*config=\.\.\."):
            cls.load_from_checkpoint(tmp_path / name)
        model = cls.load_from_checkpoint(tmp_path / name, config=form(nn.Embedding(10, 3, padding_idx=0)))
        assert model.scale == 8
        torch.testing.assert_close(model.weights(), weights[name])


class Base(Tiny):
    def __init__(self, embed=None, rate=1):
        embed = shared() if embed is None else embed
        super().__init__(embed)
        self.save_hyperparameters()


class MakesItsTable(Base):
    def __init__(self, rate):
        super().__init__(shared(padding_idx=0), rate)


class PassesTheRestOn(Base):
    def __init__(self, **options):
        super().__init__(plain(padding_idx=0), **options)


def save_those_that_make_their_table(folder):
    return [
        fit_and_save(partial(cls, rate=5), 1, folder / cls.__name__) for cls in (Base, MakesItsTable, PassesTheRestOn)
    ]


def test_a_table_that_the_constructor_makes_need_not_be_passed(ranks, tmp_path):
    weights = ranks(1).run(save_those_that_make_their_table, tmp_path)[0]
    for cls, expected in zip((Base, MakesItsTable, PassesTheRestOn), weights):
        model = cls.load_from_checkpoint(tmp_path / cls.__name__)
        assert model.hparams.rate == 5
        torch.testing.assert_close(model.weights(), expected)


@pytest.mark.parametrize("options", [{"padding_idx": 0}, {"dtype": torch.float64}, {"optimizer": torch.optim.SGD}])
def test_a_default_that_differs_from_the_table_that_was_passed_is_refused(options, tmp_path):
    trainer = quiet_trainer(strategy="auto")
    trainer.strategy.connect(Base(shared(**options)))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(TypeError, match="lacks the argument 'embed'"):
        Base.load_from_checkpoint(tmp_path / "a.ckpt")


class Data(L.LightningDataModule):
    def __init__(self, table=None):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return IDS


def save_with_a_datamodule(path):
    trainer = quiet_trainer(1, max_steps=1)
    joint = JointModule({"a": Configured({"embed": shared(), "scale": 8}), "b": Tiny()})
    trainer.fit(joint, datamodule=Data(KeyedEmbedding(3)))
    trainer.save_checkpoint(path)


def test_an_extracted_model_and_a_datamodule_ask_for_their_tables(ranks, tmp_path):
    ranks(1).run(save_with_a_datamodule, tmp_path / "joint.ckpt")
    extract_model(tmp_path / "joint.ckpt", "a", tmp_path / "a.ckpt")
    with pytest.raises(TypeError, match="lacks the argument 'config'"):
        Configured.load_from_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(TypeError, match="lacks the argument 'table'"):
        Data.load_from_checkpoint(tmp_path / "joint.ckpt")
