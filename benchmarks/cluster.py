"""Ranks on several hosts: a step's traffic, its time beside DDP's, and how soon a fault is noticed.

The hosts of `speed` and `faults` are network namespaces, so those parts need root.
"""

import argparse
import os
import signal
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import harness
import lightning as L
import torch
import torch.distributed as dist
import workload
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_sharedemb import SharedEmbeddingStrategy
from tests.support import traffic
from tests.support.hosts import Hosts
from tests.support.models import IDS, Tiny
from tests.support.ranks import Raised, Ranks

ONE_TABLE = workload.Work(hosts=2, steps=30)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def count_traffic() -> None:
    print("| ranks | layout | meetings | messages | bytes | all-to-alls |\n|---|---|---|---|---|---|")
    for size in (2, 8, 32):
        for transport, hosts in (("shared_memory", 1), ("collective", size)):
            with Ranks(size, hosts) as ranks:
                counts = ranks.run(traffic.of_a_step, size, hosts, transport, seconds=600)
            most = [max(each[key] for each in counts) for key in ("meetings", "messages", "bytes", "all-to-alls")]
            print_row(size, f"{transport} on {hosts} host(s)", *most)


class MostlyDense(L.LightningModule):
    """Ten layers with 10M parameters in all, on 16 rows for each sample."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(100_000, 64, sparse=True)
        self.layers = nn.Sequential(*[nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(10)])

    def training_step(self, ids: Tensor, index: int) -> Tensor:
        return (self.layers(self.table(ids).flatten(1)) - 0.5).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def time_one_table() -> list[float]:
    results = {contender: workload.run(contender, ONE_TABLE) for contender in ("collective", "DDP")}
    workload.check_same(ONE_TABLE, {contender: probe for contender, (_, probe) in results.items()})
    return [milliseconds for milliseconds, _ in results.values()]


def time_mostly_dense(samples: int) -> list[float]:
    batches = list(torch.randint(100_000, (20, samples, 16), generator=torch.Generator().manual_seed(harness.rank())))
    models, strategies = (MostlyDense(), MostlyDense()), (SharedEmbeddingStrategy(), DDPStrategy())
    times = [
        harness.time_steps(model, batches, strategy=strategy, devices=1, num_nodes=2)
        for model, strategy in zip(models, strategies)
    ]
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
    return times


def connect() -> None:
    dist.init_process_group("gloo", rank=int(os.environ["NODE_RANK"]), world_size=2)


def time_a_meeting() -> float:
    """The seconds of a thousand are the milliseconds of one."""
    trainer = harness.trainer(strategy=SharedEmbeddingStrategy(), devices=1, num_nodes=2)
    trainer.fit(Tiny(), IDS)
    return timeit.timeit(trainer.strategy.barrier, number=1000)


def compare_speed(rounds: int) -> None:
    jobs: dict[str, Callable[[], list[float]]] = {str(ONE_TABLE): time_one_table}
    jobs |= {f"mostly dense, {samples} samples": partial(time_mostly_dense, samples) for samples in (32, 256)}
    print("| work | ours | DDP | ours, as a multiple of DDP's speed |\n|---|---|---|---|")
    with Hosts(2) as hosts, Ranks(2, 2, hosts.environment) as ranks:
        ranks.run(connect)
        for name, job in jobs.items():
            ours, ddp = zip(*[ranks.run(job, seconds=600)[0] for _ in range(rounds)])
            ratio = statistics.median(theirs / own for own, theirs in zip(ours, ddp))
            print_row(name, harness.spread(ours), harness.spread(ddp), f"{ratio:.2f}")
        print(f"An empty meeting takes {ranks.run(time_a_meeting)[0]:.2f} ms.")


def fit_until(fault: str, hosts: Hosts, struck: Path) -> None:
    def step(self: Tiny, batch: Tensor, index: int) -> Tensor:
        if index == 2 and self.global_rank == 1:
            struck.touch()
            if "cut" in fault:
                hosts.cut(1)
            if "killed" in fault:
                os.kill(os.getpid(), signal.SIGKILL)
        return self.loss(batch)

    workers = {"num_workers": 1, "multiprocessing_context": "fork"} if "worker" in fault else {}
    trainer = harness.trainer(strategy=SharedEmbeddingStrategy(), devices=1, num_nodes=3)
    try:
        trainer.fit(Tiny(training_step=step), DataLoader(torch.arange(120) % 10, 4, **workers))
    except RuntimeError as error:
        raise RuntimeError(time.time() - struck.stat().st_mtime) from error


def time_faults() -> None:
    print("| on the second of three hosts | seconds until the others have left `fit` |\n|---|---|")
    for fault in ("rank killed", "rank with a loader worker killed", "link cut", "link cut and rank killed"):
        with TemporaryDirectory() as folder, Hosts(3) as hosts, Ranks(3, 3, hosts.environment) as ranks:
            first, _, last = ranks.attempt(fit_until, fault, hosts, Path(folder, "struck"))
        assert isinstance(first, Raised) and isinstance(last, Raised), (first, last)
        print_row(fault, f"{max(float(first.message), float(last.message)):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["traffic", "speed", "faults"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(harness.hardware())
    parts = {"traffic": count_traffic, "speed": partial(compare_speed, arguments.rounds), "faults": time_faults}
    parts[arguments.part]()
