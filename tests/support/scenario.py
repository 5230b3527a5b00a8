"""One description of a training job, run by the strategy on real ranks and by plain torch in one process."""

import math
import os
import random
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn, optim

from lightning_sharedemb import (
    EmbeddingCollection,
    JointModule,
    KeyedEmbedding,
    RowWiseAdagrad,
    SharedEmbedding,
    SharedEmbeddingStrategy,
)
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.embedding import errors, members
from lightning_sharedemb.kernels import rounding
from lightning_sharedemb.sync import dense
from lightning_sharedemb.transport import all_to_all, collective


class SignMomentum(optim.Optimizer):
    """An elementwise optimizer that the package does not know, and that takes sparse gradients."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    trace = self.state[p].setdefault("trace", torch.zeros_like(p))
                    trace.mul_(0.5).add_(p.grad.to_dense())
                    p.sub_(trace.tanh(), alpha=group["lr"])
        return loss


# With torch's tiny default eps and no first accumulator, Adam's and Adagrad's first step is lr * sign(gradient). Where
# a summed gradient nearly cancels, the order of additions decides that sign, even in one process. The larger eps and
# the accumulator make the step continuous, so that a tight tolerance means something. DEFAULTS has torch's own.
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "sgd_maximize": partial(optim.SGD, lr=0.02, maximize=True),
    "momentum": partial(optim.SGD, lr=0.05, momentum=0.9),
    "nesterov": partial(optim.SGD, lr=0.05, momentum=0.8, nesterov=True),
    "adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.05, initial_accumulator_value=0.1),
    "rowwise": partial(RowWiseAdagrad, lr=0.1, initial_accumulator_value=0.1),
    "sparse_adam": partial(optim.SparseAdam, lr=0.02, eps=1e-4),
    "adam": partial(optim.Adam, lr=0.02, eps=1e-4),
    "amsgrad": partial(optim.Adam, lr=0.02, eps=1e-4, betas=(0.8, 0.7), amsgrad=True, weight_decay=0.1),
    "adamw": partial(optim.AdamW, lr=0.02, eps=1e-4, weight_decay=0.1),
    "sgd_decay": partial(optim.SGD, lr=0.1, weight_decay=0.1),
    "momentum_decay": partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1),
    "adagrad_decay": partial(optim.Adagrad, lr=0.1, weight_decay=0.1, initial_accumulator_value=0.1),
    "custom": partial(SignMomentum, lr=0.05),
    "rmsprop": partial(optim.RMSprop, lr=0.01, eps=1e-3, momentum=0.5),
    "nadam": partial(optim.NAdam, lr=0.01, eps=1e-4),
}
DEFAULTS = {"adagrad_default": optim.Adagrad, "adam_default": optim.Adam, "sparse_adam_default": optim.SparseAdam}
MAKERS = OPTIMIZERS | DEFAULTS
LAZY = ("adam_default", "adam", "amsgrad", "adamw", "sgd_decay", "adagrad_decay")
DENSE_ONLY = ("rmsprop", "nadam")
NOT_FUSED = ("momentum", "nesterov", "momentum_decay", "custom", *DENSE_ONLY)
KEYS = torch.tensor(
    [-1, 0, 2**63 - 1, -(2**63), 1, -2, *(n << 32 for n in range(1, 18)), *range(10**18, 10**18 + 204, 12)]
)
"""In a keyed table, these stand for the ids of its plain twin."""


@dataclass(frozen=True, kw_only=True)
class Table:
    count: int = 23
    width: int = 4
    sparse: bool | None = True
    padding: int | None = None
    plain: bool = False
    optimizer: str | None = None
    keyed: bool = False
    admit_after: int = 0
    evict_after: int | None = None
    storage: torch.dtype | None = None


@dataclass(frozen=True, kw_only=True)
class Use:
    """One way in which a model reads a table."""

    table: int
    """Its position in the tables of the case."""
    mode: str
    """Either "rows" or a bag mode: "sum", "mean", "max", "weighted" or "learned"."""


@dataclass(frozen=True, kw_only=True)
class Model:
    optimizer: str = "sgd"
    uses: tuple = (Use(table=0, mode="rows"),)
    scheduler: bool = False
    ranks: tuple | None = None
    weight: float = 1.0
    calls: str = "one by one"
    """Or through an EmbeddingCollection, with a "mapping" or with "columns" of ids."""
    reads_weight: str | None = None
    """Besides, it reads the weight of its first table by "index", by "slice" or "whole"."""
    scores: str | None = None
    """Besides, its last table is an output layer, which is "bare", or has a "bias" and label smoothing."""


@dataclass(frozen=True)
class Case:
    size: int = 2
    transport: str = "auto"
    tables: tuple = (Table(),)
    models: dict = field(
        default_factory=lambda: {
            "a": Model(optimizer="adagrad", scheduler=True),
            "b": Model(optimizer="momentum", uses=(Use(table=0, mode="mean"),)),
        }
    )
    batches: int = 6
    epochs: int = 1
    accumulate: int = 1
    clip: float | None = None
    clip_by: str = "norm"
    turns: tuple | None = None
    shared_layer: bool | str = False
    """True for all models, or the names of some."""
    erratic: bool = False
    """Ranks skip, repeat and reorder lookups, leave a layer unused, and return no loss, each in its own way."""
    uneven: bool = False
    """One of each model's ranks has all the batches, and the others fewer, or none."""
    double: bool = False
    hosts: int = 1
    seed: int = 0
    like_nccl: bool = True
    """The collective transport uses all_to_all_single and all_reduce, as it does on GPUs and for large batches."""
    like_gpu: bool = False
    """Errors are deferred and sums are not counted, as on a GPU."""

    @property
    def dtype(self):
        return torch.float64 if self.double else torch.float32

    def ranks_of(self, name):
        return sorted(self.models[name].ranks or range(self.size))

    def length(self, name, rank):
        """The number of batches in a rank's loader."""
        if not self.uneven or rank == random.Random(self.seed).choice(self.ranks_of(name)):
            return self.batches
        return random.Random(f"{self.seed} {name} {rank}").randrange(self.batches + 1)

    def steps(self):
        """For each step of an epoch, the model and the number of each batch."""
        if not self.turns:
            firsts = range(0, self.batches, self.accumulate)
            indices = [range(first, min(first + self.accumulate, self.batches)) for first in firsts]
            return [[(name, index) for index in some for name in self.models] for some in indices]
        steps, unread, finished = [], {}, set()
        while finished != set(self.turns):
            unread = {name: unread.get(name) or range(self.batches) for name in self.turns}
            for name in self.turns:
                steps.append([(name, index) for index in unread[name][: self.accumulate]])
                unread[name] = unread[name][self.accumulate :]
            finished |= {name for name in unread if not unread[name]}
        return steps


def own_optimizer(name, parameters):
    optimizer = MAKERS[name](parameters)
    return with_scheduler(optimizer)


def with_scheduler(optimizer):
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Net(L.LightningModule):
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
            table.rounds = precision and StochasticRounding(precision, KEYS if spec.keyed else torch.arange(spec.count))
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
        count = case.tables[case.models[name].uses[use].table].count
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
        columns = [
            torch.randint(case.tables[use.table].count, (samples, *bag), generator=generator) for use in spec.uses
        ]
        batch["columns"] = torch.stack(columns, 1)
    if spec.scores and (not case.erratic or draw.random() < 0.7):
        ids = [-100, *range(case.tables[spec.uses[-1].table].count)]
        targets = torch.tensor(draw.choices(ids, k=draw.randrange(0 if case.erratic else 2, 7)), dtype=torch.int64)
        offsets = torch.tensor([draw.gauss(0, 1) for _ in range(3 * len(targets))], dtype=case.dtype)
        batch["scored"] = offsets.view(-1, 3), targets
    return batch


class Loader:
    """Fixed batches, the same on every rank. Lightning would take a list for several loaders."""

    def __init__(self, *batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


class Batches:
    def __init__(self, case, name):
        self.case, self.name = case, name

    def __len__(self):
        return self.case.length(self.name, self.rank)

    def __iter__(self):
        return (batch_of(self.case, self.name, self.rank, index) for index in range(len(self)))

    @property
    def rank(self):
        return torch.distributed.get_rank() if self.case.size > 1 else 0


def this_rank(case):
    return int(os.environ.get("LOCAL_RANK", 0)) + int(os.environ.get("NODE_RANK", 0)) * (case.size // case.hosts)


def quiet_trainer(devices=1, strategy=None, **options):
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    strategy = SharedEmbeddingStrategy(**strategy or {}) if isinstance(strategy, dict | None) else strategy
    return L.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **off, **options}, devices=devices, strategy=strategy)


def prepare(case, strategy=None, **options):
    models, _ = build(case, this_rank(case), ours=True)
    loaders = {name: Batches(case, name) for name in models}
    placement = None
    if any(model.ranks for model in case.models.values()):
        placement = {name: case.ranks_of(name) for name in models}
    root = (
        JointModule(models, turns=case.turns, loss_weights={n: m.weight for n, m in case.models.items()})
        if len(models) > 1
        else None
    )
    if root is None:
        (root,), (loaders,) = models.values(), loaders.values()
    settings = {
        "devices": case.size // case.hosts,
        "num_nodes": case.hosts,
        "max_epochs": case.epochs,
        "accumulate_grad_batches": case.accumulate,
        "gradient_clip_val": case.clip,
        "gradient_clip_algorithm": case.clip_by,
        "precision": "64-true" if case.double else "32-true",
    }
    strategy = {"transport": case.transport, "placement": placement, **(strategy or {})}
    return quiet_trainer(strategy=strategy, **{**settings, **options}), root, loaders


def weights_of(root):
    """Every parameter, whole, under the names of a JointModule."""
    models = root.models if isinstance(root, JointModule) else {"a": root}
    return {
        f"{name}.{path}.{key}".replace("..", "."): _whole(module, parameter)
        for name, model in models.items()
        for path, module in model.named_modules()
        for key, parameter in module.named_parameters(recurse=False)
    }


def _whole(module, parameter):
    """A keyed table gives a row for each of KEYS, and a last column that says whether it is stored."""
    if isinstance(module, KeyedEmbedding):
        is_stored = torch.isin(KEYS, module.keys())
        assert len(module) == int(is_stored.sum())
        return torch.cat([module(KEYS).detach(), is_stored[:, None]], 1)
    return module.full_tensor() if isinstance(module, SharedEmbedding) else parameter.detach().cpu().clone()


@contextmanager
def code_paths(like_nccl=False, like_gpu=False):
    """Make small tensors on the CPU take the paths of NCCL and of a GPU."""
    with ExitStack() as stack:
        if like_nccl:
            stack.enter_context(patched(all_to_all, _SMALL_BYTES=-1, _FEW_RANKS=0))
            stack.enter_context(patched(collective, _sums_on=lambda device: True))
            stack.enter_context(patched(dense, _CARRIED_BYTES=-1))
        if like_gpu:
            for module in (errors, members):
                stack.enter_context(patched(module, is_asynchronous=lambda device: True))
        yield


def train(case, strategy=None, ckpt_path=None, save=None, **options):
    trainer, root, loaders = prepare(case, strategy, **options)
    with code_paths(case.like_nccl, case.like_gpu):
        trainer.fit(root, loaders, ckpt_path=ckpt_path)
    if save:
        trainer.save_checkpoint(save)
    return weights_of(root)


class Lifetimes:
    """What a keyed table knows of its keys, in plain dictionaries beside its plain twin."""

    def __init__(self, spec, weight):
        self.spec, self.weight, self.first_values = spec, weight, weight.detach().clone()
        self.counts, self.ages = {}, {}

    def stored(self):
        return torch.tensor([self.counts.get(row, 0) > self.spec.admit_after for row in range(len(KEYS))])

    def admit(self):
        self.ages = {row: age + 1 for row, age in self.ages.items()}
        if (grad := self.weight.grad) is not None:
            for row in (rows := grad.indices()[0]).tolist():
                self.counts[row], self.ages[row] = self.counts.get(row, 0) + 1, 0
            kept = self.stored()[rows]
            parts = rows[None, kept], grad.values()[kept], grad.shape
            self.weight.grad = torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()

    @torch.no_grad()
    def evict(self, optimizer):
        for row in [row for row, age in self.ages.items() if age == self.spec.evict_after]:
            del self.counts[row], self.ages[row]
            self.weight[row] = self.first_values[row]
            for name, value in optimizer.state[self.weight].items():
                if name != "step":
                    value[row] = optimizer.defaults.get("initial_accumulator_value", 0)


class StochasticRounding:
    """What a 16-bit table does to its plain twin after each update."""

    def __init__(self, precision, ids):
        self.seed, self.dtype, self.ids, self.updates = precision.seed, precision.dtype, ids, 0

    @torch.no_grad()
    def __call__(self, weight):
        self.updates += 1
        weight.copy_(rounding.round_rows(weight, self.ids, rounding.salt(self.seed, self.updates), self.dtype))


def reference(case, sizes=None, groups=None):
    """The rule, in plain torch. For a run that resumes, `sizes` or `groups` give each epoch's ranks or placement."""
    models, tables = build(case, None, ours=False)
    for model in models.values():
        model.to(case.dtype)
    used = {use.table for model in case.models.values() for use in model.uses}
    keyed = {table.weight: Lifetimes(spec, table.weight) for spec, table in zip(case.tables, tables) if spec.keyed}
    rounded = {table.weight: table.rounds for table in tables if table.rounds}
    owners, taken = [], set()
    for number, (spec, table) in enumerate(zip(case.tables, tables)):
        if spec.optimizer and not spec.plain and number in used:
            owners.append((None, spec.optimizer, True, [table.weight]))
            taken.add(table.weight)
    for name, model in models.items():
        owners.append(
            (name, model.spec.optimizer, model.spec.scheduler, [p for p in model.parameters() if p not in taken])
        )
        taken.update(model.parameters())
    optimizers = [MAKERS[kind](parameters) for _, kind, _, parameters in owners]
    schedulers = [
        with_scheduler(o)["lr_scheduler"]["scheduler"] if owner[2] else None for o, owner in zip(optimizers, owners)
    ]
    for epoch in range(case.epochs):
        for batches in case.steps():
            active = set()
            for name, index in batches:
                model = models[name]
                group = case.models[name].ranks or range(sizes[epoch] if sizes else case.size)
                group = groups[epoch][name] if groups else group
                for rank in (rank for rank in group if index < case.length(name, rank)):
                    if (loss := model.training_step(batch_of(case, name, rank, index), index)) is not None:
                        weight = model.spec.weight if len(models) > 1 else 1
                        (loss * weight / len(group) / case.accumulate).backward()
                        active.add(name)
            for (name, kind, _, parameters), optimizer, scheduler in zip(owners, optimizers, schedulers):
                moved = name in active if name else parameters[0].grad is not None
                _clip(parameters, case)
                for lifetimes in (own := [keyed[parameter] for parameter in parameters if parameter in keyed]):
                    lifetimes.admit()
                updated = [p for p in parameters if p in rounded and p.grad is not None]
                _step(optimizer, kind, parameters)
                for weight in updated:
                    rounded[weight](weight)
                for lifetimes in own:
                    lifetimes.evict(optimizer)
                if scheduler and (moved or (name and len(models) == 1)):
                    scheduler.step()
    return {
        f"{name}.{key}": torch.cat([p.detach(), keyed[p].stored()[:, None]], 1) if p in keyed else p.detach()
        for name, model in models.items()
        for key, p in model.named_parameters()
    }


def _clip(parameters, case):
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    grads = [p.grad.values() if p.grad.is_sparse else p.grad for p in parameters if p.grad is not None]
    norm = math.sqrt(sum(float(grad.square().sum()) for grad in grads))
    for grad in grads if case.clip else ():
        if case.clip_by == "value":
            grad.clamp_(-case.clip, case.clip)
        else:
            grad.mul_(min(1.0, case.clip / (norm + 1e-6)))


@torch.no_grad()
def _step(optimizer, kind, parameters):
    """A lazy update is torch's dense one, undone for the rows that were not touched."""
    kept = []
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        if kind == "sparse_adam" and parameter.grad is not None and not parameter.grad.is_sparse:  # it was scored
            parameter.grad = torch.sparse_coo_tensor(
                torch.arange(len(parameter))[None], parameter.grad, check_invariants=True
            )
        if parameter.grad is not None and "momentum_buffer" in state:  # torch cannot mix layouts from step to step
            state["momentum_buffer"] = state["momentum_buffer"].to_dense()
            parameter.grad = parameter.grad.to_dense() if kind == "nesterov" else parameter.grad
        if parameter.grad is not None and parameter.grad.is_sparse and kind in (*LAZY, "momentum_decay"):
            untouched = torch.ones(len(parameter), dtype=torch.bool).index_fill(0, parameter.grad.indices()[0], False)
            parameter.grad = parameter.grad.to_dense()
            if kind == "momentum_decay":  # only the decay is lazy: this cancels it for the other rows
                parameter.grad[untouched] -= optimizer.defaults["weight_decay"] * parameter[untouched]
                continue
            state = {k: v.clone() for k, v in optimizer.state[parameter].items() if k != "step"}
            kept.append((parameter, untouched, parameter.clone(), state))
    optimizer.step()
    optimizer.zero_grad()
    for parameter, untouched, before, state in kept:
        parameter[untouched] = before[untouched]
        for key, value in optimizer.state[parameter].items():
            if key != "step":
                value[untouched] = state[key][untouched] if key in state else 0


def assert_same(results, expected, tolerance=2e-5):
    for rank, result in enumerate(results):
        assert result.keys() == expected.keys()
        for name, value in expected.items():
            label = lambda text, rank=rank, name=name: f"rank {rank}, {name}: {text}"  # noqa: E731
            torch.testing.assert_close(result[name], value, rtol=0, atol=tolerance, msg=label)


def check(ranks, case, **options):
    results = ranks(case.size, case.hosts).run(train, case, **options)
    assert_same(results, reference(case), 1e-9 if case.double else 2e-5)
