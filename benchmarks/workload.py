"""One embedding-bound training job, as each contender runs it."""

import gc
import importlib.util
import math
from dataclasses import dataclass
from typing import Any

import harness
import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

import lightning_sharedemb
from lightning_sharedemb import SharedEmbedding, SharedEmbeddingStrategy

BAG = 8
SHARDINGS = ("row_wise", "table_wise", "column_wise")
HAS_TORCHREC = importlib.util.find_spec("torchrec") is not None
OPTIMIZERS: dict[str, tuple[Any, dict[str, float]]] = {
    "Adagrad": (torch.optim.Adagrad, {"lr": 0.01, "eps": 1e-3}),
    "SGD": (torch.optim.SGD, {"lr": 0.01}),
    "AdamW": (torch.optim.AdamW, {"lr": 0.01, "eps": 1e-3}),
    "SparseAdam": (torch.optim.SparseAdam, {"lr": 0.01, "eps": 1e-3}),
}


@dataclass(frozen=True)
class Work:
    """`rows` and `ids`, which is per rank, are split evenly over the tables."""

    rows: int = 2_000_000
    width: int = 64
    ids: int = 57_000
    zipf: bool = True
    optimizer: str = "Adagrad"
    pooled: bool = False
    tables: int = 1
    ranks: int = 2
    steps: int = 16
    hosts: int = 1
    calls: str = "one by one"
    """Or "a mapping" or "columns", for one call of a collection, or "stacked" for the same ids in one table."""

    def __str__(self) -> str:
        parts = [f"{self.rows / 1e6:g}M x {self.width}", f"{self.ids:,} {'Zipf' if self.zipf else 'uniform'} ids"]
        parts += (
            [self.optimizer] + ["pooled"] * self.pooled + [f"{self.tables} tables, {self.calls}"] * (self.tables > 1)
        )
        return ", ".join(parts + [f"{self.ranks} rank{'s' * (self.ranks > 1)}"] * (self.ranks != 2))

    @property
    def sparse(self) -> bool:
        return self.optimizer != "AdamW"

    def batches(self, rank: int, device: str = "cpu") -> list[tuple[Tensor, Tensor]]:
        generator, rows = torch.Generator().manual_seed(rank), self.rows // self.tables
        shape = self.steps, self.tables, self.ids // self.tables // BAG, BAG
        draws = torch.rand(shape, generator=generator, dtype=torch.float64)
        ids = ((draws * math.log(rows)).exp().long() - 1) * 7919 % rows if self.zipf else (draws * rows).long()
        targets = torch.randn((*shape[:3], 1 if self.pooled else BAG), generator=generator)
        if self.calls == "stacked":
            ids = ids + rows * torch.arange(self.tables)[:, None, None]
        if self.calls in ("columns", "stacked"):  # (steps, 1, samples, tables, bag), as if for one table
            ids, targets = (each if self.pooled else each.flatten(2)[..., None] for each in (ids, targets))
            ids, targets = (each.transpose(1, 2)[:, None].squeeze(-1).contiguous() for each in (ids, targets))
        return list(zip(ids.to(device), targets.to(device)))


def first_values(rows: Tensor) -> None:
    """Small, because torch's sparse SGD adds each id's tiny update apart, and would lose it to rounding."""
    rows.copy_(torch.linspace(-1e-3, 1e-3, rows.shape[1]))


class Regression(L.LightningModule):
    """A linear layer on every looked-up row, so that each row gets a real gradient of its own."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work
        self.head = nn.Linear(work.width, 1)
        self.head.weight.detach().copy_(torch.linspace(-0.1, 0.1, work.width))
        nn.init.zeros_(self.head.bias)
        self.probe: Tensor | None = None

    def look_up(self, ids: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def training_step(self, batch: tuple[Tensor, Tensor], index: int) -> Tensor:
        ids, targets = batch
        outputs = self.look_up(ids)
        if index == self.work.steps - 1:  # what all earlier steps have made of the rows, to compare between contenders
            self.probe = outputs[-1].detach().reshape(-1, self.work.width)[:256].to("cpu", copy=True)
        errors = (self.head(rows).view_as(target) - target for rows, target in zip(outputs, targets))
        return torch.stack([error.square().mean() for error in errors]).mean() * 10

    def configure_optimizers(self) -> torch.optim.Optimizer:
        cls, options = OPTIMIZERS[self.work.optimizer]
        if cls is torch.optim.SparseAdam:  # it takes no dense gradient, so the layer stays fixed
            return cls([p for p in self.parameters() if p.shape[0] > 1] or self.parameters(), **options)
        return cls(self.parameters(), **options)


class Plain(Regression):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        count = 1 if work.calls == "stacked" else work.tables
        self.tables = nn.ModuleList(self.table(work.rows // count) for _ in range(count))

    def table(self, rows: int) -> nn.Module:
        first_values(values := torch.empty(rows, self.work.width))
        if self.work.pooled:
            return nn.EmbeddingBag.from_pretrained(values, freeze=False, mode="sum", sparse=self.work.sparse)
        return nn.Embedding.from_pretrained(values, freeze=False, sparse=self.work.sparse)

    def look_up(self, ids: Tensor) -> list[Tensor]:
        if self.work.calls == "stacked":
            return [self.tables[0](ids[0].flatten(0, 1))]
        if self.work.calls == "columns":
            return [torch.stack([table(some) for table, some in zip(self.tables, ids[0].unbind(1))], 1)]
        return [table(some) for table, some in zip(self.tables, ids)]


class Collected(Plain):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.tables = lightning_sharedemb.EmbeddingCollection(self.tables)

    def look_up(self, ids: Tensor) -> list[Tensor]:
        if self.work.calls == "columns":
            return [self.tables(ids[0]).view(-1, self.work.tables, self.work.width)]
        return list(self.tables(dict(enumerate(ids))).values())


class Ours(Plain):
    """One table that is never whole."""

    def table(self, rows: int) -> nn.Module:
        return SharedEmbedding(rows, self.work.width, sparse=self.work.sparse or None, init=first_values)

    def look_up(self, ids: Tensor) -> list[Tensor]:
        (table,) = self.tables
        return [table.bag(ids[0], mode="sum") if self.work.pooled else table(ids[0])]


class Ceiling(Regression):
    """The same step with the rows given."""

    def look_up(self, ids: Tensor) -> list[Tensor]:
        if not hasattr(self, "given"):
            shape = ids.shape[1:-1] if self.work.pooled else ids.shape[1:]
            self.given = [torch.ones(*shape, self.work.width, device=self.device) for _ in ids]
        return [rows.detach().requires_grad_() for rows in self.given]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-4)


class TorchRec(Regression):
    """Tables in TorchRec's `DistributedModelParallel`, with its fused optimizer."""

    def __init__(self, work: Work, sharding: str) -> None:
        import torchrec
        from torch.distributed.optim import _apply_optimizer_in_backward
        from torchrec.distributed.embedding import EmbeddingCollectionSharder
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
        from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

        super().__init__(work)
        self.names = [f"t{number}" for number in range(work.tables)]
        config = torchrec.EmbeddingBagConfig if work.pooled else torchrec.EmbeddingConfig
        collection = torchrec.EmbeddingBagCollection if work.pooled else torchrec.EmbeddingCollection
        size = {"num_embeddings": work.rows // work.tables, "embedding_dim": work.width}
        tables = collection(
            [config(name=name, feature_names=[name], **size) for name in self.names], device=torch.device("meta")
        )
        _apply_optimizer_in_backward(
            OPTIMIZERS[work.optimizer][0], tables.parameters(), dict(OPTIMIZERS[work.optimizer][1])
        )
        sharders = [EmbeddingBagCollectionSharder() if work.pooled else EmbeddingCollectionSharder()]
        constraints = {name: ParameterConstraints([sharding], ["fused"], min_partition=8) for name in self.names}
        planner = EmbeddingShardingPlanner(Topology(work.ranks, "cpu"), constraints=constraints)
        plan = planner.collective_plan(tables, sharders, torch.distributed.group.WORLD)
        sharded = torchrec.distributed.DistributedModelParallel(
            tables, device=torch.device("cpu"), plan=plan, sharders=sharders
        )
        first_values(row := torch.empty(1, work.width))
        for weight in sharded.state_dict().values():
            for shard in weight.local_shards():
                shard.tensor.copy_(row[:, shard.metadata.shard_offsets[1] :][:, : shard.tensor.shape[1]])
        vars(self)["sharded"] = sharded  # out of DDP's sight, which syncs only the linear layer
        self.jagged = torchrec.KeyedJaggedTensor

    def look_up(self, ids: Tensor) -> list[Tensor]:
        lengths = torch.full((ids.shape[0] * ids.shape[1],), BAG, dtype=torch.int32)
        found = self.sharded(self.jagged(keys=self.names, values=ids.flatten(), lengths=lengths))
        if self.work.pooled:
            pooled = found.wait().to_dict()  # its columns are in the order of the shards
            return [pooled[name] for name in self.names]
        return [found[name].values() for name in self.names]


def run(contender: str, work: Work, device: str = "cpu") -> tuple[float, Tensor | None] | None:
    """One fit: its median step in milliseconds, and some rows as its last step saw them. Every rank calls it."""
    gc.collect()  # the tables of the fit before must go on every rank before any rank builds the next
    harness.barrier()
    on_host = work.ranks // work.hosts
    layout: dict[str, Any] = {"accelerator": device, "devices": on_host if device == "cpu" else 1}
    layout["num_nodes"] = work.hosts
    batches = work.batches(harness.rank(), device)

    def timed(model: Regression, batches: list[Any], **options: Any) -> tuple[float, Tensor | None]:
        return harness.time_steps(model, batches, **{**layout, **options}), model.probe

    if contender == "one process":
        parts = zip(*(work.batches(rank, device) for rank in range(work.ranks)))
        joined = [tuple(torch.cat(tensors, dim=1) for tensors in zip(*step)) for step in parts]
        return harness.in_one_process(lambda: timed(Plain(work), joined, devices=1))
    if contender == "DDP" or contender.startswith("TorchRec"):
        model = Plain(work) if contender == "DDP" else TorchRec(work, contender.split()[1])
        if device == "cpu":  # the ranks start equal, and a broadcast would hold a second copy of the table
            return timed(model, batches, strategy=DDPStrategy(init_sync=False))
        devices = [torch.device("cuda", 0)] * work.ranks
        return timed(model, batches, strategy=DDPStrategy(parallel_devices=devices, process_group_backend="gloo"))
    transport = contender if contender in harness.TRANSPORTS else "auto"
    strategy = SharedEmbeddingStrategy(transport=transport, processes_per_device=on_host // layout["devices"])
    kind: type[Regression] = Ours
    if contender == "ceiling":
        kind = Ceiling
    elif work.tables > 1:
        kind = Plain if work.calls in ("one by one", "stacked") else Collected
    return timed(kind(work), batches, strategy=strategy)


def check_same(work: Work, probes: dict[str, Tensor]) -> None:
    """All contenders must have moved the rows alike, to a thousandth of how far they moved."""
    first_values(start := torch.empty(1, work.width))
    moved = {name: probe - start * (BAG if work.pooled else 1) for name, probe in probes.items() if name != "ceiling"}
    (first, expected), *others = moved.items()
    for name, found in others:
        error = float((found - expected).norm() / expected.norm())
        if not error < 1e-3:
            raise AssertionError(f"{name} and {first} computed different rows on {work}: relative error {error:.2g}")
