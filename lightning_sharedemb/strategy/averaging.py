"""Lightning's weight-averaging callbacks keep a copy of the model, whose tables are sharded as the model's are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import nn

from lightning_sharedemb.embedding.discovery import EMBEDDINGS, Embedding
from lightning_sharedemb.embedding.keyed.module import KeyedEmbedding
from lightning_sharedemb.embedding.views.view import TableView
from lightning_sharedemb.joint import compat
from lightning_sharedemb.joint.callbacks import ModelCallback
from lightning_sharedemb.joint.model import Model
from lightning_sharedemb.patching import patched


class Averaging:
    """The callbacks' own code runs. Its elementwise writes go between tables that are split alike."""

    def __init__(self, trainer: pl.Trainer, models: Sequence[Model]) -> None:
        self.callbacks: dict[pl.Callback, nn.Module] = {}
        """With the module that each averages."""
        modules = {model.name: model.module for model in models}
        for given in compat.callbacks(trainer):
            callback, module = given, trainer.lightning_module
            if isinstance(given, ModelCallback):
                callback, module = given.callback, modules[given.name]
            if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                if any(isinstance(part, KeyedEmbedding) for part in module.modules()):
                    raise ValueError(
                        f"{type(callback).__name__} cannot average a KeyedEmbedding, whose keys come and go. Remove the"
                        " callback, or use a SharedEmbedding."
                    )
                self.callbacks[callback] = module

    @contextmanager
    def attached(self, before_copying: Callable[[], None]) -> Iterator[None]:
        """Where the callbacks copy a weight, on every rank, each copies only its own rows."""
        with ExitStack() as stack:
            for callback in self.callbacks:
                stack.enter_context(patched(callback, setup=partial(_copying, before_copying, callback.setup)))
                if isinstance(callback, WeightAveraging):
                    stack.enter_context(compat.wrapped_swap(callback, partial(_copying, lambda: None)))
            yield

    def copies_of(self, embeddings: Sequence[Embedding]) -> list[Embedding]:
        """The callbacks' copies of those that are sharded."""
        found = []
        for number, (callback, module) in enumerate(self.callbacks.items(), 1):
            if (average := compat.averaged_model(callback)) is None:
                continue
            by_path, label = dict(average.named_modules()), "average" if number == 1 else f"average {number}"
            twins = {part: by_path.get(path) for path, part in module.named_modules()}
            for embedding in embeddings:
                paths = {f"{label} of {path}": twins.get(part) for path, part in embedding.paths.items()}
                held = {path: twin for path, twin in paths.items() if isinstance(twin, EMBEDDINGS)}
                if held and embedding.why_whole is None:
                    weight, is_collected = next(iter(held.values())).weight, embedding.is_collected
                    found.append(Embedding(weight, held, embedding.models, is_collected=is_collected, is_average=True))
        return found


def _copying(before: Callable[[], None], original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    before()
    with TableView.sharded_copies():
        original(*args, **kwargs)
