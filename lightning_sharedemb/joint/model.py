"""A model in a run, and the Trainer as that model sees it."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import lightning.pytorch as pl
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer

from lightning_sharedemb.distributed.placement import Group
from lightning_sharedemb.distributed.world import World
from lightning_sharedemb.joint import compat

T = TypeVar("T")


@dataclass(eq=False)
class Member:
    """A lone LightningModule, named ``""``, or one model of a JointModule."""

    name: str
    module: pl.LightningModule
    ranks: Group
    world: World
    turns: Sequence[str] | None = None
    optimizers: list[Optimizer] = field(default_factory=list)
    lightning_optimizers: list[Any] = field(default_factory=list)
    """In a JointModule: wrappers that do not count towards ``global_step``."""
    schedulers: list[LRSchedulerConfig] = field(default_factory=list)
    batch: Any = None
    loader_index: int | None = None
    """Which of the model's evaluation loaders is being read, if it has several."""
    depth: int = 0
    """Above zero while the model's code is running."""

    @property
    def here(self) -> bool:
        return self.world.rank in self.ranks

    def from_first_rank(self, value: T) -> T:
        """For a checkpoint, which rank 0 writes: ``value`` as the model's first rank has it. Every rank calls it."""
        if self.ranks[0] == 0:
            return value
        sent = move_data_to_device(value, "cpu") if self.world.rank == self.ranks[0] else None
        return self.world.meet(f"the state of {self.name!r}", sent)[self.ranks[0]]

    def own_steps(self, steps: int | float) -> int | float:
        """How many of the first ``steps`` joint steps are this model's."""
        if not self.turns or not 0 < steps < math.inf:
            return steps
        cycles, rest = divmod(int(steps), len(self.turns))
        return cycles * self.turns.count(self.name) + self.turns[:rest].count(self.name)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make lookups, ``broadcast`` and the strategy's collectives span this model's ranks."""
        before = self.world.running, self.world.about
        self.world.running, self.world.about = self.ranks, f" of {self.name!r}"
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1
            self.world.running, self.world.about = before

    def call(self, hook: str, *args: Any, **kwargs: Any) -> Any:
        with self.running():
            return compat.call_hook(self.module, hook, *args, **kwargs)


class View:
    """Stands for ``target``, but for the attributes in ``own``, each a function that gives the present value."""

    def __init__(self, target: Any, **own: Callable[[], Any]) -> None:
        vars(self).update(_target=target, _own=own)

    def __getattr__(self, name: str) -> Any:
        own = vars(self)["_own"]
        return own[name]() if name in own else getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._own:
            raise AttributeError(f"One model cannot replace trainer.{name} for the others. Change it in place.")
        setattr(self._target, name, value)

    def __reduce__(self) -> Any:
        return type(None), ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)


def prefixed(key: str, model: str, models: Collection[str]) -> str:
    """The name under which a model's ``key`` is logged. A key that names a model already is kept."""
    if "/" in key and key.partition("/")[0] in models:
        return key
    return f"{model}/{key}"


def sampler_arguments(ranks: Group, rank: int) -> dict[str, Any]:
    """A rank outside ``ranks`` never reads the loader. It takes the first one's length."""
    return {"num_replicas": len(ranks), "rank": ranks.index(rank) if rank in ranks else 0}


def trainer_view(trainer: pl.Trainer, member: Member) -> Any:
    """A Trainer that has only this model, its optimizers and its loaders, and that files its logs under its name."""
    shared: dict[str, Callable[[], Any]] = {
        "lightning_module": lambda: member.module,
        "model": lambda: member.module,
        "distributed_sampler_kwargs": lambda: sampler_arguments(member.ranks, member.world.rank),
        "optimizers": lambda: member.optimizers,
        "lr_scheduler_configs": lambda: member.schedulers,
    }

    def wrappers() -> list[Any]:
        counted = compat.lightning_optimizers(trainer.strategy)[: len(member.optimizers)]
        return member.lightning_optimizers if member.name else counted

    strategy = View(trainer.strategy, **shared, **{compat.STRATEGY_OPTIMIZERS: wrappers})
    own = {**shared, "strategy": lambda: strategy}
    if not member.name:
        return View(trainer, **own)
    prefix = f"{member.name}/"

    def metrics(name: str) -> Callable[[], Any]:
        def get() -> dict[str, Any]:
            values = getattr(trainer, name)
            return {**values, **{key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}}

        return get

    def loaders(name: str) -> Callable[[], Any]:
        return lambda: found.get(member.name) if isinstance(found := getattr(trainer, name), dict) else found

    def batch_counts(name: str, stage: str) -> Callable[[], Any]:
        routes = lambda: trainer.strategy.run.data.routes.get(stage, ())  # type: ignore[attr-defined]  # noqa: E731
        return lambda: [count for count, route in zip(getattr(trainer, name), routes()) if member in route.members]

    own |= {f"num_{name}_batches": batch_counts(f"num_{name}_batches", stage) for name, stage in _COUNTS.items()}
    own["estimated_stepping_batches"] = lambda: member.own_steps(trainer.estimated_stepping_batches)
    own |= {name: metrics(name) for name in ("callback_metrics", "logged_metrics", "progress_bar_metrics")}
    own |= {name: loaders(name) for name in _LOADERS}
    own[compat.TRAINER_RESULTS] = lambda: None if compat.results(trainer) is None else _Results(trainer, member)
    return View(trainer, **own)


_COUNTS = {"sanity_val": "val", "val": "val", "test": "test", "predict": "predict"}
_LOADERS = ("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders")


class _Results:
    """Where one model's ``self.log`` goes."""

    def __init__(self, trainer: pl.Trainer, member: Member) -> None:
        self._all = compat.results(trainer)
        self._member = member

    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        member = self._member
        name = f"{member.name}/{name}"
        if options["add_dataloader_idx"] and member.loader_index is not None:
            name += f"/dataloader_idx_{member.loader_index}"
        # Lightning numbers the loaders of all models together, and would take the batch size from all their batches.
        self._all.dataloader_idx, self._all.batch, self._all.batch_size = None, member.batch, None
        options["sync_dist_group"] = member.world.group_of(options["sync_dist_group"])
        self._all.log(hook, name, value, **options)

    def reset(self, metrics: bool, fx: str) -> None:
        for item in self._all.values():
            if item.is_tensor != metrics and item.meta.fx == fx and item.meta.name.startswith(f"{self._member.name}/"):
                item.reset()
