"""A loop under Fabric gives what the same loop gives in one process, or raises with the remedy."""

import copy
import gc
import io
import weakref
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.fabric.plugins import MixedPrecision, Precision
from torch import nn, optim

import lightning_sharedemb
from lightning_sharedemb import KeyedEmbedding, SharedEmbedding, all_reduce, broadcast
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.fabric import SharedEmbeddingStrategy
from lightning_sharedemb.optim import exchange
from lightning_sharedemb.runs import checks
from lightning_sharedemb.weight.weight import TableWeight
from tests.support.logs import lightning_logging_to
from tests.support.loops import Net, OneProcess, compare, launched, result_of
from tests.support.models import IDS, Tiny, keyed, plain, rank, same_everywhere, shared, start
from tests.support.scenario import MAKERS, assert_same, quiet_trainer

TABLES = {"shared": shared, "plain": plain, "keyed": keyed}


def train(fabric, model, *optimizers, batches=IDS, between=lambda: None):
    for ids in batches:
        fabric.backward(fabric.loss(model, ids))
        between()
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()


# What equals one process


def two_optimizers_of_one_table(fabric, kind):
    table = fabric.table(TABLES[kind])
    first, second = Net(table), Net(table)
    first, one = fabric.setup(first, MAKERS["adagrad"](first.parameters()))
    second, other = fabric.setup(second, MAKERS["sgd"](second.parameters()))
    for ids in IDS:
        fabric.backward(fabric.loss(first, ids) + fabric.loss(second, 9 - ids))
        one.step()
        other.step()
        first.zero_grad()
        second.zero_grad()
    return result_of(first, second)


def alternating(fabric, kind):
    table = fabric.table(TABLES[kind])
    models = [Net(table), Net(table)]
    pairs = [fabric.setup(model, MAKERS["adagrad"](model.parameters())) for model in models]
    for ids in IDS:
        for model, optimizer in pairs:
            train(fabric, model, optimizer, batches=[ids])
    return result_of(*models)


def set_up_in_the_middle(fabric, kind):
    """The first model has optimizer state by then, and gradients that have been exchanged and that have not."""
    first = Net(fabric.table(TABLES[kind]))
    first, one = fabric.setup(first, MAKERS["adagrad"](first.parameters()))
    train(fabric, first, one)
    fabric.backward(fabric.loss(first, IDS.batches[0]))
    with fabric.no_backward_sync(first):
        fabric.backward(fabric.loss(first, IDS.batches[1]))
    second = Net(first.embed, fabric.table(shared))
    own = [*second.head.parameters(), *second.other.parameters()]
    second, other = fabric.setup(second, MAKERS["adam"](own))
    train(fabric, second, one, other)
    return result_of(first, second)


def one_optimizer_set_up_with_its_first_model(fabric, kind):
    first, second = Net(fabric.table(TABLES[kind])), Net(fabric.table(TABLES[kind]))
    first, optimizer = fabric.setup(first, MAKERS["adagrad"]([*first.parameters(), *second.parameters()]))
    second = fabric.setup(second)
    for model in (first, second):
        train(fabric, model, optimizer)
    return result_of(first, second)


def dropped_container(fabric, kind):
    first, second = Net(fabric.table(TABLES[kind])), Net(fabric.table(shared))
    _, optimizer = fabric.setup(nn.ModuleList([first]), MAKERS["sgd"](first.parameters()))
    del _
    fabric.setup(second)
    train(fabric, first, optimizer)
    return result_of(first)


def added_group(fabric, kind):
    model = Net(fabric.table(TABLES[kind]))
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.head.parameters()))
    train(fabric, model, optimizer, between=lambda: setattr(model.embed.weight, "grad", None))
    optimizer.add_param_group({"params": [model.embed.weight], "lr": 0.3})
    train(fabric, model, optimizer)
    return result_of(model)


def raw_optimizer_and_closure(fabric, kind):
    model = Net(fabric.table(TABLES[kind]))
    raw = MAKERS["adagrad"](model.parameters())
    model, optimizer = fabric.setup(model, raw)
    train(fabric, model, raw)
    for ids in IDS:
        optimizer.zero_grad()
        optimizer.step(lambda ids=ids: fabric.backward(fabric.loss(model, ids)))
    return result_of(model)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize(
    "loop",
    [
        two_optimizers_of_one_table,
        alternating,
        set_up_in_the_middle,
        one_optimizer_set_up_with_its_first_model,
        dropped_container,
        added_group,
        raw_optimizer_and_closure,
    ],
)
def test_any_way_to_set_up_and_step_gives_the_result_of_one_process(ranks, transport, loop, kind):
    compare(ranks, transport, loop, kind)


def test_a_lone_rank_keeps_its_state_and_gradients_through_a_later_set_up(ranks):
    for kind in TABLES:
        compare(ranks, "auto", set_up_in_the_middle, kind, size=1)


def clipped(fabric, order, by_torch):
    model = Net(fabric.table(partial(shared, sparse=False)), fabric.table(shared))
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    norms = []
    clip = partial(fabric.clip_gradients, model, optimizer)
    if by_torch:
        clip = partial(nn.utils.clip_grad_norm_, list(model.parameters()))
    train(fabric, model, optimizer, between=lambda: norms.append(clip(max_norm=0.2, norm_type=order)))
    assert min(norms) > 0.2
    return result_of(model) | {"norms": torch.stack(norms)}


@pytest.mark.sweep
@pytest.mark.parametrize("by_torch", [False, True])
@pytest.mark.parametrize("order", [2, 1, 3, torch.inf])
def test_clipping_counts_the_tables_and_returns_the_norm(ranks, transport, order, by_torch):
    compare(ranks, transport, clipped, order, by_torch)


def with_lbfgs(fabric):
    model = Net(fabric.table(shared).requires_grad_(False))
    model, optimizer = fabric.setup(model, optim.LBFGS(model.head.parameters(), 0.5, 3, line_search_fn="strong_wolfe"))

    def closure():
        optimizer.zero_grad()
        fabric.backward(loss := fabric.loss(model, IDS.batches[2]) + fabric.loss(model, IDS.batches[0]))
        return loss

    return {"loss": optimizer.step(closure).detach()} | result_of(model)


def with_a_gradient_penalty(fabric):
    model = Net(fabric.table(shared))
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))

    def penalty(model, ids):
        scale = torch.ones(len(ids), 1, requires_grad=True)
        (grad,) = torch.autograd.grad(model(ids, scale).square().sum(), scale, create_graph=True)
        return grad.square().mean() / 100

    for ids in IDS:
        fabric.backward(fabric.loss(model, ids, penalty))
        optimizer.step()
        optimizer.zero_grad()
    return result_of(model)


def with_queries_and_statistics(fabric):
    model = Net(fabric.table(shared))
    model, optimizer = fabric.setup(model, MAKERS["adam"](model.parameters()))
    is_ours = not isinstance(fabric, OneProcess)
    for ids in IDS:
        own = ids[fabric.global_rank :: fabric.world_size]
        rows = model.embed(own)
        hidden = (rows - all_reduce(rows.mean(0), "mean")) * broadcast(own[:1] + 1.0)
        if is_ours:
            fabric.backward(model.embed.cross_entropy(hidden, 9 - own))
        else:
            fabric.backward(F.cross_entropy(hidden @ model.embed.weight.T, 9 - own))
        optimizer.step()
        optimizer.zero_grad()
    query = start()[:2]
    found = model.embed.nearest(query, 3, metric="dot") if is_ours else (query @ model.embed.weight.T).topk(3)
    return result_of(model) | {"scores": found[0].detach(), "ids": found[1]}


def with_synchronized_statistics(fabric):
    model = Net(fabric.table(shared))
    model.norm = (nn.BatchNorm1d if isinstance(fabric, OneProcess) else nn.SyncBatchNorm)(3)
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    train(fabric, model, optimizer, batches=IDS.batches[:3])
    return result_of(model) | {"mean": model.norm.running_mean}


def with_a_local_probe_and_reads_while_accumulating(fabric):
    """Rank 0 fits a layer of its own. The table is replicated, and shrinks the rows that each rank reads."""
    model = Net(fabric.table(shared), nn.Embedding.from_pretrained(start() * 3, freeze=False, max_norm=1.0))
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    local = optim.SGD((probe := nn.Linear(3, 1)).parameters(), 0.1)
    for ids in IDS:
        with fabric.no_backward_sync(model):
            fabric.backward(fabric.loss(model, ids))
        assert ids is IDS.batches[0] or model.embed.weight.grad.norm() > 0
        optimizer.step()
        optimizer.zero_grad()
        if fabric.is_global_zero:
            probe(model.embed(ids).detach()).sum().backward()
            local.step()
    return result_of(model)


def with_a_parameter_that_comes_later(fabric):
    model = Net(fabric.table(shared))
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    optimizer.add_param_group({"params": [scale := nn.Parameter(torch.ones(1))]})
    fabric.backward(fabric.loss(model, IDS.batches[0]) * scale.square().sum())
    return {"gradient": scale.grad}


def compiled(fabric):
    model = Net(fabric.table(shared))
    model, optimizer = fabric.setup(torch.compile(model, backend="aot_eager"), MAKERS["adagrad"](model.parameters()))
    train(fabric, model, optimizer)
    train(fabric, torch.compile(fabric.setup(Net(model.embed)), backend="aot_eager"), optimizer)
    return result_of(model)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "loop",
    [
        with_lbfgs,
        with_a_gradient_penalty,
        with_queries_and_statistics,
        with_synchronized_statistics,
        with_a_local_probe_and_reads_while_accumulating,
        with_a_parameter_that_comes_later,
        compiled,
    ],
)
def test_the_rest_of_torch_and_of_the_package_works_in_a_loop(ranks, transport, loop):
    compare(ranks, transport, loop)


def scaled(fabric):
    """The third step overflows, on one rank and in the table alone."""
    model = Net(fabric.table(shared))
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    for step, ids in enumerate(IDS):
        loss = fabric.loss(model, ids)
        if step == 2 and fabric.is_global_zero:
            loss = loss + model.embed(ids[:1]).sum() * torch.inf
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=0.5, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
    copy.deepcopy(model)
    return result_of(model) | {"scale": torch.tensor(fabric.strategy.precision.scaler.get_scale())}


def test_a_grad_scaler_skips_the_same_steps_as_in_one_process(ranks, transport):
    plugin = MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", init_scale=64.0))
    expected = compare(ranks, transport, scaled, plugins=[plugin], tolerance=2e-3)  # float16 rounds each rank's sums
    assert expected["scale"] == 32


def repaired(fabric):
    model = Net(fabric.table(lambda: shared(sparse=False)))
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    for number, ids in enumerate(IDS):
        fabric.backward(fabric.loss(model, ids) + (model.embed(ids[:1]).sum() * torch.inf if number == 1 else 0))
        model.embed.weight.grad.nan_to_num_(0, 0, 0)
        optimizer.step()
        optimizer.zero_grad()
    return result_of(model) | {"scale": torch.tensor(fabric.strategy.precision.scaler.get_scale())}


def test_a_grad_scaler_takes_a_step_whose_overflow_the_loop_has_removed(ranks, transport):
    plugin = MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", init_scale=64.0))
    assert compare(ranks, transport, repaired, plugins=[plugin], tolerance=2e-3)["scale"] == 64


class SparesTheLast(Precision):
    def main_params(self, optimizer):
        return list(super().main_params(optimizer))[:-1]


def clip_with_own_main_params():
    fabric, model = launched(plugins=[SparesTheLast()]), Net(shared())
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    fabric.backward(fabric.loss(model, IDS.batches[0]))
    fabric.clip_gradients(model, optimizer, max_norm=0.5)


def test_clipping_refuses_a_plugin_that_chooses_the_parameters(ranks):
    ranks(2).fails(TypeError, "its own `main_params`", clip_with_own_main_params)


def plainly(fabric):
    with fabric.init_module():
        model = Net(fabric.table(shared))
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    train(fabric, model, optimizer)
    return result_of(model)


@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-12), ("bf16-mixed", 0.02), ("bf16-true", 0.04)])
def test_other_precisions(ranks, transport, precision, tolerance):
    compare(ranks, transport, plainly, precision=precision, tolerance=tolerance)


def own_buffers(transport):
    fabric, model = launched(2, transport), Net(shared())
    model.norm = nn.BatchNorm1d(3)
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    train(fabric, model, optimizer)
    return {"mean": model.norm.running_mean}


def test_buffers_follow_rank_0_after_each_step(ranks, transport):
    first, second = ranks(2).run(own_buffers, transport)
    assert first["mean"].any() and torch.equal(first["mean"], second["mean"])


# What is sharded, and what it costs


def summary(shard, with_second):
    fabric, dense = launched(strategy={"shard": shard}), plain(sparse=False)
    first = Net(dense, plain())
    first, optimizer = fabric.setup(first, MAKERS["sgd"](first.parameters()))
    second = with_second and fabric.setup(nn.Sequential(dense))
    with lightning_logging_to(output := io.StringIO()):
        train(fabric, first, optimizer)
    return output.getvalue(), [isinstance(each.weight, TableWeight) for each in (dense, first.other)], bool(second)


@pytest.mark.parametrize(
    ("shard", "with_second", "sharded"),
    [
        (None, False, [False, True]),
        (None, True, [True, True]),
        (["embed"], False, [True, False]),
        (["0"], True, [True, False]),
    ],
)
def test_the_plan_covers_all_models_and_is_logged_once(ranks, shard, with_second, sharded):
    output, found, _ = ranks(2).run(summary, shard, with_second)[0]
    assert found == sharded
    assert output.count("Shared embeddings: 2 ranks") == 1 and ("Net, Sequential" in output) == with_second


def test_an_entry_of_shard_that_no_model_has_is_refused_when_training_begins(ranks):
    ranks(2).fails(ValueError, "shard names 'typo'", summary, ["typo"], False)


def never_whole(comes_first):
    fabric, model = launched(), Net(SharedEmbedding(1000, 3))
    with patched(TableWeight, materialize=None):
        if comes_first:
            model, optimizer = fabric.setup(model, optim.Adagrad(model.parameters()))
        else:
            model = fabric.setup(model)
            optimizer = fabric.setup_optimizers(optim.Adagrad(model.parameters()))
        train(fabric, model, optimizer)
    with patched(checks, available_bytes=lambda device: 100):  # The rows and their state are there already.
        fabric.setup(nn.Linear(1, 1))
    return len(optimizer.state[model.embed.weight].raw("sum"))


@pytest.mark.parametrize("comes_first", [True, False])
def test_no_rank_holds_a_whole_table_or_its_state(ranks, comes_first):
    assert ranks(2).run(never_whole, comes_first) == [500, 500]


def on_meta(is_written, is_repeated):
    fabric = launched()
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(10, 3, sparse=True), nn.Linear(3, 1))
        if is_written:
            nn.init.zeros_(model[1].bias)
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    if is_repeated:
        nn.init.zeros_(model.module[1].bias)
    before = result_of(model)
    train(fabric, model, optimizer)
    assert all(not torch.equal(value, before[name]) for name, value in result_of(model).items())
    return result_of(model)


def test_a_model_on_meta_gets_its_values_at_the_set_up(ranks):
    for arguments in [(False, False), (True, True)]:
        first, second = ranks(2).run(on_meta, *arguments)
        assert_same([first], second, 0)
    ranks(2).fails(ValueError, "repeat it after `fabric.setup`", on_meta, True, False)


def one_model_after_another(transport):
    fabric, tables = launched(2, transport), []
    for _ in range(3):
        model = Net(shared())
        model, optimizer = fabric.setup(model, MAKERS["adam"](model.parameters()))
        train(fabric, model, optimizer)
        tables.append(weakref.ref(model.embed.weight.table.store))
    gc.collect()
    return [table() is not None for table in tables]


def test_a_model_that_the_loop_has_dropped_is_freed_at_the_next_set_up(ranks, transport):
    assert ranks(2).run(one_model_after_another, transport) == [[False, False, True]] * 2


def exchanges_of_a_step(covers_both):
    fabric, calls = launched(), []
    first, second = (fabric.setup(Net(shared())) for _ in range(2))
    counting = patched(exchange.Exchange, run=lambda *_: calls.append(None))
    with counting, fabric.no_backward_sync(first), fabric.no_backward_sync(second, covers_both):
        fabric.backward(fabric.loss(second, IDS.batches[0]))
    return len(calls)


def test_backward_makes_no_exchange_while_every_model_accumulates(ranks):
    assert [ranks(2).run(exchanges_of_a_step, covers_both)[0] for covers_both in (True, False)] == [0, 1]


def trainer_after_fabric(transport):
    fabric, model = launched(2, transport), Tiny()
    _, optimizer = fabric.setup(nn.ModuleList([model]), model.configure_optimizers())  # or it stays Fabric's
    for ids in IDS:
        fabric.backward(model.loss(ids))
        optimizer.step()
        optimizer.zero_grad()
    quiet_trainer(2, {"transport": transport}).fit(model, IDS)
    with pytest.raises(RuntimeError, match="a later Fabric or Trainer has taken over"):
        optimizer.step()
    return model.weights()


def test_a_trainer_takes_over_the_tables_of_a_loop(ranks, transport):
    assert_same(ranks(2).run(trainer_after_fabric, transport), same_everywhere(2))


# What a loop can get wrong


def bare_backward(fabric, model, optimizer):
    model.embed(IDS.batches[0]).mul(model.head.weight).sum().backward()


def other_optimizer(fabric, model, optimizer):
    train(fabric, model, optim.SGD(model.embed.parameters(), 0.1))


def model_not_set_up(fabric, model, optimizer):
    other = Net(SharedEmbedding(10, 3))
    train(fabric, other, fabric.setup_optimizers(optim.SGD(other.parameters(), 0.1)))


def own_optimizer(fabric, model, optimizer):
    fabric.setup(Net(KeyedEmbedding(3, optimizer=optim.Adagrad)))


def other_rates(fabric, model, optimizer):
    optimizer.param_groups[0]["lr"] = torch.tensor(0.5 / (1 + rank()))
    train(fabric, model, optimizer)


def missed_clipping(fabric, model, optimizer):
    if rank():
        fabric.backward(fabric.loss(model, IDS.batches[0]))
    nn.utils.clip_grad_norm_(model.head.parameters(), 0.01)
    optimizer.step()


def missed_zeroing(fabric, model, optimizer):
    if rank():
        fabric.backward(fabric.loss(model, IDS.batches[0]))
    optimizer.zero_grad()
    train(fabric, model, optimizer)


def step_after_a_failure(fabric, model, optimizer):
    with pytest.raises(RuntimeError, match="is not finite"):
        fabric.backward(fabric.loss(model, IDS.batches[0]) * torch.nan)
    optimizer.step()


def clipping_before_the_exchange(fabric, model, optimizer):
    with fabric.no_backward_sync(model):
        fabric.backward(fabric.loss(model, IDS.batches[0]))
    nn.utils.clip_grad_norm_([*model.head.parameters(), model.embed.weight], 0.01)
    optimizer.step()


def optimizer_of_a_loose_parameter(fabric, model, optimizer):
    other = optim.SGD([scale := nn.Parameter(torch.ones(()))], 0.1)
    for ids in IDS:
        fabric.backward(fabric.loss(model, ids) * scale)
        other.step()


def unseeded_write(fabric, model, optimizer):
    nn.init.constant_(model.head.bias, rank())
    train(fabric, model, optimizer)


def step_in_backward(fabric, model, optimizer):
    model.head.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    train(fabric, model, optimizer)


def other_models(fabric, model, optimizer):
    fabric.setup(nn.Linear(1, 1 + rank()))


MISTAKES = {
    bare_backward: (RuntimeError, "Call `fabric.backward(loss)`"),
    other_optimizer: (RuntimeError, "This SGD was not set up"),
    model_not_set_up: (RuntimeError, "Pass every model to `fabric.setup`"),
    own_optimizer: (ValueError, "build an optimizer of `table.parameters()`"),
    other_rates: (RuntimeError, "with the learning rates [0.25]"),
    missed_clipping: (RuntimeError, "have left out a `fabric.backward`"),
    missed_zeroing: (RuntimeError, "have left out a `fabric.backward`"),
    step_after_a_failure: (RuntimeError, "Call `zero_grad()`"),
    clipping_before_the_exchange: (RuntimeError, "while each rank had only its own"),
    optimizer_of_a_loose_parameter: (RuntimeError, "This SGD was not set up"),
    unseeded_write: (RuntimeError, "Initialise weights before `fabric.setup`"),
    step_in_backward: (RuntimeError, "cannot step during `fabric.backward`"),
    other_models: (ValueError, "The ranks disagree"),
}


def make_mistake(transport, mistake):
    fabric, model = launched(2, transport), Net(shared())
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    try:
        mistake(fabric, model, optimizer)
    finally:
        assert torch.equal(model.embed.full_tensor(), start())


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_with_its_remedy_on_every_rank_and_changes_no_table(ranks, transport, mistake):
    ranks(2).fails(*MISTAKES[mistake], make_mistake, transport, mistake)


def test_each_strategy_names_the_other_when_it_is_given_to_the_wrong_class():
    with pytest.raises(TypeError, match="For a Trainer, use `from lightning_sharedemb import"):
        quiet_trainer(strategy=SharedEmbeddingStrategy())
    with pytest.raises(TypeError, match=r"For Fabric, use `from lightning_sharedemb.fabric import"):
        L.Fabric(accelerator="cpu", strategy=lightning_sharedemb.SharedEmbeddingStrategy())
    with pytest.raises(TypeError, match="placement"):
        SharedEmbeddingStrategy(placement={})
    assert type(L.Fabric(accelerator="cpu", strategy="shared_embedding").strategy) is SharedEmbeddingStrategy
