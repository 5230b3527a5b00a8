"""A two-tower recommender with pooled lookups, configured by two_tower.yaml through LightningCLI.

A second model, which tells an item's genre, shares the item table. The data are synthetic, generated in this file, so
the scores show only that the models learn. Override the YAML with `--config FILE` or `--trainer.max_epochs 1`.
"""

from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities import disable_possible_user_warnings
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_sharedemb import JointModule, RowWiseAdagrad, SharedEmbedding

PAD, HISTORY, GENRES = 0, 20, 50


class Items(SharedEmbedding):
    """A table that holds its own start and optimizer, so that the YAML needs only numbers."""

    def __init__(self, items: int, width: int, lr: float = 0.1, bfloat16: bool = False) -> None:
        start, optimizer = partial(nn.init.normal_, std=0.05), partial(RowWiseAdagrad, lr=lr)
        storage_dtype = torch.bfloat16 if bfloat16 else None
        super().__init__(items + 1, width, PAD, init=start, optimizer=optimizer, storage_dtype=storage_dtype)


class TwoTower(L.LightningModule):
    """Matches a user, the mean of the items they have seen, with their next item."""

    def __init__(self, items: SharedEmbedding, lr: float = 0.003) -> None:
        super().__init__()
        self.items, self.lr = items, lr
        width = items.embedding_dim
        self.user_tower = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, width))
        self.item_tower = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, width))

    def forward(self, history: Tensor, candidates: Tensor) -> Tensor:
        users = self.user_tower(self.items.bag(history, mode="mean"))  # padding does not count in the mean
        return 10 * F.normalize(users) @ F.normalize(self.item_tower(self.items(candidates))).T

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        history, item, _ = batch  # the other users' items are the negatives
        loss = F.cross_entropy(self(history, item), torch.arange(len(item), device=self.device))
        self.log("loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        history, item, _ = batch
        scores = self(history, item)
        ahead = (scores >= scores.diagonal()[:, None]).sum(1)
        self.log("recall@10", (ahead <= 10).float().mean(), sync_dist=True)  # among the items of the batch

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([*self.user_tower.parameters(), *self.item_tower.parameters()], lr=self.lr)


class Genre(L.LightningModule):
    """Tells an item's genre from its row."""

    def __init__(self, items: SharedEmbedding, lr: float = 0.01) -> None:
        super().__init__()
        self.items, self.lr = items, lr
        self.head = nn.Linear(items.embedding_dim, GENRES)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        _, item, genre = batch
        return F.cross_entropy(self.head(self.items(item)), genre)

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        _, item, genre = batch
        self.log("accuracy", (self.head(self.items(item)).argmax(1) == genre).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.head.parameters(), lr=self.lr)


class SyntheticClicks(L.LightningDataModule):
    """Made-up users, each of whom picks 4 items in 5 from one genre. Replace this with your own log."""

    def __init__(self, items: int, users: int = 51_200, batch_size: int = 256) -> None:
        super().__init__()
        if items < GENRES or users < 1 or batch_size < 1:
            raise ValueError(f"The data need {GENRES} items or more, and users and batch_size above 0.")
        self.items, self.users, self.batch_size = items, users, batch_size

    def loader(self, users: int, seed: int) -> DataLoader:
        draw = partial(torch.randint, generator=torch.Generator().manual_seed(seed))  # the same on every rank
        shape = (users, 1 + HISTORY)
        genres = torch.where(draw(5, shape) > 0, draw(GENRES, (users, 1)), draw(GENRES, shape))
        ids = 1 + genres + GENRES * draw(self.items // GENRES, shape)
        history = ids[:, 1:].masked_fill(torch.arange(HISTORY) >= draw(3, HISTORY + 1, (users, 1)), PAD)
        return DataLoader(TensorDataset(history, ids[:, 0], genres[:, 0]), self.batch_size)

    def train_dataloader(self) -> DataLoader:
        return self.loader(self.users, seed=0)  # a single loader feeds both models

    def test_dataloader(self) -> DataLoader:
        return self.loader(5120, seed=1)


def main() -> None:
    disable_possible_user_warnings()
    cli = LightningCLI(
        JointModule,
        SyntheticClicks,
        trainer_defaults={"accelerator": "cuda" if torch.cuda.is_available() else "cpu"},
        parser_kwargs={"description": __doc__, "default_config_files": [str(Path(__file__).with_suffix(".yaml"))]},
        save_config_callback=None,
        run=False,
    )
    cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    (scores,) = cli.trainer.test(cli.model, datamodule=cli.datamodule, verbose=False)
    if cli.trainer.is_global_zero:
        print("\nOn new synthetic users:")
        print(*(f"{name}={score:.3f}" for name, score in scores.items()))


if __name__ == "__main__":
    main()
