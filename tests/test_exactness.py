"""The rule: any layout gives what plain torch gives in one process."""

from dataclasses import replace
from itertools import product

import pytest

from tests.support.scenario import DEFAULTS, DENSE_ONLY, OPTIMIZERS, PATHS, Case, Model, Table, Use
from tests.support.training import check

# A lone rank's paths have names of their own, so that a sweep's sample has each of the others on several ranks.
LONE_PATHS = {"alone": {}, "alone_collective": PATHS["collective"], "alone_like_nccl": PATHS["collective_like_nccl"]}
ALL_PATHS = PATHS | LONE_PATHS
each_size_and_path = pytest.mark.parametrize(("size", "path"), [*product([2, 3], PATHS), *product([1], LONE_PATHS)])


@pytest.mark.sweep
@each_size_and_path
@pytest.mark.parametrize("plain", [False, True])
def test_two_models_with_accumulation_and_clipping_are_exact(ranks, size, path, plain):
    case = Case(size, tables=(Table(plain=plain),), batches=7, epochs=2, accumulate=2, clip=0.3, **ALL_PATHS[path])
    check(ranks, case)


def check_on_sparse_and_dense_tables(ranks, optimizer, size, settings):
    for sparse in (True, False):
        if optimizer in (DENSE_ONLY if sparse else ["sparse_adam"]):
            continue
        table = Table(sparse=sparse, optimizer=optimizer if optimizer == "sparse_adam" else None)
        first = Model(optimizer="sgd" if table.optimizer else optimizer, scheduler=True)
        models = {"a": first, "b": Model(optimizer="momentum", uses=(Use(table=0, mode="sum"),))}
        check(ranks, Case(size, tables=(table,), models=models, accumulate=2, clip=0.5, **settings))


@pytest.mark.sweep
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_is_exact_on_several_ranks(ranks, path_settings, size, optimizer):
    check_on_sparse_and_dense_tables(ranks, optimizer, size, path_settings)


@pytest.mark.sweep
@pytest.mark.parametrize("path", LONE_PATHS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_is_exact_on_one_rank(ranks, path, optimizer):
    check_on_sparse_and_dense_tables(ranks, optimizer, 1, LONE_PATHS[path])


@pytest.mark.sweep
@each_size_and_path
@pytest.mark.parametrize("own", [None, "rowwise"])
def test_a_lone_model_with_two_tables_is_exact(ranks, size, path, own):
    models = {
        "a": Model(optimizer="adagrad", uses=(Use(table=0, mode="rows"), Use(table=1, mode="mean")), scheduler=True)
    }
    tables = Table(optimizer=own), Table(count=9, width=3, plain=True)
    check(ranks, Case(size, tables=tables, models=models, accumulate=2, clip=0.2, **ALL_PATHS[path]))


@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["rows", "sum", "mean", "max", "weighted", "learned"])
@pytest.mark.parametrize("padding", [None, 1])
def test_every_bag_mode_is_exact_with_and_without_padding(ranks, path_settings, mode, padding):
    models = {"a": Model(optimizer="adamw", uses=(Use(table=0, mode=mode), Use(table=1, mode=mode)))}
    tables = Table(count=7, padding=padding), Table(count=5, padding=padding, plain=True)
    check(ranks, Case(2, tables=tables, models=models, erratic=True, batches=10, **path_settings))


@pytest.mark.sweep
@pytest.mark.parametrize("clip_by", ["norm", "value"])
def test_clipping_is_exact_when_ids_repeat_within_and_across_ranks(ranks, path_settings, clip_by):
    check(ranks, Case(3, tables=(Table(count=2),), clip=0.05, clip_by=clip_by, **path_settings))


def test_turns_with_loss_weights_and_a_shared_layer_are_exact(ranks, path_settings):
    models = {
        "a": Model(optimizer="adam", scheduler=True),
        "b": Model(optimizer="momentum", scheduler=True, weight=0.1),
    }
    check(ranks, Case(2, models=models, turns=("a", "a", "b"), shared_layer=True, batches=9, clip=0.4, **path_settings))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(3))
def test_training_is_exact_when_ranks_differ_in_what_they_use(ranks, path_settings, seed):
    tables = Table(optimizer="sparse_adam"), Table(count=11, width=2), Table(count=6, width=3, sparse=False)
    models = {
        "a": Model(
            optimizer="adagrad",
            uses=(Use(table=0, mode="rows"), Use(table=1, mode="mean"), Use(table=2, mode="rows")),
            scheduler=True,
        ),
        "b": Model(
            optimizer="momentum", uses=(Use(table=1, mode="rows"), Use(table=0, mode="weighted")), scheduler=True
        ),
    }
    case = Case(
        3, tables=tables, models=models, batches=12, erratic=True, shared_layer=True, seed=seed, **path_settings
    )
    check(ranks, case)


def test_a_sparse_embedding_that_stays_replicated_is_exact(ranks, path_settings):
    case = Case(2, tables=(Table(plain=True),), erratic=True, batches=10, clip=0.3, **path_settings)
    check(ranks, case, strategy={"shard": []})


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("size", "a", "b"), [(4, (0, 1), (2, 3)), (3, (1, 2), (0,)), (3, (0, 1), (1, 2)), (3, (2,), (0, 1, 2))]
)
@pytest.mark.parametrize("hard", [False, True])
def test_models_on_their_own_ranks_are_exact(ranks, path_settings, size, a, b, hard):
    models = {
        "a": Model(optimizer="adagrad", scheduler=True, ranks=a),
        "b": Model(optimizer="momentum", uses=(Use(table=0, mode="mean"),), scheduler=True, ranks=b),
    }
    case = Case(
        size, models=models, batches=8, accumulate=2, clip=0.3, erratic=hard, shared_layer=hard, **path_settings
    )
    check(ranks, case)


@pytest.mark.parametrize("like_nccl", [False, True])
def test_two_hosts_of_two_ranks_are_exact_with_and_without_placement(ranks, like_nccl):
    check(ranks, Case(4, hosts=2, accumulate=2, clip=0.3, like_nccl=like_nccl))
    models = {
        "a": Model(optimizer="adagrad", scheduler=True, ranks=(1, 2)),
        "b": Model(optimizer="momentum", ranks=(0, 3)),
    }
    check(ranks, Case(4, hosts=2, models=models, accumulate=2, clip=0.3, like_nccl=like_nccl))


def test_clipping_by_value_is_exact_when_no_rank_has_a_loss(ranks):
    tables = (Table(count=1, width=1, sparse=False, optimizer="sgd"),)
    check(ranks, Case(1, tables=tables, models={"a": Model()}, clip=0.05, clip_by="value", erratic=True, seed=2))


@pytest.mark.sweep
@pytest.mark.parametrize("name", DEFAULTS)
def test_optimizers_with_torchs_default_settings_are_exact_in_float64(ranks, path_settings, name):
    """In float64 no gradient comes close enough to cancelling for the order of additions to matter."""
    check(ranks, Case(2, tables=(Table(optimizer=name),), double=True, accumulate=2, **path_settings))


def test_a_layer_shared_by_two_of_three_placed_models_is_exact(ranks, path_settings):
    models = {name: Model(optimizer="momentum", ranks=(rank,)) for rank, name in enumerate("abc")}
    check(ranks, Case(3, models=models, shared_layer="ab", clip=0.3, **path_settings))


@pytest.mark.sweep
@each_size_and_path
@pytest.mark.parametrize("calls", ["one by one", "mapping", "columns"])
@pytest.mark.parametrize("like_gpu", [False, True])
def test_many_tables_are_exact_one_by_one_and_in_a_collection(ranks, size, path, calls, like_gpu):
    tables = [Table(count=2 + 7 * n % 19, width=4, padding=1 if n % 3 == 1 else None) for n in range(8)]
    mixed = [replace(table, width=3 + n % 2, plain=n % 3 == 0, sparse=n != 5) for n, table in enumerate(tables)]
    for some, modes in [(tables, ["rows"]), (tables, ["mean"]), (mixed, ["sum", "max", "weighted", "learned", "mean"])]:
        uses = tuple(Use(table=n % 8, mode=modes[n % len(modes)]) for n in range(9))
        models = {
            "a": Model(optimizer="adamw", uses=uses, scheduler=True, calls=calls),
            "b": Model(optimizer="adagrad", uses=uses[2:5], calls=calls),
        }
        options = {"accumulate": 2, "clip": 0.3, "erratic": some is mixed, "like_gpu": like_gpu}
        check(ranks, Case(size, tables=tuple(some), models=models, **options, **ALL_PATHS[path]))


@pytest.mark.sweep
@pytest.mark.parametrize("calls", ["mapping", "columns"])
def test_a_collection_with_replicated_members_is_exact_under_placement(ranks, path_settings, calls):
    tables = Table(padding=2), Table(count=9, plain=True, padding=1), Table(count=5, width=3, sparse=False, plain=True)
    uses = (
        Use(table=0, mode="mean"),
        Use(table=1, mode="max"),
        Use(table=2, mode="weighted"),
        Use(table=1, mode="sum"),
        Use(table=0, mode="sum"),
    )
    models = {
        "a": Model(optimizer="adagrad", uses=uses, ranks=(0, 2), calls=calls),
        "b": Model(optimizer="sgd", uses=uses[:2], ranks=(1,), calls=calls),
    }
    case = Case(3, tables=tables, models=models, clip=0.3, erratic=True, batches=8, **path_settings)
    check(ranks, case)
    check(ranks, case, strategy={"shard": []})
