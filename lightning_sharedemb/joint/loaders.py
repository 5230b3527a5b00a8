"""Route loaders to models and ranks, and end a loader everywhere when it ends on one of its ranks."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader, rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DistributedSampler, SequentialSampler

from lightning_sharedemb.distributed.placement import Group
from lightning_sharedemb.distributed.world import World
from lightning_sharedemb.joint import compat
from lightning_sharedemb.joint.model import Member
from lightning_sharedemb.patching import patched

STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}
_END = object()


class NoBatch(dict[str, Any]):
    """Stands for a batch of ``None`` on a rank whose peers have one, since Lightning would skip the whole step."""


class Route(NamedTuple):
    """The models that one loader feeds, and its number among their loaders if they have several."""

    members: list[Member]
    number: int | None
    keyed: bool

    @property
    def ranks(self) -> Group:
        return self.members[0].ranks


def takes_part(model: pl.LightningModule, stage: str) -> bool:
    return is_overridden(STEPS[stage], model) or (stage == "predict" and is_overridden("forward", model))


class Data:
    def __init__(self, trainer: pl.Trainer, world: World, members: Sequence[Member]) -> None:
        self.routes: dict[str, list[Route]] = {}
        """For each stage, one for each loader, in the order in which Lightning flattens them."""
        self._trainer = trainer
        self._world = world
        self._members = members
        self._unprepared: deque[Route] = deque()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(compat.PREPARE_LOADER.wrapped(self._trainer, self._prepare))
            for method in compat.LOADER_SOURCES:
                stage = method.of(self._trainer).name.removesuffix("_dataloader")
                stack.enter_context(
                    method.wrapped(self._trainer, lambda original, stage=stage: self._route(original(), stage))
                )
            yield

    def _route(self, given: Any, stage: str) -> Any:
        mode = "max_size_cycle" if stage == "train" else "sequential"
        loaders = given
        if isinstance(given, CombinedLoader):
            loaders, mode = given.iterables, compat.loader_mode(given)
        members = [member for member in self._members if takes_part(member.module, stage)] or list(self._members)
        joint = bool(members[0].name)
        if joint and not isinstance(loaders, Mapping) and len({member.ranks for member in members}) > 1:
            if stage != "train" and mode != "sequential":
                raise ValueError("Under `placement`, give evaluation loaders in a dict keyed by model name.")
            loaders = {member.name: loaders for member in members}  # each group needs a sampler of its own
        if joint and isinstance(loaders, Mapping):
            mode = mode if stage == "train" else "sequential"
            loaders = self._by_model(loaders, members, stage, mode)
            routes = [
                route for m in members if m.name in loaders for route in _routes([m], loaders[m.name], mode, True)
            ]
        else:
            routes = _routes(members, loaders, mode, False)
        self.routes[stage], self._unprepared = routes, deque(routes)
        if not joint and (stage != "train" or self._world.size == 1):
            return given
        return _Loaders(loaders, mode, self._world, routes, in_step=stage == "train" and self._world.size > 1)

    def _by_model(self, loaders: Mapping[str, Any], members: list[Member], stage: str, mode: str) -> dict[str, Any]:
        names = [member.name for member in self._members]
        if unknown := [key for key in loaders if key not in names]:
            raise ValueError(f"The {stage} loaders name the unknown model {unknown[0]!r}. Key them by {names}.")
        found = {}
        for member in members:
            loader = loaders.get(member.name)
            if isinstance(loader, CombinedLoader):
                if compat.loader_mode(loader) != mode:
                    raise ValueError(
                        f"The {stage} loader of {member.name!r} is a CombinedLoader in mode"
                        f" {compat.loader_mode(loader)!r}, but all models' loaders are combined in mode {mode!r}."
                        " Use that mode, or combine its data in one loader."
                    )
                loader = loader.iterables
            if loader is not None:
                found[member.name] = loader
            elif stage == "train":
                rank_zero_warn(f"{member.name!r} has no training loader, so it will not be trained.")
        if not found:
            raise ValueError(f"No model has both a {stage} loader and a {STEPS[stage]}. Key the loaders by {names}.")
        return found

    def _prepare(self, original: Callable[..., Any], loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        """Split the data over its model's ranks, and keep the order that one process would read it in."""
        route = self._unprepared.popleft() if self._unprepared else Route(list(self._members), None, False)
        ranks, sampler = route.ranks, getattr(loader, "sampler", None)
        in_order = isinstance(sampler, SequentialSampler)
        if (
            ranks != self._world.everyone
            and isinstance(sampler, DistributedSampler)
            and sampler.num_replicas != len(ranks)
        ):
            raise ValueError(
                f"The loader of {route.members[0].name!r} has a DistributedSampler for {sampler.num_replicas} ranks,"
                f" and the model runs on {len(ranks)}. Leave the sampler out, or build it in the model's loader hook"
                " with `**self.trainer.distributed_sampler_kwargs`."
            )
        if in_order and route.members[0].turns and mode == RunningStage.TRAINING:
            rank_zero_warn(
                "A model skips the batches of the steps that it sits out, so with `turns` shuffle its loader."
            )
        if len(ranks) == 1 and mode != RunningStage.PREDICTING:
            return loader
        with patched(self._world, running=ranks):
            return original(loader, shuffle=shuffle and not in_order, mode=mode)


def _routes(members: list[Member], loaders: Any, mode: str, keyed: bool) -> list[Route]:
    count = len(CombinedLoader(loaders).flattened)
    return [Route(members, number if count > 1 and mode == "sequential" else None, keyed) for number in range(count)]


class _Loaders(compat.WrappingLoader):
    """A rank never reads the loader of a model that it does not run."""

    def __init__(self, loaders: Any, mode: Any, world: World, routes: list[Route], in_step: bool) -> None:
        super().__init__(loaders, mode)
        self._world = world
        self._routes = routes
        self._in_step = in_step

    def stand_ins(self) -> tuple[Sequence[Iterable[Any]], list[int | float] | None]:
        own = [
            loader if self._world.rank in route.ranks else None for loader, route in zip(self.flattened, self._routes)
        ]
        if not self._in_step:
            return [() if loader is None else loader for loader in own], self.limits
        sizes = [
            (math.inf, math.inf) if loader is None else (math.inf if (n := sized_len(loader)) is None else n, limit)
            for loader, limit in zip(own, self.limits or itertools.repeat(math.inf))
        ]
        least = [tuple(map(min, zip(*found))) for found in zip(*self._world.meet("the start of an epoch", sizes))]
        whole_batch = self.iterables is self.flattened[0]
        stand_ins = [_InStep(self._world, loader, length, whole_batch) for loader, (length, _) in zip(own, least)]
        return stand_ins, [limit for _, limit in least]

    def __reduce__(self) -> Any:
        return CombinedLoader, (self.iterables, compat.loader_mode(self))


class _InStep:
    """A training loader that ends on every rank at once. Where its model does not run, it yields ``None``."""

    def __init__(self, world: World, loader: Iterable[Any] | None, length: int | float, whole_batch: bool) -> None:
        self._world = world
        self._loader = itertools.repeat(None) if loader is None else loader
        self._length = length
        self._whole_batch = whole_batch

    def __len__(self) -> int:
        if self._length == math.inf:
            raise NotImplementedError
        return int(self._length)

    def __iter__(self) -> Self:
        self._batches = iter(self._loader)
        return self

    def __next__(self) -> Any:
        batch = next(self._batches, _END)
        ended, missing = zip(*self._world.meet("the next training batch", (batch is _END, batch is None)))
        if any(ended):
            raise StopIteration
        return NoBatch() if batch is None and self._whole_batch and not all(missing) else batch
