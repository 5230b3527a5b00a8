"""A resume restores everything, or raises. Lightning would restore what fits, and go on."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_sharedemb.files.checkpoint.format import KEY
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import pl, rank_zero_warn
from ..callbacks.averaging import Averaging
from ..joint.checkpoint import TRAINED
from ..loaders.position import Position, loader_states
from ..models.model import Models

Placed = Mapping[str, Sequence[int]] | None
_BEYOND_EXPONENTIAL = {"step_size", "milestones"}
"""All that the states of StepLR and MultiStepLR have more than that of ExponentialLR."""
_OR_START_AGAIN = "Or load only the weights, with `load_from_checkpoint` or `load_state_dict`, and start a new run."


def add_positions(checkpoint: dict[str, Any], control: Control, placement: Placed) -> None:
    """Lightning keeps only rank 0's position in a stateful loader. Keep every rank's, and which ranks those were."""
    found = control.gather(Point.CHECKPOINT, pickle.dumps(loader_states(checkpoint)))
    unique = {data: pickle.loads(data) for data in set(found)}  # so that the file has equal positions once
    own = checkpoint.setdefault(KEY, {})
    if any(unique.values()):
        own["loaders"] = {"placement": _as_lists(placement), "states": [unique[data] for data in found]}


def take_own_positions(checkpoint: dict[str, Any], control: Control, placement: Placed) -> None:
    saved, states = checkpoint.get(KEY, {}).get("loaders"), loader_states(checkpoint)
    if saved is None and states:
        rank_zero_warn(
            "The checkpoint has one position in the training loaders, and does not say for how many ranks, so every"
            " rank takes it. If the position counts one rank's batches, resume on as many ranks as saved it."
        )
    elif saved is not None and states is not None and _fit(saved, control, placement):
        states[:] = saved["states"][control.rank] or ()


def check(
    checkpoint: Mapping[str, Any],
    trainer: pl.Trainer,
    models: Models,
    optimizers: Sequence[ManagedOptimizer],
    averaging: Averaging,
    placement: Placed,
) -> None:
    """Call it when the hooks have seen the checkpoint, and the callbacks and loops have been restored."""
    _check_optimizers(checkpoint, optimizers)
    _check_step_averages(checkpoint, trainer, models, averaging)
    replaces_schedulers = _check_stochastic_averages(checkpoint, trainer, averaging)
    if not replaces_schedulers and "lr_schedulers" in checkpoint:
        _check_schedulers(checkpoint["lr_schedulers"], trainer)
    if trainer.fit_loop.restarting:
        _check_positions(checkpoint, models.control, placement)


def _check_positions(checkpoint: Mapping[str, Any], control: Control, placement: Placed) -> None:
    saved, is_used = checkpoint.get(KEY, {}).get("loaders"), loader_states(checkpoint)
    if saved is not None and is_used and not _fit(saved, control, placement):
        raise ValueError(
            f"The checkpoint has the positions of {len(saved['states'])} ranks in the training loaders, and this run"
            " has other ranks or another placement, so it would repeat or skip data. Resume on the same ranks. If rank"
            f" 0's position is right for any ranks, delete `checkpoint[{KEY!r}]['loaders']` in a callback's"
            f" `on_load_checkpoint`. {_OR_START_AGAIN}"
        )


def _check_optimizers(checkpoint: Mapping[str, Any], optimizers: Sequence[ManagedOptimizer]) -> None:
    """A table's own optimizer need not be in the file if it keeps no state."""
    count = len(checkpoint["optimizer_states"])
    if count > len(optimizers) or not all(map(_has_nothing_to_restore, optimizers[count:])):
        raise ValueError(
            f"The checkpoint holds {count} optimizers and the run has {len(optimizers)}, so some state would not be"
            f" restored. Resume with the optimizers and `optimizer=` arguments of the run that saved it."
            f" {_OR_START_AGAIN}"
        )
    saved, own = checkpoint.get(KEY, {}).get("optimizer_states", ()), [managed.model for managed in optimizers]
    if any(theirs != ours for theirs, ours in zip(saved, own)):
        raise ValueError(
            f"The checkpoint's optimizers belong to the models {saved}, and the run's to {own}, so they would get each"
            " other's state. Give the JointModule its models in the order of the run that saved it."
        )


def _has_nothing_to_restore(managed: ManagedOptimizer) -> bool:
    return managed.belongs_to_table and not any(each.state.numbers_per_row(each.table.width) for each in managed.tables)


def _check_schedulers(states: Sequence[Mapping[str, Any]], trainer: pl.Trainer) -> None:
    remedy = f"Resume with the schedulers of the run that saved it. {_OR_START_AGAIN}"
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    if len(states) != len(schedulers):
        raise ValueError(f"The checkpoint holds {len(states)} schedulers and the run has {len(schedulers)}. {remedy}")
    for scheduler, state in zip(schedulers, states):
        own, saved = _settings(scheduler.state_dict()), _settings(state)
        # A name on one side alone may be a later version's, or may come with the first step.
        if (own - saved and saved - own) or (own ^ saved) & _BEYOND_EXPONENTIAL:
            raise ValueError(
                f"The checkpoint was saved with another scheduler than {type(scheduler).__name__}: their states differ"
                f" in {sorted(own ^ saved)}. {remedy}"
            )


def _settings(state: Mapping[str, Any]) -> set[str]:
    """The names in a scheduler's state, less those that come and go with torch's versions."""
    return {name for name in map(str, state) if not name.startswith("_") and name != "verbose"}


def _check_step_averages(
    checkpoint: Mapping[str, Any], trainer: pl.Trainer, models: Models, averaging: Averaging
) -> None:
    """With WeightAveraging, a checkpoint's ``state_dict`` is the average, and the trained weights are elsewhere."""
    trained = checkpoint.get(TRAINED, ())
    steps, epochs = range(trainer.global_step), range(Position.of(trainer).epochs)
    for model in models:
        callbacks = [
            callback
            for callback, module in averaging.callbacks.items()
            if isinstance(callback, compat.WEIGHT_AVERAGING) and module in (model.module, trainer.lightning_module)
        ]
        if any(model.is_lone or name.startswith(f"{model.name}.") for name in trained):
            if not callbacks:
                raise _without_callback("WeightAveraging")
        elif next(model.module.parameters(), None) is not None:
            for callback in callbacks:
                by_step = any(callback.should_update(step_idx=step) for step in steps)
                if by_step or any(callback.should_update(epoch_idx=epoch) for epoch in epochs):
                    raise _without_average(callback, trainer)


def _check_stochastic_averages(checkpoint: Mapping[str, Any], trainer: pl.Trainer, averaging: Averaging) -> bool:
    """Returns whether StochasticWeightAveraging has begun, and so has a scheduler of its own."""
    states = [state for state in checkpoint.get("callbacks", {}).values() if isinstance(state, Mapping)]
    has_begun = any(state.get("n_averaged") and "average_model_state" in state for state in states)
    callbacks = [each for each in averaging.callbacks if isinstance(each, pl.callbacks.StochasticWeightAveraging)]
    if has_begun and not callbacks:
        raise _without_callback("StochasticWeightAveraging")
    at = Position.of(trainer)
    for callback in callbacks:
        if not has_begun and callback.swa_start < at.epochs:
            raise _without_average(callback, trainer)
    return has_begun


def _without_callback(name: str) -> ValueError:
    return ValueError(
        f"The checkpoint holds an average of the weights beside the trained ones, and the run has no {name} to restore"
        f" both. Resume with that callback. {_OR_START_AGAIN}"
    )


def _without_average(callback: pl.Callback, trainer: pl.Trainer) -> ValueError:
    return ValueError(
        f"The checkpoint holds no average of the weights, and {type(callback).__name__} would have begun one before"
        f" step {trainer.global_step}. Resume without that callback, or let it start later. {_OR_START_AGAIN}"
    )


def _fit(saved: Mapping[str, Any], control: Control, placement: Placed) -> bool:
    return len(saved["states"]) == control.size and saved["placement"] == _as_lists(placement)


def _as_lists(placement: Placed) -> dict[str, list[int]]:
    return {name: sorted(ranks) for name, ranks in (placement or {}).items()}
