"""5,000 steps on 4 ranks, on both transports and under placement: no hang, and no growth in memory or descriptors."""

import argparse
import gc
import time
from typing import Any

import harness
import lightning as L
import psutil
import torch
from torch import Tensor, nn

from lightning_sharedemb import JointModule, SharedEmbedding, SharedEmbeddingStrategy, StatisticsSync


class Erratic(L.LightningModule):
    """Looks up a random number of ids, and sometimes looks up twice."""

    def __init__(self, words: SharedEmbedding) -> None:
        super().__init__()
        self.words = words
        self.head = nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8))

    def training_step(self, batch: Tensor, index: int) -> Tensor:
        lookups = [torch.randint(20_000, (int(torch.randint(2, 3000, ())),)) for _ in range(1 + (torch.rand(()) < 0.1))]
        loss = sum(self.head(self.words(ids)).sin().mean() for ids in lookups)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters())


class Usage(L.Callback):
    def __init__(self) -> None:
        self.samples: list[tuple[int, int]] = []

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step % (trainer.num_training_batches // 5) == 0:
            self.samples.append((psutil.Process().memory_info().rss >> 20, psutil.Process().num_fds()))


def main(steps: int) -> None:
    for transport, placement in (("shared_memory", None), ("collective", {"a": [0, 1, 2], "b": [2, 3]})):
        torch.manual_seed(harness.rank())
        words, usage, start = SharedEmbedding(20_000, 32), Usage(), time.perf_counter()
        strategy = SharedEmbeddingStrategy(transport=transport, placement=placement)
        trainer = harness.trainer(
            devices=4, strategy=strategy, callbacks=[usage, StatisticsSync()], gradient_clip_val=1
        )
        gc.collect()  # or the descriptors of the run before would close at some time during this one
        trainer.fit(JointModule({"a": Erratic(words), "b": Erratic(words)}), harness.Batches(torch.zeros(steps)))
        megabytes, descriptors = zip(*usage.samples)
        took = time.perf_counter() - start
        print(
            f"{transport}, rank {harness.rank()}, {took:.0f} s: MB {megabytes}, descriptors {descriptors}", flush=True
        )
        assert len(set(descriptors)) == 1 and megabytes[-1] < megabytes[1] * 1.02


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    harness.launch(main, 4, parser.parse_args().steps)
