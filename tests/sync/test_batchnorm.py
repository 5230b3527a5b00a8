"""`sync_batchnorm=True` reaches every call of `F.batch_norm` that trains, wherever it is made."""

import copy
import os
import pickle
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import batch_norm
from torch.utils.checkpoint import checkpoint

from lightning_sharedemb import JointModule
from tests.support.models import rank
from tests.support.scenario import Loader, assert_same, quiet_trainer
from tests.support.versions import HAS_TORCHSCRIPT

SAMPLES = torch.randn(2, 4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class WithActivation(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).relu()


def imported(norm, x):
    return batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, True)


def of_torch(norm, x):
    return torch.batch_norm(x, norm.weight, norm.bias, norm.running_mean, norm.running_var, True, 0.1, 1e-5, False)


def with_gradient_penalty(norm, x):
    x = (x * norm.weight).T.contiguous().T  # it depends on the weight, and is not contiguous
    output = norm(x)
    slopes = torch.autograd.grad(output.pow(3).sum(), x, create_graph=True)[0]
    return output + 0.01 * slopes


def compiled(function):
    return torch.compile(function, backend="aot_eager")


WAYS = {
    "imported by name": imported,
    "torch.batch_norm": of_torch,
    "without tensors": lambda norm, x: F.batch_norm(x, None, None, training=True),
    "a copy": lambda norm, x: copy.deepcopy(norm)(x),
    "a subclass of SyncBatchNorm": lambda norm, x: WithActivation(3).to(x)(x),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant checkpoint": partial(checkpoint, use_reentrant=True),
    "gradient penalty": with_gradient_penalty,
    "trains, then evaluates": lambda norm, x: norm.train()(x) + norm.eval()(x),
    "beside other norms": lambda norm, x: F.instance_norm(F.group_norm(norm(x), 1)[:, None])[:, 0],
}
COMPILED = {
    "compiled layer": compiled(lambda norm, x: norm(x + 1) * 2),
    "compiled, imported by name": compiled(imported),
    "compiled torch.batch_norm": compiled(of_torch),
}


class Norms(L.LightningModule):
    """One layer for each way. Its loss is the mean over the ranks of what one process adds up."""

    def __init__(self, names, share):
        super().__init__()
        self.names, self.share = names, share
        self.scales = nn.Parameter(torch.ones(len(names), 3))
        self.norms = nn.ModuleList(nn.BatchNorm1d(3) for _ in names)
        self.in_hooks = nn.BatchNorm1d(3)
        self.double()

    def training_step(self, x, _):
        layers = zip(self.names, self.norms, self.scales)
        outputs = [(WAYS | COMPILED)[name](norm, (x * scale).sin()) for name, norm, scale in layers]
        return self.share * sum((output - x).cos().sum() for output in outputs)

    def on_train_batch_end(self, outputs, x, _):
        self.in_hooks(x)

    def validation_step(self, x, _):
        self.in_hooks.train()(2 * x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit_norms(names, sizes, **options):
    model = Norms(names, len(sizes) / 4)
    data = Loader(*(x.split(sizes)[int(os.environ["TEST_RANK"])] for x in SAMPLES))
    for name in COMPILED.keys() & names:  # code that was compiled before the run must not be used in it
        COMPILED[name](nn.BatchNorm1d(3).double(), data.batches[0].repeat(2, 1).requires_grad_().sin())
    before = torch.batch_norm, nn.SyncBatchNorm.forward
    quiet_trainer(**options, sync_batchnorm=True, num_sanity_val_steps=0).fit(model, data, data)
    assert (torch.batch_norm, nn.SyncBatchNorm.forward) == before
    return dict(model.state_dict())


def check_ways(ranks, names, sizes, **options):
    model = Norms(names, 1 / 4)
    optimizer = model.configure_optimizers()
    with torch.compiler.set_stance("force_eager"):
        for x in SAMPLES:
            optimizer.zero_grad()
            model.training_step(x, 0).backward()
            optimizer.step()
            model.on_train_batch_end(None, x, 0)
    for x in SAMPLES:
        model.validation_step(x, 0)
    assert_same(ranks.run(fit_norms, names, sizes, **options), dict(model.state_dict()), 1e-9)


def test_every_way_to_call_batch_norm_uses_the_joined_batch(ranks, transport):
    check_ways(ranks(2), list(WAYS), [3, 1], devices=2, strategy={"transport": transport})


def test_compiled_batch_norm_uses_the_joined_batch(ranks):
    check_ways(ranks(2), list(COMPILED), [2, 2], devices=2)


def fit_without_rank_0(transport):
    """It has no second batch. Returns the trained state, and the last output of a later test."""
    model = Norms(["checkpoint"], 3 / 4)
    model.on_train_batch_end, outputs = lambda *_: None, []
    model.test_step = lambda x, batch_idx: outputs.append(model.in_hooks.train()(x))
    own = [SAMPLES[0].split([2, 1, 1])[rank()], *([SAMPLES[1].split([0, 3, 1])[rank()]] if rank() else [])]
    trainer = quiet_trainer(3, {"transport": transport}, sync_batchnorm=True, limit_val_batches=0)
    trainer.fit(model, Loader(*own))
    state = copy.deepcopy(dict(model.state_dict()))
    trainer.test(model, Loader(*own), verbose=False)
    return state, outputs[-1]


def test_batch_norm_joins_the_ranks_that_have_a_batch_in_fit_and_in_test(ranks, transport):
    model = Norms(["checkpoint"], 1 / 4)
    optimizer = model.configure_optimizers()
    for x in SAMPLES:
        optimizer.zero_grad()
        model.training_step(x, 0).backward()
        optimizer.step()
    states, outputs = zip(*ranks(3).run(fit_without_rank_0, transport))
    assert_same(states, dict(model.state_dict()), 1e-9)
    torch.testing.assert_close(torch.cat(outputs[1:]), model.in_hooks(SAMPLES[1]))


def fit_with_mistake(name):
    model = Norms(["a copy"] * 2, 1)
    steps = {
        "other layers": lambda x, batch_idx: model.norms[rank()](x).sum(),
        "one value": lambda x, batch_idx: model.norms[0](x[: rank()]).sum(),
        "other channels": lambda x, batch_idx: model.norms[0](x[:, :1]).sum(),
    }
    if name == "scripted":
        model.frozen = torch.jit.script(nn.Sequential(nn.BatchNorm1d(3).eval()))
        model.scripted = torch.jit.script(nn.Sequential(nn.Tanh(), nn.BatchNorm1d(3)))
    else:
        model.training_step = steps[name]
    quiet_trainer(2, sync_batchnorm=True).fit(model, Loader(*SAMPLES))


def test_batch_norm_that_cannot_be_joined_is_an_error(ranks):
    ranks(2).fails(RuntimeError, ["out of step", "'norms.0'", "'norms.1'"], fit_with_mistake, "other layers")
    ranks(2).fails(ValueError, ["'norms.0'", "more than 1 value"], fit_with_mistake, "one value")
    ranks(2).fails(RuntimeError, ["(4, 1)", "second dimension"], fit_with_mistake, "other channels")
    if HAS_TORCHSCRIPT:
        ranks(2).fails(ValueError, ["'scripted.1'", "TorchScript"], fit_with_mistake, "scripted")


class Joined(L.LightningModule):
    def __init__(self, dimensions, options):
        super().__init__()
        torch.manual_seed(0)
        norm = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[dimensions - 1]
        self.before = nn.Parameter(torch.randn(3, *[2] * dimensions))
        self.layers = nn.Sequential(norm(3, **options), nn.Tanh(), norm(3, **options))
        self.outputs = []

    def training_step(self, batch, _=None):
        output = self.layers(batch * self.before + self.before.cos())
        self.outputs.append(output.detach().cpu())
        return (output - batch).sin().sum() / 20

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def rank_batches(sizes, dimensions, rank):
    generator = torch.Generator().manual_seed(rank)
    return [torch.randn(sizes[rank], 3, *[2] * dimensions, generator=generator) + rank for _ in range(3)]


class OwnBatches:
    def __init__(self, *arguments):
        self.arguments = arguments

    def __iter__(self):
        return iter(rank_batches(*self.arguments, dist.get_rank() if dist.is_initialized() else 0))


def fit_joined(sizes, dimensions, options, **trainer_options):
    model = Joined(dimensions, options)
    quiet_trainer(**trainer_options, sync_batchnorm=True).fit(model, OwnBatches(sizes, dimensions))
    assert all("forward" not in vars(layer) and "Sync" not in type(layer).__name__ for layer in model.layers)
    return dict(model.state_dict()), model.outputs


def check_joined_batch(ranks, sizes, dimensions, options, **trainer_options):
    results = ranks.run(fit_joined, sizes, dimensions, options, **trainer_options)
    model = Joined(dimensions, options)
    optimizer = model.configure_optimizers()
    for parts in zip(*(rank_batches(sizes, dimensions, each) for each in range(len(sizes)))):
        optimizer.zero_grad()
        (model.training_step(torch.cat(parts)) / len(sizes)).backward()
        optimizer.step()
    assert_same([state for state, _ in results], dict(model.state_dict()))
    outputs = [torch.cat(parts) for parts in zip(*(outputs for _, outputs in results))]
    torch.testing.assert_close(outputs, model.outputs, rtol=0, atol=2e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("dimensions", [1, 2, 3])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"track_running_stats": False}, {"affine": False}], ids=str
)
def test_sync_batchnorm_is_batchnorm_on_the_joined_batch(ranks, transport, dimensions, options):
    check_joined_batch(ranks(3), (4, 0, 1), dimensions, options, devices=3, strategy={"transport": transport})


def fit_joined_placed(transport):
    joint = JointModule({"a": Joined(1, {}), "b": Joined(1, {})})
    strategy = {"transport": transport, "placement": {"a": [0, 1], "b": [1, 2]}}
    quiet_trainer(3, strategy, sync_batchnorm=True).fit(joint, OwnBatches((4, 2, 3), 1))
    return dict(joint.state_dict())


def test_sync_batchnorm_joins_only_a_models_own_ranks(ranks, transport):
    expected = JointModule({"a": Joined(1, {}), "b": Joined(1, {})})
    for model, group in zip(expected.models.values(), [(0, 1), (1, 2)]):
        optimizer = model.configure_optimizers()
        for parts in zip(*(rank_batches((4, 2, 3), 1, each) for each in group)):
            optimizer.zero_grad()
            (model.training_step(torch.cat(parts)) / 2).backward()
            optimizer.step()
    assert_same(ranks(3).run(fit_joined_placed, transport), dict(expected.state_dict()))


def copy_in_a_run():
    model = Joined(1, {})
    model.on_train_start = lambda: copies.extend(
        [copy.deepcopy(model.layers), pickle.loads(pickle.dumps(model.layers))]
    )
    copies, batch = [], rank_batches((3,), 1, 0)[0]
    quiet_trainer(2, sync_batchnorm=True).fit(model, OwnBatches((2, 2), 1))
    return [each.eval()(batch).detach() for each in (*copies, Joined(1, {}).layers)]


def test_a_copy_made_under_sync_batchnorm_is_its_own_layer(ranks):
    *copies, untrained = ranks(2).run(copy_in_a_run)[0]
    torch.testing.assert_close(copies, [untrained] * 2)
