"""The description of a training job, and the few helpers that most tests use.

`networks.py` builds a case's models. `training.py` runs them on real ranks, and `oracle.py` in plain torch.
"""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import lightning as L
import torch
from torch import optim

from lightning_sharedemb import RowWiseAdagrad, SharedEmbeddingStrategy
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.embedding import members
from lightning_sharedemb.runs import layout
from lightning_sharedemb.runs import strategy as strategy_module
from lightning_sharedemb.store import cache
from lightning_sharedemb.store.keyed import device_keys
from lightning_sharedemb.sync import dense
from lightning_sharedemb.table import coalescing, errors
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
    """One embedding table of a case."""

    count: int = 23
    used: int | None = None
    """If lookups take only so many of its ids."""
    width: int = 4
    sparse: bool | None = True
    padding: int | None = None
    plain: bool = False
    optimizer: str | None = None
    keyed: bool = False
    admit_after: int = 0
    evict_after: int | None = None
    storage: torch.dtype | None = None

    @property
    def ids(self):
        return self.used or self.count


@dataclass(frozen=True, kw_only=True)
class Use:
    """One way in which a model reads a table."""

    table: int
    """Its position in the tables of the case."""
    mode: str
    """Either "rows" or a bag mode: "sum", "mean", "max", "weighted" or "learned"."""


@dataclass(frozen=True, kw_only=True)
class Model:
    """One model of a case: how it reads the tables, and how it is trained."""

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
    """A training job: its ranks, tables, models and batches."""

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
    gpus: tuple = (0,)
    """Those of each host, if it runs on GPUs."""
    seed: int = 0
    like_nccl: bool = False
    """See `code_paths`. Without it, a case runs as it would for a user on the CPU."""
    like_gpu: bool = False
    """Errors are deferred, sums are counted ahead or not at all, and the plan chooses stores, as on a GPU."""
    device_memory: float | None = None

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


PATHS = {
    "shared_memory": {"transport": "shared_memory"},
    "shared_memory_like_large_models": {"transport": "shared_memory", "like_nccl": True},
    "collective": {"transport": "collective"},
    "collective_like_nccl": {"transport": "collective", "like_nccl": True},
}
"""The settings of a `Case` for each way that data can travel between ranks."""


class Loader:
    """Fixed batches, the same on every rank. Lightning would take a list for several loaders."""

    def __init__(self, *batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


def quiet_trainer(devices=1, strategy=None, **options):
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    strategy = SharedEmbeddingStrategy(**strategy or {}) if isinstance(strategy, dict | None) else strategy
    return L.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **off, **options}, devices=devices, strategy=strategy)


@contextmanager
def code_paths(like_nccl=False, like_gpu=False):
    """Make small tensors on the CPU take the paths of NCCL and of a GPU.

    With `like_nccl`, the collective transport uses all_to_all_single and all_reduce, and dense gradients travel as
    large ones do. Only the latter applies to shared memory, and so nothing does to a lone rank there.
    """
    with ExitStack() as stack:
        if like_nccl:
            stack.enter_context(patched(all_to_all, _SMALL_BYTES=-1, _FEW_RANKS=0))
            stack.enter_context(patched(collective, _sums_on=lambda device: True))
            stack.enter_context(patched(dense, _CARRIED_BYTES=-1))
        if like_gpu:
            stack.enter_context(patched(coalescing, _COUNTED_BYTES=200))
            stack.enter_context(patched(cache, _WAYS=2, _COUNTS_PER_SLOT=2, _AGING=8))
            stack.enter_context(patched(device_keys, _LIFETIMES_PER_SWEEP=2, _ENTRIES_AT_ONCE=32))
            if not like_nccl:  # A lone GPU has the collective transport by default, and exchanges nothing.
                stack.enter_context(
                    patched(strategy_module, open_transport=lambda *a: layout.open_transport(*a[:3], True, a[4]))
                )
            for module in (errors, members):
                stack.enter_context(patched(module, is_asynchronous=lambda device: True))
        yield


def assert_same(results, expected, tolerance=2e-5):
    for rank, result in enumerate(results):
        assert result.keys() == expected.keys()
        for name, value in expected.items():
            label = lambda text, rank=rank, name=name: f"rank {rank}, {name}: {text}"  # noqa: E731
            torch.testing.assert_close(result[name], value, rtol=0, atol=tolerance, msg=label)
