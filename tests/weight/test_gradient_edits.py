"""Uses of a table's gradient in combination: every edit takes effect or raises, whatever has come before it."""

from functools import partial
from itertools import product

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision

from lightning_sharedemb import JointModule
from tests.support.models import IDS, Tiny, plain, shared, split_ids, start
from tests.support.scenario import assert_same, quiet_trainer

TABLES = {"default": shared, "sparse": plain, "dense": lambda: shared(sparse=False)}
READS = {
    "dense copy": lambda grad: grad.to_dense(),
    "copy": lambda grad: grad.detach().cpu().clone(),
    "doubling": lambda grad: grad.copy_(grad + grad),
}
HOOKS = ("on_after_backward", "on_before_optimizer_step")
EDITS = {
    "norm": lambda: {"gradient_clip_val": 0.05},
    "value": lambda: {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
    "unscale": lambda: {"plugins": [Scaled("16-mixed", "cpu", torch.GradScaler("cpu", init_scale=64))]},
    "zero": dict,
}


class Scaled(MixedPrecision):
    def autocast_context_manager(self):
        return torch.autocast("cpu", enabled=False)


def fit(size, strategy, table, read, hook, edit):
    def use(self, *_):
        grad = self.embed.weight.grad
        READS[read](grad)
        if edit == "zero":
            grad.zero_()

    model = Tiny(table, **{hook: use})
    quiet_trainer(size, strategy, **EDITS[edit]()).fit(model, split_ids(size) if size > 1 else IDS)
    return model.weights()


def fit_all(size, transport, edit):
    cases = product(TABLES, READS, HOOKS)
    return {case: fit(size, {"transport": transport}, TABLES[case[0]](), *case[1:], edit) for case in cases}


@pytest.mark.sweep
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "shared_memory"), (2, "collective")])
def test_a_gradient_that_was_read_is_clipped_unscaled_and_zeroed(ranks, size, transport, edit):
    found = ranks(size).run(fit_all, size, transport, edit)
    for read, hook in product(READS, HOOKS):
        expected = fit(1, "auto", plain(sparse=False), read, hook, edit)
        for table in TABLES:
            assert_same([own[table, read, hook] for own in found], expected)


WRITES = {
    "data": lambda grad: grad.data.mul_(0.5),
    "detach": lambda grad: grad.detach().mul_(0.5),
    "zeroed data": lambda grad: grad.data.zero_(),
    "a row": lambda grad: grad[1].zero_(),
    "a row that has no gradient": lambda grad: grad.data[6].fill_(1),
    "each row": lambda grad: [row.mul_(place) for place, row in enumerate(grad)],
    "transposed": lambda grad: grad.t().mul_(0.5),
}


def fit_writing(size, strategy, table, write, reads_first):
    def use(self, _):
        if reads_first:
            self.embed.weight.grad.to_dense()
        WRITES[write](self.embed.weight.grad)

    model = Tiny(table, on_before_optimizer_step=use)
    quiet_trainer(size, strategy).fit(model, split_ids(size) if size > 1 else IDS)
    return model.weights()


def fit_each_write(transport):
    return [fit_writing(2, {"transport": transport}, shared(), *case) for case in product(WRITES, (False, True))]


def test_a_write_through_a_view_reaches_a_default_tables_gradient(ranks, transport):
    for found, case in zip(zip(*ranks(2).run(fit_each_write, transport)), product(WRITES, (False, True)), strict=True):
        assert_same(found, fit_writing(1, "auto", plain(sparse=False), *case))


def halve_anew(grad):
    old = grad.clone()
    grad.zero_()
    grad.add_(old, alpha=0.5)


def halve_on_shards(grad):
    grad.mul_(0.5)


def fit_placed(transport, sparse, edit, takes_norm):
    """A Trainer's callback edits the gradient, before the hook of a model that only rank 0 runs."""

    def note_norm(self, _):
        self.seen += [self.embed.weight.grad.norm()] if takes_norm else []

    table = shared(sparse=sparse)
    first, callback = Tiny(table, on_before_optimizer_step=note_norm), lambda *_: edit(table.weight.grad)
    strategy = {"transport": transport, "placement": {"a": [0], "b": [1]}}
    trainer = quiet_trainer(2, strategy, max_steps=1, callbacks=[LambdaCallback(on_before_optimizer_step=callback)])
    trainer.fit(JointModule({"a": first, "b": Tiny(table)}), IDS)
    return table.full_tensor(), first.seen


@pytest.mark.parametrize("sparse", [None, False])
def test_under_placement_a_callbacks_edit_counts_and_no_hook_gets_a_stale_norm(ranks, transport, sparse):
    model = Tiny(plain(sparse=False))
    model.loss(IDS.batches[0]).backward()
    weight = model.embed.weight
    for edit in halve_anew, halve_on_shards:
        found, _ = ranks(2).run(fit_placed, transport, sparse, edit, True)
        torch.testing.assert_close(found, (weight.detach() - 0.1 * weight.grad, [weight.grad.norm()]))


def keep_one_row(grad):
    grad.zero_()
    grad[1] = 2.0


def test_under_placement_a_row_that_is_set_after_zeroing_counts(ranks):
    (table, _), _ = ranks(2).run(fit_placed, "collective", False, keep_one_row, False)
    torch.testing.assert_close(table, start() - 0.2 * (torch.arange(10) == 1)[:, None])


def fit_keeping(size, strategy, table, keep):
    def take(self):
        self.seen.append(keep(self.embed.weight.grad))
        self.embed.weight.grad = None

    def combine(self, _):
        self.embed.weight.grad = self.seen.pop() + 3 * self.seen.pop()

    model = Tiny(table(sparse=False), on_after_backward=take, on_before_optimizer_step=combine)
    quiet_trainer(size, strategy, accumulate_grad_batches=2).fit(model, split_ids(size) if size > 1 else IDS)
    return model.weights()


@pytest.mark.parametrize("keep", [torch.detach, torch.clone])
def test_on_after_backward_may_keep_a_gradient_and_clear_it(ranks, keep):
    assert_same(ranks(2).run(fit_keeping, 2, {}, shared, keep), fit_keeping(1, "auto", plain, keep))


def clip(parameters):
    torch.nn.utils.clip_grad_norm_(parameters, 0.05)


def fit_manually(use):
    def own(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        optimizer.register_step_pre_hook(lambda *_: clip(parameters))
        return optimizer

    def step(self, batch, _):
        self.manual_backward(self.loss(batch))
        uses = {
            "clip": partial(clip, self.parameters()),
            "assign": partial(setattr, self.embed.weight, "grad", torch.zeros(10, 3)),
            "clear": self.zero_grad,
            "zero": partial(self.zero_grad, set_to_none=False),
        }
        uses[use]()

    model = Tiny(shared(optimizer=own), training_step=step)
    model.automatic_optimization = False
    quiet_trainer(2, limit_train_batches=1).fit(model, split_ids(2))
    return model.weights()["embed"]


def test_only_a_tables_own_optimizer_reaches_its_gradient_under_manual_optimization(ranks):
    for use in "clip", "assign":
        ranks(2).fails(RuntimeError, "step pre-hook", fit_manually, use)
    model = Tiny(plain(sparse=False))
    model.loss(IDS.batches[0]).backward()
    clip(weight := model.embed.weight)
    for use in "clear", "zero":
        torch.testing.assert_close(ranks(2).run(fit_manually, use), [weight.detach() - 0.1 * weight.grad] * 2)


def fit_using(size, strategy, use, sparse, optimizer=torch.optim.SGD):
    """`use` gets the weight and two kinds of backward pass, which take a loss for each of two ranks."""

    def step(self, *_):
        def backward(*losses, accumulates=False):
            with self.optimizers().toggle_model(sync_grad=not accumulates):
                own = losses[self.global_rank :: size]
                self.manual_backward(sum(loss(self.embed) for loss in own) / len(own))

        self.seen.append(use(self.embed.weight, backward, partial(backward, accumulates=True)))
        self.optimizers().step()

    table = shared(sparse=sparse) if size > 1 else plain(sparse=bool(sparse))
    model = Tiny(table, training_step=step, configure_optimizers=lambda self: optimizer(self.parameters(), lr=0.1))
    model.automatic_optimization = False
    quiet_trainer(size, strategy, limit_train_batches=1).fit(model, IDS)
    return model.seen, model.weights()


def look_up(table):
    return table(torch.tensor([1, 4])).square().sum()


def read_densely(table):
    return table.weight[:3].sum()


def scale_by_layout(weight, backward, accumulate):
    accumulate(read_densely, look_up)
    weight.grad.mul_(2 if weight.grad.is_sparse else 3)


def test_a_use_is_refused_if_a_rank_has_just_been_told_of_a_sparse_gradient_that_is_dense(ranks):
    ranks(2).fails(RuntimeError, "another rank's part is dense", fit_using, 2, {}, scale_by_layout, True)


def scale_by_the_agreed_layout(weight, backward, accumulate):
    accumulate(read_densely, look_up)
    kept = weight.grad
    kept.mul_(0.5)
    kept.mul_(2 if kept.is_sparse else 3)


def zero_a_dense_part(weight, backward, accumulate):
    backward(look_up, look_up)
    accumulate(read_densely, look_up)
    weight.grad.zero_()
    backward(look_up, look_up)
    return weight.grad.is_sparse


def discard_through_a_buffer(weight, backward, accumulate):
    weight.grad = buffer = torch.zeros(10, 3)
    accumulate(read_densely, look_up)
    buffer.zero_()
    backward(look_up, look_up)
    return buffer.clone()


def assign_single_entries(weight, backward, accumulate):
    weight.grad = start().to_sparse()


def add_to_an_assigned_one(weight, backward, accumulate):
    weight.grad = start().to_sparse(1)
    backward(look_up, look_up)
    return weight.grad.is_sparse


@pytest.mark.parametrize(
    ("use", "options"),
    [
        (scale_by_the_agreed_layout, (True,)),
        (zero_a_dense_part, (True,)),
        (discard_through_a_buffer, (True,)),
        (assign_single_entries, (True,)),
        (add_to_an_assigned_one, (None, torch.optim.Adam)),
    ],
)
def test_a_gradient_has_one_layout_on_all_ranks_and_stays_the_tensor_that_was_assigned(ranks, use, options):
    expected = fit_using(1, "auto", use, *options)
    torch.testing.assert_close(ranks(2).run(fit_using, 2, {}, use, *options), [expected] * 2)


def keep_and_clear(keep, weight, backward, accumulate):
    accumulate(look_up, read_densely)
    kept, weight.grad = keep(weight.grad), None
    weight.grad = kept * 3


def test_a_gradient_that_is_cleared_while_batches_accumulate_must_be_cloned(ranks):
    ranks(2).fails(RuntimeError, "weight.grad.clone()", fit_using, 2, {}, partial(keep_and_clear, torch.detach), False)
    case = partial(keep_and_clear, torch.clone), False
    assert_same([weights for _, weights in ranks(2).run(fit_using, 2, {}, *case)], fit_using(1, "auto", *case)[1])


def use_a_replaced_one(use, weight, backward, accumulate):
    backward(look_up, look_up)
    kept = weight.grad
    backward(read_densely, look_up)
    getattr(kept, use)()


@pytest.mark.parametrize("use", ["zero_", "neg_", "to_dense", "sparse_dim"])
def test_a_sparse_gradient_that_a_dense_one_has_replaced_refuses_any_use(ranks, use):
    ranks(2).fails(RuntimeError, "has replaced it", fit_using, 2, {}, partial(use_a_replaced_one, use), True)


def fit_with_a_whole_half_gradient(reads):
    def read(self, *_):
        self.seen += [self.embed.weight.grad.coalesce()] if reads else []

    model = Tiny(on_train_batch_end=read)
    quiet_trainer(2, precision="16-true", accumulate_grad_batches=4).fit(model, split_ids(2))
    return model.weights()


def test_float16_batches_accumulate_on_a_sparse_gradient_that_was_read(ranks):
    torch.testing.assert_close(*(ranks(2).run(fit_with_a_whole_half_gradient, reads) for reads in (True, False)))


def fit_asking_for_the_layout(transport):
    def step(self, batch, index):
        return None if (self.global_rank, index) == (1, 1) else self.loss(batch)

    def ask(self, *_):
        self.seen.append(self.embed.weight.grad.is_sparse)

    model = Tiny(training_step=step, on_train_batch_end=ask)
    quiet_trainer(2, {"transport": transport}, accumulate_grad_batches=4).fit(model, split_ids(2))
    return model.seen


def fit_asking_again():
    def step(self, batch, index):
        if index == 0:
            return self.loss(batch)
        return None if self.global_rank else read_densely(self.embed)

    def ask(self, *_):
        self.seen.append(self.embed.weight.grad.is_sparse)

    def ask_and_use(self, _):
        ask(self)
        self.embed.weight.grad.mul_(0.5)

    model = Tiny(training_step=step, on_train_batch_end=ask, on_before_optimizer_step=ask_and_use)
    quiet_trainer(2, accumulate_grad_batches=2, limit_train_batches=2).fit(model, split_ids(2))
    return model.seen


def test_a_rank_that_has_asked_again_after_the_exchange_may_use_the_gradient(ranks):
    assert ranks(2).run(fit_asking_again) == [[True, False, False]] * 2


def test_asking_for_the_layout_needs_no_rank_that_has_had_no_loss(ranks, transport):
    assert ranks(2).run(fit_asking_for_the_layout, transport) == [[True] * 4] * 2
