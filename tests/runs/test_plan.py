"""A plan takes no process: it is made of numbers and names."""

from dataclasses import FrozenInstanceError, replace

import pytest
import torch

from lightning_sharedemb.ranks.placement import Placement
from lightning_sharedemb.runs.plan import TablePlan, UpdatePlan, make_plan, place_on_gpu
from lightning_sharedemb.store.fixed import FixedStore
from lightning_sharedemb.transport.row_map import RowMap

PLACEMENT = Placement.check({"lm": [1, 2], "tag": [0]}, ["lm", "tag"], 3)
ADAGRAD = UpdatePlan("Adagrad (fused)", "lm", state_per_row=8)
WORDS = TablePlan("words", 10, 8, torch.float32, ("lm", "tag"), row_map=RowMap(10, 3), update=ADAGRAD)


@pytest.mark.parametrize(
    ("change", "together"),
    [
        ({"count": 7, "row_map": RowMap(7, 3, 1), "models": ("tag",)}, True),
        ({"update": ADAGRAD._replace(model="tag")}, True),
        ({"width": 4}, False),
        ({"dtype": torch.float64}, False),
        ({"sparse": False}, False),
        ({"plain": True}, False),
        ({"is_keyed": True}, False),
        ({"update": UpdatePlan("SGD (fused)", "lm")}, False),
        ({"update": ADAGRAD._replace(model=None)}, False),
    ],
)
def test_tables_of_one_width_dtype_and_update_form_a_group(change, together):
    other = replace(WORDS, name="other", **change)
    expected = ((WORDS, other),) if together else ((WORDS,), (other,))
    assert make_plan(PLACEMENT, "collective", [WORDS, other]).groups == expected


def test_a_plan_counts_each_ranks_memory_and_prints_as_the_summary():
    dense = replace(
        WORDS, name="dense", sparse=False, row_map=RowMap(10, 3, 1), update=ADAGRAD._replace(is_fused=False)
    )
    whole = TablePlan("whole", 5, 2, torch.float32, ("tag",), why_whole="it sets max_norm")
    plan = make_plan(PLACEMENT, "collective", [WORDS, whole, dense, replace(WORDS, name="more")])
    assert [plan.bytes_to_allocate(rank, FixedStore) for rank in range(3)] == [
        32 * (16 + 9),
        32 * (12 + 12),
        32 * (12 + 9),
    ]
    assert plan.first_rank(WORDS) == 1
    for fragment in (
        "3 ranks, collective",
        "Adagrad (fused) of lm",
        "replicated: it sets max_norm",
        "from words to more",
    ):
        assert fragment in str(plan)
    with pytest.raises(FrozenInstanceError):
        plan.transport = "shared_memory"


def of_size(name, rows, **changes):
    """A row takes 64 bytes with its state."""
    return replace(WORDS, name=name, count=3 * rows, row_map=RowMap(3 * rows, 3), **changes)


KEYED = of_size("keyed", 0, is_keyed=True)
DENSE = of_size("dense", 30, update=ADAGRAD._replace(is_dense=True))
TABLES = [of_size("huge", 300), of_size("small", 10), of_size("large", 100), of_size("middling", 20)]


@pytest.mark.parametrize(
    ("more", "rows", "caches"),
    [
        ([], 430, {}),
        ([], 429, {"huge": 299}),
        ([], 70, {"huge": 30, "large": 10}),
        ([KEYED], 70, {"huge": 15, "large": 5}),
        ([DENSE], 40, {"huge": 0, "large": 0, "middling": 0}),
        ([replace(DENSE, name="vast", row_map=RowMap(3000, 3))], 70, {"huge": 30, "large": 10, "vast": 0}),
        ([of_size("not trained", 900, update=None)], 70, {"huge": 30, "large": 10, "not trained": 0}),
    ],
)
def test_the_largest_tables_leave_the_gpu_and_share_what_is_left_for_caches(more, rows, caches):
    tables = place_on_gpu([*TABLES, *more], "collective", 64 * rows)
    assert {each.name: each.cache_bytes / 64 for each in tables if each.store.__name__ == "HostStore"} == caches
    plan = make_plan(PLACEMENT, "collective", tables, 64 * rows)
    assert all(len({each.store for each in group}) == 1 for group in plan.groups)
    assert plan.bytes_to_allocate(0, FixedStore) + plan.spare_bytes == 64 * rows


def test_keyed_tables_form_a_group_and_the_summary_says_where_each_table_is_and_why():
    tables = [*TABLES, KEYED, replace(KEYED, name="more"), replace(DENSE, row_map=RowMap(3000, 3))]
    lines = str(make_plan(PLACEMENT, "collective", place_on_gpu(tables, "collective", 4480), 4480)).splitlines()
    assert [line.partition("sharded, ")[2] for line in lines[2:9]] == [
        "too large for the GPU: in host memory, with a cache of up to 960 B",
        "on the GPU",
        "too large for the GPU: in host memory, with a cache of up to 320 B",
        *["on the GPU"] * 3,
        "too large for the GPU: in host memory, with no cache, since its steps take every row",
    ]
    for fragment in "from keyed to more, step as one group", "may use 4.5 kB of each", "outgrow the 1.3 kB":
        assert fragment in "".join(lines)
    shared = place_on_gpu(tables, "shared_memory", 10**9)
    assert {each.store.__name__ for each in shared} == {"FixedStore", "KeyedStore"}
    assert str(make_plan(PLACEMENT, "shared_memory", shared)).count("in host memory for its transport") == 7
