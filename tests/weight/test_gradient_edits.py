"""Once a hook has read a table's gradient, which makes it whole, what the Trainer does to it still takes effect."""

from itertools import product

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from tests.support.models import IDS, Tiny, plain, shared, split_ids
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


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "shared_memory"), (2, "collective")])
def test_a_gradient_that_was_read_is_clipped_unscaled_and_zeroed(ranks, size, transport, edit):
    found = ranks(size).run(fit_all, size, transport, edit)
    for read, hook in product(READS, HOOKS):
        expected = fit(1, "auto", plain(sparse=False), read, hook, edit)
        for table in TABLES:
            assert_same([own[table, read, hook] for own in found], expected)
