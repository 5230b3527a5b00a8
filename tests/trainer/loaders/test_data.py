"""How samples reach the ranks and the models, and what a rank does when it has none. `test_property.py` draws more."""

import csv
import itertools
import os
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from lightning_sharedemb import all_reduce, broadcast
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.runs import sampling
from tests.support import samples
from tests.support.models import IDS, Tiny, rank, shared
from tests.support.samples import Job, Stream
from tests.support.scenario import Loader, quiet_trainer
from tests.trainer.joint.test_module import Manual, pair


def batches_of(count, size, batch_size, drop_last=False, smallest=1):
    loader = DataLoader(range(count), batch_size, drop_last=drop_last)
    splits = [sampling.split_of(loader.sampler, 0, size, number) for number in range(size)]
    shares = [sampling.unpadded(split, loader.batch_sampler) for split in splits]
    loaders = [sampling.with_share(loader, share, loader.batch_sampler, smallest) for share in shares]
    assert all(len(each) == len(list(each.batch_sampler)) for each in loaders)
    return [list(each.batch_sampler) for each in loaders]


def test_the_ranks_batches_join_to_those_of_one_process():
    for count, size, batch_size, drop_last in itertools.product(range(30), range(1, 5), range(1, 5), [False, True]):
        of_ranks = batches_of(count, size, batch_size, drop_last)
        joined = [sorted(itertools.chain(*parts)) for parts in itertools.zip_longest(*of_ranks, fillvalue=())]
        alone = list(DataLoader(range(count), size * batch_size, drop_last=drop_last).batch_sampler)
        if batch_size > 1 and count > size and not drop_last and 0 < count % (size * batch_size) < size:
            assert {len(batches) for batches in of_ranks} == {len(alone)}
            joined[-2:], alone[-2:] = [sorted(joined[-2] + joined[-1])], [alone[-2] + alone[-1]]
        assert joined == alone


def test_a_short_rank_makes_its_last_batches_smaller():
    assert batches_of(9, 2, 4) == [[[0, 2, 4, 6], [8]], [[1, 3, 5], [7]]]
    assert batches_of(11, 2, 4) == [[[0, 2, 4, 6], [8, 10]], [[1, 3, 5, 7], [9]]]
    assert batches_of(11, 2, 4, smallest=2) == [[[0, 2, 4, 6], [8, 10]], [[1, 3, 5], [7, 9]]]


@pytest.mark.parametrize(
    "job",
    [
        Job(2, "shared_memory", samples=3, batch_size=1, has_norm=True),
        Job(3, "collective", samples=2, loader="custom sampler", has_norm=True, optimizer="adam"),
        Job(4, "shared_memory", samples=11, loader="uneven stream", has_norm=True, accumulate=2),
        Job(3, "collective", samples=5, loader="uneven", has_norm=True, hosts=3),
        Job(2, "shared_memory", samples=7, loader="own DistributedSampler", drop_last=True),
        Job(3, "shared_memory", 7, 1, "batch sampler", has_norm=True, placement=((1, 2), (0, 1)), turns=("a", "b")),
        Job(2, "shared_memory", samples=5, loader="uneven stream", placement=((0,), (0, 1))),
    ],
    ids=lambda job: job.loader,
)
def test_ranks_with_unequal_data_give_the_result_of_one_process(ranks, job):
    samples.check(ranks, job)


def note_batch(self, batch, batch_idx):
    self.seen.append(batch.tolist())
    return self.loss(batch % 10)


def seen_with(make_loader):
    with patched(os, environ={**os.environ, "PL_GLOBAL_SEED": str(rank())}):
        quiet_trainer(2).fit(model := Tiny(training_step=note_batch), make_loader())
    return list(itertools.chain(*model.seen))


def shuffled():
    return DataLoader(range(21), 4, shuffle=True)


def a_few_draws():
    return DataLoader(range(21), 4, sampler=RandomSampler(range(21), num_samples=5))


@pytest.mark.parametrize(("make_loader", "count"), [(shuffled, 21), (a_few_draws, 5)])
def test_ranks_with_seeds_of_their_own_split_one_draw(ranks, make_loader, count):
    first, second = ranks(2).run(seen_with, make_loader)
    assert len(first + second) == len({*first, *second}) == count and first != list(range(0, count, 2))


class TenTokensEach(BatchSampler):
    def __iter__(self):
        return iter(BatchSampler(self.sampler, self.batch_size // 10, self.drop_last))

    def __len__(self):
        return len(self.sampler) // (self.batch_size // 10)


def samples_read(what):
    model, data = Tiny(training_step=note_batch, predict_step=note_batch), torch.arange(14)
    if what == "predictions":
        quiet_trainer(2).predict(model, DataLoader(data, 4, drop_last=True))
    elif what == "tokens":
        quiet_trainer(2).fit(model, DataLoader(data, batch_sampler=TenTokensEach(SequentialSampler(data), 20, True)))
    else:
        batches = BatchSampler(DistributedSampler(data, 2, rank()), 2, False)
        quiet_trainer(2).fit(model, DataLoader(data, batch_size=None, sampler=batches))
    return list(itertools.chain(*model.seen))


@pytest.mark.parametrize(("what", "count"), [("predictions", 14), ("tokens", 12), ("a sampler of batches", 14)])
def test_no_sample_is_dropped_that_one_process_would_read(ranks, what, count):
    first, second = ranks(2).run(samples_read, what)
    assert sorted(first + second) == list(range(count))


def predict_after_an_error(where):
    with pytest.raises(ValueError):
        if where == "hook":
            quiet_trainer(2).fit(Tiny(train_dataloader=lambda self: DataLoader(range(4), batch_size=-1)))
        else:
            quiet_trainer(2).fit(pair(), {"unknown": IDS})
    return samples_read("predictions")


@pytest.mark.parametrize("where", ["hook", "refusal"])
def test_an_error_while_loaders_are_requested_spoils_no_later_loader(ranks, where):
    first, second = ranks(2).run(predict_after_an_error, where)
    assert sorted(first + second) == list(range(14))


def read_three_random_loaders():
    model = Tiny(training_step=lambda self, batch, index: note_batch(self, torch.stack(batch), index))
    short = DataLoader(range(1000), 4, sampler=RandomSampler(range(1000), num_samples=8))
    quiet_trainer(2).fit(model, [DataLoader(range(16), 4, shuffle=True), DataLoader(range(16), 4, shuffle=True), short])
    return list(zip(*model.seen))


def test_loaders_of_one_batch_shuffle_apart_and_a_short_one_draws_anew(ranks):
    for first, second, (draw, next_draw) in ranks(2).run(read_three_random_loaders):
        assert first != second and draw != next_draw


class ResumableStream:
    """Like torchdata's StatefulDataLoader, it starts again if it was saved after its end."""

    def __init__(self, length):
        self.length, self.start, self.position = length, 0, 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < self.length:
            self.position += 1
            yield torch.tensor([self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        (self.start,) = state.values()


class Resumable(ResumableStream):
    def __len__(self):
        return self.length


def resume_with_unequal_loaders(folder, kind):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet_trainer(2, callbacks=[saver], enable_checkpointing=True).fit(Tiny(), kind(2 + 3 * rank()))
    model = Tiny(training_step=note_batch)
    quiet_trainer(2, max_epochs=2).fit(model, kind(2 + 3 * rank()), ckpt_path=folder / "step=3.ckpt")
    return list(itertools.chain(*model.seen))


@pytest.mark.parametrize("kind", [Resumable, ResumableStream])
def test_a_loader_that_had_ended_on_one_rank_stays_so_after_a_resume(ranks, kind, tmp_path):
    short, long = ranks(2).run(resume_with_unequal_loaders, tmp_path, kind)
    assert short == [0, 1] and long[-6:] == [4, 0, 1, 2, 3, 4]


class RestartsAtItsEnd(Resumable):
    def __iter__(self):
        self.start %= self.length
        return super().__iter__()


def resume_after_each_step(folder):
    """The batches of an unbroken run, and of runs that each resume one step later, from a file of the run before."""
    seen, path = [], None
    for step in range(4):
        saver = ModelCheckpoint(folder / str(step), "{step}", every_n_train_steps=1, save_top_k=-1)
        model = Tiny(training_step=note_batch)
        trainer = quiet_trainer(2, callbacks=[saver], enable_checkpointing=True)
        trainer.fit(model, RestartsAtItsEnd(2 + 3 * rank()), ckpt_path=path)
        seen.append(model.seen)
        path = folder / str(step) / f"step={step + 1}.ckpt"
    return seen


def test_a_short_loader_that_was_saved_after_its_last_batch_does_not_start_again(ranks, tmp_path):
    for seen in ranks(2).run(resume_after_each_step, tmp_path):
        assert seen == [seen[0][step:] for step in range(4)]


def train_with_a_plain_norm():
    model = Tiny(training_step=note_batch)
    model.head = nn.Sequential(nn.BatchNorm1d(3), model.head)
    quiet_trainer(2).fit(model, DataLoader(range(11), 4))
    return list(map(len, model.seen))


def test_a_batchnorm_that_is_not_synchronized_is_spared_a_batch_of_one(ranks):
    assert ranks(2).run(train_with_a_plain_norm) == [[4, 2], [3, 2]]


def communicate_without_the_last_rank(transport, width):
    def step(self, batch, batch_idx):
        own = torch.full((width,), float(rank() + 1))
        found = all_reduce(own), all_reduce(own, "mean"), broadcast(own), self.trainer.strategy.reduce(own.clone())
        self.seen.append([float(each[-1]) for each in found])
        return self.loss(batch)

    model = Tiny(training_step=step, validation_step=step)
    quiet_trainer(3, {"transport": transport}, num_sanity_val_steps=0).fit(model, *[DataLoader(range(5))] * 2)
    return model.seen


@pytest.mark.parametrize("width", [1, 200_000])
def test_sums_in_a_step_span_the_ranks_that_have_a_batch(ranks, transport, width):
    of_all, of_two = [6, 2, 1, 2], [3, 1.5, 1, 1.5]
    expected = [[of_all, of_two] * 2, [of_all, of_two] * 2, [of_all] * 2]
    assert ranks(3).run(communicate_without_the_last_rank, transport, width) == expected


def refused(what):
    model, data = Tiny(), DataLoader(range(3))
    if what == "gather":
        model = Tiny(training_step=lambda self, batch, _: self.loss(self.all_gather(batch)))
    elif what == "gather the last batch":
        model, data = (
            Tiny(training_step=lambda self, batch, _: self.loss(self.all_gather(batch))),
            DataLoader(range(7), 2),
        )
    elif what == "write":
        model = Tiny(
            training_step=lambda self, batch, _: self.embed.weight.data.mul_(0.5).new_zeros(()).requires_grad_()
        )
    elif what == "direct":
        model = Tiny(training_step=lambda self, batch, _: dist.all_reduce(torch.ones(1)) or self.loss(batch))
    elif what == "compute":
        model = Tiny(training_step=lambda self, batch, _: self.loss(batch) * (self.total(1) + self.total.compute()))
        model.total = torchmetrics.SumMetric(dist_sync_on_step=True)
    elif what == "manual":
        model = Manual(shared())
    elif what == "iterator":
        model = Tiny(training_step=lambda self, dataloader_iter: None)
    elif what == "two loaders":
        model, data = (
            Tiny(training_step=lambda self, batch, _: self.loss(torch.cat(batch))),
            [data, DataLoader(range(8))],
        )
    quiet_trainer(2).fit(model, data)


@pytest.mark.parametrize(
    ("what", "kind", "cause"),
    [
        ("gather", ValueError, "all_gather() needs a tensor from rank 1"),
        ("gather the last batch", ValueError, "may differ in size"),
        ("write", RuntimeError, "run out of batches"),
        ("direct", RuntimeError, "torch.distributed needs rank 1"),
        ("compute", ValueError, "compute() needs what rank 1 has counted"),
        ("manual", ValueError, "Manual optimization"),
        ("iterator", ValueError, "dataloader_iter"),
        ("two loaders", ValueError, "only some of the loaders"),
    ],
)
def test_what_cannot_do_without_a_rank_raises_with_the_remedy(ranks, what, kind, cause):
    ranks(2).fails(kind, [cause, "drop_last=True"], refused, what, seconds=20)


def hooks_without_a_batch(folder):
    def transfer(self, batch, _):
        return {"ids": batch + 1}

    def step(self, batch, _):
        self.log("first", batch["ids"][0].float(), sync_dist=True)
        return self.loss(batch["ids"])

    def end(self, outputs, batch, _):
        self.embed.weight.data.clamp_(-2, 2)
        self.seen.append((len(batch["ids"]), bool(outputs["loss"])))

    model = Tiny(on_after_batch_transfer=transfer, training_step=step, on_train_batch_end=end)
    saver = ModelCheckpoint(folder, "{first:.0f}", monitor="first", mode="max", every_n_train_steps=1)
    options = {"logger": CSVLogger(folder, version=0), "log_every_n_steps": 1, "enable_checkpointing": True}
    quiet_trainer(2, callbacks=[saver], **options).fit(
        model, Loader(*IDS.batches[: 1 + rank()], *[IDS.batches[3]] * rank())
    )
    return model.seen, os.path.basename(saver.best_model_path)


def logged(folder, key):
    with open(folder / "lightning_logs/version_0/metrics.csv") as file:
        return [(int(row["step"]), float(row[key])) for row in csv.DictReader(file) if row.get(key)]


def test_a_rank_without_a_batch_runs_its_hooks_and_logs_the_others_values(ranks, tmp_path):
    first, second = ranks(2).run(hooks_without_a_batch, tmp_path)
    assert first == ([(4, True), (0, False), (0, False)], "first=6.ckpt") and second == (
        [(4, True)] * 3,
        "first=6.ckpt",
    )
    assert logged(tmp_path, "first") == [(0, 1), (1, 3), (2, 6)]


def log_in_hooks():
    def step(self, batch, _):
        self.total.update(batch["ids"])
        return {"loss": self.loss(batch["ids"]), "ids": batch["ids"]}

    def end(self, outputs, *_):
        self.total.compute()
        self.log("mean", outputs["ids"].float().mean(), on_step=True, on_epoch=True, sync_dist=True)
        self.log("ends", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")

    model = Tiny(
        training_step=step,
        on_train_batch_end=end,
        on_after_backward=lambda self: self.log("backwards", 1.0, on_step=False, on_epoch=True, reduce_fx="sum"),
        on_train_epoch_end=lambda self: self.log("total", self.total.compute()),
    )
    model.total, trainer = torchmetrics.SumMetric(), quiet_trainer(2)
    trainer.fit(model, DataLoader([{"ids": number, "text": ""} for number in range(5)]))
    return {key: float(value) for key, value in trainer.callback_metrics.items()}


def test_a_step_that_a_rank_leaves_out_spoils_no_value_of_the_epoch(ranks):
    expected = {"mean": 2, "mean_epoch": 2, "mean_step": 4, "ends": 5, "backwards": 5, "total": 10}
    assert ranks(2).run(log_in_hooks) == [expected] * 2


def log_first(self, batch, batch_idx, dataloader_idx=0):
    self.log("first", batch[0].float(), on_step=True, on_epoch=True)


def evaluate_and_log(folder, placement):
    hooks = {"validation_step": log_first}
    trainer = quiet_trainer(2, {"placement": placement}, logger=CSVLogger(folder, version=0))
    loaders = {"a": IDS, "b": Loader(*IDS.batches[: 1 + 2 * rank()])}
    return trainer.validate(pair(a=hooks, b=hooks), loaders, verbose=False)


@pytest.mark.parametrize("placement", [None, {"a": [0], "b": [1]}])
def test_the_logger_gets_each_evaluation_step_once_wherever_it_has_run(ranks, placement, tmp_path):
    ranks(2).run(evaluate_and_log, tmp_path, placement)
    assert logged(tmp_path, "a/first_step") == list(enumerate([0, 2, 9, 5]))
    assert logged(tmp_path, "b/first_step") == list(enumerate([0, 2, 9]))


def evaluate_on_loaders_that_some_ranks_lack():
    loaders = [DataLoader([4]), Stream(Loader(*IDS.batches[: 2 * rank()])), DataLoader([1, 2, 6], 2)]
    return quiet_trainer(2).validate(Tiny(validation_step=log_first), loaders, verbose=False)


def test_each_evaluation_loader_has_its_own_scores_on_every_rank(ranks):
    expected = [{f"first_epoch/dataloader_idx_{n}": pytest.approx(value)} for n, value in enumerate([4, 1, 4 / 3])]
    assert ranks(2).run(evaluate_on_loaders_that_some_ranks_lack) == [expected] * 2


class EveryOther(IterableDataset):
    def __len__(self):
        return 5

    def __iter__(self):
        return iter(range(rank(), 5, 2))


def evaluate_a_stream_that_has_the_length_of_all_ranks():
    def step(self, batch, _):
        self.log("first", batch[0].float(), on_step=True, on_epoch=True, sync_dist=True)

    return quiet_trainer(2).validate(Tiny(validation_step=step), DataLoader(EveryOther()), verbose=False)


def test_the_length_of_a_stream_does_not_say_which_ranks_have_a_batch(ranks):
    assert ranks(2).run(evaluate_a_stream_that_has_the_length_of_all_ranks) == [[{"first_epoch": 2}]] * 2


def take_turns(turns, lengths, wrap=lambda loader: loader, resumed=None, **options):
    """The steps of a run, each as the model's name and its sample."""
    steps = []

    def noting(name):
        return {"training_step": lambda self, batch, _: steps.append(f"{name}{int(batch)}") or self.loss(batch)}

    loaders = [wrap(DataLoader(range(length))) for length in lengths]
    trainer = quiet_trainer(**options)
    joint = pair(a=noting("a"), b=noting("b"), turns=turns)
    trainer.fit(joint, dict(zip("ab", loaders)) if loaders[1:] else loaders[0], ckpt_path=resumed)
    return " ".join(steps)


@pytest.mark.parametrize("wrap", [lambda loader: loader, Stream], ids=["sized", "unsized"])
@pytest.mark.parametrize(
    ("turns", "lengths", "options", "expected"),
    [
        ("ab", [2], {"max_epochs": 2}, "a0 b0 a1 b1 a0 b0 a1 b1"),
        ("ab", [3, 2], {}, "a0 b0 a1 b1 a2 b0"),
        ("aab", [3, 1], {"max_epochs": 2}, "a0 a1 b0 a2 b0 a0 a1 b0 a2 b0"),
        ("ab", [3, 3], {"accumulate_grad_batches": 2}, "a0 a1 b0 b1 a2 b2"),
        ("ab", [9, 9], {"limit_train_batches": 2}, "a0 b0 a1 b1"),
        (
            "ab",
            [2],
            {"max_epochs": 2, "callbacks": [GradientAccumulationScheduler({0: 3, 1: 1})]},
            "a0 a1 b0 b1 a0 b0 a1 b1",
        ),
    ],
)
def test_with_turns_a_loader_moves_only_on_its_models_turn(turns, lengths, wrap, options, expected):
    assert take_turns(list(turns), lengths, wrap, **options) == expected


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_turns_go_on_from_a_checkpoint_within_a_cycle(step, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    run = partial(take_turns, list("aab"), [3, 1], lambda loader: Resumable(len(loader)), max_epochs=2)
    whole = run(callbacks=[saver], enable_checkpointing=True).split()
    assert run(resumed=tmp_path / f"step={step}.ckpt").split() == whole[step:]


def test_models_that_take_turns_cannot_share_a_loader_with_one_position():
    with pytest.raises(ValueError, match="a loader of its own for each model"):
        take_turns(["a", "b"], [4], lambda loader: (batch for batch in loader))


class Sample:
    def __init__(self, ids, extra=None):
        self.ids, self.names, self.extra = ids, ["first"], extra


def change_the_sample(self, batch, _):
    batch.names.append("next")
    self.seen.append((batch.ids.add_(1).tolist(), len(batch.names), batch.ids.untyped_storage().nbytes()))


def test_models_on_one_loader_each_get_a_copy_of_a_batch_of_any_class():
    hooks = {"training_step": change_the_sample}
    quiet_trainer().fit(joint := pair(a=hooks, b=hooks), Loader(Sample(torch.arange(100)[:2])))
    assert [model.seen for model in joint.models.values()] == [[([1, 2], 2, 800)], [([1, 2], 2, 16)]]
    with pytest.raises(TypeError, match="a loader for each model"):
        quiet_trainer().fit(joint, Loader(Sample(torch.arange(2), threading.Lock())))
