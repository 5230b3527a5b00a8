"""Under placement, a Trainer's callback reads the same logged values on every rank as it does without."""

from functools import partial

import lightning as L
import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_sharedemb import JointModule
from tests.support.models import IDS, Tiny, shared
from tests.support.scenario import quiet_trainer

# Placed models evaluate side by side, so the hooks of an evaluation's batches are not among these.
HOOKS = [name for name in vars(L.Callback) if name.startswith(("on_train", "on_before", "on_after", "on_sanity"))]
HOOKS += [f"on_{stage}_{moment}" for stage in ("validation", "test") for moment in ("start", "epoch_end", "end")]


class Logging(Tiny):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), on_step=True, on_epoch=True, prog_bar=True, batch_size=4)
        return loss

    def on_after_backward(self):
        self.log("slope", self.head.bias.grad.sum())

    def on_train_epoch_end(self):
        self.log("bias", self.head.bias.sum())

    def validation_step(self, batch, batch_idx):
        self.log("score", self.loss(batch), batch_size=4)
        if self.current_epoch == 0:
            self.log("first", self.loss(batch), batch_size=4)

    test_step = validation_step


def read_values(placement, accumulation):
    def read(hook, trainer, *_, **__):
        kinds = trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics
        seen.append((hook, *({key: round(float(value), 4) for key, value in kind.items()} for kind in kinds)))

    seen, words = [], shared()
    callback = LambdaCallback(**{hook: partial(read, hook) for hook in HOOKS})
    options = {"max_epochs": 2, "accumulate_grad_batches": accumulation, "callbacks": [callback]}
    trainer = quiet_trainer(2, {"placement": placement}, **options)
    joint = JointModule({name: Logging(words) for name in "ab"})
    trainer.fit(joint, IDS, {"a": IDS, "b": IDS})
    trainer.test(joint, {"a": IDS, "b": IDS}, verbose=False)
    return seen


@pytest.mark.sweep
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("placement", [{"a": [0], "b": [1]}, {"a": [0, 1], "b": [1]}])
def test_a_callback_reads_the_latest_values_of_a_model_that_runs_elsewhere(ranks, placement, accumulation):
    expected, _ = ranks(2).run(read_values, None, accumulation)
    for seen in ranks(2).run(read_values, placement, accumulation):
        assert seen == expected
