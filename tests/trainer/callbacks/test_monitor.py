"""TableMonitor logs what one process would count."""

import copy
import csv
from collections import defaultdict
from functools import partial
from types import MethodType

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger, Logger
from torch import nn, optim

from lightning_sharedemb import (
    EmbeddingCollection,
    JointModule,
    KeyedEmbedding,
    RowWiseAdagrad,
    SharedEmbedding,
    TableMonitor,
)
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.optim.statistics import StepStatistics
from lightning_sharedemb.ranks.control import Control
from tests.support.gpu_stores import noting_events
from tests.support.models import IDS, Tiny, plain, rank, shared
from tests.support.scenario import Loader, code_paths, quiet_trainer


class Listening(Logger):
    name = version = "listening"

    def __init__(self):
        self.steps = defaultdict(dict)

    def log_metrics(self, metrics, step):
        figures = {key.removeprefix("tables/"): metrics[key] for key in metrics if key.startswith("tables/")}
        assert not figures.keys() & self.steps[step].keys(), "a figure is logged once for a step"
        self.steps[step] |= figures

    def log_hyperparams(self, *_):
        pass


def monitored(model, batches, devices, strategy=None, **options):
    """What this rank's logger has got, by step."""
    logger, options = Listening(), {"log_every_n_steps": 1, "callbacks": [TableMonitor()], **options}
    quiet_trainer(devices, strategy, logger=logger, **options).fit(model, batches)
    return dict(logger.steps)


def assert_logged(found, expected):
    first, *others = found
    assert not any(others) and first.keys() == expected.keys()
    for step in expected:
        assert first[step] == pytest.approx(expected[step], rel=1e-5), step


def draw_ids(count, size, steps=6):
    """By batch and rank."""
    return torch.randint(count, (steps, size, 3), generator=torch.Generator().manual_seed(size))


def step_by_hand(self, batch, _):
    self.optimizers().zero_grad()
    self.manual_backward(self.loss(batch))
    self.clip_gradients(self.optimizers(), 0.01, "norm")
    self.optimizers().step()


SGD = partial(optim.SGD, lr=0.1)
# The table, its optimizer, the Trainer's options, whether every row moves, and the bytes of a row with its state.
SETUPS = {
    "fused": (shared, SGD, {}, False, 12),
    "plain": (plain, partial(optim.Adagrad, initial_accumulator_value=0.1), {}, False, 24),
    "row-wise": (shared, RowWiseAdagrad, {}, False, 16),
    "dense gradient": (partial(shared, sparse=False), SGD, {}, False, 12),
    "dense update": (shared, partial(optim.AdamW, eps=1e-4), {}, True, 36),
    "own step": (shared, partial(optim.RMSprop, eps=1e-3), {}, True, 24),
    "padding": (partial(shared, padding_idx=3), SGD, {}, False, 12),
    "clipped": (shared, SGD, {"gradient_clip_val": 0.01}, False, 12),
    "accumulated": (shared, SGD, {"accumulate_grad_batches": 4}, False, 12),
    "every second step": (shared, SGD, {"log_every_n_steps": 2}, False, 12),
    "manual": (shared, SGD, {}, False, 12),
}


def model_of(name, table=None):
    make_table, make_optimizer, *_ = SETUPS[name]
    model = Tiny(table or make_table(), configure_optimizers=lambda self: make_optimizer(self.parameters()))
    if name == "manual":
        model.automatic_optimization, model.training_step = False, MethodType(step_by_hand, model)
    return model


def fit_each_setup(size, transport):
    batches = Loader(*draw_ids(10, size)[:, rank()])
    return {
        name: monitored(model_of(name), batches, size, {"transport": transport}, **SETUPS[name][2]) for name in SETUPS
    }


def in_one_process(name, size):
    *_, options, moves_all, row_bytes = SETUPS[name]
    model = model_of(name, plain(sparse=False, padding_idx=3 if name == "padding" else None))
    optimizer, weight, expected = model.configure_optimizers(), model.embed.weight, {}
    accumulate, limit = options.get("accumulate_grad_batches", 1), 0.01 if name in ("clipped", "manual") else torch.inf
    for step, batches in enumerate(draw_ids(10, size).split(accumulate)):
        optimizer.zero_grad()
        sum(model.loss(ids) / accumulate for ids in batches).backward()
        rows = torch.arange(10) if moves_all else weight.grad.any(1).nonzero()[:, 0]
        if (step + 1) % options.get("log_every_n_steps", 1) == 0:
            expected[step] = {
                "embed/rows_updated": len(rows),
                "embed/grad_norm": weight.grad.norm().item(),
                "embed/imbalance": (rows % size).bincount().max().item() * size / len(rows),
                "embed/bytes": 10 * row_bytes,
            }
        nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
    return expected


@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "shared_memory"), (3, "collective")])
def test_the_figures_are_those_of_one_process(ranks, size, transport):
    found = ranks(size).run(fit_each_setup, size, transport)
    for name in SETUPS:
        assert_logged([own[name] for own in found], in_one_process(name, size))


class Summing(L.LightningModule):
    """Each id of a batch adds `weight` to the gradient of each number of its row."""

    def __init__(self, weight=1, **tables):
        super().__init__()
        self.tables, self.weight = EmbeddingCollection(tables), weight

    def training_step(self, batch, _):
        return self.weight * sum(rows.sum() for rows in self.tables(batch).values())

    def configure_optimizers(self):
        return optim.Adagrad(self.parameters())


def keys_of(size):
    """For two tables. The second has none in the third step."""
    ids = draw_ids(4 * size + 4, size, 12) * 10**15 - 1
    return [{"a": some, "b": some[:, : 0 if step == 2 else 2] + 1} for step, some in enumerate(ids)]


def fit_keys(size, like_gpu=False, **options):
    model = Summing(a=KeyedEmbedding(4, admit_after=1, evict_after=2), b=KeyedEmbedding(4, evict_after=1))
    batches = Loader(*[{name: keys[rank()] for name, keys in batch.items()} for batch in keys_of(size)])
    with code_paths(like_gpu=like_gpu), noting_events() as events:
        found = monitored(model, batches, **options)
    on_gpu = like_gpu or "accelerator" in options
    assert (events["stepped"] > 0) == on_gpu
    return {step: {key: found[step][key] for key in found[step] if "imbalance" not in key} for step in found}


def keys_in_one_process(size):
    expected = defaultdict(dict)
    for name, admit_after, evict_after in ("a", 1, 2), ("b", 0, 1):
        counts, last = {}, {}
        for step, batch in enumerate(keys_of(size)):
            before = {key for key in counts if counts[key] > admit_after}
            keys, repeats = batch[name].unique(return_counts=True)
            for key in keys.tolist():
                counts[key], last[key] = counts.get(key, 0) + 1, step
            counts = {key: counts[key] for key in counts if last[key] > step - evict_after}
            after = {key for key in counts if counts[key] > admit_after}
            figures = {
                "rows_updated": len(after & set(keys.tolist())),
                "grad_norm": 2 * (repeats / size).norm().item(),
                "bytes": 32 * len(after),
                "keys": len(after),
                "admitted": len(after - before),
                "evicted": len(before - after),
            }
            expected[step] |= {f"tables.{name}/{key}": value for key, value in figures.items()}
    return expected


@pytest.mark.parametrize(
    ("size", "strategy", "like_gpu"),
    [
        (1, {}, False),
        (2, {"transport": "shared_memory"}, False),
        (3, {"transport": "collective"}, False),
        (2, {"transport": "collective", "device_memory": 10**6}, True),
    ],
)
def test_keys_are_counted_as_they_come_and_go(ranks, size, strategy, like_gpu):
    expected = keys_in_one_process(size)
    assert all(any(figures[f"tables.a/{name}"] for figures in expected.values()) for name in ("admitted", "evicted"))
    assert_logged(ranks(size).run(fit_keys, size, like_gpu, devices=size, strategy=strategy), expected)


def test_the_keys_of_several_updates_in_one_batch_add_up():
    def step(self, batch, _):
        for keys in batch:
            self.optimizers().zero_grad()
            self.manual_backward(self.tables({"a": keys})["a"].sum())
            self.optimizers().step()

    model = Summing(a=KeyedEmbedding(4, evict_after=1))
    model.automatic_optimization, model.training_step = False, MethodType(step, model)
    figures = monitored(model, Loader([torch.tensor(keys) for keys in ([1, 2, 3], [3, 4], [5])]), 1)[0]
    assert [figures[f"tables.a/{name}"] for name in ("admitted", "evicted", "keys", "rows_updated")] == [5, 4, 1, 1]


def fit_two_models(transport, placement, own_optimizer):
    """The second model brings the monitor."""
    table = SharedEmbedding(10, 4, optimizer=SGD if own_optimizer else None)
    frozen = SharedEmbedding(5, 4).requires_grad_(False)
    models = {"a": Summing(1, words=table), "b": Summing(3, words=table, frozen=frozen)}
    models["b"].configure_callbacks = lambda: TableMonitor()
    if own_optimizer:
        for model in models.values():
            model.configure_optimizers = lambda: None
    batches = {"a": [[0, 2], [4]], "b": [[2, 1], [1]]}
    loaders = {name: Loader(*[{"words": torch.tensor(ids)} for ids in batches[name]]) for name in models}
    strategy = {"transport": transport, "placement": placement}
    return monitored(JointModule(models), loaders, 2, strategy, gradient_clip_val=0.1, callbacks=[])


@pytest.mark.parametrize("own_optimizer", [False, True])
@pytest.mark.parametrize("placement", [None, {"a": [1], "b": [0]}])
def test_a_table_of_two_models_is_logged_once_with_their_summed_gradient(ranks, transport, placement, own_optimizer):
    first = {"rows_updated": 3, "grad_norm": 2 * (1 + 3**2 + 4**2) ** 0.5, "imbalance": 4 / 3}
    second = {"rows_updated": 2, "grad_norm": 2 * (1 + 3**2) ** 0.5, "imbalance": 1}
    expected = {}
    for step, figures in enumerate([first, second]):
        expected[step] = {f"a.tables.words/{name}": value for name, value in figures.items()}
        expected[step] |= {"a.tables.words/bytes": 160 if own_optimizer else 320}
        expected[step] |= {"b.tables.frozen/rows_updated": 0, "b.tables.frozen/bytes": 80 if own_optimizer else 160}
    assert_logged(ranks(2).run(fit_two_models, transport, placement, own_optimizer), expected)


def fit_by_hand(actions):
    """Two optimizers hold the table. A digit is a backward pass, which gives so much to each number of one row."""

    def step(self, batch, _):
        first, _ = self.optimizers()
        calls = {"clip": lambda: self.clip_gradients(first, 0.01, "norm"), "zero": first.zero_grad, "step": first.step}
        calls["other"] = lambda: self.manual_backward(self.head.weight.sum())
        for action in actions.split():
            calls.get(action, lambda: self.manual_backward(int(action) * self.embed(batch * int(action)).sum()))()  # noqa: B023

    def optimizers(self):
        return [optim.Adam([self.embed.weight]), SGD(self.parameters())]

    model = Tiny(training_step=step, configure_optimizers=optimizers)
    model.automatic_optimization = False
    return monitored(model, Loader(torch.tensor([1])), 2)


@pytest.mark.parametrize(
    ("actions", "squared_norm"),
    [
        ("2 clip clip other step", 12),
        ("2 clip zero 3 step", 27),
        ("2 clip zero 3 clip step", 27),
        ("2 clip 3 step", 27.0001),
        ("2 clip step zero 3 step", 27),
        ("2 clip step step", (0.01 / (12**0.5 + 1e-6)) ** 2 * 12),
    ],
)
def test_clipping_is_undone_only_for_the_gradient_that_is_applied(ranks, actions, squared_norm):
    figures = ranks(2).run(fit_by_hand, actions)[0][0]
    assert figures["embed/grad_norm"] ** 2 == pytest.approx(squared_norm) and figures["embed/bytes"] == 360


def fit_unevenly(transport):
    """Rank 0 has one batch. The third step has no loss, and in the fourth rank 1 wants to stop."""

    def step(self, batch, index):
        self.trainer.should_stop = index == 3
        return None if index == 2 else self.loss(batch)

    seen = []
    note = LambdaCallback(on_train_batch_end=lambda trainer, *_: seen.append(copy.copy(trainer.callback_metrics)))
    trainer = quiet_trainer(2, {"transport": transport}, callbacks=[TableMonitor(), note], log_every_n_steps=1)
    trainer.fit(Tiny(training_step=step), IDS if rank() else Loader(torch.tensor([9])))
    return [(int(each["tables/embed/rows_updated"]), "tables/embed/grad_norm" in each) for each in seen]


def test_every_rank_has_the_figures_without_a_logger_and_none_is_left_from_an_earlier_step(ranks, transport):
    assert ranks(2).run(fit_unevenly, transport) == [[(4, True), (3, True), (0, False), (2, True)]] * 2


def count_meetings(interval):
    calls, combine = [], Control.combine

    def counted(self, *args):
        calls.append(args[0])
        return combine(self, *args)

    callbacks = [TableMonitor()] if interval is not None else []
    with patched(Control, combine=counted):
        quiet_trainer(2, callbacks=callbacks, log_every_n_steps=interval).fit(Tiny(), IDS)
    return len(calls)


def test_only_logging_steps_measure_or_meet(ranks):
    count_meetings_of = partial(ranks(2).run, count_meetings)
    count_meetings_of(None)
    without, never, off, twice = (count_meetings_of(interval)[0] for interval in (None, 50, 0, 2))
    assert without == never == off == twice - 2
    with patched(StepStatistics, __init__=None):
        assert not monitored(Tiny(), IDS, 1, log_every_n_steps=5)


def test_the_figures_stand_at_the_steps_of_the_models_own_values_also_after_resuming(tmp_path):
    def step(self, batch, _):
        self.log("loss", loss := self.loss(batch))
        return loss

    for epochs, resume in (1, None), (3, tmp_path / "last.ckpt"):
        logger = CSVLogger(tmp_path)
        trainer = quiet_trainer(callbacks=[TableMonitor()], logger=logger, log_every_n_steps=3, max_epochs=epochs)
        trainer.fit(Tiny(training_step=step), IDS, ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    for column in "loss", "tables/embed/rows_updated":
        assert [row["step"] for row in rows if row[column]] == ["5", "8", "11"]


def test_another_strategy_is_refused():
    with pytest.raises(ValueError, match="this Trainer has SingleDeviceStrategy"):
        quiet_trainer(strategy="auto", callbacks=[TableMonitor()]).fit(Tiny(plain()), IDS)
