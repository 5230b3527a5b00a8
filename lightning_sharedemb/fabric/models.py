"""The models and optimizers that a loop has set up, for as long as it keeps them."""

import gc
import itertools
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from weakref import WeakValueDictionary

from torch import nn
from torch.optim import Optimizer

from lightning_sharedemb.embedding.discovery import EMBEDDINGS
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point

_Place = tuple[int, str]
"""The number of a call of ``setup``, and a path in its model."""


class Registry:
    """It holds them weakly, so that a script which trains one model after another frees their tables."""

    def __init__(self, control: Control, shard: Sequence[str] | None) -> None:
        self.unmatched = list(shard or ())
        """The entries of ``shard`` that no model has had an embedding for."""
        self._control = control
        self._shard = shard
        self._numbers = itertools.count()
        self._modules: WeakValueDictionary[_Place, nn.Module] = WeakValueDictionary()
        self._optimizers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()

    def add(self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        """A model's parts are listed too, since a loop may drop the container in which it has set them up."""
        for model, number in zip(models, self._numbers):
            self._modules.update({(number, path): part for path, part in model.named_modules(remove_duplicate=False)})
        self._optimizers.update({number: each for each, number in zip(optimizers, self._numbers)})

    def kept(self) -> tuple[list[nn.Module], list[Optimizer]]:
        """What all ranks still have. Every rank calls it."""
        if self._modules:
            gc.collect()
        modules, optimizers = dict(self._modules), dict(self._optimizers)
        found = self._control.gather(Point.SET_UP, {*modules, *optimizers})
        common = set.intersection(*found)
        places = [place for place in modules if place in common]
        outermost = [(n, path) for n, path in places if not path or (n, path.rpartition(".")[0]) not in common]
        return [modules[place] for place in outermost], [each for n, each in optimizers.items() if n in common]

    def paths_to_shard(self, models: Mapping[str, nn.Module]) -> list[str] | None:
        """An entry of ``shard`` is a path within any model, and may be meant for one that is set up later."""
        if self._shard is None:
            return None
        paths = []
        for name, model in models.items():
            for path, part in model.named_modules(remove_duplicate=False):
                entries = [entry for entry in self._shard if path == entry or fnmatchcase(path, entry)]
                if entries and isinstance(part, EMBEDDINGS):
                    paths.append(f"{name}.{path}".strip("."))
                    self.unmatched = [entry for entry in self.unmatched if entry not in entries]
        return paths


def named(models: Sequence[nn.Module]) -> dict[str, nn.Module]:
    """By their classes, for the summary and for errors. As under a Trainer, a lone model's paths have no prefix."""
    models = list(dict.fromkeys(models))
    if len(models) == 1 and not isinstance(models[0], EMBEDDINGS):
        return {"": models[0]}
    names: dict[str, nn.Module] = {}
    for model in models:
        kind = type(model).__name__
        names[kind if kind not in names else f"{kind}_{len(names) + 1}"] = model
    return names
