"""The strategy: Lightning's entry points, each handed to the part of a run that serves it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.files.checkpoint.format import KEY, format_of
from lightning_sharedemb.optim.managed import ManagedOptimizer, plain_states
from lightning_sharedemb.ranks import interrupts
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Placement
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.runs import entries, leaving, saving
from lightning_sharedemb.runs.layout import Layout
from lightning_sharedemb.sync.dense import GradientSync
from lightning_sharedemb.table import whole
from lightning_sharedemb.transport import fsdp

from .base import compat, private
from .base.framework import PACKAGE, TrainerFn, admit_strategy, fabric, pl, refuse_other_namespace, reset_seed
from .checkpoints import resuming
from .checkpoints import state as checkpoints
from .checkpoints.rescue import Rescue
from .joint.module import JointModule
from .launchers import LaunchedStrategy, ProcessLauncher, ScriptLauncher
from .loaders.rank_loaders import EQUAL_BATCHES
from .models import replicas
from .models.model import LONE, Models, sampler_arguments
from .run import Run

T = TypeVar("T")


@private.overrides
class SharedEmbeddingStrategy(LaunchedStrategy):
    """Data-parallel training in which embeddings are sharded by rows, with the result of one process.

    Args:
        shard: Paths or glob patterns of the plain ``nn.Embedding`` and ``nn.EmbeddingBag`` modules to shard. By default
            those that are sparse or used by two models. A ``SharedEmbedding`` is always sharded.
        placement: The global ranks that run each model of a ``JointModule``. By default all ranks run all models.
        transport: How rows and gradients travel. ``"auto"`` picks ``"shared_memory"`` on one Linux host whose ranks
            are on the CPU or share a GPU, else ``"collective"``. After set-up the attribute names the one in use.
        processes_per_device: The number of ranks on each device.
        device_memory: The bytes that tables may use on each GPU. Those that need more live in host memory, with a
            cache on the GPU. By default it is what is free, less a reserve for the model. It has no effect on the CPU.
        gradient_sync: ``fn(flat, group)``, which replaces a bucket of dense gradients, in place, by its average.
        start_method: As in ``DDPStrategy``. ``"auto"`` starts no process for one rank, forks in a notebook, and
            otherwise runs the script again.
        process_group_backend: By default NCCL where each rank has a GPU of its own, else gloo.
        timeout: How long a rank waits for the others.
    """

    strategy_name = "shared_embedding"

    def __init__(
        self,
        *,
        shard: Sequence[str] | None = None,
        placement: Mapping[str, Sequence[int]] | None = None,
        transport: Literal["auto", "shared_memory", "collective"] = "auto",
        processes_per_device: int = 1,
        device_memory: float | None = None,
        gradient_sync: GradientSync | None = None,
        start_method: Literal["auto", "popen", "spawn", "fork", "forkserver"] = "auto",
        process_group_backend: str | None = None,
        timeout: timedelta | None = timedelta(minutes=30),
        accelerator: pl.accelerators.Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: fabric.plugins.ClusterEnvironment | None = None,
        checkpoint_io: fabric.plugins.CheckpointIO | None = None,
        precision_plugin: pl.plugins.Precision | None = None,
    ) -> None:
        super().__init__(accelerator, parallel_devices, cluster_environment, checkpoint_io, precision_plugin)
        timeout = timedelta(minutes=30) if timeout is None else timeout
        self._layout = Layout(
            shard,
            placement,
            transport,
            processes_per_device,
            start_method,
            process_group_backend,
            timeout,
            gradient_sync,
            device_memory,
        )
        self.transport = transport
        self.rescue = Rescue()
        self._earlier_optimizers: Sequence[ManagedOptimizer] = ()
        self._failed = False
        self._watch: ExitStack | None = None
        admit_strategy(SharedEmbeddingStrategy)

    @property
    def _precision(self) -> NoReturn:
        """Only Fabric asks for it."""
        raise TypeError(
            "This strategy is the one for a Trainer. For Fabric, use `from"
            f" {PACKAGE}.fabric import SharedEmbeddingStrategy`."
        )

    # Ranks and devices

    @property
    @override
    def accelerator(self) -> pl.accelerators.Accelerator | None:
        return super().accelerator

    @accelerator.setter
    def accelerator(self, accelerator: pl.accelerators.Accelerator) -> None:
        refuse_other_namespace(accelerator, "The Trainer", "SharedEmbeddingStrategy")
        pl.strategies.Strategy.accelerator.fset(self, accelerator)  # type: ignore[attr-defined]

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return sampler_arguments(
            self.control.running if self.last_run else tuple(range(self.world_size)), self.global_rank
        )

    # The life of a run

    @override
    def _configure_launcher(self) -> None:
        method = self._choose_start_method()
        launcher = ScriptLauncher(self) if method == "popen" else ProcessLauncher(self, method, self._layout.timeout)
        compat.launcher.set(self, launcher)

    def check_layout(self, model: pl.LightningModule | None, trainer: pl.Trainer) -> None:
        """Choose the transport and backend, and refuse what cannot work, before any process starts."""
        compat.check_attributes(trainer)
        model = model or self.lightning_module
        compat.backend.set(self, self._choose_transport())
        if self._layout.placement is None:
            return
        if not isinstance(model, JointModule):
            raise ValueError("placement says where the models of a JointModule run. Leave it out for a lone model.")
        Placement.check(self._layout.placement, list(model.models), self.num_processes * self.num_nodes)
        if not model.automatic_optimization:
            raise ValueError("placement needs automatic optimization. Use that, or run every model on every rank.")

    def run_as_rank(self, trainer: pl.Trainer, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run a Trainer's entry point, so that it succeeds on every rank or fails on every rank."""
        if self.last_run is not None:
            self._earlier_optimizers = self.last_run.optimizers
        self.last_run = None
        self._failed = False
        self._watch = ExitStack()
        is_fit = trainer.state.fn == TrainerFn.FITTING
        if is_fit:
            self.rescue.begin_fit(args[0])
        try:
            with self._watch:
                result = function(*args, **kwargs)
            self.control.barrier(Point.RUN_END)
        except BaseException as error:
            self._failed = True
            self.control.waiting.report(error)
            with suppress(BaseException):  # a signal that was held back has nothing left to stop
                self._record_failure()
            raise
        if is_fit:
            self.rescue.end_fit(args[0])
        self._end()
        return result

    @override
    def setup_environment(self) -> None:
        pl.strategies.Strategy.setup_environment(self)
        reset_seed()
        self.set_world_ranks()
        assert self._watch is not None and self.lightning_module is not None
        root = self.lightning_module
        modules, turns = (root.models, root.turns) if isinstance(root, JointModule) else ({LONE: root}, None)
        may_use_fsdp = any(compat.is_overridden("configure_model", module) for module in modules.values())
        control = self._join(compat.join_default_group, may_use_fsdp)
        placement = Placement.check(self._layout.placement, list(modules), control.size)
        facts = [f"the call {root.trainer.state.fn}", f"the models {list(modules)}"]
        self._check_agreement([*facts, f"the placement {placement.models}"])
        self._watch.enter_context(control.waiting.watch.exposed())
        control.create_process_groups(placement.models.values())
        transport = self._open_transport(placement.is_split)
        models = Models(modules, placement, control, turns)
        self.last_run = run = Run(root.trainer, transport, models, self._layout, self._earlier_optimizers)
        if root.trainer.state.fn == TrainerFn.FITTING:
            self.rescue.progress = run.progress
        run.begin()

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.run.set_up()

    @override
    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        driver = self.run.driver
        driver.optimizers.configure()
        driver.optimizers.place_state()
        driver.take_over_optimizers()

    @override
    def teardown(self) -> None:
        self.rescue.end()
        run = self.last_run
        if run is not None:
            run.stop(self._failed)
        with (
            # A model on meta cannot go to the CPU, nor one under FSDP while the error refers to its tensors.
            suppress(RuntimeError) if self._failed else nullcontext(),
            plain_states(run.optimizers if run else ()),  # so that each rank moves only its own rows there
        ):
            super(pl.strategies.DDPStrategy, self).teardown()
        if run is not None:
            run.release(self._failed)
        if self._failed:
            self._end()

    def _record_failure(self) -> None:
        try:
            if self.last_run is not None:
                self.last_run.record_failure(self.rescue)
        finally:
            interrupts.release()

    def _end(self) -> None:
        if self.last_run is not None:
            self.last_run.end()
        if self.lightning_module is None or not fsdp.is_in(self.lightning_module):
            self._leave_lone_group()
        leaving.linger_at_exit(None if self._failed else self.control)

    # Training

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        run = self.run
        run.claim().check_weights(run.trainer.lightning_module)
        absent = run.models.absent_from_lone
        step = (lambda: None) if run.control.rank in absent else partial(super().training_step, *args, **kwargs)
        with run.control.without(absent):
            output = run.driver.training_step(step)
        run.uneven.end_step()
        return output

    @override
    @never_compiled
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        module, precision = self.lightning_module, self.precision_plugin
        assert module is not None
        with self.control.without(self.run.models.absent_from_lone):
            self.pre_backward(closure_loss)
            closure_loss = precision.pre_backward(closure_loss, module)
            self.run.driver.backward(partial(precision.backward, closure_loss, module, optimizer, *args, **kwargs))
            closure_loss = precision.post_backward(closure_loss, module)
            self.post_backward(closure_loss)
        return closure_loss

    @override
    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return patched(self.run.driver, is_accumulating=True)

    @override
    @never_compiled
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        return self.run.driver.optimizer_step(optimizer, closure, **kwargs)

    # Evaluation

    @override
    def on_validation_start(self) -> None:
        self.run.raise_device_errors()
        replicas.equalize_buffers(self.run.models)

    @override
    def on_validation_end(self) -> None:
        self.run.agreement.meet(Point.VALIDATION_END)

    @override
    @never_compiled
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if absent := set(self.control.absent) & set(self.control.ranks_of(group)):
            raise ValueError(
                f"all_gather() needs a tensor from rank {min(absent)}, which has no batch. {EQUAL_BATCHES}"
            )
        return super().all_gather(tensor, group, sync_grads)

    # Checkpoints

    @property
    @override
    def checkpoint_io(self) -> fabric.plugins.CheckpointIO:
        if compat.given_checkpoint_io(self) is None:
            self.checkpoint_io = checkpoints.CheckpointFiles()
        return super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: fabric.plugins.CheckpointIO) -> None:
        compat.given_checkpoint_io.set(self, io)

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        run = self.last_run
        self.rescue.check(
            self.lightning_module, self.control, run.averaging.swap_back if run and self._failed else None
        )
        if run is not None:
            run.synchronize_state()
        with whole.saving():
            state = super().lightning_module_state_dict()
        return entries.with_16_bit_rows(state, self.lightning_module)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        for managed in self.last_run.optimizers if self.last_run else ():
            if managed.optimizer is optimizer:
                return entries.optimizer_state(managed, self.control)
        return super().optimizer_state(optimizer)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self.lightning_module is not None:
            entries.complete(checkpoint, self.lightning_module)
        checkpoint.setdefault(KEY, {})["format"] = format_of(checkpoint)
        control = self.control if self.last_run else saving.holders(checkpoint) or self.control
        with control.together():
            self.add_positions(checkpoint, control)
            if isinstance(self.launcher, ProcessLauncher) and self.rescue.trained is self.lightning_module:
                self.launcher.add_training(checkpoint)
            if type(self.checkpoint_io) is not checkpoints.CheckpointFiles or storage_options is not None:
                super().save_checkpoint(saving.spooled(checkpoint, control, filepath), filepath, storage_options)
            elif control.size > 1 or self.is_global_zero:
                is_last = checkpoints.is_named_last(filepath, self.last_run.trainer if self.last_run else None)
                saving.save(checkpoint, control, filepath, follow_link=not is_last)

    def add_positions(self, checkpoint: dict[str, Any], control: Control) -> None:
        """Those of all ranks in the training loaders, at the last optimizer step."""
        if self.rescue.progress:
            self.rescue.progress.rewind(checkpoint)
        resuming.add_positions(checkpoint, control, self._layout.placement)

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """Read rank 0's path, since a name that holds an unsynced metric differs between ranks."""
        path = self.control.broadcast(Point.LOAD, str(checkpoint_path))
        if type(self.checkpoint_io) is checkpoints.CheckpointFiles:
            checkpoint = checkpoints.read_safely(path, weights_only, self.control)
        elif compat.LOADING_TAKES_WEIGHTS_ONLY:
            checkpoint = super().load_checkpoint(path, weights_only)
        else:
            checkpoint = super().load_checkpoint(path)
        if self.lightning_module is not None and self.lightning_module.trainer.state.fn == TrainerFn.FITTING:
            resuming.take_own_positions(checkpoint, self.control, self._layout.placement)
        else:
            self.rescue.record_loading()
        return checkpoint

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self.run.claim()
        state = entries.without_aliases_of_grown(checkpoint["state_dict"], self.run.trainer.lightning_module)
        super().load_model_state_dict({**checkpoint, "state_dict": state}, strict)
        entries.restore_rounding(checkpoint, self.run.trainer.lightning_module)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.run.resume(checkpoint)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "last_run": None, "_control": None, "_watch": None, "_earlier_optimizers": ()}

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        description = "Shards embeddings over the ranks and shares them between models"
        strategy_registry.register(cls.strategy_name, cls, description=description, override=True)


SharedEmbeddingStrategy.register_strategies(pl.strategies.StrategyRegistry)
