"""The time and memory of a Trainer step with a tied softmax over all rows, on 2 ranks. Linux only.

Memory is the largest peak resident size of a rank, over what it held before it built the model. On shared memory it
counts the other rank's rows too, though the host holds them once.
"""

import argparse
import statistics
from pathlib import Path

import harness
import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from whole_weight import peak_bytes

from lightning_sharedemb import SharedEmbedding, SharedEmbeddingStrategy

WIDTH, RANKS = 64, 2
SHARDS_WITH_ADAM = 4  # the rows, their gradient and two moments


class Model(L.LightningModule):
    def __init__(self, rows: int, is_ours: bool, has_bias: bool) -> None:
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.bias = nn.Parameter(torch.zeros(rows)) if has_bias else None
        if is_ours:
            self.table = SharedEmbedding(rows, WIDTH, init=lambda block: block.normal_(std=0.02))
        else:
            self.table = nn.Embedding.from_pretrained(torch.empty(rows, WIDTH).normal_(std=0.02), freeze=False)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        hidden, targets = self.mix(self.table(batch[0])), batch[1]
        if isinstance(self.table, SharedEmbedding):
            return self.table.cross_entropy(hidden, targets, bias=self.bias)
        return F.cross_entropy(F.linear(hidden, self.table.weight, self.bias), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def measure(name: str, rows: int, samples: int, steps: int, has_bias: bool) -> None:
    torch.manual_seed(harness.rank())
    batches, clock = harness.Batches(list(torch.randint(rows, (steps + 2, 2, samples)))), harness.Clock()
    strategy = "ddp" if name == "ddp" else SharedEmbeddingStrategy(transport=name)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_bytes()
    harness.trainer(devices=RANKS, strategy=strategy, callbacks=[clock]).fit(
        Model(rows, name != "ddp", has_bias), batches
    )
    megabytes = torch.tensor([peak_bytes(), peak_bytes() - before]) / 1e6
    torch.distributed.all_reduce(megabytes, torch.distributed.ReduceOp.MAX)
    if harness.rank() == 0:
        (whole, rise), seconds = megabytes.tolist(), statistics.median(clock.milliseconds(warm_up=1)) / 1e3
        report = f"{name}: {seconds:.3g} s, {rise:.0f} MB ({whole:.0f} MB with Python and torch)"
        if name != "ddp":
            needed = SHARDS_WITH_ADAM * rows // RANKS * WIDTH * 4 / 1e6
            report += f", {rise - needed:.0f} MB beyond the shard, its gradient and its state"
        print(report, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--samples", type=int, default=1024, help="on each rank")
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--bias", action="store_true")
    parser.add_argument("--only", nargs="+", default=["ddp", *harness.TRANSPORTS], help="DDP holds all logits, thrice")
    args = parser.parse_args()
    print(f"{args.rows:,} x {WIDTH}, {args.samples:,} samples on each of {RANKS} ranks, Adam; {harness.hardware()}")
    for each in args.only:
        harness.launch(measure, RANKS, each, args.rows, args.samples, args.steps, args.bias)
