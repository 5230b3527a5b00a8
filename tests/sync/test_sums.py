"""`all_reduce` and `all_gather` give the values and derivatives of one process that has every rank's batch."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_sharedemb import JointModule, all_reduce, broadcast
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.transport import tensors
from tests.support.models import Tiny, rank
from tests.support.recipes import load
from tests.support.scenario import Loader, assert_same, quiet_trainer

STRATEGIES = [{"transport": "shared_memory"}, {"transport": "collective"}, "ddp"]
STEPS = 2


def batch_of(step, rank):
    return torch.randn(3, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(10 * step + rank))


class Centered(L.LightningModule):
    """Its loss holds a gradient that passes through a statistic of all ranks, which it takes in the given `way`."""

    def __init__(self, way):
        super().__init__()
        self.way, self.weight = way, nn.Parameter(torch.tensor([[0.5, -1.0], [2.0, 0.3]], dtype=torch.float64))

    def statistic(self, x, rank):
        if self.way == "constant on rank 1" and rank == 1:
            return torch.ones(2, dtype=torch.float64)
        return (x @ self.weight).sin().sum(0)

    def scores(self, x, statistic):
        return ((x @ self.weight) * statistic).tanh().sum(1)

    def forward(self, x):
        own = self.statistic(x, rank())
        if self.way == "gather":
            return self.scores(x, self.all_gather(own, sync_grads=True).sum(0))
        return self.scores(x, all_reduce(own, "mean").mul_(3) if self.way == "mean" else all_reduce(own))

    def training_step(self, step, _):
        x = batch_of(step, rank()).requires_grad_()
        if self.way == "checkpoint":
            scores = checkpoint(self, x, use_reentrant=False)
        else:
            scores = (torch.compile(self.forward, backend="eager") if self.way == "compiled" else self)(x)
        if self.way == "constant on rank 1":
            return scores.mean()
        (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        return scores.mean() + slope.square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def centered_by_hand(way, group):
    model = Centered(way)
    optimizer = model.configure_optimizers()
    for step in range(STEPS):
        parts = [batch_of(step, each).requires_grad_() for each in group]
        scores = model.scores(torch.cat(parts), sum(map(model.statistic, parts, group)))
        slope = torch.cat(torch.autograd.grad(scores.sum(), parts, create_graph=True))
        optimizer.zero_grad()
        (scores.mean() + (way != "constant on rank 1") * slope.square().mean()).backward()
        optimizer.step()
    return model.weight.detach()


def fit_centered(strategy, ways):
    weights = {}
    for way in ways:
        model = Centered(way)
        with patched(tensors, _INLINE_BYTES=0 if way == "large" else tensors._INLINE_BYTES):
            quiet_trainer(3, strategy).fit(model, Loader(*range(STEPS)))
        weights[way] = model.weight.detach()
    return weights


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_sums_over_ranks_have_first_and_second_derivatives(ranks, strategy):
    ways = ["sum", "mean", "checkpoint", "compiled", "large", "constant on rank 1"] + ["gather"] * (strategy != "ddp")
    expected = {way: centered_by_hand(way, range(3)) for way in ways}
    assert_same(ranks(3).run(fit_centered, strategy, ways), expected, 1e-12)


def fit_centered_placed(transport):
    joint = JointModule({name: Centered("sum") for name in "abc"})
    strategy = {"transport": transport, "placement": {"a": [0, 1], "b": [1, 2], "c": [2]}}
    quiet_trainer(3, strategy).fit(joint, Loader(*range(STEPS)))
    return {name: model.weight.detach() for name, model in joint.models.items()}


def test_all_reduce_spans_the_ranks_of_the_running_model(ranks, transport):
    expected = {name: centered_by_hand("sum", group) for name, group in zip("abc", [(0, 1), (1, 2), (2,)])}
    assert_same(ranks(3).run(fit_centered_placed, transport), expected, 1e-12)


class Spread(L.LightningModule):
    """The normalization layer of the recipe. Its loss is a sum, of which each of `size` ranks has a part."""

    def __init__(self, size):
        super().__init__()
        torch.manual_seed(0)
        self.size, self.layers = size, nn.Sequential(nn.Linear(2, 4), load("formula_layer")["SpreadNorm"](4)).double()

    def training_step(self, x, _):
        return self.layers(x).sin().sum() * self.size

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


UNEVEN = [[batch_of(0, 0), batch_of(0, 1)[:1], batch_of(0, 2)[:2]], [None, batch_of(1, 1), batch_of(1, 2)[:1]]]
"""For each step, the batch of each rank."""


def fit_spread(transport):
    model, own = Spread(3), [step[rank()] for step in UNEVEN if step[rank()] is not None]
    quiet_trainer(3, {"transport": transport}).fit(model, Loader(*own))
    return dict(model.state_dict())


def test_the_recipes_normalization_layer_equals_one_process_on_uneven_ranks(ranks, transport):
    model = Spread(1)
    optimizer = model.configure_optimizers()
    for step in UNEVEN:
        optimizer.zero_grad()
        model.training_step(torch.cat([part for part in step if part is not None]), 0).backward()
        optimizer.step()
    assert_same(ranks(3).run(fit_spread, transport), dict(model.state_dict()), 1e-12)


def without_rank_1(call):
    calls = {
        "mean": lambda x: all_reduce(x, "mean"),
        "from 1": lambda x: broadcast(x, 1),
        "from 2": lambda x: broadcast(x, 2),
    }

    def step(self, batch, _):
        self.seen.append(float(calls[call](torch.tensor(2.0**self.global_rank))))
        return self.loss(batch)

    model = Tiny(training_step=step)
    quiet_trainer(3).fit(model, Loader(*[torch.tensor([0])] * (1 if rank() == 1 else 2)))
    return model.seen[1:]


def test_all_reduce_and_broadcast_leave_out_a_rank_without_a_batch(ranks):
    assert ranks(3).run(without_rank_1, "mean") == [[2.5], [], [2.5]]
    assert ranks(3).run(without_rank_1, "from 2") == [[4], [], [4]]
    ranks(3).fails(RuntimeError, ["rank 1, which has no batch", "drop_last=True"], without_rank_1, "from 1")


def reduce_in_hooks(strategy):
    def reduce(self, *_):
        own = torch.tensor(2**40 + rank())
        half = torch.tensor([60_000], dtype=torch.float16)
        self.seen = [all_reduce(own), all_reduce(own > 0), all_reduce(own % 2, "mean"), all_reduce(half, "mean")]
        self.seen += [all_reduce(torch.ones(0, 2)), broadcast(own, 1), own - rank()]

    model = Tiny(nn.Embedding(1, 3), on_test_start=reduce, test_step=lambda self, batch, _: None)
    quiet_trainer(2, strategy).test(model, Loader(0), verbose=False)
    value = torch.ones(2)
    assert all_reduce(value) is value and broadcast(value) is value  # although the process group is still there
    return model.seen


@pytest.mark.parametrize("strategy", [{}, "ddp"], ids=str)
def test_all_reduce_and_broadcast_work_in_any_hook_with_any_dtype(ranks, strategy):
    expected = [*map(torch.tensor, (2**41 + 1, 2, 0.5)), torch.tensor([60_000]).half(), torch.ones(0, 2)]
    expected += [torch.tensor(2**40 + 1), torch.tensor(2**40)]
    torch.testing.assert_close(ranks(2).run(reduce_in_hooks, strategy), [expected] * 2, rtol=0, atol=0)


def test_all_reduce_outside_a_run_compiles_to_nothing():
    value = torch.ones(2)
    assert all_reduce(value, "mean") is value
    assert torch.compile(lambda x: all_reduce(x) + 1, backend="eager", fullgraph=True)(value).tolist() == [2, 2]
    with pytest.raises(ValueError, match=r"op='max'\. Use 'sum' or 'mean'"):
        all_reduce(value, "max")


MISTAKES = {
    "shape": lambda model: all_reduce(torch.ones(rank() + 1)),
    "dtype": lambda model: all_reduce(torch.ones(1, dtype=[torch.float16, torch.float32][rank()])),
    "op": lambda model: all_reduce(torch.ones(1), ["sum", "mean"][rank()]),
    "number": lambda model: all_reduce(1.0),
    "other sum": lambda model: [all_reduce(model.head.bias) for _ in range(2)][rank()].backward(),
    "gather": lambda model: model.all_gather(torch.ones(rank() + 1)),
}


def make_mistake(strategy, name):
    model = Tiny(nn.Embedding(1, 3), on_train_start=MISTAKES[name])
    quiet_trainer(2, strategy).fit(model, Loader(torch.tensor([0])))


@pytest.mark.parametrize("strategy", [{}, "ddp"], ids=str)
def test_a_mistaken_all_reduce_is_an_error_on_every_rank(ranks, strategy):
    ranks(2).fails(ValueError, ["all_reduce()", "(1,)", "(2,)", "same kind"], make_mistake, strategy, "shape")
    ranks(2).fails(ValueError, ["all_reduce()", "float16", "float32"], make_mistake, strategy, "dtype")
    ranks(2).fails(RuntimeError, ["out of step", "a sum", "a mean"], make_mistake, strategy, "op")
    ranks(2).fails(TypeError, ["all_reduce() takes a tensor"], make_mistake, strategy, "number")
    ranks(2).fails(RuntimeError, ["out of step", "the backward of all_reduce()"], make_mistake, strategy, "other sum")


def test_an_all_gather_of_unequal_batches_names_the_remedies(ranks):
    ranks(2).fails(ValueError, ["(1,)", "(2,)", "drop_last=True", "pad", "all_reduce()"], make_mistake, {}, "gather")
