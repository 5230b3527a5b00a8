"""Gradients of replicated parameters that are large enough to live in shared memory."""

import os
import random

import lightning as L
import pytest
import torch
from torch import nn

from lightning_sharedemb import JointModule
from tests.support.models import rank
from tests.support.scenario import Loader, assert_same, quiet_trainer

WIDTH, BATCHES = 301, 6


class Large(L.LightningModule):
    """Ranks leave a layer unused at different times, and one layer is trained only from the third batch."""

    def __init__(self, keep_grads=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.sometimes, self.late = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.turned = nn.Parameter(torch.randn(WIDTH, WIDTH).T / WIDTH)
        self.keep_grads, self.kept = keep_grads, []

    def loss(self, index, rank):
        self.late.requires_grad_(index >= 2)
        inputs = torch.randn(2, WIDTH, dtype=self.dtype, generator=torch.Generator().manual_seed(10 * index + rank))
        hidden = self.late(self.first(self.first(inputs).tanh())) @ self.turned
        return (self.sometimes(hidden) if (index + rank) % 3 else hidden).sub(1).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch_idx, rank())

    def on_before_optimizer_step(self, optimizer):
        grad = self.first.weight.grad
        self.kept.append((grad, grad.clone(), not grad.untyped_storage().resizable()))

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=not self.keep_grads)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def fit(size, transport, keep_grads=False, **options):
    model = Large(keep_grads)
    quiet_trainer(size, {"transport": transport}, **options).fit(model, Loader(*range(BATCHES)))
    return model


def trained(*args, **options):
    return fit(*args, **options).state_dict()


def by_hand(ranks, accumulate=1, clip=None, dtype=torch.float32):
    model = Large().to(dtype)
    optimizer = model.configure_optimizers()
    for index in range(BATCHES):
        for each in ranks:
            (model.loss(index, each) / len(ranks) / accumulate).backward()
        if (index + 1) % accumulate == 0:
            nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(("accumulate", "clip", "keep_grads"), [(1, None, False), (2, 0.1, False), (3, 0.1, True)])
def test_large_gradients_give_the_one_process_result(ranks, transport, accumulate, clip, keep_grads):
    options = {"accumulate_grad_batches": accumulate, "gradient_clip_val": clip, "precision": "64-true"}
    results = ranks(3).run(trained, 3, transport, keep_grads, **options)
    assert_same(results, by_hand(range(3), accumulate, clip, torch.float64), 1e-9)


def placed():
    joint = JointModule({"a": Large(), "b": Large()})
    quiet_trainer(3, {"placement": {"a": [0, 2], "b": [1, 2]}}).fit(joint, Loader(*range(BATCHES)))
    return joint["a"].state_dict(), joint["b"].state_dict()


def test_large_gradients_are_averaged_over_each_models_ranks_when_those_overlap(ranks):
    for results, group in zip(zip(*ranks(3).run(placed)), ([0, 2], [1, 2])):
        assert_same(results, by_hand(group))


def kept_gradients():
    model = fit(2, "shared_memory")
    grads, copies, shared = zip(*model.kept)
    torch.testing.assert_close(grads, copies, rtol=0, atol=0)
    model.zero_grad()
    model.loss(0, 0).backward()
    return shared[1:], model.first.weight.grad.untyped_storage().resizable()


def test_a_gradient_that_the_user_keeps_is_not_overwritten_and_the_run_leaves_no_hook(ranks):
    assert ranks(2).run(kept_gradients) == [((True,) * (BATCHES - 1), True)] * 2


class WithWorker(Large):
    """Before each step, a forked process trains its copy of the model, as a DataLoader worker might."""

    def on_before_optimizer_step(self, optimizer):
        if (child := os.fork()) == 0:
            try:
                for set_to_none in (False, True):
                    self.zero_grad(set_to_none)
                    torch.autograd.backward(self.loss(5, 7))
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


class WithBatchedGradients(Large):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        outputs = self.first(torch.ones(WIDTH))[:2]
        (grads,) = torch.autograd.grad(outputs, self.first.weight, torch.eye(2), is_grads_batched=True)
        assert grads.sum((1, 2)).tolist() == [WIDTH] * 2
        return super().training_step(batch, batch_idx)


def trained_as(kind):
    quiet_trainer(2, {"transport": "shared_memory"}).fit(model := kind(), Loader(*range(BATCHES)))
    return model.state_dict()


@pytest.mark.parametrize("kind", [WithWorker, WithBatchedGradients])
def test_forks_and_batched_gradients_leave_dense_gradients_right(ranks, kind):
    assert_same(ranks(2).run(trained_as, kind), by_hand(range(2)))


def trained_with_compiled_autograd(transport):
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        return trained(2, transport)


def test_compiled_autograd_leaves_dense_gradients_right(ranks, transport):
    assert_same(ranks(2).run(trained_with_compiled_autograd, transport), by_hand(range(2)))


class Signs(L.LightningModule):
    """The backward of ``sgn`` makes zeros that have no memory, and that of ``cat`` slices them."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(torch.ones(4, WIDTH), freeze=False, sparse=True)
        self.large = nn.ParameterList(torch.ones(WIDTH, WIDTH) for _ in range(2))

    def training_step(self, batch, batch_idx):
        joined = torch.cat([*self.large, self.embed(torch.arange(4))])
        return (joined if batch_idx % 2 else joined.sgn()).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def signs(transport):
    quiet_trainer(2, {"transport": transport}).fit(model := Signs(), Loader(*range(BATCHES)))
    return torch.cat([*model.large, model.embed(torch.arange(4))]).unique().tolist()


def test_zero_gradients_that_have_no_memory_are_averaged(ranks, transport):
    assert ranks(2).run(signs, transport) == [[1 - BATCHES / 2]] * 2


class Heads(L.LightningModule):
    """Each batch uses a few heads of different sizes, and a complex parameter through its conjugate."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ParameterList(torch.zeros(20_000 + 997 * number) for number in range(30))
        self.turn = nn.Parameter(torch.zeros(3, dtype=torch.cfloat))
        self.used = []

    def training_step(self, batch, batch_idx):
        self.used.append(self.trainer.strategy.run._transport.heap._arena.used)
        heads = random.Random(2 * batch_idx + rank()).sample(list(self.heads), 4)
        return sum(head.sum() for head in heads) + (self.turn.conj() * (rank() + 1j)).real.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def heads():
    quiet_trainer(2, {"transport": "shared_memory"}).fit(model := Heads(), Loader(*range(40)))
    return model.used[-1] / sum(head.nbytes for head in model.heads), model.turn.tolist()


def test_shared_memory_does_not_grow_when_batches_use_different_layers(ranks):
    for share, turn in ranks(2).run(heads):
        assert 0 < share < 1 and turn == [-20 - 40j] * 3
