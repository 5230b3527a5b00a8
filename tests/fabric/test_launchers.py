"""Whole scripts, as users start them, and what a fault on one rank does to the others."""

import os
import sys
import time

import pytest
import torch

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.ranks import watch
from tests.support import scripts
from tests.support.loops import Net, launched, squared_error
from tests.support.models import IDS, Tiny, by_hand, plain, rank, shared
from tests.support.ranks import Exited, Raised, Ranks, free_port
from tests.support.scenario import MAKERS, assert_same

SCRIPT = """
import os, signal, sys
from types import SimpleNamespace
import lightning as L
import torch
from torch.utils.data import DataLoader
from lightning_sharedemb.fabric import SharedEmbeddingStrategy
from tests.support.models import IDS, Tiny
from tests.support.scenario import MAKERS

def train(fabric, job):
    model, optimizer = job.model, job.optimizer
    wrapped, optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(DataLoader(torch.cat(IDS.batches), 4 // fabric.world_size))
    assert len(model.embed.local_rows) == 5
    for step, ids in enumerate(loader):
        if step == 2 and fabric.global_rank == 1:
            exec(os.environ.get("FAULT", ""))
        fabric.backward((wrapped(ids) - 1).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return {"embed": model.embed.weight.detach(), "head": model.head.weight.detach(), "large": torch.ones(100_000)}

if __name__ == "__main__":
    how, path = sys.argv[1:]
    method = how if how in ("fork", "spawn") else "auto"
    strategy = SharedEmbeddingStrategy(transport="collective", start_method=method)
    fabric = L.Fabric(strategy=strategy, **({} if how == "fabric run" else {"accelerator": "cpu", "devices": 2}))
    job = SimpleNamespace(model=(model := Tiny()), optimizer=MAKERS["adagrad"](model.parameters()))
    if how == method:
        weights = fabric.launch(train, job)
    else:
        how == "fabric run" or fabric.launch()
        try:
            weights = train(fabric, job)
        except SystemExit as stop:
            print(f"rank {fabric.global_rank} stops with {stop.code}", flush=True)
            fabric.barrier()
            sys.exit()
    if fabric.is_global_zero:
        assert weights.pop("large").sum() == 100_000
        torch.save(weights, path)
"""


def command(how, folder):
    (script := folder / "train.py").write_text(SCRIPT)
    port = free_port()
    starter = {
        "torchrun": ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"],
        "fabric run": ["-m", "lightning.fabric.cli", "--accelerator=cpu", "--devices=2", f"--main-port={port}"],
    }
    return [*starter.get(how, []), script, how, folder / "weights.pt"]


def environment(**more):
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **more}


@pytest.mark.parametrize("how", ["popen", "fork", "spawn", "torchrun", "fabric run"])
def test_each_launcher_trains_and_rank_0_reads_the_table_after_the_others_have_ended(tmp_path, how):
    scripts.run(*command(how, tmp_path), env=environment(), spares=2)
    model = Tiny(plain(), configure_optimizers=lambda self: MAKERS["adagrad"](self.parameters()))
    assert_same([torch.load(tmp_path / "weights.pt")], by_hand([[ids] for ids in IDS], model))


@pytest.mark.parametrize("how", ["popen", "fork"])
def test_an_error_in_the_loop_of_one_rank_ends_all_with_its_message(tmp_path, how):
    with scripts.Forked(*command(how, tmp_path), env=environment(FAULT="{}['mine']"), spares=1) as script:
        _, errors = script.communicate(30)
    assert script.returncode == 1 and "KeyError" in errors
    assert how == "fork" or "'mine' [KeyError on rank 1]" in errors


def test_sigterm_on_one_rank_stops_all_before_a_batch(tmp_path):
    fault = "os.kill(os.getpid(), signal.SIGTERM)"
    output = scripts.run(*command("popen", tmp_path), env=environment(FAULT=fault), spares=1)
    assert "rank 0 stops with 143" in output and "rank 1 stops with 143" in output


RETURNS_FSDP = """
import lightning as L
import torch
from torch.distributed.fsdp import fully_shard
from lightning_sharedemb.fabric import SharedEmbeddingStrategy
from tests.support.models import Tiny

def state(fabric):
    fully_shard((model := Tiny()).head)
    return fabric.setup(model).state_dict()

fabric = L.Fabric(accelerator="cpu", devices=2, strategy=SharedEmbeddingStrategy(start_method="fork"))
torch.testing.assert_close(fabric.launch(state), Tiny().state_dict())
"""


def test_a_forked_loop_returns_layers_under_fsdp_whole():
    scripts.run("-c", RETURNS_FSDP, env=environment())


def faulty(transport, fault):
    fabric, model = launched(2, transport), Net(shared())
    model, optimizer = fabric.setup(model, MAKERS["sgd"](model.parameters()))
    if fault == "death":
        model.head.register_forward_hook(lambda *_: os._exit(7) if rank() else time.sleep(60))
    if fault == "forward" and rank():
        model.head.register_forward_hook(lambda *_: 1 / 0)
    ids = IDS.batches[0] + 50 * (fault == "id") * rank()
    fabric.backward(squared_error(model.module if fault == "id" else model, ids))
    optimizer.step()


@pytest.mark.parametrize(
    ("fault", "kind", "message"), [("id", IndexError, "rank 1 looked up id"), ("forward", ZeroDivisionError, "by zero")]
)
def test_an_error_that_the_script_catches_is_raised_on_every_rank(ranks, transport, fault, kind, message):
    ranks(2).fails(kind, message, faulty, transport, fault)
    ranks(2).run(faulty, transport, None)


def evaluates_for_long():
    fabric = launched()
    model = fabric.setup(Net(shared())).eval()
    fabric.barrier()
    if rank():
        os._exit(0)
    model.head.register_forward_hook(lambda *_: time.sleep(1))
    with patched(watch, _GRACE_SECONDS=0.3):
        return len(model(IDS.batches[0]))


def test_a_rank_goes_on_evaluating_when_the_others_have_exited():
    with Ranks(2) as own:
        assert own.attempt(evaluates_for_long, seconds=20) == [4, Exited(0)]


def test_a_death_ends_a_rank_that_is_computing(tmp_path):
    with Ranks(2, logs=tmp_path) as own:
        first, second = own.attempt(faulty, "shared_memory", "death", seconds=20)
    assert second == Exited(7) and isinstance(first, Exited | Raised)
    assert "rank 1 died" in (tmp_path / "rank0.log").read_text()
