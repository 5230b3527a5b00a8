"""Route loaders to models and ranks."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.runs import sampling

from ..base import compat
from ..base.framework import CombinedLoader, RunningStage, pl, rank_zero_warn
from ..base.private import Patches
from ..models.model import Model, Models, sampler_arguments
from .rank_loaders import LoaderRoute, RankLoaders, takes_iterator

STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}


def _takes_part(model: pl.LightningModule, stage: str) -> bool:
    return compat.is_overridden(STEPS[stage], model) or (stage == "predict" and compat.is_overridden("forward", model))


class Loaders:
    """Wraps the Trainer's loaders for one run."""

    def __init__(self, trainer: pl.Trainer, models: Models) -> None:
        self.routes: dict[str, list[LoaderRoute]] = {}
        """For each stage, one for each loader, in the order in which Lightning flattens them."""
        self._wrapped: dict[str, RankLoaders] = {}
        """What Lightning reads in each stage, unless it has the user's own loaders."""
        self._trainer = trainer
        self._control = models.control
        self._models = models
        self._unprepared: deque[LoaderRoute] = deque()
        self._seed = 0

    def attach(self, patches: Patches) -> None:
        trainer = self._trainer
        patches.wrap(*compat.RECORD_LOADER_ARGUMENTS, _undone_after_an_error)
        patches.wrap(trainer, compat.PREPARE_LOADER, self._prepare)
        for source in compat.LOADER_SOURCES:
            patches.wrap(trainer, source, partial(self._route, source.holder(trainer).name.removesuffix("_dataloader")))
        if self._models.turns:
            patches.wrap(trainer, compat.TRAINING_EPOCH, self._follow_accumulation)
        patches.set(trainer.lightning_module, allow_zero_length_dataloader_with_multiple_devices=True)

    def take_absences(self, stage: str) -> Mapping[Model, Ranks]:
        """For the batch that begins. Lightning may have fetched the next one already."""
        wrapped = self._wrapped.get(stage)
        return wrapped.absences.popleft() if wrapped is not None and wrapped.absences else {}

    def _route(self, stage: str, original: Callable[[], Any]) -> Any:
        """Record which models each of the stage's loaders feeds, and return what Lightning should iterate over."""
        given = original()
        mode = "max_size_cycle" if stage == "train" else "sequential"
        loaders = given
        if isinstance(given, CombinedLoader):
            loaders = given.iterables
            mode = compat.loader_mode(given)
        models = [model for model in self._models if _takes_part(model.module, stage)] or list(self._models)
        joint = not self._models.lone
        takes_turns = stage == "train" and bool(self._models.turns)
        if joint and not isinstance(loaders, Mapping) and (takes_turns or len({model.ranks for model in models}) > 1):
            if stage != "train" and mode != "sequential":
                raise ValueError("Under `placement`, give evaluation loaders in a dict keyed by model name.")
            loaders = {model.name: loaders for model in models}  # each needs a sampler or a position of its own
        if joint and isinstance(loaders, Mapping):
            if stage != "train":
                mode = "sequential"
            loaders = self._by_model(loaders, models, stage, mode)
            if takes_turns:
                _refuse_one_position(loaders)
            routes = []
            for model in models:
                if model.name in loaders:
                    routes += _routes([model], loaders[model.name], mode, keyed=True)
        else:
            routes = _routes(models, loaders, mode, keyed=False)
        self.routes[stage] = routes
        self._unprepared = deque(routes)
        self._seed = self._control.broadcast(Point.SAMPLE_ORDER, int(os.environ.get("PL_GLOBAL_SEED", 0)))
        fetches_itself = stage != "train" and takes_iterator(models[0].module, STEPS[stage])
        if not joint and (self._control.size == 1 or fetches_itself):
            return given
        self._wrapped[stage] = RankLoaders(loaders, mode, self._trainer, self._control, routes, stage == "train")
        return self._wrapped[stage]

    def _follow_accumulation(self, original: Callable[..., None], fetcher: Any) -> None:
        """A turn lasts for one optimizer step, so a callback that changes the accumulation changes the epoch."""
        trainer = self._trainer
        has_changed = self._wrapped["train"].accumulation != trainer.accumulate_grad_batches
        if has_changed and (length := iter(fetcher).length) is not None:
            trainer.fit_loop.max_batches = length
            if isinstance(trainer.val_check_interval, float):
                trainer.val_check_batch = max(1, int(length * trainer.val_check_interval))
        original(fetcher)

    def _by_model(self, loaders: Mapping[str, Any], models: list[Model], stage: str, mode: str) -> dict[str, Any]:
        names = list(self._models.by_name)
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
        route = self._unprepared.popleft() if self._unprepared else LoaderRoute(list(self._models), None, False)
        ranks, sampler = route.ranks, sampling.sampler_of(loader)
        is_split = isinstance(sampler, DistributedSampler)
        if ranks != self._control.everyone and is_split and sampler.num_replicas != len(ranks):
            raise ValueError(
                f"The loader of {route.models[0].name!r} has a DistributedSampler for {sampler.num_replicas} ranks,"
                f" and the model runs on {len(ranks)}. Leave the sampler out, or build it in the model's loader hook"
                " with `**self.trainer.distributed_sampler_kwargs`."
            )
        if not isinstance(loader, DataLoader):
            return loader
        is_split = sampling.is_split(sampler)
        smallest, batches = self._smallest_batch(route, mode), loader.batch_sampler
        share = None
        if sampling.is_plain_split(sampler, len(ranks)):
            share = sampler
        elif len(ranks) > 1 and not is_split and compat.wants_a_sampler(self._trainer)(loader):
            seed = self._seed + route.place * sampling.SEEDS_APART
            share = sampling.split_of(sampler, seed, **sampler_arguments(ranks, self._control.rank))
        if share is not None:  # Lightning turns `drop_last` off for predictions.
            share = sampling.unpadded(share, None if mode == RunningStage.PREDICTING else batches)
        if mode == RunningStage.PREDICTING or (share is not None and not is_split):  # Lightning builds a new loader.
            with compat.CHOOSE_SAMPLER.patched(self._trainer, lambda *_, **__: sampler if share is None else share):
                loader = original(loader, shuffle=shuffle, mode=mode)
        if share is not None and mode != RunningStage.PREDICTING and (is_split or type(batches) is BatchSampler):
            return sampling.with_share(loader, share, batches, smallest)
        return sampling.independent(loader) if self._models.turns else loader

    def _smallest_batch(self, route: LoaderRoute, mode: RunningStage) -> int:
        """BatchNorm cannot train on one sample, unless it has those of the other ranks too."""
        if mode != RunningStage.TRAINING or compat.layer_sync(self._trainer.strategy):
            return 1
        layers = (layer for model in route.models for layer in model.module.modules())
        return 2 if any(isinstance(layer, torch_compat.BatchNorm) for layer in layers) else 1


def _undone_after_an_error(original: Callable[..., AbstractContextManager[None]], *args: Any) -> ExitStack:
    """Lightning would leave its patch in place, and then fail to copy loaders that are built later."""
    block, stack = original(*args), ExitStack()
    block.__enter__()
    stack.callback(block.__exit__, None, None, None)
    return stack


def _refuse_one_position(loaders: Mapping[str, Any]) -> None:
    flattened = CombinedLoader(loaders).flattened
    for loader in flattened:
        keeps_position = isinstance(loader, Iterator) or hasattr(loader, "state_dict")
        if keeps_position and sum(loader is other for other in flattened) > 1:
            raise ValueError(
                f"Models that take turns share a {type(loader).__name__}, which keeps one position, so each would miss"
                " the other's batches. Pass a dict with a loader of its own for each model."
            )


def _routes(models: list[Model], loaders: Any, mode: str, keyed: bool) -> list[LoaderRoute]:
    count = len(CombinedLoader(loaders).flattened)
    is_numbered = count > 1 and mode == "sequential"
    return [LoaderRoute(models, position if is_numbered else None, keyed, position) for position in range(count)]
