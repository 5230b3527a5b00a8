"""Whole Trainer steps on one GPU, beside `nn.Embedding(sparse=True)` under Lightning's default strategy.

The rows of all tables go side by side into a linear layer, and Adagrad steps everything. The device is waited for only
at the two ends of the timed steps, so the host may run ahead, as it does in training. Contenders alternate within each
round, and must compute the same rows. FBGEMM's table-batched embedding is one of them wherever it is installed.

A second pass takes the time that the GPU is busy, its launches and its memory, since a profiler slows the host.

With `--stores` the work is that of keyed tables, whose keys are all known, and of a table that is five times the memory
allowed. Every batch of the latter is new.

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

from lightning_sharedemb import EmbeddingCollection, KeyedEmbedding, SharedEmbeddingStrategy

WIDTH = 64
CACHED_SHARE = 0.2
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
    ready: int = 8
    """The batches that differ."""
    unprofiled: int = 4
    """The steps that come before those of the second pass."""
    only: tuple[str, ...] = ()
    """The contenders, if not the usual ones. The others must agree with the first."""

    def __str__(self) -> str:
        ids = f"{self.samples:,} x {self.bag} {'Zipf' if self.zipf else 'uniform'} ids"
        return f"{self.tables} x {self.rows:,} rows, {ids}"

    def contenders(self, device: str) -> list[str]:
        if self.only:
            return [name for name in self.only if HAS_FBGEMM or "FBGEMM" not in name] + ["no embedding"]
        more = ["collection"] * (self.tables > 1) + ["in host memory"] * (self.samples == 57_000 and device == "cuda")
        return ["torch", *["FBGEMM"] * HAS_FBGEMM, "ours", *more, "no embedding"]

    def batches(self, device: str) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each has its ids by table and by sample, and its targets."""
        torch.manual_seed(1)
        draws = torch.rand(self.ready, self.tables, self.samples, self.bag, dtype=torch.float64, device=device)
        if self.zipf:  # The prime scatters the frequent ids over the table.
            ids = ((draws * math.log(self.rows)).exp().long() - 1) * 7919 % self.rows
        else:
            ids = (draws * self.rows).long()
        ids = ids.squeeze(-1)
        ready = [(some, some.transpose(0, 1).contiguous(), torch.randn(self.samples, device=device)) for some in ids]
        return [ready[step % self.ready] for step in range(self.steps)]


MANY = Work(tables=26, rows=80_000, samples=8_192, steps=48)
KEYED = "ours", "keyed"
TOO_LARGE = Work(
    samples=1_000_000, steps=100, ready=100, unprofiled=40, only=("in host memory", "cached", "FBGEMM cached")
)
CASES = {
    "stores": [
        Work(only=KEYED),
        Work(samples=1_000_000, steps=48, only=KEYED),
        replace(MANY, only=("collection", "keyed")),
        TOO_LARGE,
        replace(TOO_LARGE, zipf=False),
    ],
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

    def __init__(self, work: Work, device: str, is_cached: bool) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

        super().__init__()
        location = fbgemm.EmbeddingLocation.MANAGED_CACHING if is_cached else fbgemm.EmbeddingLocation.DEVICE
        place = (location, fbgemm.ComputeDevice.CUDA)
        if device == "cpu":
            place = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
        self.operator = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(work.rows, WIDTH, *place)] * work.tables,
            optimizer=fbgemm.OptimType.EXACT_ADAGRAD,
            learning_rate=LR,
            eps=EPS,
            cache_load_factor=CACHED_SHARE,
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
        elif "FBGEMM" in contender:
            self.tables: Any = TableBatched(work, device, is_cached=contender != "FBGEMM")
        else:
            tables = [self.table(device) for _ in range(work.tables)]
            is_collected = contender in ("collection", "keyed") and work.tables > 1
            self.tables = EmbeddingCollection(tables) if is_collected else nn.ModuleList(tables)

    def table(self, device: str) -> nn.Module:
        values = first_row("cpu" if self.contender in ("keyed", "cached") else device).repeat(self.work.rows, 1)
        if self.contender == "keyed":
            table = KeyedEmbedding(WIDTH)
            table.load_state_dict({"keys": torch.arange(self.work.rows), "weight": values}, strict=False)
            return table
        if self.work.bag > 1:
            return nn.EmbeddingBag.from_pretrained(values, freeze=False, sparse=True, mode="sum")
        return nn.Embedding.from_pretrained(values, freeze=False, sparse=True)

    def look_up(self, by_table: Tensor, by_sample: Tensor) -> Tensor:
        if self.contender == "no embedding":
            return self.given.detach().requires_grad_()
        if isinstance(self.tables, EmbeddingCollection):
            return self.tables(by_sample)
        if isinstance(self.tables, TableBatched):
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
    if contender not in ("torch", "FBGEMM", "FBGEMM cached", "no embedding"):
        with_state = 2 * work.tables * work.rows * WIDTH * 4
        strategy = SharedEmbeddingStrategy(
            transport="shared_memory" if contender == "in host memory" else "auto",
            device_memory=CACHED_SHARE * with_state if contender == "cached" else None,
        )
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
            torch.testing.assert_close(probes[name], next(iter(probes.values())), rtol=0, atol=1e-3)
    print(work)
    for name, found in times.items():
        speeds = [
            f"{statistics.median(times[peer]) / statistics.median(found):6.2f}x the speed of {peer}"
            for peer in work.only[:1] or ("torch", "FBGEMM")
            if peer in times
        ]
        extra = statistics.median(map(operator.sub, found, times["no embedding"]))
        print(f"  {name:<16}{harness.spread(found):<26}{''.join(speeds)}{extra:7.2f} more than none")


def profile_steps(work: Work) -> None:
    print(work := replace(work, steps=work.unprofiled + 9))
    batches = work.batches("cuda")
    for name in work.contenders("cuda"):
        fit(name, work, batches, "cuda", span := harness.DeviceSpan(work.unprofiled, work.steps - 1))
        print(f"  {name:<16}{span}")


def main(device: str, stores: bool, rounds: int, only: list[int] | None) -> None:
    works = [work for number, work in enumerate(CASES["stores" if stores else device]) if not only or number in only]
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
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--stores", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", type=int, nargs="+", help="numbers of the cases to run, from 0")
    arguments = parser.parse_args()
    harness.launch(main, 1, arguments.device, arguments.stores, arguments.rounds, arguments.only, seconds=500)
