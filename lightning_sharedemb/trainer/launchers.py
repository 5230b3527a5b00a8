"""Start the ranks, and bring their training back to the parent of a spawn or fork."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

from torch import nn
from typing_extensions import override

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.embedding.discovery import OWN_EMBEDDINGS
from lightning_sharedemb.files.checkpoint.format import KEY
from lightning_sharedemb.files.checkpoint.handover import explaining_no_room
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.runs import children, meta, saving
from lightning_sharedemb.runs.strategy import RankStrategy
from lightning_sharedemb.sync import buffers
from lightning_sharedemb.table import whole

from .base import compat, private
from .base.framework import TrainerFn, pl
from .checkpoints.rescue import Rescue, save_in_rank
from .run import Run

_WEIGHTS, _TRAINING = "weights", "training"
_OF_THE_MODEL = ("state_dict", "hyper_parameters", "hyper_parameters_left_out", "hparams_name", "hparams_type")


class LaunchedStrategy(RankStrategy, pl.strategies.DDPStrategy):
    """What the launchers need of the strategy, which makes them."""

    rescue: Rescue
    last_run: Run | None = None
    """The one in progress, or the latest. The parent of a spawn has none."""
    check_layout: Callable[..., None]
    run_as_rank: Callable[..., Any]
    add_positions: Callable[..., None]

    @property
    def run(self) -> Run:
        if self.last_run is None:
            raise RuntimeError("The strategy is not set up. Start with `trainer.fit`, `validate`, `test` or `predict`.")
        return self.last_run


class ScriptLauncher(compat.ScriptLauncher):
    """Runs rank 0 here. It runs the script again for each other rank, unless an outside launcher has."""

    def __init__(self, strategy: LaunchedStrategy) -> None:
        super().__init__(strategy.cluster_environment, strategy.num_processes, strategy.num_nodes)
        self._strategy = strategy

    @property
    @override
    def is_interactive_compatible(self) -> bool:
        return self.num_processes == 1

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer, **kwargs: Any) -> Any:
        as_rank = partial(self._strategy.run_as_rank, trainer, function)
        with self._strategy.rescue.guarding(trainer):
            self._strategy.check_layout(args[0], trainer)
            if self.num_processes * self.num_nodes == 1:
                self.cluster_environment.validate_settings(num_devices=1, num_nodes=1)
                return as_rank(*args, **kwargs)
            return super().launch(as_rank, *args, trainer=trainer, **kwargs)


@private.overrides
class ProcessLauncher(compat.ProcessLauncher):
    """Spawns or forks every rank, and waits. However the call ends, the ranks have ended before it."""

    def __init__(self, strategy: LaunchedStrategy, start_method: Any, timeout: timedelta) -> None:
        self._children = children.Children(timeout)
        super().__init__(strategy, start_method)
        self._strategy = strategy
        self._spawns = start_method != "fork"
        self._training: dict[str, Any] | str | None = None
        """In the parent, after a fit: the ranks' checkpoint without its weights, or why they could not return it."""

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer, **kwargs: Any) -> Any:
        with self._strategy.rescue.guarding(trainer, ranks_save=True):
            self._strategy.check_layout(args[0], trainer)
            if self._spawns and args[0] is not None:
                _check_functions(args[0])
                children.prepare_to_spawn(args[0])
            with self._children.awaited(self.kill, pl.utilities.exceptions.SIGTERMException()):
                return super().launch(function, *args, trainer=trainer, **kwargs)

    @property
    def procs(self) -> list[Any]:
        return self._children.processes

    @procs.setter
    def procs(self, processes: list[Any]) -> None:
        """Lightning sets them once they have started."""
        self._children.have_started(processes)

    @override
    def _wrapping_function(
        self, index: int, trainer: pl.Trainer, function: Callable[..., Any], args: Any, kwargs: Any, *rest: Any
    ) -> None:
        """All that a child does."""
        # Hidden from Lightning, which would clone every parameter of the model, tables too.
        hidden = partial(self._run_rank, trainer, function, args, kwargs)
        with self._children.as_child(index):
            super()._wrapping_function(index, trainer, hidden, (), {}, *rest)

    def _run_rank(self, trainer: pl.Trainer, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        for module in args:
            if self._spawns and isinstance(module, nn.Module):
                children.unshare(module, self._strategy.world_size)
        try:
            with self._strategy.rescue.guarding(trainer):
                return self._strategy.run_as_rank(trainer, function, *args, **kwargs)
        except BaseException as error:
            if self._children.mark_leaving():
                save_in_rank(trainer, error)
            raise

    @override
    def _collect_rank_zero_results(self, trainer: pl.Trainer, results: Any) -> Any:
        if trainer.state.fn == TrainerFn.FITTING:
            self._save_training(trainer)
        best = getattr(trainer.checkpoint_callback, "best_model_path", None)
        return compat.WorkerOutput(best, None, trainer.state, results, self.get_extra_results(trainer))

    @override
    def _recover_results_in_main_process(self, worker_output: Any, trainer: pl.Trainer) -> None:
        """It loads not strictly, as Lightning does, because the ranks may have added or removed layers."""
        self._children.hold_signals()  # until the model is whole and the folder has gone
        if trainer.state.fn == TrainerFn.FITTING:
            meta.materialize(trainer.lightning_module)
            weights = self._children.handover.take(_WEIGHTS)
            buffers.prepare_to_load(trainer.lightning_module, weights["buffers"], weights["state"])
            trainer.lightning_module.load_state_dict(weights["state"], strict=False)
            self._training = self._children.handover.take(_TRAINING)
            self._strategy.rescue.end_fit(trainer.lightning_module)
        super()._recover_results_in_main_process(worker_output, trainer)

    def add_training(self, checkpoint: dict[str, Any]) -> None:
        """In the parent, a checkpoint has the model as it is now. The rest is as the ranks left it."""
        is_full, training = "optimizer_states" in checkpoint, self._training
        if isinstance(training, str) and is_full:
            raise RuntimeError(
                f"The ranks could not return their optimizers and callbacks to this process ({training}), so its"
                " checkpoint would not resume. Pass `weights_only=True`, or save with `ModelCheckpoint` in the run."
            )
        if isinstance(training, dict):
            for key, value in training.items():
                if key == KEY:
                    models = checkpoint[KEY].get("models", {})
                    for name in models if is_full else ():  # with what each model's callbacks have added
                        models[name] = value["models"][name] | models[name]
                    checkpoint[KEY] = {**value, **checkpoint[KEY]}
                elif is_full or key in checkpoint:
                    checkpoint[key] = value

    def _save_training(self, trainer: pl.Trainer) -> None:
        """Write the weights and the rest of a checkpoint for the parent on each host. Every rank calls it."""
        with self._strategy.run.control.together(), explaining_no_room(), whole.saving():
            module = trainer.lightning_module
            self._hand_over(_WEIGHTS, {"state": module.state_dict(), "buffers": buffers.describe(module)})
        try:
            with self._strategy.run.control.together(), explaining_no_room():
                self._hand_over(_TRAINING, self._training_state(trainer))
        except Exception as error:  # which must not cost a program that never saves its weights
            if self._strategy.local_rank == 0:
                self._children.handover.put(_TRAINING, f"{type(error).__name__}: {error}")

    def _training_state(self, trainer: pl.Trainer) -> dict[str, Any]:
        with ExitStack() as stack:
            for model in self._strategy.run.models:  # Their hooks run in the parent, if it saves.
                stack.enter_context(patched(model.module, on_save_checkpoint=lambda _: None))
            checkpoint = compat.checkpoint_connector(trainer).dump_checkpoint(False)
        self._strategy.add_positions(checkpoint, self._strategy.run.control)
        for added in checkpoint[KEY].get("models", {}).values():
            for key in _OF_THE_MODEL:
                added.pop(key, None)
        return {key: value for key, value in checkpoint.items() if key not in _OF_THE_MODEL}

    def _hand_over(self, name: str, state: dict[str, Any]) -> None:
        control = self._strategy.run.control
        for receiver in range(0, control.size, self._strategy.num_processes):
            saving.write(state, control, receiver, partial(self._children.handover.writing, name))
        control.barrier(Point.RETURN)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_training": None}


def _check_functions(model: nn.Module) -> None:
    for path, table in model.named_modules():
        if not isinstance(table, OWN_EMBEDDINGS):
            continue
        for name in ("init", "optimizer"):
            try:
                pickle.dumps(getattr(table, name, None))
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise TypeError(
                    f"{name}= of '{path}' cannot be pickled for spawned ranks. Use a named function or"
                    " functools.partial in place of a lambda, or start_method='popen'."
                ) from error
