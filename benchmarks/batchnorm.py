"""What StatisticsSync adds to the step of a network with 50 BatchNorm layers, on 2 ranks."""

import statistics
from typing import Any

import harness
import lightning as L
import torch
from torch import Tensor, nn

from lightning_sharedemb import SharedEmbeddingStrategy, StatisticsSync


class Normed(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(part for _ in range(50) for part in (nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU()))
        )

    def training_step(self, batch: Tensor, index: int) -> Tensor:
        return self.layers(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


class EveryOtherStep(StatisticsSync):
    """Steps with and without the callback alternate, so that both see the same machine."""

    def on_train_batch_end(self, *arguments: Any) -> None:
        if arguments[-1] % 2 == 0:
            super().on_train_batch_end(*arguments)


def main() -> None:
    for mode in ("broadcast", "average"):
        clock = harness.Clock()
        trainer = harness.trainer(
            devices=2, strategy=SharedEmbeddingStrategy(), callbacks=[clock, EveryOtherStep(mode=mode)]
        )
        trainer.fit(Normed(), harness.Batches(torch.randn(600, 64, 128)))
        steps = clock.milliseconds(warm_up=10)
        added = statistics.median(synced - plain for synced, plain in zip(steps[::2], steps[1::2]))
        if harness.rank() == 0:
            plain = statistics.median(steps[1::2])
            print(f"{mode}: {added:.2f} ms on a step of {plain:.1f} ms, {added / plain:.1%}; {harness.hardware()}")


if __name__ == "__main__":
    harness.launch(main, 2)
