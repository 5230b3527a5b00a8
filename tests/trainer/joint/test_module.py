"""Unmodified models inside a JointModule."""

import csv
import warnings
from functools import partial

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader

from lightning_sharedemb import JointModule, SharedEmbedding
from tests.support.models import IDS, Scored, Tiny, plain, rank, shared, start, whole
from tests.support.scenario import Loader, assert_same, quiet_trainer

PLACEMENTS = [None, {"a": [0], "b": [1, 2]}, {"a": [1, 2], "b": [0, 1]}]
HOOKS = [name for name in vars(L.pytorch.core.hooks.ModelHooks) if name.startswith("on_")] + [
    *("setup", "teardown", "configure_model", "backward", "optimizer_step", "optimizer_zero_grad"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    "configure_gradient_clipping",
]


def pair(cls=Tiny, a=(), b=(), table=shared, **options):
    words = table()
    return JointModule({"a": cls(words, **dict(a)), "b": cls(words, **dict(b))}, **options)


def recording(name):
    def hook(self, *args, **kwargs):
        self.seen.append(name)
        return getattr(L.LightningModule, name)(self, *args, **kwargs)

    def with_loader(self, *args, dataloader_idx=0):
        return hook(self, *args)

    return with_loader if "_batch_" in name and name.endswith(("start", "end")) else hook


def hooks_seen(joint):
    hooks = {name: recording(name) for name in HOOKS}
    root = pair(Scored, hooks) if joint else Scored(**hooks)
    trainer = quiet_trainer(strategy={} if joint else "auto", accumulate_grad_batches=2)
    trainer.fit(root, IDS, IDS)
    trainer.test(root, IDS, verbose=False)
    trainer.predict(root, IDS)
    return (root["a"] if joint else root).seen


def test_a_model_gets_the_hooks_that_it_would_get_alone(ranks):
    alone, joint = (ranks(1).run(hooks_seen, joint)[0] for joint in (False, True))
    assert sorted(joint) == sorted(alone) and set(alone) == set(HOOKS)
    in_order = lambda seen: [name for name in seen if name != "optimizer_step"]  # noqa: E731  (its closure has run)
    assert in_order(joint) == in_order(alone)


class Logging(Tiny):
    def __init__(self, embed, offset):
        super().__init__(embed)
        self.offset, self.total, self.trained = offset, torchmetrics.SumMetric(), torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        self.trained(len(batch))
        self.log("size", self.trained, on_step=False, on_epoch=True)
        self.log("loss", float(self.offset + self.global_rank), sync_dist=True, prog_bar=True)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.total.update(batch.sum())
        self.log("total", self.total)
        self.log("worse", float(self.offset + self.current_epoch + self.global_rank))

    def on_validation_epoch_end(self):
        self.seen = self.all_gather(self.global_rank).tolist()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "worse"}}

    def configure_callbacks(self):
        return [EarlyStopping("worse", patience=2)] if self.offset else []

    def train_dataloader(self):
        return DataLoader(torch.arange(12) % 10, batch_size=2)

    def val_dataloader(self):
        return DataLoader(torch.arange(6) + (self.offset > 0), batch_size=2)


def fit_logging(transport, placement, folder):
    words = shared()
    joint = JointModule({"a": Logging(words, 0), "b": Logging(words, 100)})
    saver = ModelCheckpoint(folder, "{b/worse:.0f}", monitor="b/worse", auto_insert_metric_name=False)
    trainer = quiet_trainer(
        3,
        {"transport": transport, "placement": placement},
        max_epochs=9,
        callbacks=[saver, LearningRateMonitor()],
        logger=CSVLogger(folder, version=0),
        log_every_n_steps=1,
        enable_checkpointing=True,
        enable_progress_bar=True,
    )
    trainer.fit(joint)
    values = {key: float(value) for key, value in trainer.callback_metrics.items()}
    bar, rates = dict(trainer.progress_bar_metrics), [o.param_groups[0]["lr"] for o in trainer.optimizers]
    results = trainer.validate(joint, ckpt_path="best", verbose=False)
    return values, bar, rates, trainer.global_step, saver.best_model_path, joint["b"].seen, results


@pytest.mark.sweep
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_each_models_logs_metrics_and_monitors_span_its_own_ranks(ranks, transport, placement, tmp_path):
    groups = placement or dict.fromkeys("ab", (0, 1, 2))
    losses = {f"{n}/loss": offset + sum(groups[n]) / len(groups[n]) for n, offset in (("a", 0), ("b", 100))}
    steps = 6 // min(map(len, groups.values()))
    for number, result in enumerate(ranks(3).run(fit_logging, transport, placement, tmp_path)):
        values, bar, rates, global_step, best, gathered, results = result
        assert bar == losses and values.items() >= {**losses, "a/total": 15, "b/total": 21}.items()
        assert values["b/size"] == steps * 2 * len(groups["b"])
        assert global_step == 3 * steps and rates == pytest.approx([0.001, 0.001])
        assert best == str(tmp_path / f"{100 + sum(groups['b']) / len(groups['b']):.0f}.ckpt")
        assert gathered == (list(groups["b"]) if number in groups["b"] else [])
        assert len(results) == 1 and results[0].keys() == {"a/total", "b/total", "a/worse", "b/worse"}
    with open(tmp_path / "lightning_logs/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert sum(bool(row["b/loss"]) for row in rows) == 3 * steps
    assert [float(row["b/total"]) for row in rows if row["b/total"]] == [21] * 4
    assert {"lr-SGD", "lr-SGD-1", "a/size", "b/size"} <= rows[0].keys()


def note_batch(self, batch, batch_idx, dataloader_idx=None):
    self.seen.append((self.trainer.state.stage.value, int(batch[0]), batch_idx, dataloader_idx))
    self.log("first", float(batch[0]), batch_size=1)
    return self.loss(batch)


class Module(L.LightningDataModule):
    def __init__(self, train, val):
        super().__init__()
        self.train, self.val = train, val

    def train_dataloader(self):
        return self.train

    def val_dataloader(self):
        return self.val


def feed(form):
    hooks = {"training_step": note_batch, "validation_step": note_batch}
    joint, short = pair(a=hooks, b=hooks), Loader(*IDS.batches[2:])
    train, val = {"b": short, "a": IDS}, {"b": [short, IDS], "a": short}
    if form == "combined":
        train, val = CombinedLoader(train, "max_size_cycle"), CombinedLoader(val, "max_size_cycle")
    trainer = quiet_trainer(2, num_sanity_val_steps=0)
    trainer.fit(joint, *([Module(train, val)] if form == "module" else [train, val]))
    predicted = trainer.predict(joint, {"a": IDS, "b": short}), trainer.predict(joint, short)
    shapes = [len(outputs) for outputs in predicted[0]], [list(outputs) for outputs in predicted[1]]
    return joint["a"].seen, joint["b"].seen, shapes


@pytest.mark.parametrize("form", ["dict", "combined", "module"])
def test_each_loader_of_a_joint_module_feeds_its_model(ranks, form):
    for a, b, shapes in ranks(2).run(feed, form):
        train = lambda *firsts: [("train", first, index, None) for index, first in enumerate(firsts)]  # noqa: E731
        val = lambda loader, *firsts: [("validate", first, n, loader) for n, first in enumerate(firsts)]  # noqa: E731
        assert a == train(0, 2, 9, 5) + val(None, 9, 5)
        assert b == train(9, 5, 9, 5) + val(0, 9, 5) + val(1, 0, 2, 9, 5)
        assert shapes == ([4, 2], [["a", "b"]] * 2)


def several_loaders():
    hooks = {"validation_step": note_batch}
    return quiet_trainer(2).validate(
        pair(a=hooks, b=hooks), {"a": IDS, "b": [IDS, Loader(IDS.batches[2])]}, verbose=False
    )


def test_a_models_loaders_are_numbered_among_its_own(ranks):
    expected = [{"a/first": 4, "b/first/dataloader_idx_0": 4, "b/first/dataloader_idx_1": 9}]
    assert ranks(2).run(several_loaders) == [expected] * 2


class Watching(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen.append((type(module).__name__, list(outputs), batch.tolist(), len(trainer.optimizers)))
        self.log("watched", 1.0)

    def state_dict(self):
        return {"batches": len(self.seen)}


def watch(placement, path):
    watcher, saver = Watching(), ModelCheckpoint(path.parent, "{epoch}-{watched:.0f}", monitor="watched")
    joint = pair(b={"configure_callbacks": lambda self: [watcher, saver]})
    trainer = quiet_trainer(3, {"placement": placement})
    trainer.fit(joint, {"a": IDS, "b": Loader(IDS.batches[1])})
    return watcher.seen, saver.best_model_path


@pytest.mark.parametrize("placement", PLACEMENTS[:2])
def test_a_models_callbacks_see_that_model(ranks, placement, tmp_path):
    for number, (seen, path) in enumerate(ranks(3).run(watch, placement, tmp_path / "x")):
        assert seen == [("Tiny", ["loss"], [2, 3, 0, 0], 1)] * (0 if placement and number == 0 else 4)
        assert path == str(tmp_path / "epoch=0-watched=1.ckpt")
    assert torch.load(path)["callbacks"]["b/Watching"] == {"batches": 4}


def test_share_rebinds_every_alias():
    a, b = Tiny(plain()), Tiny(nn.Embedding(10, 3, sparse=True))
    b.alias, b.bag, b.out = b.embed, nn.EmbeddingBag(10, 3), nn.Linear(3, 10)
    b.bag.weight = b.out.weight = b.embed.weight
    joint = JointModule({"a": a, "b": b}, share=[("a.embed", "b.embed")])
    assert joint["b"].embed is b.alias is a.embed
    assert b.bag.weight is b.out.weight is a.embed.weight and torch.equal(a.embed.weight, start())
    assert {"a.embed.weight", "b.head.bias"} <= joint.state_dict().keys()


def fit_shared(how):
    def build(self):
        self.late = SharedEmbedding(10, 3) if not hasattr(self, "late") else self.late
        self.embed = self.late

    joint = pair()
    if how == "share":
        joint = JointModule({"a": Tiny(), "b": Tiny(nn.Embedding(10, 3, sparse=True))}, share=[("a.embed", "b.embed")])
    elif how == "late":
        joint = JointModule({"a": Tiny(), "b": Tiny(configure_model=build)}, share=[("a.embed", "b.late")])
    quiet_trainer(2).fit(joint, IDS)
    return {**joint["a"].weights(), "other": joint["b"](IDS.batches[0]).detach()}


@pytest.mark.parametrize("how", ["share", "late"])
def test_share_trains_as_one_table(ranks, how):
    assert_same(ranks(2).run(fit_shared, how), ranks(2).run(fit_shared, "built")[0])


def warned(rate):
    joint = pair(b={"configure_optimizers": lambda self: torch.optim.SGD(self.parameters(), lr=rate)})
    trainer = quiet_trainer()
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.fit(joint, IDS)
    held = [any(p is joint["a"].embed.weight for p in o.param_groups[0]["params"]) for o in trainer.optimizers]
    return held, [str(each.message) for each in caught if "stepped once" in str(each.message)]


def test_a_table_leaves_other_optimizers_with_a_warning_if_they_differ(ranks):
    assert ranks(1).run(warned, 0.1) == [([True, False], [])]
    ((held, (message,)),) = ranks(1).run(warned, 0.2)
    assert held == [True, False] and "lr=0.1" in message and "lr=0.2" in message


def warm_up(self, epoch, batch_idx, optimizer, optimizer_closure):
    optimizer.param_groups[0]["lr"] = 0.02 * (batch_idx + 1)
    optimizer.step(closure=optimizer_closure)
    optimizer.param_groups[0]["lr"] = 99.0


def clip_own(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
    self.clip_gradients(optimizer, 0.7, "norm")


def fit_hooked(transport, placement):
    adagrad = {"configure_optimizers": lambda self: torch.optim.Adagrad(self.parameters())}
    joint = pair(a={"optimizer_step": warm_up, "configure_gradient_clipping": clip_own}, b=adagrad)
    trainer = quiet_trainer(3, {"transport": transport, "placement": placement})
    trainer.fit(joint, IDS)
    idle = placement and rank() not in placement["b"]
    assert (joint["b"].head.weight.grad is None) == (not trainer.optimizers[1].state) == bool(idle)
    return joint["a"].weights()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_what_the_owners_hooks_do_reaches_every_shard(ranks, transport, placement):
    a, b = pair(table=partial(plain, sparse=False)).models.values()
    optimizers = torch.optim.SGD(a.parameters()), torch.optim.Adagrad(b.head.parameters())
    for index, batch in enumerate(IDS):
        (a.loss(batch) + b.loss(batch)).backward()
        nn.utils.clip_grad_norm_(a.parameters(), 0.7)
        optimizers[0].param_groups[0]["lr"] = 0.02 * (index + 1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(ranks(3).run(fit_hooked, transport, placement), a.weights())


class Manual(Tiny):
    def __init__(self, embed, rate=0.1):
        super().__init__(embed)
        self.automatic_optimization, self.rate = False, rate

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        with optimizer.toggle_model():
            self.zero_grad()
            for part in (batch + self.global_rank).remainder(10).chunk(2):
                self.manual_backward(self.loss(part))
        optimizer.step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.rate)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def table_optimizer(parameters):
    optimizer = torch.optim.Adagrad(parameters, lr=0.2, initial_accumulator_value=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def fit_manual(transport, count):
    words = shared(optimizer=table_optimizer)
    models = {"a": Manual(words), "b": Manual(words, 0.05)}
    trainer = quiet_trainer(2, {"transport": transport})
    trainer.fit(JointModule(models, loss_weights={"b": 0.5}) if count > 1 else models["a"], IDS)
    assert trainer.global_step == len(IDS)
    return models["a"].weights()


@pytest.mark.parametrize("count", [1, 2])
def test_under_manual_optimization_a_tables_own_optimizer_steps_after_each_batch(ranks, transport, count):
    words = plain()
    models, own = [Tiny(words), Tiny(words)][:count], table_optimizer(words.parameters())
    for index, batch in enumerate(IDS):
        for model, rate, weight in zip(models, (0.1, 0.05), (1, 0.5)):
            model.head.zero_grad()
            for part in [part for number in range(2) for part in (batch + number).remainder(10).chunk(2)]:
                (model.loss(part) * weight / 2).backward()
            torch.optim.SGD(model.head.parameters(), lr=rate * 0.9**index).step()
        own["optimizer"].step()
        own["optimizer"].zero_grad()
        own["lr_scheduler"]["scheduler"].step()
    assert_same(ranks(2).run(fit_manual, transport, count), models[0].weights())


def adversarial(strategy):
    def step(self, batch, _):
        first, second = self.optimizers()
        self.manual_backward(self.loss(batch.flip(0)[:1]))
        first.zero_grad(set_to_none=False)  # discards what has been exchanged
        second.zero_grad()
        self.loss(batch[:1]).backward()
        first.zero_grad()  # discards what has not
        self.loss(batch).backward()
        first.optimizer.step()
        self.toggle_optimizer(second)
        self.manual_backward(self.loss(batch[1:]))
        second.step()
        self.untoggle_optimizer(second)

    def two(self):
        return torch.optim.SGD(self.parameters(), lr=0.1), torch.optim.SGD(self.embed.parameters(), 0.05, momentum=0.5)

    model = Tiny(plain(), training_step=step, configure_optimizers=two)
    model.automatic_optimization = False
    quiet_trainer(1 if strategy == "auto" else 2, strategy).fit(model, IDS)
    return model.weights()


def test_a_lone_manual_model_does_what_it_does_in_one_process(ranks, transport):
    assert_same(ranks(2).run(adversarial, {"transport": transport}), ranks(1).run(adversarial, "auto")[0])


class Saving(Tiny):
    def __init__(self, words, width=3):
        super().__init__(words)
        self.save_hyperparameters()


def test_save_hyperparameters_never_stores_a_table():
    assert Saving(SharedEmbedding(10**12, 3)).hparams == {"width": 3}
    assert Saving(shared()).hparams_initial == {"width": 3}


@pytest.mark.parametrize(
    ("error", "match", "make"),
    [
        (ValueError, "two or more", lambda: JointModule({"a": Tiny()})),
        (TypeError, "LightningModule", lambda: JointModule({"a": Tiny(), "b": nn.Linear(1, 1)})),
        (ValueError, "'train' cannot name", lambda: JointModule({"train": Tiny(), "b": Tiny()})),
        (ValueError, "'a.b' cannot name", lambda: JointModule({"a.b": Tiny(), "b": Tiny()})),
        (ValueError, r"unknown model 'c'.*\['a', 'b'\]", lambda: pair(turns=["a", "c"])),
        (ValueError, "unknown model 'c'", lambda: pair(loss_weights={"c": 1})),
        (ValueError, "groups of paths", lambda: pair(share=("a.embed", "b.embed"))),
        (ValueError, "'b.words'.*'b.embed'", lambda: pair(share=[("a.embed", "b.words")])),
        (ValueError, "one kind", lambda: JointModule({"a": Tiny(), "b": Manual(shared())})),
        (KeyError, "no model 'c'", lambda: pair()["c"]),
        (ValueError, "SharedEmbeddingStrategy", lambda: quiet_trainer(strategy="auto").fit(pair(), IDS)),
        (
            ValueError,
            r"\(10, 3\).*\(11, 3\)",
            lambda: JointModule({"a": Tiny(), "b": Tiny(SharedEmbedding(11, 3))}, share=[("a.embed", "b.embed")]),
        ),
    ],
)
def test_a_joint_module_refuses_bad_arguments_with_the_remedy(error, match, make):
    with pytest.raises(error, match=match):
        make()


def test_an_optimizer_set_on_the_joint_module_is_refused():
    joint = pair()
    joint.configure_optimizers = lambda: torch.optim.SGD(joint.parameters())  # as LightningCLI's --optimizer does
    with pytest.raises(ValueError, match="its models' optimizers"):
        quiet_trainer().fit(joint, IDS)


def refused(what):
    words, strategy, loaders = shared(), {}, IDS
    models = {"a": Tiny(words), "b": Tiny(words)}
    if what in ("manual", "manual placed"):
        models = {"a": Manual(words), "b": Manual(words)}
        strategy = {"placement": {"a": [0], "b": [1]}} if "placed" in what else {}
    elif what == "loader":
        loaders = {"a": IDS, "c": IDS}
    elif what == "iterator":
        models["b"].training_step = lambda dataloader_iter: None
    elif what == "shard":
        strategy = {"shard": ["a.words"]}
    elif what == "closure":
        models["b"].configure_optimizers = lambda: torch.optim.LBFGS(models["b"].head.parameters())
    else:
        words.sparse = what.endswith("sparse")
        models["a"].configure_optimizers = lambda: getattr(torch.optim, what.split()[0])([words.weight])
    try:
        quiet_trainer(2, strategy).fit(JointModule(models), loaders)
    finally:
        assert torch.equal(whole(words), start())


@pytest.mark.parametrize(
    ("what", "fragments"),
    [
        ("manual", ["'a.embed.weight'", "`optimizer=`"]),
        ("manual placed", ["placement needs automatic"]),
        ("iterator", ["b.training_step", "must take a batch"]),
        ("loader", ["unknown model 'c'", "['a', 'b']"]),
        ("shard", ["'a.words'", "'a.embed'"]),
        ("closure", ["LBFGS", "closure"]),
        *((name, [name.split()[0], "elementwise", "`optimizer=`"]) for name in ("LBFGS", "Adafactor", "Muon")),
        ("LBFGS sparse", ["LBFGS", "elementwise"]),
        ("RMSprop sparse", ["RMSprop", "sparse=False"]),
        ("SparseAdam", ["SparseAdam", "dense table"]),
    ],
)
def test_refusals_reach_every_rank_and_leave_the_table_unchanged(ranks, what, fragments):
    ranks(2).fails(ValueError, fragments, refused, what)


def log_between_batches():
    hooks = {"on_validation_epoch_end": lambda self: self.log("end", float(self.trainer.num_val_batches[0]))}
    joint = pair(Scored, hooks, hooks)
    return quiet_trainer(2).validate(joint, {"a": Loader(IDS.batches[0]), "b": [IDS, IDS]}, verbose=False)[0]


def test_logs_between_batches_have_no_loader_number(ranks):
    assert ranks(2).run(log_between_batches)[0].items() >= {"a/end": 1, "b/end": 4}.items()


def log_in_another_order():
    def step(value):
        return lambda self, batch, _: (
            self.log("v", value, on_step=False, on_epoch=True, sync_dist=True),
            self.loss(batch),
        )[1]

    trainer = quiet_trainer(2)
    late = Loader(None if rank() else IDS.batches[0], *IDS.batches[1:])
    trainer.fit(pair(a={"training_step": step(1.0)}, b={"training_step": step(100.0)}), {"a": late, "b": IDS})
    return {key: float(value) for key, value in trainer.callback_metrics.items()}


def test_ranks_that_log_in_different_orders_do_not_mix_values(ranks):
    assert ranks(2).run(log_in_another_order) == [{"a/v": 1, "b/v": 100}] * 2


def change_the_batch():
    def start_batch(self, batch, _):
        batch["ids"].add_(1)

    def step(self, batch, _):
        self.seen.append(batch.pop("ids").tolist())

    hooks = {"on_train_batch_start": start_batch, "training_step": step}
    quiet_trainer().fit(joint := pair(a=hooks, b=hooks), Loader({"ids": torch.tensor([0, 1])}))
    return [model.seen for model in joint.models.values()]


def test_models_on_one_loader_do_not_see_each_others_changes(ranks):
    assert ranks(1).run(change_the_batch) == [[[[1, 2]]] * 2]


def schedule_with_turns():
    def configure(self):
        self.seen = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer := torch.optim.SGD(self.parameters(), 1e-3), 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "frequency": 2}]

    hooks = {"configure_optimizers": configure}
    joint, trainer = pair(a=hooks, b=hooks, turns=["a", "b", "b"]), quiet_trainer(max_epochs=3)
    trainer.fit(joint, IDS)
    return [model.seen for model in joint.models.values()], [
        c.scheduler.last_epoch for c in trainer.lr_scheduler_configs
    ]


def test_with_turns_a_schedule_counts_the_models_own_steps(ranks):
    assert ranks(1).run(schedule_with_turns) == [([12, 24], [6, 12])]


def manual_without_a_batch(lone):
    words = shared(optimizer=table_optimizer)
    data = {name: Loader(None if rank() == number else IDS.batches[0]) for number, name in enumerate("ab")}
    root = Manual(words) if lone else JointModule({"a": Manual(words), "b": Manual(words)})
    quiet_trainer(2).fit(root, data["a"] if lone else data)


def test_manual_optimization_needs_a_batch_on_all_ranks_or_none(ranks):
    for lone in (True, False):
        ranks(2).fails(ValueError, "on all ranks or on none", manual_without_a_batch, lone)
