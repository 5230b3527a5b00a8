"""A run that resumes from a stateful loader's position trains on each batch once."""

import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, Sampler

from lightning_sharedemb import JointModule
from tests.support.interrupted import Rescuing
from tests.support.models import IDS, Scored, by_hand, rank, shared
from tests.support.scenario import assert_same, quiet_trainer
from tests.support.versions import needs_lightning_2_6


class Stream:
    """It has no length, so Lightning reads it one batch ahead. As in torchdata, a loaded state serves for one pass."""

    def __init__(self):
        self.state, self.loaded = {"read": 0, "is_over": False}, None

    def __iter__(self):
        loaded, self.loaded = self.loaded, None
        self.state.update(read=loaded["read"] if loaded and not loaded["is_over"] else 0, is_over=False)
        return self.batches()

    def batches(self):
        while self.state["read"] < 4:
            self.state["read"] += 1
            yield batch(self.state["read"] - 1, rank())
        self.state["is_over"] = True

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.loaded = state


class Sized(Stream):
    def __len__(self):
        return 4


def batch(number, rank):
    return (IDS.batches[number] + rank) % 10


def unbroken(size, accumulate):
    steps = [range(first, first + accumulate) for first in range(0, 4, accumulate)]
    return by_hand([[batch(number, rank) for number in step for rank in range(size)] for step in steps] * 2)


def fit(size, kind, accumulate, callbacks=(), path=None, **options):
    options = {"max_epochs": 2, "val_check_interval": 2, "limit_val_batches": 1, "num_sanity_val_steps": 0, **options}
    trainer = quiet_trainer(size, callbacks=list(callbacks), accumulate_grad_batches=accumulate, **options)
    trainer.fit(Scored(), kind(), IDS, ckpt_path=path)
    return trainer


def at_call(hook, count, act):
    calls = iter(range(1, 100))
    return LambdaCallback(**{hook: lambda trainer, *_: next(calls) == count and act(trainer)})


def fail(_):
    raise ZeroDivisionError


def save_and_resume(folder, size, kind, accumulate, hook, count, fails):
    path = folder / "a.ckpt"
    if fails:
        with pytest.raises(ZeroDivisionError):
            fit(size, kind, accumulate, [at_call(hook, count, fail), Rescuing(folder, "a")], enable_checkpointing=True)
    else:
        fit(size, kind, accumulate, [at_call(hook, count, lambda trainer: trainer.save_checkpoint(path))])
    return fit(size, kind, accumulate, path=path).lightning_module.weights()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "accumulate", "hook", "count", "fails"),
    [
        (Stream, 1, "on_train_batch_end", 1, False),
        (Stream, 1, "on_train_batch_end", 3, False),
        (Stream, 1, "on_validation_end", 1, False),
        (Stream, 1, "on_train_epoch_end", 1, False),
        (Stream, 2, "on_train_batch_end", 3, False),
        (Sized, 2, "on_train_batch_end", 3, False),
        (Sized, 1, "on_before_backward", 2, False),
        (Sized, 1, "on_train_batch_end", 4, False),
        (Stream, 1, "on_train_epoch_start", 2, False),
        (Stream, 1, "on_before_backward", 2, True),
        (Stream, 1, "on_before_backward", 5, True),
        (Stream, 2, "on_before_backward", 4, True),
        (Stream, 1, "on_train_batch_end", 3, True),
        (Stream, 1, "on_validation_start", 1, True),
        (Stream, 1, "on_train_epoch_end", 1, True),
    ],
)
def test_a_resume_skips_no_batch_that_was_read_and_not_stepped(ranks, kind, accumulate, hook, count, fails, tmp_path):
    results = ranks(2).run(save_and_resume, tmp_path, 2, kind, accumulate, hook, count, fails)
    assert_same(results, unbroken(2, accumulate))


@pytest.mark.parametrize("kind", [Stream, Sized])
def test_a_loader_keeps_its_position_after_an_evaluation_and_before_a_resumed_run_has_a_batch(kind, tmp_path):
    trainer = fit(1, kind, 1, max_steps=2)
    trainer.validate(trainer.lightning_module, IDS, verbose=False)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    again = at_call("on_train_start", 1, lambda trainer: trainer.save_checkpoint(tmp_path / "b.ckpt"))
    fit(1, kind, 1, [again], tmp_path / "a.ckpt")
    for name in "ab":
        (saved,) = torch.load(tmp_path / f"{name}.ckpt")["lightning_sharedemb"]["loaders"]["states"]
        assert saved == [{"read": 2, "is_over": False}]


class CountsItsSteps(Scored):
    """As for OneCycleLR. Lightning then starts on the training loaders before it has restored anything."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def resume_with_an_estimate(size, kind, step, turns, folder):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    weights = []
    for callbacks, path in (([saver], None), ([], folder / f"step={step}.ckpt")):
        root = model = CountsItsSteps()
        if turns:
            root = JointModule({"a": model, "b": CountsItsSteps(model.embed)}, turns=turns)
        options = {"max_steps": 12, "max_epochs": 9, "limit_val_batches": 0, "enable_checkpointing": bool(callbacks)}
        loaders = {name: kind() for name in turns} if turns else kind()
        quiet_trainer(size, callbacks=callbacks, **options).fit(root, loaders, ckpt_path=path)
        weights.append(model.weights())
    return weights


@pytest.mark.parametrize(
    ("size", "kind", "step", "turns"),
    [(1, Sized, 2, None), (1, Stream, 5, None), (2, Sized, 5, None), (2, Sized, 3, ["a", "b"])],
)
def test_a_loader_resumes_also_if_the_model_has_asked_for_the_number_of_steps(ranks, size, kind, step, turns, tmp_path):
    for whole, resumed in ranks(size).run(resume_with_an_estimate, size, kind, step, turns, tmp_path):
        assert_same([resumed], whole)


def resume_a_drawn_order(folder):
    def step(self, batch, _):
        self.seen.append(batch.tolist())
        return self.loss(batch)

    def loader():
        return DataLoader(range(10), 2, sampler=ByEpoch())

    quiet_trainer(2, max_epochs=2).fit(whole := CountsItsSteps(training_step=step), loader())
    trainer = quiet_trainer(2)
    trainer.fit(CountsItsSteps(), loader())
    trainer.save_checkpoint(folder / "a.ckpt")
    resumed = CountsItsSteps(training_step=step)
    quiet_trainer(2, max_epochs=2).fit(resumed, loader(), ckpt_path=folder / "a.ckpt")
    return whole.seen[2:], resumed.seen


class ByEpoch(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(range(self.epoch, self.epoch + 8))


def test_a_resumed_epoch_has_its_own_order_also_if_the_model_has_asked_for_the_number_of_steps(ranks, tmp_path):
    for whole, resumed in ranks(2).run(resume_a_drawn_order, tmp_path):
        assert resumed == whole


@needs_lightning_2_6  # Before it, Lightning itself starts that pass twice.
@pytest.mark.parametrize("hooks", [{}, {"setup": lambda self, stage: self.trainer.estimated_stepping_batches}])
def test_a_generator_loses_no_batch_to_a_resume_that_has_asked_for_the_number_of_steps(hooks, tmp_path):
    fit(1, Sized, 1, max_epochs=1).save_checkpoint(tmp_path / "a.ckpt")
    saved = torch.load(tmp_path / "a.ckpt")
    del saved["lightning_sharedemb"]["loaders"], saved["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(saved, tmp_path / "a.ckpt")
    trainer = quiet_trainer(max_epochs=2, limit_val_batches=0)
    trainer.fit(CountsItsSteps(**hooks), iter(IDS.batches), ckpt_path=tmp_path / "a.ckpt")
    assert trainer.global_step == 8


class Counting(IterableDataset):
    """A stream whose position only its data module saves."""

    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield torch.tensor([self.position - 1])


class SkipsOnce(IterableDataset):
    """It has a length, and the start of a pass uses its position up."""

    position = 0

    def __len__(self):
        return 9

    def __iter__(self):
        first, self.position = self.position, 0
        return iter(torch.arange(first, 9).split(1))


class Positioned(LightningDataModule):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=None)

    def state_dict(self):
        return {"position": self.trainer.global_step}

    def load_state_dict(self, state):
        self.data.position = state["position"]


def resume_from_a_data_module(size, kind, hook, folder):
    def step(self, batch, _):
        self.seen.append(int(batch))
        return self.loss(batch)

    def estimate(self):
        assert self.trainer.estimated_stepping_batches

    seen = []
    for steps, path in ((3, None), (6, folder / "a.ckpt")):
        model = CountsItsSteps(training_step=step) if hook is None else Scored(training_step=step, **{hook: estimate})
        trainer = quiet_trainer(size, max_steps=steps, max_epochs=9, limit_val_batches=0)
        trainer.fit(model, datamodule=Positioned(kind()), ckpt_path=path)
        trainer.save_checkpoint(folder / "a.ckpt")
        seen += model.seen
    return seen


@pytest.mark.sweep
@pytest.mark.parametrize("hook", [None, "on_fit_start"])
@pytest.mark.parametrize("kind", [Counting, SkipsOnce])
@pytest.mark.parametrize("size", [1, 2])
def test_a_data_module_keeps_its_position_if_the_model_has_asked_for_the_number_of_steps(
    ranks, size, kind, hook, tmp_path
):
    assert ranks(size).run(resume_from_a_data_module, size, kind, hook, tmp_path) == [list(range(6))] * size


def take_turns(callbacks=(), path=None, kind=Stream):
    table = shared()
    joint = JointModule({name: Scored(table) for name in "ab"}, turns=["a", "b"])
    trainer = quiet_trainer(callbacks=list(callbacks), limit_val_batches=0)
    trainer.fit(joint, {name: kind() for name in "ab"}, ckpt_path=path)
    return joint["b"].weights()


class EmptyAtFirst(Stream):
    def state_dict(self):
        return self.state if self.state["read"] else {}


@pytest.mark.parametrize(("kind", "step"), [(Stream, 3), (EmptyAtFirst, 1)])
def test_the_stream_of_a_model_that_waits_for_its_turn_resumes_at_its_next_batch(kind, step, tmp_path):
    path = tmp_path / "a.ckpt"
    whole = take_turns([at_call("on_train_batch_end", step, lambda trainer: trainer.save_checkpoint(path))], kind=kind)
    assert_same([take_turns(path=path, kind=kind)], whole)


def test_a_position_that_does_not_name_its_ranks_is_taken_with_a_warning(tmp_path):
    save = at_call("on_train_batch_end", 1, lambda trainer: trainer.save_checkpoint(tmp_path / "a.ckpt"))
    fit(1, Sized, 1, [save])
    saved = torch.load(tmp_path / "a.ckpt")
    del saved["lightning_sharedemb"]["loaders"]
    torch.save(saved, tmp_path / "a.ckpt")
    with pytest.warns(UserWarning, match="does not say for how many ranks"):
        trainer = fit(1, Sized, 1, path=tmp_path / "a.ckpt")
    assert_same([trainer.lightning_module.weights()], unbroken(1, 1))
