"""Wrote the files in this folder, under release 0.2.0. They stand for users' files, so never write them again."""

from pathlib import Path

import lightning as L
import torch

from lightning_sharedemb import KeyedEmbedding, SharedEmbedding, SharedEmbeddingStrategy, to_plain

FOLDER = Path(__file__).parent
TOKENS = ["the", "café", "猫", "x.1", "</s>"]
SUFFIXES = ["txt", "vec.gz", "bin", "npy", "safetensors"]


class Tables(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.tables = torch.nn.ModuleDict(
            {
                "plain": SharedEmbedding(5, 3, padding_idx=0),
                "bf16": SharedEmbedding(5, 3, storage_dtype=torch.bfloat16),
                "fp16": SharedEmbedding(5, 3, storage_dtype=torch.float16),
                "keyed": KeyedEmbedding(3),
            }
        )

    def training_step(self, ids, batch_idx):
        return sum(table(ids).square().sum() for table in self.tables.values())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    L.seed_everything(0)
    model, off = Tables(), {"logger": False, "enable_checkpointing": False}
    trainer = L.Trainer(accelerator="cpu", devices=1, strategy=SharedEmbeddingStrategy(), max_epochs=2, **off)
    trainer.fit(model, torch.utils.data.DataLoader(torch.arange(5), batch_size=3))
    torch.save(model.tables.state_dict(), FOLDER / "state_dict.pt")
    torch.save(to_plain(model.tables), FOLDER / "to_plain.pt")
    with torch.no_grad():  # A keyed table has no row for the ids 5 and 6.
        rows = {name: table(torch.arange(7 if name == "keyed" else 5)) for name, table in model.tables.items()}
    torch.save(rows, FOLDER / "rows.pt")
    for suffix in SUFFIXES:
        model.tables["plain"].save_vectors(FOLDER / f"plain.{suffix}", None if suffix == "npy" else TOKENS)
    for name in ("bf16", "fp16"):
        model.tables[name].save_vectors(FOLDER / f"{name}.safetensors", TOKENS)
    model.tables["keyed"].save_vectors(FOLDER / "keyed.safetensors")
