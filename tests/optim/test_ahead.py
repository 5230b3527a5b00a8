"""On the collective transport, the tables' gradients set out during backward, and a rank sends itself nothing."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_sharedemb.base.patching import patched
from tests.support.models import Tiny, by_hand, plain, rank, shared
from tests.support.scenario import Loader, assert_same, code_paths, quiet_trainer

STEPS = 6


class BottomFirst(Tiny):
    """Backward reaches the dense layer after the lookups. At its fifth step, the last rank does something `odd`."""

    def __init__(self, embed, size, odd=None):
        super().__init__(embed)
        torch.manual_seed(0)
        self.bottom, self.size, self.odd, self.events = nn.Linear(3, 3), size, odd, []
        self.bottom.weight.register_hook(lambda _: self.events.append("bottom"))

    def loss(self, batch):
        index, own = batch
        odd = self.odd if batch == (4, self.size - 1) else None
        ids = torch.randint(10, (2, 8), generator=torch.Generator().manual_seed(10 * index + own))
        hidden = self.bottom(self.embed(ids[1]) if odd == "one more lookup" else torch.ones(8, 3))
        if odd == "error":
            hidden.register_hook(lambda _: 1 / 0)
        if self.odd == "a direct call" and dist.is_initialized():
            hidden.register_hook(lambda _: dist.all_reduce(torch.ones(1)))
        hidden = hidden + self.embed(ids[0])
        rows = self.embed(ids[1])
        if odd not in ("one lookup less", "a direct call"):
            hidden = hidden * rows
        if odd == "the whole table":
            hidden = hidden + self.embed.weight.mean()
        return self.head(hidden).tanh().mean()

    def training_step(self, index, batch_idx):
        return None if (self.odd, index, rank()) == ("no loss", 4, self.size - 1) else self.loss((index, rank()))

    def on_before_backward(self, loss):
        self.events = []

    def on_train_batch_end(self, *_):
        self.seen.append(self.events)
        self.events = []


def fit(size, odd=None, **options):
    def all_to_all_single(target, source, received, sent, *rest, original=dist.all_to_all_single):
        if source.is_floating_point():
            assert received[rank()] == sent[rank()] == 0
            model.events.append("sums")
        return original(target, source, received, sent, *rest)

    model = BottomFirst(shared(sparse=False), size, odd)
    with code_paths(like_nccl=True), patched(dist, all_to_all_single=all_to_all_single):
        quiet_trainer(size, {"transport": "collective"}, **options).fit(model, Loader(*range(STEPS)))
    return model.weights(), model.seen


def in_one_process(size, odd=None, accumulate=1):
    def batch(index, own):
        return None if (odd, index, own) == ("no loss", 4, size - 1) else (index, own)

    steps = torch.arange(STEPS).view(-1, accumulate).tolist()
    batches = [[batch(index, own) for index in step for own in range(size)] for step in steps]
    return by_hand(batches, BottomFirst(plain(sparse=False), size, odd))


@pytest.mark.parametrize(("size", "accumulate"), [(2, 1), (3, 1), (2, 2)])
def test_sums_leave_once_and_before_the_rest_of_backward(ranks, size, accumulate):
    results = ranks(size).run(fit, size, accumulate_grad_batches=accumulate)
    assert_same([weights for weights, _ in results], in_one_process(size, None, accumulate))
    for _, seen in results:
        assert seen[accumulate - 1] == ["bottom", "sums"] and seen[-1] == ["sums", "bottom"]


@pytest.mark.parametrize("odd", ["one more lookup", "one lookup less", "no loss", "the whole table", "a direct call"])
def test_a_rank_that_does_otherwise_changes_no_result(ranks, odd):
    assert_same([weights for weights, _ in ranks(3).run(fit, 3, odd, seconds=30)], in_one_process(3, odd))


def test_ranks_recover_from_an_error_with_sums_on_their_way(ranks):
    ranks(2).fails(ZeroDivisionError, "division by zero", fit, 2, "error", seconds=30)
    assert_same([weights for weights, _ in ranks(2).run(fit, 2)], in_one_process(2))
