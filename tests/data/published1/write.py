"""Wrote the files in this folder, in format 1. They stand for users' files, so never write them again."""

import gzip
from pathlib import Path

import torch
from torch import nn

from lightning_sharedemb import KeyedEmbedding, SharedEmbedding, load_published, publish, to_plain

FOLDER = Path(__file__).parent
KEYS = torch.tensor([-(2**63), -1, 0, 3, 5, 8, 13, 21, 10**18, 2**63 - 1])


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.grown = SharedEmbedding(12, 4, growable=True)
        self.narrow = SharedEmbedding(3, 4, storage_dtype=torch.bfloat16)
        self.keyed = KeyedEmbedding(4, init_std=0.5)
        self.head, self.extra = nn.Linear(4, 3), None
        self.head.weight = self.narrow.weight

    def forward(self):
        rows = torch.cat([self.grown(torch.arange(self.grown.num_embeddings)), self.keyed(KEYS)])
        return torch.cat([rows, self.head(rows)], 1)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


def versions():
    """The second changes a row of each kind, adds rows and a key, and loses a key."""
    torch.manual_seed(0)
    model, rows = Tables().requires_grad_(False), torch.randn(10, 4)
    model.narrow.weight.copy_(model.narrow.weight.bfloat16())
    model.keyed.load_state_dict({"keys": KEYS[:8], "weight": rows[:8]}, strict=False)
    yield model
    grown = torch.cat([model.grown.weight, torch.randn(2, 4)])
    grown[3, 0] = rows[4, 0] = 2
    model.grown, model.extra = SharedEmbedding.from_pretrained(grown, growable=True), {"day": "Tuesday"}
    model.keyed.load_state_dict({"keys": KEYS[1:9], "weight": rows[1:9]}, strict=False)
    yield model


if __name__ == "__main__":
    from lightning_sharedemb.serving import sources

    sources.PART_BYTES = 200
    outputs = {}
    for bits in (None, 8, 4):
        for model in versions():
            publish(model, FOLDER / f"bits_{bits}", bits=bits)
        outputs[bits] = load_published(Tables(), FOLDER / f"bits_{bits}")()
    assert torch.equal(outputs[None], model())
    torch.save(outputs, FOLDER / "outputs.pt")
    model.keyed.load_state_dict({**model.keyed.state_dict(), "init_std": torch.tensor(0.0)})  # so that it compresses
    with gzip.open(FOLDER / "to_plain.pt.gz", "wb") as file:
        torch.save(to_plain(model.keyed), file)
