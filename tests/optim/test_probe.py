"""An optimizer that the package does not know gives the result of one process, or is refused."""

import functools
import itertools
from functools import partial
from types import MethodType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim

from lightning_sharedemb import JointModule, RowWiseAdagrad
from tests.support.models import IDS, Tiny, plain, shared, start, whole
from tests.support.ranks import Ranks
from tests.support.scenario import Loader, assert_same, quiet_trainer

BATCHES = Loader(*IDS.batches * 5)
LATE = 15
"""Later than the last step of the trial, and earlier than that of BATCHES."""


class Descent(optim.Optimizer):
    """SGD. `begin` runs once in a step, and `change` turns a parameter's gradient into its update."""

    def __init__(self, params, change=lambda self, p, grad: grad, begin=lambda self: None, **attributes):
        super().__init__(params, {"lr": 0.02, "count": torch.zeros(())})
        vars(self).update(change=change, begin=begin, **attributes)

    @torch.no_grad()
    def step(self, closure=None):
        self.loss = closure and torch.enable_grad()(closure)()
        self.begin(self)
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.state[p]["step"] = self.state[p].get("step", 0) + 1
                    p.sub_(self.change(self, p, p.grad.to_dense()), alpha=group["lr"])
        return vars(self).pop("loss")


def counting(advance, read, **attributes):
    """Its rate changes late, so only a right count gives the right rows."""
    return lambda params: Descent(
        params,
        lambda self, p, grad: grad * (3 if read(self) > LATE else 1),
        advance,
        **{name: make() for name, make in attributes.items()},
    )


def counting_in_its_class(params):
    class Counting(Descent):
        calls = 0

    def advance(self):
        Counting.calls += 1

    return Counting(params, lambda self, p, grad: grad * (3 if Counting.calls > LATE else 1), advance)


def counting_in_a_closure(params):
    calls = 0

    class Counting(Descent):
        def step(self, closure=None):
            nonlocal calls
            calls += 1
            return super().step(closure)

    return Counting(params, lambda self, p, grad: grad * (3 if calls > LATE else 1))


class WarmAdamW(optim.AdamW):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        for group in self.param_groups:
            group.update(lr=0.05 * min(1, self.steps / LATE), eps=1e-4)
        return super().step(closure)


class Halved(optim.SGD):
    @functools.wraps(optim.SGD.step)
    def step(self, closure=None):
        loss = closure and closure()
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.grad = p.grad / 2
        super().step()
        return loss


class Doubled(RowWiseAdagrad):
    @staticmethod
    def _update(weight, grad, state, group):
        RowWiseAdagrad._update(weight, grad, state, {**group, "lr": 2 * group["lr"]})


class ByName(Descent):
    def __init__(self, params):
        named = [(f"{tuple(p.shape)}", p) for p in params]
        super().__init__(named, lambda self, p, grad: grad * (1 + ("(10, 3)" in self.names_of(p))))

    def names_of(self, parameter):
        group = self.param_groups[0]
        return [name for name, p in zip(group.get("param_names", ()), group["params"]) if p is parameter]


def marked(params):
    params = list(params)
    params[0].boost = 3
    return Descent(params, lambda self, p, grad: grad * getattr(p, "boost", 1))


RIGHT = {
    "a count in an attribute": counting(lambda s: setattr(s, "t", s.t + 1), lambda s: s.t, t=int),
    "a count in a tensor": counting(lambda s: s.t.add_(1), lambda s: s.t, t=lambda: torch.zeros(())),
    "a count in an array": counting(lambda s: s.t.__iadd__(1), lambda s: s.t[0], t=lambda: np.zeros(1)),
    "a count in a list": counting(lambda s: s.t.append(None), lambda s: len(s.t), t=list),
    "a count in an object": counting(
        lambda s: setattr(s.t, "n", s.t.n + 1), lambda s: s.t.n, t=lambda: SimpleNamespace(n=0)
    ),
    "a count in the group": counting(
        lambda s: s.param_groups[0]["count"].add_(1), lambda s: s.param_groups[0]["count"]
    ),
    "a count in the state": counting(lambda s: s.state.update(t=s.state.get("t", 0) + 1), lambda s: s.state["t"]),
    "a count in the class": counting_in_its_class,
    "a count in a closure": counting_in_a_closure,
    "a warm-up in a subclass": WarmAdamW,
    "a wrapped step": partial(Halved, lr=0.05),
    "an overridden helper": partial(Doubled, lr=0.05, initial_accumulator_value=0.1),
    "names": ByName,
    "an attribute of the weight": marked,
    "a norm of each row": partial(Descent, change=lambda self, p, grad: grad / (1 + grad.norm(dim=-1, keepdim=True))),
    **{kind.__name__: kind for kind in (optim.Adadelta, optim.Adamax, optim.ASGD, optim.RAdam, optim.Rprop)},
    "foreach": partial(optim.NAdam, eps=1e-4, foreach=True),
}


def two_tables(name, make, is_own):
    """The second table has no gradient in every third step."""

    def step(self, ids, batch_idx):
        return self.loss(ids) + (self.second(ids).sin().mean() if batch_idx % 3 else 0)

    def configure(self):
        return RIGHT[name]([self.embed.weight, *self.head.parameters(), *([] if is_own else [self.second.weight])])

    model = Tiny(make(), training_step=step, configure_optimizers=configure)
    model.second = make(optimizer=RIGHT[name]) if is_own and make is shared else make()
    return model


def fit_a_right_one(name, is_own):
    model = two_tables(name, shared, is_own)
    quiet_trainer(2).fit(model, BATCHES)
    return {**model.weights(), "second": whole(model.second)}


@pytest.mark.sweep
@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("is_own", [False, True])
def test_unknown_optimizers_give_the_result_of_one_process(ranks, name, is_own):
    model = two_tables(name, partial(plain, sparse=False), is_own)
    optimizers = [model.configure_optimizers(), *([RIGHT[name]([model.second.weight])] if is_own else [])]
    for index, ids in enumerate(BATCHES):
        model.zero_grad()
        model.training_step(ids, index).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_same(ranks(2).run(fit_a_right_one, name, is_own), {**model.weights(), "second": whole(model.second)})


class CountingGlobally(Descent):
    def step(self, closure=None):
        global calls
        calls += 1
        return super().step(closure)


def compile_and_then_use_adamw():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    model = Tiny(shared(sparse=True), configure_optimizers=lambda self: optim.AdamW(self.parameters()))
    quiet_trainer().fit(model, Loader(torch.tensor([3])))
    return (whole(model.embed) != start()).any(1).nonzero().flatten().tolist()


def test_adamw_stays_known_once_the_compiler_has_wrapped_its_methods():
    with Ranks(1) as fresh:
        assert fresh.run(compile_and_then_use_adamw) == [[3]]


def test_a_global_count_of_steps_is_that_of_one_process():
    global calls
    calls = 0
    quiet_trainer().fit(Tiny(configure_optimizers=lambda self: CountingGlobally(self.parameters())), IDS)
    assert calls == len(IDS)


class Lookahead(optim.Optimizer):
    def __init__(self, params):
        self.inner = optim.SGD(params, lr=0.1)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        return self.inner.step(closure)


def with_replaced_step(params):
    optimizer = optim.SGD(params, lr=0.1)
    original = optimizer.step
    optimizer.step = MethodType(functools.wraps(optim.SGD.step)(lambda _, closure=None: original(closure)), optimizer)
    optim.lr_scheduler.StepLR(optimizer, 1)
    return optimizer


def by_identity(key):
    def make(params):
        params = list(params)
        return Descent(params, lambda self, p, grad: grad * (1 + (key(p) in self.boosted)), boosted={key(params[0])})

    return make


def changing(change):
    return partial(Descent, change=change)


def late(change):
    return changing(lambda self, p, grad: change(grad) if self.state[p]["step"] > LATE else grad)


def with_gradients(self):
    return [p for group in self.param_groups for p in group["params"] if p.grad is not None]


def decay_all(self):
    self.t = getattr(self, "t", 0) + 1
    for p in self.param_groups[0]["params"] if self.t > self.after else ():
        p.mul_(0.9)


def count_each_parameter(self, p, grad):
    self.t = getattr(self, "t", 0) + 1
    return grad


JOINS, SPLIT = "combines several rows", "depended on how"
REFUSED_AT_SET_UP = {
    "a huge limit": (JOINS, changing(lambda self, p, grad: grad * min(1, 1e30 / grad.norm()))),
    "a tiny limit": (JOINS, changing(lambda self, p, grad: grad * (grad.abs().max() > 1e-30))),
    "a norm of one long row": (JOINS, changing(lambda self, p, grad: grad * (grad.view(1, -1).norm(dim=1) < 1e30))),
    "a mean of each column": (JOINS, changing(lambda self, p, grad: grad - 1e-12 * grad.mean(0))),
    "a limit in NumPy": (SPLIT, changing(lambda self, p, grad: grad * min(1, 1e6 / np.linalg.norm(grad.numpy())))),
    "a limit on the size": (SPLIT, changing(lambda self, p, grad: grad * (1 + (p.numel() > 25)))),
    "slight noise": ("random", changing(lambda self, p, grad: grad + 1e-12 * torch.randn_like(grad))),
    "the other parameters": (SPLIT, changing(lambda self, p, grad: grad / len(with_gradients(self)))),
    "the loss": (SPLIT, changing(lambda self, p, grad: grad * (1 if self.loss is None else self.loss))),
    "a set of parameters": (SPLIT, by_identity(lambda p: p)),
    "a set of ids": (SPLIT, by_identity(id)),
    "a count of parameters": (SPLIT, changing(count_each_parameter)),
    "decay without a gradient": (SPLIT, partial(Descent, begin=decay_all, after=0)),
    "an iterator": ("iterator", partial(Descent, t=itertools.count())),
    "a large tensor": ("outside `optimizer.state`", lambda params: Descent(params, slow=torch.zeros(1 << 17))),
    "a wrapper": ("wraps another optimizer, SGD", Lookahead),
    "a replaced step": ("replaced by a function", with_replaced_step),
}
REFUSED_LATE = {
    "a late limit": (JOINS, late(lambda grad: grad / grad.norm())),
    "late noise": ("random", late(lambda grad: grad + torch.randn_like(grad))),
    "late decay without a gradient": ("twice", partial(Descent, begin=decay_all, after=LATE)),
}


def refusals():
    found = {}
    for name, (_, make) in (REFUSED_AT_SET_UP | REFUSED_LATE).items():
        model = Tiny(configure_optimizers=lambda self, make=make: make(self.parameters()))
        with pytest.raises(ValueError, match="cannot step the sharded table 'embed'") as raised:
            quiet_trainer().fit(model, BATCHES)
        found[name] = str(raised.value), torch.equal(whole(model.embed), start())
    return found


def test_optimizers_that_would_give_other_rows_are_refused():
    for name, (message, is_unchanged) in refusals().items():
        assert (REFUSED_AT_SET_UP | REFUSED_LATE)[name][0] in message, name
        assert is_unchanged == (name in REFUSED_AT_SET_UP), name


def fit_with_a_late_limit():
    model = Tiny(configure_optimizers=lambda self: REFUSED_LATE["a late limit"][1](self.parameters()))
    quiet_trainer(2).fit(model, BATCHES)


def test_a_norm_that_starts_late_raises_on_every_rank():
    with Ranks(2) as own:  # an error inside an update ends them
        own.fails(ValueError, [JOINS, "`optimizer=`"], fit_with_a_late_limit)


def clip_all(self):
    self.norm = float(torch.cat([torch.zeros(1), *[p.grad.flatten() for p in with_gradients(self)]]).norm())


def sharing_a_layer(make):
    """Only the head is stepped, and the first model's optimizer has a parameter of its own as well."""
    a, b = (Tiny(plain(sparse=False).requires_grad_(False)) for _ in range(2))
    a.gain, b.head = nn.Parameter(torch.ones(())), a.head
    a.training_step = lambda ids, batch_idx: a.loss(ids) + a.gain.square()
    a.configure_optimizers = lambda: make([a.gain, *a.head.parameters()])
    b.configure_optimizers = lambda: None
    return a, b


def test_a_layer_that_models_share_is_stepped_with_the_right_count():
    make = RIGHT["a count in an attribute"]
    (a, b), (twin, other) = sharing_a_layer(make), sharing_a_layer(make)
    quiet_trainer().fit(JointModule({"a": a, "b": b}), BATCHES)
    optimizer = twin.configure_optimizers()
    for ids in BATCHES:
        optimizer.zero_grad()
        (twin.training_step(ids, 0) + other.loss(ids)).backward()
        optimizer.step()
    assert_same([a.state_dict()], twin.state_dict())


def test_a_norm_over_all_parameters_is_refused_for_a_layer_that_models_share():
    make = partial(Descent, begin=clip_all, change=lambda self, p, grad: grad * min(1, 1e4 / self.norm))
    with pytest.raises(ValueError, match="cannot step a parameter that several models share"):
        quiet_trainer().fit(JointModule(dict(zip("ab", sharing_a_layer(make)))), IDS)


def count_under_placement():
    words = shared()
    a = Tiny(words, configure_optimizers=lambda self: WarmAdamW(self.parameters()))
    quiet_trainer(2, {"placement": {"a": [0], "b": [1]}}).fit(JointModule({"a": a, "b": Tiny(words)}), IDS)


def test_an_optimizer_that_counts_in_an_attribute_is_refused_under_placement(ranks):
    ranks(2).fails(ValueError, ["WarmAdamW", "`placement`"], count_under_placement)


def test_arguments_of_an_unknown_optimizers_step_are_refused():
    def step(self, ids, _):
        self.manual_backward(self.loss(ids))
        self.optimizers().step(boost=2)

    model = Tiny(training_step=step, configure_optimizers=lambda self: Descent(self.parameters()))
    model.automatic_optimization = False
    with pytest.raises(TypeError, match=r"\['boost'\], which would not reach the tables"):
        quiet_trainer().fit(model, IDS)
