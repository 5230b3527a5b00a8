"""Whatever goes wrong, every rank gets the one-process result or a clear error, within 10 s."""

import gc
import itertools
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.utils.data import DataLoader

from lightning_sharedemb import JointModule, SharedEmbedding, to_plain
from tests.support.models import IDS, Scored, Tiny, by_hand, plain, rank, same_everywhere, shared, start, whole
from tests.support.ranks import Exited, Raised, Ranks, until_the_task_ends
from tests.support.scenario import Loader, assert_same, code_paths, quiet_trainer

PROMPTLY = {"seconds": 10}


LAYOUTS = list(itertools.product(["shared_memory", "collective", "like NCCL", "three hosts"], [False, True]))


def hosts_of(layout):
    return 3 if layout[0] == "three hosts" else 1


@pytest.fixture(params=LAYOUTS, ids=lambda layout: f"{layout[0]}-{'placed' if layout[1] else 'lone'}")
def layout(request):
    return request.param


@pytest.fixture
def three(ranks, layout):
    three = ranks(3, hosts_of(layout))
    three.run(fit, layout)  # the 10 s are for the fault, not for a first launch
    return three


@pytest.fixture(params=[0, 2], ids=["first", "last"])
def culprit(request):
    return request.param


def assemble(layout, model, **options):
    """Under placement `model` runs on ranks 0 and 2, and a model whose loss counts for nothing on rank 1."""
    transport, placed = layout
    root = JointModule({"a": model, "b": Tiny(model.embed)}, loss_weights={"b": 0}) if placed else model
    if transport == "like NCCL":
        until_the_task_ends.enter_context(code_paths(like_nccl=True))
    if transport in ("like NCCL", "three hosts"):
        transport = "collective"
    strategy = {"transport": transport, "placement": {"a": [0, 2], "b": [1]} if placed else None}
    hosts = hosts_of(layout)
    return quiet_trainer(3 // hosts, {**strategy, **options.pop("strategy", {})}, num_nodes=hosts, **options), root


def fit(layout, model=None, data=IDS, val=None, **options):
    model = model or Tiny()
    trainer, root = assemble(layout, model, **options)
    trainer.fit(root, data, val)
    return model.weights()


def ranks_of(layout):
    return [0, 2] if layout[1] else [0, 1, 2]


def fail_in_third_batch(layout, culprit, fault, make):
    def step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch_idx != 2 or rank() != culprit:
            return loss
        if fault == "raise":
            raise ZeroDivisionError("my own bug")
        return loss * torch.nan if fault == "nan" else self.loss(torch.tensor([3, fault]))

    model = Tiny(make(), training_step=step)
    try:
        fit(layout, model)
    finally:
        assert_same([{"embed": whole(model.embed)}], {"embed": same_everywhere(1, IDS.batches[:2])["embed"]})


@pytest.mark.sweep
@pytest.mark.parametrize("make", [shared, plain])
def test_errors_in_a_step_reach_every_rank_and_leave_the_table_unchanged(three, layout, culprit, make):
    name = "'a.embed'" if layout[1] else "'embed'"
    for fault, kind, fragments in [
        (10, IndexError, [f"rank {culprit} looked up id 10 in {name}", "rows 0 to 9", "num_embeddings"]),
        (-1, IndexError, ["id -1"]),
        (1.0, TypeError, [f"rank {culprit}", "float32", ".long()"]),
        ("nan", RuntimeError, [f"gradient of {name} is not finite"]),
        ("raise", ZeroDivisionError, ["my own bug"]),
    ]:
        three.fails(kind, fragments, fail_in_third_batch, layout, culprit, fault, make, **PROMPTLY)


class Stream:
    """Has no length."""

    def __init__(self, batches, error=None):
        self.batches, self.error = batches, error

    def __iter__(self):
        yield from self.batches
        if self.error:
            raise self.error


def broken_loader(layout, culprit):
    fit(layout, data=Stream(IDS.batches[:2], OSError("disk gone")) if rank() == culprit else Stream(IDS.batches))


@pytest.mark.sweep
def test_an_error_in_one_ranks_loader_is_raised_on_all(three, layout, culprit):
    three.fails(OSError, "disk gone", broken_loader, layout, culprit, **PROMPTLY)


def run_out(layout, culprit, sized):
    batches = IDS.batches[: 3 if rank() == culprit else 4]
    data = Loader(*batches) if sized else Stream(batches)
    data = {"a": data, "b": Loader(IDS.batches[0])} if layout[1] else data
    return fit(layout, data=data, max_epochs=2, accumulate_grad_batches=2)


@pytest.mark.sweep
@pytest.mark.parametrize("sized", [False, True])
def test_the_epoch_goes_on_when_one_rank_runs_out(three, layout, culprit, sized):
    last = [None if number == culprit else IDS.batches[3] for number in ranks_of(layout)]
    expected = by_hand([IDS.batches[:2], [IDS.batches[2]] * len(last) + last] * 2)
    assert_same(three.run(run_out, layout, culprit, sized, **PROMPTLY), expected)


def evaluate_unevenly(layout, culprit):
    def step(self, batch, batch_idx):
        self.total.update(self.embed(batch).sum())
        self.log("total", self.total)
        self.log("batches", 1.0, reduce_fx="sum", sync_dist=True)

    def raw_collective(self):
        if not layout[1]:
            dist.barrier()

    model = Tiny(validation_step=step, on_validation_epoch_end=raw_collective)
    model.total = torchmetrics.SumMetric()
    trainer, root = assemble(layout, model)
    data = Stream(IDS.batches[: 4 if rank() == culprit else 1])
    (values,) = trainer.validate(root, data, verbose=False)
    return {key.removeprefix("a/"): value for key, value in values.items()}


@pytest.mark.sweep
def test_evaluation_finishes_every_ranks_batches(three, layout, culprit):
    others = len(ranks_of(layout)) - 1
    total = float(start()[torch.cat([*IDS.batches, *[IDS.batches[0]] * others])].sum())
    for values in three.run(evaluate_unevenly, layout, culprit, **PROMPTLY):
        assert values == pytest.approx({"total": total, "batches": 4 + others}, abs=1e-5)


def no_loss(layout, culprit, how):
    def missing(index):
        return index == 2 or (index == 1 and rank() == culprit)

    if how == "batch":
        return fit(layout, data=Loader(*(None if missing(index) else ids for index, ids in enumerate(IDS))))
    return fit(layout, Tiny(training_step=lambda self, batch, index: None if missing(index) else self.loss(batch)))


@pytest.mark.sweep
@pytest.mark.parametrize("how", ["loss", "batch"])
def test_no_loss_on_some_ranks_counts_as_zero(three, layout, culprit, how):
    first, second, _, fourth = IDS.batches
    expected = by_hand([[first], [None if number == culprit else second for number in ranks_of(layout)], [fourth]])
    assert_same(three.run(no_loss, layout, culprit, how, **PROMPTLY), expected)


def look_up_alone(layout, culprit, then, folder):
    def hook(self, *_):
        if rank() == culprit:
            self.seen.append(self.embed(torch.arange(10)).detach())
        if then == "log":
            self.log("rank", float(rank()), sync_dist=True)
        elif then == "metric":
            metric = torchmetrics.SumMetric()
            metric.update(1)
            assert metric.compute() == len(ranks_of(layout))

    model = Tiny(on_train_epoch_end=hook)
    trainer, root = assemble(layout, model, enable_checkpointing=then == "checkpoint", default_root_dir=folder)
    trainer.fit(root, IDS)
    if rank() == culprit:
        model.seen.append(model.embed(torch.arange(10)).detach())
    trainer.strategy.barrier()
    return model.seen


@pytest.mark.sweep
@pytest.mark.parametrize("then", ["log", "metric", "checkpoint"])
def test_one_rank_may_look_up_rows_while_the_others_go_on(three, layout, culprit, then, tmp_path):
    seen = three.run(look_up_alone, layout, culprit, then, tmp_path, **PROMPTLY)[culprit]
    torch.testing.assert_close(seen, [same_everywhere()["embed"]] * 2)


ALONE = {
    "full_tensor()": lambda self, path: self.embed.full_tensor(),
    "save_vectors()": lambda self, path: self.embed.save_vectors(path),
    "to_plain()": lambda self, path: to_plain(self),
    "trainer.save_checkpoint()": lambda self, path: self.trainer.save_checkpoint(path),
    "sync_dist=True": lambda self, path: self.log("x", 1.0, sync_dist=True),
    "all_gather()": lambda self, path: self.all_gather(1),
}


def call_alone(layout, culprit, call, path):
    fit(layout, Tiny(on_train_batch_end=lambda self, *_: ALONE[call](self, path) if rank() == culprit else None))


@pytest.mark.sweep
def test_a_call_that_needs_every_rank_raises_on_all_if_only_one_makes_it(three, layout, culprit, tmp_path):
    for call in ALONE:
        fragments = ["out of step", f"rank {culprit} is at", call, "every rank"]
        three.fails(RuntimeError, fragments, call_alone, layout, culprit, call, tmp_path / "file", **PROMPTLY)
    assert not list(tmp_path.iterdir())


def disagree(transport, what):
    odd = rank() == 2
    words = SharedEmbedding(10 + (odd and what == "shape"), 3)
    root = JointModule({"a": Tiny(words), "c" if odd and what == "models" else "b": Tiny(words)})
    quiet_trainer(3, {"transport": transport}).fit(root, IDS)


def test_ranks_that_disagree_at_set_up_get_an_error_that_shows_both_sides(ranks, transport):
    ranks(3).fails(ValueError, ["rank 0 has", "(10, 3)", "rank 2 has", "(11, 3)"], disagree, transport, "shape")
    ranks(3).fails(ValueError, ["['a', 'b']", "['a', 'c']"], disagree, transport, "models")


def stop_on_one(layout, culprit, hook):
    def stop(self, *_):
        self.trainer.should_stop |= rank() == culprit and self.global_step >= 2

    return fit(layout, Scored(**{hook: stop}), val=IDS, max_epochs=3)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("hook", "batches"), [("on_train_batch_end", 2), ("on_validation_end", 4), ("on_train_epoch_end", 4)]
)
def test_should_stop_on_one_rank_stops_all(three, layout, culprit, hook, batches):
    assert_same(three.run(stop_on_one, layout, culprit, hook, **PROMPTLY), same_everywhere(1, IDS.batches[:batches]))


def signalled(layout, culprit, number, folder, stage="training_step"):
    def step(self, batch, batch_idx):
        if batch_idx == 1 and rank() == culprit:
            os.kill(os.getpid(), number)
        time.sleep(0.05 if stage == "validation_step" else 0)
        return self.loss(batch)

    model = Scored(**{stage: step})
    trainer, root = assemble(
        layout,
        model,
        callbacks=[OnExceptionCheckpoint(folder)] if folder else [],
        enable_checkpointing=bool(folder),
        default_root_dir=folder,
    )
    try:
        trainer.fit(root, IDS) if stage == "training_step" else trainer.validate(root, Stream(IDS.batches * 100))
    except SystemExit:
        return trainer.global_step
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.sweep
def test_sigterm_to_any_rank_stops_all_after_the_batch(three, layout, culprit, tmp_path):
    assert three.run(signalled, layout, culprit, signal.SIGTERM, tmp_path, **PROMPTLY) == [2] * 3
    state = torch.load(tmp_path / "on_exception.ckpt")["state_dict"]
    torch.testing.assert_close(next(iter(state.values())), same_everywhere(1, IDS.batches[:2])["embed"])
    assert three.run(signalled, layout, culprit, signal.SIGTERM, None, "validation_step", **PROMPTLY) == [0] * 3


@pytest.mark.sweep
def test_ctrl_c_on_any_rank_stops_all(three, layout, culprit):
    assert three.run(signalled, layout, culprit, signal.SIGINT, None, **PROMPTLY) == [1] * 3


def die(layout, culprit, others_are_busy):
    def step(self, batch, batch_idx):
        if batch_idx == 1 and rank() == culprit:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60 if batch_idx == 1 and others_are_busy else 0)
        return self.loss(batch)

    workers = DataLoader(torch.arange(40) % 10, batch_size=4, num_workers=1, multiprocessing_context="fork")
    fit(layout, Tiny(training_step=step), workers if others_are_busy else IDS)  # a worker outlives its rank for a while


@pytest.mark.sweep
def test_the_others_name_a_rank_that_dies(layout, culprit, tmp_path):
    with Ranks(3, hosts_of(layout), logs=tmp_path) as own:
        own.run(fit, layout)
        results = own.attempt(die, layout, culprit, False, **PROMPTLY)
    assert results.pop(culprit) == Exited(-9)
    assert all(
        isinstance(result, Raised) and f"rank {culprit} has exited or died" in result.message for result in results
    )


def test_ranks_that_are_busy_when_another_dies_exit_too(tmp_path):
    with Ranks(3, logs=tmp_path) as own:
        own.run(fit, ("auto", False))
        assert own.attempt(die, ("auto", False), 1, True, **PROMPTLY) == [Exited(1), Exited(-9), Exited(1)]
    assert all("rank 1 died" in (tmp_path / f"rank{number}.log").read_text() for number in (0, 2))


def raw_call_after_unequal_lookups():
    def step(self, batch, _):
        if rank() == 0:
            self.embed(batch)
        dist.all_reduce(torch.ones(1))

    quiet_trainer(2, {"transport": "collective", "timeout": timedelta(seconds=3)}).fit(Tiny(training_step=step), IDS)


def test_the_timeout_names_a_direct_collective_after_unequal_lookups():
    with Ranks(2) as own:
        first, second = own.attempt(raw_call_after_unequal_lookups, seconds=30)
    assert first.kind == "TimeoutError" and "torch.distributed call after lookups" in first.message
    assert isinstance(second, Raised)


def look_up_in_a_worker(transport):
    model = Tiny()
    data = DataLoader(
        range(8),
        2,
        num_workers=1,
        collate_fn=lambda ids: model.embed(torch.tensor(ids)),
        multiprocessing_context="fork",
    )
    quiet_trainer(2, {"transport": transport}).fit(model, data)


def test_a_loader_worker_may_not_look_up(transport):
    with Ranks(2) as own:  # the failed loader would take seconds to shut down in shared ranks
        own.fails(RuntimeError, "DataLoader worker", look_up_in_a_worker, transport)


def backward_after_the_run():
    model = Tiny()
    quiet_trainer(2).fit(model, IDS)
    model.loss(IDS.batches[0]).backward()


def test_a_sharded_table_is_not_trained_outside_a_run_in_silence(ranks):
    ranks(2).fails(RuntimeError, "to_plain", backward_after_the_run)


def usage():
    process = psutil.Process()
    gc.collect()
    return process.num_fds(), process.num_threads(), Path("/proc/self/maps").read_text().count("memfd:sharedemb")


def descriptors_over_runs(transport):
    found = []
    for _ in range(4):
        fit((transport, False))
        with pytest.raises(IndexError):
            fit((transport, True), data=Loader(torch.tensor([99])))
        found.append(usage())
    return found


def test_runs_leave_no_descriptors_threads_or_mappings(ranks, transport):
    for found in ranks(3).run(descriptors_over_runs, transport):
        assert found[-1] == found[1]


def fail_while_a_peer_is_slow(path):
    def step(self, batch, batch_idx):
        time.sleep(0.6 * rank() * batch_idx)
        return self.loss(batch + 10 * (rank() == 0) * batch_idx)

    model, trainer = Tiny(training_step=step), quiet_trainer(2)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(IndexError):
        patch.setattr("lightning_sharedemb.trainer.run._CLEAN_UP_SECONDS", 0.1)
        trainer.fit(model, IDS)
    trainer.save_checkpoint(path)


def test_ranks_are_in_step_after_an_error_that_one_hears_of_late(ranks, tmp_path):
    ranks(2).run(fail_while_a_peer_is_slow, tmp_path / "after.ckpt", **PROMPTLY)
    saved = torch.load(tmp_path / "after.ckpt")["state_dict"]["embed.weight"]
    torch.testing.assert_close(saved, same_everywhere(1, IDS.batches[:1])["embed"])


def backward_in_validation():
    model = Tiny(
        shared(optimizer=lambda weights: torch.optim.SGD(weights, lr=0.1)),
        validation_step=torch.enable_grad()(lambda self, batch, _: self.loss(batch).backward()),
    )
    quiet_trainer(2, max_epochs=2).fit(model, IDS, IDS)
    return model.weights()


def test_a_backward_in_validation_does_not_reach_the_next_step(ranks):
    assert_same(ranks(2).run(backward_in_validation), same_everywhere(2))


def second_trainer(nested):
    model = Scored(on_train_epoch_end=lambda self: quiet_trainer(2).predict(self, IDS) if nested else None)
    quiet_trainer(2).fit(model, IDS)
    try:
        quiet_trainer(1).test(to_plain(model), IDS, verbose=False)
        quiet_trainer(1).test(model, IDS)
    finally:
        quiet_trainer(2)  # sets this process's rank again


def test_a_sharded_table_refuses_a_nested_trainer_and_one_with_other_ranks(ranks):
    ranks(2).fails(RuntimeError, "a run that has not ended", second_trainer, True)
    ranks(2).fails(RuntimeError, ["still sharded over 2 ranks", "to_plain"], second_trainer, False)
