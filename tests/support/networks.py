"""The models and batches of a case, with our tables or with their plain twins."""

import random
from dataclasses import replace
from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn, optim

from lightning_sharedemb import EmbeddingCollection, KeyedEmbedding, SharedEmbedding
from tests.support.scenario import KEYS, MAKERS


def own_optimizer(name, parameters):
    optimizer = MAKERS[name](parameters)
    return with_scheduler(optimizer)


def with_scheduler(optimizer):
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Net(L.LightningModule):
    """The module that a `Model` describes."""

    def __init__(self, spec, tables, shared):
        super().__init__()
        self.spec = spec
        self.tables = nn.ModuleDict({str(use.table): tables[use.table] for use in spec.uses})
        self.heads = nn.ModuleList(nn.Linear(tables[use.table].embedding_dim, 3) for use in spec.uses)
        self.gate = nn.Parameter(torch.randn(()))
        self.extra = nn.Linear(3, 3)
        self.shared = shared
        if spec.scores:
            scored = tables[spec.uses[-1].table]
            self.widen = nn.Linear(3, scored.embedding_dim)
            self.bias = nn.Parameter(torch.randn(scored.num_embeddings)) if spec.scores == "bias" else None

    def training_step(self, batch, batch_idx):
        if batch["skip"]:
            return None
        batch = self.with_keys(batch)
        hidden = self.gate * self.gate.new_ones(3)
        for use, rows in self.read_columns(batch["columns"]) if "columns" in batch else self.read_all(batch["lookups"]):
            if use != batch["unused"]:
                hidden = hidden + self.heads[use](rows).tanh().sum(0) / 4
        if self.spec.reads_weight and batch["extra"]:
            weight = self.tables[str(self.spec.uses[0].table)].weight
            index = {"index": torch.tensor([0, -1, 0]), "slice": slice(1, None, 2), "whole": ...}
            hidden = hidden + self.heads[0](weight[index[self.spec.reads_weight]]).tanh().sum(0) / 8
        hidden = self.extra(hidden) if batch["extra"] else hidden
        hidden = self.shared(hidden) if self.shared else hidden
        loss = (hidden - batch["target"]).square().mean()
        return loss + self.score(hidden, *batch["scored"]) / 4 if "scored" in batch else loss

    def with_keys(self, batch):
        def convert(use, ids):
            is_keyed = isinstance(self.tables[str(self.spec.uses[use].table)], KeyedEmbedding)
            return KEYS.to(ids.device)[ids] if is_keyed else ids

        batch = {**batch, "lookups": [(use, convert(use, ids), *rest) for use, ids, *rest in batch["lookups"]]}
        if "columns" in batch:
            batch["columns"] = torch.stack([convert(*column) for column in enumerate(batch["columns"].unbind(1))], 1)
        return batch

    def score(self, hidden, offsets, targets):
        table, hidden = self.tables[str(self.spec.uses[-1].table)], self.widen(hidden + offsets).tanh()
        options = {"label_smoothing": 0.0 if self.bias is None else 0.1, "reduction": "sum"}
        if isinstance(table, SharedEmbedding):
            return table.cross_entropy(hidden, targets, bias=self.bias, **options)
        if hasattr(table.weight, "table") and hasattr(F, "linear_cross_entropy"):
            return F.linear_cross_entropy(hidden, table.weight, targets, linear_bias=self.bias, **options)
        return F.cross_entropy(F.linear(hidden, table.weight, self.bias), targets, **options)

    def collect(self):
        tables = {f"use{index}": self.tables[str(use.table)] for index, use in enumerate(self.spec.uses)}
        modes = [{"rows": None, "weighted": "sum", "learned": "sum"}.get(use.mode, use.mode) for use in self.spec.uses]
        self.collection = EmbeddingCollection(tables, pooling=dict(zip(tables, modes)))

    def read_all(self, lookups):
        if not hasattr(self, "collection"):
            return [(use, self.read(self.spec.uses[use], *arguments)) for use, *arguments in lookups]
        calls = [{}]
        for use, ids, offsets, weights in lookups:
            if f"use{use}" in calls[-1]:
                calls.append({})
            ways = {"rows": ids, "weighted": (ids, offsets, weights), "learned": (ids, offsets, weights * self.gate)}
            calls[-1][f"use{use}"] = ways.get(self.spec.uses[use].mode, (ids, offsets))
        return [(int(name[3:]), rows) for call in calls for name, rows in self.collection(call).items()]

    def read_columns(self, ids):
        if hasattr(self, "collection"):
            joined = self.collection(ids)
        else:
            offsets = torch.arange(len(ids), device=ids.device) * ids.shape[2:].numel()
            uses = [replace(use, mode="sum") if use.mode == "learned" else use for use in self.spec.uses]
            ones = torch.ones(ids[:, 0].numel(), dtype=self.gate.dtype, device=ids.device)
            joined = torch.cat(
                [self.read(use, some.flatten(), offsets, ones) for use, some in zip(uses, ids.unbind(1))], 1
            )
        return enumerate(joined.split([head.in_features for head in self.heads], 1))

    def read(self, use, ids, offsets, weights):
        table, mode = self.tables[str(use.table)], use.mode
        if mode == "rows":
            return table(ids)
        weights = {"weighted": weights, "learned": weights * self.gate}.get(mode)
        mode = mode if weights is None else "sum"
        if isinstance(table, SharedEmbedding | KeyedEmbedding):
            return table.bag(ids, offsets, weights, mode=mode)
        if mode == "max":  # torch has no sparse gradient for it
            return F.embedding_bag(
                torch.arange(len(ids), device=ids.device).masked_fill(ids == (table.padding_idx or -1), len(ids)),
                F.pad(table(ids), (0, 0, 0, 1)),
                offsets,
                mode=mode,
                padding_idx=len(ids),
            )
        options = {
            "mode": mode,
            "sparse": table.sparse,
            "per_sample_weights": weights,
            "padding_idx": table.padding_idx,
        }
        return F.embedding_bag(ids, table.weight, offsets, **options)

    def configure_optimizers(self):
        optimizer = MAKERS[self.spec.optimizer](self.parameters())
        return with_scheduler(optimizer) if self.spec.scheduler else optimizer


def build(case, rank, ours):
    """The models as `rank` builds them. Only each part's first rank has the values that the run must start from."""

    def seed(part, first):
        torch.manual_seed(case.seed * 1000 + part + (0 if rank in (None, first) else 100 * (rank + 1)))

    tables = []
    for number, spec in enumerate(case.tables):
        users = [name for name, model in case.models.items() if any(use.table == number for use in model.uses)]
        seed(number, case.ranks_of(users[0])[0] if users else 0)
        own = partial(own_optimizer, spec.optimizer) if spec.optimizer else None
        if spec.keyed:
            lifetime = {"admit_after": spec.admit_after, "evict_after": spec.evict_after}
            table = KeyedEmbedding(spec.width, init_std=1.0, optimizer=own, storage_dtype=spec.storage, **lifetime)
        else:
            options = {"sparse": spec.sparse, "optimizer": own, "storage_dtype": spec.storage}
            table = SharedEmbedding(spec.count, spec.width, spec.padding, **options)
        if spec.plain or not ours:
            precision = table.row_precision
            values = table(KEYS).detach() if spec.keyed else table.full_tensor()
            sparse = spec.optimizer == "sparse_adam" if spec.sparse is None else spec.sparse
            table = nn.Embedding.from_pretrained(values, False, spec.padding, sparse=sparse)
            table.twins_precision = precision
        tables.append(table)
    seed(10, case.ranks_of(next(iter(case.models)))[0])
    shared = nn.Linear(3, 3) if case.shared_layer else None
    models = {}
    for number, (name, spec) in enumerate(case.models.items()):
        seed(20 + number, case.ranks_of(name)[0])
        shares = case.shared_layer is True or name in (case.shared_layer or "")
        models[name] = Net(spec, tables, shared if shares else None)
        if ours and spec.calls != "one by one":
            models[name].collect()
    return models, tables


def batch_of(case, name, rank, index):
    draw = random.Random(f"{case.seed} {name} {rank} {index}")
    uses = list(range(len(case.models[name].uses)))
    if case.erratic:
        uses = draw.choices(uses, k=draw.randrange(len(uses) + 2))
    lookups = []
    for use in uses:
        count = case.tables[case.models[name].uses[use].table].ids
        length = draw.randrange(0 if case.erratic else 6, 12)
        ids = [min(draw.randrange(count), draw.randrange(count)) for _ in range(length)]
        offsets = [0, *sorted(draw.randrange(length + 1) for _ in range(2))]
        weights = torch.tensor([draw.uniform(-1, 1) for _ in ids], dtype=case.dtype)
        kind = draw.choice([torch.int32, torch.int64])
        lookups.append((use, torch.tensor(ids, dtype=kind), torch.tensor(offsets, dtype=kind), weights))
    batch = {
        "lookups": lookups,
        "target": torch.tensor([draw.gauss(0, 1) for _ in range(3)], dtype=case.dtype),
        "extra": not case.erratic or draw.random() < 0.5,
        "skip": case.erratic and draw.random() < 0.25,
        "unused": draw.randrange(3 * len(uses) + 1) if case.erratic else None,
    }
    spec = case.models[name]
    if spec.calls == "columns":
        samples = draw.randrange(0 if case.erratic else 2, 5)
        bag = () if any(use.mode == "rows" for use in spec.uses) else (3,)
        generator = torch.Generator().manual_seed(draw.randrange(1 << 30))
        columns = [torch.randint(case.tables[use.table].ids, (samples, *bag), generator=generator) for use in spec.uses]
        batch["columns"] = torch.stack(columns, 1)
    if spec.scores and (not case.erratic or draw.random() < 0.7):
        ids = [-100, *range(case.tables[spec.uses[-1].table].count)]
        targets = torch.tensor(draw.choices(ids, k=draw.randrange(0 if case.erratic else 2, 7)), dtype=torch.int64)
        offsets = torch.tensor([draw.gauss(0, 1) for _ in range(3 * len(targets))], dtype=case.dtype)
        batch["scored"] = offsets.view(-1, 3), targets
    return batch
