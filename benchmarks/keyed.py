"""A keyed table on 2 ranks: its step beside a fixed table's, its memory, and that memory as keys drift. Linux only."""

import argparse
import gc
import os
import re
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import harness
import lightning as L
import torch
import torch.distributed as dist
import workload
from torch import Tensor, nn

from lightning_sharedemb import KeyedEmbedding, SharedEmbeddingStrategy

RANKS, WIDTH, KEYS = 2, 64, 57_000
SCATTER = 0x5851F42D4C957F2D
"""Odd, so that multiplying by it turns distinct ids into distinct keys all over int64."""


class Keyed(workload.Ours):
    def table(self, rows: int) -> nn.Module:
        return KeyedEmbedding(self.work.width)


class Stream:
    """Batches that are made when they are needed, so that they hold no memory."""

    def __init__(self, steps: int, make: Callable[[int], Tensor]) -> None:
        self.steps, self.make = steps, make

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Tensor]:
        return (self.make(step) * SCATTER for step in range(self.steps))


class Pushing(L.LightningModule):
    def __init__(self, optimizer: str = "Adagrad", **options: Any) -> None:
        super().__init__()
        self.table, self.optimizer_name = KeyedEmbedding(WIDTH, **options), optimizer

    def training_step(self, keys: Tensor, index: int) -> Tensor:
        return self.table(keys).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return getattr(torch.optim, self.optimizer_name)(self.parameters(), lr=0.01)


def new_keys(step: int) -> Tensor:
    return torch.arange(KEYS) + KEYS * (RANKS * step + harness.rank())


def speed(transport: str, rounds: int) -> None:
    """The second of two epochs is timed, so Zipf keys are known by then. New keys never come twice."""
    work = workload.Work(steps=24)
    zipf = work.batches(harness.rank())
    uniform = workload.Work(steps=24, zipf=False).batches(harness.rank())
    new = [(new_keys(step).view_as(ids), targets) for step, (ids, targets) in enumerate(zipf * 2)]
    runs = {
        "fixed, Zipf": (workload.Ours, zipf * 2),
        "keyed, known Zipf": (Keyed, [(ids * SCATTER, targets) for ids, targets in zipf * 2]),
        "fixed, uniform": (workload.Ours, uniform * 2),
        "keyed, all new": (Keyed, [(ids * SCATTER, targets) for ids, targets in new]),
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, (kind, batches) in runs.items():
            gc.collect()
            clock, strategy = harness.Clock(), SharedEmbeddingStrategy(transport=transport)
            harness.trainer(devices=RANKS, strategy=strategy, callbacks=[clock]).fit(
                kind(work), harness.Batches(batches)
            )
            times[name].append(statistics.mean(clock.milliseconds(warm_up=work.steps)))
    if harness.rank() == 0:
        for name, some in times.items():
            print(f"{transport}, {name}: {harness.spread(some)} ms", flush=True)


def held_bytes(pids: list[int]) -> int:
    """The ranks' anonymous memory, and all shared memory of the machine, which has rows that no rank has mapped."""
    files = [("/proc/meminfo", "Shmem"), *[(f"/proc/{pid}/status", "RssAnon") for pid in pids]]
    return sum(int(re.findall(rf"{name}:\s*(\d+)", Path(path).read_text())[0]) * 1024 for path, name in files)


class Peak:
    """The most that all ranks have held since it was last asked."""

    def __init__(self) -> None:
        self.pids: list[Any] = [None] * RANKS
        dist.all_gather_object(self.pids, os.getpid())
        self.most, self.done = 0, threading.Event()
        self.thread = threading.Thread(target=self.sample, daemon=True)
        if harness.rank() == 0:
            self.thread.start()

    def sample(self) -> None:
        while not self.done.wait(0.02):
            self.most = max(self.most, held_bytes(self.pids))

    def take(self) -> int:
        most, self.most = max(self.most, held_bytes(self.pids)), 0
        return most

    def close(self) -> None:
        self.done.set()
        if harness.rank() == 0:
            self.thread.join()
        harness.barrier()


def footprint(transport: str, optimizer: str, keys: int) -> None:
    """Over what the ranks hold after a short run and a save, which load the libraries and the kernels."""

    def fit(steps: int) -> tuple[L.Trainer, Pushing]:
        model = Pushing(optimizer)
        trainer = harness.trainer(devices=RANKS, strategy=SharedEmbeddingStrategy(transport=transport))
        trainer.fit(model, Stream(steps, new_keys))
        return trainer, model

    with tempfile.TemporaryDirectory() as folder:
        fit(1)[0].save_checkpoint(f"{folder}/first.ckpt")
        gc.collect()
        peak = Peak()
        before = peak.take()
        trainer, model = fit(-(-keys // (KEYS * RANKS)))
        growing, count = peak.take() - before, len(model.table)
        trainer.save_checkpoint(f"{folder}/last.ckpt")
        saving = peak.take() - before
        peak.close()
    if harness.rank() == 0:
        needed = count * WIDTH * 4 * (2 if optimizer == "Adagrad" else 1)
        print(
            f"{transport}, {optimizer}, {count:,} keys: rows and state are {needed / 1e9:.2f} GB, and the peak is"
            f" {growing / needed - 1:.1%} more while growing and {saving / needed - 1:.1%} more while saving",
            flush=True,
        )


def drift(days: int = 100, steps: int = 10) -> None:
    """Each day, 100,000 of the 500,000 keys in use are replaced. A key is forgotten after three days."""
    peak = Peak()

    class Report(L.Callback):
        def on_train_batch_end(self, trainer: L.Trainer, model: Any, *_: Any) -> None:
            day, rest = divmod(trainer.global_step, steps)
            if not rest and day in (10, 25, 50, days) and trainer.is_global_zero:
                print(f"day {day}: {len(model.table):,} keys, {peak.take() / 1e6:.0f} MB with Python and torch")

    torch.manual_seed(harness.rank())
    batches = Stream(days * steps, lambda step: 100_000 * (step // steps) + torch.randint(500_000, (KEYS,)))
    trainer = harness.trainer(devices=RANKS, strategy=SharedEmbeddingStrategy(), callbacks=[Report()])
    trainer.fit(Pushing(admit_after=1, evict_after=3 * steps), batches)
    peak.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory", "drift"])
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"Width {WIDTH}, {KEYS:,} keys a step on each of {RANKS} ranks; {harness.hardware()}")
    if args.what == "drift":
        harness.launch(drift, RANKS)
    for name in harness.TRANSPORTS:
        if args.what == "speed":
            harness.launch(speed, RANKS, name, args.rounds)
        elif args.what == "memory":
            for optimizer_name in ("SGD", "Adagrad"):
                harness.launch(footprint, RANKS, name, optimizer_name, args.keys)
