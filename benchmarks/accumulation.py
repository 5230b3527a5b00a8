"""How far a rank's resident memory rises while 200 batches accumulate on a small table. Linux only."""

import argparse
from typing import Any

import harness
import lightning as L
import psutil
import torch
from workload import Ours, Work

from lightning_sharedemb import SharedEmbeddingStrategy

WORK = Work(rows=10_000, ids=8_000, zipf=False, steps=204)


class Memory(L.Callback):
    """After four steps of one batch each, the rest of the batches make one step."""

    def __init__(self) -> None:
        self.resident: list[int] = []

    def on_train_batch_start(self, trainer: L.Trainer, module: Any, batch: Any, index: int) -> None:
        trainer.accumulate_grad_batches = 1 if index < 4 else WORK.steps

    def on_train_batch_end(self, *_: Any) -> None:
        self.resident.append(psutil.Process().memory_info().rss)


def main(transport: str) -> None:
    memory = Memory()
    strategy = SharedEmbeddingStrategy(transport=transport)
    harness.time_steps(Ours(WORK), WORK.batches(harness.rank()), [memory], devices=2, strategy=strategy)
    torch.distributed.all_reduce(
        rise := torch.tensor(max(memory.resident) - memory.resident[3]), torch.distributed.ReduceOp.MAX
    )
    if harness.rank() == 0:
        print(
            f"{transport}: {rise / 1e6:.1f} MB more on a rank, for a table of {WORK.rows * WORK.width * 4 / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name in harness.TRANSPORTS:
        harness.launch(main, 2, name)
