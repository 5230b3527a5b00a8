"""Faults at the worst instants, and lookups from other threads."""

import gc
import json
import multiprocessing
import os
import signal
import threading
import time

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.utils.data import DataLoader

from lightning_sharedemb import SharedEmbedding
from lightning_sharedemb.base import buffers
from lightning_sharedemb.base.patching import patched
from tests.support import scripts
from tests.support.models import IDS, Tiny, rank, same_everywhere
from tests.support.ranks import Exited, Raised, Ranks, until_the_task_ends
from tests.support.scenario import Loader, assert_same, quiet_trainer
from tests.support.sweeps import draws

INJECTIONS = draws(6, 500)


@pytest.mark.sweep
def test_a_fault_at_a_random_line_leaves_the_ranks_in_step_or_ends_them_all(tmp_path):
    output = scripts.run("-m", "tests.support.injected", tmp_path, *range(INJECTIONS), timeout=300 + 20 * INJECTIONS)
    trials = [json.loads(line) for line in output.splitlines()]
    assert not [trial for trial in trials if trial["result"].startswith("wrong")]
    assert sum(trial["result"] in ("in step", "all exited") for trial in trials) >= 0.8 * INJECTIONS
    in_a_run = [trial for trial in trials if trial["place"] != "save after fit"]
    assert not [trial for trial in in_a_run if trial["fault"] == "signal" and trial["result"] == "all exited"]


@pytest.mark.sweep
def test_a_fault_at_a_random_instant_leaves_no_rank_and_no_worse_file(tmp_path):
    seeds = range(draws(5, 300))
    output = scripts.run("-m", "tests.support.struck", tmp_path, *seeds, timeout=200 + 20 * len(seeds))
    trials = [json.loads(line) for line in output.splitlines()]
    assert len(trials) == len(seeds) and not [trial for trial in trials if trial["result"].startswith("wrong")]
    assert {"kept", "replaced"} <= {trial["result"] for trial in trials}


def rescuing(folder, transport, hosts=1):
    options = {"callbacks": [OnExceptionCheckpoint(folder)], "enable_checkpointing": True, "default_root_dir": folder}
    return quiet_trainer(2 // hosts, {"transport": transport}, num_nodes=hosts, **options)


def assert_rescued(folder, steps):
    saved = torch.load(folder / "on_exception.ckpt")
    assert saved["global_step"] in steps
    found = {"embed": saved["state_dict"]["embed.weight"], "head": saved["state_dict"]["head.weight"]}
    assert_same([found], same_everywhere(1, IDS.batches[: saved["global_step"]]))


def interrupted_while_waiting(folder, transport, hosts, hook, how):
    """Rank 0 is struck in the third step, while it waits for rank 1 at whatever follows the hook."""

    def strike():
        if how == "signal":
            os.kill(process, signal.SIGINT)
        else:
            multiprocessing.active_children()[0].kill()

    def wait(self, *_):
        if self.global_step == 2 and rank() == 1:
            time.sleep(0.8)
        elif self.global_step == 2:
            threading.Timer(0.3, strike).start()

    process, data = os.getpid(), IDS
    if how == "dead worker":
        data = DataLoader(IDS.batches, None, sampler=range(4), num_workers=1, multiprocessing_context="fork")
    trainer = rescuing(folder, transport, hosts)
    trainer._accelerator_connector.use_distributed_sampler = False
    try:
        trainer.fit(Tiny(**{hook: wait}), data)
    finally:
        gc.collect()


@pytest.mark.sweep
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward", "on_before_optimizer_step"])
@pytest.mark.parametrize(("transport", "hosts"), [("shared_memory", 1), ("collective", 1), ("collective", 2)])
def test_ctrl_c_while_a_rank_waits_saves_a_whole_step(ranks, transport, hosts, hook, tmp_path):
    results = ranks(2, hosts).attempt(interrupted_while_waiting, tmp_path, transport, hosts, hook, "signal", seconds=30)
    assert [result.kind for result in results] == ["SystemExit"] * 2
    assert_rescued(tmp_path, (2, 3))


def test_a_loader_worker_that_dies_while_its_rank_waits_leaves_a_whole_step_to_save(transport, tmp_path):
    with Ranks(2) as own:
        arguments = tmp_path, transport, 1, "on_train_batch_start", "dead worker"
        own.fails(RuntimeError, "DataLoader worker", interrupted_while_waiting, *arguments, seconds=30)
    assert_rescued(tmp_path, (2, 3))


def run_out_of_memory(folder, hosts):
    """Rank 1 has room for its own rows, but not for the many that rank 0 asks of it in the third step."""

    def empty(shape, *rest, original=buffers.empty):
        if rank() == 1 and shape[0] > 100 and not model.trainer.interrupted:  # the rescue save needs room too
            raise MemoryError("no room")
        return original(shape, *rest)

    def step(self, batch, batch_idx):
        if batch_idx == 2 and rank() == 0:
            self.large(torch.arange(1000))
        return self.loss(batch)

    model = Tiny(training_step=step, on_train_start=lambda _: until_the_task_ends.enter_context(patch))
    model.large, patch = SharedEmbedding(1000, 5), patched(buffers, empty=empty)
    rescuing(folder, "collective", hosts).fit(model, IDS)


@pytest.mark.parametrize("hosts", [1, 2])
def test_ranks_stay_in_step_when_one_cannot_allocate_for_anothers_lookup(ranks, hosts, tmp_path):
    with Ranks(2, hosts) as own:
        own.fails(MemoryError, "no room", run_out_of_memory, tmp_path, hosts, seconds=30)
    assert_rescued(tmp_path, [2])


def fail_inside_the_step(folder, transport):
    class Failing(torch.optim.SGD):
        def step(self, closure=None):
            loss = super().step(closure)
            if rank() == 1 and model.global_step == 2 and model.head.weight.grad is not None:
                raise ZeroDivisionError("after the dense layers have stepped")
            return loss

    model = Tiny(configure_optimizers=lambda self: Failing(self.parameters(), lr=0.1))
    rescuing(folder, transport).fit(model, IDS)


def test_half_a_step_is_not_saved(transport, tmp_path):
    with Ranks(2) as own:
        own.fails(ZeroDivisionError, "have stepped", fail_inside_the_step, tmp_path, transport, seconds=30)
    assert not list(tmp_path.iterdir())


def interrupted_after_a_manual_step(folder):
    def step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        if batch_idx == 1:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)

    model = Tiny(training_step=step)
    model.automatic_optimization = False
    rescuing(folder, "auto").fit(model, IDS)


def test_ctrl_c_does_not_wait_for_the_rest_of_a_manual_training_step(ranks, tmp_path):
    results = ranks(2).attempt(interrupted_after_a_manual_step, tmp_path, seconds=30)
    assert [result.kind for result in results] == ["SystemExit"] * 2
    assert_rescued(tmp_path, [2])


class Counting(L.LightningDataModule):
    """Saves how many batches it has given."""

    given = 0

    def __len__(self):
        return len(IDS)

    def __iter__(self):
        for batch in IDS:
            self.given += 1
            yield batch

    def train_dataloader(self):
        return Wrapped(self)

    def state_dict(self):
        return {"given": self.given}


class Wrapped(Loader):
    def __init__(self, batches):
        self.batches = batches


def terminated(folder):
    def step(self, batch, batch_idx):
        if batch_idx == 1 and rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return self.loss(batch)

    rescuing(folder, "auto").fit(Tiny(training_step=step), Counting())


def test_a_position_that_a_data_module_saves_is_that_of_the_step(ranks, tmp_path):
    ranks(2).fails(SIGTERMException, [], terminated, tmp_path)
    saved = torch.load(tmp_path / "on_exception.ckpt")
    assert (saved["global_step"], saved["Counting"]) == (2, {"given": 2})


def save_until_killed(path, transport, hosts, delay):
    trainer = quiet_trainer(2 // hosts, {"transport": transport}, num_nodes=hosts)
    trainer.fit(Tiny(SharedEmbedding(2_000_000, 3, init=nn.init.zeros_)), IDS)
    if rank() == 0:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    while True:
        trainer.save_checkpoint(path)


@pytest.mark.parametrize(("transport", "hosts"), [("shared_memory", 1), ("collective", 2)])
def test_a_death_in_a_save_after_fit_is_an_error_on_the_other_rank(transport, hosts, tmp_path):
    for delay in (0.005, 0.02):
        with Ranks(2, hosts) as own:
            first, second = own.attempt(save_until_killed, tmp_path / "a.ckpt", transport, hosts, delay, seconds=30)
        assert first == Exited(-9) and isinstance(second, Raised) and "rank 0 has exited or died" in second.message


def read_in_a_thread(transport, hosts):
    """Row i holds 1000 i in every column, and each step takes 1 from the rows 100 to 163."""
    start, ids = torch.arange(500.0)[:, None].repeat(1, 256) * 1000, torch.arange(100, 164)
    seen, has_ended = [], threading.Event()

    @torch.no_grad()
    def read():
        while not has_ended.is_set():
            seen.append((start[ids] - model.embed(ids)).unique().tolist())
            time.sleep(0.001)

    def stop(self):
        has_ended.set()
        thread.join()

    thread = threading.Thread(target=read)
    model = Tiny(
        SharedEmbedding.from_pretrained(start, freeze=False),
        training_step=lambda self, batch, _: self.embed(batch).sum(),
        configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), lr=1),
        on_train_start=lambda _: thread.start(),
        on_train_end=stop,
    )
    trainer = quiet_trainer(2 // hosts, {"transport": transport}, num_nodes=hosts)
    trainer.fit(model, Loader(*[ids] * 150))
    return seen, (start - model.embed.full_tensor())[ids].unique().tolist()


@pytest.mark.parametrize(("transport", "hosts"), [("shared_memory", 1), ("collective", 1), ("collective", 2)])
def test_a_thread_reads_the_rows_of_one_step(ranks, transport, hosts):
    for seen, in_the_end in ranks(2, hosts).run(read_in_a_thread, transport, hosts):
        assert all(len(steps) == 1 for steps in seen) and seen == sorted(seen) and in_the_end == [150]
        assert len({steps for (steps,) in seen}) > 5
