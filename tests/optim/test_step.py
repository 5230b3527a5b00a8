"""What one step does around its update: hooks, the profiler, each table's settings, and memory."""

import gc
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn

from lightning_sharedemb import EmbeddingCollection, SharedEmbedding, SharedEmbeddingStrategy, kernels
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.transport.server import Server
from tests.support.models import IDS, Tiny, same_everywhere, shared, start, whole
from tests.support.scenario import Loader, assert_same, quiet_trainer


def fit_with_hooks(transport, own):
    def hooked(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
            register(lambda *_: model.seen.append(model.embed(torch.arange(10)).detach()))
        return optimizer

    model = Tiny(shared(optimizer=hooked)) if own else Tiny(configure_optimizers=lambda self: hooked(self.parameters()))
    quiet_trainer(2, {"transport": transport}, max_steps=2).fit(model, IDS)
    return model.seen


@pytest.mark.parametrize("own", [False, True])
def test_step_hooks_see_the_table_before_and_after_its_update(ranks, transport, own):
    first, second = (same_everywhere(1, IDS.batches[:steps])["embed"] for steps in (1, 2))
    for seen in ranks(2).run(fit_with_hooks, transport, own):
        torch.testing.assert_close(seen, [start(), first, first, second])


def test_the_strategys_backward_hooks_are_called():
    class Watching(SharedEmbeddingStrategy):
        def pre_backward(self, loss):
            model.seen.append(("pre", model.head.weight.grad is not None))

        def post_backward(self, loss):
            model.seen.append(("post", model.head.weight.grad is not None))

    model = Tiny()
    quiet_trainer(strategy=Watching(), max_steps=1).fit(model, IDS)
    assert model.seen == [("pre", False), ("post", True)]


def change_after_forward(transport, what):
    def step(self, ids, _):
        given = {"ids": ids.clone(), "offsets": torch.tensor([0, 1]), "weights": torch.tensor([1.0, 2, 3, 4])}
        pooled = self.embed.bag(*given.values(), mode="sum")
        if what:
            given[what].fill_(10**9)
        return pooled.square().sum() / 20

    model = Tiny(training_step=step)
    quiet_trainer(2, {"transport": transport}).fit(model, IDS)
    return model.weights()


def test_arguments_that_change_after_forward_raise_or_do_no_harm(ranks, transport):
    ranks(2).fails(RuntimeError, "modified by an inplace operation", change_after_forward, transport, "weights")
    expected = ranks(2).run(change_after_forward, transport, None)[0]
    for what in ("ids", "offsets"):
        assert_same(ranks(2).run(change_after_forward, transport, what), expected, 0)


def profiled(transport):
    with torch.profiler.profile() as profile:
        quiet_trainer(2, {"transport": transport}, gradient_clip_val=1).fit(Tiny(), IDS)
    return {event.key: event.count for event in profile.key_averages() if event.key.startswith("sharedemb::")}


def test_stages_show_by_name_in_the_profiler(ranks, transport):
    stages = ["lookup", "coalesce_gradients", "exchange", "average_dense", "clip", "update"]
    stages += ["fetch_rows"] if transport == "collective" else []
    assert ranks(2).run(profiled, transport) == [{f"sharedemb::{stage}": 4 for stage in stages}] * 2


class Many(L.LightningModule):
    """Plain tables of one width. Each has its own rate and padding, one is frozen at first, and one is often unused."""

    def __init__(self, count, collected=False):
        super().__init__()
        torch.manual_seed(0)
        tables = [nn.EmbeddingBag(10 + n, 3, mode="sum", sparse=True, padding_idx=n % 3 or None) for n in range(count)]
        self.tables = EmbeddingCollection(tables) if collected else nn.ModuleList(tables)

    def training_step(self, ids, batch_idx):
        self.tables[1].requires_grad_(batch_idx > 1)
        used = {n: ids.view(2, 2) for n in range(len(self.tables)) if n != 2 or batch_idx % 2}
        if isinstance(self.tables, EmbeddingCollection):
            return sum(rows.sin().sum() for rows in self.tables(used).values())
        return sum(self.tables[n](some).sin().sum() for n, some in used.items())

    def configure_optimizers(self):
        groups = [{"params": [weight], "lr": 0.01 * (n + 1)} for n, weight in enumerate(self.parameters())]
        return torch.optim.SparseAdam(groups)


def fit_many(collected, **options):
    model, trainer = Many(5, collected), quiet_trainer(**options)
    trainer.fit(model, IDS)
    counts = [trainer.optimizers[0].state[weight]["step"] for weight in model.parameters()]
    return {**model.state_dict(), "counts": torch.tensor(counts)}


@pytest.mark.parametrize("collected", [False, True])
def test_each_table_of_a_group_keeps_its_rate_padding_freezing_and_step_count(ranks, transport, collected):
    (expected,) = ranks(1).run(fit_many, False, strategy="auto")
    assert expected["counts"].tolist() == [4, 2, 2, 4, 4]
    assert_same(ranks(3).run(fit_many, collected, devices=3, strategy={"transport": transport}), expected)


def count_work(transport, tables, collected):
    """How often four steps meet, fetch and update. Meetings for more memory depend on what earlier runs needed."""
    counts = {}

    def counted(name, function):
        def call(*args, **kwargs):
            counts[name] = counts.get(name, 0) + all(each is not Point.ALLOCATION for each in args)
            return function(*args, **kwargs)

        return call

    marks = L.pytorch.callbacks.LambdaCallback(
        on_train_start=lambda *_: counts.clear(), on_train_epoch_end=lambda *_: found.update(counts)
    )
    found = {}
    with (
        patched(Control, combine=counted("meetings", Control.combine)),
        patched(Server, fetch=counted("fetches", Server.fetch)),
        patched(kernels, update=counted("updates", kernels.update)),
    ):
        quiet_trainer(2, {"transport": transport}, callbacks=[marks]).fit(Many(tables, collected), IDS)
    return found


@pytest.mark.sweep
@pytest.mark.parametrize("collected", [False, True])
def test_many_tables_take_as_many_meetings_and_updates_as_few(ranks, transport, collected):
    few, many = (ranks(2).run(count_work, transport, tables, collected)[0] for tables in (3, 40))
    assert few["updates"] == many["updates"] == 4 and few["meetings"] == many["meetings"]
    if transport == "collective":
        assert many["fetches"] == (4 if collected else 4 * 40 - 2)


def held_while_accumulating(transport, size):
    """The most bytes of gradient that wait for the exchange, and the table after 200 accumulated batches."""

    def measure(self, *_):
        outgoing = self.embed.weight.table.gradient.outgoing
        self.seen.append(sum(sums.values.nbytes for sums in outgoing._sums) + 10**9 * len(outgoing._added))

    table = SharedEmbedding(5000, 64, init=nn.init.zeros_)
    model = Tiny(table, training_step=lambda self, ids, _: self.embed(ids).sum(), on_train_batch_end=measure)
    trainer = quiet_trainer(size, {"transport": transport}, accumulate_grad_batches=200)
    trainer.fit(model, Loader(*[torch.arange(5000)] * 200))
    return max(model.seen), whole(table)


@pytest.mark.sweep
@pytest.mark.parametrize("size", [1, 2])
def test_accumulated_batches_are_coalesced(ranks, transport, size):
    for held, table in ranks(size).run(held_while_accumulating, transport, size):
        assert 0 < held < 5000 * 64 * 4 + (4 << 20)  # all batches would be 256 MB
        torch.testing.assert_close(table, torch.full((5000, 64), -0.1))


def shared_bytes():
    """Of the memory files that this process has open."""
    gc.collect()
    files = [path for path in Path("/proc/self/fd").iterdir() if "memfd:sharedemb" in str(path.resolve())]
    return sum(path.stat().st_size for path in files)


def send_buffers_after_a_huge_batch():
    model = Tiny(
        SharedEmbedding(100_000, 64),
        training_step=lambda self, ids, _: self.embed(ids).sum(),
        on_train_batch_end=lambda self, *_: self.seen.append(shared_bytes()),
    )
    before, trainer = shared_bytes(), quiet_trainer(2, {"transport": "shared_memory"})
    trainer.fit(model, Loader(torch.arange(100_000), *[torch.arange(4)] * 11))
    return model.seen[0] - before, model.seen[-1] - before, shared_bytes() - before


def test_send_buffers_shrink_after_a_huge_batch_and_go_with_the_run(ranks):
    for huge, later, after in ranks(2).run(send_buffers_after_a_huge_batch):
        assert huge > 50e6 and later < 9e6 and after <= 0
