"""Every name of Lightning and torchmetrics that the package uses and that they do not document as stable.

Classes and functions are checked when this module is imported, and the attributes of objects before a run.
"""

import inspect
from functools import partial
from typing import Any

import torchmetrics

from lightning_sharedemb.base.required import refuse_missing

from .framework import REQUIREMENT, CombinedLoader, fabric, pl
from .private import Attribute, check_found, find, find_place, missing_attributes

LOADING_TAKES_WEIGHTS_ONLY = "weights_only" in inspect.signature(pl.strategies.Strategy.load_checkpoint).parameters
"""Lightning 2.5 has no such argument."""
WEIGHT_AVERAGING: Any = ()
"""The callback of that name, where Lightning has it."""
if hasattr(pl.callbacks, "WeightAveraging"):
    WEIGHT_AVERAGING = (pl.callbacks.WeightAveraging,)

# Classes and functions

ScriptLauncher = find("strategies.launchers.subprocess_script._SubprocessScriptLauncher")
ProcessLauncher = find("strategies.launchers.multiprocessing._MultiProcessingLauncher")
WorkerOutput = find("strategies.launchers.multiprocessing._WorkerOutput")
join_default_group = find("utilities.distributed._init_dist_connection", fabric)
TunerExit = find("utilities.exceptions._TunerExitException")
"""With which Lightning's tuner ends a fit that has not failed."""

call_module_hook = find("trainer.call._call_lightning_module_hook")
call_strategy_hook = find("trainer.call._call_strategy_hook")
is_overridden = find("utilities.model_helpers.is_overridden")
is_param_in_hook_signature = find("utilities.signature_utils.is_param_in_hook_signature")
ClosureResult = find("loops.optimization.automatic.ClosureResult")
ManualResult = find("loops.optimization.manual.ManualResult")
LOADER_MODES = find("utilities.combined_loader._SUPPORTED_MODES")

model_optimizers = find("core.optimizer._init_optimizers_and_lr_schedulers")
parse_optimizers = find("core.optimizer._configure_optimizers")
parse_schedulers = find("core.optimizer._configure_schedulers_automatic_opt")
lightning_optimizer = find("core.optimizer.LightningOptimizer._to_lightning_optimizer")
move_optimizer = find("utilities.optimizer._optimizer_to_device", fabric)

ResultMetric = find("trainer.connectors.logger_connector.result._ResultMetric")
valid_results = find("trainer.connectors.logger_connector.result._ResultCollection.valid_items")
compute_result = find("trainer.connectors.logger_connector.result._ResultCollection._get_cache")

SET_HYPERPARAMETERS = find_place("core.mixins.HyperparametersMixin._set_hparams")
DUMP_CHECKPOINT = find_place("trainer.connectors.checkpoint_connector._CheckpointConnector.dump_checkpoint")
BUILD_FROM_CHECKPOINT = find_place("core.saving._load_state")
RECORD_LOADER_ARGUMENTS = find_place("trainer.connectors.data_connector._replace_dunder_methods")
"""Patches ``DataLoader`` while a hook builds its loaders."""
CALL_CALLBACKS = find_place("trainer.call._call_callback_hooks")
CHOOSE_FETCHER = find_place("loops.fit_loop._select_data_fetcher")

_EvaluationLoop = find("loops._EvaluationLoop")
check_found()

# Methods of a Trainer's parts, which a run wraps

_of_trainer = partial(Attribute, pl.Trainer)
_EPOCH = "fit_loop.epoch_loop"
_EVALUATIONS = (f"{_EPOCH}.val_loop", "validate_loop", "test_loop")
_WITHOUT_TRAINING = (*_EVALUATIONS, "predict_loop")

RUN_STAGE = _of_trainer("_run_stage")
"""The Trainer has restored everything, and starts its loop."""
TRAINING = _of_trainer("fit_loop.run")
TRAINING_EPOCH = _of_trainer(f"{_EPOCH}.run")
RUN_BATCH = _of_trainer(f"{_EPOCH}.advance")
BATCH_START = _of_trainer("_logger_connector.on_batch_start")
OPTIMIZATION = _of_trainer(f"{_EPOCH}.automatic_optimization.run")
TRAINING_STEP = _of_trainer(f"{_EPOCH}.automatic_optimization._training_step")
BEFORE_STEP = _of_trainer("precision_plugin._after_closure")
COUNT_MANUAL_STEP = _of_trainer(f"{_EPOCH}.manual_optimization._on_after_step")
AFTER_STEP = _of_trainer(f"{_EPOCH}.update_lr_schedulers")
STEP_SCHEDULERS = _of_trainer(f"{_EPOCH}._update_learning_rates")
MONITORED_VALUE = _of_trainer(f"{_EPOCH}._get_monitor_value")
BATCH_END = _of_trainer("_logger_connector.on_batch_end")
AFTER_BATCH = _of_trainer(f"{_EPOCH}.on_advance_end")
VALIDATION_IS_DUE = _of_trainer(f"{_EPOCH}._should_check_val_fx")
AFTER_EPOCH = _of_trainer("fit_loop.on_advance_end")

EVALUATION_SET_UPS = [_of_trainer(f"{loop}.setup_data") for loop in _WITHOUT_TRAINING]
EVALUATION_BATCHES = [_of_trainer(f"{loop}._evaluation_step") for loop in _EVALUATIONS]
EVALUATION_BATCHES += [_of_trainer("predict_loop._predict_step")]
LOG_EVALUATION_STEP = _of_trainer("_logger_connector.update_eval_step_metrics")
LOADER_ENDS = [_of_trainer(f"{loop}._store_dataloader_outputs") for loop in _EVALUATIONS]
EVALUATION_ENDS = [_of_trainer(f"{loop}.on_run_end") for loop in _WITHOUT_TRAINING]
VALIDATION_END = EVALUATION_ENDS[0]
"""Of a validation within a fit."""

LOADER_SOURCES = [_of_trainer(f"{loop}._data_source.dataloader") for loop in ("fit_loop", *_WITHOUT_TRAINING)]
PREPARE_LOADER = _of_trainer("_data_connector._prepare_dataloader")
CHOOSE_SAMPLER = _of_trainer("_data_connector._resolve_sampler")
LOGGED_VALUES = [_of_trainer(f"{loop}._results.metrics") for loop in (_EPOCH, *_EVALUATIONS)]
LOGGING = [_of_trainer(f"{loop}._results.update_metrics") for loop in (_EPOCH, *_EVALUATIONS)]
RESET_LOGGED = _of_trainer("_logger_connector.reset_results")
SIGTERM_HANDLER = _of_trainer("_signal_connector._sigterm_notifier_fn")
REQUEUE_HANDLER = _of_trainer("_signal_connector._slurm_sigusr_handler_fn")
SIGTERM_BROADCAST = "_broadcast_sigterm_tensor"
"""Of the loop over an epoch. Early releases of Lightning 2.5 do not have it."""

# Other attributes

callbacks = _of_trainer("callbacks")
data_module = _of_trainer("datamodule")
checkpoint_connector = _of_trainer("_checkpoint_connector")
logger_connector = _of_trainer("_logger_connector")
is_first_batch = _of_trainer("_logger_connector._first_loop_iter")
"""It is ``None`` between passes over a loader."""
end_logged_epoch = _of_trainer("_logger_connector.epoch_end_reached")
results = _of_trainer("_results")
"""What ``self.log`` has collected in the running loop, or ``None``."""
received_sigterm = _of_trainer("_signal_connector.received_sigterm")
wants_a_sampler = _of_trainer("_data_connector._requires_distributed_sampler")
training_loader = _of_trainer("fit_loop._combined_loader")
restarted_mid_epoch = _of_trainer("fit_loop.restarted_mid_epoch")
logger_steps = _of_trainer(f"{_EPOCH}._batches_that_stepped")
is_accumulating = _of_trainer("fit_loop._should_accumulate")
manual_steps = _of_trainer(f"{_EPOCH}.manual_optimization.optim_step_progress")
evaluation_loop = _of_trainer("_evaluation_loop")

launcher = Attribute(pl.strategies.Strategy, "_launcher")
backend = Attribute(pl.strategies.DDPStrategy, "_process_group_backend")
given_checkpoint_io = Attribute(pl.strategies.Strategy, "_checkpoint_io")
layer_sync = Attribute(pl.strategies.Strategy, "_layer_sync")
lightning_optimizers = Attribute(pl.strategies.Strategy, "_lightning_optimizers")

has_evaluated = Attribute(_EvaluationLoop, "_has_run")
batches_seen = Attribute(_EvaluationLoop, "_seen_batches_per_dataloader")
evaluation_lengths = Attribute(_EvaluationLoop, "_max_batches")
is_sequential = Attribute(_EvaluationLoop, "_is_sequential")
earlier_modes = Attribute(_EvaluationLoop, "_module_mode")

trainer_of = Attribute(pl.LightningModule, "_trainer")
current_hook = Attribute(pl.LightningModule, "_current_fx_name")
logs_hyperparameters = Attribute(pl.LightningModule, "_log_hyperparams")
is_automatic = Attribute(pl.LightningModule, "_automatic_optimization")
TRANSFER_HOOK = Attribute(pl.LightningModule, "_call_batch_hook")
"""Calls each hook that changes or moves a batch before its step."""
INITIAL_HYPERPARAMETERS, HYPERPARAMETERS_NAME = "_hparams_initial", "_hparams_name"
"""A module has them only after ``save_hyperparameters``."""
COMPILED_MODULE = "_orig_mod"
"""Of the wrapper that ``torch.compile`` puts around one."""

loader_mode = Attribute(CombinedLoader, "_mode")
loader_iterator = Attribute(CombinedLoader, "_iterator")
loader_positions = Attribute(CombinedLoader, "_state_dicts")

recorded_durations = Attribute(pl.profilers.SimpleProfiler, "recorded_durations")

average_model = Attribute((*WEIGHT_AVERAGING, pl.callbacks.StochasticWeightAveraging), "_average_model")
last_averaged_step = Attribute(WEIGHT_AVERAGING, "_latest_update_step")
last_averaged_epoch = Attribute(WEIGHT_AVERAGING, "_latest_update_epoch")
SWAP_AVERAGE = Attribute(WEIGHT_AVERAGING, "_swap_models")

cached_result = Attribute(torchmetrics.Metric, "_computed")
state_reductions = Attribute(torchmetrics.Metric, "_reductions")
will_unsync = Attribute(torchmetrics.Metric, "_should_unsync")
"""It is false in ``forward``, while the metric's state is that of one batch."""
SYNC_METRIC = Attribute(torchmetrics.Metric, "_sync_dist")
refuse_missing(torchmetrics, missing_attributes([torchmetrics.SumMetric()]), "torchmetrics>=1.6,<2")

_validation_interval = Attribute(pl.Trainer if LOADING_TAKES_WEIGHTS_ONLY else (), "_val_check_time_interval")


def validates_by_time(trainer: pl.Trainer) -> bool:
    """Lightning 2.5 cannot."""
    return getattr(trainer, _validation_interval.name, None) is not None


def check_attributes(trainer: pl.Trainer) -> None:
    """Before a run starts: refuse a Lightning whose objects lack something that the run would need."""
    parts = trainer, trainer.strategy, trainer.validate_loop, getattr(trainer, "profiler", None), *callbacks(trainer)
    refuse_missing(pl, missing_attributes([*parts, pl.LightningModule(), CombinedLoader([])]), REQUIREMENT)
