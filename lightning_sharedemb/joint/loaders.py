"""Route loaders to models and ranks, and end a loader everywhere when it ends on one of its ranks."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler, SequentialSampler
from typing_extensions import override

from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.placement import Ranks
from lightning_sharedemb.distributed.points import Point

from . import compat
from .framework import CombinedLoader, RunningStage, is_overridden, pl, rank_zero_warn, sized_len
from .in_step import Fetched, InStep, warn_of_uneven_data
from .model import Model

STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}


class Route(NamedTuple):
    """The models that one loader feeds, and its number among their loaders if they have several."""

    models: list[Model]
    number: int | None
    keyed: bool

    @property
    def ranks(self) -> Ranks:
        return self.models[0].ranks


def takes_part(model: pl.LightningModule, stage: str) -> bool:
    return is_overridden(STEPS[stage], model) or (stage == "predict" and is_overridden("forward", model))


class Loaders:
    """Wraps the Trainer's loaders for one run."""

    def __init__(self, trainer: pl.Trainer, control: Control, models: Sequence[Model]) -> None:
        self.routes: dict[str, list[Route]] = {}
        """For each stage, one for each loader, in the order in which Lightning flattens them."""
        self._trainer = trainer
        self._control = control
        self._models = models
        self._unprepared: deque[Route] = deque()
        self._training: _RankLoaders | None = None
        self._saves_position = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(compat.PREPARE_LOADER.wrapped(self._trainer, self._prepare))
            for method in compat.LOADER_SOURCES:
                stage = method.of(self._trainer).name.removesuffix("_dataloader")
                stack.enter_context(method.wrapped(self._trainer, partial(self._route, stage)))
            yield

    def read_ahead(self) -> tuple[Fetched, ...] | None:
        """Fetch each training loader's next batch now, unless a checkpoint could then hold too late a position."""
        if self._training is None or self._saves_position:
            return None
        with compat.timed_as_fetching(self._trainer):
            fetched = [loader.read_ahead() for loader in self._training.in_step]
        if None in fetched:  # a loader has raised an error
            return None
        return tuple(filter(None, fetched))

    def take_agreement(self, fetched: tuple[Fetched, ...]) -> None:
        """What all ranks have read ahead."""
        assert self._training is not None
        for loader, each in zip(self._training.in_step, fetched):
            loader.take_agreement(each)

    def _route(self, stage: str, original: Callable[[], Any]) -> Any:
        """Note which models each of the stage's loaders feeds, and return what Lightning should iterate over."""
        given = original()
        mode = "max_size_cycle" if stage == "train" else "sequential"
        loaders = given
        if isinstance(given, CombinedLoader):
            loaders = given.iterables
            mode = compat.loader_mode(given)
        models = [model for model in self._models if takes_part(model.module, stage)] or list(self._models)
        joint = not models[0].is_lone
        if joint and not isinstance(loaders, Mapping) and len({model.ranks for model in models}) > 1:
            if stage != "train" and mode != "sequential":
                raise ValueError("Under `placement`, give evaluation loaders in a dict keyed by model name.")
            loaders = {model.name: loaders for model in models}  # each group needs a sampler of its own
        if joint and isinstance(loaders, Mapping):
            if stage != "train":
                mode = "sequential"
            loaders = self._by_model(loaders, models, stage, mode)
            routes = []
            for model in models:
                if model.name in loaders:
                    routes += _routes([model], loaders[model.name], mode, keyed=True)
        else:
            routes = _routes(models, loaders, mode, keyed=False)
        self.routes[stage] = routes
        self._unprepared = deque(routes)
        if not joint and (stage != "train" or self._control.size == 1):
            return given
        wrapped = _RankLoaders(loaders, mode, self._control, routes, stage == "train" and self._control.size > 1)
        if stage == "train":
            self._training = wrapped
            self._saves_position = self._may_save_position(wrapped.flattened)
        return wrapped

    def _may_save_position(self, loaders: Sequence[Any]) -> bool:
        parts = [getattr(each, name, None) for each in loaders for name in ("dataset", "sampler", "batch_sampler")]
        return (
            any(hasattr(part, "state_dict") for part in (*loaders, *parts))
            or is_overridden("state_dict", getattr(self._trainer, "datamodule", None))
            or any(is_overridden("on_save_checkpoint", model.module) for model in self._models)
        )

    def _by_model(self, loaders: Mapping[str, Any], models: list[Model], stage: str, mode: str) -> dict[str, Any]:
        names = [model.name for model in self._models]
        if unknown := [key for key in loaders if key not in names]:
            raise ValueError(f"The {stage} loaders name the unknown model {unknown[0]!r}. Key them by {names}.")
        found = {}
        for model in models:
            loader = loaders.get(model.name)
            if isinstance(loader, CombinedLoader):
                if compat.loader_mode(loader) != mode:
                    raise ValueError(
                        f"The {stage} loader of {model.name!r} is a CombinedLoader in mode"
                        f" {compat.loader_mode(loader)!r}, but all models' loaders are combined in mode {mode!r}."
                        " Use that mode, or combine its data in one loader."
                    )
                loader = loader.iterables
            if loader is not None:
                found[model.name] = loader
            elif stage == "train":
                rank_zero_warn(f"{model.name!r} has no training loader, so it will not be trained.")
        if not found:
            raise ValueError(f"No model has both a {stage} loader and a {STEPS[stage]}. Key the loaders by {names}.")
        return found

    def _prepare(self, original: Callable[..., Any], loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        """Split the data over its model's ranks, and keep the order that one process would read it in."""
        route = self._unprepared.popleft() if self._unprepared else Route(list(self._models), None, False)
        ranks, sampler = route.ranks, getattr(loader, "sampler", None)
        in_order = isinstance(sampler, SequentialSampler)
        if (
            ranks != self._control.everyone
            and isinstance(sampler, DistributedSampler)
            and sampler.num_replicas != len(ranks)
        ):
            raise ValueError(
                f"The loader of {route.models[0].name!r} has a DistributedSampler for {sampler.num_replicas} ranks,"
                f" and the model runs on {len(ranks)}. Leave the sampler out, or build it in the model's loader hook"
                " with `**self.trainer.distributed_sampler_kwargs`."
            )
        if in_order and route.models[0].turns and mode == RunningStage.TRAINING:
            rank_zero_warn(
                "A model skips the batches of the steps that it sits out, so with `turns` shuffle its loader."
            )
        if len(ranks) == 1 and mode != RunningStage.PREDICTING:
            return loader
        with self._control.within(ranks, self._control.subject):
            return original(loader, shuffle=shuffle and not in_order, mode=mode)


def _routes(models: list[Model], loaders: Any, mode: str, keyed: bool) -> list[Route]:
    count = len(CombinedLoader(loaders).flattened)
    if count > 1 and mode == "sequential":
        return [Route(models, number, keyed) for number in range(count)]
    return [Route(models, None, keyed)] * count


class _RankLoaders(compat.WrappingLoader):
    """A rank never reads the loader of a model that it does not run."""

    def __init__(self, loaders: Any, mode: Any, control: Control, routes: list[Route], ends_together: bool) -> None:
        super().__init__(loaders, mode)
        self.in_step: list[InStep] = []
        self._control = control
        self._routes = routes
        self._ends_together = ends_together

    @override
    def stand_ins(self) -> tuple[Sequence[Iterable[Any]], list[int | float] | None]:
        own = [
            loader if self._control.rank in route.ranks else None for loader, route in zip(self.flattened, self._routes)
        ]
        if not self._ends_together:
            return [() if loader is None else loader for loader in own], self.limits
        sizes = list(map(_length_and_limit, own, self.limits or itertools.repeat(math.inf)))
        whole_batch = self.iterables is self.flattened[0]
        self.in_step = []
        limits = []
        for loader, found in zip(own, zip(*self._control.gather(Point.LOADER_LENGTHS, sizes))):
            length, limit = map(min, zip(*found))
            if any(length < min(some) < math.inf for some in found):
                warn_of_uneven_data()
            self.in_step.append(InStep(self._control, loader, length, whole_batch))
            limits.append(limit)
        return self.in_step, limits

    @override
    def __reduce__(self) -> Any:
        return CombinedLoader, (self.iterables, compat.loader_mode(self))


def _length_and_limit(loader: Any, limit: int | float) -> tuple[int | float, int | float]:
    if loader is None:
        return math.inf, math.inf
    length = sized_len(loader)
    if length is None:
        return math.inf, limit
    return length, limit
