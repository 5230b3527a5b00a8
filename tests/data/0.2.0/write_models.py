"""`write()` wrote the `model_*.pt` files in this folder, under release 0.2.0. Their pickles name this module.

They stand for users' files, so never write them again.
"""

from functools import partial
from pathlib import Path

import lightning as L
import pytorch_lightning as P
import torch
from torch import nn

import lightning_sharedemb as ours
import lightning_sharedemb.pytorch_lightning as ours_for_pl

FOLDER = Path(__file__).parent
IDS = torch.arange(10).view(5, 2) % 5


class Scaled(ours.SharedEmbedding):
    """`to_plain` leaves a subclass that subclass."""

    def forward(self, ids):
        return 2 * super().forward(ids)


class Steps:
    def __init__(self, shared):
        super().__init__()
        keyed = ours.KeyedEmbedding(3, admit_after=1, evict_after=9, storage_dtype=torch.bfloat16)
        self.features = ours.EmbeddingCollection({"word": shared, "user": keyed}, pooling={"user": "mean"})
        self.scaled = Scaled(5, 3, storage_dtype=torch.float16)
        self.bags = nn.EmbeddingBag(5, 3, mode="sum", sparse=True)
        self.make_optimizer = partial(ours.RowWiseAdagrad, lr=0.1)
        self.kept_callback = ours.StatisticsSync()

    def forward(self, ids):
        return torch.cat([self.features(ids), self.scaled(ids[:, 0]), self.bags(ids)], 1)

    def training_step(self, ids, batch_idx):
        return self(ids).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Model(Steps, L.LightningModule):
    pass


class ModelForPl(Steps, P.LightningModule):
    pass


def write():
    for name, lightning, package, model in [("lightning", L, ours, Model), ("pl", P, ours_for_pl, ModelForPl)]:
        lightning.seed_everything(0)
        shared = ours.SharedEmbedding(5, 3)
        joint = package.JointModule({"a": model(shared), "b": model(shared)}, loss_weights={"b": 0.5})
        options = {"accelerator": "cpu", "devices": 1, "logger": False, "enable_checkpointing": False, "max_epochs": 2}
        trainer = lightning.Trainer(strategy=package.SharedEmbeddingStrategy(), **options)
        trainer.fit(joint, torch.utils.data.DataLoader(IDS, batch_size=3))
        with torch.no_grad():
            outputs = {key: joint[key](IDS) for key in "ab"}
        torch.save({"joint": ours.to_plain(joint), "outputs": outputs}, FOLDER / f"model_{name}.pt")
