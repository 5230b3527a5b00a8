"""A compiled function may hold a whole step, with its backward pass, its update and calls that need the other ranks."""

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import MeanMetric

from lightning_sharedemb import EmbeddingCollection, publish, to_plain
from tests.support.loops import Net, compare, result_of
from tests.support.models import IDS, Tiny, keyed, plain, shared, split_ids
from tests.support.scenario import assert_same, quiet_trainer


@pytest.fixture(autouse=True)
def forget_compiled_code(ranks):
    """Past its limit of compilations for one function, torch would no longer trace it."""
    ranks(2).run(torch.compiler.reset)


def wide_head():
    """Its gradient is large enough for shared memory."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 200), nn.Tanh(), nn.Linear(200, 100), nn.Tanh(), nn.Linear(100, 1))


def talk(strategy, loss):
    """Returns three times the mean of the ranks' losses."""
    strategy.barrier()
    mean = strategy.reduce(loss.detach().clone())
    return strategy.broadcast(mean) + strategy.all_gather(loss).mean() + mean * strategy.reduce_boolean_decision(True)


def manual_step(self, batch, index):
    head, table = self.optimizers(use_pl_optimizer=self.is_wrapped)
    with self.trainer.strategy.block_backward_sync() if self.trainer.world_size > 1 else torch.enable_grad():
        self.manual_backward(self.loss(batch))
    self.manual_backward(loss := self.loss(9 - batch))
    self.seen.append(talk(self.trainer.strategy, loss))
    if index % 2:
        self.loss(batch).backward()
    for optimizer in (head, table):
        self.clip_gradients(optimizer, 0.5, "norm")
        optimizer.step()
    self.loss(batch).backward()
    self.embed.weight.grad.mul_(0.5)
    for optimizer in (head, table):
        optimizer.step()
    head.zero_grad()
    self.embed.zero_grad()


def two_optimizers(self):
    return [torch.optim.SGD(each.parameters(), lr=0.01) for each in (self.head, self.embed)]


def fit(size, strategy, is_wrapped):
    table = (plain if size == 1 else shared)(sparse=False)
    model = Tiny(table, training_step=manual_step, configure_optimizers=two_optimizers)
    model.head, model.is_wrapped, model.automatic_optimization = wide_head(), is_wrapped, False
    quiet_trainer(size, strategy).fit(torch.compile(model, backend="eager") if size > 1 else model, split_ids(size))
    return result_of(model) | {"losses": torch.stack(model.seen).detach()}


@pytest.mark.sweep
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_manual_optimization_in_a_compiled_model_gives_the_result_of_one_process(ranks, transport, is_wrapped):
    assert_same(ranks(2).run(fit, 2, {"transport": transport}, is_wrapped), fit(1, "auto", is_wrapped))


def use_the_table(self, batch, _):
    self.metric.update(batch.float())
    self.seen += [
        self.metric.compute(),
        *self.embed.nearest(torch.ones(3), k=2),
        to_plain(self.embed)(batch.new_ones(1)),
    ]
    self.seen.append(self.embed.keys() if hasattr(self.embed, "keys") else self.embed.full_tensor())
    self.seen.append(self.state_dict()["embed.weight"].sum())
    self.trainer.save_checkpoint(self.folder / "last.ckpt")
    self.embed.save_vectors(self.folder / "vectors.npy")
    publish(self, self.folder / "published")
    return self.loss(batch)


def fit_and_use(transport, make, folder, is_compiled):
    model = Tiny(make(), training_step=use_the_table)
    model.metric, model.folder = MeanMetric(), folder
    root = torch.compile(model, backend="eager") if is_compiled else model
    quiet_trainer(2, {"transport": transport}, max_steps=2).fit(root, split_ids(2))
    saved = torch.load(folder / "last.ckpt")["state_dict"]["embed.weight"]
    return dict(enumerate([*model.seen, saved, torch.from_numpy(np.load(folder / "vectors.npy"))]))


@pytest.mark.sweep
@pytest.mark.parametrize("make", [shared, keyed])
def test_compiling_a_step_changes_nothing_that_it_reads_or_saves(ranks, transport, make, tmp_path_factory):
    found, expected = (
        ranks(2).run(fit_and_use, transport, make, tmp_path_factory.mktemp("files"), is_compiled)
        for is_compiled in (True, False)
    )
    assert_same(found, expected[0])


def backward_with_compiled_autograd(self, loss):
    """Like inductor, this backend removes operators whose result is not used."""
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()


LOSSES = {
    "lookup": lambda self, ids: self.embed(ids).sum(),
    "bag": lambda self, ids: self.embed.bag(ids[None]).sum(),
    "compiled lookup": lambda self, ids: torch.compile(self.embed, backend="aot_eager")(ids).sum(),
    "collection": lambda self, ids: sum(rows.sum() for rows in self.both({"a": ids, "b": ids}).values()),
    "some rows": lambda self, ids: self.embed.weight[ids].sum(),
    "all rows": lambda self, ids: (self.embed.weight @ torch.ones(3)).sum(),
    "output layer": lambda self, ids: self.embed.cross_entropy(torch.ones(len(ids), 3), ids),
}


def fit_with_compiled_autograd(size, loss):
    model = Tiny(shared(sparse=False), loss=LOSSES[loss], backward=backward_with_compiled_autograd)
    model.both = EmbeddingCollection({"a": shared(), "b": shared()})
    quiet_trainer(size, {}).fit(model, split_ids(size))


@pytest.mark.sweep
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("size", [1, 2])
def test_compiled_autograd_raises_at_any_use_of_a_table(ranks, loss, size):
    ranks(size).fails(RuntimeError, "compiled_autograd = False", fit_with_compiled_autograd, size, loss)


def loop(fabric):
    model = Net(fabric.table(shared))
    model.head = wide_head()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))

    def step(ids):
        with fabric.no_backward_sync(model, fabric.world_size > 1):
            fabric.backward(fabric.loss(model, ids))
        fabric.backward(loss := fabric.loss(model, 9 - ids))
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        optimizer.zero_grad()
        return fabric.all_reduce(loss.detach()) + fabric.all_gather(loss).mean()

    step = torch.compile(step, backend="eager") if fabric.world_size > 1 else step
    losses = torch.stack([step(ids).detach() for ids in IDS])
    return result_of(model) | {"losses": losses}


def test_a_compiled_step_under_fabric_gives_the_result_of_one_process(ranks, transport):
    compare(ranks, transport, loop)
