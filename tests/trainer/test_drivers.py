"""Clipping and unscaling act on the whole gradient, also after a backward pass that has made no exchange."""

from itertools import product

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision, Precision

from lightning_sharedemb import JointModule
from tests.support.models import IDS, Tiny, plain, rank, shared, split_ids
from tests.support.scenario import assert_same, quiet_trainer


def accumulate(self, loss):
    with self.optimizers().toggle_model(sync_grad=False):
        self.manual_backward(loss)


def accumulate_on_an_exchanged_one(self, loss):
    self.manual_backward(loss, retain_graph=True)
    accumulate(self, loss)


def bypass_the_strategy(self, loss):
    self.manual_backward(loss, retain_graph=True)
    loss.backward()


def fit(size, strategy, is_automatic=True, options=(), is_joint=False, **hooks):
    model = Tiny((plain if strategy == "auto" else shared)(sparse=False), **hooks)
    model.automatic_optimization = is_automatic
    root = JointModule({"a": model, "b": Tiny()}) if is_joint else model
    quiet_trainer(size, strategy, **dict(options)).fit(root, split_ids(size) if size > 1 else IDS)
    return model.weights()


def clip_manually(size, strategy, backward, algorithm, in_closure):
    def step(self, batch, _):
        def closure():
            optimizer.zero_grad()
            backward(self, self.loss(batch))
            self.clip_gradients(optimizer, 0.05, algorithm)

        optimizer = self.optimizers()
        optimizer.step(closure if in_closure else closure())

    return fit(size, strategy, is_automatic=False, training_step=step)


@pytest.mark.parametrize("backward", [accumulate, accumulate_on_an_exchanged_one, bypass_the_strategy])
@pytest.mark.parametrize("size", [1, 2])
def test_manual_clipping_covers_what_has_not_been_exchanged(ranks, size, backward):
    for case in product([backward], ["norm", "value"], [False, True]):
        assert_same(ranks(size).run(clip_manually, size, {}, *case), clip_manually(1, "auto", *case))


def clip(self):
    self.clip_gradients(self.optimizers(), 0.05, "norm")


def clip_each_batch(size, strategy):
    return fit(size, strategy, options={"accumulate_grad_batches": 2}, on_after_backward=clip)


def test_a_hook_clips_all_batches_so_far(ranks):
    assert_same(ranks(2).run(clip_each_batch, 2, {}), clip_each_batch(1, "auto"))


def keep_batch(self, batch, _):
    self.batch = batch
    return self.loss(batch)


def clip_between_two_passes(self, loss):
    loss.backward()
    clip(self)
    self.loss(self.batch).backward()


def add_a_pass(self, *_):
    self.loss(self.batch.flip(0) // 2).backward()


AROUND_THE_EXCHANGE = {
    "backward": clip_between_two_passes,
    "on_before_backward": lambda self, _: clip(self),
    "on_before_zero_grad": lambda self, _: clip(self),
    "on_after_backward": add_a_pass,
    "on_before_optimizer_step": add_a_pass,
}


def fit_with(size, strategy, hook, accumulation, is_joint):
    hooks = {"training_step": keep_batch, hook: AROUND_THE_EXCHANGE[hook]}
    return fit(size, strategy, options={"accumulate_grad_batches": accumulation}, is_joint=is_joint, **hooks)


@pytest.mark.sweep
@pytest.mark.parametrize("hook", AROUND_THE_EXCHANGE)
def test_a_backward_pass_after_an_exchange_gets_another(ranks, transport, hook):
    for accumulation, is_joint in product([1, 2], [False, True]):
        found = ranks(2).run(fit_with, 2, {"transport": transport}, hook, accumulation, is_joint)
        assert_same(found, fit_with(1, "auto", hook, accumulation, False))


def add_a_pass_without_a_loss():
    def step(self, batch, index):
        return None if (self.global_rank, index) == (1, 1) else keep_batch(self, batch, index)

    fit(2, {}, training_step=step, on_after_backward=add_a_pass)


def test_a_rank_without_a_loss_may_not_add_a_pass_since_its_batch_would_be_an_old_one(ranks):
    ranks(2).fails(RuntimeError, "has run a backward pass", add_a_pass_without_a_loss)


def clip_each_batch_of_a_placed_model():
    table = shared()
    joint = JointModule({"a": Tiny(table, on_after_backward=clip), "b": Tiny(table)})
    quiet_trainer(2, {"placement": {"a": [0], "b": [1]}}, accumulate_grad_batches=2).fit(joint, IDS)


def test_a_placed_model_cannot_clip_while_batches_accumulate(ranks):
    ranks(2).fails(RuntimeError, "cannot clip", clip_each_batch_of_a_placed_model)


def unscale_manually(size, strategy):
    def step(self, batch, _):
        optimizer = self.optimizers().optimizer
        optimizer.zero_grad()
        accumulate(self, self.loss(batch))
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    scaler = torch.GradScaler("cpu", init_scale=64)
    precision = MixedPrecision("16-mixed", "cpu", scaler)
    precision.forward_context = torch.enable_grad  # so that the ranks' batches round as one process's does
    return fit(size, strategy, False, {"plugins": [precision]}, training_step=step)


def test_unscaling_covers_what_has_not_been_exchanged(ranks):
    assert_same(ranks(2).run(unscale_manually, 2, {}), unscale_manually(1, "auto"))


def repair(self):
    self.embed.weight.grad.clamp_(-1, 1)


def discard(self):
    self.embed.zero_grad(set_to_none=False)


def spoil(self):
    if self.trainer.fit_loop.batch_idx == 2:
        self.embed.weight.grad.mul_(torch.inf)


def clip_by_value(self):
    self.clip_gradients(self.optimizers(), 1, "value")


def edit_before_unscaling(size, strategy, is_automatic, edit):
    """The table's gradient alone overflows in the second batch."""

    def step(self, batch, number):
        rows = self.embed(batch)
        if number == 1:
            rows.register_hook(lambda gradient: torch.full_like(gradient, torch.inf))
        loss = self.head(rows).square().mean()
        if is_automatic:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    precision = MixedPrecision("16-mixed", "cpu", scaler := torch.GradScaler("cpu", init_scale=64))
    precision.forward_context = torch.enable_grad
    weights = fit(size, strategy, is_automatic, {"plugins": [precision]}, training_step=step, on_after_backward=edit)
    return {**weights, "scale": torch.tensor(scaler.get_scale())}


@pytest.mark.sweep
@pytest.mark.parametrize("edit", [repair, discard, spoil, clip_by_value])
@pytest.mark.parametrize("is_automatic", [True, False])
@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "shared_memory"), (2, "collective")])
def test_a_scaler_judges_a_tables_gradient_as_edits_have_left_it(ranks, size, transport, is_automatic, edit):
    found = ranks(size).run(edit_before_unscaling, size, {"transport": transport}, is_automatic, edit)
    assert_same(found, edit_before_unscaling(1, "auto", is_automatic, edit))


class HalvesAfterClipping(Precision):
    def clip_grad_by_norm(self, optimizer, clip_val):
        super().clip_grad_by_norm(optimizer, clip_val)
        for parameter in self.main_params(optimizer):
            parameter.grad.mul_(0.5)


class ClampsTighter(Precision):
    def clip_grad_by_value(self, optimizer, clip_val):
        super().clip_grad_by_value(optimizer, clip_val / 4)


class SparesTheLast(Precision):
    def main_params(self, optimizer):
        return list(super().main_params(optimizer))[:-1]


def clip_with_a_plugin(size, strategy, plugin, algorithm):
    options = {"plugins": [plugin()], "gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm}
    return fit(size, strategy, True, options)


@pytest.mark.parametrize("case", [(HalvesAfterClipping, "norm"), (ClampsTighter, "value"), (SparesTheLast, "norm")])
def test_a_precision_plugins_own_clipping_is_used(ranks, case):
    assert_same(ranks(2).run(clip_with_a_plugin, 2, {}, *case), clip_with_a_plugin(1, "auto", *case))


def clip_a_tables_own_optimizer(size):
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    if size > 1:
        model = Tiny(shared(optimizer=sgd))
        quiet_trainer(size, plugins=[HalvesAfterClipping()], gradient_clip_val=0.05).fit(model, split_ids(size))
        return model.weights()
    model = Tiny(plain(sparse=False))
    for ids in IDS:
        model.zero_grad()
        model.loss(ids).backward()
        for optimizer in sgd(model.embed.parameters()), sgd(model.head.parameters()):
            HalvesAfterClipping().clip_grad_by_norm(optimizer, 0.05)
            optimizer.step()
    return model.weights()


def test_a_precision_plugins_own_clipping_covers_a_tables_own_optimizer(ranks):
    assert_same(ranks(2).run(clip_a_tables_own_optimizer, 2), clip_a_tables_own_optimizer(1))


class ScalesByRank(Precision):
    def clip_grad_by_norm(self, optimizer, clip_val):
        for parameter in self.main_params(optimizer):
            parameter.grad.mul_(1 + rank())


def clip_dense_layers_by_rank():
    model = Tiny(shared(optimizer=lambda weights: torch.optim.SGD(weights, lr=0.1)))
    quiet_trainer(2, plugins=[ScalesByRank()], gradient_clip_val=0.05).fit(model, split_ids(2))


def test_a_precision_plugin_that_clips_differently_on_each_rank_raises(ranks):
    ranks(2).fails(RuntimeError, "changed a gradient differently", clip_dense_layers_by_rank)
