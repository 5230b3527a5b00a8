"""After an exchange, all ranks must clear or change a gradient alike."""

import pytest
import torch
from torch import nn

from lightning_sharedemb import JointModule
from tests.support.loops import Net, compare, on_ranks, result_of
from tests.support.models import IDS, Tiny, keyed, plain, rank, shared, split_ids
from tests.support.scenario import assert_same, quiet_trainer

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
    model.embed.weight.grad.data.clamp_(max=1 + rank())


@pytest.mark.parametrize("change", [scale_the_head_by_rank, scale_the_table_by_rank, clamp_the_table_by_rank])
def test_a_change_by_a_number_that_differs_between_ranks_raises(ranks, change):
    ranks(3).fails(RuntimeError, DIFFERENTLY, fit, 3, {}, "on_after_backward", change, [0, 1, 2])


def test_clipping_afterwards_does_not_hide_a_change(ranks):
    case = "on_after_backward", zero_the_head, [0]
    ranks(2).fails(RuntimeError, DIFFERENTLY, fit, 2, {}, *case, gradient_clip_val=0.1)


def test_a_keyed_table_is_checked_too(ranks):
    ranks(2).fails(RuntimeError, DIFFERENTLY, fit, 2, {}, "on_after_backward", drop_the_table, [0], keyed)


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


def loop(fabric, change, who, passes):
    model = Net(fabric.table(shared))
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for number, ids in enumerate(IDS.batches):
        fabric.backward(fabric.loss(model, ids))
        if number == 2 and fabric.global_rank in who:
            change(model)
        if (number + 1) % passes == 0:
            optimizer.step()
            optimizer.zero_grad()
    return result_of(model)


@pytest.mark.parametrize(("change", "passes"), [(drop_the_head, 1), *[(each, n) for each in OF_TABLES for n in (1, 2)]])
def test_a_change_in_a_loop_raises_unless_every_rank_makes_it(ranks, transport, change, passes):
    ranks(2).fails(RuntimeError, DIFFERENTLY, on_ranks, 2, transport, loop, change, [1], passes)
    compare(ranks, transport, loop, change, [0, 1], passes)
