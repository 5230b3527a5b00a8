"""Each sample is used once, and an epoch lasts until its longest rank has ended."""

import os

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    WeightedRandomSampler,
)

from lightning_sharedemb.base.patching import patched
from tests.support.loops import Net, launched, result_of, squared_error
from tests.support.models import plain, rank, shared
from tests.support.scenario import MAKERS, assert_same


class Shares(IterableDataset):
    """Rank r has `counts[r]` samples."""

    def __init__(self, *counts):
        self.counts = counts

    def __iter__(self):
        first = sum(self.counts[: rank()])
        return iter(torch.arange(first, first + self.counts[rank()]))


class OwnBatches(BatchSampler):
    pass


DATA = torch.arange(7)
LOADERS = {
    "in order": lambda: DataLoader(DATA, 3),
    "shuffled": lambda: DataLoader(DATA, 2, shuffle=True),
    "one by one": lambda: DataLoader(DATA, 1, shuffle=True),
    "weighted": lambda: DataLoader(DATA, 2, sampler=WeightedRandomSampler(torch.ones(7), 7, replacement=False)),
    "batch sampler": lambda: DataLoader(DATA, batch_sampler=BatchSampler(RandomSampler(DATA), 3, False)),
    "own batch sampler": lambda: DataLoader(DATA, batch_sampler=OwnBatches(RandomSampler(DATA), 3, False)),
    "split by hand": lambda: DataLoader(DATA, 3, sampler=DistributedSampler(DATA)),
    "longer on rank 0": lambda: DataLoader(Shares(6, 1), 2),
    "longer on rank 1": lambda: DataLoader(Shares(2, 5), 2),
}


def with_a_penalty(model, ids):
    """A batch of no samples would give NaN to the bias, and a gradient to row 0."""
    return squared_error(model, ids) * model.head.bias.exp().sum() + model.embed(DATA[:1]).square().sum()


def epochs(loader, model, optimizer, backward):
    """Two batches make a step, whichever epoch they are in. Returns the batches of each epoch."""
    scheduler, seen, count = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), [], 0
    for epoch in range(2):
        seen.append([])
        for batch in loader(epoch):
            seen[-1].append(batch)
            backward(model, batch)
            if (count := count + 1) % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
    return seen


def train(transport, kind):
    fabric, model = launched(2, transport), Net(shared())
    model, optimizer = fabric.setup(model, MAKERS["adam"](model.parameters()))
    torch.manual_seed(rank())
    with patched(os, environ={**os.environ, "PL_GLOBAL_SEED": str(rank())}):
        loader = fabric.setup_dataloaders(LOADERS[kind]())
    seen = epochs(lambda _: loader, model, optimizer, lambda *given: fabric.backward(with_a_penalty(*given)))
    assert kind.startswith("longer") or len(loader) == len(seen[0])
    evaluated, weights = list(loader), result_of(model)
    assert kind.startswith("longer") or len(loader) == len(evaluated)
    fabric.barrier()
    return [*seen, evaluated], weights


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loop_uses_each_sample_once_and_a_rank_without_a_batch_counts_as_zero(ranks, transport, kind):
    seen, weights = zip(*ranks(2).run(train, transport, kind))
    orders = [torch.cat([*first, *second]).tolist() for first, second in zip(*seen)]
    assert all(sorted(order) == DATA.tolist() for order in orders)
    assert (orders[0] != orders[1]) == (not kind.startswith(("longer", "in order")))
    assert all(len(batch) for own in seen for batch in own[2])

    def backward(model, batches):
        sum(with_a_penalty(model, batch) / 2 for batch in batches if len(batch)).backward()

    model = Net(plain(sparse=False))
    joined = [list(zip(first, second, strict=True)) for first, second in list(zip(*seen))[:2]]
    epochs(joined.__getitem__, model, MAKERS["adam"](model.parameters()), backward)
    assert_same(weights, result_of(model))


def one_rank_evaluates(transport):
    fabric, model = launched(2, transport), Net(shared())
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    loader, seen = fabric.setup_dataloaders(DataLoader(DATA, 2)), []
    for batch in loader:
        if fabric.is_global_zero:
            whole = fabric.setup_dataloaders(DataLoader(DATA, 4), use_distributed_sampler=False)
            seen.append(sum(len(model(some)) for some in whole))
        fabric.backward(squared_error(model, batch))
        optimizer.step()
    return seen


def test_an_evaluation_needs_no_other_rank(ranks, transport):
    assert ranks(2).run(one_rank_evaluates, transport) == [[7, 7], []]


def orders_of_epochs():
    loader, orders = launched().setup_dataloaders(DataLoader(torch.arange(20), 20, shuffle=True)), []
    for epoch in (None, None, None, 1, None):
        if epoch:
            loader.sampler.set_epoch(epoch)
        orders.append(torch.cat(list(loader)).tolist())
    return orders


def test_the_order_continues_from_an_epoch_that_the_loop_sets(ranks):
    first, second, third, *resumed = ranks(2).run(orders_of_epochs)[0]
    assert first != second != third and resumed == [second, third]


class Rotating(Sampler):
    epochs = ()

    def set_epoch(self, epoch):
        self.epochs = (*self.epochs, epoch)

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(range(4))


def epochs_of_a_sampler():
    loader = launched().setup_dataloaders(DataLoader(DATA, 2, sampler=(sampler := Rotating())))
    return [list(loader) and sampler.epochs[-1] for _ in range(4)]


def test_a_sampler_of_the_users_is_told_each_epoch(ranks):
    assert ranks(2).run(epochs_of_a_sampler) == [[0, 1, 2, 3]] * 2


def after_a_peek(sets_epoch):
    fabric, model = launched(), Net(shared())
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    loader = fabric.setup_dataloaders(LOADERS["shuffled"]())
    if rank():
        next(iter(loader))
    if sets_epoch:
        loader.sampler.set_epoch(0)
    fabric.backward(squared_error(model, next(iter(loader))))
    optimizer.step()


def test_ranks_that_shuffle_by_different_epochs_do_not_step(ranks):
    ranks(2).fails(RuntimeError, "One has loader 1: epoch 0, and another has loader 1: epoch 1", after_a_peek, False)
    ranks(2).run(after_a_peek, True)


def summed_losses(reads_first):
    fabric, total = launched(), 0.0
    model = fabric.setup(Net(shared()))
    for ids in fabric.setup_dataloaders(LOADERS["longer on rank 0"]()):
        before = (loss := squared_error(model, ids)).item()
        fabric.backward(loss)
        total += (before if reads_first else loss.item()) * len(ids)
    return float(fabric.all_reduce(total, reduce_op="sum"))


def test_the_loss_of_a_batch_of_no_samples_does_not_spoil_a_sum_in_silence(ranks):
    assert ranks(2).run(summed_losses, False) == [pytest.approx(7 * squared_error(Net(plain()), DATA).item())] * 2
    ranks(2).fails(RuntimeError, "Read the loss after `fabric.backward`", summed_losses, True)


def failing(how):
    fabric, model = launched(), Net(shared())
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    options = {"collate_fn": lambda samples: (torch.stack(samples), "text")} if how == "not tensors" else {}
    loader = DataLoader(Shares(4, 0 if how == "no batch at all" else 2), 2, **options)
    loader, other = fabric.setup_dataloaders(loader, DataLoader(Shares(4, 4), 2))
    for batch, _ in zip(loader, other if how == "one of two" else range(9)):
        ids = batch[0] if how == "not tensors" else batch
        if how == "passes over" and not len(ids):
            continue
        loss = squared_error(model, ids)
        if how == "fails":
            model(ids, torch.ones(2, 1))
        fabric.backward(loss)
        optimizer.step()
    fabric.barrier()


@pytest.mark.parametrize("how", ["not tensors", "no batch at all", "passes over", "one of two"])
def test_what_cannot_do_without_a_batch_raises_with_the_remedy(ranks, how):
    ranks(2).fails(RuntimeError, "the same number", failing, how)


def test_a_model_that_fails_on_a_batch_of_no_samples_names_that_cause(ranks):
    assert "got one of no samples. Give all ranks the same number" in ranks(2).attempt(failing, "fails")[1].trace
