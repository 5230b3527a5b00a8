"""Under placement, clipping on a model's ranks gives one process's result beside any other edit, or raises."""

from itertools import product

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision

from lightning_sharedemb import JointModule
from tests.support.models import IDS, Tiny, plain, shared
from tests.support.scenario import assert_same, quiet_trainer
from tests.support.sweeps import SOAK

PLACEMENT = {"a": [1], "b": [0]}


def by_norm(model):
    model.clip_gradients(model.optimizers(), 0.05, "norm")


def by_value(model):
    model.clip_gradients(model.optimizers(), 0.03, "value")


def zero_the_table(model):
    model.embed.zero_grad(set_to_none=False)


def triple(model):
    model.embed.weight.grad.mul_(3)


def clamp(model):
    model.embed.weight.grad.clamp_(-0.01, 0.01)


def triple_the_whole(model):
    model.embed.weight.grad[1].mul_(3)
    model.embed.weight.grad[2].mul_(3)


PHASES = "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"
OF_CALLBACKS = triple, clamp, triple_the_whole
OF_MODELS = by_norm, by_value, zero_the_table


def fit_with_edits(placement, transport, edits, has_scaler=False):
    """Each edit comes with its hook. Those of `OF_CALLBACKS` are made in a Trainer's callback, which comes first."""

    def hook(name, kinds):
        return lambda *_, **__: [edit(a) for when, edit in edits if when == name and edit in kinds]

    a = Tiny(shared(), **{name: hook(name, OF_MODELS) for name, edit in edits if edit in OF_MODELS})
    callback = LambdaCallback(**{name: hook(name, OF_CALLBACKS) for name, edit in edits if edit in OF_CALLBACKS})
    precision = MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", init_scale=64))
    precision.forward_context = torch.enable_grad
    strategy = {"placement": placement, "transport": transport}
    trainer = quiet_trainer(2, strategy, callbacks=[callback], plugins=[precision] * has_scaler)
    trainer.fit(JointModule({"a": a, "b": Tiny(a.embed)}), IDS)
    return a.weights()


def in_plain_torch(edits, scale=1):
    a = Tiny(plain(sparse=False))
    b, own = Tiny(a.embed), list(a.parameters())
    a.optimizers = lambda: None
    a.clip_gradients = lambda _, limit, kind: getattr(torch.nn.utils, f"clip_grad_{kind}_")(own, limit)
    optimizer = torch.optim.SGD([*own, *b.head.parameters()], lr=0.1)
    for ids in IDS:
        optimizer.zero_grad()
        ((a.loss(ids) + b.loss(ids)) * scale).backward()
        for phase in PHASES:
            for edit in [edit for when, edit in edits if when == phase]:
                edit(a)
            for parameter in optimizer.param_groups[0]["params"] if phase == PHASES[0] else ():
                parameter.grad /= scale
        optimizer.step()
    return a.weights()


def pairs_of_edits():
    """In the order in which they run."""
    edits = [(phase, edit) for phase in PHASES for edit in OF_CALLBACKS * (phase != PHASES[2]) + OF_MODELS]
    for first, second in product(edits, repeat=2):
        is_in_order = edits.index(first) <= edits.index(second) or (first[0] == second[0] and second[1] in OF_MODELS)
        if is_in_order and {first[1], second[1]} & set(OF_MODELS):
            yield first, second


@pytest.mark.sweep
@pytest.mark.parametrize("has_scaler", [False, True])
@pytest.mark.parametrize("first", list(dict(pairs_of_edits())), ids=lambda each: f"{each[0]}-{each[1].__name__}")
def test_two_edits_of_a_placed_models_gradient_give_the_result_of_torch_or_raise(ranks, transport, first, has_scaler):
    seconds = [second for each, second in pairs_of_edits() if each == first]
    for second in seconds if SOAK else seconds[-3:-1]:
        case = fit_with_edits, PLACEMENT, transport, (first, second), has_scaler
        if second == (first[0], by_norm) and first[1] in (by_norm, by_value):
            ranks(2).fails(RuntimeError, "after clipping or another change", *case)
        else:
            assert_same(ranks(2).run(*case), in_plain_torch((first, second), 64 if has_scaler else 1))


def fit_with_a_misplaced_use(name):
    a = Tiny(**{"on_train_batch_end": lambda self, *_: by_value(self)} if name == "after the step" else {})
    b = Tiny(a.embed, training_step=lambda self, ids, _: self.loss(ids) * 3)
    uses = {
        "a callback's clipping": lambda trainer, joint, _: joint.clip_gradients(trainer.optimizers[0], 0.05, "norm"),
        "torch's clipping": lambda trainer, joint, _: torch.nn.utils.clip_grad_norm_(joint.parameters(), 0.05),
        "scaling where a model runs": lambda *_: a.head.weight.grad is None or triple(a),
    }
    callback = LambdaCallback(on_before_optimizer_step=uses.get(name))
    quiet_trainer(2, {"placement": PLACEMENT}, callbacks=[callback]).fit(JointModule({"a": a, "b": b}), IDS)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("after the step", "cannot clip"),
        ("a callback's clipping", "only the ranks that run 'a'"),
        ("torch's clipping", "changed a gradient differently"),
        ("scaling where a model runs", "changed a gradient differently"),
    ],
)
def test_a_use_that_would_differ_between_placed_ranks_raises(ranks, name, message):
    ranks(2).fails(RuntimeError, message, fit_with_a_misplaced_use, name)
