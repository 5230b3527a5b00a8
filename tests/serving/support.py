"""A model with every kind of table, and what a served copy of it must give."""

import json
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import torch
from torch import nn

from lightning_sharedemb import EmbeddingCollection, KeyedEmbedding, SharedEmbedding
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.serving import sources
from lightning_sharedemb.serving.keyed import source as keyed_source
from tests.support.scenario import KEYS

ROWS, WIDTH = 40, 6
ALL_KEYS = torch.cat([KEYS, torch.arange(100, 160)])


class Ranker(L.LightningModule):
    def __init__(self, rows=ROWS):
        super().__init__()
        self.items = SharedEmbedding(rows, WIDTH, padding_idx=1, growable=True)
        self.narrow = SharedEmbedding(ROWS, WIDTH, storage_dtype=torch.bfloat16)
        self.bags = nn.EmbeddingBag(ROWS, WIDTH, mode="mean", sparse=True)
        self.words = nn.Embedding(ROWS, WIDTH)
        self.users = KeyedEmbedding(WIDTH, init_std=0.5, evict_after=3)
        self.narrow_users = KeyedEmbedding(WIDTH, init_std=0.5, admit_after=1, storage_dtype=torch.float16)
        pooled = {"item": self.items, "narrow": self.narrow, "bag": self.bags, "user": self.users}
        self.features = EmbeddingCollection(pooled, pooling={"item": "mean", "narrow": "sum", "user": "max"})
        self.mix, self.norm = nn.Linear(5 * WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.head = nn.Linear(WIDTH, ROWS)
        self.head.weight = self.words.weight

    def forward(self, ids, keys):
        """For bags of ids and of keys, with one bag in each row."""
        rows = self.features({"item": ids, "narrow": ids, "bag": ids, "user": keys})
        joined = torch.cat([*rows.values(), self.narrow_users(keys).sum(1)], 1)
        return self.head(self.norm(self.mix(joined)) + self.words(ids[:, 0]))

    def training_step(self, batch, batch_idx):
        return self(*batch).square().mean() + self.items(torch.tensor(self.items.num_embeddings - 1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def batch_of(seed, samples=3, length=2):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(ROWS, (samples, length), generator=generator)
    return ids, ALL_KEYS[torch.randint(len(ALL_KEYS), (samples, length), generator=generator)]


def filled(seed=0, stored=60):
    """A Ranker whose keyed tables have rows, without a run."""
    torch.manual_seed(seed)
    model = Ranker()
    for table in (model.users, model.narrow_users):
        give_keys(table, ALL_KEYS[torch.randperm(len(ALL_KEYS))[:stored]])
    with torch.no_grad():
        model.narrow.weight.copy_(model.narrow.weight.bfloat16())
    return model.eval().requires_grad_(False)


def give_keys(table, keys, rows=None):
    rows = torch.randn(len(keys), table.embedding_dim) if rows is None else rows
    order = keys.argsort()
    table.load_state_dict({"keys": keys[order], "weight": rows[order]}, strict=False)


def rounded(rows, bits):
    """By torch's own operators."""
    if bits is None or not len(rows):
        return rows
    name = "embedding_bag_byte" if bits == 8 else "embedding_bag_4bit"
    return getattr(torch.ops.quantized, f"{name}_unpack")(getattr(torch.ops.quantized, f"{name}_prepack")(rows))


@torch.no_grad()
def contents(model, bits=None):
    """All that a Ranker holds, as lookups show it. With `bits`, as a served one must."""
    found = {name: value.clone() for name, value in model.state_dict().items() if name.startswith(("mix", "norm"))}
    for name in ("items", "narrow", "words"):
        table = getattr(model, name)
        found[name] = rounded(table(torch.arange(table.num_embeddings)), bits)
    found["bags"] = rounded(model.bags(torch.arange(ROWS)[:, None]), bits)
    for name in ("users", "narrow_users"):
        table = getattr(model, name)
        rows, found[f"{name}.keys"] = table(ALL_KEYS), table.keys()
        found[name] = torch.where(torch.isin(ALL_KEYS, table.keys())[:, None], rounded(rows, bits), rows)
    return found


def assert_serves(served, expected):
    """torch's operator for bags rounds the last bit in another way than its operator for rows."""
    found = contents(served)
    torch.testing.assert_close(found.pop("bags"), expected["bags"], rtol=0, atol=1e-6)
    torch.testing.assert_close(found, {name: expected[name] for name in found}, rtol=0, atol=0)
    assert {*found, "bags"} == set(expected)


@contextmanager
def small_parts(size=200):
    """A few rows make a part."""
    with patched(sources, PART_BYTES=size), patched(keyed_source, _KEYS_AT_ONCE=8):
        yield


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def manifest_of(folder):
    return json.loads((Path(folder) / "manifest.json").read_text())


def parts_of(folder, name):
    return next(table["parts"] for table in manifest_of(folder)["tables"] if f"{name}.weight" in table["names"])
