"""The models of a run."""

import inspect
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Placement, Ranks
from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import LRSchedulerConfig, move_data_to_device, pl

T = TypeVar("T")
LONE = ""
"""The name of a LightningModule that is trained alone. It puts no prefix on paths or logged names."""
_NEEDS_A_BATCH = re.compile("(training|validation|test|predict)_step|_batch_|(?<!after_)backward")


class Model:
    """A lone LightningModule, or one model of a JointModule."""

    def __init__(
        self, name: str, module: pl.LightningModule, ranks: Ranks, control: Control, turns: Sequence[str] | None = None
    ) -> None:
        self.name = name
        self.module = module
        self.ranks = ranks
        self.control = control
        self.turns = turns
        self.runs_here = control.rank in ranks
        self.absent: Ranks = ()
        """Its ranks that have no part in the batch at hand, while others have one."""
        self.optimizers: list[Optimizer] = []
        self.lightning_optimizers: list[Any] = []
        """In a JointModule: wrappers that do not count towards ``global_step``."""
        self.schedulers: list[LRSchedulerConfig] = []
        self.batch: Any = None
        self.loader_index: int | None = None
        """Which of the model's evaluation loaders is being read, if it has several."""
        self._depth = 0
        self._takes_batch_idx: dict[str, bool] = {}

    @property
    def is_lone(self) -> bool:
        return self.name == LONE

    @property
    def is_running(self) -> bool:
        return self._depth > 0

    @property
    def present(self) -> Ranks:
        return tuple(rank for rank in self.ranks if rank not in self.absent)

    def use_optimizers(self, optimizers: list[Optimizer]) -> None:
        self.optimizers = optimizers
        strategy = self.module.trainer.strategy
        self.lightning_optimizers = [compat.lightning_optimizer(optimizer, strategy) for optimizer in optimizers]

    def takes_batch_idx(self, hook: str) -> bool:
        if hook not in self._takes_batch_idx:
            method = getattr(self.module, hook)
            if "dataloader_iter" in inspect.signature(method).parameters:
                raise ValueError(f"{self.name}.{hook} takes `dataloader_iter`. In a JointModule it must take a batch.")
            self._takes_batch_idx[hook] = compat.is_param_in_hook_signature(method, "batch_idx", min_args=2)
        return self._takes_batch_idx[hook]

    def from_first_rank(self, value: T) -> T:
        """For a checkpoint, which rank 0 writes: ``value`` as the model's first rank has it. Every rank calls it."""
        if self.ranks[0] == 0:
            return value
        if self.control.rank == self.ranks[0]:
            value = move_data_to_device(value, "cpu")
        return self.control.broadcast(Point.CHECKPOINT.of(repr(self.name)), value, self.ranks[0])

    def own_steps(self, steps: int | float) -> int | float:
        """How many of the first ``steps`` joint steps are this model's."""
        if not self.turns or not 0 < steps < math.inf:
            return steps
        cycles, rest = divmod(int(steps), len(self.turns))
        return cycles * self.turns.count(self.name) + self.turns[:rest].count(self.name)

    @contextmanager
    def running(self, hook: str) -> Iterator[None]:
        """Make lookups, ``broadcast`` and the strategy's collectives span the model's ranks that get this hook."""
        absent = self.absent if self.absent and _NEEDS_A_BATCH.search(hook) else ()
        self._depth += 1
        try:
            with self.control.within(self.ranks, repr(self.name)), self.control.without(absent):
                yield
        finally:
            self._depth -= 1

    def call(self, hook: str, *args: Any, **kwargs: Any) -> Any:
        with self.running(hook):
            return call_hook(self.module, hook, *args, **kwargs)


class Models:
    """All the models of a run, in their order."""

    def __init__(
        self,
        modules: Mapping[str, pl.LightningModule],
        placement: Placement,
        control: Control,
        turns: Sequence[str] | None,
    ) -> None:
        self.placement = placement
        self.control = control
        self.turns = turns
        self.by_name = {
            name: Model(name, modules[name], ranks, control, turns) for name, ranks in placement.models.items()
        }
        self.lone = self.by_name.get(LONE)
        """The only one, unless they are those of a JointModule."""
        self.any_absent = False

    def __iter__(self) -> Iterator[Model]:
        return iter(self.by_name.values())

    @property
    def any_idle(self) -> bool:
        """Whether some rank has no part in some model's batch, because it is absent or does not run that model."""
        return self.placement.is_split or self.any_absent

    @property
    def absent_from_lone(self) -> Ranks:
        """The models of a JointModule each see to their own, in :meth:`Model.running`."""
        return self.lone.absent if self.lone else ()

    def set_absences(self, absences: Mapping[Model, Ranks]) -> None:
        self.any_absent = any(absences.values())
        for model in self:
            model.absent = absences.get(model, ())

    def owner_of(self, key: str) -> Model | None:
        """The model of a JointModule that has logged ``key``."""
        name, slash, _ = key.partition("/")
        return self.by_name.get(name) if slash else None

    def any_overrides(self, hook: str) -> bool:
        return any(compat.is_overridden(hook, model.module) for model in self)

    def users_of_parameters(self) -> dict[Tensor, list[Model]]:
        users: dict[Tensor, list[Model]] = {}
        for model in self:
            for parameter in model.module.parameters():
                users.setdefault(parameter, []).append(model)
        return users


def call_hook(module: pl.LightningModule, hook: str, *args: Any, **kwargs: Any) -> Any:
    """Call a hook as the Trainer does, so that it is profiled and may log."""
    return compat.call_module_hook(module.trainer, hook, *args, pl_module=module, **kwargs)


def prefixed(key: str, model: str, models: Collection[str]) -> str:
    """The name under which a model's ``key`` is logged. A key that names a model already is kept."""
    if "/" in key and key.partition("/")[0] in models:
        return key
    return f"{model}/{key}"


def sampler_arguments(ranks: Ranks, rank: int) -> dict[str, Any]:
    """A rank outside ``ranks`` never reads the loader. It takes the first one's length."""
    return {"num_replicas": len(ranks), "rank": ranks.index(rank) if rank in ranks else 0}
