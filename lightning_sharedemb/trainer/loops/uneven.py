"""Take a rank through the batches that only other ranks have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import pl
from ..base.private import Patches
from ..loaders.rank_loaders import NoBatch
from ..loaders.routes import Loaders
from ..models import replicas
from ..models.model import Models
from .logs import Logs


class Uneven:
    """Tells each model which of its ranks are *absent* from a batch.

    In training, such a rank still takes part in the optimizer step, and then gets the buffers and logged values of the
    first rank with a batch. A rank that does not run a model gets its logged values at the same moments. In evaluation
    an absent rank leaves the batch out, hooks and all.
    """

    def __init__(
        self, trainer: pl.Trainer, models: Models, loaders: Loaders, logs: Logs, answer_max_norm: Callable[[], None]
    ) -> None:
        self._trainer = trainer
        self._control = models.control
        self._models = models
        self._loaders = loaders
        self._logs = logs
        self._answer_max_norm = answer_max_norm
        self._last_batch: Any = None
        self._empty_outputs: dict[str, Tensor] = {}
        """The tensors that the last step has returned for its samples, with no samples."""

    def attach(self, patches: Patches) -> None:
        trainer = self._trainer
        for set_up, batch in zip(compat.EVALUATION_SET_UPS, compat.EVALUATION_BATCHES):
            patches.wrap(trainer, set_up, partial(self._set_up_evaluation, set_up.holder(trainer)))
            patches.wrap(trainer, batch, partial(self._evaluate, batch.holder(trainer)))
        if self._control.size > 1:
            patches.wrap(pl.LightningModule, compat.TRANSFER_HOOK, self._transfer)
            patches.wrap(trainer, compat.BATCH_START, self._start_batch)
            patches.wrap(trainer, compat.OPTIMIZATION, self._optimize)
            patches.wrap(trainer, compat.BATCH_END, self._end_batch)
            patches.set(self, _last_batch=None)  # so that the run does not keep it

    def end_step(self) -> None:
        """Every rank calls it after its forward pass, in which the others may need it to shrink rows by `max_norm`."""
        if self._models.any_absent:
            self._logs.forget_results()
            if not self._models.placement.is_split:
                self._answer_max_norm()

    # Training

    def _transfer(self, original: Callable[..., Any], module: Any, hook: str, batch: Any, *args: Any) -> Any:
        """The other hooks of an absent rank get a batch of no samples, if the last one tells what that is."""
        is_last_hook = hook == "on_after_batch_transfer" and self._trainer.training and self._models.lone
        if not isinstance(batch, NoBatch):
            batch = original(module, hook, batch, *args)
            if is_last_hook and batch is not None:
                self._last_batch = batch
        elif is_last_hook and all(isinstance(part, Tensor) for part in torch_compat.leaves(self._last_batch)):
            batch = torch_compat.map_only(Tensor, _without_samples, self._last_batch)
        return batch

    def _start_batch(self, original: Callable[..., None], *args: Any) -> None:
        if self._trainer.training:
            self._logs.begin_batch()
            self._models.set_absences(self._loaders.take_absences("train"))
        original(*args)

    def _optimize(self, original: Callable[..., Any], *args: Any) -> Any:
        outputs = original(*args)
        if len(outputs) > 1:
            per_sample = {key: each for key, each in outputs.items() if isinstance(each, Tensor) and each.dim()}
            self._empty_outputs = {key: _without_samples(each) for key, each in per_sample.items()}
        if not self._models.any_idle:
            return outputs
        replicas.copy_buffers_to_absent(self._models)
        self._logs.share()  # for the callbacks that monitor a value
        if self._control.rank in self._models.absent_from_lone:
            return NoBatch(self._empty_outputs, loss=torch.zeros((), device=self._trainer.strategy.root_device))
        return outputs

    def _end_batch(self, original: Callable[[], None]) -> None:
        if self._trainer.training and self._models.any_idle:
            self._logs.share()  # with what the batch's last hooks have logged
            self._models.set_absences({})
        original()

    # Evaluation

    def _set_up_evaluation(self, loop: Any, original: Callable[[], None]) -> None:
        """Lightning would leave the whole loop out on a rank without data, and its hooks and reductions with it."""
        before = _batch_counts(loop)
        original()
        if (counts := _batch_counts(loop)) is not before:
            of_ranks = self._control.gather(Point.LOADER_LENGTHS, counts)
            counts[:] = [own or max(found) for own, found in zip(counts, zip(*of_ranks))]

    def _evaluate(
        self, loop: Any, original: Callable[..., None], batch: Any, index: int, loader: int, *rest: Any
    ) -> None:
        stage = self._trainer.state.stage
        assert stage is not None
        prefix = str(stage.dataloader_prefix)
        self._models.set_absences(self._loaders.take_absences(prefix))
        self._logs.evaluating = loader, self._loaders.routes[prefix][loader].models
        try:
            if isinstance(batch, NoBatch):
                self._pass_over(loop, loader)
            else:
                with self._control.without(self._models.absent_from_lone):
                    original(batch, index, loader, *rest)
            self.end_step()
        finally:
            self._models.set_absences({})

    def _pass_over(self, loop: Any, loader: int) -> None:
        """Keep the books of a loop of evaluation, for a batch that only other ranks have."""
        trainer = self._trainer
        if not trainer.predicting:
            is_numbered = compat.is_sequential(loop) and loop.num_dataloaders > 1
            compat.BATCH_START(trainer)(None, loader if is_numbered else None)
            if not trainer.sanity_checking:
                compat.has_evaluated.set(loop, True)
                compat.batches_seen(loop)[loader] += 1


def _batch_counts(loop: Any) -> list[int | float]:
    """The list in which a loop of evaluation or prediction keeps the number of batches of each loader."""
    return getattr(loop, compat.evaluation_lengths.name, loop.max_batches)


def _without_samples(tensor: Tensor) -> Tensor:
    shape = (0,) if tensor.is_nested else (0, *tensor.shape[1:])
    return torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
