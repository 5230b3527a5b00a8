"""Take a rank through the batches that only other ranks have."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import pl
from ..loaders.rank_loaders import NoBatch
from ..loaders.routes import Loaders
from ..models import replicas
from ..models.model import Model
from ..tables import Tables
from .logs import Logs


class Uneven:
    """Tells each model which of its ranks are *absent* from a batch.

    In training, such a rank still takes part in the optimizer step, and then gets the buffers and logged values of the
    first rank with a batch. In evaluation it leaves the batch out, hooks and all.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        control: Control,
        models: Sequence[Model],
        loaders: Loaders,
        logs: Logs,
        tables: Callable[[], Tables],
    ) -> None:
        self._trainer = trainer
        self._control = control
        self._models = models
        self._loaders = loaders
        self._logs = logs
        self._tables = tables
        self._last_batch: Any = None
        self._empty_outputs: dict[str, Tensor] = {}
        """The tensors that the last step has returned for its samples, with no samples."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        trainer = self._trainer
        wrappers: dict[compat.TrainerMethod, Callable[..., Any]] = {}
        for set_up, batch in zip(compat.EVALUATION_SET_UPS, compat.EVALUATION_BATCHES):
            wrappers[set_up] = partial(self._set_up_evaluation, set_up.of(trainer))
            wrappers[batch] = partial(self._evaluate, batch.of(trainer))
        with ExitStack() as stack:
            if self._control.size > 1:
                wrappers[compat.BATCH_START] = self._start_batch
                wrappers[compat.OPTIMIZATION] = self._optimize
                wrappers[compat.BATCH_END] = self._end_batch
                stack.enter_context(compat.wrapped_transfer_hooks(self._transfer))
            for method, wrapper in wrappers.items():
                stack.enter_context(method.wrapped(trainer, wrapper))
            stack.callback(setattr, self, "_last_batch", None)
            yield

    def note_absences(self, absences: Mapping[Model, Ranks]) -> None:
        for model in self._models:
            model.absent = absences.get(model, ())

    def end_step(self) -> None:
        """Every rank calls it after its forward pass, in which the others may need it to shrink rows by `max_norm`."""
        if any(model.absent for model in self._models):
            self._logs.forget_results()
            if all(model.ranks == self._control.everyone for model in self._models):
                self._tables().answer_max_norm()

    # Training

    def _transfer(self, original: Callable[..., Any], hook: str, batch: Any, *args: Any) -> Any:
        """The other hooks of an absent rank get a batch of no samples, if the last one tells what that is."""
        is_last_hook = hook == "on_after_batch_transfer" and self._trainer.training and self._models[0].is_lone
        if not isinstance(batch, NoBatch):
            batch = original(hook, batch, *args)
            if is_last_hook and batch is not None:
                self._last_batch = batch
        elif is_last_hook and all(isinstance(part, Tensor) for part in torch_compat.leaves(self._last_batch)):
            batch = torch_compat.map_only(Tensor, _without_samples, self._last_batch)
        return batch

    def _start_batch(self, original: Callable[..., None], *args: Any) -> None:
        if self._trainer.training:
            self._logs.begin_batch()
            self.note_absences(self._loaders.take_absences("train"))
        original(*args)

    def _optimize(self, original: Callable[..., Any], *args: Any) -> Any:
        outputs = original(*args)
        if len(outputs) > 1:
            per_sample = {key: each for key, each in outputs.items() if isinstance(each, Tensor) and each.dim()}
            self._empty_outputs = {key: _without_samples(each) for key, each in per_sample.items()}
        if not any(model.absent for model in self._models):
            return outputs
        for model in self._models:
            if model.absent and model.runs_here:
                replicas.copy_buffers_to_absent(model, model.absent)
        self._logs.share()
        if self._models[0].is_lone and self._control.rank in self._models[0].absent:
            return NoBatch(self._empty_outputs, loss=torch.zeros((), device=self._trainer.strategy.root_device))
        return outputs

    def _end_batch(self, original: Callable[[], None]) -> None:
        if self._trainer.training and any(model.absent for model in self._models):
            self._logs.share()  # with what the batch's last hooks have logged
            self.note_absences({})
        original()

    # Evaluation

    def _set_up_evaluation(self, loop: Any, original: Callable[[], None]) -> None:
        """Lightning would leave the whole loop out on a rank without data, and its hooks and reductions with it."""
        before = compat.batch_counts(loop)
        original()
        if (counts := compat.batch_counts(loop)) is not before:
            of_ranks = self._control.gather(Point.LOADER_LENGTHS, counts)
            counts[:] = [own or max(found) for own, found in zip(counts, zip(*of_ranks))]

    def _evaluate(
        self, loop: Any, original: Callable[..., None], batch: Any, index: int, loader: int, *rest: Any
    ) -> None:
        stage = self._trainer.state.stage
        assert stage is not None
        prefix = str(stage.dataloader_prefix)
        self.note_absences(self._loaders.take_absences(prefix))
        self._logs.begin_evaluation_batch(loader, self._loaders.routes[prefix][loader].models)
        try:
            if isinstance(batch, NoBatch):
                compat.pass_over_batch(loop, loader)
            else:
                with self._control.without(self._models[0].absent if self._models[0].is_lone else ()):
                    original(batch, index, loader, *rest)
            self.end_step()
        finally:
            self.note_absences({})


def _without_samples(tensor: Tensor) -> Tensor:
    shape = (0,) if tensor.is_nested else (0, *tensor.shape[1:])
    return torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
