"""All that a launched Fabric does, until the next run in its process."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_sharedemb.base import buffers
from lightning_sharedemb.embedding.discovery import find_embeddings
from lightning_sharedemb.kernels import dispatch
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Placement
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.runs import children, leaving, meta
from lightning_sharedemb.runs.checks import check_agreement, gpu_bytes, parameter_facts
from lightning_sharedemb.runs.layout import Layout
from lightning_sharedemb.runs.optimizers import RunOptimizers
from lightning_sharedemb.runs.plan import Plan
from lightning_sharedemb.runs.tables import Tables, report
from lightning_sharedemb.sync import batchnorm
from lightning_sharedemb.sync.buffers import common_buffers
from lightning_sharedemb.sync.dense import DenseGradients
from lightning_sharedemb.sync.values import equalize
from lightning_sharedemb.transport import fsdp
from lightning_sharedemb.transport.transport import Transport
from lightning_sharedemb.weight.weight import TableWeight

from ..trainer.base.compat import move_optimizer
from .driver import LoopDriver
from .models import Registry, named
from .termination import Termination

EQUAL_SHARES = "Give all ranks the same number of batches, such as with drop_last=True."


class LoopRun:
    """Each ``setup`` plans the run anew for all models and optimizers so far. Rows that are sharded stay in place."""

    def __init__(self, transport: Transport, layout: Layout, scaler: torch.GradScaler | None) -> None:
        self.control = transport.control
        self.termination = Termination(self.control)
        self.models: dict[str, nn.Module] = {}
        self.last_driver: LoopDriver | None = None
        self.passes = 0
        """The calls of backward, clipping and a step so far, by which a loader knows that it is being trained on."""
        self.ended: set[object] = set()
        """The loaders that are giving this rank batches of no samples, because others still have some."""
        self.has_had_no_batch = False
        self.count_loader = itertools.count(1).__next__
        self._fed: WeakSet[Any] = WeakSet()
        """The loaders that have given it samples since the last backward pass."""
        self._transport, self._layout, self._scaler = transport, layout, scaler
        self._is_spawned = layout.start_method in ("spawn", "forkserver")
        self._registry = Registry(self.control, layout.shard)
        self._until_next_set_up = ExitStack()
        self._unreported: Plan | None = None
        self._lost = meta.LostWrites({})

    @property
    def driver(self) -> LoopDriver:
        if self.last_driver is None:
            raise RuntimeError("No model is set up, or the last set-up has failed. Pass each model to `fabric.setup`.")
        return self.last_driver

    def begin(self, stack: ExitStack) -> None:
        """The run lasts until ``stack`` is closed. Its tables then stay sharded."""
        dispatch.chosen.cache_clear()
        stack.callback(buffers.release)
        stack.callback(self._transport.close)
        stack.enter_context(self.control.activated())
        stack.enter_context(self.termination.handled())
        stack.callback(self._release)
        leaving.linger_at_exit(self.control, always=True)

    @contextmanager
    def calling(self, needs_others: bool = True) -> Iterator[None]:
        """Around each call that the loop makes. An error in it is one on every rank.

        If it ``needs_others``, the death of one ends it. Otherwise they may have come to the end of the script.
        """
        with self.control.waiting.watch.exposed() if needs_others else nullcontext(), self.control.together():
            try:
                yield
            except Exception as error:
                if self.ended and "relayed" not in vars(error):
                    error.add_note(f"This rank has run out of batches, and got one of no samples. {EQUAL_SHARES}")
                raise

    def note_batch(self, loader: object, number: int, epoch: int | None) -> None:
        self.termination.check()
        self._fed.add(loader)
        if self.last_driver is not None and number and epoch is not None:
            self.last_driver.epochs[number] = epoch

    def backward(self, loss: Tensor, run_backward: Callable[[], None], is_plain: bool) -> None:
        """A rank that has no batch counts as a loss of zero, whatever the loop has made of its batch of no samples."""
        driver, others, self._fed = self.before_training(), set(self._fed) - self.ended, WeakSet()
        if self.ended and others:
            raise RuntimeError(f"On rank {self.control.rank}, only some of a step's loaders have ended. {EQUAL_SHARES}")
        if self.ended:
            loss.data.nan_to_num_(0)
        driver.backward((lambda: None) if self.ended else run_backward, is_plain)

    def check_reduced(self, value: object) -> None:
        if self.has_had_no_batch and isinstance(value, Tensor) and value.isnan().any():
            raise RuntimeError(
                f"Rank {self.control.rank} passes NaN to the others, as a mean over a batch of no samples is. Read the"
                " loss after `fabric.backward`, which sets it to zero there. Or leave such batches out of your sums."
            )

    def before_use(self) -> None:
        """The loop has set up all that it needs so far, and begins to compute."""
        if self._unreported is not None:
            self._lost.check(Control(), "after `fabric.setup`")
            report(self._unreported)
            self._unreported = None

    def before_training(self) -> LoopDriver:
        self.before_use()
        self.passes += 1
        for entry in self._registry.unmatched:
            raise ValueError(f"shard names {entry!r}, which matches no embedding. Give paths within a model.")
        for model in self.models.values():
            self.driver.tables.check_weights(model)
        return self.driver

    def set_up(self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], moves: bool) -> None:
        """Every rank calls it. If it ``moves`` the models to the device, their tables are claimed first."""
        with self.calling():
            if self.last_driver is not None:  # for what has accumulated under `no_backward_sync`
                self.control.barrier(Point.SET_UP)
                self.last_driver.exchange([])
                self.synchronize_state()
            gradients, lost = self._release(), self._lost.unwritten()
            if self._is_spawned:  # They may have come in any of its function's arguments.
                children.unshare(nn.ModuleList(models), self.control.size, optimizers)
            old_models, old_optimizers = self._registry.kept()
            self.models = named([*old_models, *models])
            try:
                self._start(list(dict.fromkeys([*old_optimizers, *optimizers])), models if moves else (), lost)
            except BaseException:
                self._release()
                raise
            self._registry.add(models, optimizers)
            for weight, table in self.driver.tables.by_weight.items():
                if weight in gradients and table.gradient:
                    table.gradient.continue_from(table.number, gradients[weight])

    def synchronize_state(self) -> None:
        """Make what rank 0 holds the state that a checkpoint saves."""
        if (driver := self.last_driver) is not None:
            driver.tables.flush()
            driver.tables.apply_max_norm(Point.STATE)
            driver.dense.equalize_renormalized()
            driver.buffers.equalize(self.control)

    def _start(self, optimizers: list[Optimizer], to_move: Sequence[nn.Module], lost: dict[str, Tensor]) -> None:
        control, transport, stack = self.control, self._transport, self._until_next_set_up
        root = self.models[""] if "" in self.models else nn.ModuleDict(self.models)
        find = partial(find_embeddings, self.models, self._registry.paths_to_shard(self.models), control)
        room = partial(gpu_bytes, transport, self._layout.device_memory)
        fsdp.reshard(root)
        fsdp.check(root, control)
        check_agreement(control, [*parameter_facts(root), *[f"a {type(each).__name__}" for each in optimizers]])
        if control.agree(Point.SET_UP, meta.has_meta_tensors(root))[0]:
            lost |= meta.materialize(root, find(), transport, room({}, root.parameters()))
        tables = Tables(find(), transport)
        check_agreement(control, tables.facts())
        _refuse_own_optimizers(tables)
        stack.enter_context(tables.claimed())
        tables.end_restoring()
        tables.errors.on_error = control.waiting.report
        for model in to_move:
            model.to(transport.device)
        parameters = [parameter for parameter in root.parameters() if parameter not in tables.by_weight]
        own_buffers = common_buffers(control, root, control.everyone, sparse=True)
        equalize(control, Point.WEIGHTS, [*parameters, *own_buffers], 0, control.everyone)
        stack.enter_context(fsdp.loading(root))
        stack.enter_context(fsdp.meeting_first(root, control))
        if any(isinstance(module, nn.SyncBatchNorm) for module in root.modules()):
            stack.enter_context(batchnorm.synchronized(root, control))
        dense = DenseGradients(transport, self._layout.gradient_sync)
        stack.callback(dense.release)
        for parameter in parameters:
            dense.track(parameter, [control.everyone])
        tables.track_max_norm(dense)
        managed = RunOptimizers(tables, dense, move_optimizer)
        # They count as those of one model, so each steps all that it holds, as in one process.
        managed.managed = [
            ManagedOptimizer(each, "", control.everyone) for each in optimizers if _is_ready(each, tables)
        ]
        managed.assign({parameter: name for name, parameter in root.named_parameters()}, {})
        placement = Placement.check(None, list(self.models), control.size)
        plan = tables.plan(placement, managed.updates(), room(tables.by_weight, root.parameters()))
        tables.allocate(plan, lambda: True, manual=False, is_estimate=self._layout.device_memory is None)
        managed.place_state()
        self.last_driver = LoopDriver(list(self.models.values()), tables, dense, managed, self._scaler, self.calling)
        self.last_driver.attach(stack)
        self._unreported, self._lost = plan, meta.LostWrites(lost)

    def _release(self) -> WeakIdKeyDictionary:
        """Let go of the models. Returns this rank's part of the gradient of each table that has one, by its weight."""
        driver, self.last_driver, self.models = self.last_driver, None, {}
        gradients = WeakIdKeyDictionary()
        for weight, table in driver.tables.by_weight.items() if driver else ():
            if table.gradient and table.has_gradient:
                gradients[weight] = table.gradient.of(table.number)
        self._until_next_set_up.close()
        return gradients


def _is_ready(optimizer: Optimizer, tables: Tables) -> bool:
    """It is not while it holds a table, or a parameter on ``meta``, of a model that the run lacks."""
    others = [each for group in optimizer.param_groups for each in group["params"] if each not in tables.by_weight]
    return not any(isinstance(parameter, TableWeight) or parameter.is_meta for parameter in others)


def _refuse_own_optimizers(tables: Tables) -> None:
    for embedding in tables.sharded:
        if embedding.make_optimizer and embedding.weight.requires_grad:
            raise ValueError(
                f"'{embedding.name}' has its own `optimizer=`, which only a Trainer steps. Under Fabric, leave that"
                " out, build an optimizer of `table.parameters()`, set it up, and step it in your loop."
            )
