"""A checkpoint that is saved after an error resumes to the unbroken run's result, or the older file stays."""

import os
import signal
import tempfile
import threading
import time
import warnings
from functools import partial

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_sharedemb import JointModule
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.ranks import lifeline
from lightning_sharedemb.weight.views import writing
from tests.support.interrupted import (
    Job,
    Rescuing,
    Resumable,
    Scheduled,
    averaging,
    check_file,
    fit,
    trainer_for,
    unbroken,
)
from tests.support.models import IDS, Scored, Tiny, shared
from tests.support.ranks import Ranks
from tests.support.scenario import assert_same, code_paths, quiet_trainer
from tests.support.versions import needs_lightning_2_6

OLDER = b"an older checkpoint"


def strike(how, trainer, step):
    """On the last rank, the first time that it is called after so many steps."""
    if trainer.global_step == step and trainer.global_rank == trainer.world_size - 1 and not trainer.interrupted:
        if how == "error":
            raise ZeroDivisionError("struck")
        os.kill(os.getpid(), signal.SIGINT)


class Older(L.Callback):
    """Puts a file at the target, too late for Lightning to resume from it."""

    def __init__(self, path):
        self.path = path

    def setup(self, trainer, module, stage):
        self.path.write_bytes(OLDER)


def fit_until_struck(folder, job, size, hook, step, how):
    """Returns the warnings, and the weights in memory. A callback's hook comes before that of the average."""

    def in_scheduler(self, scheduler, metric):
        strike(how, self.trainer, step)
        scheduler.step()

    def in_second_batch(self, loss):
        if self.trainer.fit_loop.batch_idx % 2:
            strike(how, self.trainer, step)

    hooks, before = {}, []
    if hook in ("scheduler", "second batch"):
        hooks = {"lr_scheduler_step": in_scheduler} if hook == "scheduler" else {"on_before_backward": in_second_batch}
    else:
        before = [LambdaCallback(**{hook: lambda trainer, *_: strike(how, trainer, step)})]
    before.append(Older(folder / "rescue.ckpt"))
    model = Scheduled(job, shared(), **hooks)
    trainer = trainer_for(job, size, {}, before, [Rescuing(folder, "rescue")])
    with warnings.catch_warnings(record=True) as found, pytest.raises((ZeroDivisionError, SystemExit)):
        warnings.simplefilter("always")
        fit(trainer, model)
    return [str(each.message) for each in found if "No checkpoint was saved" in str(each.message)], model.weights()


def ema(*case):
    return pytest.param(*case, marks=needs_lightning_2_6)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("job", "hook", "step", "how"),
    [
        (Job(), "on_before_backward", 2, "error"),
        (Job(accumulate=2), "second batch", 1, "error"),
        (Job(accumulate=2), "second batch", 2, "error"),
        (Job(validates=False), "on_train_batch_end", 4, "error"),
        (Job(), "on_train_batch_end", 4, "error"),
        (Job(), "on_train_epoch_start", 4, "error"),
        (Job(), "scheduler", 3, "signal"),
        (Job(is_manual=True), "scheduler", 3, "signal"),
        (Job("swa"), "on_before_backward", 6, "error"),
        ema(Job("ema"), "on_train_batch_end", 3, "signal"),
        ema(Job("ema"), "on_validation_batch_start", 4, "signal"),
        ema(Job("ema"), "on_validation_epoch_start", 8, "error"),
        ema(Job("ema"), "on_validation_epoch_end", 4, "error"),
    ],
    ids=str,
)
def test_a_rescue_resumes_to_the_unbroken_result(ranks, job, hook, step, how, tmp_path):
    results = ranks(2).run(fit_until_struck, tmp_path, job, 2, hook, step, how)
    assert check_file(tmp_path / "rescue.ckpt", job) == step
    trained = unbroken(job)[1][step]
    assert_same([weights for _, weights in results], {name: trained[f"{name}.weight"] for name in ("embed", "head")})


@pytest.mark.parametrize(
    ("job", "hook", "step", "reason"),
    [
        (Job(), "on_fit_start", 0, "before its first optimizer step"),
        (Job(), "on_before_backward", 0, "before its first optimizer step"),
        (Job(), "scheduler", 3, "middle of an optimizer step"),
        (Job(is_manual=True), "scheduler", 3, "middle of an optimizer step"),
        ema(Job("ema"), "on_train_batch_end", 3, "middle of an optimizer step"),
        ema(Job("by epoch"), "on_train_epoch_end", 4, "middle of an optimizer step"),
    ],
    ids=str,
)
def test_an_error_without_a_whole_step_keeps_the_older_file_and_warns_once(ranks, job, hook, step, reason, tmp_path):
    (first, _), (second, _) = ranks(2).run(fit_until_struck, tmp_path, job, 2, hook, step, "error")
    assert (tmp_path / "rescue.ckpt").read_bytes() == OLDER
    assert len(first) == 1 and reason in first[0] and not second


def struck_in_a_swap(folder, how):
    """After the first of the two writes that exchange a table with its average."""

    def write(*args, original=writing.write, **kwargs):
        result = original(*args, **kwargs)
        if trainer.validating:
            strike(how, trainer, 4)
        return result

    trainer = trainer_for(Job("ema"), 2, {}, after=[Rescuing(folder, how)])
    with patched(writing, write=write), pytest.raises((ZeroDivisionError, SystemExit)):
        fit(trainer, Scheduled(Job("ema"), shared()))


@needs_lightning_2_6
def test_ctrl_c_waits_for_a_swap_and_an_error_in_one_saves_nothing(ranks, tmp_path):
    for how in ("signal", "error"):
        ranks(2).run(struck_in_a_swap, tmp_path, how)
    assert os.listdir(tmp_path) == ["signal.ckpt"] and check_file(tmp_path / "signal.ckpt", Job("ema")) == 4


@needs_lightning_2_6
def test_a_save_within_a_validation_has_the_weights_and_their_average_in_place(tmp_path):
    def save(trainer, *_):
        if trainer.global_step == 4:
            trainer.save_checkpoint(tmp_path / "a.ckpt")

    trainer = trainer_for(Job("ema"), 1, {}, [LambdaCallback(on_validation_batch_start=save)])
    assert_same([fit(trainer, Scheduled(Job("ema"), shared()))], unbroken(Job("ema"))[0])
    assert check_file(tmp_path / "a.ckpt", Job("ema")) == 4


def fail(*_):
    raise ZeroDivisionError


def test_a_failed_evaluation_saves_only_what_its_trainer_has_trained(tmp_path):
    model, trainer = Scored(test_step=fail), quiet_trainer(callbacks=[Rescuing(tmp_path)], enable_checkpointing=True)
    with pytest.raises(ZeroDivisionError):
        trainer.test(model, IDS)
    assert not os.listdir(tmp_path)
    trainer.fit(model, IDS)
    with pytest.raises(ZeroDivisionError):
        trainer.test(model, IDS)
    saved = (tmp_path / "on_exception.ckpt").read_bytes()
    for other, path in ((model, tmp_path / "on_exception.ckpt"), (Scored(test_step=fail), None)):
        with pytest.raises(ZeroDivisionError):
            trainer.test(other, IDS, ckpt_path=path)
        with pytest.raises(RuntimeError, match="earlier checkpoint"):
            trainer.save_checkpoint(tmp_path / "on_exception.ckpt")
    assert (tmp_path / "on_exception.ckpt").read_bytes() == saved


@needs_lightning_2_6
def test_last_still_links_to_a_checkpoint_after_a_rescue_is_refused(tmp_path):
    def step(self, scheduler, metric):
        strike("error", self.trainer, 6)

    saver = ModelCheckpoint(tmp_path, save_last="link", save_on_exception=True)
    trainer, model = trainer_for(Job(), 1, {}, after=[saver]), Scheduled(Job(), shared(), lr_scheduler_step=step)
    with pytest.raises(ZeroDivisionError):
        fit(trainer, model)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 4
    trainer.validate(model, IDS, verbose=False)
    with pytest.raises(RuntimeError, match="middle of an optimizer step"):
        trainer.save_checkpoint(tmp_path / "last.ckpt")


class Data(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.loader = Resumable()

    def train_dataloader(self):
        return self.loader

    def state_dict(self):
        return self.loader.state_dict()


def test_a_data_modules_position_is_that_of_the_last_step(tmp_path):
    model = Tiny(on_before_backward=lambda self, _: strike("error", self.trainer, 2))
    with pytest.raises(ZeroDivisionError):
        quiet_trainer(callbacks=[Rescuing(tmp_path)], enable_checkpointing=True).fit(model, Data())
    assert torch.load(tmp_path / "on_exception.ckpt")[Data.__qualname__] == {"position": 2}


def with_a_bad_third_batch():
    def step(self, batch, batch_idx):
        self.seen.append({name: buffer.clone() for name, buffer in self.named_buffers()})
        self.queue.add_(1)
        return self.norm(self.embed(batch) * (torch.nan if batch_idx == 2 else 1)).square().sum()

    model = Tiny(training_step=step)
    model.norm, model.queue = torch.nn.BatchNorm1d(3), torch.nn.Buffer(torch.zeros(300_000))
    model.unset = torch.nn.Buffer(torch.tensor(torch.nan))
    return model


@pytest.mark.parametrize("is_own", [False, True], ids=["Lightning's callback", "the user's"])
def test_a_rescue_checkpoint_has_the_buffers_of_the_last_step(is_own, tmp_path):
    class Own(L.Callback):
        def on_exception(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / "on_exception.ckpt")

    model, callback = with_a_bad_third_batch(), Own() if is_own else Rescuing(tmp_path)
    with pytest.raises(RuntimeError, match="not finite"):
        quiet_trainer(callbacks=[callback], enable_checkpointing=not is_own).fit(model, IDS)
    saved = torch.load(tmp_path / "on_exception.ckpt")["state_dict"]
    torch.testing.assert_close({name: saved[name] for name in model.seen[2]}, model.seen[2], equal_nan=True)


def test_a_sparse_buffer_goes_back_to_the_last_step_too(tmp_path):
    def step(self, batch, index):
        self.counts.add_(torch.eye(4)[index].to_sparse())
        return fail() if index == 2 else self.loss(batch)

    model = Tiny(training_step=step)
    model.register_buffer("counts", torch.zeros(4).to_sparse())
    with pytest.raises(ZeroDivisionError):
        quiet_trainer(callbacks=[Rescuing(tmp_path)], enable_checkpointing=True).fit(model, IDS)
    assert torch.load(tmp_path / "on_exception.ckpt")["state_dict"]["counts"].to_dense().tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("name", ["norm.running_mean", "norm.weight"])
def test_a_model_that_has_become_nan_is_not_rescued(name, tmp_path):
    model, trainer = with_a_bad_third_batch(), quiet_trainer()
    if name == "norm.weight":
        model.embed.requires_grad_(False)
        model.on_train_epoch_end = fail
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        trainer.fit(model, IDS)
    with pytest.raises(RuntimeError, match=f"NaN in '{name}'"):
        trainer.save_checkpoint(tmp_path / "a.ckpt")


@pytest.mark.parametrize(
    ("interval", "hook", "counts"),
    [
        ("step", "on_train_batch_end", []),
        ("step", "on_train_epoch_end", [4]),
        ("epoch", "on_train_epoch_end", []),
        ("epoch", "on_train_batch_start", [1]),
    ],
)
def test_a_scheduler_that_reads_a_metric_is_never_behind(interval, hook, counts, tmp_path):
    def configure(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return [optimizer], [{"scheduler": scheduler, "interval": interval, "monitor": "one"}]

    hooks = {
        hook: lambda self, *_: strike("error", self.trainer, 4),
        "on_before_backward": lambda self, _: self.log("one", 1.0),
    }
    with pytest.raises(ZeroDivisionError):
        trainer_for(Job(), 1, {}, after=[Rescuing(tmp_path)]).fit(Tiny(configure_optimizers=configure, **hooks), IDS)
    assert [torch.load(path)["lr_schedulers"][0]["last_epoch"] for path in tmp_path.iterdir()] == counts


@pytest.mark.parametrize("fault", ["id", "gradient", "gradient, then an error"])
def test_an_error_that_a_gpu_finds_late_leaves_no_half_step_in_the_file(fault, tmp_path):
    def step(self, batch, batch_idx):
        if batch_idx == 3 and fault.endswith("error"):
            raise RuntimeError("before the gradient's error has been seen")
        loss = self.loss(batch + 10 * (batch_idx == 2 and fault == "id"))
        return loss + self.embed(batch).sum() * torch.inf if batch_idx == 2 and fault != "id" else loss

    trainer = trainer_for(Job(), 1, {}, after=[Rescuing(tmp_path)])
    with code_paths(like_gpu=True), pytest.raises(IndexError if fault == "id" else RuntimeError):
        fit(trainer, Scheduled(Job(), shared(), training_step=step))
    assert [check_file(path, Job()) for path in tmp_path.iterdir()] == ([2] if fault == "id" else [])


@pytest.fixture(scope="module")
def parent():
    with Ranks(1) as own:
        yield own


def forking(folder, job, before=(), after=(), **options):
    os.environ.pop("MASTER_PORT", None)
    (folder / "tmp").mkdir(exist_ok=True)
    tempfile.tempdir = str(folder / "tmp")
    return trainer_for(job, 2, {"start_method": "fork"}, before, after, **options)


def assert_nothing_is_left(folder):
    assert not psutil.Process().children() and not list((folder / "tmp").glob("[!t]*"))


def stop_a_parent(folder, how):
    def in_third_step(trainer, module, loss):
        if trainer.global_step == 2 and how == "error in a rank":
            raise ZeroDivisionError("struck")
        if trainer.global_step == 2 and how == "stuck ranks":
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        if trainer.global_step == 2:
            trainer.strategy.barrier()
            if trainer.is_global_zero:
                os.kill(os.getppid(), signal.SIGTERM if how == "SIGTERM" else signal.SIGINT)
            time.sleep(0.5 if how == "SIGTERM" else 60)

    trainer = forking(folder, Job(), [LambdaCallback(on_before_backward=in_third_step)], [Rescuing(folder)])
    expected = pytest.raises(SystemExit)
    if how == "error in a rank":
        expected = pytest.raises(torch.multiprocessing.ProcessRaisedException, match="ZeroDivisionError: struck")
    with patched(lifeline, _NOTICE_SECONDS=0.2 if how == "stuck ranks" else 30), expected:
        fit(trainer, Scheduled(Job(), shared()))
    assert_nothing_is_left(folder)
    with pytest.raises(RuntimeError, match="has not trained the model"):
        trainer.save_checkpoint(folder / "on_exception.ckpt")


@pytest.mark.parametrize(
    ("how", "steps"), [("error in a rank", [2]), ("SIGINT", [2]), ("SIGTERM", [3]), ("stuck ranks", [])]
)
def test_forked_ranks_write_the_rescue_and_end_with_their_parents_fit(parent, how, steps, tmp_path):
    parent.run(stop_a_parent, tmp_path, how, seconds=40)
    assert [check_file(path, Job()) for path in tmp_path.glob("*.ckpt")] == steps


class Counting(L.Callback):
    batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["batches"] = self.batches


def save_a_data_module_after_a_forked_fit(folder):
    trainer = forking(folder, Job(), [Counting()], max_steps=3)
    trainer.fit(Tiny(), Data())
    trainer.save_checkpoint(folder / "a.ckpt")


def test_a_parents_checkpoint_has_the_data_module_and_the_callbacks_as_the_ranks_left_them(parent, tmp_path):
    parent.run(save_a_data_module_after_a_forked_fit, tmp_path)
    saved = torch.load(tmp_path / "a.ckpt")
    assert saved[Data.__qualname__] == {"position": 3} and saved["batches"] == 3


def save_after_a_forked_fit(folder, job):
    trainer, model = forking(folder, job, max_epochs=2), Scheduled(job, shared())
    fit(trainer, model)
    assert_nothing_is_left(folder)
    trainer.save_checkpoint(folder / "whole.ckpt")
    with torch.no_grad():
        model.head.weight.zero_()
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)


def test_a_checkpoint_of_a_forks_parent_resumes(parent, tmp_path):
    parent.run(save_after_a_forked_fit, tmp_path, Job())
    assert check_file(tmp_path / "whole.ckpt", Job()) == 8
    weights = torch.load(tmp_path / "weights.ckpt")
    assert (
        weights["global_step"] == 8
        and "optimizer_states" not in weights
        and not weights["state_dict"]["head.weight"].any()
    )


def averaging_models(names):
    words = shared()
    models = {name: Scheduled(Job(), words) for name in "ab"}
    for name in names:
        models[name].configure_callbacks = partial(averaging, Job("ema"))
    return JointModule(models)


def resume_a_joint_parents_checkpoint(folder):
    trainer = forking(folder, Job(), max_epochs=1)
    trainer.fit(averaging_models("b"), IDS)
    trainer.save_checkpoint(folder / "a.ckpt")
    for names, match in (("", "has no WeightAveraging"), ("ab", "holds no average")):
        with pytest.raises(ValueError, match=match):
            quiet_trainer(max_epochs=2).fit(averaging_models(names), IDS, ckpt_path=folder / "a.ckpt")
    trainer = quiet_trainer(max_epochs=2)
    trainer.fit(averaging_models("b"), IDS, ckpt_path=folder / "a.ckpt")
    trainer.save_checkpoint(folder / "a.ckpt")


@needs_lightning_2_6
def test_a_parents_checkpoint_has_the_optimizers_and_averages_of_each_model(parent, tmp_path):
    parent.run(resume_a_joint_parents_checkpoint, tmp_path)
    saved = torch.load(tmp_path / "a.ckpt")
    assert saved["lightning_sharedemb"]["models"]["b"]["averaging_state"]["n_averaged"] == 8
    assert [state["state"][1]["step"] for state in saved["optimizer_states"]] == [8, 8]


class Unpicklable(L.Callback):
    def state_dict(self):
        return {"lock": threading.Lock()}


def fit_with_state_that_cannot_return(folder):
    trainer = forking(folder, Job(), [Unpicklable()])
    weights = fit(trainer, Scheduled(Job(), shared()))
    with pytest.raises(RuntimeError, match=r"could not return.*pickle.*weights_only=True"):
        trainer.save_checkpoint(folder / "a.ckpt")
    trainer.save_checkpoint(folder / "a.ckpt", weights_only=True)
    return weights


def test_a_forks_parent_gets_its_weights_where_the_rest_cannot_return(parent, tmp_path):
    assert_same(parent.run(fit_with_state_that_cannot_return, tmp_path), unbroken(Job())[0])
