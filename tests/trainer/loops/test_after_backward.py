"""What `on_after_backward` reads and changes is what it would in one process, also if a rank has no loss."""

from itertools import product

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_sharedemb import JointModule
from tests.support.models import IDS, Tiny, plain, rank, shared
from tests.support.scenario import Loader, quiet_trainer


def clip(model):
    model.seen.append(torch.nn.utils.clip_grad_norm_(reversed([*model.parameters()]), 0.5))


def clamp(model):
    model.head.weight.grad.data.clamp_(-0.3, 0.3)
    model.log("slope", model.head.bias.grad.sum(), on_epoch=True, sync_dist=True)


def halve(model):
    for parameter in model.parameters():
        parameter.grad.mul_(0.5)


def discard_the_third(model):
    if model.trainer.fit_loop.batch_idx == 2:
        model.zero_grad()


# The rank and the number of each batch that is left out. An absent rank's loader ends before the last.
GAPS = {"none": [], "one": [(1, 1), (0, 2)], "both": [(0, 0), (1, 0), (1, 3)], "absent": [(1, 3)]}


class WithGaps(Tiny):
    def training_step(self, batch, batch_idx):
        ranks = [self.global_rank] if self.trainer.world_size > 1 else [0, 1]
        losses = [self.loss(batch[each::2]) for each in ranks if (each, batch_idx) not in self.gaps]
        return sum(losses) / len(ranks) if losses else None


def fit(size, strategy, hook, gaps, form):
    hooks = {} if form == "callback" else {"on_after_backward": hook}
    model = WithGaps((shared if size > 1 else plain)(sparse=False), **hooks)
    model.gaps, root = GAPS[gaps], model
    loader = Loader(*IDS.batches[:3]) if gaps == "absent" and size > 1 and rank() == 1 else IDS
    if form == "joint" and size > 1:
        root, loader = JointModule({"a": model, "b": Tiny()}), {"a": loader, "b": IDS}
    callbacks = [LambdaCallback(on_after_backward=lambda *_: hook(model))] * (form == "callback")
    quiet_trainer(size, strategy, accumulate_grad_batches=2, callbacks=callbacks).fit(root, loader)
    return model.weights(), model.seen


@pytest.mark.sweep
@pytest.mark.parametrize("form", ["lone", "callback", "joint"])
@pytest.mark.parametrize("hook", [clip, clamp, halve, discard_the_third])
def test_the_hook_acts_on_all_ranks_and_on_all_their_gradients(ranks, transport, hook, form):
    for case in product([hook], GAPS, [form]):
        expected = fit(1, "auto", *case)
        torch.testing.assert_close(ranks(2).run(fit, 2, {"transport": transport}, *case), [expected] * 2, msg=str(case))


class Both(L.LightningModule):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def training_step(self, batch, batch_idx):
        return self.first.loss(batch) + self.second.loss(batch)

    def on_after_backward(self):
        self.first.on_after_backward()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit_placed(size):
    def note_and_discard(self):
        self.seen.append(self.embed.weight.grad.norm())
        if len(self.seen) == 3:
            self.zero_grad()

    table = (shared if size > 1 else plain)(sparse=False)
    first, second = Tiny(table, on_after_backward=note_and_discard), Tiny(table)
    model = JointModule({"a": first, "b": second}) if size > 1 else Both(first, second)
    strategy = {"placement": {"a": [0], "b": [1]}} if size > 1 else "auto"
    quiet_trainer(size, strategy, accumulate_grad_batches=2).fit(model, IDS)
    return first.weights(), second.weights(), first.seen


def test_a_placed_models_hook_reads_the_norm_and_clears_the_gradient_while_batches_accumulate(ranks):
    torch.testing.assert_close(ranks(2).run(fit_placed, 2)[0], fit_placed(1))
