"""Plain embeddings are sharded for a run and handed back, or stay replicated with a reason."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader

from lightning_sharedemb import JointModule, SharedEmbedding
from tests.support.logs import lightning_logging_to
from tests.support.models import IDS, Scored, Tiny, by_hand, plain, rank, same_everywhere, shared, start
from tests.support.scenario import Loader, assert_same, quiet_trainer


class Labelled(nn.Embedding):
    def label(self):
        return "mine"


def one_changed_line(size, strategy):
    model = Tiny(Labelled(10, 3, sparse=True), on_train_start=lambda self: self.seen.append(self.embed.local_rows))
    weight = model.embed.weight = nn.Parameter(start() + rank())
    quiet_trainer(size, strategy, max_epochs=2).fit(model, DataLoader(torch.arange(12) % 10, batch_size=6 // size))
    assert type(model.embed) is Labelled and model.embed.weight is weight and type(weight) is nn.Parameter
    assert vars(model.embed).keys() == vars(Labelled(1, 1)).keys() and not vars(weight)
    assert model.seen == [range(rank(), 10, size)]
    return model.weights()


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("strategy", ["shared_embedding", {"transport": "collective"}])
def test_a_plain_embedding_is_sharded_for_the_run_and_handed_back_trained(ranks, size, strategy):
    expected = same_everywhere(2, (torch.arange(12) % 10).split(6))
    assert_same(ranks(size).run(one_changed_line, size, strategy), expected)


def bagged():
    return Tiny(nn.EmbeddingBag.from_pretrained(start(), freeze=False, mode="sum", sparse=True, padding_idx=0))


def fit_bags(transport):
    model = bagged()
    quiet_trainer(2, {"transport": transport}).fit(model, Loader(*(ids.view(2, 2) for ids in IDS)))
    assert type(model.embed) is nn.EmbeddingBag
    return model.weights()


def test_a_plain_embedding_bag_trains_as_in_one_process(ranks, transport):
    assert_same(ranks(2).run(fit_bags, transport), by_hand([[ids.view(2, 2)] for ids in IDS], bagged()))


class Doubling(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Halve(nn.Module):
    def forward(self, weight):
        return weight / 2


def unusual(kind):
    model = Tiny(plain(max_norm=0.8 if kind == "max_norm" else None))
    if kind == "own forward":
        model.embed = Doubling.from_pretrained(start(), freeze=False, sparse=True)
    elif kind == "tied":
        model.out = nn.Linear(3, 10, bias=False)
        model.out.weight = model.embed.weight
        model.loss = lambda ids: F.cross_entropy(model.out(model.embed(ids)), ids)
    elif kind == "shares memory":
        model.twin = nn.Parameter(model.embed.weight)
        model.loss = lambda ids: (model.embed(ids) * model.twin[0]).sum()
    elif kind == "parametrized":
        model.embed = parametrize.register_parametrization(plain(sparse=False), "weight", Halve())
    elif kind == "gradient hooks":
        model.embed.weight.register_hook(lambda grad: grad * 0.5)
    return model


KINDS = ["own forward", "tied", "shares memory", "parametrized", "max_norm", "gradient hooks"]


def logged(action):
    with lightning_logging_to(output := io.StringIO()):
        action()
    return output.getvalue()


def fit_unusual(kind, shard=None):
    model = unusual(kind)
    text = logged(lambda: quiet_trainer(2, {"shard": shard}).fit(model, Loader(*IDS.batches[rank() :: 2])))
    return model.weights(), text


@pytest.mark.parametrize("kind", KINDS)
def test_an_unusual_table_stays_replicated_unless_it_is_named(ranks, kind):
    results = ranks(2).run(fit_unusual, kind)
    expected = by_hand([IDS.batches[:2], IDS.batches[2:]], unusual(kind))
    assert_same([weights for weights, _ in results], expected)
    assert "replicated: " in results[0][1] and kind in results[0][1] and not results[1][1]
    if kind in ("shares memory", "parametrized"):
        return ranks(2).fails(ValueError, ["'embed' cannot be sharded", kind, "`shard`"], fit_unusual, kind, ["embed"])
    results = ranks(2).run(fit_unusual, kind, ["embed"])
    assert_same([weights for weights, _ in results], expected)
    assert "replicated" not in results[0][1] and " sharded" in results[0][1]


def sharded_by(patterns):
    def note(self):
        self.seen = [path for path, module in self.named_modules() if hasattr(module, "local_rows")]

    model = Tiny(plain(sparse=False), on_train_start=note)
    model.fields = nn.ModuleDict({name: plain(sparse=False) for name in ("user", "item", "item[id]")})
    quiet_trainer(2, {"shard": patterns}).fit(model, IDS)
    return model.seen


def test_shard_takes_glob_patterns(ranks):
    assert ranks(2).run(sharded_by, ["*"])[0] == ["embed", "fields.user", "fields.item", "fields.item[id]"]
    assert ranks(2).run(sharded_by, ["*.u*", "fields.item[id]"])[0] == ["fields.user", "fields.item[id]"]
    ranks(2).fails(ValueError, ["'word*'", "matches no embedding", "'fields.user'"], sharded_by, ["embed", "word*"])
    for bad in (True, "*", 3):
        with pytest.raises(TypeError, match=r"\['\*'\] for all"):
            sharded_by(bad)


def summarize(shard, sparse=True, trainable=True):
    words, tags = shared(optimizer=torch.optim.Adagrad), plain(sparse=False)
    a, b = Tiny(words, configure_optimizers=lambda self: torch.optim.AdamW(self.parameters())), Tiny(words)
    a.tags, b.tags, a.big, b.small = tags, tags, SharedEmbedding(100_000, 8, sparse=sparse), plain(sparse=False)
    a.big.requires_grad_(trainable)
    return logged(lambda: quiet_trainer(2, {"shard": shard}).fit(JointModule({"a": a, "b": b}), IDS))


def test_the_summary_gives_each_tables_users_optimizer_memory_and_layout(ranks):
    lines = [" ".join(line.split()) for line in ranks(2).run(summarize, None)[0].splitlines()]
    first = lines.index("Shared embeddings: 2 ranks, shared_memory transport")
    assert lines[first + 1 : first + 6] == [
        "embedding size used by optimizer per rank layout",
        "a.embed 10 x 3 a, b Adagrad (fused), its own 120 B sharded",
        "a.tags 10 x 3 a, b AdamW (dense) of a 180 B sharded",
        "a.big 100,000 x 8 a AdamW (lazy) of a 4.8 MB sharded",
        "b.small 10 x 3 b SGD of b 240 B replicated: dense, and used by one model",
    ]
    chosen = {line.split()[0]: line for line in ranks(2).run(summarize, ["b.small"])[0].splitlines() if line.strip()}
    assert "sharded" in chosen["b.small"] and "sharded" in chosen["a.embed"] and "not in `shard`" in chosen["a.tags"]
    assert " 480 B " in chosen["a.tags"]  # all rows, with their gradient and AdamW's state


def test_the_summary_says_when_a_large_table_would_gain_from_lazy_updates(ranks):
    default, lazy, dense = (ranks(2).run(summarize, None, sparse)[0] for sparse in (None, True, False))
    assert "a.big 100,000 x 8 a AdamW (dense) of a 4.8 MB sharded" in " ".join(default.split())
    assert "moves every row of a.big," in default and "sparse=True" in default
    assert "sparse=True" not in lazy + dense + ranks(2).run(summarize, None, None, trainable=False)[0]


def again_and_again(make, transports, new_trainer):
    model, trainer, scores = Scored(make()), None, []
    for epochs, transport in enumerate(transports, 1):
        if trainer is None or new_trainer:
            trainer = quiet_trainer(2, {"transport": transport})
        else:
            trainer.fit_loop.max_epochs = epochs
        trainer.fit(model, IDS)
        scores.append(trainer.validate(model, IDS, verbose=False)[0]["score"])
        assert trainer.test(model, IDS, verbose=False)[0]["score"] == scores[-1]
        assert trainer.strategy.transport == transport
    return {**model.weights(), "score": torch.tensor(scores[-1]), "predicted": torch.cat(trainer.predict(model, IDS))}


@pytest.mark.sweep
@pytest.mark.parametrize("make", [shared, plain])
@pytest.mark.parametrize("new_trainer", [False, True])
def test_repeated_fits_and_evaluations_give_the_one_process_result(ranks, transport, make, new_trainer):
    transports = [transport, "collective", "shared_memory"] if new_trainer else [transport] * 3
    model = Tiny(plain())
    expected = by_hand([[batch] for batch in IDS] * 3, model)
    everything = torch.cat(IDS.batches)
    expected |= {"score": model.loss(everything).detach(), "predicted": model(everything).detach()}
    assert_same(ranks(2).run(again_and_again, make, transports, new_trainer), expected)


def fit_with_early_optimizer(transport):
    model = Tiny(plain())
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1)
    model.configure_optimizers = lambda: optimizer
    for _ in range(2):
        quiet_trainer(2 if transport else 1, {"transport": transport} if transport else "auto").fit(model, IDS)
    return model.weights()


def test_an_optimizer_that_was_built_before_the_run_trains_as_in_one_process(ranks, transport):
    assert_same(ranks(2).run(fit_with_early_optimizer, transport), ranks(1).run(fit_with_early_optimizer, None)[0])
