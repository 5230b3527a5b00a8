"""Trainer arguments, built-in callbacks and plugins. `docs/reference.md` lists the limits."""

import csv
import itertools
import time
from datetime import timedelta

import lightning as L
import pytest
import torch
from lightning.fabric.utilities.spike import TrainingSpikeException
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision, TorchCheckpointIO
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_sharedemb import JointModule, SharedEmbedding
from lightning_sharedemb.base.patching import patched
from tests.support.models import IDS, Scored, Tiny, by_hand, plain, rank, same_everywhere, shared, start
from tests.support.scenario import Loader, assert_same, quiet_trainer
from tests.support.versions import needs_lazy_adagrad, needs_lightning_2_6

DISTINCT = Loader(*torch.arange(16).remainder(10).split(4))


def fit_in(precision, **options):
    model = Tiny(plain())
    quiet_trainer(precision=precision, **options).fit(model, DISTINCT)
    return model.weights()


def check_precision(ranks, precision, **options):
    """Every rank has the same batches, so stock Lightning on one device must give the same weights."""
    stock = {"accelerator": options.get("accelerator", "cpu"), "strategy": "auto"}
    with type(ranks)(1) as alone:
        (expected,) = alone.run(fit_in, precision, **stock)
    for result in ranks.run(fit_in, precision, **options):
        torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_each_precision_gives_the_result_of_one_process(ranks, transport, precision):
    check_precision(ranks(2), precision, devices=2, strategy={"transport": transport})


class Overflowing(Tiny):
    """In the second batch, the gradient of one row overflows on one rank."""

    def __init__(self, embed, culprit, where="table"):
        super().__init__(embed)
        self.culprit, self.where = culprit, where

    def loss(self, ids):
        with torch.autocast("cpu", enabled=False):
            return super().loss(ids)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch_idx == 1 and self.global_rank == self.culprit:
            value = self.embed(torch.tensor([4])) if self.where == "table" else self.head.bias * 1
            value.register_hook(lambda grad: grad + torch.inf)
            loss = loss + 0 * value.sum()
        return loss


def scaled(transport, culprit, form):
    plugin = MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", init_scale=64))
    words = shared(sparse=form != "dense")
    model = root = Overflowing(words, culprit if form != "placed" else None)
    placement = None
    if form == "placed":
        root = JointModule({"a": model, "b": Overflowing(words, 1, "head")}, loss_weights={"b": 0})
        placement = {"a": [0], "b": [1]}
    quiet_trainer(2, {"transport": transport, "placement": placement}, plugins=[plugin], gradient_clip_val=2).fit(
        root, IDS
    )
    assert plugin.scaler.get_scale() == 32
    return model.weights()


@pytest.mark.parametrize(("culprit", "form"), [(0, "lone"), (1, "lone"), (1, "dense"), (1, "placed")])
def test_an_overflow_in_one_shard_skips_the_step_everywhere(ranks, transport, culprit, form):
    model = Tiny(plain(sparse=False))
    optimizer = model.configure_optimizers()
    for batch in (IDS.batches[0], *IDS.batches[2:]):
        optimizer.zero_grad()
        model.loss(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2)
        optimizer.step()
    assert_same(ranks(2).run(scaled, transport, culprit, form), model.weights())


def without_a_last_loss(self, batch, batch_idx):
    with torch.autocast("cpu", enabled=False):
        return None if batch_idx % 2 else self.loss(batch)


def accumulated_and_scaled(transport):
    plugin = MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", init_scale=64))
    model = Tiny(training_step=without_a_last_loss)
    quiet_trainer(2, {"transport": transport}, plugins=[plugin], accumulate_grad_batches=2).fit(model, IDS)
    return model.weights()


def test_a_grad_scaler_applies_what_was_accumulated_before_a_batch_without_a_loss(ranks, transport):
    """Lightning's own strategies apply it too, but only if there is no GradScaler."""
    model = Tiny(plain())
    optimizer = model.configure_optimizers()
    for batch in IDS.batches[::2]:
        optimizer.zero_grad()
        (model.loss(batch) / 2).backward()
        optimizer.step()
    assert_same(ranks(2).run(accumulated_and_scaled, transport), model.weights())


def two_backwards(self, loss):
    (loss / 4).backward(retain_graph=True)
    (loss * 3 / 4).backward()


def checkpointed(reentrant):
    def step(self, batch, _):
        anchor = torch.zeros((), requires_grad=True)
        return checkpoint(lambda zero: self.loss(batch) + zero, anchor, use_reentrant=reentrant)

    return step


def fit_variant(transport, variant, make):
    hooks = {
        "two backwards": {"backward": two_backwards},
        "checkpointing": {"training_step": checkpointed(False)},
        "reentrant checkpointing": {"training_step": checkpointed(True)},
    }
    model = root = Tiny(make(), **hooks.get(variant, {}))
    if variant == "compiled":
        root = torch.compile(model, backend="aot_eager")
    elif variant == "compiled forward":
        model.loss = torch.compile(model.loss, backend="aot_eager")
    elif variant == "compiled member":
        root = JointModule(
            {"a": torch.compile(model, backend="aot_eager"), "b": Tiny(model.embed)}, loss_weights={"b": 0}
        )
    elif variant == "compiled joint":
        root = torch.compile(JointModule({"a": model, "b": Tiny(model.embed)}, loss_weights={"b": 0}), backend="eager")
    data = Loader(*IDS.batches[rank() :: 2])
    if variant == "workers":
        data = DataLoader(
            list(IDS.batches), None, num_workers=1, sampler=range(rank(), 4, 2), multiprocessing_context="fork"
        )
    quiet_trainer(2, {"transport": transport}, use_distributed_sampler=False).fit(root, data)
    torch.compiler.reset()
    return model.weights()


@pytest.mark.sweep
@pytest.mark.parametrize("make", [shared, plain])
@pytest.mark.parametrize(
    "variant",
    [
        *("two backwards", "checkpointing", "reentrant checkpointing", "workers"),
        *("compiled", "compiled forward", "compiled member", "compiled joint"),
    ],
)
def test_each_way_to_run_a_step_gives_the_result_of_one_process(ranks, transport, variant, make):
    assert_same(ranks(2).run(fit_variant, transport, variant, make), by_hand([IDS.batches[:2], IDS.batches[2:]]))


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.embed)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.embed, optimizer, lr=0.3)


class PruneHead(callbacks.ModelPruning):
    def filter_parameters_to_prune(self, parameters_to_prune=()):
        return [(module, name) for module, name in parameters_to_prune if getattr(module, name).shape == (1, 3)]


def prune_everything(strategy, lottery, epochs):
    pruning = callbacks.ModelPruning("l1_unstructured", amount=0.3, use_lottery_ticket_hypothesis=lottery)
    model = Tiny(plain(sparse=False))
    quiet_trainer(1 if strategy == "auto" else 2, strategy, callbacks=[pruning], max_epochs=epochs).fit(model, IDS)
    return model.weights()


@pytest.mark.parametrize(("lottery", "epochs"), [(False, 2), (True, 1)])
def test_a_sharded_table_is_pruned_as_a_whole(ranks, lottery, epochs):
    expected = ranks(1).run(prune_everything, "auto", lottery, epochs)[0]
    assert_same(ranks(2).run(prune_everything, {"shard": ["embed"]}, lottery, epochs), expected)
    assert (expected["embed"] == 0).sum() > 5


@needs_lightning_2_6
def test_each_round_of_the_lottery_resets_a_sharded_table_and_the_rest_to_their_first_values(ranks):
    """Plain torch is no reference here: the first reset makes the weight share memory with the callback's copy."""
    for weights in ranks(2).run(prune_everything, {"shard": ["embed"]}, True, 2):
        kept = weights["embed"] != 0
        assert 5 < kept.sum() < 25 and torch.equal(weights["embed"][kept], start()[kept])
        kept = weights["head"] != 0
        assert kept.any() and torch.equal(weights["head"][kept], Tiny().head.weight[kept])


def trainable_only(self):
    return torch.optim.Adagrad([p for p in self.parameters() if p.requires_grad], 0.1, initial_accumulator_value=0.1)


def thaw_by_hand(self):
    self.embed.requires_grad_(self.current_epoch == 1)


SETTINGS = {
    "fast_dev_run": lambda: {"fast_dev_run": 2},
    "max_steps": lambda: {"max_steps": 5},
    "min_epochs": lambda: {"min_epochs": 2, "callbacks": [callbacks.EarlyStopping("score", stopping_threshold=99)]},
    "limits": lambda: {"limit_train_batches": 0.5, "limit_val_batches": 1},
    "overfit_batches": lambda: {"overfit_batches": 2},
    "val_check_interval": lambda: {"val_check_interval": 3, "accumulate_grad_batches": 2},
    "check_val_every_n_epoch": lambda: {"check_val_every_n_epoch": 2, "reload_dataloaders_every_n_epochs": 1},
    "detect_anomaly": lambda: {"detect_anomaly": True, "deterministic": True, "inference_mode": False},
    "profiler": lambda: {"profiler": "simple"},
    "barebones": lambda: {"barebones": True},
    "accumulation_scheduler": lambda: {"callbacks": [callbacks.GradientAccumulationScheduler({1: 3})]},
    "finetuning": lambda: {"callbacks": [Thaw()]},
    "frozen_then_unfrozen": dict,
    "backbone": lambda: {"callbacks": [callbacks.BackboneFinetuning(1)]},
    "min_steps": lambda: {"min_steps": 6, "callbacks": [callbacks.EarlyStopping("score", stopping_threshold=99)]},
    "dataloader_iter": dict,
    "lambda": lambda: {
        "callbacks": [callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.print(end=""))]
    },
    "pruning": lambda: {"callbacks": [PruneHead("l1_unstructured", amount=0.3)]},
}


def fit_with(name, size):
    hooks = {
        "finetuning": {"configure_optimizers": trainable_only},
        "backbone": {"configure_optimizers": trainable_only},
        "dataloader_iter": {"training_step": lambda self, dataloader_iter: self.loss(next(dataloader_iter)[0])},
        "frozen_then_unfrozen": {"on_train_epoch_start": thaw_by_hand},
    }
    model = Scored(plain(), **hooks.get(name, {}))
    model.backbone = model.embed
    trainer = quiet_trainer(size, {} if size > 1 else "auto", **{"max_epochs": 3, **SETTINGS[name]()})
    try:
        trainer.fit(model, IDS, IDS)
    finally:
        torch.use_deterministic_algorithms(False)
    return {**model.weights(), "steps": torch.tensor(trainer.global_step)}


MARKS = {"finetuning": needs_lazy_adagrad, "backbone": needs_lazy_adagrad}


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in SETTINGS])
def test_a_setting_of_the_trainer_does_what_it_does_in_one_process(ranks, name):
    assert_same(ranks(2).run(fit_with, name, 2), ranks(1).run(fit_with, name, 1)[0])


def fit_by_the_clock(**options):
    """Only rank 0's clock moves: by an hour, in the second batch."""
    now = [0.0]

    def tick(self, batch, batch_idx):
        now[0] += 3600 * (rank() == 0 and self.global_step == 1)

    model = Scored(on_train_batch_start=tick, on_validation_start=lambda self: self.seen.append(self.global_step))
    with patched(time, monotonic=lambda real=time.monotonic: real() + now[0]):
        quiet_trainer(2, num_sanity_val_steps=0, **options).fit(model, IDS, IDS)
    return model.weights(), model.seen


def test_max_time_stops_every_rank_after_the_same_batch(ranks):
    results = ranks(2).run(fit_by_the_clock, max_time=timedelta(minutes=30))
    assert_same([weights for weights, _ in results], same_everywhere(1, IDS.batches[:2]))


@needs_lightning_2_6
def test_validation_by_time_starts_on_every_rank_after_the_same_batch(ranks):
    for weights, validated in ranks(2).run(fit_by_the_clock, val_check_interval=timedelta(minutes=30)):
        assert_same([weights], same_everywhere())
        assert validated == [2]


def spike_on_one_rank(folder):
    def step(self, batch, batch_idx):
        return self.loss(batch) + 1000 * (rank() == 1 and batch_idx == 3)

    detector = callbacks.SpikeDetection(window=2, atol=100, exclude_batches_path=folder / "skip.json")
    quiet_trainer(2, callbacks=[detector]).fit(Tiny(training_step=step), IDS)


def test_a_spike_on_one_rank_stops_all(ranks, tmp_path):
    ranks(2).fails(TrainingSpikeException, "in batch 3", spike_on_one_rank, tmp_path)


def fit_lbfgs(size):
    model = Tiny(
        plain(sparse=False),
        configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters(), 0.1, 3, line_search_fn="strong_wolfe"),
    )
    batches = IDS.batches[rank()] if size > 1 else torch.cat(IDS.batches[:2])
    quiet_trainer(size, {} if size > 1 else "auto", precision="64-true").fit(model, Loader(batches))
    return model.weights()


def test_lbfgs_works_where_no_table_is_sharded(ranks):
    assert_same(ranks(2).run(fit_lbfgs, 2), ranks(1).run(fit_lbfgs, 1)[0])


def find_rate(size, folder):
    model = Tiny(plain(), configure_optimizers=lambda self: torch.optim.Adagrad(self.parameters(), self.lr, eps=1e-3))
    model.lr = 0.1
    trainer = quiet_trainer(size, {} if size > 1 else "auto", default_root_dir=folder, max_epochs=9)
    losses = Tuner(trainer).lr_find(model, IDS, min_lr=1e-3, num_training=20).results["loss"]
    trainer.fit(model, IDS)
    return {"losses": torch.tensor(losses), "lr": torch.tensor(model.lr), **model.weights()}


def scale_batch_size(folder):
    model = Tiny(train_dataloader=lambda self: DataLoader(torch.arange(10), self.batch_size))
    model.batch_size = 2
    Tuner(quiet_trainer(2, default_root_dir=folder)).scale_batch_size(model)


def test_the_tuner_finds_the_rate_of_one_process_and_refuses_to_scale_the_batch(ranks, tmp_path):
    assert_same(ranks(2).run(find_rate, 2, tmp_path), ranks(1).run(find_rate, 1, tmp_path)[0])
    ranks(2).fails(ValueError, "not supported with distributed", scale_batch_size, tmp_path)


def average(kind, shard):
    callback = callbacks.StochasticWeightAveraging(0.1, 1) if kind == "swa" else callbacks.WeightAveraging()
    model = Tiny(plain())
    quiet_trainer(
        1 if shard == "stock" else 2,
        "auto" if shard == "stock" else {"shard": shard},
        callbacks=[callback],
        max_epochs=3,
    ).fit(model, IDS)
    return model.weights()


@pytest.mark.parametrize("kind", ["swa", pytest.param("ema", marks=needs_lightning_2_6)])
def test_replicated_tables_are_averaged_as_in_one_process(ranks, kind):
    assert_same(ranks(2).run(average, kind, []), ranks(1).run(average, kind, "stock")[0])


class Writer(callbacks.BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.written = list(itertools.chain(*batch_indices[0])), torch.cat(predictions)


def observe(transport, folder):
    words = SharedEmbedding(1000, 3)
    models = {"a": Scored(words), "b": Scored(words)}
    models["a"].save_hyperparameters({"rate": 0.1})
    joint, writer = JointModule(models), Writer("epoch")
    watchers = [
        callbacks.DeviceStatsMonitor(True),
        callbacks.ThroughputMonitor(lambda batch: 2),
        callbacks.LearningRateMonitor(None, True),
        writer,
    ]
    loggers = [CSVLogger(folder, "csv", 0), TensorBoardLogger(folder, "board", 0)]
    options = {"enable_progress_bar": True, "enable_model_summary": True, "log_every_n_steps": 1}
    trainer = quiet_trainer(2, {"transport": transport}, callbacks=watchers, logger=loggers, **options)
    trainer.fit(joint, IDS, IDS)
    trainer.predict(joint, {"a": DataLoader(torch.arange(5), batch_size=2)})
    indices, predictions = writer.written
    torch.testing.assert_close(predictions, models["a"](torch.arange(5)).detach()[indices])
    return ModelSummary(joint).total_parameters, indices


def test_loggers_monitors_the_summary_and_the_prediction_writer_see_all_models(ranks, transport, tmp_path):
    assert ranks(2).run(observe, transport, tmp_path) == [(3008, [0, 2, 4]), (3008, [1, 3])]
    with open(tmp_path / "csv/version_0/metrics.csv") as file:
        assert {"a/score", "b/score", "lr-SGD", "train/samples"} <= set(next(csv.reader(file)))
    assert "a/rate: 0.1" in (tmp_path / "board/version_0/hparams.yaml").read_text()


def summarize_with_an_example(transport):
    model = Tiny()
    model.example_input_array = IDS.batches[0]
    quiet_trainer(2, {"transport": transport}, enable_model_summary=True).fit(model, IDS)
    return model.weights()


def test_the_summary_may_run_an_example_on_rank_zero_alone(ranks, transport):
    assert_same(ranks(2).run(summarize_with_an_example, transport), same_everywhere())


def save_through(plugin, folder):
    often = timedelta(microseconds=1)
    saver = callbacks.ModelCheckpoint(folder, "model", train_time_interval=often, enable_version_counter=False)
    model = Tiny(on_train_batch_start=lambda *_: time.sleep(0.001))
    quiet_trainer(2, plugins=[plugin()], callbacks=[saver], enable_checkpointing=True).fit(model, IDS)


@pytest.mark.parametrize("plugin", [TorchCheckpointIO, AsyncCheckpointIO])
def test_checkpoint_plugins_get_whole_tables(ranks, plugin, tmp_path):
    ranks(2).run(save_through, plugin, tmp_path)
    saved = torch.load(tmp_path / "model.ckpt")["state_dict"]["embed.weight"]
    torch.testing.assert_close(saved, same_everywhere()["embed"])


def collectives():
    def step(self, batch, _):
        strategy, mine = self.trainer.strategy, torch.tensor(self.global_rank + 1.0, requires_grad=True)
        (self.all_gather(mine, sync_grads=True) * torch.tensor([1, 10])).sum().backward()
        operations = "sum", "mean", "max", torch.distributed.ReduceOp.MIN
        self.seen = [
            float(mine.grad),
            *(float(strategy.reduce(mine.detach().clone(), reduce_op=op)) for op in operations),
        ]
        self.seen += [strategy.broadcast(self.global_rank, 1), strategy.reduce_boolean_decision(self.global_rank == 0)]

    model = Tiny(training_step=step)
    quiet_trainer(2).fit(model, Loader(0))
    return model.seen


def test_the_strategys_collectives_span_all_ranks(ranks):
    assert ranks(2).run(collectives) == [[grad, 3, 1.5, 2, 1, 1, False] for grad in (2, 20)]


def backward_of_a_gather():
    """The gradient, and the largest allocation of backward as a multiple of what was gathered."""

    def step(self, batch, _):
        mine = torch.ones(100_000, requires_grad=True)
        gathered = self.all_gather(mine, sync_grads=True)
        upstream = torch.arange(4.0)[:, None].expand_as(gathered) + self.global_rank
        with torch.profiler.profile(profile_memory=True) as profile:
            gathered.backward(upstream)
        largest = max(event.self_cpu_memory_usage for event in profile.events())
        self.seen = mine.grad.unique().tolist(), largest / gathered.nbytes

    model = Tiny(training_step=step)
    quiet_trainer(4).fit(model, Loader(0))
    return model.seen


def test_the_gradient_of_a_gather_needs_no_more_room_than_its_result(ranks):
    assert ranks(4).run(backward_of_a_gather) == [([6 + 4 * number], 1) for number in range(4)]


class Lazy(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(1)

    def test_step(self, batch, _):
        return self.layer(batch)


def test_lazy_modules_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match="Run one batch"):
        quiet_trainer().test(Lazy(), IDS)


class Counting(torch.optim.Optimizer):
    """Keeps its step count in the parameter group, as some fused optimizers do."""

    def __init__(self, params):
        super().__init__(params, {"count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                parameter -= 0.1 * parameter.grad / group["count"]


def thaw_beside_a_tables_optimizer():
    class ThawHead(Thaw):
        def freeze_before_training(self, module):
            self.freeze(module.head)

        def finetune_function(self, module, epoch, optimizer):
            self.unfreeze_and_add_param_group(module.head, optimizer, lr=0.3)

    def configure(self):
        self.unused = nn.Parameter(torch.zeros(1))
        return torch.optim.SGD([self.unused])

    hooks = {
        "configure_optimizers": configure,
        "on_before_optimizer_step": lambda self, given: self.seen.append(type(given)),
    }
    model = Tiny(shared(sparse=False, optimizer=Counting), **hooks)
    quiet_trainer(2, callbacks=[ThawHead()]).fit(model, IDS)
    assert set(model.seen) == {torch.optim.SGD}
    return model.weights()


def test_a_tables_own_optimizer_steps_the_table_and_nothing_else(ranks):
    model = Tiny(plain(sparse=False))
    optimizers = Counting(model.embed.parameters()), torch.optim.SGD(model.head.parameters(), lr=0.3)
    for batch in IDS:
        model.zero_grad()
        model.loss(batch).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_same(ranks(2).run(thaw_beside_a_tables_optimizer), model.weights())


def reduce_with_a_rank_too_many():
    model = Tiny(on_train_start=lambda self: self.trainer.strategy.reduce(torch.ones(()), group=(0, 1)))
    quiet_trainer(3, {"transport": "collective"}).fit(model, IDS)


def test_a_rank_that_joins_a_meeting_of_others_is_out_of_step(ranks):
    ranks(3).fails(RuntimeError, "out of step", reduce_with_a_rank_too_many, seconds=20)
