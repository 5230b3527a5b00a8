"""Train, search, save and resume a table of 50M x 64 on 2 ranks, with the time and peak memory of each stage.

Saving needs disk space for twice the table in --folder. Linux only, since it reads /proc.
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import harness
import lightning as L
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharedemb import SharedEmbedding, SharedEmbeddingStrategy

STEPS, RATE = 20, 2**-4


class Pushing(L.LightningModule):
    """Each step lowers every number of the last rows by exactly RATE, and moves 57,000 other rows."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table = SharedEmbedding(rows, 64)
        self.last = torch.arange(rows - 4, rows)

    def on_train_start(self) -> None:
        self.start = self.table(self.last).detach()

    def training_step(self, ids: Tensor, index: int) -> Tensor:
        return self.table(self.last).sum() + self.table(ids).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=RATE)


def memory(pids: list[int]) -> tuple[int, int, int]:
    """Summed PSS less mapped files, which the kernel can drop; the largest anonymous memory; and summed PSS."""
    found = [Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:] for pid in pids]
    fields = [{line.split(":")[0]: int(line.split()[1]) * 1024 for line in lines} for lines in found]
    return (
        sum(f["Pss_Anon"] + f["Pss_Shmem"] for f in fields),
        max(f["Anonymous"] for f in fields),
        sum(f["Pss"] for f in fields),
    )


@contextmanager
def stage(name: str) -> Iterator[None]:
    pids, done, peaks = [None, None], threading.Event(), [(0, 0, 0)]
    dist.all_gather_object(pids, os.getpid())

    def sample() -> None:
        while harness.rank() == 0 and not done.wait(0.5):
            peaks.append(memory(pids))

    thread, start = threading.Thread(target=sample, daemon=True), time.perf_counter()
    thread.start()
    yield
    seconds = time.perf_counter() - start
    done.set()
    thread.join()
    if harness.rank() == 0:
        held, anonymous, total = (max(column) / 1e9 for column in zip(*peaks, memory(pids)))
        print(f"| {name} | {seconds:.1f} | {total:.2f} | {held:.2f} | {anonymous:.2f} |", flush=True)
    harness.barrier()


def main(rows: int, path: str, resume: bool) -> None:
    torch.manual_seed(harness.rank())
    model, data = Pushing(rows), harness.Batches(torch.randint(rows - 4, (STEPS, 57_000)))
    trainer = harness.trainer(devices=2, strategy=SharedEmbeddingStrategy(), max_epochs=1 + resume)
    with stage(f"{'resume' if resume else 'initialise'} and train {STEPS} steps"):
        trainer.fit(model, data, ckpt_path=path if resume else None)
    last = model.table(model.last).detach()
    torch.testing.assert_close(last, model.start - STEPS * RATE, rtol=0, atol=2e-5)
    if resume:
        assert torch.equal(model.start, torch.load(path, mmap=True)["state_dict"]["table.weight"][-4:])
        return
    with stage("nearest, 4 queries"):
        assert torch.equal(model.table.nearest(last)[1][:, 0], model.last)
    with stage("save"):
        trainer.save_checkpoint(path)
    assert torch.equal(last, torch.load(path, mmap=True)["state_dict"]["table.weight"][-4:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000_000, 50_000_000])
    parser.add_argument("--folder", default=".")
    arguments = parser.parse_args()
    print(harness.hardware())
    for count in arguments.rows:
        print(f"\n{count:,} x 64, {count * 256 / 1e9:.2f} GB\n")
        print(
            "| stage | seconds | PSS, GB | PSS less mapped files, GB | anonymous in one rank, GB |\n"
            + "|---" * 5
            + "|",
            flush=True,
        )
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            for resuming in (False, True):
                harness.launch(main, 2, count, os.path.join(folder, "huge.ckpt"), resuming)
    print("The last rows held the right values after training, in the file, and after resuming.")
