"""One call of ``fit``, ``validate``, ``test`` or ``predict``, from its set-up to its end."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.embedding.discovery import Embedding, find_embeddings
from lightning_sharedemb.kernels import dispatch
from lightning_sharedemb.optim.gradients import RunGradients
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.optim.placed_hooks import PlacedHooks
from lightning_sharedemb.optim.state import load_state
from lightning_sharedemb.optim.step import Step
from lightning_sharedemb.ranks import interrupts
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.runs import meta
from lightning_sharedemb.runs.checks import check_agreement, gpu_bytes, parameter_facts
from lightning_sharedemb.runs.layout import Layout
from lightning_sharedemb.runs.tables import Tables, report
from lightning_sharedemb.sync import batchnorm
from lightning_sharedemb.sync.dense import DenseGradients
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport import fsdp
from lightning_sharedemb.transport.server import Server
from lightning_sharedemb.transport.transport import Transport

from .base import compat
from .base.framework import RunningStage, TrainerFn, pl
from .base.private import Patches
from .callbacks import pruning, reports
from .callbacks.averaging import Averaging
from .checkpoints import hyperparameters, resuming
from .checkpoints.progress import Progress
from .checkpoints.rescue import Rescue
from .checkpoints.state import share_paths
from .drivers import AutomaticDriver, Driver, ManualDriver, grad_scaler
from .joint.callbacks import ModelCallback
from .joint.routing import Router
from .joint.view import trainer_view
from .loaders import early_start
from .loaders.position import loader_states
from .loaders.routes import Loaders
from .loops.agreement import Agreement
from .loops.logs import Logs
from .loops.uneven import Uneven
from .models import replicas
from .models.model import Model, Models
from .optimizers import Optimizers

_CLEAN_UP_SECONDS = 4.0


class Run:
    """Puts the parts of a run together, and takes them apart again. Lightning calls the public methods in order."""

    def __init__(
        self,
        trainer: pl.Trainer,
        transport: Transport,
        models: Models,
        layout: Layout,
        earlier_optimizers: Sequence[ManagedOptimizer],
    ) -> None:
        self.trainer = trainer
        self.control = transport.control
        self.models = models
        self.loaders = Loaders(trainer, models)
        self.logs = Logs(trainer, models)
        self.agreement = Agreement(trainer, models, self.logs)
        self.uneven = Uneven(trainer, models, self.loaders, self.logs, lambda: self.claim().answer_max_norm())
        self.router = Router(self)
        self.progress = Progress(trainer)
        self.averaging = Averaging(trainer, models)
        self.dense = DenseGradients(transport, layout.gradient_sync)
        self.is_ready = False
        """Whether set-up is complete and the run has not ended."""
        self._placement = models.placement
        self._transport = transport
        self._layout = layout
        self._tables: Tables | None = None
        self._driver: Driver | None = None
        self._earlier_optimizers = earlier_optimizers
        self._has_fsdp = False
        self._evaluated = itertools.count()
        self._lost_on_meta: dict[str, Tensor] = {}
        self._until_release = Patches()
        self._until_end = Patches()

    @property
    def driver(self) -> Driver:
        if self._driver is None:
            raise RuntimeError("Backward and optimizer steps go through the strategy only during `trainer.fit`.")
        return self._driver

    @property
    def step(self) -> Step:
        return self.driver.step

    @property
    def optimizers(self) -> Sequence[ManagedOptimizer]:
        """Of this fit or the last one, whose optimizers a checkpoint still holds after a later validate or test."""
        return self._driver.optimizers.managed if self._driver else self._earlier_optimizers

    def begin(self) -> None:
        dispatch.chosen.cache_clear()
        trainer, patches = self.trainer, self._until_end
        patches.enter_context(self.control.activated())
        if self._placement.is_split:
            patches.enter_context(patched(self.control, share_models=self._share_models))
        for part in (self.loaders, self.agreement, self.logs, self.uneven):
            part.attach(patches)
        patches.wrap(trainer, compat.AFTER_EPOCH, self._end_epoch)
        for end in compat.EVALUATION_ENDS:
            patches.wrap(trainer, end, self._end_evaluation)
        patches.wrap(trainer, "save_checkpoint", self._save_checkpoint)
        self.progress.attach(patches)
        self.averaging.attach(patches, self._materialize)
        pruning.reset_alike(trainer, patches)
        if not self.models.lone:
            for model in self.models:
                patches.enter_context(self._own_trainer(model))

    def claim(self) -> Tables:
        """Take over the tables, before weights are restored. It allocates only what is on meta, and acts once."""
        if self._tables is None:
            self._admit_fsdp()
            self._materialize()
            embeddings = self._find_embeddings()
            self._tables = Tables([*embeddings, *self.averaging.copies_of(embeddings)], self._transport)
            check_agreement(self.control, parameter_facts(self.trainer.lightning_module) + self._tables.facts())
            self._until_release.enter_context(self._tables.claimed())
            for model in self.models:
                hyperparameters.leave_out_tables(model.module)
        return self._tables

    def set_up(self) -> None:
        tables, root = self.claim(), self.trainer.lightning_module
        tables.end_restoring()
        self.progress.resumed_path = self.trainer.ckpt_path
        self.trainer.precision_plugin.convert_module(root)
        self._move_to_device()
        self._until_release.enter_context(fsdp.meeting_first(root, self.control))
        replicas.equalize_weights(self.models, tables.by_weight)
        self._synchronize_layers()
        optimizers = None
        if self.trainer.state.fn == TrainerFn.FITTING:
            if self.trainer.ckpt_path:
                early_start.prevent(self.trainer, self._until_end)
            self._refuse_placed_averaging(tables)
            self._track_dense_parameters(tables)
            optimizers = Optimizers(self.trainer, self.models, tables, self.dense)
            optimizers.configure()
        updates = optimizers.updates() if optimizers else {}
        plan = tables.plan(self._placement, updates, self._gpu_bytes(tables.by_weight))
        is_estimate = self._layout.device_memory is None
        report(plan)
        tables.allocate(plan, self._is_training, not root.automatic_optimization, is_estimate)
        reports.attach(self.trainer, tables.by_weight, self._until_release)
        self.trainer.strategy.setup_precision_plugin()  # which makes Lightning wrap the optimizers anew
        if optimizers:
            optimizers.place_state()
            self._start_driver(tables, optimizers)
            if self._placement.is_split and root.automatic_optimization:
                callbacks = [each for each in compat.callbacks(self.trainer) if not isinstance(each, ModelCallback)]
                self.logs.share_within_steps(self._until_release, callbacks)
        else:
            for step in ("validation_step", "test_step", "predict_step"):
                self._until_release.wrap(self.trainer.strategy, step, self._evaluate)
        if self.control.agree(Point.SET_UP, bool(self._lost_on_meta) and not self.trainer.ckpt_path)[0]:
            lost = meta.LostWrites(self._lost_on_meta)
            self._until_release.wrap(self.trainer, compat.RUN_STAGE, partial(self._require_writes, lost))
        self.is_ready = True

    def resume(self, checkpoint: Mapping[str, Any]) -> None:
        """Restore the optimizers, once Lightning has restored the weights, callbacks and loops."""
        trainer = self.trainer
        self.driver.follow_changes(trainer.optimizers[0])
        self.progress.resume(loader_states(checkpoint))
        if trainer.ckpt_path == self.progress.resumed_path:
            resuming.check(checkpoint, trainer, self.models, self.optimizers, self.averaging, self._layout.placement)
        for managed, state in zip(self.optimizers, checkpoint["optimizer_states"]):
            load_state(managed, state, self.control.rank, self.dense.is_held_here)

    def raise_device_errors(self) -> None:
        """Raise what a GPU has found since it was last asked."""
        if self._tables:
            self._tables.errors.stop_postponing()

    def synchronize_state(self) -> None:
        """Make what every rank holds the state that a checkpoint saves."""
        if not self.is_ready or self._tables is None:
            return
        self.raise_device_errors()
        self._tables.flush()
        self._tables.apply_max_norm(Point.STATE)
        self.dense.equalize_renormalized()
        if self._placement.is_split:
            replicas.equalize_weights(self.models, self._tables.by_weight)
            replicas.copy_extra_state(self.models)
        else:
            replicas.equalize_buffers(self.models)

    def _share_models(self, where: Where) -> None:
        self.control.barrier(where)
        self.synchronize_state()

    def record_failure(self, rescue: Rescue) -> None:
        with interrupts.held():
            rescue.record_failure(self.progress, self._holds_half_a_step())
        if self._driver is not None:
            self.step.end()

    def stop(self, failed: bool) -> None:
        """End the training, before Lightning moves the models to the CPU."""
        if self.is_ready and not failed:
            self.synchronize_state()
            share_paths(self.trainer, self.control)
        if self._tables:
            with suppress(Exception):  # which only a run that has failed can have left
                self.raise_device_errors()
            self._tables.close()

    def release(self, failed: bool) -> None:
        """Give the models back. After a failure, tables are gathered only if every rank turns up."""
        self.is_ready = False
        self._until_release.close()
        self._earlier_optimizers = self.optimizers
        self._driver = None
        tables, self._tables = self._tables, None
        if not failed:
            if tables:
                tables.hand_back()
            if self.control.size > 1:
                self.control.serve_from_now_on(Server.of(self.control))
            return
        with suppress(Exception):
            with self.control.impatient(_CLEAN_UP_SECONDS):
                self.control.barrier(Point.CLEAN_UP)
            # A late rank passes that meeting on our old message. It learns here that we have stopped waiting.
            own = len(tables.still_sharded()) if tables else 0, self.averaging.is_unfinished
            counts, unfinished = zip(*self.control.gather(Point.RETURN, own))
            if tables and len(set(counts)) == 1:
                if not any(unfinished):
                    self.averaging.swap_back()
                tables.hand_back()

    def end(self) -> None:
        self._until_end.close()
        self._transport.close()
        buffers.release()

    def _holds_half_a_step(self) -> bool:
        """After a failure: whether some of this rank's weights, schedulers and averages have moved without the rest."""
        if not self.progress.has_stepped:
            return self.averaging.is_unfinished
        with suppress(Exception):  # The run has its error already.
            self.raise_device_errors()
        if self._tables and self._tables.errors.has_skipped_a_step:
            return True
        position, _ = self.progress.whole()
        if self._driver and (self.step.is_unfinished or (self._driver.awaits_metric and not position.in_epoch)):
            return True
        return self.averaging.is_unfinished or self.averaging.is_behind(position)

    @never_compiled
    def _save_checkpoint(
        self, original: Callable[..., None], filepath: Any, weights_only: bool | None = None, *args: Any, **kwargs: Any
    ) -> None:
        """During a validation, the weights alone are the average. A file to resume from has each in its place."""
        swaps = not (weights_only or self.trainer.interrupted)
        with self.control.together(), self.averaging.swapped_back() if swaps else nullcontext():
            original(filepath, weights_only, *args, **kwargs)

    def _admit_fsdp(self) -> None:
        root = self.trainer.lightning_module
        if self._layout.placement is not None and fsdp.is_in(root):
            raise ValueError("FSDP needs every rank for every model. Leave out `placement`, or `fully_shard`.")
        for callback, module in self.averaging.callbacks.items():
            if fsdp.is_in(module):
                raise ValueError(f"{type(callback).__name__} cannot average layers that are under FSDP. Remove it.")
        fsdp.reshard(root)
        fsdp.check(root, self.control)
        self._until_release.enter_context(fsdp.loading(root))
        self._has_fsdp = fsdp.is_in(root)

    def _reshard(self) -> None:
        """The whole copies that a forward pass leaves would miss a step, and a write to them would be lost."""
        if self._has_fsdp:
            fsdp.reshard(self.trainer.lightning_module)

    def _find_embeddings(self) -> list[Embedding]:
        return find_embeddings({model.name: model.module for model in self.models}, self._layout.shard, self.control)

    def _materialize(self) -> None:
        root = self.trainer.lightning_module
        if self.control.agree(Point.SET_UP, meta.has_meta_tensors(root))[0]:
            check_agreement(self.control, parameter_facts(self.trainer.lightning_module))
            self._lost_on_meta |= meta.materialize(root, self._find_embeddings(), self._transport, self._gpu_bytes({}))

    def _require_writes(self, lost: meta.LostWrites, run_stage: Callable[[], Any]) -> Any:
        lost.check(self.control, "in on_fit_start")
        return run_stage()

    def _gpu_bytes(self, tables: Mapping[Tensor, Table]) -> int | None:
        is_fit = self.trainer.state.fn == TrainerFn.FITTING
        trained = self.trainer.lightning_module.parameters() if is_fit else ()
        return gpu_bytes(self._transport, self._layout.device_memory, tables, trained)

    def _count_step(self) -> None:
        self._reshard()
        self.progress.record_step()
        self.claim().note_step(self.trainer.global_step)

    def _evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.claim().note_step(next(self._evaluated))
        return original(*args, **kwargs)

    def _end_epoch(self, original: Callable[[], None]) -> None:
        self.raise_device_errors()
        original()

    def _end_evaluation(self, original: Callable[[], Any]) -> Any:
        self.claim().apply_max_norm(Point.EVALUATION_END)
        self._reshard()
        return original()

    def _own_trainer(self, model: Model) -> AbstractContextManager[None]:
        return compat.trainer_of.patched(model.module, trainer_view(self.trainer, model, self.loaders))

    def _is_training(self) -> bool:
        return self.trainer.state.stage is RunningStage.TRAINING

    def _move_to_device(self) -> None:
        """Models that run elsewhere stay on the CPU."""
        modules = [self.trainer.lightning_module]
        if self._placement.is_split:
            modules = [model.module for model in self.models if model.runs_here]
        for module in modules:
            module.to(self._transport.device)

    def _refuse_placed_averaging(self, tables: Tables) -> None:
        for callback in self.averaging.callbacks:
            if tables.sharded and self._placement.is_split:
                raise ValueError(
                    f"{type(callback).__name__} averages every weight on every rank, and under `placement` a rank has"
                    " only some of them up to date. Remove it, or run every model on every rank."
                )

    def _synchronize_layers(self) -> None:
        root, plugin = self.trainer.lightning_module, compat.layer_sync(self.trainer.strategy)
        if type(plugin) is pl.plugins.TorchSyncBatchNorm:
            self._until_release.enter_context(batchnorm.synchronized(root, self.control))
        elif plugin is not None and self.trainer.state.fn == TrainerFn.FITTING:
            plugin.apply(root)
            self._until_release.callback(plugin.revert, root)

    def _track_dense_parameters(self, tables: Tables) -> None:
        self._until_release.callback(self.dense.release)
        for parameter, models in self.models.users_of_parameters().items():
            if parameter not in tables.by_weight:
                self.dense.track(parameter, [model.ranks for model in models])
        self.control.create_process_groups(self.dense.holders.values())
        tables.track_max_norm(self.dense)

    def _start_driver(self, tables: Tables, optimizers: Optimizers) -> None:
        trainer = self.trainer
        gradients = RunGradients(tables.groups, self._transport, tables.errors)
        has_scaler = grad_scaler(trainer) is not None
        is_automatic = trainer.lightning_module.automatic_optimization
        hooks = self._placed_hooks(tables)
        step = Step(
            self._transport,
            gradients,
            self.dense,
            tables.errors,
            self._count_step,
            hooks,
            has_scaler,
            is_automatic,
        )
        kind = AutomaticDriver if is_automatic else ManualDriver
        self._driver = kind(trainer, self.models, self.agreement, optimizers, step, bool(self.averaging.callbacks))
        self._driver.attach(self._until_release)
        if self.models.lone and optimizers.of_tables:  # it must not see the tables' optimizers
            self._until_release.enter_context(self._own_trainer(self.models.lone))

    def _placed_hooks(self, tables: Tables) -> PlacedHooks | None:
        if not self._placement.is_split:
            return None
        shared = list(tables.by_weight)
        for parameter, models in self.models.users_of_parameters().items():
            if parameter not in tables.by_weight and len({model.ranks for model in models}) > 1:
                shared.append(parameter)
        names: dict[Tensor, str] = {each: name for name, each in self.trainer.lightning_module.named_parameters()}
        layers = {number: names[each] for number, each in enumerate(shared) if each not in tables.by_weight}
        return PlacedHooks(self.control, [each if self.dense.is_held_here(each) else None for each in shared], layers)
