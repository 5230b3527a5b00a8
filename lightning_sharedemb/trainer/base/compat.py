"""Every private Lightning and torchmetrics name that the package uses. ``lightning_names.py`` lists them."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, wraps
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors
from typing_extensions import override

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.base.required import missing_from_object, refuse_missing

from . import lightning_names
from .framework import (
    REQUIREMENT,
    ClosureResult,
    CombinedLoader,
    LightningOptimizer,
    LRSchedulerConfig,
    is_param_in_hook_signature,
    pl,
)

WorkerOutput = pl.strategies.launchers.multiprocessing._WorkerOutput
ScriptLauncher = pl.strategies.launchers.subprocess_script._SubprocessScriptLauncher
CONNECTORS = vars(pl.trainer)["connectors"]
TunerExit = pl.utilities.exceptions._TunerExitException
"""With which Lightning's tuner ends a fit that has not failed."""
LOADING_TAKES_WEIGHTS_ONLY = "weights_only" in inspect.signature(pl.strategies.Strategy.load_checkpoint).parameters
"""Lightning 2.5 has no such argument."""
WEIGHT_AVERAGING: tuple[type, ...] = ()
"""The callback of that name, where Lightning has it."""
if hasattr(pl.callbacks, "WeightAveraging"):
    WEIGHT_AVERAGING = (pl.callbacks.WeightAveraging,)


class TrainerMethod(NamedTuple):
    """A method of one of a Trainer's parts, which a run wraps."""

    path: str
    name: str

    def of(self, trainer: pl.Trainer) -> Any:
        return attrgetter(self.path)(trainer)

    def exists(self, trainer: pl.Trainer) -> bool:
        return hasattr(self.of(trainer), self.name)

    def original(self, trainer: pl.Trainer) -> Callable[..., Any]:
        return getattr(self.of(trainer), self.name)

    def wrapped(self, trainer: pl.Trainer, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
        """Call ``wrapper(original, ...)`` in place of the method."""
        return patched(self.of(trainer), **{self.name: partial(wrapper, self.original(trainer))})


_EPOCH = "fit_loop.epoch_loop"
_EVALUATIONS = (f"{_EPOCH}.val_loop", "validate_loop", "test_loop")

SIGTERM_BROADCAST = TrainerMethod(_EPOCH, "_broadcast_sigterm_tensor")
"""Early releases of Lightning 2.5 do not have it."""
SIGTERM_HANDLER = TrainerMethod("_signal_connector", "_sigterm_notifier_fn")
REQUEUE_HANDLER = TrainerMethod("_signal_connector", "_slurm_sigusr_handler_fn")
RUN_BATCH = TrainerMethod(_EPOCH, "advance")
AFTER_BATCH = TrainerMethod(_EPOCH, "on_advance_end")
AFTER_EPOCH = TrainerMethod("fit_loop", "on_advance_end")
VALIDATION_IS_DUE = TrainerMethod(_EPOCH, "_should_check_val_fx")
TRAINING_STEP = TrainerMethod(f"{_EPOCH}.automatic_optimization", "_training_step")
STEP_SCHEDULERS = TrainerMethod(_EPOCH, "_update_learning_rates")
AFTER_STEP = TrainerMethod(_EPOCH, "update_lr_schedulers")
COUNT_MANUAL_STEP = TrainerMethod(f"{_EPOCH}.manual_optimization", "_on_after_step")
BEFORE_STEP = TrainerMethod("precision_plugin", "_after_closure")
MONITORED_VALUE = TrainerMethod(_EPOCH, "_get_monitor_value")
PREPARE_LOADER = TrainerMethod("_data_connector", "_prepare_dataloader")
CHOOSE_SAMPLER = TrainerMethod("_data_connector", "_resolve_sampler")
TRAINING_EPOCH = TrainerMethod(_EPOCH, "run")
OPTIMIZATION = TrainerMethod(f"{_EPOCH}.automatic_optimization", "run")
BATCH_START = TrainerMethod("_logger_connector", "on_batch_start")
BATCH_END = TrainerMethod("_logger_connector", "on_batch_end")
LOG_EVALUATION_STEP = TrainerMethod("_logger_connector", "update_eval_step_metrics")
EVALUATION_SET_UPS = [TrainerMethod(loop, "setup_data") for loop in (*_EVALUATIONS, "predict_loop")]
EVALUATION_BATCHES = [
    *(TrainerMethod(loop, "_evaluation_step") for loop in _EVALUATIONS),
    TrainerMethod("predict_loop", "_predict_step"),
]
LOADER_SOURCES = [
    TrainerMethod(f"{loop}._data_source", "dataloader") for loop in ("fit_loop", *_EVALUATIONS, "predict_loop")
]
EVALUATION_ENDS = [TrainerMethod(loop, "on_run_end") for loop in (*_EVALUATIONS, "predict_loop")]
VALIDATION_END = EVALUATION_ENDS[0]
"""Of a validation within a fit."""
LOADER_ENDS = [TrainerMethod(loop, "_store_dataloader_outputs") for loop in _EVALUATIONS]
LOGGED_VALUES = [TrainerMethod(f"{loop}._results", "metrics") for loop in (_EPOCH, *_EVALUATIONS)]
LOGGING = [TrainerMethod(method.path, "update_metrics") for method in LOGGED_VALUES]


REQUIRED_METHODS = [
    SIGTERM_HANDLER,
    REQUEUE_HANDLER,
    RUN_BATCH,
    AFTER_BATCH,
    AFTER_EPOCH,
    VALIDATION_IS_DUE,
    TRAINING_STEP,
    STEP_SCHEDULERS,
    AFTER_STEP,
    COUNT_MANUAL_STEP,
    BEFORE_STEP,
    MONITORED_VALUE,
    PREPARE_LOADER,
    CHOOSE_SAMPLER,
    TRAINING_EPOCH,
    OPTIMIZATION,
    BATCH_START,
    BATCH_END,
    LOG_EVALUATION_STEP,
    *EVALUATION_SET_UPS,
    *EVALUATION_BATCHES,
    *LOADER_SOURCES,
    *EVALUATION_ENDS,
    *LOADER_ENDS,
    *LOGGED_VALUES,
    *LOGGING,
]


def check_names(trainer: pl.Trainer) -> None:
    """Before a run starts: refuse a Lightning whose objects lack something that the run would need."""
    methods = [f"{method.path}.{method.name}" for method in REQUIRED_METHODS]
    missing = [
        *missing_from_object(trainer, "Trainer", [*lightning_names.OF_A_TRAINER, *methods]),
        *missing_from_object(pl.LightningModule(), "LightningModule", lightning_names.OF_A_MODEL),
        *missing_from_object(CombinedLoader([]), "CombinedLoader", lightning_names.OF_A_COMBINED_LOADER),
    ]
    if LOADING_TAKES_WEIGHTS_ONLY:
        missing += missing_from_object(trainer, "Trainer", lightning_names.OF_A_TRAINER_FROM_2_6)
    for callback in callbacks(trainer):
        if isinstance(callback, WEIGHT_AVERAGING):
            missing += missing_from_object(callback, "WeightAveraging", lightning_names.OF_WEIGHT_AVERAGING)
        elif isinstance(callback, pl.callbacks.StochasticWeightAveraging):
            missing += missing_from_object(
                callback, "StochasticWeightAveraging", lightning_names.OF_STOCHASTIC_AVERAGING
            )
    refuse_missing(pl, missing, REQUIREMENT)


def call_hook(model: pl.LightningModule, hook: str, *args: Any, **kwargs: Any) -> Any:
    """Call a hook as the Trainer does, so that it is profiled and may log."""
    return pl.trainer.call._call_lightning_module_hook(model.trainer, hook, *args, pl_module=model, **kwargs)


def inside_hook(model: pl.LightningModule, hook: str) -> AbstractContextManager[None]:
    return patched(model, _current_fx_name=hook)


def with_trainer(model: pl.LightningModule, trainer: Any) -> AbstractContextManager[None]:
    return patched(model, _trainer=trainer)


def run_training_step(trainer: pl.Trainer, arguments: dict[str, Any]) -> ClosureResult:
    """What ``TRAINING_STEP`` does, less its refusal of ``None`` on several ranks."""
    output = pl.trainer.call._call_strategy_hook(trainer, "training_step", *arguments.values())
    trainer.strategy.post_training_step()
    return ClosureResult.from_training_step_output(output, trainer.accumulate_grad_batches)


def mark_sigterm(trainer: pl.Trainer) -> None:
    trainer._signal_connector.received_sigterm = True


def validates_by_time(trainer: pl.Trainer) -> bool:
    return vars(trainer).get("_val_check_time_interval") is not None


def is_last_batch(trainer: pl.Trainer) -> bool:
    return trainer.is_last_batch or trainer.fit_loop.batch_idx + 1 == trainer.num_training_batches


def wants_a_sampler(trainer: pl.Trainer, loader: Any) -> bool:
    """Whether the Trainer is to split this DataLoader's samples over the ranks."""
    return trainer._data_connector._requires_distributed_sampler(loader)


def takes_iterator(model: pl.LightningModule, step: str) -> bool:
    return is_param_in_hook_signature(getattr(model, step), "dataloader_iter", explicit=True)


def count_training_batches_again(trainer: pl.Trainer, fetcher: Any) -> None:
    """Start the pass over the training loaders anew, for a length that has changed."""
    if (length := iter(fetcher).length) is not None:
        trainer.fit_loop.max_batches = length
        if isinstance(trainer.val_check_interval, float):
            trainer.val_check_batch = max(1, int(length * trainer.val_check_interval))


def batch_counts(loop: Any) -> list[int | float]:
    """The list in which a loop of evaluation or prediction keeps the number of batches of each loader."""
    return vars(loop).get("_max_batches", loop.max_batches)


def pass_over_batch(loop: Any, loader: int) -> None:
    """Keep the books of a loop of evaluation, for a batch that only other ranks have."""
    if not loop.trainer.predicting:
        loop.trainer._logger_connector.on_batch_start(
            None, loader if loop._is_sequential and loop.num_dataloaders > 1 else None
        )
        if not loop.trainer.sanity_checking:
            loop._has_run = True
            loop._seen_batches_per_dataloader[loader] += 1


def wrapped_transfer_hooks(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Call ``wrapper(original, hook, batch, ...)`` for each hook that changes or moves a batch before its step."""
    original = pl.LightningModule._call_batch_hook

    def call(model: pl.LightningModule, *args: Any) -> Any:
        return wrapper(partial(original, model), *args)

    return patched(pl.LightningModule, _call_batch_hook=call)


def loader_states(checkpoint: Mapping[str, Any]) -> list[Any] | None:
    """The list in which a checkpoint keeps the positions of stateful training loaders."""
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader")


def write_loader_states(checkpoint: dict[str, Any], states: list[Any]) -> None:
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = states


def training_loader(trainer: pl.Trainer) -> Any:
    return trainer.fit_loop._combined_loader


def is_stateful(loader: Any) -> bool:
    """Whether Lightning saves its position."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def states_of(loader: CombinedLoader) -> list[Any]:
    return loader._state_dicts()


def data_module(trainer: pl.Trainer) -> Any:
    return vars(trainer).get("datamodule")


def wrapped_stage(trainer: pl.Trainer, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Call ``wrapper(original)`` where the Trainer has restored everything, and starts its loop."""
    return patched(trainer, _run_stage=partial(wrapper, trainer._run_stage))


def validation_follows(trainer: pl.Trainer) -> bool:
    """Whether one is due after the latest training batch, and will be after a resume too."""
    return not validates_by_time(trainer) and trainer.fit_loop.epoch_loop._should_check_val_fx(None)  # type: ignore[arg-type]


class Position(NamedTuple):
    """How much a fit has finished."""

    epochs: int
    in_epoch: int
    batches: int
    logger_steps: int


def position(trainer: pl.Trainer) -> Position:
    """Within a training batch, the counts of batches include it."""
    fit = trainer.fit_loop
    loop = fit.epoch_loop
    current, total = loop.batch_progress.current, loop.batch_progress.total
    return Position(fit.epoch_progress.current.processed, current.ready, total.ready, loop._batches_that_stepped)  # type: ignore[attr-defined]


def write_position(checkpoint: dict[str, Any], at: Position, validates: bool) -> None:
    """Make a checkpoint one of the three kinds that Lightning resumes without a batch too many or too few.

    Those are from between two epochs, from ``on_train_batch_end``, and from within a validation.
    """

    def counts(finished: int, *ahead: str) -> dict[str, int]:
        return {name: finished + (name in ahead) for name in ("ready", "started", "processed", "completed")}

    loop, is_in_epoch = checkpoint["loops"]["fit_loop"], at.in_epoch > 0
    epochs = counts(at.epochs, "ready", "started") if is_in_epoch else counts(at.epochs)
    loop["epoch_progress"] = {"total": epochs, "current": epochs}
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = at.logger_steps - is_in_epoch
    batches = loop["epoch_loop.batch_progress"]
    batches["is_last_batch"] &= validates
    for name, count in (("total", at.batches), ("current", at.in_epoch)):
        batches[name] = {**counts(count), "completed": count - (is_in_epoch and not validates)}
    begun = counts(0, "ready", "started") if validates else counts(0)
    loop["epoch_loop.val_loop.batch_progress"] = {"total": begun, "current": counts(0), "is_last_batch": False}


def dump_checkpoint(trainer: pl.Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(False)


def count_manual_step(trainer: pl.Trainer) -> None:
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def restore_modes(trainer: pl.Trainer) -> None:
    """Put every module back in the mode, train or eval, that it had before this evaluation."""
    trainer._evaluation_loop._module_mode.restore(trainer.lightning_module)


def layer_sync(strategy: Any) -> Any:
    return strategy._layer_sync


def model_optimizers(model: pl.LightningModule) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
    return pl.core.optimizer._init_optimizers_and_lr_schedulers(model)


def parse_optimizers(returned: Any) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
    """Read anything that ``configure_optimizers`` may return."""
    optimizers, schedulers, monitor = pl.core.optimizer._configure_optimizers(returned)
    return optimizers, pl.core.optimizer._configure_schedulers_automatic_opt(schedulers, monitor)


def lightning_optimizer(optimizer: Optimizer, strategy: Any) -> LightningOptimizer:
    return LightningOptimizer._to_lightning_optimizer(optimizer, strategy)


def lightning_optimizers(strategy: Any) -> list[LightningOptimizer]:
    return strategy._lightning_optimizers


STRATEGY_OPTIMIZERS = "_lightning_optimizers"
TRAINER_RESULTS = "_results"


def results(trainer: pl.Trainer) -> Any:
    """What ``self.log`` has collected in the running loop, or ``None``."""
    return trainer._results


def logged_values(trainer: pl.Trainer) -> tuple[bool, dict[str, dict[str, Any]]]:
    """Whether a batch is running, and the values that Lightning would now give to callbacks, loggers and the bar."""
    connector = trainer._logger_connector
    return connector._first_loop_iter is not None, dict(connector.metrics)  # type: ignore[arg-type]


def epoch_computations(collected: Any) -> dict[str, Callable[[], Any]]:
    """For each logged key whose value for the epoch is still to be reduced, the call that does so."""
    pending = {key: item for key, item in collected.valid_items() if item.meta.on_epoch and item._computed is None}
    return {key: partial(collected._get_cache, item, False) for key, item in pending.items()}


class Tally(NamedTuple):
    """What one rank has logged under one key in an epoch. It can be pickled."""

    meta: Any
    is_synced: bool
    ranks: tuple[int, ...] | None
    """Those that its ``sync_dist_group`` names."""
    value: Tensor | None
    """The sum, or the extreme. A torchmetrics object keeps its own state, and has none."""
    weight: Tensor | None
    """For a mean, the sum of the batch sizes."""


def tallies(collected: Any) -> dict[str, Tally]:
    """For the keys with a value for the epoch, less those that are for rank 0 or for a process group of the user's."""
    found = {}
    for key, item in collected.items():
        sync = item.meta.sync
        if item.has_reset or not item.meta.on_epoch or sync.rank_zero_only or not isinstance(sync.group, tuple | None):
            continue
        if item.is_tensor or item.value.sync_on_compute:
            value = item.value.detach().cpu() if item.is_tensor else None
            weight = item.cumulated_batch_size.cpu() if item.is_tensor and item.meta.is_mean_reduction else None
            found[key] = Tally(replace(item.meta, _sync=None), sync.should, sync.group, value, weight)
    return found


def set_epoch_value(trainer: pl.Trainer, key: str, tally: Tally, value: Tensor | Metric) -> None:
    """Give the key its value for the epoch, or the object that computes it, whether or not this rank has logged it."""
    collected, module = results(trainer), CONNECTORS.logger_connector.result
    if key not in collected:
        meta = replace(tally.meta)
        meta.sync = module._Sync(trainer.strategy.reduce, _should=tally.is_synced, _group=tally.ranks)
        collected[key] = module._ResultMetric(meta, isinstance(value, Tensor))
    if isinstance(value, Metric):
        collected.update_metrics(key, value, 0)
    else:
        collected[key].has_reset, collected[key]._computed = False, value.to(trainer.strategy.root_device)


def log_values(trainer: pl.Trainer, values: dict[str, Any], step: int) -> None:
    trainer._logger_connector.log_metrics(values, step=step)


def show_values(trainer: pl.Trainer, values: dict[str, dict[str, Any]]) -> None:
    trainer.callback_metrics.update(values["callback"])
    trainer.logged_metrics.update(values["log"])
    trainer.progress_bar_metrics.update(values["pbar"])


def compute_epoch_values(trainer: pl.Trainer) -> None:
    trainer._logger_connector.epoch_end_reached()
    logged_values(trainer)


def wrapped_metric_sync(wrapper: Callable[..., None]) -> AbstractContextManager[None]:
    """Call ``wrapper(original, metric, gather, process_group)`` whenever any torchmetrics object gathers its state."""
    original = Metric._sync_dist

    def sync(metric: Metric, dist_sync_fn: Any = gather_all_tensors, process_group: Any = None) -> None:
        wrapper(partial(original, metric), metric, dist_sync_fn, process_group or metric.process_group)

    return patched(Metric, _sync_dist=sync)


def is_in_forward(metric: Metric) -> bool:
    """Whether its state is that of one batch, for the moment."""
    return not metric._should_unsync


def forget_result(metric: Metric) -> None:
    """Make its next ``compute`` gather the ranks' states again."""
    metric._computed = None


def state_reductions(metric: Metric) -> dict[str, Any]:
    """The names of a metric's states, each with its ``dist_reduce_fx``."""
    return metric._reductions


def wrap_hyperparameters(
    setting: Callable[..., None], dumping: Callable[..., Any], loading: Callable[..., Any]
) -> None:
    """From now on, call ``wrapper(original, ...)`` in three places.

    Those are where an object takes its hyperparameters, where a Trainer makes a checkpoint, and where a class is built
    from one.
    """

    def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    wrap(pl.core.mixins.HyperparametersMixin, "_set_hparams", setting)
    wrap(CONNECTORS.checkpoint_connector._CheckpointConnector, "dump_checkpoint", dumping)
    wrap(pl.core.saving, "_load_state", loading)


def drop_hyperparameter(model: pl.LightningModule, name: str) -> None:
    del model.hparams[name]
    vars(model).get("_hparams_initial", {}).pop(name, None)


def hyperparameters_name(model: pl.LightningModule) -> str | None:
    return getattr(model, "_hparams_name", None)


def set_logged_hyperparameters(root: Any, models: dict[str, pl.LightningModule]) -> None:
    """Give loggers the hyperparameters of each model, as ``lm/lr``."""
    root._hparams_initial = {
        f"{name}/{key}": value
        for name, model in models.items()
        if model._log_hyperparams
        for key, value in model.hparams_initial.items()
    }
    root._log_hyperparams = bool(root._hparams_initial)


def loader_mode(loader: CombinedLoader) -> str:
    return loader._mode


class WrappingLoader(CombinedLoader):
    """A ``CombinedLoader`` that iterates over stand-ins, while Lightning still sees and prepares the real loaders."""

    def stand_in(self) -> Any:
        """What :meth:`combined` gives, or the like."""
        raise NotImplementedError

    def note_in_states(self, states: list[Any]) -> list[Any]:
        """What a checkpoint should hold, given the states of the stateful loaders."""
        return states

    def read_from_states(self, states: list[Any]) -> list[Any]:
        """The reverse of :meth:`note_in_states`."""
        return states

    @override
    def _state_dicts(self) -> list[Any]:
        return self.note_in_states(super()._state_dicts())

    @override
    def _load_state_dicts(self, states: list[Any]) -> None:
        super()._load_state_dicts(self.read_from_states(states))

    def combined(self, iterables: Sequence[Iterable[Any]], limits: list[int | float] | None) -> Any:
        """Lightning's iterator for this mode, over one iterable for each of ``flattened``."""
        return pl.utilities.combined_loader._SUPPORTED_MODES[self._mode]["iterator"](list(iterables), limits)

    @override
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._iterator = self.combined(self.flattened, self.limits)  # After an error, teardown asks for its length.
        self._iterator = iter(self.stand_in())
        return self


class ProcessLauncher(pl.strategies.launchers.multiprocessing._MultiProcessingLauncher):
    """Lightning's spawn and fork launcher, with its private steps under names of ours."""

    @property
    def procs(self) -> list[Any]:
        return vars(self)["procs"]

    @procs.setter
    def procs(self, processes: list[Any]) -> None:
        vars(self)["procs"] = processes
        if processes:
            self.note_started()

    def note_started(self) -> None:
        raise NotImplementedError

    def as_child(self, index: int) -> AbstractContextManager[None]:
        """Around all that a child does."""
        raise NotImplementedError

    def in_child(self, trainer: pl.Trainer, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def save_training(self, trainer: pl.Trainer) -> None:
        raise NotImplementedError

    def load_training(self, trainer: pl.Trainer) -> None:
        raise NotImplementedError

    @override
    def _wrapping_function(  # type: ignore[override]
        self, index: int, trainer: pl.Trainer, function: Callable[..., Any], args: Any, kwargs: Any, *rest: Any
    ) -> None:
        # Hidden from Lightning, which would clone every parameter of the model, tables too.
        hidden = partial(self.in_child, trainer, function, args, kwargs)
        with self.as_child(index):
            super()._wrapping_function(index, trainer, hidden, (), {}, *rest)

    @override
    def _collect_rank_zero_results(self, trainer: pl.Trainer, results: Any) -> WorkerOutput:
        self.save_training(trainer)
        best = getattr(trainer.checkpoint_callback, "best_model_path", None)
        return WorkerOutput(best, None, trainer.state, results, self.get_extra_results(trainer))

    @override
    def _recover_results_in_main_process(self, worker_output: WorkerOutput, trainer: pl.Trainer) -> None:
        self.load_training(trainer)
        super()._recover_results_in_main_process(worker_output, trainer)


class StrategyBase(pl.strategies.DDPStrategy):
    """``DDPStrategy``, with its private settings under names of ours."""

    @property
    def has_run(self) -> bool:
        raise NotImplementedError

    @property
    def run(self) -> Any:
        raise NotImplementedError

    def make_launcher(self) -> Any:
        raise NotImplementedError

    @override
    def _configure_launcher(self) -> None:
        self._launcher = self.make_launcher()

    @property
    def given_checkpoint_io(self) -> Any:
        return self._checkpoint_io


def stepping_schedulers(trainer: pl.Trainer) -> AbstractContextManager[None]:
    """Make ``STEP_SCHEDULERS`` work under manual optimization too."""
    return patched(trainer.lightning_module, _automatic_optimization=True)


def callbacks(trainer: pl.Trainer) -> list[pl.Callback]:
    return vars(trainer)["callbacks"]


def averaged_model(callback: Any) -> nn.Module | None:
    """The copy that WeightAveraging or StochasticWeightAveraging keeps."""
    model = callback._average_model
    return model.module if isinstance(model, AveragedModel) else model


def averaged_until(callback: Any) -> tuple[int, int]:
    """The count of steps, and the index of the epoch, at which WeightAveraging last updated its average."""
    return callback._latest_update_step, callback._latest_update_epoch


def averages_at(callback: Any, **index: int) -> bool:
    """Whether WeightAveraging updates its average after the ``step_idx`` or ``epoch_idx``."""
    return callback.should_update(**index)


def wrapped_swap(callback: Any, wrapper: Callable[..., None]) -> AbstractContextManager[None]:
    """Call ``wrapper(original, module)`` where WeightAveraging swaps a model's weights with their averages."""
    return patched(callback, _swap_models=partial(wrapper, callback._swap_models))


def has_trainer(model: pl.LightningModule) -> bool:
    return model._trainer is not None


def has_run(model: pl.LightningModule) -> bool:
    """Whether our strategy has set the model up in this process, which it has not in the parent of a spawn."""
    return has_trainer(model) and model.trainer.strategy.has_run  # type: ignore[attr-defined]


def uncompiled(model: Any) -> Any:
    """The module inside a ``torch.compile`` wrapper."""
    return getattr(model, "_orig_mod", model)
