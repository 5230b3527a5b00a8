"""A resume restores everything, or raises."""

import os
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.tuner import Tuner

from lightning_sharedemb import JointModule
from tests.support.interrupted import Job, trainer_for
from tests.support.models import IDS, Scored, Tiny, same_everywhere, shared
from tests.support.scenario import Loader, assert_same, quiet_trainer
from tests.support.versions import needs_lightning_2_6
from tests.trainer.checkpoints.test_rescue import ema, fail


def with_scheduler(kind):
    def configure(self):
        optimizer = torch.optim.Adagrad(self.parameters())
        return [optimizer], [kind(optimizer, 1)] if kind else []

    return configure


def build(own=None, scheduler=None, average=None, names=None):
    model = Scored(shared(optimizer=own), configure_optimizers=with_scheduler(scheduler))
    if names:
        model = JointModule({name: Scored(configure_optimizers=with_scheduler(None)) for name in names})
    return model, Job(average)


SGD, STEP, EXPONENTIAL, COSINE = (
    partial(torch.optim.SGD, lr=0.1),
    torch.optim.lr_scheduler.StepLR,
    torch.optim.lr_scheduler.ExponentialLR,
    torch.optim.lr_scheduler.CosineAnnealingLR,
)


@pytest.mark.parametrize(
    ("saved", "resumed", "match"),
    [
        ({}, {"own": torch.optim.Adagrad}, "holds 1 optimizers and the run has 2"),
        ({"own": SGD}, {}, "holds 2 optimizers and the run has 1"),
        ({}, {"own": SGD}, "another optimizer steps now"),
        ({"names": "ab"}, {"names": "ba"}, "each other's state"),
        ({"scheduler": STEP}, {}, "holds 1 schedulers and the run has 0"),
        ({}, {"scheduler": STEP}, "holds 0 schedulers and the run has 1"),
        ({"scheduler": STEP}, {"scheduler": COSINE}, "another scheduler than CosineAnnealingLR"),
        ({"scheduler": STEP}, {"scheduler": EXPONENTIAL}, "another scheduler than ExponentialLR"),
        ({"scheduler": EXPONENTIAL}, {"scheduler": STEP}, "another scheduler than StepLR"),
        ({"average": "swa"}, {}, "has no StochasticWeightAveraging"),
        ({}, {"average": "swa"}, "holds no average"),
        ema({"average": "ema"}, {}, "has no WeightAveraging"),
        ema({}, {"average": "ema"}, "holds no average"),
    ],
)
def test_a_resume_that_would_lose_state_is_refused(saved, resumed, match, tmp_path):
    (model, job), data = build(**saved), Loader(IDS.batches[0])
    trainer = trainer_for(job, 1, {}, max_epochs=1)
    trainer.fit(model, data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    model, job = build(**resumed)
    with pytest.raises(ValueError, match=match):
        trainer_for(job, 1, {}).fit(model, data, ckpt_path=tmp_path / "a.ckpt")


def test_a_table_may_gain_an_optimizer_that_has_no_state(tmp_path):
    trainer, model = quiet_trainer(), Tiny(shared(optimizer=SGD))
    trainer.fit(Tiny(), IDS)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    quiet_trainer(max_epochs=2).fit(model, IDS, ckpt_path=tmp_path / "a.ckpt")
    assert_same([model.weights()], same_everywhere(2))


def test_a_resume_is_refused_if_the_tuner_has_made_lightning_forget_it(tmp_path):
    trainer = quiet_trainer()
    trainer.fit(Tiny(), IDS)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    finder = LearningRateFinder(num_training_steps=2, update_attr=False)
    trainer = quiet_trainer(max_epochs=2, default_root_dir=tmp_path, callbacks=[finder])
    with pytest.raises(ValueError, match="Resume without that callback"):
        trainer.fit(Tiny(), IDS, ckpt_path=tmp_path / "a.ckpt")


@needs_lightning_2_6  # An earlier one leaves its own file behind.
def test_an_error_in_the_search_for_a_learning_rate_is_not_hidden_by_the_checks_of_a_resume(tmp_path):
    with pytest.raises(ZeroDivisionError):
        Tuner(quiet_trainer(default_root_dir=tmp_path)).lr_find(Tiny(on_before_backward=fail), IDS, update_attr=False)
    assert not os.listdir(tmp_path)
