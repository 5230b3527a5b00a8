"""Where a fit stands in its data, as Lightning counts it and as a checkpoint holds it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..base import compat
from ..base.framework import pl


class Position(NamedTuple):
    """How much a fit has finished."""

    epochs: int
    in_epoch: int
    batches: int
    logger_steps: int

    @classmethod
    def of(cls, trainer: pl.Trainer) -> "Position":
        """Within a training batch, the counts of batches include it."""
        epochs, batches = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop.batch_progress
        return cls(epochs.current.processed, batches.current.ready, batches.total.ready, compat.logger_steps(trainer))  # type: ignore[attr-defined]

    def write(self, checkpoint: dict[str, Any], validates: bool) -> None:
        """Make a checkpoint one of the three kinds that Lightning resumes without a batch too many or too few.

        Those are from between two epochs, from ``on_train_batch_end``, and from within a validation.
        """
        loop, is_in_epoch = checkpoint["loops"]["fit_loop"], self.in_epoch > 0
        epochs = _counts(self.epochs, has_begun_another=is_in_epoch)
        loop["epoch_progress"] = {"total": epochs, "current": epochs}
        loop["epoch_loop.state_dict"][compat.logger_steps.name] = self.logger_steps - is_in_epoch
        batches = loop["epoch_loop.batch_progress"]
        batches["is_last_batch"] &= validates
        for name, count in (("total", self.batches), ("current", self.in_epoch)):
            batches[name] = {**_counts(count), "completed": count - (is_in_epoch and not validates)}
        begun = _counts(0, has_begun_another=validates)
        loop["epoch_loop.val_loop.batch_progress"] = {"total": begun, "current": _counts(0), "is_last_batch": False}


def _counts(finished: int, has_begun_another: bool = False) -> dict[str, int]:
    begun = finished + has_begun_another
    return {"ready": begun, "started": begun, "processed": finished, "completed": finished}


def is_last_batch(trainer: pl.Trainer) -> bool:
    return trainer.is_last_batch or trainer.fit_loop.batch_idx + 1 == trainer.num_training_batches


def is_stateful(loader: Any) -> bool:
    """Whether Lightning saves its position."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def loader_states(checkpoint: Mapping[str, Any]) -> list[Any] | None:
    """The list in which a checkpoint keeps the positions of stateful training loaders."""
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader")


def write_loader_states(checkpoint: dict[str, Any], states: list[Any]) -> None:
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = states
