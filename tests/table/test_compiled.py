"""Lookups stay in the graph of `torch.compile`, and train as they do in one process without it."""

import os
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sharedemb import EmbeddingCollection, KeyedEmbedding, SharedEmbedding
from tests.support.models import IDS, Tiny, plain, rank, shared, start
from tests.support.scenario import Loader, assert_same, quiet_trainer

SIZES = [5, 4, 2, 3, 6]
NAMES = ("shared", "plain", "bags", "narrow", "frozen", "keyed", "unused")


def batch_of(size, rank):
    draw = torch.Generator().manual_seed(10 * size + rank)
    return torch.randint(10, (size, 3, 4), generator=draw), torch.rand(size, 4, generator=draw)


class Uses(L.LightningModule):
    """Unless `is_ours`, its tables are torch's own, and dense."""

    def __init__(self, is_ours, uses):
        super().__init__()
        self.uses = uses
        torch.manual_seed(0)
        own = SharedEmbedding if is_ours else nn.Embedding
        self.shared = own.from_pretrained(start(), freeze=False, padding_idx=2)
        self.plain = plain(sparse=False)
        self.bags = nn.EmbeddingBag.from_pretrained(start(), freeze=False, include_last_offset=True, padding_idx=-1)
        self.narrow = own.from_pretrained(start()[:, :2].clone(), freeze=False)
        self.frozen = own.from_pretrained(start())
        self.unused = own.from_pretrained(start(), freeze=False)
        self.keyed = KeyedEmbedding(3) if is_ours else plain(sparse=False)
        if is_ours:
            self.keyed.load_state_dict({"keys": torch.arange(10), "weight": start()}, strict=False)
        self.gate = nn.Parameter(torch.tensor(0.5))
        tables = {name: getattr(self, name) for name in NAMES}
        self.mapping = EmbeddingCollection(tables, pooling={"shared": "max", "plain": "sum", "keyed": "mean"})
        self.alike = EmbeddingCollection([self.shared, self.shared, self.shared], pooling="sum")
        self.mixed = EmbeddingCollection([self.narrow, self.keyed, self.plain])

    def bag(self, table, ids, *arguments, **options):
        if hasattr(table, "bag"):
            return table.bag(ids, *arguments, **options)
        names = ("offsets", "per_sample_weights")
        return F.embedding_bag(
            ids, table.weight, padding_idx=table.padding_idx, **dict(zip(names, arguments)), **options
        )

    def one_by_one(self, ids, weights):
        first, second, offsets = ids[:, 0], ids[:, 1], torch.arange(len(ids) + 1) * 4
        return [
            self.shared(first) + self.shared(first),  # which a compiler may merge
            self.plain(ids).mul_(2),
            self.frozen(second) * self.keyed(first),
            F.embedding(second[0], self.narrow.weight, 1),
            self.bags(first.flatten(), offsets),
            self.bag(self.shared, second, mode="max"),
            self.bag(self.shared, first, None, weights * self.gate, mode="sum"),
            self.bag(self.keyed, second.flatten(), offsets[:-1], weights.flatten(), mode="sum"),
        ]

    def collected(self, ids, weights):
        given = {name: ids[:, number % 3] for number, name in enumerate(NAMES)}
        rows = self.mapping(given | {"plain": (ids[:, 1], weights)})
        del rows["unused"]
        return [*rows.values(), self.alike(ids), self.mixed(ids[:, :, 0])]

    def a_few(self, ids, weights):
        return [self.shared(ids) + self.shared(ids), self.bag(self.narrow, ids[:, 0], mode="sum"), self.alike(ids)]

    def loss(self, batch):
        parts = [part for use in self.uses for part in getattr(self, use)(*batch)]
        return sum((part * (number / 8 + self.gate)).sin().mean() for number, part in enumerate(parts))

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.score = self.loss(batch)

    def configure_optimizers(self):
        decayed = {"params": [self.unused.weight], "weight_decay": 0.5}
        rest = {"params": [each for each in self.parameters() if each is not self.unused.weight]}
        optimizer = torch.optim.SGD([decayed, rest], lr=0.3)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}]

    def weights(self):
        ids = torch.arange(10)
        return {name: getattr(self, name)(ids).detach() for name in NAMES if name != "bags"} | {
            "bags": self.bags.weight.detach(),
            "gate": self.gate.detach(),
        }


def in_one_process(size, uses):
    model = Uses(is_ours=False, uses=uses)
    (optimizer,), (config,) = model.configure_optimizers()
    for samples in SIZES:
        optimizer.zero_grad()
        (sum(model.loss(batch_of(samples, each)) for each in range(size)) / size).backward()
        optimizer.step()
        config["scheduler"].step()
    return model.weights() | {"score": model.loss(batch_of(7, 0)).detach()}


@torch._dynamo.config.patch(recompile_limit=2)  # one graph for training, and one for validation
def train_compiled(size, transport, backend, uses, models=1):
    torch.compiler.reset()
    loss = torch.compile(Uses.loss, fullgraph=True, dynamic=True, backend=backend)
    for _ in range(models):
        model = Uses(is_ours=True, uses=uses)
        model.loss = partial(loss, model)
        trainer = quiet_trainer(size, {"transport": transport, "shard": ["*"]}, num_sanity_val_steps=0)
        trainer.fit(model, Loader(*(batch_of(samples, rank()) for samples in SIZES)), Loader(batch_of(7, 0)))
    torch.compiler.reset()
    return model.weights() | {"score": model.score.clone()}


@pytest.mark.parametrize(
    ("size", "transport", "backend", "uses", "models"),
    [
        (1, "auto", "eager", ("one_by_one", "collected"), 2),
        (2, "shared_memory", "aot_eager", ("one_by_one",), 1),
        (2, "collective", "aot_eager", ("collected",), 1),
        (2, "collective", "inductor", ("a_few",), 1),
    ],
)
def test_every_kind_of_lookup_trains_in_one_graph(ranks, size, transport, backend, uses, models):
    assert_same(ranks(size).run(train_compiled, size, transport, backend, uses, models), in_one_process(size, uses))


@pytest.mark.skipif(not os.environ.get("SOAK"), reason="inductor takes minutes")
@pytest.mark.sweep
def test_every_kind_of_lookup_trains_under_inductor(ranks, transport):
    uses = "one_by_one", "collected"
    assert_same(ranks(2).run(train_compiled, 2, transport, "inductor", uses), in_one_process(2, uses))


def fit_tiny(change, strategy):
    torch.compiler.reset()
    model = Tiny(plain(sparse=False) if strategy == "auto" else shared(sparse=False))
    if strategy != "auto":
        model.loss = torch.compile(model.loss, backend="aot_eager")
    change(model)
    quiet_trainer(1 if strategy == "auto" else 2, strategy).fit(model, IDS)
    torch.compiler.reset()
    return model.weights() | dict(enumerate(model.seen))


def for_some_inputs(model):
    def training_step(ids, batch_idx):
        model.seen.append(torch.autograd.grad(model.loss(ids), model.head.weight)[0])
        model.seen.append(torch.autograd.grad(model.loss(ids), model.embed.weight)[0].to_dense())
        return model.loss(ids)

    model.training_step = training_step


def frozen_for_a_step(model):
    model.on_train_batch_start = lambda _, index: model.embed.requires_grad_(index != 1) and None


def hooked_later(model):
    def on_train_batch_start(_, index):
        if index == 2:
            model.embed.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))

    model.on_train_batch_start = on_train_batch_start
    model.forward = lambda ids: model.head(model.embed(ids) + model.embed(ids.flip(0)))


def hooked_before_the_run(model):
    model.embed.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    model.training_step = lambda ids, batch_idx: model.loss(ids) + model.embed(ids).sum()


def hooked_after_forward(model):
    model.forward = lambda ids: model.head(model.embed(ids) + model.embed(ids.flip(0)))

    def training_step(ids, batch_idx):
        loss = model.loss(ids)
        if not batch_idx:
            model.embed.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        return loss

    model.training_step = training_step


def with_a_weight_as_argument(model):
    def loss(ids, weight, padding_idx):
        return F.embedding(ids, weight, padding_idx).sin().mean()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="eager")
    model.training_step = lambda ids, batch_idx: compiled(ids, model.embed.weight, 1)


def gradient_read_in_a_graph(model):
    norm = lambda: model.embed.weight.grad.norm() * 2  # noqa: E731
    norm = torch.compile(norm, backend="eager")
    model.on_after_backward = lambda: model.seen.append(norm())


@pytest.mark.parametrize(
    "change",
    [
        for_some_inputs,
        frozen_for_a_step,
        hooked_later,
        hooked_before_the_run,
        hooked_after_forward,
        with_a_weight_as_argument,
        gradient_read_in_a_graph,
    ],
)
def test_a_compiled_lookup_follows_what_autograd_is_asked(ranks, change):
    (expected,) = ranks(1).run(fit_tiny, change, "auto")
    assert_same(ranks(2).run(fit_tiny, change, {"transport": "collective"}), expected)


def with_a_bad_id(model):
    model.training_step = lambda ids, batch_idx: model.loss(ids + 5)


def with_a_penalty(model):
    model.training_step = lambda ids, batch_idx: torch.autograd.grad(
        model.loss(ids), model.embed.weight, create_graph=True
    )


def hooked_after_two_kinds_of_use(model):
    def training_step(ids, batch_idx):
        loss = model.loss(ids) + model.embed(ids).sum()
        model.embed.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        return loss

    model.training_step = training_step


def with_a_bad_mode(model):
    model.training_step = lambda ids, batch_idx: F.embedding_bag(ids[None], model.embed.weight, mode="avg").sum()


def with_bad_padding(model):
    model.training_step = lambda ids, batch_idx: F.embedding(ids, model.embed.weight, padding_idx=13).sum()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (with_a_bad_id, IndexError, ["looked up id 12", "'embed'"]),
        (with_a_penalty, RuntimeError, "no double backward"),
        (hooked_after_two_kinds_of_use, RuntimeError, "in two parts"),
        (with_a_bad_mode, ValueError, "not 'avg'"),
        (with_bad_padding, IndexError, "padding_idx is 13"),
    ],
)
def test_what_a_lookup_cannot_do_is_refused(ranks, change, error, words):
    ranks(2).fails(error, words, fit_tiny, change, {})


@pytest.mark.parametrize("mode", ["max", "sum"])
def test_a_compiled_bag_that_torch_pools_leaves_out_the_ids_after_the_last_one(mode):
    def step(self, ids, _):
        weights = torch.ones(4, requires_grad=True) if mode == "sum" else None
        bag = partial(self.embed.bag, ids, torch.tensor([0, 1, 2]), weights, mode=mode, include_last_offset=True)
        self.seen.append(torch.compile(bag, backend="aot_eager", fullgraph=True)().detach())

    quiet_trainer().fit(model := Tiny(training_step=step), Loader(torch.tensor([3, 1, 7, 8])))
    assert torch.equal(model.seen[0], start()[[3, 1]])
