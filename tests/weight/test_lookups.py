"""Jagged ids, `scale_grad_by_freq` and post-accumulate hooks train as they do in torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sharedemb import EmbeddingCollection, KeyedEmbedding, SharedEmbedding
from tests.support.models import IDS, Tiny, by_hand, keyed, plain, rank, shared, split_ids, start
from tests.support.scenario import Loader, assert_same, quiet_trainer

HISTORIES = [[[5], [7, 8, 9], [2, 1]], [[0, 0, 3, 4], [6]], [[9, 1], [], [1, 1, 2]], [[3], [4, 5]]]


def jagged(histories, dtype=torch.int64):
    return torch.nested.nested_tensor([torch.tensor(each, dtype=dtype) for each in histories], layout=torch.jagged)


def padded(histories):
    ids = torch.nested.to_padded_tensor(jagged(histories), -1)
    return ids.clamp(min=0), (ids >= 0)[..., None]


def sequence(self, histories):
    """Each item attends to those of its history."""
    if not self.is_jagged:
        ids, mask = padded(histories)
        rows = self.embed(ids) * mask
        weights = (rows @ rows.mT).masked_fill(~mask.mT, -1e9).softmax(2)
        mixed = weights @ rows + rows.tanh()
        return (self.head(mixed).square() * mask).sum()
    ids = jagged(histories)
    rows = self.embed(ids)
    attended = torch.cat(
        [(each @ each.T).softmax(1) @ each for each in rows.values().split(ids.offsets().diff().tolist())]
    )
    mixed = torch.nested.nested_tensor_from_jagged(attended, ids.offsets()) + self.each({"items": ids})["items"].tanh()
    return self.head(mixed).values().square().sum()


def pooled(self, histories):
    if not self.is_jagged:
        ids, mask = padded(histories)
        total = (self.embed(ids) * mask).sum(1)
        return self.head(total / mask.sum(1).clamp(min=1) + 2 * total).square().sum()
    ids = jagged(histories)
    weights = torch.nested.nested_tensor_from_jagged(torch.full((len(ids.values()),), 2.0), ids.offsets())
    mean = self.embed.bag(ids) if isinstance(self.embed, SharedEmbedding | KeyedEmbedding) else None
    mean = F.embedding_bag(ids, self.embed.weight, sparse=True) if mean is None else mean
    return self.head(mean + self.pools({"items": (ids, weights)})["items"]).square().sum()


def with_histories(make, loss, is_jagged):
    model = Tiny(make(), loss=lambda self, histories: loss(self, histories) / 20)
    model.is_jagged = is_jagged
    model.each = EmbeddingCollection({"items": model.embed})
    model.pools = EmbeddingCollection({"items": model.embed}, pooling={"items": "sum"})
    return model


def fit_histories(make, loss, transport):
    model = with_histories(make, loss, is_jagged=True)
    quiet_trainer(2, {"transport": transport}).fit(model, Loader(*HISTORIES[rank() :: 2]))
    return {"embed": model.embed(torch.arange(10)).detach(), "head": model.head.weight.detach()}


@pytest.mark.parametrize("loss", [sequence, pooled])
def test_jagged_histories_train_as_padded_ones_do(ranks, transport, loss):
    expected = by_hand([HISTORIES[:2], HISTORIES[2:]], with_histories(plain, loss, is_jagged=False))
    for make in (shared, plain, keyed):
        assert_same(ranks(2).run(fit_histories, make, loss, transport), expected)


@torch.no_grad()
def look_up_jagged(model):
    ids = jagged(HISTORIES[0])
    rows, weight = model.embed(ids), model.embed.weight
    with pytest.raises(ValueError, match="contiguous"):
        model.embed(torch.nested.narrow(torch.arange(9).view(3, 3), 1, torch.arange(3), 1, layout=torch.jagged))
    found = [rows, F.embedding(ids, weight), F.linear(rows, weight)]
    return [each.unbind() for each in found], F.embedding_bag(ids, weight), model.embed.bag(ids)


def look_up_in_a_run():
    model = Tiny(on_train_start=lambda self: self.seen.append(look_up_jagged(self)))
    quiet_trainer(2).fit(model, IDS)
    return model.seen[0]


def test_jagged_ids_give_what_they_give_in_torch(ranks):
    expected = look_up_jagged(Tiny())
    unallocated = SharedEmbedding(10, 3, init=lambda rows: rows.copy_(start()))
    for found in (look_up_jagged(Tiny(unallocated)), *ranks(2).run(look_up_in_a_run)):
        torch.testing.assert_close(found, expected)


SCALED = {
    "shared": lambda: shared(scale_grad_by_freq=True, padding_idx=3),
    "plain": lambda: plain(scale_grad_by_freq=True, padding_idx=3, sparse=False),
    "bag": lambda: nn.EmbeddingBag.from_pretrained(start(), freeze=False, scale_grad_by_freq=True, padding_idx=3),
}


def scaled(name):
    return Tiny(SCALED[name](), forward=lambda self, ids: self.head(self.embed(torch.stack([ids, ids // 2], 1))))


def fit_scaled(name, transport):
    quiet_trainer(2, {"transport": transport, "shard": ["*"]}).fit(model := scaled(name), split_ids(2))
    return model.weights()


@pytest.mark.parametrize("name", SCALED)
def test_scale_grad_by_freq_counts_each_ranks_own_call(ranks, transport, name):
    steps = [[ids[0::2], ids[1::2]] for ids in IDS]
    expected = by_hand(steps, scaled("plain" if name == "shared" else name))
    assert_same([*ranks(2).run(fit_scaled, name, transport), by_hand(steps, scaled(name))], expected)


def with_a_clamping_hook(make, size, strategy, is_manual):
    def twice(self, ids, _):
        self.manual_backward(self.loss(ids))
        self.manual_backward(self.loss(9 - ids))
        self.optimizers().step()
        self.optimizers().zero_grad(set_to_none=self.global_step % 2)

    model = Tiny(make(sparse=False), **{"training_step": twice} if is_manual else {})
    model.automatic_optimization = not is_manual
    model.embed.weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.clamp_(-0.2, 0.2) is None or None)
    quiet_trainer(size, strategy, max_epochs=2, accumulate_grad_batches=1 if is_manual else 4).fit(model, IDS)
    return model.weights()


@pytest.mark.parametrize("is_manual", [False, True])
def test_a_post_accumulate_hook_sees_the_accumulated_gradient(ranks, transport, is_manual):
    (expected,) = ranks(1).run(with_a_clamping_hook, plain, 1, "auto", is_manual)
    for size in (1, 2):
        assert_same(ranks(size).run(with_a_clamping_hook, shared, size, {"transport": transport}, is_manual), expected)


def hook_while_accumulating():
    def register(self, _, index):
        if index == 1:
            self.embed.weight.register_post_accumulate_grad_hook(lambda weight: None)

    quiet_trainer(2, accumulate_grad_batches=2).fit(Tiny(on_train_batch_start=register), IDS)


def test_a_post_accumulate_hook_that_comes_too_late_is_refused(ranks):
    ranks(2).fails(RuntimeError, "before the step's first backward", hook_while_accumulating)
