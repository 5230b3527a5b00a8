"""The rule: any layout gives what plain torch gives in one process."""

from dataclasses import replace

import pytest

from tests.support.scenario import DEFAULTS, DENSE_ONLY, OPTIMIZERS, Case, Model, Table, check

SIZES = [1, 2, 3]


@pytest.mark.sweep
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("plain", [False, True])
def test_two_models_with_accumulation_and_clipping(ranks, transport, size, plain):
    check(ranks, Case(size, transport, (Table(plain=plain),), batches=7, epochs=2, accumulate=2, clip=0.3))


@pytest.mark.sweep
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("sparse", [True, False])
def test_every_optimizer(ranks, transport, size, sparse):
    for name in OPTIMIZERS:
        if name in (DENSE_ONLY if sparse else ["sparse_adam"]):
            continue
        table = Table(sparse=sparse, optimizer=name if name == "sparse_adam" else None)
        first = Model("sgd" if table.optimizer else name, scheduler=True)
        models = {"a": first, "b": Model("momentum", ((0, "sum"),))}
        check(ranks, Case(size, transport, (table,), models, accumulate=2, clip=0.5))


@pytest.mark.sweep
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("own", [None, "rowwise"])
def test_a_lone_model(ranks, transport, size, own):
    models = {"a": Model("adagrad", ((0, "rows"), (1, "mean")), scheduler=True)}
    tables = Table(optimizer=own), Table(9, 3, plain=True)
    check(ranks, Case(size, transport, tables, models, accumulate=2, clip=0.2))


@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["rows", "sum", "mean", "max", "weighted", "learned"])
@pytest.mark.parametrize("padding", [None, 1])
def test_bags_and_padding(ranks, transport, mode, padding):
    models = {"a": Model("adamw", ((0, mode), (1, mode)))}
    tables = Table(7, padding=padding), Table(5, padding=padding, plain=True)
    check(ranks, Case(2, transport, tables, models, erratic=True, batches=10))


@pytest.mark.parametrize("clip_by", ["norm", "value"])
def test_clipping_with_ids_repeated_within_and_across_ranks(ranks, transport, clip_by):
    check(ranks, Case(3, transport, (Table(2),), clip=0.05, clip_by=clip_by))


def test_turns_weights_and_a_shared_layer(ranks, transport):
    models = {"a": Model("adam", scheduler=True), "b": Model("momentum", scheduler=True, weight=0.1)}
    check(ranks, Case(2, transport, models=models, turns=("a", "a", "b"), shared_layer=True, batches=9, clip=0.4))


@pytest.mark.parametrize("seed", range(3))
def test_ranks_that_differ_in_what_they_use(ranks, transport, seed):
    tables = Table(optimizer="sparse_adam"), Table(11, 2), Table(6, 3, sparse=False)
    models = {
        "a": Model("adagrad", ((0, "rows"), (1, "mean"), (2, "rows")), scheduler=True),
        "b": Model("momentum", ((1, "rows"), (0, "weighted")), scheduler=True),
    }
    check(ranks, Case(3, transport, tables, models, batches=12, erratic=True, shared_layer=True, seed=seed))


def test_a_sparse_embedding_that_stays_replicated(ranks, transport):
    case = Case(2, transport, (Table(plain=True),), erratic=True, batches=10, clip=0.3)
    check(ranks, case, strategy={"shard": []})


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("size", "a", "b"), [(4, (0, 1), (2, 3)), (3, (1, 2), (0,)), (3, (0, 1), (1, 2)), (3, (2,), (0, 1, 2))]
)
@pytest.mark.parametrize("hard", [False, True])
def test_placement(ranks, transport, size, a, b, hard):
    models = {"a": Model("adagrad", scheduler=True, ranks=a), "b": Model("momentum", ((0, "mean"),), True, b)}
    case = Case(size, transport, models=models, batches=8, accumulate=2, clip=0.3, erratic=hard, shared_layer=hard)
    check(ranks, case)


@pytest.mark.parametrize("like_nccl", [False, True])
def test_two_hosts_of_two_ranks(ranks, like_nccl):
    check(ranks, Case(4, hosts=2, accumulate=2, clip=0.3, like_nccl=like_nccl))
    models = {"a": Model("adagrad", scheduler=True, ranks=(1, 2)), "b": Model("momentum", ranks=(0, 3))}
    check(ranks, Case(4, hosts=2, models=models, accumulate=2, clip=0.3, like_nccl=like_nccl))


def test_clipping_by_value_when_no_rank_has_a_loss(ranks):
    tables = (Table(1, 1, sparse=False, optimizer="sgd"),)
    check(ranks, Case(1, tables=tables, models={"a": Model()}, clip=0.05, clip_by="value", erratic=True, seed=2))


@pytest.mark.parametrize("name", DEFAULTS)
def test_default_settings(ranks, transport, name):
    """In float64 no gradient comes close enough to cancelling for the order of additions to matter."""
    check(ranks, Case(2, transport, (Table(optimizer=name),), double=True, accumulate=2))


def test_a_layer_shared_by_two_of_three_placed_models(ranks, transport):
    models = {name: Model("momentum", ranks=(rank,)) for rank, name in enumerate("abc")}
    check(ranks, Case(3, transport, models=models, shared_layer="ab", clip=0.3))


@pytest.mark.sweep
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("calls", ["one by one", "mapping", "columns"])
@pytest.mark.parametrize("like_gpu", [False, True])
def test_many_tables(ranks, transport, size, calls, like_gpu):
    tables = [Table(2 + 7 * n % 19, 4, padding=1 if n % 3 == 1 else None) for n in range(8)]
    mixed = [replace(table, width=3 + n % 2, plain=n % 3 == 0, sparse=n != 5) for n, table in enumerate(tables)]
    for some, modes in [(tables, ["rows"]), (tables, ["mean"]), (mixed, ["sum", "max", "weighted", "learned", "mean"])]:
        uses = tuple((n % 8, modes[n % len(modes)]) for n in range(9))
        models = {"a": Model("adamw", uses, True, calls=calls), "b": Model("adagrad", uses[2:5], calls=calls)}
        options = {"accumulate": 2, "clip": 0.3, "erratic": some is mixed, "like_gpu": like_gpu}
        check(ranks, Case(size, transport, tuple(some), models, **options))


@pytest.mark.parametrize("calls", ["mapping", "columns"])
def test_a_collection_with_replicated_members_under_placement(ranks, transport, calls):
    tables = Table(padding=2), Table(9, plain=True, padding=1), Table(5, 3, sparse=False, plain=True)
    uses = (0, "mean"), (1, "max"), (2, "weighted"), (1, "sum"), (0, "sum")
    models = {
        "a": Model("adagrad", uses, ranks=(0, 2), calls=calls),
        "b": Model("sgd", uses[:2], ranks=(1,), calls=calls),
    }
    case = Case(3, transport, tables, models, clip=0.3, erratic=True, batches=8)
    check(ranks, case)
    check(ranks, case, strategy={"shard": []})
