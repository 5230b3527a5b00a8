"""The time and memory of a step that uses `.weight` of a 2 GB table, beside one that only looks rows up. Linux only.

Memory is a rank's peak resident size after set-up, and its rise over the steps. It counts other ranks' rows once read.
"""

import argparse
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from torch import Tensor, nn

from lightning_sharedemb import SharedEmbedding, SharedEmbeddingStrategy

ROWS, WIDTH, IDS, STEPS = 7_812_500, 64, 57_000, 12
WRITES: dict[str, Callable[[Tensor], Any]] = {
    "weight.data.clamp_(-1, 1)": lambda weight: weight.data.clamp_(-1, 1),
    "weight.data = F.normalize(weight.data)": lambda weight: setattr(weight, "data", F.normalize(weight.data)),
}
CALLBACKS: dict[str, Callable[[], L.Callback]] = {
    "EMAWeightAveraging": EMAWeightAveraging,
    "StochasticWeightAveraging": lambda: StochasticWeightAveraging(0.1, swa_epoch_start=1),
}
USES = ["table(ids)", "weight[ids]", *WRITES, *CALLBACKS]


class Model(L.LightningModule):
    def __init__(self, use: str) -> None:
        super().__init__()
        self.use, self.table = use, SharedEmbedding(ROWS, WIDTH, init=nn.init.uniform_)

    def on_fit_start(self) -> None:
        self.set_up = peak_bytes()
        with torch.no_grad():  # so that the pages that any lookup touches are resident already
            self.table(self.ids)
        Path("/proc/self/clear_refs").write_text("5")
        self.before = peak_bytes()

    def training_step(self, ids: Tensor, batch_idx: int) -> Tensor:
        return (self.table.weight[ids] if self.use == "weight[ids]" else self.table(ids)).square().mean()

    def on_train_batch_end(self, *_: Any) -> None:
        if self.use in WRITES:
            WRITES[self.use](self.table.weight)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def main(use: str, transport: str) -> None:
    torch.manual_seed(harness.rank())
    model, clock = Model(use), harness.Clock()
    model.ids = torch.randint(ROWS, (IDS,))
    callbacks = [clock, CALLBACKS[use]()] if use in CALLBACKS else [clock]
    trainer = harness.trainer(
        devices=2, strategy=SharedEmbeddingStrategy(transport=transport), callbacks=callbacks, max_epochs=STEPS
    )
    trainer.fit(model, harness.Batches([model.ids]))  # an epoch for each step, since SWA averages once an epoch
    megabytes = torch.tensor([model.set_up, peak_bytes() - model.before]) / 1e6
    torch.distributed.all_reduce(megabytes, torch.distributed.ReduceOp.MAX)
    if harness.rank() == 0:
        step, (set_up, rise) = statistics.median(clock.milliseconds()), megabytes.tolist()
        print(f"{use}, {transport}: {step:.0f} ms, {set_up:.0f} MB at set-up and {rise:.0f} MB more", flush=True)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{ROWS:,} x {WIDTH}, {IDS:,} ids on each of 2 ranks, SGD; {harness.hardware()}")
    for each in USES:
        for name in harness.TRANSPORTS:
            harness.launch(main, 2, each, name)
