"""A change to dense gradients of which each rank has only its own part raises, unless it adds or clears."""

import random
from functools import partial

import pytest
import torch
from lightning.fabric.plugins import Precision as FabricPrecision
from lightning.pytorch.plugins import Precision
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.loops import Net, launched
from tests.support.models import IDS, Tiny, plain, shared, split_ids
from tests.support.scenario import Loader, assert_same, quiet_trainer


def between_batches(change):
    def on_train_batch_end(self, output, batch, index):
        if index % 2 == 0:
            change(self)

    return {"on_train_batch_end": on_train_batch_end, "accumulation": 2}


def in_the_models_backward(change):
    def backward(self, loss):
        loss.backward()
        change(self)

    return {"backward": backward}


def manual(backward, change):
    def step(self, batch, _):
        self.optimizers().zero_grad()
        backward(self, self.loss(batch))
        change(self)
        self.optimizers().step()

    return {"training_step": step, "is_automatic": False}


def without_an_exchange(change):
    def backward(self, loss):
        with self.optimizers().toggle_model(sync_grad=False):
            self.manual_backward(loss)

    return manual(backward, change)


def after_a_bare_backward(change):
    return manual(lambda _, loss: loss.backward(), change)


PLACES = [between_batches, in_the_models_backward, without_an_exchange, after_a_bare_backward]


def fit(size, strategy, hooks, wrap=lambda model: model, **options):
    hooks = dict(hooks)
    is_automatic, accumulation = hooks.pop("is_automatic", True), hooks.pop("accumulation", 1)
    model = Tiny((plain if strategy == "auto" else shared)(sparse=False), **hooks)
    model.automatic_optimization = is_automatic
    trainer = quiet_trainer(size, strategy, accumulate_grad_batches=accumulation, **options)
    trainer.fit(wrap(model), split_ids(size) if size > 1 else IDS)
    return model.weights()


def fit_changed(size, strategy, place, change):
    return fit(size, strategy, place(change))


def clamp(self):
    self.head.weight.grad.clamp_(-0.01, 0.01)


def clamp_through_data(self):
    self.head.weight.grad.data.clamp_(-0.01, 0.01)


def replace(self):
    self.head.weight.grad = self.head.weight.grad.sign()


def clip_with_the_table_last(self):
    """Reading the table's norm makes an exchange, when the other norms have been read already."""
    nn.utils.clip_grad_norm_([*self.head.parameters(), self.embed.weight], 0.01)


def clamp_and_add_a_pass(self):
    clamp(self)
    add_a_pass(self)


@pytest.mark.sweep
@pytest.mark.parametrize("change", [clamp, clamp_through_data, replace, clip_with_the_table_last, clamp_and_add_a_pass])
def test_a_change_before_the_exchange_raises_unless_the_rank_is_alone(ranks, transport, change):
    for place in PLACES:
        ranks(2).fails(RuntimeError, "only its own part", fit_changed, 2, {"transport": transport}, place, change)
        assert_same(ranks(1).run(fit_changed, 1, {}, place, change), fit_changed(1, "auto", place, change))


def fit_compiled(change):
    torch.compiler.reset()
    return fit(2, {}, after_a_bare_backward(change), partial(torch.compile, backend="eager"))


def test_a_compiled_step_is_followed_too(ranks):
    ranks(2).fails(RuntimeError, "only its own part", fit_compiled, clamp)
    assert_same(ranks(2).run(fit_compiled, add_a_pass), fit_changed(1, "auto", after_a_bare_backward, add_a_pass))


def add_a_pass(self, *_):
    """It does not reach the table."""
    rows = torch.arange(6.0).view(2, 3).sin()
    self.head(rows[self.global_rank :: self.trainer.world_size]).square().mean().backward()


def add_a_checkpointed_pass(self):
    inner = checkpoint(self.head, self.embed(IDS.batches[0]), use_reentrant=True)
    (inner * self.head(self.embed(IDS.batches[1]))).mean().backward()


def drop(self):
    self.head.zero_grad()


def zero(self):
    self.head.zero_grad(set_to_none=False)


def read_on_rank_0(self):
    if self.global_rank == 0:
        self.seen.append(self.head.weight.grad.numpy().sum())
        torch.autograd.grad(self.head(torch.ones(3)).sum(), self.head.weight)


def copy(self):
    self.head.weight.grad = self.head.weight.grad.clone()


def clip_first(self):
    self.clip_gradients(self.optimizers(), 0.01, "norm")
    clamp(self)


@pytest.mark.sweep
@pytest.mark.parametrize("change", [add_a_pass, add_a_checkpointed_pass, drop, zero, read_on_rank_0, copy, clip_first])
def test_what_keeps_the_mean_right_is_allowed(ranks, transport, change):
    for place in PLACES:
        found = ranks(2).run(fit_changed, 2, {"transport": transport}, place, change)
        assert_same(found, fit_changed(1, "auto", place, change))


def zero_where_negative(self):
    """The ranks' parts of this one number differ in sign."""
    self.head.bias.grad.clamp_(min=0)


def drop_on_rank_1(self):
    if self.global_rank == 1:
        self.head.zero_grad()


def with_opposite_signs(size, strategy, place, change):
    def loss(self, ids):
        return Tiny.loss(self, ids) + (100 - 200 * self.global_rank) * self.head.bias.sum()

    return fit(size, strategy, place(change) | {"loss": loss})


@pytest.mark.parametrize("change", [zero_where_negative, drop_on_rank_1])
def test_clearing_on_some_ranks_what_others_keep_raises(ranks, transport, change):
    for place in PLACES:
        ranks(2).fails(
            RuntimeError, "on only some ranks", with_opposite_signs, 2, {"transport": transport}, place, change
        )


def fit_on_a_schedule(size, strategy, heads, clears, is_automatic):
    """In its pass number `n`, rank `r` trains the head `heads[n][r]`, and then clears if `r in clears[n]`.

    All passes make one step. Under automatic optimization each is a batch, and a head of None stands for no loss.
    """

    def add_heads(self, stage):
        self.heads = nn.ModuleList(nn.Linear(1, 1) for _ in range(2))
        nn.utils.vector_to_parameters(torch.arange(4.0), self.heads.parameters())

    def loss(self, number):
        own = heads[number] if size == 1 else [heads[number][self.global_rank]]
        losses = [self.heads[head](torch.ones(1) + number).square().sum() for head in own if head is not None]
        return sum(losses) / len(own) if losses else None

    def clear(self, number):
        if self.global_rank in clears[number]:
            self.heads.zero_grad(set_to_none=number % 2 == 0)

    def all_passes(self, *_):
        for number in range(len(heads)):
            loss(self, number).backward()
            clear(self, number)
        self.optimizers().step()

    hooks = {"training_step": all_passes}
    if is_automatic:
        hooks = {
            "training_step": lambda self, _, number: loss(self, number),
            "on_train_batch_end": lambda self, _, __, number: clear(self, number),
        }
    model = Tiny(plain() if size == 1 else shared(), setup=add_heads, **hooks)
    model.automatic_optimization = is_automatic
    batches = len(heads) if is_automatic else 1
    quiet_trainer(size, strategy, accumulate_grad_batches=batches).fit(model, Loader(*range(batches)))
    return model.heads.state_dict()


def draw_heads(draw, is_automatic):
    return [draw.choices([0, 1, None][: 2 + is_automatic], k=2) for _ in range(4)]


def loses_a_part(heads, clears):
    """Whether a rank keeps its part of a pass, though another has cleared a part of that head since."""
    last_clear = [max((n for n, ranks in enumerate(clears) if rank in ranks), default=-1) for rank in range(2)]
    return any(
        heads[kept][rank] is not None and heads[kept][rank] == heads[cleared][1 - rank]
        for rank in range(2)
        for kept in range(last_clear[rank] + 1, len(heads))
        for cleared in range(kept, last_clear[1 - rank] + 1)
    )


@pytest.mark.parametrize("is_automatic", [True, False])
def test_all_ranks_may_clear_whichever_layers_their_passes_have_reached(ranks, is_automatic):
    draw = random.Random(0)
    for _ in range(20):
        case = draw_heads(draw, is_automatic), [*draw.choices([(), (0, 1)], k=3), ()], is_automatic
        assert_same(ranks(2).run(fit_on_a_schedule, 2, {}, *case), fit_on_a_schedule(1, "auto", *case))


@pytest.mark.parametrize("is_automatic", [True, False])
def test_ranks_that_clear_at_different_times_raise(ranks, is_automatic):
    draw, cases = random.Random(0), [([[0, 0]] * 4, [(0,), (1,), (), ()])]
    while len(cases) < 10:
        heads = draw_heads(draw, is_automatic)
        if loses_a_part(heads, clears := [*draw.choices([(), (0,), (1,), (0, 1)], k=3), ()]):
            cases.append((heads, clears))
    for case in cases:
        ranks(2).fails(RuntimeError, "on only some ranks", fit_on_a_schedule, 2, {}, *case, is_automatic)


def loop_in_which_rank_1_drops_a_batch():
    fabric, model = launched(), Net(shared())
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    for index, ids in enumerate(IDS.batches[:3]):
        with fabric.no_backward_sync(model, index < 2):
            if index == fabric.global_rank == 1:
                optimizer.zero_grad()
            else:
                fabric.backward(fabric.loss(model, ids))


def test_a_rank_that_clears_in_place_of_a_pass_raises(ranks):
    ranks(2).fails(RuntimeError, "on only some ranks", loop_in_which_rank_1_drops_a_batch)


def probe_on_rank_0(self):
    if self.global_rank == 0:
        self.probe(torch.ones(1)).backward()
        self.probe.zero_grad()


def fit_with_a_probe(size, strategy, place):
    """Rank 0 makes one more pass than the others, so it counts the two that all make differently."""

    def step(self, batch, _):
        calls = [lambda: self.loss(batch).backward(), self.zero_grad, lambda: self.loss(9 - batch).backward()]
        calls.insert(place, partial(probe_on_rank_0, self))
        for call in [*calls, self.optimizers().step]:
            call()

    def add_probe(self, stage):
        self.probe = nn.Linear(1, 1)

    return fit(size, strategy, {"setup": add_probe, "training_step": step, "is_automatic": False})


@pytest.mark.parametrize("place", range(4))
def test_all_ranks_may_clear_beside_a_pass_that_only_one_makes(ranks, place):
    assert_same(ranks(2).run(fit_with_a_probe, 2, {}, place), fit_with_a_probe(1, "auto", place))


def probe_first_on_rank_0(self, batch, index):
    if self.global_rank == 0 and index % 2 == 0:
        self.head(torch.ones(3)).sum().backward()
        self.head.zero_grad()


def test_one_rank_may_clear_a_pass_of_its_own_before_the_batches_accumulate(ranks):
    hooks = {"on_train_batch_start": probe_first_on_rank_0, "accumulation": 2}
    assert_same(ranks(2).run(fit, 2, {}, hooks), fit(1, "auto", hooks))


class Clamping(Precision):
    def backward(self, tensor, model, *args):
        super().backward(tensor, model, *args)
        clamp(model)


def test_a_change_in_a_precision_plugin_raises(ranks):
    ranks(2).fails(RuntimeError, "only its own part", fit, 2, {}, {}, plugins=[Clamping()])


class ClampingUnderFabric(FabricPrecision):
    def post_backward(self, tensor, module):
        clamp(self.model)


def loop_with_clamping():
    fabric = launched(plugins=[plugin := ClampingUnderFabric()])
    plugin.model = Net(shared())
    model, _ = fabric.setup(plugin.model, torch.optim.SGD(plugin.model.parameters()))
    fabric.backward(fabric.loss(model, IDS.batches[0]))


def test_a_change_in_fabrics_precision_plugin_raises(ranks):
    ranks(2).fails(RuntimeError, "only its own part", loop_with_clamping)


def fit_with_a_parameter(size, strategy, values, change):
    """Each value gets a gradient of 1, except the last."""

    def add_it(self, stage):
        self.extra = nn.Parameter(values.clone())

    def step(self, batch, _):
        return self.loss(batch) + (self.extra.sum() + self.extra[-1]).real.float()

    return fit(size, strategy, between_batches(change) | {"setup": add_it, "training_step": step})


def clamp_the_last(self):
    self.extra.grad.data.real.clamp_(max=0.5)


def flip_the_sign(self):
    self.extra.grad.data.neg_()


@pytest.mark.parametrize("change", [clamp_the_last, flip_the_sign])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64])
def test_a_change_that_hardly_moves_the_norm_raises(ranks, dtype, change):
    ranks(2).fails(
        RuntimeError, "only its own part", fit_with_a_parameter, 2, {}, torch.ones(500_000).to(dtype), change
    )


def add_to_it(self):
    self.extra.sum().real.backward()


def test_a_pass_may_add_to_a_complex_gradient(ranks):
    case = torch.ones(4, dtype=torch.complex64), add_to_it
    assert_same(ranks(2).run(fit_with_a_parameter, 2, {}, *case), fit_with_a_parameter(1, "auto", *case))


def fit_beside_other_layers(size, strategy):
    def add_layers(self, stage):
        self.probe = nn.Linear(1, 1)
        with torch.inference_mode():
            self.frozen = nn.Linear(1, 1).requires_grad_(False)

    return fit(size, strategy, {"setup": add_layers, "on_before_optimizer_step": lambda self, _: probe_on_rank_0(self)})


def test_a_layer_from_inference_mode_and_a_pass_that_one_rank_clears_change_nothing(ranks):
    assert_same(ranks(2).run(fit_beside_other_layers, 2, {}), fit_beside_other_layers(1, "auto"))


def fit_with_hook(size, strategy, hook, change):
    return fit(size, strategy, {hook: lambda self, *_: change(self)})


@pytest.mark.parametrize("change", [add_a_pass, read_on_rank_0])
@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_a_pass_after_the_exchange_gets_another_if_it_adds_to_a_gradient(ranks, transport, hook, change):
    found = ranks(2).run(fit_with_hook, 2, {"transport": transport}, hook, change)
    assert_same(found, fit_with_hook(1, "auto", hook, change))
