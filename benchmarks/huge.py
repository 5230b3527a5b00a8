"""Train, search, save and resume a table of 50M x 64 on 2 ranks, with the time and the peak memory of each stage.

Saving is set against a plain write and fsync of as many bytes, and resuming against a plain read of the checkpoint into
fresh memory. Both reads start with none of the file in the system's cache, unless --cached is given. --folder needs
space for twice the checkpoint, since the plain write is made beside it. The steps of all dtypes are timed in one run,
which holds a table of each. Linux only, since it reads /proc.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import harness
import lightning as L
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sharedemb import SharedEmbedding, SharedEmbeddingStrategy

STEPS, RATE, PIECE_BYTES = 20, 2**-4, 4 << 20
OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}


class Pushing(L.LightningModule):
    """Each step lowers every number of the last rows, and moves 57,000 other rows."""

    def __init__(self, rows: int, storage: str, optimizer: str) -> None:
        super().__init__()
        self.table = SharedEmbedding(rows, 64, storage_dtype=getattr(torch, storage))
        self.last = torch.arange(rows - 4, rows)
        self.optimizer = optimizer

    def on_train_start(self) -> None:
        self.start = self.table(self.last).detach()
        self.ready = time.perf_counter()

    def training_step(self, ids: Tensor, index: int) -> Tensor:
        return self.table(self.last).sum() + self.table(ids).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return OPTIMIZERS[self.optimizer](self.parameters(), lr=RATE)

    def check_last_rows(self, steps: range) -> None:
        """Rounding to 16 bits is right only on average."""
        distance = RATE * sum(1 if self.optimizer == "sgd" else (step + 1) ** -0.5 for step in steps)
        error = self.table(self.last).detach() - (self.start - distance)
        assert error.abs().max() < 1e-4 if self.table.storage_dtype is None else error.mean().abs() < 0.05


def memory(pids: list[int]) -> int:
    """Summed PSS less mapped files, which the kernel can drop."""
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))


def report(name: str, value: str) -> None:
    if harness.rank() == 0:
        print(f"| {name} | {value} |", flush=True)


@contextmanager
def stage(name: str, folder: str) -> Iterator[dict[str, float]]:
    """Gives a dictionary that has the seconds, and the most disk that was taken, once the block has ended."""
    pids, done, peaks, result = [None, None], threading.Event(), [], {}
    dist.all_gather_object(pids, os.getpid())
    disk_before = shutil.disk_usage(folder).used

    def sample() -> None:
        while harness.rank() == 0 and not done.wait(1):
            peaks.append((memory(pids), shutil.disk_usage(folder).used))

    thread, start = threading.Thread(target=sample, daemon=True), time.perf_counter()
    thread.start()
    yield result
    seconds = time.perf_counter() - start
    done.set()
    thread.join()
    held, disk = map(max, zip(*peaks, (memory(pids), shutil.disk_usage(folder).used)))
    result.update(start=start, seconds=seconds, disk=disk - disk_before)
    report(name, f"{seconds:.1f} s, {held / 1e9:.2f} GB of memory")
    harness.barrier()


def plain_write(path: str, size: int) -> float:
    piece, start = memoryview(np.random.default_rng(0).bytes(PIECE_BYTES)), time.perf_counter()
    with open(path, "wb", buffering=0) as file:
        for written in range(0, size, PIECE_BYTES):
            file.write(piece[: size - written])
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    os.unlink(path)
    return seconds


def plain_read(path: str) -> float:
    start, room = time.perf_counter(), np.empty(os.path.getsize(path), np.uint8)
    with open(path, "rb", buffering=0) as file:
        for first in range(0, len(room), PIECE_BYTES):
            file.readinto(room[first : first + PIECE_BYTES])
    return time.perf_counter() - start


def drop_from_cache(path: str) -> None:
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def prepare(rows: int, storage: str, options: argparse.Namespace, epochs: int) -> tuple[L.Trainer, Pushing, object]:
    torch.manual_seed(harness.rank())
    strategy = SharedEmbeddingStrategy(transport=options.transport)
    trainer = harness.trainer(devices=2, strategy=strategy, max_epochs=epochs)
    batches = harness.Batches(torch.randint(rows - 4, (STEPS, 57_000)))
    return trainer, Pushing(rows, storage, options.optimizer), batches


def saved_last_rows(path: str) -> Tensor:
    return torch.load(path, mmap=True)["state_dict"]["table.weight"][-4:].float()


def train_and_save(rows: int, storage: str, options: argparse.Namespace, path: str) -> None:
    (trainer, model, batches), folder = prepare(rows, storage, options, 1), os.path.dirname(path)
    with stage(f"initialise, and train {STEPS} steps", folder):
        trainer.fit(model, batches)
    model.check_last_rows(range(STEPS))
    last = model.table(model.last).detach()
    with stage("nearest, 4 queries", folder):
        assert torch.equal(model.table.nearest(last)[1][:, 0], model.last)
    with stage("save", folder) as saving:
        trainer.save_checkpoint(path)
    assert torch.equal(last, saved_last_rows(path))
    if harness.rank() == 0:
        size = os.path.getsize(path)
        drop_from_cache(path)
        plain = plain_write(f"{path}.plain", size)
        report("a plain write", f"{plain:.1f} s, so saving takes {saving['seconds'] / plain:.2f} times as long")
        report("disk while saving", f"{saving['disk'] / size:.2f} times the file of {size / 1e9:.2f} GB")
    harness.barrier()


def resume(rows: int, storage: str, options: argparse.Namespace, path: str) -> None:
    trainer, model, batches = prepare(rows, storage, options, 2)
    if harness.rank() == 0:
        if options.cached:
            plain_read(path)
        plain = plain_read(path)
        if not options.cached:
            drop_from_cache(path)
    with stage(f"resume, and train {STEPS} steps", os.path.dirname(path)) as resuming:
        trainer.fit(model, batches, ckpt_path=path)
    if harness.rank() == 0:
        seconds = model.ready - resuming["start"]
        report("resume, until the first step", f"{seconds:.1f} s")
        report("a plain read", f"{plain:.1f} s, so resuming takes {seconds / plain:.2f} times as long")
    assert torch.equal(model.start, saved_last_rows(path))
    model.check_last_rows(range(STEPS, 2 * STEPS))


class InTurns(L.LightningModule):
    """Its steps go to each of some tables in turn, so that all see the same noise of the machine."""

    def __init__(self, rows: int, storages: list[str]) -> None:
        super().__init__()
        self.tables = nn.ModuleList(SharedEmbedding(rows, 64, storage_dtype=getattr(torch, each)) for each in storages)

    def training_step(self, ids: Tensor, index: int) -> Tensor:
        return self.tables[index % len(self.tables)](ids).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=RATE)


def compare_steps(rows: int, options: argparse.Namespace) -> None:
    torch.manual_seed(harness.rank())
    storages, clock = options.storage, harness.Clock()
    batches = harness.Batches(torch.randint(rows, (200 * len(storages), 57_000)))
    strategy = SharedEmbeddingStrategy(transport=options.transport)
    harness.trainer(devices=2, strategy=strategy, callbacks=[clock]).fit(InTurns(rows, storages), batches)
    times = clock.milliseconds(warm_up=5 * len(storages))
    for place, storage in enumerate(storages):
        report(storage, f"{statistics.median(times[place :: len(storages)]):.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000_000, 50_000_000])
    parser.add_argument("--storage", nargs="+", default=["float32", "bfloat16"], help="the dtypes of the rows")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="sgd")
    parser.add_argument("--transport", choices=harness.TRANSPORTS, default="shared_memory")
    parser.add_argument("--cached", action="store_true")
    parser.add_argument("--folder", default=".")
    arguments = parser.parse_args()
    print(harness.hardware())
    for count in arguments.rows:
        for dtype in arguments.storage:
            print(f"\n| {count:,} x 64 in {dtype} | |\n|---|---|", flush=True)
            with tempfile.TemporaryDirectory(dir=arguments.folder) as temporary:
                for work in (train_and_save, resume):
                    harness.launch(work, 2, count, dtype, arguments, os.path.join(temporary, "huge.ckpt"))
        print(f"\n| {count:,} x 64 | a step with SGD |\n|---|---|", flush=True)
        harness.launch(compare_steps, 2, count, arguments)
    print("\nThe last rows held the right values after training, in the file, and after resuming.")
