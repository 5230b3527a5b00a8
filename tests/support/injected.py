"""Inject a fault at a random line of a step or a save, and say what came of it. Arguments: a folder, then seeds.

Each trial forks its ranks from this process, and they end as a script does, through Python's own exit.
"""

import gc
import itertools
import linecache
import logging
import os
import pickle
import random
import signal
import sys
import time
import warnings
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import lightning as L
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

import lightning_sharedemb
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.transport import tensors
from tests.support.oracle import reference
from tests.support.ranks import free_port
from tests.support.scenario import Case, Model, Table, Use, code_paths
from tests.support.sweeps import run_trials
from tests.support.training import prepare, train, weights_of

SECONDS = 10
PACKAGE = str(Path(lightning_sharedemb.__file__).parent)
JOB = Case(
    size=3,
    tables=(Table(), Table(width=6, optimizer="sparse_adam")),
    models={
        "a": Model(optimizer="adagrad", uses=(Use(table=0, mode="rows"), Use(table=1, mode="sum")), scheduler=True),
        "b": Model(optimizer="momentum", uses=(Use(table=0, mode="mean"),)),
    },
    batches=4,
)
PLACED = {name: replace(model, ranks=ranks) for (name, model), ranks in zip(JOB.models.items(), [(0, 2), (1,)])}
LAYOUTS = {
    "shared memory": replace(JOB, transport="shared_memory"),
    "collective": replace(JOB, transport="collective"),
    "like NCCL": replace(JOB, transport="collective", clip=0.5, like_nccl=True),
    "three hosts": replace(JOB, hosts=3),
    "placed": replace(JOB, transport="shared_memory", models=PLACED),
}
FAULTS = ("signal", "exception", "kill")
PLACES = ("step", "save", "step", "save after fit")


class Trial(NamedTuple):
    layout: str
    place: str
    fault: str | None = None
    victim: int = 0
    line: tuple[str, int] | None = None
    visit: int = 0


class Injector(L.Callback):
    """Traces the third step, from one batch's start to the next's, or the save that follows it or the whole fit."""

    def __init__(self, trial, folder):
        self.trial, self.folder = trial, folder
        self.visits = Counter()

    def on_train_batch_start(self, trainer, module, batch, index):
        sys.settrace(None)
        if self.trial.fault is None:
            trainer.save_checkpoint(self.folder / f"{index}.ckpt")
        if index == 1:
            trainer.save_checkpoint(self.folder / "saved.ckpt")
        if index == 2 and self.trial.place == "step":
            self.start(trainer)
        if index == 3 and self.trial.place == "save":
            self.save(trainer)

    def save(self, trainer):
        self.start(trainer)
        trainer.save_checkpoint(self.folder / "saved.ckpt")
        sys.settrace(None)

    def start(self, trainer):
        if self.trial.fault is None or trainer.global_rank == self.trial.victim:
            frame = sys._getframe()
            while frame := frame.f_back:
                frame.f_trace = self.trace
            sys.settrace(self.trace)

    def trace(self, frame, event, _):
        line = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and line[0] != __file__:
            self.visits[line] += 1
            if (line, self.visits[line]) == (self.trial.line, self.trial.visit):
                self.strike()
        return self.trace

    def strike(self):
        (self.folder / "struck").write_text(str(time.time()))
        if self.trial.fault == "exception":
            raise MemoryError("injected")
        os.kill(os.getpid(), signal.SIGINT if self.trial.fault == "signal" else signal.SIGKILL)


def be_a_rank(trial, folder, rank):
    """After a fault it tries to use its tables again. If that fails, it exits with the error."""
    case, injector = LAYOUTS[trial.layout], Injector(trial, folder)
    callbacks = [injector, OnExceptionCheckpoint(folder, "rescue")]
    trainer, root, loaders = prepare(case, callbacks=callbacks, enable_checkpointing=True, default_root_dir=folder)
    trainer.callbacks = callbacks
    inline = 0 if case.like_nccl or case.hosts > 1 else tensors._INLINE_BYTES
    with code_paths(case.like_nccl), patched(tensors, _INLINE_BYTES=inline):
        try:
            trainer.fit(root, loaders)
            if trial.fault is None:
                trainer.save_checkpoint(folder / f"{case.batches}.ckpt")
            if trial.place == "save after fit":
                injector.save(trainer)
            trainer.strategy.barrier()
        except (MemoryError, SystemExit, KeyboardInterrupt):
            sys.settrace(None)
        trainer.save_checkpoint(folder / "afterwards.ckpt")
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps((weights_of(root), injector.visits)))


def launch(trial, folder):
    """The ranks' exit codes, with None for one that still ran `SECONDS` after the fault."""
    case, port, ranks = LAYOUTS[trial.layout], free_port(), []
    folder.mkdir()
    for rank in range(case.size):
        if not (process := os.fork()):
            host, local = divmod(rank, case.size // case.hosts)
            os.environ.update(
                MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NODE_RANK=str(host), LOCAL_RANK=str(local)
            )
            for stream in (1, 2):
                os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
            be_a_rank(trial, folder, rank)
            sys.exit(0)
        ranks.append(process)
    codes, deadline = dict.fromkeys(ranks), time.time() + 120
    while None in codes.values() and time.time() < deadline:
        time.sleep(0.02)
        if (folder / "struck").exists():
            deadline = (folder / "struck").stat().st_mtime + SECONDS
        for process in [process for process, code in codes.items() if code is None]:
            if (found := os.waitpid(process, os.WNOHANG))[0]:
                codes[process] = os.waitstatus_to_exitcode(found[1])
    for process in [process for process, code in codes.items() if code is None]:
        os.kill(process, signal.SIGABRT)  # faulthandler logs where it stood
        os.waitpid(process, 0)
    return list(codes.values())


@cache
def without_a_fault(layout, place, root):
    """The lines that each rank visits, and the checkpoint after each step."""
    case, folder = LAYOUTS[layout], root / f"{layout}, {place}"
    assert launch(Trial(layout, place), folder) == [0] * case.size, (folder / "0.log").read_text()
    visits = [pickle.loads((folder / f"{rank}.pickle").read_bytes())[1] for rank in range(case.size)]
    return visits, [torch.load(folder / f"{step}.ckpt") for step in range(case.batches + 1)]


def draw(seed, root):
    """Seeds take the layouts, faults and places in turn. Most lines are ours, and the rest those of the libraries."""
    layout, fault, place = (some[seed % len(some)] for some in (list(LAYOUTS), FAULTS, PLACES))
    choose = random.Random(seed)
    victim, is_ours = choose.randrange(JOB.size), choose.random() < 0.8
    visits = without_a_fault(layout, place, root)[0][victim]
    lines = [line for line in sorted(visits) if line[0].startswith(PACKAGE) == is_ours]
    line = choose.choices(lines, [min(visits[line], 4) for line in lines])[0]
    return Trial(layout, place, fault, victim, line, choose.randint(1, min(visits[line], 12)))


def check_checkpoint(path, clean):
    found = torch.load(path)
    expected = clean[found["global_step"]]
    for each in (found, expected):
        each["moments"] = [optimizer["state"] for optimizer in each["optimizer_states"]]
    for key in ("state_dict", "moments"):
        torch.testing.assert_close(found[key], expected[key], msg=lambda text, key=key: f"{path.name}, {key}: {text}")
    assert found["lr_schedulers"] == expected["lr_schedulers"], f"{path.name} has other learning rates"
    return found["global_step"]


def outcome(trial, folder, root):
    codes = launch(trial, folder)
    assert None not in codes, f"some ranks hang: {codes}"
    assert -signal.SIGSEGV not in codes, f"a rank has crashed: {codes}"
    clean = without_a_fault(trial.layout, trial.place, root)[1]
    steps = {path.stem: check_checkpoint(path, clean) for path in folder.glob("*.ckpt")}
    patterns = ["*.ckpt", "*.log", "*.pickle", "struck"]
    if trial.fault == "kill" and "os.replace(" in linecache.getline(*trial.line):  # as docs/errors.md says
        patterns.append(".*.tmp")
    known = itertools.chain(*[folder.glob(pattern) for pattern in patterns])
    assert "saved" in steps and set(folder.iterdir()) == set(known), f"it has left {os.listdir(folder)}"
    if any(codes):
        assert all(codes), f"only some ranks have failed: {codes}"
        return "all exited"
    expected = reference(replace(LAYOUTS[trial.layout], batches=steps["afterwards"]))
    for rank in range(JOB.size):
        torch.testing.assert_close(pickle.loads((folder / f"{rank}.pickle").read_bytes())[0], expected)
    return "in step" if (folder / "struck").exists() else "line not reached"


def main(root, *seeds):
    root = Path(root)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's shell has it ignored.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    train(replace(JOB, size=1))  # so that the ranks find the kernels loaded
    gc.freeze()
    run_trials(draw, outcome, root, seeds)


if __name__ == "__main__":
    main(*sys.argv[1:])
