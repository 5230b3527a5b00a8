"""Under placement a model's hooks run on some ranks only. What they do must still hold for the whole table."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities import grad_norm
from torch.utils.data import DataLoader, DistributedSampler

from lightning_sharedemb import JointModule
from tests.support.models import IDS, Scored, Tiny, shared
from tests.support.scenario import assert_same, quiet_trainer
from tests.support.versions import needs_lazy_adagrad
from tests.trainer.test_lightning import Thaw, trainable_only

PLACEMENT = {"a": [1], "b": [0]}


def every_second_step(self, epoch, batch_idx, optimizer, optimizer_closure):
    optimizer_closure()
    if batch_idx % 2:
        optimizer.step()


def every_second_zero(self, epoch, batch_idx, optimizer):
    if batch_idx % 2 == 0:
        optimizer.zero_grad(set_to_none=bool(epoch))


def note_norm(self, optimizer):
    self.norms.add_(grad_norm(self, 2)["grad_2.0_norm/embed.weight"])


HOOKS = {
    "freezing": {"on_train_epoch_start": lambda self: self.embed.requires_grad_(self.current_epoch == 1)},
    "skipping": {"on_before_optimizer_step": lambda self, optimizer: self.global_step % 2 and optimizer.zero_grad()},
    "accumulating": {"optimizer_step": every_second_step, "optimizer_zero_grad": every_second_zero},
    "norm": {"on_before_optimizer_step": note_norm},
    "callback": {},
    "scaling": {"on_after_backward": lambda self: self.embed.weight.grad.mul_(0.1)},
}


def fit(name, placement, transport="auto"):
    words = shared()
    a, b = Tiny(words, **HOOKS[name]), Tiny(words)
    a.register_buffer("norms", torch.zeros(()))
    scaling = [LambdaCallback(on_before_optimizer_step=lambda *_: words.weight.grad.mul_(3))] * (name == "callback")
    trainer = quiet_trainer(
        2, {"placement": placement, "transport": transport}, max_epochs=2, callbacks=scaling, gradient_clip_val=5
    )
    trainer.fit(JointModule({"a": a, "b": b}), IDS)
    return {**a.weights(), "norms": a.norms}


@pytest.mark.parametrize("name", list(HOOKS)[:-1])
def test_a_placed_models_hooks_give_the_result_without_placement(ranks, transport, name):
    assert_same(ranks(2).run(fit, name, PLACEMENT, transport), ranks(2).run(fit, name, None)[0])


def test_editing_the_tables_gradient_in_a_models_hook_is_refused(ranks):
    ranks(2).fails(RuntimeError, ["its own ranks only", "Trainer callback"], fit, "scaling", PLACEMENT)


def fit_with_a_shared_layer(placement, edit, in_callback):
    a, b = Tiny(**{} if in_callback else {"on_before_optimizer_step": lambda *_: edit(a.head.weight.grad)}), Tiny()
    b.head = a.head
    callbacks = [LambdaCallback(on_before_optimizer_step=lambda *_: edit(a.head.weight.grad))] * in_callback
    trainer = quiet_trainer(2, {"placement": placement}, callbacks=callbacks, gradient_clip_val=0.5)
    trainer.fit(JointModule({"a": a, "b": b}), IDS)
    return a.weights(), b.weights()


def halve_data(grad):
    grad.data.mul_(0.5)


@pytest.mark.parametrize("edit", [halve_data, torch.neg_])
def test_only_a_trainers_callback_may_edit_the_gradient_of_a_layer_that_placed_models_share(ranks, edit):
    ranks(2).fails(RuntimeError, ["a.head.weight", "Trainer callback"], fit_with_a_shared_layer, PLACEMENT, edit, False)
    found, expected = (ranks(2).run(fit_with_a_shared_layer, each, edit, True) for each in (PLACEMENT, None))
    torch.testing.assert_close(found, expected)


def fit_clamping_a_shared_layer(placement, hook, in_callback):
    def clamp(*_):
        a.head.weight.data.clamp_(-0.4, 0.4)

    a, b = Tiny(**{} if in_callback else {hook: clamp}), Tiny()
    b.head = a.head
    trainer = quiet_trainer(2, {"placement": placement}, callbacks=[LambdaCallback(**{hook: clamp})] * in_callback)
    trainer.fit(JointModule({"a": a, "b": b}), IDS)
    return a.weights()


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_batch_end"])
def test_only_a_trainers_callback_may_change_the_weights_of_a_layer_that_placed_models_share(ranks, hook):
    ranks(2).fails(RuntimeError, "weights of 'a.head.weight'", fit_clamping_a_shared_layer, PLACEMENT, hook, False)
    found, expected = (ranks(2).run(fit_clamping_a_shared_layer, each, hook, True) for each in (PLACEMENT, None))
    assert_same(found, expected[0])


def fit_with_harmless_edits(placement):
    def clip_and_clamp(self):
        self.clip_gradients(self.optimizers(), 0.5, "norm")
        self.unstepped.grad.clamp_(-0.1, 0.1)

    def own(self):
        return torch.optim.SGD([self.embed.weight, *self.head.parameters()], lr=0.1)

    hooks = {"configure_optimizers": own, "training_step": lambda self, ids, _: self.loss(ids) * self.unstepped}
    a, b = Tiny(on_after_backward=clip_and_clamp, **hooks), Tiny(**hooks)
    b.head = a.head
    a.unstepped = b.unstepped = torch.nn.Parameter(torch.ones(()))
    scaling = LambdaCallback(on_before_optimizer_step=lambda *_: a.head.weight.grad.mul_(0.3))
    quiet_trainer(2, {"placement": placement}, callbacks=[scaling]).fit(JointModule({"a": a, "b": b}), IDS)
    return a.weights()


def test_rounding_and_a_layer_that_nobody_steps_are_not_refused(ranks):
    assert_same(ranks(2).run(fit_with_harmless_edits, PLACEMENT), ranks(2).run(fit_with_harmless_edits, None)[0])


def with_own_sampler():
    data = DataLoader(range(8), 2, sampler=DistributedSampler(range(8), 2, 0))
    quiet_trainer(2, {"placement": PLACEMENT}).fit(JointModule({"a": Tiny(), "b": Tiny()}), {"a": data, "b": IDS})


def test_a_placed_models_sampler_for_all_ranks_is_refused(ranks):
    ranks(2).fails(ValueError, ["'a'", "for 2 ranks", "distributed_sampler_kwargs"], with_own_sampler)


class Stateful(Scored):
    count = 0

    def on_train_batch_end(self, *_):
        self.count += 1

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state

    def configure_callbacks(self):
        return [Noting(), ThawHead()]

    configure_optimizers = trainable_only


class Noting(L.Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["noted"] = trainer.global_rank


class ThawHead(Thaw):
    def freeze_before_training(self, module):
        self.freeze(module.head)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 0:
            self.unfreeze_and_add_param_group(module.head, optimizer, lr=0.3)
        self.make_trainable(module.head)  # Lightning freezes it again when it resumes


def fit_stateful(epochs, load, save):
    words = shared()
    joint = JointModule({"a": Stateful(words), "b": Scored(words)})
    in_sanity_check = LambdaCallback(on_validation_end=lambda trainer, _: trainer.callback_metrics["a/score"])
    trainer = quiet_trainer(2, {"placement": PLACEMENT}, max_epochs=epochs, callbacks=[in_sanity_check])
    trainer.fit(joint, IDS, IDS, ckpt_path=load)
    trainer.save_checkpoint(save)
    return joint["a"].weights()


@needs_lazy_adagrad
def test_a_checkpoint_holds_all_state_of_a_model_that_rank_zero_does_not_run(ranks, tmp_path):
    path = tmp_path / "joint.ckpt"
    unbroken = ranks(2).run(fit_stateful, 2, None, path)[0]
    ranks(2).run(fit_stateful, 1, None, path)
    assert_same(ranks(2).run(fit_stateful, 2, path, path), unbroken)
    checkpoint = torch.load(path)
    assert (checkpoint["state_dict"]["a._extra_state"], checkpoint["noted"]) == (8, 1)
