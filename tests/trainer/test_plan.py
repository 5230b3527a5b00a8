"""A plan takes no process: it is made of numbers and names."""

from dataclasses import FrozenInstanceError, replace

import pytest
import torch

from lightning_sharedemb.ranks.placement import Placement
from lightning_sharedemb.store.fixed import FixedStore
from lightning_sharedemb.trainer.plan import TablePlan, UpdatePlan, make_plan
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
