"""Four ranks on one device with a dense model of 10M parameters: ours, DDP, and one process on the joined batch."""

import argparse
import statistics

import harness
import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from lightning_sharedemb import SharedEmbeddingStrategy

RANKS, SAMPLES, STEPS = 4, 32, 16


class Dense(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        layers = [part for _ in range(10) for part in (nn.Linear(1000, 1000), nn.LayerNorm(1000), nn.GELU())]
        self.layers = nn.Sequential(*layers)

    def training_step(self, batch: Tensor, index: int) -> Tensor:
        return (self.layers(batch) - batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main(device: str, rounds: int) -> None:
    data = torch.randn(STEPS, RANKS, SAMPLES, 1000, generator=torch.Generator().manual_seed(0)).to(device)
    own, times = data[:, harness.rank()], {"ours": [], "DDP": [], "four with no sync": [], "one process": []}
    for _ in range(rounds):
        ours, ddp, alone = Dense(), Dense(), Dense()
        strategy = SharedEmbeddingStrategy(processes_per_device=RANKS)
        times["ours"].append(harness.time_steps(ours, own, accelerator=device, devices=1, strategy=strategy))
        devices = [torch.device("cuda:0" if device == "cuda" else "cpu")] * RANKS
        strategy = DDPStrategy(parallel_devices=devices, process_group_backend="gloo")
        times["DDP"].append(harness.time_steps(ddp, own, accelerator=device, strategy=strategy))
        times["four with no sync"].append(harness.time_steps(Dense(), own, accelerator=device, devices=1))
        harness.barrier()
        joined = lambda model=alone: harness.time_steps(model, data.flatten(1, 2), accelerator=device, devices=1)  # noqa: E731
        times["one process"].append(harness.in_one_process(joined))
        for other in (ddp, alone) if harness.rank() == 0 else ():
            torch.testing.assert_close(ours.state_dict(), other.state_dict(), rtol=0, atol=2e-5)
    if harness.rank() == 0:
        print(harness.hardware(device))
        print(*(f"{name}: {harness.spread(found)} ms" for name, found in times.items()), sep="\n")
        print(f"ours is {statistics.median(d / o for d, o in zip(times['DDP'], times['ours'])):.2f}x DDP")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    harness.launch(main, RANKS, arguments.device, arguments.rounds)
