"""The names of Lightning that the package needs and that Lightning does not document as stable."""

TESTED = ">=2.5,<2.7"

OF_LIGHTNING = (
    "LightningModule._call_batch_hook",
    "LightningModule._set_hparams",
    "core.optimizer.LightningOptimizer._to_lightning_optimizer",
    "core.optimizer._configure_optimizers",
    "core.optimizer._configure_schedulers_automatic_opt",
    "core.optimizer._init_optimizers_and_lr_schedulers",
    "core.saving._load_state",
    "loops._EvaluationLoop._is_sequential",
    "loops.optimization.automatic.ClosureResult",
    "loops.optimization.manual.ManualResult",
    "strategies.DDPStrategy._configure_launcher",
    "strategies.launchers.multiprocessing._MultiProcessingLauncher._collect_rank_zero_results",
    "strategies.launchers.multiprocessing._MultiProcessingLauncher._recover_results_in_main_process",
    "strategies.launchers.multiprocessing._MultiProcessingLauncher._wrapping_function",
    "strategies.launchers.multiprocessing._WorkerOutput",
    "strategies.launchers.subprocess_script._SubprocessScriptLauncher",
    "trainer.call._call_lightning_module_hook",
    "trainer.call._call_strategy_hook",
    "trainer.connectors.checkpoint_connector._CheckpointConnector.dump_checkpoint",
    "trainer.connectors.logger_connector.result._ResultCollection._get_cache",
    "trainer.connectors.logger_connector.result._ResultCollection.valid_items",
    "trainer.connectors.logger_connector.result._Metadata._sync",
    "trainer.connectors.logger_connector.result._ResultMetric",
    "trainer.connectors.logger_connector.result._Sync._group",
    "trainer.connectors.logger_connector.result._Sync._should",
    "utilities.combined_loader._SUPPORTED_MODES",
    "utilities.exceptions._TunerExitException",
    "utilities.model_helpers.is_overridden",
    "utilities.signature_utils.is_param_in_hook_signature",
    "Trainer._evaluation_loop",
    "Trainer._results",
    "Trainer._run_stage",
)
"""They are checked when the package is imported. The others exist only on objects, and are checked before a run."""

OF_A_TRAINER = (
    "_checkpoint_connector",
    "_data_connector._requires_distributed_sampler",
    "_logger_connector._first_loop_iter",
    "_logger_connector.epoch_end_reached",
    "_signal_connector.received_sigterm",
    "fit_loop._combined_loader",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.restarted_mid_epoch",
    "fit_loop.epoch_loop.manual_optimization.optim_step_progress",
    "strategy._checkpoint_io",
    "strategy._launcher",
    "strategy._layer_sync",
    "strategy._lightning_optimizers",
    "validate_loop._has_run",
    "validate_loop._max_batches",
    "validate_loop._module_mode",
    "validate_loop._seen_batches_per_dataloader",
)
"""The methods that a run wraps are checked with them."""

OF_A_MODEL = ("_automatic_optimization", "_current_fx_name", "_log_hyperparams", "_trainer")
OF_A_COMBINED_LOADER = ("_iterator", "_load_state_dicts", "_mode", "_state_dicts")
OF_WEIGHT_AVERAGING = ("_average_model", "_latest_update_epoch", "_latest_update_step", "_swap_models")
OF_STOCHASTIC_AVERAGING = ("_average_model",)
OF_A_TRAINER_FROM_2_6 = ("_val_check_time_interval",)
OF_A_METRIC = ("_computed", "_reductions", "_should_unsync", "_sync_dist")
