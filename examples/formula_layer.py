"""Hand-written layers on several ranks: one whose parameter a formula sets, and one that normalizes the joined batch.

Each rank sees other data, so whatever a rank computes from its batch differs from the others' value. `broadcast` hands
out the main rank's value in the middle of `forward`, and `StatisticsSync` after each batch. `all_reduce` adds up the
ranks' values, so a layer can work as if one process had all their batches. The data are synthetic.
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import disable_possible_user_warnings
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_sharedemb import SharedEmbeddingStrategy, StatisticsSync, all_reduce, broadcast


class Clip(nn.Module):
    """Clips its input to a limit that follows the 99th percentile. No gradient trains the limit."""

    def __init__(self) -> None:
        super().__init__()
        self.limit = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(-self.limit, self.limit)

    @torch.no_grad()
    def follow(self, x: Tensor) -> None:
        self.limit.lerp_(x.abs().quantile(0.99), 0.1)


class SpreadNorm(nn.Module):
    """Centers each feature and divides it by its mean absolute deviation, both taken over the batches of all ranks.

    Gradients pass through the statistics, as in BatchNorm. Outside a run `all_reduce` does nothing, so the same code
    serves one process.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(features))
        self.spread = nn.Buffer(torch.ones(features))

    def forward(self, x: Tensor) -> Tensor:
        mean, spread = self.mean, self.spread
        if self.training:
            count = all_reduce(torch.tensor(len(x)))  # batches may differ in size, so a mean of means would be wrong
            mean = all_reduce(x.sum(0)) / count
            spread = all_reduce((x - mean).abs().sum(0)) / count
            self.mean.lerp_(mean.detach(), 0.1)  # every rank computes the same, so these need no StatisticsSync
            self.spread.lerp_(spread.detach(), 0.1)
        return (x - mean) / (spread + 1e-5)


class Regressor(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.clip = Clip()
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Sequential(nn.Linear(8, 8), SpreadNorm(8), nn.Linear(8, 1))
        self.gaps: dict[str, float] = {}

    def forward(self, x: Tensor) -> Tensor:
        x = self.clip(x)
        if self.training:
            noise = broadcast(0.05 * x.std())  # needed now: every rank gets the main rank's value
            self.compare(noise=noise, limit=self.clip.limit, running_mean=self.norm.running_mean)
            x = x + noise * torch.randn_like(x)
        return self.head(self.norm(x)).squeeze(1)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        loss = F.mse_loss(self(x), y)
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_end(self, outputs: object, batch: list[Tensor], batch_idx: int) -> None:
        if self.trainer.is_global_zero:
            self.clip.follow(batch[0])  # needed by the next batch: StatisticsSync copies it

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.05)

    def compare(self, **values: Tensor) -> None:
        """Record how far the ranks ever differ. This is only for the report."""
        for name, value in values.items():
            gap = (self.all_gather(value) - value).abs().max().item()
            self.gaps[name] = max(self.gaps.get(name, 0.0), gap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-sync", action="store_true", help="leave StatisticsSync out, to see the ranks drift apart")
    args = parser.parse_args()
    L.seed_everything(0, verbose=False)
    disable_possible_user_warnings()

    x = 3 * torch.randn(4096, 8)
    loader = DataLoader(TensorDataset(x, x @ torch.randn(8) / 8), batch_size=32, shuffle=True)
    model = Regressor()
    devices = 2 if torch.cuda.device_count() >= 2 else 1
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=devices,
        strategy=SharedEmbeddingStrategy(processes_per_device=2 // devices),
        callbacks=[] if args.no_sync else [StatisticsSync("clip.limit")],  # buffers are covered without being named
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, loader)
    if trainer.is_global_zero:
        print(f"\nThe limit went from 1 to {model.clip.limit.item():.2f}. The data's 99th percentile is", end=" ")
        print(f"{x.abs().quantile(0.99):.2f}. Largest difference between the ranks, over all steps:")
        print(*(f"{name}={gap:.3g}" for name, gap in model.gaps.items()))


if __name__ == "__main__":
    main()
