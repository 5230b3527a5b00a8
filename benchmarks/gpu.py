"""Whole Trainer steps on one GPU, beside `nn.Embedding(sparse=True)` under Lightning's default strategy.

The rows of all tables go side by side into a linear layer, and Adagrad steps everything. The device is waited for only
at the two ends of the timed steps, so the host may run ahead, as it does in training. Contenders alternate within each
round, and must compute the same rows.

With `--device cpu` the batches are tiny, so that the times are those of Python.
"""

import argparse
import math
import operator
import statistics
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

import harness
import lightning as L
import torch
from torch import Tensor, nn

from lightning_sharedemb import EmbeddingCollection, SharedEmbeddingStrategy

WIDTH = 64
READY_BATCHES = 8


@dataclass(frozen=True)
class Work:
    tables: int = 1
    rows: int = 2_000_000
    samples: int = 57_000
    bag: int = 1
    zipf: bool = True
    steps: int = 200

    def __str__(self) -> str:
        ids = f"{self.samples:,} x {self.bag} {'Zipf' if self.zipf else 'uniform'} ids"
        return f"{self.tables} x {self.rows:,} rows, {ids}"

    def contenders(self, device: str) -> list[str]:
        more = ["collection"] * (self.tables > 1) + ["in host memory"] * (self.samples == 57_000 and device == "cuda")
        return ["torch", "ours", *more, "no embedding"]

    def batches(self, device: str) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each has its ids by table and by sample, and its targets."""
        torch.manual_seed(1)
        draws = torch.rand(READY_BATCHES, self.tables, self.samples, self.bag, dtype=torch.float64, device=device)
        if self.zipf:  # The prime scatters the frequent ids over the table.
            ids = ((draws * math.log(self.rows)).exp().long() - 1) * 7919 % self.rows
        else:
            ids = (draws * self.rows).long()
        ids = ids.squeeze(-1)
        ready = [(some, some.transpose(0, 1).contiguous(), torch.randn(self.samples, device=device)) for some in ids]
        return [ready[step % READY_BATCHES] for step in range(self.steps)]


MANY = Work(tables=26, rows=80_000, samples=8_192, steps=80)
CASES = {
    "cuda": [
        Work(),
        Work(zipf=False),
        Work(samples=1_000_000, steps=80),
        Work(samples=1_000_000, steps=80, zipf=False),
        MANY,
        replace(MANY, bag=8),
    ],
    "cpu": [Work(rows=100, samples=4, steps=1000), Work(tables=26, rows=100, samples=4, steps=400)],
}


class Model(L.LightningModule):
    def __init__(self, contender: str, work: Work, device: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.contender, self.work = contender, work
        self.head = nn.Linear(work.tables * WIDTH, 1)
        self.marks: list[float] = []
        if contender == "no embedding":
            self.given = torch.ones(work.samples, work.tables * WIDTH, device=device)
        else:
            tables = [self.table(device) for _ in range(work.tables)]
            self.tables = EmbeddingCollection(tables) if contender == "collection" else nn.ModuleList(tables)

    def table(self, device: str) -> nn.Module:
        values = torch.linspace(-1e-2, 1e-2, WIDTH, device=device).repeat(self.work.rows, 1)
        if self.work.bag > 1:
            return nn.EmbeddingBag.from_pretrained(values, freeze=False, sparse=True, mode="sum")
        return nn.Embedding.from_pretrained(values, freeze=False, sparse=True)

    def look_up(self, by_table: Tensor, by_sample: Tensor) -> Tensor:
        if self.contender == "no embedding":
            return self.given.detach().requires_grad_()
        if self.contender == "collection":
            return self.tables(by_sample)
        parts = [table(ids) for table, ids in zip(self.tables, by_table)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def training_step(self, batch: tuple[Tensor, Tensor, Tensor], index: int) -> Tensor:
        if index in (self.work.steps // 4, self.work.steps - 1):
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())
        rows = self.look_up(*batch[:2])
        if index == self.work.steps - 1:
            self.probe = rows.detach()[:64].cpu()
        return (self.head(rows).view(-1) - batch[2]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=0.01, eps=1e-3)


def fit(contender: str, work: Work, batches: list[Any], device: str) -> tuple[float, Tensor]:
    """The mean step in milliseconds, and some rows as the last step saw them."""
    model = Model(contender, work, device)
    strategy: Any = "auto"
    if contender not in ("torch", "no embedding"):
        strategy = SharedEmbeddingStrategy(transport="shared_memory" if contender == "in host memory" else "auto")
    harness.trainer(accelerator=device, devices=1, strategy=strategy).fit(model, harness.Batches(batches))
    return (model.marks[1] - model.marks[0]) / (work.steps - 1 - work.steps // 4) * 1e3, model.probe


def main(device: str, rounds: int, only: list[int] | None) -> None:
    print(f"Milliseconds per step on {harness.hardware(device)}")
    for number, work in enumerate(CASES[device]):
        if only and number not in only:
            continue
        batches, times = work.batches(device), {name: [] for name in work.contenders(device)}
        for _ in range(rounds):
            probes = {}
            for name, found in times.items():
                milliseconds, probes[name] = fit(name, work, batches, device)
                found.append(milliseconds)
            for name in probes.keys() - {"no embedding"}:
                torch.testing.assert_close(probes[name], probes["torch"], rtol=0, atol=1e-3)
        print(work)
        for name, found in times.items():
            speed = statistics.median(times["torch"]) / statistics.median(found)
            extra = statistics.median(map(operator.sub, found, times["no embedding"]))
            print(f"  {name:<16}{harness.spread(found):<24}{speed:5.2f}x torch's speed{extra:7.2f} more than none")
        sys.stdout.flush()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=list(CASES), default="cuda")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", type=int, nargs="+", help="numbers of the cases to run, from 0")
    arguments = parser.parse_args()
    harness.launch(main, 1, arguments.device, arguments.rounds, arguments.only, seconds=500)
