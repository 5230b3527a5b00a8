"""How samples reach the ranks and the models, and what a rank does when it has none. `test_property.py` draws more."""

import csv
import itertools
import os
import threading

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

from lightning_sharedemb import all_reduce, broadcast
from lightning_sharedemb.joint import sampling
from lightning_sharedemb.patching import patched
from tests.joint.test_module import Manual, pair
from tests.support import samples
from tests.support.models import IDS, Tiny, rank, shared
from tests.support.samples import Job, Stream
from tests.support.scenario import Loader, quiet_trainer


def batches_of(count, size, batch_size, drop_last=False, smallest=1):
    loader = DataLoader(range(count), batch_size, drop_last=drop_last)
    shares = [sampling.share_of(loader, 0, size, number) for number in range(size)]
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


def take_turns(turns, lengths, wrap=lambda loader: loader, **options):
    """The steps of a run, each as the model's name and its sample."""
    steps = []

    def noting(name):
        return {"training_step": lambda self, batch, _: steps.append(f"{name}{int(batch)}") or self.loss(batch)}

    loaders = [wrap(DataLoader(range(length))) for length in lengths]
    trainer = quiet_trainer(**options)
    trainer.fit(
        pair(a=noting("a"), b=noting("b"), turns=turns), dict(zip("ab", loaders)) if loaders[1:] else loaders[0]
    )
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
