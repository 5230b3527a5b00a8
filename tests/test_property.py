"""Drawn configurations against plain torch. `make soak` draws thousands."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from lightning_sharedemb import TableMonitor
from tests.support import loops, samples
from tests.support.gpu_stores import train_with_events
from tests.support.oracle import reference
from tests.support.scenario import DENSE_ONLY, NOT_FUSED, OPTIMIZERS, Case, Model, Table, Use, assert_same
from tests.support.sweeps import draws
from tests.support.training import check

pytestmark = pytest.mark.sweep
MODES = ["rows", "sum", "mean", "max", "weighted", "learned"]
MODE_CHOICES = st.sampled_from([MODES, ["rows"], ["sum"], ["mean"], MODES[1:]])
UNUSABLE = {None: (), True: DENSE_ONLY, False: ["sparse_adam"]}


@st.composite
def cases(draw, with_keys, sparse_choices=(None, True, False)):
    size = draw(st.sampled_from([2, 3, 1, 4]))
    tables = []
    widths = draw(st.lists(st.integers(1, 9), min_size=1, max_size=2))  # few, so that tables form groups
    for _ in range(draw(st.sampled_from([1, 2, 3, 6, 14]))):
        if with_keys and (not tables or draw(st.booleans())):
            own = draw(st.none() | st.sampled_from([name for name in OPTIMIZERS if name not in NOT_FUSED]))
            admit_after, evict_after = draw(st.sampled_from([0, 0, 1, 2])), draw(st.sampled_from([None, 1, 2, 3]))
            count, width = draw(st.integers(1, 40)), draw(st.sampled_from(widths))
            tables.append(
                Table(
                    count=count,
                    width=width,
                    optimizer=own,
                    keyed=True,
                    admit_after=admit_after,
                    evict_after=evict_after,
                )
            )
            continue
        count, sparse, plain = draw(st.integers(1, 40)), draw(st.sampled_from(sparse_choices)), draw(st.booleans())
        usable = [name for name in OPTIMIZERS if name not in UNUSABLE[sparse]]
        own = None if plain else draw(st.none() | st.sampled_from(usable))
        padding = draw(st.none() | st.integers(1, count - 1)) if count > 1 else None
        tables.append(
            Table(
                count=count,
                width=draw(st.sampled_from(widths)),
                sparse=sparse,
                padding=padding,
                plain=plain,
                optimizer=own,
            )
        )
    names = "abc"[: draw(st.sampled_from([2, 1, 3]))]
    groups = dict.fromkeys(names)
    if len(names) > 1 and draw(st.booleans()):
        groups = {name: draw(st.sets(st.integers(0, size - 1), min_size=1)) for name in names}
        groups[names[-1]] |= set(range(size)).difference(*groups.values())
    models = {}
    for name in names:
        any_use = st.builds(Use, table=st.integers(0, len(tables) - 1), mode=st.sampled_from(draw(MODE_CHOICES)))
        uses = tuple(draw(st.lists(any_use, min_size=(len(tables) + 1) // 2, max_size=len(tables) + 2)))
        refused = ["sparse_adam", *(DENSE_ONLY if any(tables[use.table].sparse for use in uses) else ())]
        if any(tables[use.table].keyed and not tables[use.table].optimizer for use in uses):
            refused += NOT_FUSED
        optimizer = draw(st.sampled_from([each for each in OPTIMIZERS if each not in refused]))
        ranks = groups[name] and tuple(sorted(groups[name]))
        calls = draw(st.sampled_from(["mapping", "columns", "one by one"]))
        takes_dense = tables[uses[0].table].optimizer != "sparse_adam" and not tables[uses[0].table].keyed
        reads = draw(st.sampled_from([None, None, "index", "slice", "whole"])) if takes_dense else None
        weight = draw(st.sampled_from([1.0, 0.3]))
        scores = None if tables[uses[-1].table].keyed else draw(st.sampled_from([None, "bias", None, "bare"]))
        models[name] = Model(
            optimizer=optimizer,
            uses=uses,
            scheduler=draw(st.booleans()),
            ranks=ranks,
            weight=weight,
            calls=calls,
            reads_weight=reads,
            scores=scores,
        )
    return Case(
        size,
        draw(st.sampled_from(["shared_memory", "collective"])),
        tuple(tables),
        models,
        batches=draw(st.integers(3, 9) if with_keys else st.integers(1, 5)),
        epochs=draw(st.integers(1, 2)),
        accumulate=draw(st.integers(1, 3)),
        clip=draw(st.sampled_from([None, 0.05, 0.5])),
        clip_by=draw(st.sampled_from(["norm", "value"])),
        turns=draw(st.none() | st.lists(st.sampled_from(names), min_size=1, max_size=4).map(tuple))
        if names != "a"
        else None,
        shared_layer=draw(st.booleans()),
        erratic=draw(st.booleans()),
        uneven=draw(st.booleans()),
        double=True,  # so that a tolerance of 1e-9 tells rounding from any real difference
        seed=draw(st.integers(0, 999)),
        like_nccl=draw(st.booleans()),
        like_gpu=draw(st.booleans()),
    )


def check_both_ways(check_one, ranks, case):
    """The collective transport runs with and without `like_nccl`. In shared memory it changes little, and is drawn."""
    for like_nccl in [False, True] if case.transport == "collective" else [case.like_nccl]:
        check_one(ranks, replace(case, like_nccl=like_nccl))


def check_watched(ranks, case):
    """A TableMonitor changes no result. It watches every step, every second one, or none."""
    check(ranks, case, callbacks=[TableMonitor()], log_every_n_steps=case.seed % 3)


many = settings(
    max_examples=draws(8, 2000),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@seed(0)
@many
@given(case=cases(with_keys=False))
def test_any_configuration_gives_the_one_process_result(ranks, case):
    check_both_ways(check_watched, ranks, case)


@seed(0)
@many
@given(case=cases(with_keys=True))
def test_any_configuration_with_keyed_tables_gives_the_one_process_result(ranks, case):
    check_both_ways(check_watched, ranks, case)


@seed(0)
@many
@given(case=st.booleans().flatmap(cases), data=st.data())
def test_16_bit_rows_give_the_one_process_result_rounded_after_each_update(ranks, case, data):
    storage = st.sampled_from([torch.bfloat16, torch.float16, torch.bfloat16, None])
    tables = [table if table.plain else replace(table, storage=data.draw(storage)) for table in case.tables]
    check_both_ways(check, ranks, replace(case, tables=tuple(tables)))


@seed(0)
@many
@given(case=st.booleans().flatmap(cases), data=st.data())
def test_any_configuration_gives_the_one_process_result_as_a_loop_under_fabric(ranks, case, data):
    storage = st.sampled_from([None, None, torch.bfloat16])
    tables = [table if table.plain else replace(table, storage=data.draw(storage)) for table in case.tables]
    models = {name: replace(model, ranks=None) for name, model in case.models.items()}
    for transport in ("shared_memory", "collective"):
        loops.check(ranks, replace(case, tables=tuple(tables), models=models, transport=transport))


@st.composite
def cases_on_a_small_gpu(draw, with_keys):
    """No fixed table fits. Each has a cache of a few rows, or else the keys have little room to grow."""
    case, storage = draw(cases(with_keys, sparse_choices=[True, True, None])), [None, None, torch.bfloat16]
    tables = [
        replace(
            each,
            count=40 if each.keyed else 1500,
            used=30,
            storage=None if each.plain else draw(st.sampled_from(storage)),
        )
        for each in case.tables
    ]
    rows = draw(st.integers(30, 200) if with_keys else st.integers(5, 12)) * len(tables) ** 0.7
    limit = rows * (case.size if with_keys else 1) * (24 * max(each.width for each in tables) + 100 * with_keys + 40)
    options = {"transport": "collective", "like_gpu": True, "device_memory": limit, "batches": case.batches + 6}
    # A sum over so many rows would make training diverge.
    models = {name: replace(each, reads_weight=each.reads_weight and "index") for name, each in case.models.items()}
    if any(each.optimizer == "sgd_maximize" for each in models.values()):  # So would so many steps of ascent.
        options["clip"] = case.clip or 0.5
    return replace(case, tables=tuple(tables), models=models, **options)


@pytest.mark.parametrize(("with_keys", "wanted"), [(False, {"displaced"}), (True, {"grown", "swept", "moved"})])
def test_no_limit_on_a_gpus_memory_changes_the_result(ranks, with_keys, wanted):
    events = Counter()

    @seed(1)
    @settings(many, max_examples=draws(8, 1000))
    @given(case=cases_on_a_small_gpu(with_keys))
    def check_one(case):
        weights, (own, *_) = zip(*ranks(case.size).run(train_with_events, case))
        assert_same(weights, reference(case), 1e-9)
        events.update(own)

    check_one()
    assert wanted <= set(+events)


@st.composite
def jobs(draw):
    size, batch_size = draw(st.sampled_from([2, 3, 4, 1])), draw(st.integers(1, 4))
    count = draw(st.integers(1, size) | st.integers(size, 3 * size * batch_size + 2))
    placement = turns = None
    if draw(st.booleans()):
        first, second = (draw(st.just(set(range(size))) | st.sets(st.integers(0, size - 1), min_size=1)) for _ in "ab")
        placement = tuple(sorted(first)), tuple(sorted(second | set(range(size)) - first))
        turns = draw(st.sampled_from([None, ("a", "b"), ("b", "a", "b")]))
    transport = draw(st.sampled_from(["shared_memory", "collective"]))
    return samples.Job(
        size,
        transport,
        count,
        batch_size,
        draw(st.sampled_from([*samples.SPLIT_FOR_US, *samples.SPLIT_BY_HAND])),
        drop_last=count >= size * batch_size and draw(st.booleans()),
        optimizer=draw(st.sampled_from(["adam", "adamw", "sgd_decay", "adagrad", "momentum"])),
        accumulate=draw(st.integers(1, 2)),
        has_norm=draw(st.booleans()),
        placement=placement,
        turns=turns,
        hosts=draw(st.sampled_from([1, size])) if transport == "collective" and size == 3 else 1,
        like_nccl=draw(st.booleans()),
    )


@seed(0)
@many
@given(job=jobs())
def test_each_sample_is_visited_once_and_scores_are_those_of_one_process(ranks, job):
    check_both_ways(samples.check, ranks, job)
