"""Connect Lightning's backward, clipping, optimizer step and schedulers to the exchange and the stepper."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed.placement import union
from lightning_sharedemb.embedding.discovery import Embedding
from lightning_sharedemb.joint import compat
from lightning_sharedemb.joint.model import Member, prefixed
from lightning_sharedemb.optim.exchange import Exchange
from lightning_sharedemb.optim.ownership import Owner, assign
from lightning_sharedemb.optim.probe import state_per_row
from lightning_sharedemb.optim.step import AllOptimizers, Stepper
from lightning_sharedemb.optim.updates import localize
from lightning_sharedemb.patching import patched
from lightning_sharedemb.sync.values import equalize


class Optimization:
    """``trainer.optimizers`` holds the users' own objects: each model's in turn, then those of tables."""

    def __init__(
        self, trainer: pl.Trainer, members: Sequence[Member], sharded: Sequence[Embedding], exchange: Exchange
    ) -> None:
        self.exchange = exchange
        self.owners: list[Owner] = []
        self.state_per_row: dict[Tensor, int] = {}
        self.blocked = False
        """Whether gradients are accumulating, so that backward makes no exchange."""
        self.stepper = Stepper(exchange, (), self._before_direct_step)
        self._trainer = trainer
        self._members = {member.name: member for member in members}
        self._joint = "" not in self._members
        self._manual = not trainer.lightning_module.automatic_optimization
        self._sharded = {embedding.weight: embedding for embedding in sharded}
        self._table_schedulers: list[LRSchedulerConfig] = []
        self._parameter_count = 0
        self._steps = ExitStack()
        self._loss: Any = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        trainer, precision = self._trainer, self._trainer.precision_plugin
        clipping = {
            "clip_grad_by_norm": partial(self._clip, precision.clip_grad_by_norm, False),
            "clip_grad_by_value": partial(self._clip, precision.clip_grad_by_value, True),
        }
        with (
            self._steps,
            patched(precision, **clipping),
            compat.STEP_SCHEDULERS.wrapped(trainer, self._schedule),
            compat.BEFORE_STEP.wrapped(trainer, self._before_step),
        ):
            yield

    def configure(self) -> None:
        """Build every optimizer on every rank, so that schedulers run everywhere. State stays with a model's ranks."""
        strategy, everyone = self._trainer.strategy, self.exchange.world.everyone
        self.owners, self._table_schedulers = [], []
        for member in self._members.values():
            member.optimizers, member.schedulers = compat.model_optimizers(member.module)
            self.owners += [Owner(optimizer, member.name, member.ranks) for optimizer in member.optimizers]
            own = member.module.trainer.strategy
            member.lightning_optimizers = [compat.lightning_optimizer(each, own) for each in member.optimizers]
            for config in member.schedulers if self._joint else ():
                config.monitor = config.monitor and prefixed(config.monitor, member.name, self._members)
                config.name = config.name and f"{member.name}/{config.name}"
        for weight, embedding in self._sharded.items():
            if callable(embedding.make_optimizer):
                optimizers, schedulers = compat.parse_optimizers(embedding.make_optimizer([weight]))
                owner = Owner(optimizers[0], None, everyone)
                if len(optimizers) != 1 or [id(held) for held in owner.parameters()] != [id(weight)]:
                    raise ValueError(
                        f"optimizer= of '{embedding.name}' must return one optimizer, of its argument alone."
                    )
                self.owners.append(owner)
                self._table_schedulers += schedulers
        strategy.optimizers = [owner.optimizer for owner in self.owners]
        strategy.lr_scheduler_configs = [
            c for m in self._members.values() for c in m.schedulers
        ] + self._table_schedulers
        self._assign()

    def place_state(self) -> None:
        """Once shards exist: keep on this rank only the optimizer state that it steps, on the right device."""
        strategy, gradients = self._trainer.strategy, self.exchange.gradients
        for owner in self.owners:
            state = owner.optimizer.state
            tables = [(c.parameter, c.table, state.pop(c.parameter, {})) for c in owner.charges if c.table]
            for parameter in owner.parameters():
                if not self.holds(parameter):
                    state.pop(parameter, None)
            compat.optimizer_to_device(owner.optimizer, strategy.root_device)
            for weight, table, table_state in tables:
                gradients[table.key].held_back = self._manual and owner.model is None
                if table_state:
                    localize(table_state, table)
                    state[weight] = table_state

    def holds(self, parameter: Tensor) -> bool:
        world = self.exchange.world
        return world.rank in self.exchange.dense.groups.get(parameter, world.everyone)

    def training_step(self, step: Callable[[], Any]) -> Any:
        self.exchange.done = False
        if self.exchange.following:
            self.exchange.following.freezing()
        output = step()
        if self._manual:
            self.stepper.step_held_back()
        elif output is not None and not self._joint:
            self.exchange.had_loss.add("")
        return output

    def backward(self, run_backward: Callable[[], None]) -> None:
        if self._manual and self.exchange.scaler:  # the scale may change before these tables are stepped
            for gradient in self.exchange.gradients.values():
                gradient.scale = 1 / self.exchange.scaler.get_scale() if gradient.held_back else 1.0
        run_backward()
        if not self.blocked:
            self.exchange()

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        if self.stepper.collecting:  # a model's optimizer_step hook, inside the step of all
            return optimizer.step(closure, **kwargs)
        self.follow_changes(optimizer)
        trainer = self._trainer
        if self._together:
            optimizer = AllOptimizers(self.stepper, self._step_model, trainer.strategy.root_device)
        with patched(self.stepper, prepared=True):
            evaluate = partial(self._evaluate, closure, isinstance(optimizer, LBFGS))
            result = trainer.precision_plugin.optimizer_step(optimizer, trainer.lightning_module, evaluate, **kwargs)
        if not self._manual:
            self.stepper.end_step()
        return result

    @property
    def _together(self) -> bool:
        return not self._manual and (self._joint or len(self.owners) > 1)

    def _evaluate(self, closure: Callable[[], Any], reads_loss: bool) -> Any:
        """Run the closure. Afterwards all ranks have the same gradients, and agree on whether there is a loss."""
        exchange, device = self.exchange, self._trainer.strategy.root_device
        loss = closure()
        if self._manual or not exchange.done:
            exchange()
        if not self._manual and not exchange.had_loss:
            return None
        if loss is None and not self._manual:
            loss = torch.zeros((), device=device)
        if exchange.scaler:  # it starts lazily, and this rank may have had no loss
            exchange.scaler.scale(torch.zeros((), device=device))
        self._loss = self._trainer.strategy.reduce(loss.detach().clone()) if reads_loss and loss is not None else loss
        return self._loss

    def _before_step(self, original: Callable[..., None], module: pl.LightningModule, optimizer: Optimizer) -> None:
        """Run the hooks and the clipping. Those of a lone model get its own optimizer, whatever tables have."""
        if self.exchange.following:
            self.exchange.agree_on_norms()
        if self._joint or not isinstance(optimizer, AllOptimizers):
            return original(module, optimizer)
        first, *tables = self.owners
        original(module, first.optimizer)
        for owner in tables:
            self.clip_as_trainer_says(owner)

    def clip_as_trainer_says(self, owner: Owner) -> None:
        if limit := self._trainer.gradient_clip_val:
            self.stepper.clip(owner, limit, self._trainer.gradient_clip_algorithm == "value")

    def _step_model(self, owner: Owner) -> None:
        if not self._joint:
            owner.optimizer.step()
            return
        member, loop = self._members[str(owner.model)], self._trainer.fit_loop
        arguments = self._trainer.current_epoch, loop.batch_idx, member.lightning_optimizers[0]
        member.call("optimizer_step", *arguments, lambda: self._loss)

    def _before_direct_step(self) -> None:
        if self._manual or not self.exchange.done:
            self.exchange()

    def follow_changes(self, optimizer: Optimizer) -> None:
        """Callbacks may add parameter groups, or replace a lone model's optimizers, during a run."""
        if optimizer not in self.stepper.owners:
            if self._joint:
                raise RuntimeError("The optimizers of a JointModule cannot be replaced in a run. Change them in place.")
            member, own = self._members[""], [owner for owner in self.owners if owner.model is None]
            member.optimizers = [o for o in self._trainer.optimizers if all(o is not owner.optimizer for owner in own)]
            self.owners = [Owner(each, "", member.ranks) for each in member.optimizers] + own
        elif self._count_parameters() == self._parameter_count:
            return
        self._assign()
        self.place_state()

    def _count_parameters(self) -> int:
        return sum(len(group["params"]) for owner in self.owners for group in owner.optimizer.param_groups)

    def _assign(self) -> None:
        world, dense, tables = self.exchange.world, self.exchange.dense, self.exchange.tables
        names: dict[Tensor, str] = {p: name for name, p in self._trainer.lightning_module.named_parameters()}
        users: dict[Tensor, list[Member]] = {}
        for member in self._members.values():
            for parameter in member.module.parameters():
                users.setdefault(parameter, []).append(member)
        shared = {parameter for parameter, members in users.items() if len(members) > 1}
        assign(self.owners, tables, names, shared)
        for owner in self.owners:
            late = [p for p in owner.parameters() if p not in tables and p not in dense.groups]
            dense.groups.update({p: union(m.ranks for m in users[p]) if p in users else owner.ranks for p in late})
            if late and world.rank in owner.ranks:
                equalize(world, "the copying of new parameters", late, owner.ranks[0], owner.ranks)
            self._check(owner, names, shared)
            if owner.charges or self._together:
                torch_compat.leave_unscaling_to_scaler(owner.optimizer)
        self._parameter_count = self._count_parameters()
        self._steps.close()
        self.stepper = Stepper(self.exchange, self.owners, self._before_direct_step)
        self._steps.enter_context(self.stepper.attached())

    def _check(self, owner: Owner, names: Mapping[Tensor, str], shared: set[Tensor]) -> None:
        for charge in owner.charges:
            if self._manual and owner.model is not None and charge.parameter in shared:
                raise ValueError(
                    f"Under manual optimization no model can step '{names[charge.parameter]}', which several share."
                    " Make it a SharedEmbedding with its own `optimizer=`, or use automatic optimization."
                )
            if embedding := self._sharded.get(charge.parameter):
                about = embedding.name, embedding.weight.shape[1], embedding.sparse, embedding.plain
                self.state_per_row[charge.parameter] = state_per_row(owner.optimizer, owner.settings(charge), *about)
        closure = inspect.signature(type(owner.optimizer).step).parameters.get("closure")
        if self._together and closure is not None and closure.default is closure.empty:
            raise ValueError(
                f"{type(owner.optimizer).__name__} evaluates the loss repeatedly, and a step of several optimizers"
                " evaluates it once. Use an optimizer that needs no closure."
            )

    def _clip(self, original: Callable[..., None], by_value: bool, optimizer: Any, limit: float) -> None:
        owner = self.stepper.owners.get(getattr(optimizer, "optimizer", optimizer))
        if owner and (owner.charges or any(p.grad is not None and p.grad.is_sparse for p in owner.parameters())):
            self.stepper.clip(owner, limit, by_value)
        elif any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
            original(optimizer, limit)  # which fails by value when no rank had a loss

    def _schedule(self, original: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        """A scheduler that counts steps skips those that its optimizer sat out."""
        strategy, stepped = self._trainer.strategy, {owner.optimizer for owner in self.stepper.stepped}
        followed = strategy.lr_scheduler_configs if self._joint else self._table_schedulers
        if not followed:
            return original(interval=interval, update_plateau_schedulers=update_plateau_schedulers)
        idle = {id(c) for c in followed if c.interval == "step" and c.scheduler.optimizer not in stepped}
        configs = self._table_schedulers if self._manual else strategy.lr_scheduler_configs
        due = [own for config in configs if id(config) not in idle and (own := self._in_own_steps(config))]
        with compat.stepping_schedulers(self._trainer), patched(strategy, lr_scheduler_configs=due):
            original(interval=interval, update_plateau_schedulers=update_plateau_schedulers)
        if interval == "step" and update_plateau_schedulers:  # the last call of a batch
            self.stepper.stepped = set()

    def _in_own_steps(self, config: LRSchedulerConfig) -> LRSchedulerConfig | None:
        """With turns, Lightning's count of batches says nothing about a scheduler's ``frequency``."""
        member = self._members.get(str(self.stepper.owners[config.scheduler.optimizer].model))
        if member is None or not member.turns or config.interval != "step":
            return config
        return None if member.own_steps(self._trainer.global_step) % config.frequency else replace(config, frequency=1)
