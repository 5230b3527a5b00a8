"""Dense gradients that set out during backward, on the collective transport."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.sync import overlap
from tests.support.models import IDS, Tiny, plain, rank, shared
from tests.support.ranks import Ranks
from tests.support.scenario import Loader, assert_same, code_paths, quiet_trainer
from tests.sync.test_dense import BATCHES, Large


class Steady(Large):
    """Every layer has a gradient at every step. It counts the buckets that are sent when backward reaches the first."""

    def __init__(self, change=None):
        super().__init__()
        self.change, self.sent, self.sent_early = change, 0, []
        self.first.weight.register_hook(lambda _: self.sent_early.append(self.sent))
        if change == "hook":
            self.late.weight.register_post_accumulate_grad_hook(lambda _: None)

    def loss(self, index, rank):
        inputs = torch.randn(2, self.first.in_features, generator=torch.Generator().manual_seed(10 * index + rank))
        return self.late(self.sometimes(self.first(inputs).tanh()) @ self.turned).sub(1).square().mean()

    def training_step(self, batch, batch_idx):
        self.sent = 0
        if self.change == "error" and batch_idx == 3 and rank() == 1:
            self.first.bias.register_hook(lambda _: 1 / 0)
        return self.loss(batch_idx, rank())


def fit(hosts, change=None, like_nccl=False, **options):
    def all_reduce(*args, original=dist.all_reduce, **kwargs):
        model.sent += 1
        return original(*args, **kwargs)

    model = Steady(change)
    with patched(overlap, _BUCKET_BYTES=400_000), patched(dist, all_reduce=all_reduce), code_paths(like_nccl):
        trainer = quiet_trainer(2 // hosts, {"transport": "collective"}, num_nodes=hosts, **options)
        trainer.fit(model, Loader(*range(BATCHES)))
    return model.state_dict(), model.sent_early


def steady_by_hand(accumulate=1):
    model = Steady()
    optimizer = model.configure_optimizers()
    for index in range(BATCHES):
        (sum(model.loss(index, each) for each in range(2)) / 2 / accumulate).backward()
        if (index + 1) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.sweep
@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("like_nccl", [False, True])
def test_buckets_leave_during_the_last_backward_of_a_step(ranks, hosts, accumulate, like_nccl):
    results = ranks(2, hosts).run(fit, hosts, None, like_nccl, accumulate_grad_batches=accumulate)
    assert_same([weights for weights, _ in results], steady_by_hand(accumulate))
    expected = [index >= accumulate and (index + 1) % accumulate == 0 for index in range(BATCHES)]
    for _, sent_early in results:
        assert [count > 0 for count in sent_early] == expected


def test_buckets_wait_for_the_end_of_backward_if_a_hook_may_change_a_gradient(ranks):
    for _, sent_early in ranks(2).run(fit, 1, "hook"):
        assert sent_early == [0] * BATCHES


EDITS = {
    "data": lambda grad: grad.data.mul_(0.5),
    "a part": lambda grad: grad[0].data.zero_(),
    "numpy": lambda grad: grad.numpy().fill(0.01),
    "other data": lambda grad: setattr(grad, "data", grad.sign()),
}


class Editing(Tiny):
    """From the third batch on, a hook on rank 1 changes finished gradients, in ways that torch does not count.

    The gradients of `halves` share their memory, and the second is finished after the edit of the first.
    """

    def __init__(self, embed, edit):
        super().__init__(embed)
        self.edit, self.wide = edit, torch.nn.Parameter(torch.ones(100_000))
        self.halves = torch.nn.ParameterList(torch.ones(100_000) for _ in range(2))

    def loss_of(self, ids, index, rank):
        loss, early = self.loss(ids), self.halves[0].view(-1)
        wide = (self.wide * loss).mean()
        if index >= 2 and rank == 1:
            loss.register_hook(lambda _: self.change(self.wide))
            early.register_hook(lambda _: self.change(self.halves[1]))
        return wide + (torch.cat([early, self.halves[1]]) - 2 - rank).square().sum()

    def change(self, parameter):
        EDITS[self.edit](parameter.grad)

    def training_step(self, batch, batch_idx):
        return self.loss_of(batch, batch_idx, rank())


def fit_editing(like_nccl):
    weights = {}
    for edit in EDITS:
        model = Editing(shared(), edit)
        with patched(overlap, _BUCKET_BYTES=400_000), code_paths(like_nccl):
            quiet_trainer(2, {"transport": "collective"}).fit(model, IDS)
        weights[edit] = torch.cat([model.wide, *model.halves]).detach()
    return weights


def edited_by_hand(edit):
    model = Editing(plain(), edit)
    parameters, optimizer = list(model.parameters()), model.configure_optimizers()
    for index, ids in enumerate(IDS):
        grads = []
        for each in range(2):
            optimizer.zero_grad()
            model.loss_of(ids, index, each).backward()
            grads.append([parameter.grad for parameter in parameters])
        for parameter, first, second in zip(parameters, *grads):
            parameter.grad = (first + second) / 2
        optimizer.step()
    return torch.cat([model.wide, *model.halves]).detach()


@pytest.mark.parametrize("like_nccl", [False, True])
def test_a_hook_may_change_a_gradient_that_has_been_sent(ranks, like_nccl):
    assert_same(ranks(2).run(fit_editing, like_nccl), {edit: edited_by_hand(edit) for edit in EDITS})


class Growing(Tiny):
    """A parameter gets more elements after two steps, and on rank 1 the fourth batch has no loss."""

    def __init__(self, embed):
        super().__init__(embed)
        self.wide = torch.nn.ParameterList(torch.zeros(100_000) for _ in range(2))

    def loss_of(self, ids, index, rank):
        if index == 2:
            self.wide[1].data = torch.cat([self.wide[1].data, torch.zeros(100_100 - len(self.wide[1]))])
        if (index, rank) == (3, 1):
            return None
        return self.loss(ids) + sum((wide - rank).square().sum() for wide in self.wide)

    def training_step(self, batch, batch_idx):
        self.seen.append([])
        return self.loss_of(batch, batch_idx, rank())


class Uneven(Growing):
    """In one batch each, rank 1 makes one more lookup, leaves a parameter out, looks up in backward and has no loss."""

    def loss_of(self, ids, index, rank):
        change = index if rank == 1 else None
        if change == 6:
            return None
        loss = checkpoint(self.loss, ids, use_reentrant=False) if change == 5 else self.loss(ids)
        if change == 3:
            loss = loss + self.loss(ids[:2])
        return loss + sum((wide - rank).square().mean() for wide in self.wide[: 1 if change == 4 else 2])


TWICE = Loader(*IDS.batches * 2)


def fit_recording_collectives(kind, like_nccl):
    """A GPU may wait for all its work at any time, as it does to load a kernel. Here each collective is waited for."""

    def recording(original):
        def call(*args, **kwargs):
            for calls in model.seen[-1:]:
                calls.append(original.__name__)
            work = original(*args, **kwargs)
            if like_nccl:
                work.wait(timedelta(seconds=20))
            return work

        return call

    model = kind(shared())
    calls = {call.__name__: recording(call) for call in (dist.all_reduce, dist.all_to_all_single)}
    with patched(dist, **calls), patched(overlap, _BUCKET_BYTES=400_000), code_paths(like_nccl):
        quiet_trainer(2, {"transport": "collective"}).fit(model, TWICE)
    return {name: value.clone() for name, value in model.state_dict().items()}, model.seen


def uneven_by_hand(kind):
    model = kind(plain())
    optimizer = model.configure_optimizers()
    for index, ids in enumerate(TWICE):
        optimizer.zero_grad()
        (sum(model.loss_of(ids, index, each) or 0 for each in range(2)) / 2).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("kind", [Growing, Uneven])
@pytest.mark.parametrize("like_nccl", [False, True])
def test_buckets_stay_right_when_parameters_grow_or_ranks_differ(ranks, kind, like_nccl):
    (first, calls), (second, other_calls) = ranks(2).run(fit_recording_collectives, kind, like_nccl)
    torch.testing.assert_close([first, second], [uneven_by_hand(kind)] * 2)
    if like_nccl:
        assert calls == other_calls


@pytest.mark.parametrize(("hosts", "like_nccl"), [(1, False), (2, False), (2, True)])
def test_ranks_recover_from_an_error_in_backward_with_buckets_on_their_way(hosts, like_nccl):
    with Ranks(2, hosts) as own:
        own.fails(ZeroDivisionError, "division by zero", fit, hosts, "error", like_nccl, seconds=30)
        assert_same([weights for weights, _ in own.run(fit, hosts, None, like_nccl)], steady_by_hand())


def places_of_rounds():
    def record_place(control, where, value, original=Control.try_to_combine):
        model.seen.append("in backward" if torch_compat.inside_backward() else "before")
        return original(control, where, value)

    model = Tiny()
    with patched(Control, try_to_combine=record_place), code_paths(like_nccl=True):
        quiet_trainer(2, {"transport": "collective"}).fit(model, IDS)
    return model.seen


def test_gpus_wait_for_each_other_before_backward_whose_thread_gets_no_signals(ranks):
    assert ranks(2).run(places_of_rounds) == [["before", "in backward"] * 3] * 2
