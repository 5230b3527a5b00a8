"""Whole Trainer steps on one GPU, beside `nn.Embedding(sparse=True)` under Lightning's default strategy.

The rows of all tables go side by side into a linear layer, and Adagrad steps everything. The device is waited for only
at the two ends of the timed steps, so the host may run ahead, as it does in training. Contenders alternate within each
round, and must compute the same rows. FBGEMM's table-batched embedding is one of them wherever it is installed.

A second pass takes the time that the GPU is busy, its launches and its memory, since a profiler slows the host.

With `--device cpu` the batches are tiny, so that the times are those of Python.
"""

import argparse
import importlib.util
import math
import operator
import statistics
import sys
from dataclasses import dataclass, replace
from typing import Any

import harness
import lightning as L
import torch
from torch import Tensor, nn

from lightning_sharedemb import EmbeddingCollection, SharedEmbeddingStrategy

WIDTH = 64
READY_BATCHES = 8
HAS_FBGEMM = importlib.util.find_spec("fbgemm_gpu") is not None
LR, EPS = 0.01, 1e-3


@dataclass(frozen=True)
class Work:
    tables: int = 1
    rows: int = 2_000_000
    samples: int = 57_000
    bag: int = 1
    zipf: bool = True
    steps: int = 120

    def __str__(self) -> str:
        ids = f"{self.samples:,} x {self.bag} {'Zipf' if self.zipf else 'uniform'} ids"
        return f"{self.tables} x {self.rows:,} rows, {ids}"

    def contenders(self, device: str) -> list[str]:
        more = ["collection"] * (self.tables > 1) + ["in host memory"] * (self.samples == 57_000 and device == "cuda")
        return ["torch", *["FBGEMM"] * HAS_FBGEMM, "ours", *more, "no embedding"]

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


MANY = Work(tables=26, rows=80_000, samples=8_192, steps=48)
CASES = {
    "cuda": [
        Work(),
        Work(zipf=False),
        Work(samples=1_000_000, steps=48),
        Work(samples=1_000_000, steps=48, zipf=False),
        MANY,
        replace(MANY, bag=8),
        replace(MANY, bag=20, steps=32),
    ],
    "cpu": [Work(rows=100, samples=4, steps=1000), Work(tables=26, rows=100, samples=4, steps=400)],
}


class TableBatched(nn.Module):
    """FBGEMM's bare operator, which TorchRec calls. It updates its rows during backward."""

    def __init__(self, work: Work, device: str) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

        super().__init__()
        place = (fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA)
        if device == "cpu":
            place = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
        self.operator = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(work.rows, WIDTH, *place)] * work.tables,
            optimizer=fbgemm.OptimType.EXACT_ADAGRAD,
            learning_rate=LR,
            eps=EPS,
        )
        for rows in self.operator.split_embedding_weights():
            rows.copy_(first_row(device))
        self.offsets = torch.arange(work.tables * work.samples + 1, device=device) * work.bag

    def forward(self, by_table: Tensor) -> Tensor:
        return self.operator(by_table.view(-1), self.offsets)


def first_row(device: str) -> Tensor:
    return torch.linspace(-1e-2, 1e-2, WIDTH, device=device)


class Model(L.LightningModule):
    def __init__(self, contender: str, work: Work, device: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.contender, self.work = contender, work
        self.head = nn.Linear(work.tables * WIDTH, 1)
        if contender == "no embedding":
            self.given = torch.ones(work.samples, work.tables * WIDTH, device=device)
        elif contender == "FBGEMM":
            self.tables: Any = TableBatched(work, device)
        else:
            tables = [self.table(device) for _ in range(work.tables)]
            self.tables = EmbeddingCollection(tables) if contender == "collection" else nn.ModuleList(tables)

    def table(self, device: str) -> nn.Module:
        values = first_row(device).repeat(self.work.rows, 1)
        if self.work.bag > 1:
            return nn.EmbeddingBag.from_pretrained(values, freeze=False, sparse=True, mode="sum")
        return nn.Embedding.from_pretrained(values, freeze=False, sparse=True)

    def look_up(self, by_table: Tensor, by_sample: Tensor) -> Tensor:
        if self.contender == "no embedding":
            return self.given.detach().requires_grad_()
        if self.contender == "collection":
            return self.tables(by_sample)
        if self.contender == "FBGEMM":
            return self.tables(by_table)
        parts = [table(ids) for table, ids in zip(self.tables, by_table)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def training_step(self, batch: tuple[Tensor, Tensor, Tensor], index: int) -> Tensor:
        rows = self.look_up(*batch[:2])
        if index == self.work.steps - 1:
            self.probe = rows.detach()[:64].cpu()
        return (self.head(rows).view(-1) - batch[2]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=LR, eps=EPS)


def fit(contender: str, work: Work, batches: list[Any], device: str, span: harness.Span) -> Tensor:
    """Some rows as the last step saw them."""
    model = Model(contender, work, device)
    strategy: Any = "auto"
    if contender not in ("torch", "FBGEMM", "no embedding"):
        strategy = SharedEmbeddingStrategy(transport="shared_memory" if contender == "in host memory" else "auto")
    harness.fit_within(span, model, batches, accelerator=device, strategy=strategy)
    return model.probe


def time_steps(work: Work, device: str, rounds: int) -> None:
    batches, times = work.batches(device), {name: [] for name in work.contenders(device)}
    for _ in range(rounds):
        probes = {}
        for name, found in times.items():
            probes[name] = fit(name, work, batches, device, span := harness.Span(work.steps // 4, work.steps - 1))
            found.append(span.milliseconds)
        for name in probes.keys() - {"no embedding"}:
            torch.testing.assert_close(probes[name], probes["torch"], rtol=0, atol=1e-3)
    print(work)
    for name, found in times.items():
        speeds = [
            f"{statistics.median(times[peer]) / statistics.median(found):6.2f}x {peer}'s speed"
            for peer in ("torch", "FBGEMM")
            if peer in times
        ]
        extra = statistics.median(map(operator.sub, found, times["no embedding"]))
        print(f"  {name:<16}{harness.spread(found):<26}{''.join(speeds)}{extra:7.2f} more than none")


def profile_steps(work: Work) -> None:
    print(work := replace(work, steps=READY_BATCHES + 5))
    batches = work.batches("cuda")
    for name in work.contenders("cuda"):
        fit(name, work, batches, "cuda", span := harness.DeviceSpan(4, work.steps - 1))
        print(f"  {name:<16}{span}")


def main(device: str, rounds: int, only: list[int] | None) -> None:
    works = [work for number, work in enumerate(CASES[device]) if not only or number in only]
    print(f"Milliseconds per step on {harness.hardware(device)}")
    for work in works:
        time_steps(work, device, rounds)
        sys.stdout.flush()
    if device == "cuda":
        print("The GPU's part in each step")
        for work in works:
            profile_steps(work)
            sys.stdout.flush()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=list(CASES), default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", type=int, nargs="+", help="numbers of the cases to run, from 0")
    arguments = parser.parse_args()
    harness.launch(main, 1, arguments.device, arguments.rounds, arguments.only, seconds=500)
