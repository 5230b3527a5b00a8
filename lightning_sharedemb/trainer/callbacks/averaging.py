"""Lightning's weight-averaging callbacks keep a copy of the model, whose tables are sharded as the model's are."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.embedding.discovery import EMBEDDINGS, Embedding
from lightning_sharedemb.embedding.keyed.module import KeyedEmbedding
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.weight.views.view import TableView

from ..base import compat
from ..base.framework import pl
from ..joint.callbacks import ModelCallback
from ..models.model import Model


class _Swap(NamedTuple):
    """An average is in its model's place, for a validation."""

    exchange: Callable[[], None]
    exact: list[Tensor]
    """The values of the averages that a 16-bit table now holds with fewer bits."""


class Averaging:
    """The callbacks' own code runs. Its elementwise writes go between tables that are split alike."""

    def __init__(self, trainer: pl.Trainer, control: Control, models: Sequence[Model]) -> None:
        self.callbacks: dict[pl.Callback, nn.Module] = {}
        """With the module that each averages."""
        self._of_16_bit_rows: dict[pl.Callback, list[Tensor]] = defaultdict(list)
        """The weights that average a table with fewer bits than their own."""
        self.is_unfinished = False
        """Whether a callback has begun to change weights or averages, and has not finished."""
        self._swaps: dict[pl.Callback, _Swap] = {}
        self._trainer = trainer
        self._control = control
        self._elsewhere = [model.module for model in models if not (model.runs_here or model.is_lone)]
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
                    stack.enter_context(compat.wrapped_swap(callback, partial(self._swap_together, callback)))
                    hooks = {name: getattr(callback, name) for name in ("on_train_epoch_end", "on_train_end")}
                elif isinstance(callback, pl.callbacks.StochasticWeightAveraging):
                    # With a gradient, moving a weight to another device would read all its rows.
                    stack.enter_context(patched(callback, transfer_weights=torch.no_grad()(callback.transfer_weights)))
                    stack.enter_context(
                        patched(callback, on_train_start=partial(_start, callback, callback.on_train_start))
                    )
                    hooks = {name: getattr(callback, name) for name in ("on_train_epoch_start", "on_train_end")}
                stack.enter_context(
                    patched(callback, **{name: partial(self._change, hook) for name, hook in hooks.items()})
                )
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

    def is_behind(self, position: compat.Position) -> bool:
        """Whether an average lacks the latest step, or an epoch that is over at ``position``."""
        steps, epoch = self._trainer.global_step, position.epochs - 1
        for callback, module in self.callbacks.items():
            if isinstance(callback, compat.WEIGHT_AVERAGING) and module not in self._elsewhere:
                last_step, last_epoch = compat.averaged_until(callback)
                if last_step < steps and compat.averages_at(callback, step_idx=steps - 1):
                    return True
                if not position.in_epoch and last_epoch < epoch and compat.averages_at(callback, epoch_idx=epoch):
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
    if trainer.fit_loop.restarted_mid_epoch:
        callback.on_train_epoch_start(trainer, module)


def _copying(before: Callable[[], None], original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    before()
    with TableView.sharded_copies():
        original(*args, **kwargs)
