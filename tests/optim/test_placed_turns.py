"""Placed models take turns at the hooks that use gradients, so those act in the order of one process."""

import random
from itertools import product
from types import MethodType

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_sharedemb import JointModule
from tests.support.models import IDS, Tiny, plain, shared
from tests.support.scenario import assert_same, code_paths, quiet_trainer
from tests.support.sweeps import draws

HOOKS = "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"
IN_THE_STEP = "before step", "pre-hook", "post-hook", "after step"
CALLBACKS = {f"callback {hook}": hook for hook in HOOKS[:2]}
BEFORE_THE_STEP = [when for hook in HOOKS for when in (f"callback {hook}", hook) if when in (*HOOKS, *CALLBACKS)]
ORDER = [(name, when) for when in BEFORE_THE_STEP for name in "ab"] + list(product("ab", IN_THE_STEP))


def note_the_norm(model):
    if model.embed.weight.grad is not None:
        model.noted += model.embed.weight.grad.norm()


def scale_the_table(model):
    if model.embed.weight.grad is not None:
        model.embed.weight.grad.mul_(3)


USES = {
    "clip by norm": lambda model: model.clip_gradients(model.optimizers(), 0.5, "norm"),
    "clip by value": lambda model: model.clip_gradients(model.optimizers(), 0.3, "value"),
    "drop": lambda model: model.optimizers().zero_grad(),
    "zero": lambda model: model.optimizers().zero_grad(set_to_none=False),
    "drop all": lambda model: model.zero_grad(),
    "zero all": lambda model: model.zero_grad(set_to_none=False),
    "note the norm": note_the_norm,
    "read rows": lambda model: model.noted.add_(model.embed(torch.arange(10)).detach().sum()),
    "scale": scale_the_table,
}


def two_models(table, shares_the_head):
    """The first steps whatever they share."""
    a, b = Tiny(table), Tiny(table)
    b.own = torch.nn.Parameter(torch.tensor(0.5))
    b.training_step = MethodType(lambda self, ids, _: self.loss(ids) * self.own, b)
    b.head = a.head if shares_the_head else b.head
    for model in a, b:
        model.register_buffer("noted", torch.zeros(()))
    return {"a": a, "b": b}


def outcome(models):
    found = {f"{name}.{key}": value for name, model in models.items() for key, value in model.weights().items()}
    return {**found, "own": models["b"].own.detach(), "noted": torch.stack([each.noted for each in models.values()])}


def add_uses(model, uses):
    def at(when):
        def hook(*_, **__):
            if when in uses:
                USES[uses[when]](model)

        return hook

    def optimizer_step(self, epoch, index, optimizer, closure):
        at("before step")()
        optimizer.step(closure)
        at("after step")()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        optimizer.register_step_pre_hook(at("pre-hook"))
        optimizer.register_step_post_hook(at("post-hook"))
        return optimizer

    hooks = {hook: at(hook) for hook in HOOKS if hook in uses}
    callback = LambdaCallback(**{hook: at(when) for when, hook in CALLBACKS.items() if when in uses})
    hooks["configure_callbacks"] = lambda self: [callback]
    if uses.keys() & {"before step", "after step"}:
        hooks["optimizer_step"] = optimizer_step
    if uses.keys() & {"pre-hook", "post-hook"}:
        hooks["configure_optimizers"] = configure_optimizers
    for name, hook in hooks.items():
        setattr(model, name, MethodType(hook, model))


def fit(strategy, uses, shares_the_head, like_nccl=False, kind=JointModule):
    models = two_models(shared(), shares_the_head)
    for name, model in models.items():
        add_uses(model, {when: use for (who, when), use in uses.items() if who == name})
    size = max(map(max, strategy["placement"].values())) + 1
    with code_paths(like_nccl=like_nccl):
        quiet_trainer(size, strategy).fit(kind(models), {"a": IDS, "b": IDS})
    return outcome(models)


def in_plain_torch(uses, shares_the_head):
    models = two_models(plain(sparse=False), shares_the_head)
    a, b = models.values()
    own = {"a": list(a.parameters()), "b": list(set(b.parameters()) - set(a.parameters()))}
    for name, model in models.items():
        optimizer = torch.optim.SGD(own[name], lr=0.1)
        model.optimizers = lambda optimizer=optimizer: optimizer
        model.clip_gradients = clip
    for ids in IDS:
        for model in a, b:
            model.zero_grad()
        (a.training_step(ids, 0) + b.training_step(ids, 0)).backward()
        for name, when in ORDER:
            if when == "post-hook":
                models[name].optimizers().step()
            if (name, when) in uses:
                USES[uses[name, when]](models[name])
    return outcome(models)


def clip(optimizer, limit, kind):
    if parameters := [each for each in optimizer.param_groups[0]["params"] if each.grad is not None]:
        getattr(torch.nn.utils, f"clip_grad_{kind}_")(parameters, limit)


@pytest.mark.sweep
@pytest.mark.parametrize("shares_the_head", [False, True])
@pytest.mark.parametrize("use", ["drop", "zero", "clip by value", "read rows"])
@pytest.mark.parametrize("when", ["post-hook", "after step"])
@pytest.mark.parametrize("own_ranks", [[1], [0, 1]])
def test_what_follows_a_step_comes_after_the_update(ranks, transport, own_ranks, when, use, shares_the_head):
    strategy = {"placement": {"a": own_ranks, "b": [0]}, "transport": transport}
    case = {("a", when): use}, shares_the_head
    assert_same(ranks(2).run(fit, strategy, *case), in_plain_torch(*case))


@pytest.mark.sweep
@pytest.mark.parametrize("when", [*BEFORE_THE_STEP, "before step"])
@pytest.mark.parametrize("use", ["scale", "note the norm"])
def test_a_model_on_all_ranks_follows_the_clipping_of_a_placed_one(ranks, when, use):
    case = {("a", when): "clip by value", ("b", when): use}, False
    assert_same(ranks(2).run(fit, {"placement": {"a": [1], "b": [0, 1]}}, *case), in_plain_torch(*case))


class ScalesAfterItsModels(JointModule):
    def on_before_optimizer_step(self, optimizer):
        super().on_before_optimizer_step(optimizer)
        scale_the_table(self["a"])

    def configure_gradient_clipping(self, *arguments, **options):
        super().configure_gradient_clipping(*arguments, **options)
        scale_the_table(self["a"])


@pytest.mark.parametrize("when", BEFORE_THE_STEP[2:])
def test_a_subclass_finds_the_gradient_as_its_models_have_left_it(ranks, when):
    uses = {("a", when): "clip by value"}
    found = ranks(2).run(fit, {"placement": {"a": [1], "b": [0]}}, uses, False, kind=ScalesAfterItsModels)
    assert_same(found, in_plain_torch(uses | {("b", hook): "scale" for hook in HOOKS[1:]}, False))


def fit_a_subclass_that_the_trainer_clips(placement):
    models = two_models(shared(), False)
    trainer = quiet_trainer(2, {"placement": placement}, gradient_clip_val=0.3, gradient_clip_algorithm="value")
    trainer.fit(ScalesAfterItsModels(models), IDS)
    return outcome(models)


def test_a_subclass_finds_the_gradient_as_the_trainer_has_clipped_it(ranks):
    found = ranks(2).run(fit_a_subclass_that_the_trainer_clips, {"a": [1], "b": [0]})
    assert_same(found, ranks(2).run(fit_a_subclass_that_the_trainer_clips, None)[0])


def fit_with_an_extra_pass(placement):
    a, b = Tiny(), Tiny()
    callback = LambdaCallback(on_before_optimizer_step=lambda *_: (b.embed(IDS.batches[0]).sum() * 9).backward())
    trainer = quiet_trainer(2, {"placement": placement}, callbacks=[callback], gradient_clip_val=0.5)
    trainer.fit(JointModule({"a": a, "b": b}), IDS)
    return b.weights()


def test_a_placed_models_clipping_counts_a_callbacks_own_pass(ranks):
    found = ranks(2).run(fit_with_an_extra_pass, {"a": [0, 1], "b": [1]})
    assert_same(found, ranks(2).run(fit_with_an_extra_pass, None)[0])


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def clear_after_the_step(placement, when, use, turns):
    """The table's update comes last, since it has its own optimizer or it is the other model's turn."""
    models = two_models(shared(optimizer=None if turns else sgd), False)
    add_uses(models["b"], {when: use})
    quiet_trainer(2, {"placement": placement}).fit(JointModule(models, turns=turns), {"a": IDS, "b": IDS})
    return outcome(models)


@pytest.mark.sweep
@pytest.mark.parametrize("turns", [None, ["a", "b"]])
@pytest.mark.parametrize("use", ["drop all", "zero all"])
@pytest.mark.parametrize("when", ["post-hook", "after step"])
@pytest.mark.parametrize("placement", [None, {"a": [1], "b": [0]}])
def test_clearing_after_a_step_raises_if_an_update_would_be_lost(ranks, placement, when, use, turns):
    ranks(2).fails(RuntimeError, "has yet to apply", clear_after_the_step, placement, when, use, turns)
    as_advised = ranks(2).run(clear_after_the_step, placement, when, "drop", turns)
    assert_same(as_advised, ranks(2).run(clear_after_the_step, None, None, None, turns)[0])


PLACEMENTS = [
    {"a": [0, 1], "b": [1, 2]},
    {"a": [2], "b": [0, 1, 2]},
    {"a": [0, 1, 2], "b": [1]},
    {"a": [1, 2], "b": [0]},
]


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(draws(4, 200)))
def test_any_uses_in_any_hooks_give_the_result_of_torch(ranks, seed):
    chance, uses = random.Random(seed), {}
    placement = PLACEMENTS[seed % len(PLACEMENTS)]
    for name, when in chance.sample(ORDER, 5):
        if when in IN_THE_STEP and any(who == name and other in IN_THE_STEP for who, other in uses):
            continue  # These are one hook, in which a norm raises after clipping.
        uses[name, when] = chance.choice([use for use in USES if use != "scale" or len(placement[name]) == 3])
    strategy = {"placement": placement, "transport": chance.choice(["shared_memory", "collective"])}
    case = uses, chance.random() < 0.5
    assert_same(ranks(3).run(fit, strategy, *case, chance.random() < 0.3), in_plain_torch(*case), 1e-4)
