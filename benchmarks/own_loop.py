"""A step under Fabric beside the Trainer's and Fabric's DDP, and the memory of a model under FSDP."""

import argparse
import gc
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import harness
import lightning as L
import psutil
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from workload import Ours, Plain, Regression, Work

import lightning_sharedemb
from lightning_sharedemb import SharedEmbedding
from lightning_sharedemb.fabric import SharedEmbeddingStrategy
from lightning_sharedemb.runs.strategy import RankStrategy

WORK = Work(steps=40)
WIDTH, LAYERS, ROWS = 2000, 25, 50_000
"""400 MB of dense layers, and a table as large."""


def in_a_loop(model: Regression, strategy: Any) -> list[float]:
    """The milliseconds of each step."""
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    model.forward = model.training_step  # type: ignore[method-assign]
    wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
    clock = harness.Clock()
    for index, batch in enumerate(WORK.batches(harness.rank())):
        clock.marks.append(time.perf_counter())
        optimizer.zero_grad()
        fabric.backward(wrapped(batch, index))
        optimizer.step()
    RankStrategy.until_next_run.close()
    return clock.milliseconds()


def with_a_trainer(model: L.LightningModule, batches: Any, transport: str, *callbacks: L.Callback) -> L.Trainer:
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    strategy = lightning_sharedemb.SharedEmbeddingStrategy(transport=transport)  # type: ignore[arg-type]
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, callbacks=[*callbacks], **off)
    trainer.fit(model, harness.Batches(batches))
    return trainer


def speed(rounds: int) -> None:
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        times["Fabric, DDP"] += in_a_loop(theirs := Plain(WORK), "ddp")
        for transport in harness.TRANSPORTS:
            times[f"Fabric, {transport}"] += in_a_loop(ours := Ours(WORK), SharedEmbeddingStrategy(transport=transport))
            torch.testing.assert_close(ours.probe, theirs.probe, rtol=0, atol=1e-5)
            with_a_trainer(Ours(WORK), WORK.batches(harness.rank()), transport, clock := harness.Clock())
            times[f"Trainer, {transport}"] += clock.milliseconds()
            gc.collect()
    if harness.rank() == 0:
        print(WORK)
        for name, some in times.items():
            print(f"{name:24}{statistics.median(some):8.1f} ms")


class Large(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.layers = SharedEmbedding(ROWS, WIDTH), nn.Sequential()

    def configure_model(self) -> None:
        self.layers = fully_shard(nn.Sequential(*(fully_shard(nn.Linear(WIDTH, WIDTH)) for _ in range(LAYERS))))

    def training_step(self, ids: Tensor, _: int) -> Tensor:
        return self.layers(self.embed(ids)).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def peak() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def memory(uses_fabric: bool, folder: str) -> None:
    before, model = psutil.Process().memory_info().rss, Large()
    batches = list(torch.randint(ROWS, (3, 16)))
    if uses_fabric:
        fabric = L.Fabric(accelerator="cpu", devices=2, strategy=SharedEmbeddingStrategy(transport="collective"))
        fabric.launch()
        model.configure_model()
        wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
        for ids in batches:
            optimizer.zero_grad()
            fabric.backward(wrapped.training_step(ids, 0))
            optimizer.step()
        in_training = peak()
        fabric.save(f"{folder}/large.pt", {"model": wrapped, "optimizer": optimizer})
    else:
        trainer = with_a_trainer(model, batches, "collective")
        (optimizer,), in_training = trainer.optimizers, peak()
        trainer.save_checkpoint(f"{folder}/large.ckpt")
    dense, names = list(model.layers.parameters()), ("exp_avg", "exp_avg_sq")
    weights = len(model.embed.local_rows) * WIDTH * 4 + sum(each.to_local().nbytes for each in dense)
    state = sum(optimizer.state[each][name].to_local().nbytes for each in dense for name in names)
    state += sum(optimizer.state[model.embed.weight].raw(name).nbytes for name in names)
    whole = sum(each.numel() * 4 for each in model.parameters())
    line = (
        f"{'Fabric' if uses_fabric else 'Trainer'}, rank {harness.rank()}: weights {weights / 1e6:.0f} of"
        f" {whole / 1e6:.0f} MB, Adam's state {state / 1e6:.0f} of {2 * whole / 1e6:.0f} MB, peak growth"
        f" {(in_training - before) / 1e6:.0f} MB, and {(peak() - before) / 1e6:.0f} MB with a checkpoint"
    )
    print(f"{line}\n", end="", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    harness.launch(speed, 2, parser.parse_args().rounds)
    with tempfile.TemporaryDirectory() as folder:
        harness.launch(memory, 2, False, folder)
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 20)
        print("With an allocator that returns what is freed:")
        for uses_fabric in (False, True):
            harness.launch(memory, 2, uses_fabric, folder)
