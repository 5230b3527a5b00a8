"""The strategy: Fabric's entry points, each handed to the part of a run that serves it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.runs import entries, saving
from lightning_sharedemb.runs.layout import Layout
from lightning_sharedemb.runs.strategy import RankStrategy
from lightning_sharedemb.sync.dense import GradientSync
from lightning_sharedemb.table import whole

from ..trainer.base import compat as trainer_compat
from ..trainer.base.framework import PACKAGE, admit_strategy, fabric, is_lightnings_own, refuse_other_namespace
from ..trainer.base.private import Patches
from ..trainer.checkpoints.state import CheckpointFiles, read_safely
from . import checkpoints, compat, loaders
from .launchers import LoopProcessLauncher, LoopScriptLauncher
from .run import LoopRun


class SharedEmbeddingStrategy(RankStrategy, fabric.strategies.DDPStrategy):
    """For a loop of your own: embeddings are sharded by rows, and the result is that of the loop in one process.

    It takes the arguments of :class:`lightning_sharedemb.SharedEmbeddingStrategy`, apart from ``placement``. An entry
    of ``shard`` is a path within any model that is set up.
    """

    def __init__(
        self,
        *,
        shard: Sequence[str] | None = None,
        transport: Literal["auto", "shared_memory", "collective"] = "auto",
        processes_per_device: int = 1,
        device_memory: float | None = None,
        gradient_sync: GradientSync | None = None,
        start_method: Literal["auto", "popen", "spawn", "fork", "forkserver"] = "auto",
        process_group_backend: str | None = None,
        timeout: timedelta | None = timedelta(minutes=30),
        accelerator: fabric.accelerators.Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: fabric.plugins.ClusterEnvironment | None = None,
        checkpoint_io: fabric.plugins.CheckpointIO | None = None,
        precision: fabric.plugins.Precision | None = None,
    ) -> None:
        super().__init__(accelerator, parallel_devices, cluster_environment, checkpoint_io, precision)
        timeout = timedelta(minutes=30) if timeout is None else timeout
        ranks = transport, processes_per_device, start_method, process_group_backend, timeout
        self._layout = Layout(shard, None, *ranks, gradient_sync, device_memory)
        self.transport = transport
        self._run: LoopRun | None = None
        self._while_launched: ExitStack | None = None
        self._moves_model = False
        compat.check_attributes(self)
        compat.sync_control.set(self, _Accumulation(self))
        admit_strategy(SharedEmbeddingStrategy)

    @property
    def run(self) -> LoopRun:
        if self._run is None:
            raise RuntimeError(
                "This Fabric is not running: it was not launched in this process, or a later Fabric or Trainer has"
                " taken over the ranks. Call `fabric.launch()`, and set up all models with one Fabric."
            )
        return self._run

    @property
    def _precision_plugin(self) -> NoReturn:
        """Only a Trainer asks for it."""
        raise TypeError(
            f"This strategy is the one for Fabric. For a Trainer, use `from {PACKAGE} import SharedEmbeddingStrategy`."
        )

    # Launching

    @override
    def _configure_launcher(self) -> None:
        refuse_other_namespace(self.accelerator, "The Fabric", "SharedEmbeddingStrategy", of_fabric=True)
        compat.backend.set(self, self._choose_transport())
        method, timeout = self._choose_start_method(), self._layout.timeout
        is_script = method == "popen"
        compat.launcher.set(self, LoopScriptLauncher(self) if is_script else LoopProcessLauncher(self, method, timeout))

    def run_as_rank(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the function of a launch, so that it succeeds on every rank or fails on every rank."""
        with ExitStack() as stack:
            self._while_launched = stack
            try:
                result = function(*args, **kwargs)
            finally:
                self._while_launched = None
        self.control.barrier(Point.RUN_END)
        return result

    @override
    def setup_environment(self) -> None:
        fabric.strategies.Strategy.setup_environment(self)
        compat.set_world_ranks(self)
        self._join(trainer_compat.join_default_group, may_use_fsdp=True)
        self._check_agreement(["a loop under Fabric", f"the precision {self.precision.precision}"])
        scaler = getattr(self.precision, "scaler", None)
        run = LoopRun(self._open_transport(False), self._layout, scaler if scaler and scaler.is_enabled() else None)
        patches = RankStrategy.until_next_run.enter_context(Patches())
        patches.set(self, _run=run)
        run.begin(patches)
        patches.wrap(compat.ModuleWrapper, "forward", self._forward)
        patches.wrap(compat.OptimizerWrapper, "__init__", self._wrap_optimizer)
        patches.wrap(*compat.UNWRAP, checkpoints.unwrap)
        patches.wrap(*compat.MOVE_MODEL, self._move_model)
        patches.wrap(*compat.SET_UP_LOADER, self._set_up_loader)
        if self._while_launched is not None:
            self._while_launched.enter_context(run.calling())

    # Setting up

    @override
    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], *scheduler: Any) -> Any:
        moves, self._moves_model = self._moves_model, False
        self.run.set_up([module], optimizers, moves)
        return module, optimizers, *scheduler

    @override
    def setup_module(self, module: nn.Module) -> Any:
        return self.setup_module_and_optimizers(module, [])[0]

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self.run.set_up([], [optimizer], moves=False)
        return optimizer

    def _move_model(self, original: Callable[..., Any], owner: Any, model: nn.Module, optimizers: Any) -> nn.Module:
        """That waits until its tables are claimed, since they may not fit the device."""
        self._moves_model = owner.strategy is self
        return model if self._moves_model else original(owner, model, optimizers)

    def _set_up_loader(
        self,
        original: Callable[..., Any],
        owner: Any,
        loader: Any,
        use_distributed_sampler: bool = True,
        move_to_device: bool = True,
    ) -> Any:
        set_up = partial(loaders.set_up, self.run, original) if owner.strategy is self else original
        return set_up(owner, loader, use_distributed_sampler, move_to_device)

    def _wrap_optimizer(
        self, original: Callable[..., None], wrapper: Any, optimizer: Any, *args: Any, **named: Any
    ) -> None:
        """The wrapper's own ``zero_grad`` is torch's, which would build each table's gradient only to drop it."""
        original(wrapper, optimizer, *args, **named)
        wrapper.zero_grad = lambda *given, **options: optimizer.zero_grad(*given, **options)

    # Training

    def _forward(self, original: Callable[..., Any], wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or compat.strategy_of(wrapper) is not self:
            return original(wrapper, *args, **kwargs)
        with self.run.calling(needs_others=wrapper.training and torch.is_grad_enabled()):
            self.run.termination.check()
            self.run.before_use()
            return original(wrapper, *args, **kwargs)

    @override
    @never_compiled
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        with self.run.calling():
            run_backward = partial(super().backward, tensor, module, *args, **kwargs)
            self.run.backward(tensor, run_backward, is_plain=is_lightnings_own(self.precision))

    # Fabric would otherwise refuse `torch.autograd.grad` of a model's output, with `loss.backward()`.
    backward.__wrapped__ = fabric.strategies.Strategy.backward  # type: ignore[attr-defined]

    @override
    @never_compiled
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        with self.run.calling():
            driver = self.run.before_training()
            driver.find(optimizer)
            if driver.scaler:
                driver.settle(optimizer, "`step`")
            return super().optimizer_step(optimizer, **kwargs)

    @override
    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        if not float(norm_type) > 0:
            raise ValueError(f"Gradients cannot be clipped by norm_type={norm_type}. Use a positive one, or inf.")
        norm = self._clip(optimizer, max_norm, float(norm_type))
        assert norm is not None
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"The total norm of order {norm_type} for gradients is non-finite, so it cannot be clipped. Under a"
                " GradScaler, which then skips the step, pass `error_if_nonfinite=False`."
            )
        return norm.to(optimizer.param_groups[0]["params"][0].dtype)

    @override
    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self._clip(optimizer, clip_val, None)

    @never_compiled
    def _clip(self, optimizer: Optimizer, limit: float, order: float | None) -> Tensor | None:
        if not is_lightnings_own(self.precision.main_params):
            raise TypeError(
                "`fabric.clip_gradients` clips all of an optimizer's parameters, but the precision plugin has its own"
                " `main_params`. Pass those to torch's `clip_grad_norm_` or `clip_grad_value_` instead."
            )
        with self.run.calling():
            driver = self.run.before_training()
            managed = driver.settle(optimizer, f"`clip_gradients` to {limit}")
            self.precision.unscale_gradients(optimizer)
            return driver.clip(managed, limit, order)

    @override
    @never_compiled
    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        with self.control.together():
            self.run.check_reduced(tensor)
        return self.reduce(tensor, group, reduce_op)

    # Checkpoints

    @override
    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return entries.with_16_bit_rows(module.state_dict(), module)

    @override
    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        driver = self._run and self._run.last_driver
        managed = driver.optimizers.find(optimizer) if driver else None
        return entries.optimizer_state(managed, self.control) if managed else super().get_optimizer_state(optimizer)

    @override
    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        run, plugin = self.run, compat.given_checkpoint_io(self)
        checkpoints.meet_to_save(run, path)
        with run.calling():
            run.synchronize_state()
            with whole.saving():
                checkpoint = compat.convert_state(self, state, filter or {})
            checkpoints.complete(checkpoint, state, run)
            if plugin is None and storage_options is None:
                saving.save(checkpoint, run.control, path, follow_link=True)
            elif (checkpoint := saving.spooled(checkpoint, run.control, path)) is not None and self.is_global_zero:
                (plugin or CheckpointFiles()).save_checkpoint(checkpoint, path, storage_options)

    @override
    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> Any:
        run, plugin = self.run, compat.given_checkpoint_io(self)
        if (driver := run.last_driver) is not None:
            driver.steps = 0
        with run.calling():
            if plugin is None:
                checkpoint = read_safely(run.control.broadcast(Point.LOAD, str(path)), weights_only, run.control)
            else:
                options = {"weights_only": weights_only} if trainer_compat.LOADING_TAKES_WEIGHTS_ONLY else {}
                checkpoint = plugin.load_checkpoint(path, **options)
            if isinstance(state, nn.Module | Optimizer):
                checkpoints.restore_one(state, checkpoint, strict, run, {})
                return {}
            compat.check_keys(list(state or ()), list(checkpoint), strict)
            checkpoints.restore(checkpoint, state or {}, strict, run)
        if driver is not None and state:
            driver.holds_half_a_step = False
        return checkpoint

    @override
    def __getstate__(self) -> dict[str, Any]:
        """For a spawned rank, or for a copy of a model's wrapper."""
        return {**vars(self), "_run": None, "_control": None, "_while_launched": None}

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        description = "Shards embeddings over the ranks and shares them between models"
        strategy_registry.register("shared_embedding", cls, description=description, override=True)


class _Accumulation(compat.SyncControl):
    """Serves ``fabric.no_backward_sync``."""

    def __init__(self, strategy: SharedEmbeddingStrategy) -> None:
        self._strategy = strategy

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return self._strategy.run.driver.accumulating(module) if enabled else nullcontext()


SharedEmbeddingStrategy.register_strategies(fabric.strategies.STRATEGY_REGISTRY)
