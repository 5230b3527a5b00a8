"""Lightning's weight-averaging callbacks keep a copy of the model, whose tables are sharded as the model's are."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from lightning_sharedemb.embedding.base import TableModule
from lightning_sharedemb.embedding.discovery import EMBEDDINGS, Embedding
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.weight.views.view import TableView

from ..base import compat
from ..base.framework import pl
from ..base.private import Patches
from ..joint.callbacks import ModelCallback
from ..loaders.position import Position
from ..models.model import Models


class _Swap(NamedTuple):
    """An average is in its model's place, for a validation."""

    exchange: Callable[[], None]
    exact: list[Tensor]
    """The values of the averages that a 16-bit table now holds with fewer bits."""


class Averaging:
    """The callbacks' own code runs. Its elementwise writes go between tables that are split alike."""

    def __init__(self, trainer: pl.Trainer, models: Models) -> None:
        self.callbacks: dict[Any, nn.Module] = {}
        """With the module that each averages."""
        self._of_16_bit_rows: dict[pl.Callback, list[Tensor]] = defaultdict(list)
        """The weights that average a table with fewer bits than their own."""
        self.is_unfinished = False
        """Whether a callback has begun to change weights or averages, and has not finished."""
        self._swaps: dict[pl.Callback, _Swap] = {}
        self._trainer = trainer
        self._control = models.control
        self._elsewhere = [model.module for model in models if not model.runs_here]
        for given in compat.callbacks(trainer):
            callback, module = given, trainer.lightning_module
            if isinstance(given, ModelCallback):
                callback, module = given.callback, models.by_name[given.name].module
            if isinstance(callback, (*compat.WEIGHT_AVERAGING, pl.callbacks.StochasticWeightAveraging)):
                for part in module.modules():
                    if isinstance(part, TableModule):
                        part.check_averaging(type(callback).__name__)
                self.callbacks[callback] = module

    def attach(self, patches: Patches, before_copying: Callable[[], None]) -> None:
        """Where the callbacks copy a weight, on every rank, each copies only its own rows."""
        for callback in self.callbacks:
            patches.wrap(callback, "setup", partial(_copying, before_copying))
            patches.wrap(callback, "on_train_end", self._change)
            if isinstance(callback, pl.callbacks.StochasticWeightAveraging):
                # With a gradient, moving a weight to another device would read all its rows.
                patches.set(callback, transfer_weights=torch.no_grad()(callback.transfer_weights))
                patches.wrap(callback, "on_train_start", partial(_start, callback))
                patches.wrap(callback, "on_train_epoch_start", self._change)
            else:
                patches.wrap(callback, compat.SWAP_AVERAGE, partial(self._swap_together, callback))
                patches.wrap(callback, "on_train_epoch_end", self._change)

    def copies_of(self, embeddings: Sequence[Embedding]) -> list[Embedding]:
        """The callbacks' copies of those that are sharded."""
        found = []
        for number, (callback, module) in enumerate(self.callbacks.items(), 1):
            if (average := compat.average_model(callback)) is None:
                continue
            average = average.module if isinstance(average, AveragedModel) else average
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

    def is_behind(self, position: Position) -> bool:
        """Whether an average lacks the latest step, or an epoch that is over at ``position``."""
        steps, epoch = self._trainer.global_step, position.epochs - 1
        for callback, module in self.callbacks.items():
            if isinstance(callback, compat.WEIGHT_AVERAGING) and module not in self._elsewhere:
                if compat.last_averaged_step(callback) < steps and callback.should_update(step_idx=steps - 1):
                    return True
                lacks_epoch = not position.in_epoch and compat.last_averaged_epoch(callback) < epoch
                if lacks_epoch and callback.should_update(epoch_idx=epoch):
                    return True
        return False

    def swap_back(self) -> None:
        """Give the models their trained weights, if a validation has been cut short. Every rank calls it."""
        for callback, swap in reversed(list(self._swaps.items())):
            self._swap(callback, swap.exchange)

    @contextmanager
    def swapped_back(self) -> Iterator[None]:
        swaps = dict(self._swaps)
        self.swap_back()
        try:
            yield
        finally:
            for callback, swap in swaps.items():
                self._swap(callback, swap.exchange)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._control.uninterrupted():
            before, self.is_unfinished = self.is_unfinished, True
            yield
            self.is_unfinished = before

    def _change(self, change: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The ranks meet first, so that an earlier error on one of them leaves all as they were."""
        with self._control.uninterrupted():
            self._control.barrier(Point.WRITE.of("a weight average"), self._control.running)
            with self._changing():
                change(*args, **kwargs)

    def _swap_together(self, callback: pl.Callback, original: Callable[..., None], *args: Any) -> None:
        self._change(self._swap, callback, partial(original, *args))

    def _swap(self, callback: pl.Callback, exchange: Callable[[], None]) -> None:
        """Swaps come in pairs, around a validation. An average that has been in a 16-bit table gets its bits back."""
        averages = self._of_16_bit_rows[callback]
        with self._changing(), TableView.sharded_copies():
            earlier = self._swaps.pop(callback, None)
            if earlier is None:
                self._swaps[callback] = _Swap(exchange, [average.data.clone() for average in averages])
            exchange()
            for average, values in zip(averages, earlier.exact if earlier else ()):
                average.data.copy_(values)


def _start(callback: pl.Callback, original: Callable[..., None], trainer: pl.Trainer, module: Any) -> None:
    """SWA restores its count and its scheduler at an epoch's start, which a resume within the epoch leaves out."""
    original(trainer, module)
    if compat.restarted_mid_epoch(trainer):
        callback.on_train_epoch_start(trainer, module)


def _copying(before: Callable[[], None], original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    before()
    with TableView.sharded_copies():
        original(*args, **kwargs)
