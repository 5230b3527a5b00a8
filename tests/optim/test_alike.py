"""After an exchange, all ranks must clear or change a gradient alike."""

import numpy as np
import pytest
import torch
from torch import nn

from lightning_sharedemb import JointModule, SharedEmbedding
from tests.support.loops import Net, OneProcess, compare, on_ranks, result_of
from tests.support.models import IDS, Tiny, keyed, plain, rank, shared, split_ids
from tests.support.scenario import Loader, assert_same, code_paths, quiet_trainer

DIFFERENTLY = "cleared or changed a gradient differently"


def drop_all(model):
    model.zero_grad()


def zero_all(model):
    model.zero_grad(set_to_none=False)


def drop_the_table(model):
    model.embed.zero_grad()


def zero_the_table(model):
    model.embed.zero_grad(set_to_none=False)


def drop_the_head(model):
    model.head.zero_grad()


def zero_the_head(model):
    model.head.zero_grad(set_to_none=False)


def clip_the_head(model):
    nn.utils.clip_grad_norm_(model.head.parameters(), 0.01)


def scale_the_table(model):
    model.embed.weight.grad.mul_(0.5)


OF_TABLES = [drop_all, zero_all, drop_the_table, zero_the_table, scale_the_table]
CHANGES = [*OF_TABLES, drop_the_head, zero_the_head, clip_the_head]


def changing(make, hook, change, who):
    """The ranks `who` make the change in the first batch of the second epoch."""

    def call(self, *_):
        if (self.current_epoch, self.trainer.fit_loop.batch_idx) == (1, 0) and self.global_rank in who:
            change(self)

    return Tiny(make(), **{hook: call})


def fit(size, strategy, hook, change, who, make=shared, **options):
    model = changing(make if size > 1 else lambda: plain(sparse=False), hook, change, who)
    quiet_trainer(size, strategy, max_epochs=2, **options).fit(model, split_ids(size) if size > 1 else IDS)
    return model.weights()


@pytest.mark.sweep
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_a_hooks_change_raises_unless_every_rank_makes_it(ranks, transport, hook, change):
    strategy = {"transport": transport}
    ranks(2).fails(RuntimeError, DIFFERENTLY, fit, 2, strategy, hook, change, [1])
    assert_same(ranks(2).run(fit, 2, strategy, hook, change, [0, 1]), fit(1, "auto", hook, change, [0]))


def scale_the_head_by_rank(model):
    model.head.weight.grad.div_(10 + rank() // 2)


def scale_the_table_by_rank(model):
    model.embed.weight.grad /= torch.tensor(10 + rank())


def clamp_the_table_by_rank(model):
    model.embed.weight.grad.data.clamp_(max=np.int64(1 + rank()))


@pytest.mark.parametrize("change", [scale_the_head_by_rank, scale_the_table_by_rank, clamp_the_table_by_rank])
def test_a_change_by_a_number_that_differs_between_ranks_raises(ranks, change):
    ranks(3).fails(RuntimeError, DIFFERENTLY, fit, 3, {}, "on_after_backward", change, [0, 1, 2])


def test_clipping_afterwards_does_not_hide_a_change(ranks):
    case = "on_after_backward", zero_the_head, [0]
    ranks(2).fails(RuntimeError, DIFFERENTLY, fit, 2, {}, *case, gradient_clip_val=0.1)


def test_a_keyed_table_is_checked_too(ranks):
    ranks(2).fails(RuntimeError, DIFFERENTLY, fit, 2, {}, "on_after_backward", drop_the_table, [0], keyed)


@pytest.mark.sweep
@pytest.mark.parametrize("change", OF_TABLES)
def test_a_change_between_exchanges_raises_unless_every_rank_makes_it(ranks, transport, change):
    strategy, case, options = {"transport": transport}, ("on_after_backward", change), {"accumulate_grad_batches": 2}
    ranks(2).fails(RuntimeError, DIFFERENTLY, fit, 2, strategy, *case, [1], **options)
    assert_same(ranks(2).run(fit, 2, strategy, *case, [0, 1], **options), fit(1, "auto", *case, [0], **options))


def weights_after_the_refusal():
    model = changing(shared, "on_after_backward", drop_all, [1])
    with pytest.raises(RuntimeError, match=DIFFERENTLY):
        quiet_trainer(2, max_epochs=2).fit(model, split_ids(2))
    return model.weights()


def test_the_refused_step_changes_no_weight(ranks):
    quiet_trainer(1, "auto").fit(model := Tiny(plain()), IDS)
    assert_same(ranks(2).run(weights_after_the_refusal), model.weights())


def fit_placed(who):
    table = shared()
    models = {"a": changing(lambda: table, "on_before_optimizer_step", drop_the_head, who), "b": Tiny(table)}
    trainer = quiet_trainer(3, {"placement": {"a": [0, 1], "b": [2]}}, max_epochs=2)
    trainer.fit(JointModule(models), {"a": IDS, "b": IDS})
    return models["a"].weights()


def test_a_placed_model_needs_the_change_on_its_own_ranks_only(ranks):
    ranks(3).fails(RuntimeError, DIFFERENTLY, fit_placed, [1])
    table = plain()
    a, b = Tiny(table), Tiny(table)
    optimizer = torch.optim.SGD([*a.parameters(), *b.head.parameters()], lr=0.1)
    for number, ids in enumerate(IDS.batches * 2):
        optimizer.zero_grad()
        (a.loss(ids) + b.loss(ids)).backward()
        if number == len(IDS.batches):
            drop_the_head(a)
        optimizer.step()
    assert_same(ranks(3).run(fit_placed, [0, 1]), a.weights())


def with_sgd(fabric, table):
    model = Net(table)
    return fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))


def loop(fabric, change, who, passes):
    model, optimizer = with_sgd(fabric, fabric.table(shared))
    for number, ids in enumerate(IDS.batches):
        fabric.backward(fabric.loss(model, ids))
        if number == 2 and fabric.global_rank in who:
            change(model)
        if (number + 1) % passes == 0:
            optimizer.step()
            optimizer.zero_grad()
    return result_of(model)


@pytest.mark.sweep
@pytest.mark.parametrize(("change", "passes"), [(drop_the_head, 1), *[(each, n) for each in OF_TABLES for n in (1, 2)]])
def test_a_change_in_a_loop_raises_unless_every_rank_makes_it(ranks, transport, change, passes):
    ranks(2).fails(RuntimeError, DIFFERENTLY, on_ranks, 2, transport, loop, change, [1], passes)
    compare(ranks, transport, loop, change, [0, 1], passes)


def fit_joined(who):
    def optimizer_step(self, epoch, index, optimizer, closure):
        if index == 2 and self.global_rank in who:
            drop_all(self)
        optimizer.step(closure)

    models = {"a": Tiny(optimizer_step=optimizer_step), "b": Tiny()}
    quiet_trainer(2).fit(JointModule(models), {"a": split_ids(2), "b": split_ids(2)})
    return models["a"].weights()


def test_a_joined_models_optimizer_step_is_checked_too(ranks):
    ranks(2).fails(RuntimeError, DIFFERENTLY, fit_joined, [1])
    quiet_trainer(1, "auto").fit(model := Tiny(plain()), Loader(*IDS.batches[:2], IDS.batches[3]))
    assert_same(ranks(2).run(fit_joined, [0, 1]), model.weights())


def fit_with_views(size):
    """The backward of `cat` gives views of one tensor. Rank 1 has no loss, and so gets separate gradients."""

    def step(self, ids, _):
        loss = (self(ids) + torch.cat([self.first, self.second])).square().mean()
        return None if self.global_rank else loss / (2 / size)

    def halve(self, _):
        self.first.grad.mul_(0.5)

    model = Tiny(shared() if size > 1 else plain(), training_step=step, on_before_optimizer_step=halve)
    model.first, model.second = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.ones(2))
    quiet_trainer(size, {} if size > 1 else "auto").fit(model, IDS)
    return {**model.weights(), "first": model.first.detach(), "second": model.second.detach()}


def test_a_change_to_one_of_several_views_is_the_same_on_a_rank_without_a_loss(ranks):
    assert_same(ranks(2).run(fit_with_views, 2), fit_with_views(1))


def loop_with_frozen_rows(fabric):
    model, optimizer = with_sgd(fabric, fabric.table(lambda: shared(sparse=False)))
    for ids in IDS:
        fabric.backward(fabric.loss(model, ids))
        model.embed.weight.grad[[1, 7] if fabric.global_rank else [7, 1]] = 0
        optimizer.step()
        optimizer.zero_grad()
    return result_of(model)


def test_ranks_may_name_the_same_rows_in_another_order(ranks):
    compare(ranks, "auto", loop_with_frozen_rows)


def loop_with_one_row(fabric):
    """Rank 1 owns no row of the first table, which every second exchange leaves out."""
    kind = SharedEmbedding if fabric.world_size > 1 else nn.Embedding
    one_row = kind.from_pretrained(torch.ones(1, 3), freeze=False, sparse=False)
    pairs = [with_sgd(fabric, one_row), with_sgd(fabric, fabric.table(shared))]
    for ids in IDS:
        for factor, (model, optimizer) in enumerate(pairs):
            fabric.backward(fabric.loss(model, ids * factor))
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return result_of(*(model for model, _ in pairs))


def as_on_gpus():
    with code_paths(like_nccl=True, like_gpu=True):
        return on_ranks(2, "collective", loop_with_one_row)


def test_a_rank_that_owns_no_row_has_the_gradient_too(ranks):
    assert_same(ranks(2).run(as_on_gpus), loop_with_one_row(OneProcess(accelerator="cpu", devices=1)))
