"""A job with everything that a rescue checkpoint must hold, and what plain Lightning makes of it in one process."""

import copy
from functools import cache
from typing import NamedTuple

import lightning as L
import torch
from lightning.pytorch import callbacks

from tests.support.models import IDS, Scored, plain, shared
from tests.support.scenario import quiet_trainer

EPOCHS = 3


class Job(NamedTuple):
    average: str | None = None
    accumulate: int = 1
    validates: bool = True
    is_manual: bool = False


class Resumable:
    """A loader that saves its position. Every rank reads the same batches."""

    position = 0

    def __len__(self):
        return len(IDS)

    def __iter__(self):
        self.position %= len(self)
        while self.position < len(self):
            self.position += 1
            yield IDS.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Scheduled(Scored):
    def __init__(self, job, embed, **hooks):
        super().__init__(embed, **hooks)
        self.job, self.automatic_optimization = job, not job.is_manual

    def training_step(self, batch, batch_idx):
        if not self.job.is_manual:
            return self.loss(batch)
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.lr_scheduler_step(self.lr_schedulers(), None)

    def configure_optimizers(self):
        optimizer = torch.optim.Adagrad(self.parameters(), lr=0.1, initial_accumulator_value=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "epoch" if self.job.average == "swa" else "step"}]


class Rescuing(callbacks.OnExceptionCheckpoint):
    def teardown(self, *_, **__):
        """Lightning would remove the file after a run that succeeds."""


class OnAnyRanks(L.Callback):
    def on_load_checkpoint(self, trainer, module, checkpoint):
        checkpoint["lightning_sharedemb"].pop("loaders", None)


def averaging(job):
    if job.average == "swa":
        return [callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=2)]
    if job.average == "by epoch":
        return [callbacks.EMAWeightAveraging(decay=0.7, update_every_n_steps=0, update_starting_at_epoch=0)]
    return [callbacks.EMAWeightAveraging(decay=0.7)] if job.average else []


def trainer_for(job, size, strategy, before=(), after=(), **options):
    """With callbacks `before` and `after` the one that averages."""
    chosen = [*before, *averaging(job), *after]
    saves = any(isinstance(callback, callbacks.Checkpoint) for callback in chosen)
    options = {"max_epochs": EPOCHS, "num_sanity_val_steps": 0, "enable_checkpointing": saves, **options}
    return quiet_trainer(size, strategy, callbacks=chosen, accumulate_grad_batches=job.accumulate, **options)


def fit(trainer, model, **options):
    trainer.fit(model, Resumable(), IDS if model.job.validates else None, **options)
    return model.weights()


@cache
def unbroken(job):
    """The final weights, and the trained ones after each step."""
    steps = {}

    def note(trainer, module, *_):
        steps[trainer.global_step] = copy.deepcopy(module.state_dict())

    trainer = trainer_for(job, 1, "auto", [callbacks.LambdaCallback(on_train_batch_end=note)])
    return fit(trainer, Scheduled(job, plain())), steps


def check_file(path, job):
    """It holds a step of the unbroken run, and a resume ends as that run does. Returns the step."""
    saved, (final, steps) = torch.load(path), unbroken(job)
    step = saved["global_step"]
    trained = saved.get("current_model_state", saved["state_dict"])
    if step == max(steps):  # Lightning has nothing to resume, and may have put the average in place of the weights.
        assert any(
            torch.allclose(trained["embed.weight"], rows, atol=1e-5)
            for rows in (steps[step]["embed.weight"], final["embed"])
        )
        return step
    torch.testing.assert_close(trained, steps[step])
    trainer = trainer_for(job, 1, {}, [OnAnyRanks()])
    torch.testing.assert_close(fit(trainer, Scheduled(job, shared()), ckpt_path=path), final)
    assert trainer.global_step == max(steps)
    return step
