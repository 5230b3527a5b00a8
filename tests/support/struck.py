"""Strike a fit that resumes from its rescue checkpoint, at a random call, and say what came of it.

Arguments: a folder, then seeds. Each trial forks its processes from this one.
"""

import atexit
import gc
import json
import logging
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import lightning as L
import psutil
import torch
from lightning.pytorch import callbacks

from tests.support.interrupted import Job, Rescuing, Scheduled, check_file, fit, trainer_for, unbroken
from tests.support.models import plain, shared
from tests.support.ranks import free_port, settle
from tests.support.sweeps import run_trials

SECONDS = 20
FIRST_STEP = 1
EMA = "ema" if hasattr(callbacks, "EMAWeightAveraging") else None
JOBS = (Job(EMA, accumulate=2), Job("swa"))
PHASES = ("validation", "set-up", "averaging", "resuming")
FAULTS = (
    ("rank", "SIGINT"),
    ("rank", "error"),
    ("parent", "SIGINT"),
    ("parent", "error"),
    ("parent", "SIGKILL"),
    ("rank", "SIGTERM"),
    ("parent", "SIGTERM"),
    ("rank", "error"),
    ("rank", "SIGINT"),
    ("all", "SIGINT"),
    ("parent itself", "SIGINT"),
)
OTHER_FILE = b"the only copy of some data"


class Layout(NamedTuple):
    job: Job
    transport: str
    forks: bool
    """Otherwise an outside launcher has started the ranks."""


class Trial(NamedTuple):
    layout: Layout
    victim: str | None = None
    fault: str | None = None
    counter: str = "parent"
    """The process that counts its calls: a rank's number, or the parent."""
    phase: str | None = None
    call: int = 0


class Striker(L.Callback):
    """Counts the calls of Python functions in each phase, and strikes at one."""

    def __init__(self, trial, folder):
        self.trial, self.folder = trial, folder
        self.calls, self.phase, self.parent = dict.fromkeys((*PHASES, "launch", None), 0), None, os.getpid()

    def start(self, name):
        self.name, self.phase = name, "launch" if name == "parent" else "set-up"
        sys.settrace(self.trace if self.trial.fault is None or name == self.trial.counter else None)

    def on_fit_start(self, trainer, module):
        self.phase = "resuming"

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.phase = "resuming"

    def on_train_batch_start(self, trainer, module, batch, index):
        self.phase = "averaging" if trainer.current_epoch == 1 and index in (1, 2) else None

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.current_epoch == 1 and index == 3:
            self.phase = "validation"

    def on_train_end(self, trainer, module):
        sys.settrace(None)
        if self.trial.fault is None:
            self.report()

    def report(self):
        (self.folder / f"{self.name}.json").write_text(json.dumps(self.calls))

    def trace(self, frame, event, _):
        self.calls[self.phase] += 1
        if (self.phase, self.calls[self.phase]) == (self.trial.phase, self.trial.call):
            sys.settrace(None)
            (self.folder / "struck").write_text("".join(traceback.format_stack(frame)))
            self.strike(self.trial.victim, self.trial.fault)

    def strike(self, victim, fault):
        if (victim, fault) == ("rank", "error"):
            raise MemoryError("injected")
        process = {"rank": os.getpid(), "all": -os.getpgrp()}.get(victim, self.parent)
        os.kill(process, signal.SIGUSR2 if fault == "error" else signal.Signals[fault])
        # A process frees its memory before it closes its pipes, and so short a run could end in the meantime.
        while fault == "SIGKILL" and os.getppid() == self.parent:
            time.sleep(0.001)


class Starting(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == FIRST_STEP and not trainer.fit_loop._should_accumulate():
            trainer.save_checkpoint(self.path)


def raise_an_error(*_):
    raise MemoryError("injected")


def be_the_script(trial, folder, rank):
    """With forks it is their parent, and otherwise a rank."""
    (job, transport, forks), striker = trial.layout, Striker(trial, folder)
    after = [Rescuing(folder / "files", "rescue")]
    if not (folder / "files" / "rescue.ckpt").exists():
        after = [Starting(folder / "first.ckpt")]
    strategy = {"transport": transport, "start_method": "fork" if forks else "auto"}
    trainer = trainer_for(job, 2, strategy, [striker], after, default_root_dir=folder / "files")
    model = Scheduled(job, shared() if transport == "collective" else plain())
    signal.signal(signal.SIGUSR2, raise_an_error)
    if forks:
        torch.cuda._is_in_bad_fork = lambda: False  # A real script would be no fork, and this one uses no GPU.
        launcher = trainer.strategy.launcher
        as_child = launcher._wrapping_function
        launcher._wrapping_function = lambda index, *rest: striker.start(str(index)) or as_child(index, *rest)
    try:
        striker.start("parent" if forks else str(rank))
        fit(trainer, model)
        sys.settrace(None)
        if forks:
            striker.report()
    except BaseException:
        traceback.print_exc()
    if psutil.Process().children():
        (folder / "outlived").touch()


def launch(trial, folder, first=None):
    """Returns when every process has gone."""
    for name in ("files", "tmp"):
        (folder / name).mkdir(parents=True)
    (folder / "files" / "data.csv").write_bytes(OTHER_FILE)
    if first:
        shutil.copy(first, folder / "files" / "rescue.ckpt")
    port, scripts = free_port(), {}
    for rank in range(1 if trial.layout.forks else 2):
        ended, alive = os.pipe()
        if not (process := os.fork()):
            try:
                os.setsid()
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
                os.environ.update({} if trial.layout.forks else {"LOCAL_RANK": str(rank)})
                tempfile.tempdir = str(folder / "tmp")
                for stream in (1, 2):
                    os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
                be_the_script(trial, folder, rank)
            finally:
                os._exit(0)
        os.close(alive)
        scripts[ended] = process
    try:
        assert wait(list(scripts), 3 * SECONDS), "it hangs"
        # A rank that has not met the others yet cannot tell them of its error. Its launcher ends them.
        deadline = time.monotonic() + (1 if trial.phase == "set-up" else SECONDS)
        has_ended = all(wait([ended], max(0, deadline - time.monotonic())) for ended in scripts)
        assert has_ended or trial.phase == "set-up", "a rank hangs"
    finally:
        for ended, process in scripts.items():
            with suppress(ProcessLookupError):
                os.killpg(process, signal.SIGKILL)
            os.waitpid(process, 0)
            os.close(ended)


@cache
def first_checkpoint(job, root):
    folder = root / f"first of {job.average}"
    launch(Trial(Layout(job, "shared_memory", False)), folder)
    return folder / "first.ckpt"


@cache
def calls(layout, root):
    """Of each process in each phase, without a fault."""
    folder = root / f"{layout.job.average}, {layout.transport}, {layout.forks}"
    launch(Trial(layout), folder, first_checkpoint(layout.job, root))
    found = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    assert len(found) == 2 + layout.forks, (folder / "0.log").read_text()
    return found


def draw(seed, root):
    """Seeds take the faults and phases in turn. The first few have one layout, which spares a short run the others."""
    choose, (victim, fault) = random.Random(seed), FAULTS[seed % len(FAULTS)]
    layout = Layout(JOBS[0], "shared_memory", True)
    if seed >= len(FAULTS):
        forks = victim != "rank" or choose.random() < 0.3
        layout = Layout(choose.choice(JOBS), choose.choice(["shared_memory", "collective"]), forks)
    counter, phase = str(choose.randrange(2)), PHASES[seed % len(PHASES)]
    if victim == "parent itself":
        counter, phase = "parent", "launch"
    return Trial(layout, victim, fault, counter, phase, choose.randint(1, calls(layout, root)[counter][phase]))


def outcome(trial, folder, root):
    first, target = first_checkpoint(trial.layout.job, root), folder / "files" / "rescue.ckpt"
    launch(trial, folder, first)
    assert not (folder / "outlived").exists(), "a rank has outlived its parent's fit"
    left = [path.name for path in (folder / "tmp").iterdir() if not path.name.startswith("torchinductor")]
    assert not left, f"it has left {left}"
    assert sorted(os.listdir(folder / "files")) == ["data.csv", "rescue.ckpt"], os.listdir(folder / "files")
    assert (folder / "files" / "data.csv").read_bytes() == OTHER_FILE
    if target.read_bytes() == first.read_bytes():
        return "kept" if (folder / "struck").exists() else "call not reached"
    assert check_file(target, trial.layout.job) > FIRST_STEP
    return "replaced"


def main(root, *seeds):
    root = Path(root)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's shell has it ignored.
    settle()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    unbroken(JOBS[0])
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks
    run_trials(draw, outcome, root, seeds)


if __name__ == "__main__":
    main(*sys.argv[1:])
