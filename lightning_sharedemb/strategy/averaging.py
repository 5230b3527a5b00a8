"""Lightning's weight-averaging callbacks keep a copy of the model, whose tables are sharded as the model's are."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharedemb.embedding.discovery import EMBEDDINGS, Embedding
from lightning_sharedemb.embedding.keyed.module import KeyedEmbedding
from lightning_sharedemb.embedding.views.view import TableView
from lightning_sharedemb.patching import patched

from ..joint import compat
from ..joint.callbacks import ModelCallback
from ..joint.framework import pl
from ..joint.model import Model


class Averaging:
    """The callbacks' own code runs. Its elementwise writes go between tables that are split alike."""

    def __init__(self, trainer: pl.Trainer, models: Sequence[Model]) -> None:
        self.callbacks: dict[pl.Callback, nn.Module] = {}
        """With the module that each averages."""
        self._of_16_bit_rows: dict[pl.Callback, list[Tensor]] = defaultdict(list)
        """The weights that average a table with fewer bits than their own."""
        self._set_aside: dict[pl.Callback, list[Tensor]] = {}
        modules = {model.name: model.module for model in models}
        for given in compat.callbacks(trainer):
            callback, module = given, trainer.lightning_module
            if isinstance(given, ModelCallback):
                callback, module = given.callback, modules[given.name]
            if isinstance(callback, (*compat.WEIGHT_AVERAGING, pl.callbacks.StochasticWeightAveraging)):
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
                if isinstance(callback, compat.WEIGHT_AVERAGING):
                    stack.enter_context(compat.wrapped_swap(callback, partial(self._swap, callback)))
                elif isinstance(callback, pl.callbacks.StochasticWeightAveraging):
                    # With a gradient, moving a weight to another device would read all its rows.
                    stack.enter_context(patched(callback, transfer_weights=torch.no_grad()(callback.transfer_weights)))
            yield

    def copies_of(self, embeddings: Sequence[Embedding]) -> list[Embedding]:
        """The callbacks' copies of those that are sharded."""
        found = []
        for number, (callback, module) in enumerate(self.callbacks.items(), 1):
            if (average := compat.averaged_model(callback)) is None:
                continue
            by_path = dict(average.named_modules())
            label = "average" if number == 1 else f"average {number}"
            twins = {part: by_path.get(path) for path, part in module.named_modules()}
            for embedding in embeddings:
                paths = {f"{label} of {path}": twins.get(part) for path, part in embedding.paths.items()}
                held = {path: twin for path, twin in paths.items() if isinstance(twin, EMBEDDINGS)}
                if held and embedding.why_whole is None:
                    weight = next(iter(held.values())).weight
                    found.append(
                        Embedding(weight, held, embedding.models, is_collected=embedding.is_collected, is_average=True)
                    )
                    if any(each.storage_dtype for each in embedding.own_modules):
                        self._of_16_bit_rows[callback].append(weight)
        return found

    def _swap(self, callback: pl.Callback, original: Callable[..., None], *args: Any) -> None:
        """Swaps come in pairs, around a validation. An average that has been in a 16-bit table gets its bits back."""
        averages = self._of_16_bit_rows[callback]
        with TableView.sharded_copies():
            exact = self._set_aside.pop(callback, None)
            if exact is None:
                self._set_aside[callback] = [average.data.clone() for average in averages]
            original(*args)
            for average, values in zip(averages, exact or ()):
                average.data.copy_(values)


def _copying(before: Callable[[], None], original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    before()
    with TableView.sharded_copies():
        original(*args, **kwargs)
