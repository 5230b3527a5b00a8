"""One call of ``fit``, ``validate``, ``test`` or ``predict``, from its set-up to its end."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed.placement import Group, union
from lightning_sharedemb.distributed.transport import Transport
from lightning_sharedemb.embedding.convert import claimed, hand_back
from lightning_sharedemb.embedding.discovery import Embedding, find_embeddings
from lightning_sharedemb.embedding.gradient import Gradient
from lightning_sharedemb.embedding.module import SharedEmbedding
from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.embedding.weight import TableWeight
from lightning_sharedemb.joint import compat
from lightning_sharedemb.joint.loaders import Data
from lightning_sharedemb.joint.logs import Logs
from lightning_sharedemb.joint.model import Member, trainer_view
from lightning_sharedemb.kernels import buffers, dispatch
from lightning_sharedemb.optim.exchange import Exchange
from lightning_sharedemb.optim.ownership import Owner
from lightning_sharedemb.optim.placed_hooks import PlacedHooks
from lightning_sharedemb.patching import patched
from lightning_sharedemb.strategy import summary
from lightning_sharedemb.strategy.loops import Loops
from lightning_sharedemb.strategy.optimization import Optimization
from lightning_sharedemb.sync import batchnorm
from lightning_sharedemb.sync.dense import DenseGradients, GradientSync
from lightning_sharedemb.sync.renorm import Renormalizer
from lightning_sharedemb.sync.values import common_buffers, equalize

_CLEAN_UP_SECONDS = 4.0


class Run:
    def __init__(
        self,
        trainer: pl.Trainer,
        transport: Transport,
        models: Mapping[str, pl.LightningModule],
        groups: Mapping[str, Group],
        shard: Sequence[str] | None,
        gradient_sync: GradientSync | None,
    ) -> None:
        self.trainer = trainer
        self.world = world = transport.world
        turns = getattr(trainer.lightning_module, "turns", None) if len(models) > 1 else None
        self.members = [Member(name, model, groups[name], world, turns) for name, model in models.items()]
        self.placed = any(member.ranks != world.everyone for member in self.members)
        self.data = Data(trainer, world, self.members)
        self.loops = Loops(trainer, world, self.members)
        self.logs = Logs(trainer, world, self.members)
        self.tables: dict[Tensor, Table] = {}
        self.optimization: Optimization | None = None
        self.past_owners: Mapping[Optimizer, Owner] = {}
        self.ready = False
        """Whether set-up is complete and the run has not ended."""
        self._transport = transport
        self._shard = shard
        self._dense = DenseGradients(transport, gradient_sync)
        self._embeddings: list[Embedding] | None = None
        self._training = ExitStack()
        self._hooks = ExitStack()

    @property
    def training(self) -> Optimization:
        if self.optimization is None:
            raise RuntimeError("Backward and optimizer steps go through the strategy only during `trainer.fit`.")
        return self.optimization

    @property
    def owners(self) -> Mapping[Optimizer, Owner]:
        """Of this fit or the last one, whose optimizers a checkpoint still holds after a later validate or test."""
        return self.optimization.stepper.owners if self.optimization else self.past_owners

    def begin(self) -> None:
        dispatch.chosen.cache_clear()
        self._hooks.enter_context(patched(type(self.world), active=self.world))
        self._hooks.enter_context(patched(self.world, running=self.world.everyone))
        for part in (self.data, self.loops, self.logs):
            self._hooks.enter_context(part.attached())
        for member in self.members:
            if member.name:
                self._hooks.enter_context(compat.with_trainer(member.module, trainer_view(self.trainer, member)))

    def claim(self) -> None:
        """Take over the tables, before weights are restored. It allocates nothing, and acts once."""
        if self._embeddings is not None:
            return
        self._embeddings = find_embeddings({member.name: member.module for member in self.members}, self._shard)
        summary.check_agreement(self.world, self._facts())
        for key, embedding in enumerate(self._sharded):
            self._training.enter_context(claimed(embedding, key, self._transport))
            assert isinstance(embedding.weight, TableWeight)
            self.tables[embedding.weight] = embedding.weight.table
        for member in self.members:
            compat.drop_hyperparameters(member.module, _holds_table)

    def set_up(self) -> None:
        self.claim()
        fitting = self.trainer.state.fn == TrainerFn.FITTING
        self.trainer.precision_plugin.convert_module(self.trainer.lightning_module)
        self._move_to_device()
        self.equalize_weights()
        if fitting:
            self._refuse_averaging()
            self._synchronize_layers()
            self._configure_optimizers()
        self._allocate()
        if fitting:
            self.training.place_state()
        self.ready = True

    def equalize_weights(self) -> None:
        """Give every rank each model's parameters and buffers, as its first rank has them."""
        seen: set[Tensor] = set(self.tables)
        for member in self.members:
            found = common_buffers(self.world, member.module, self.world.everyone)
            values = [value for value in (*member.module.parameters(), *found) if value not in seen]
            seen.update(values)
            equalize(self.world, "the copying of weights", values, member.ranks[0], self.world.everyone)

    def equalize_buffers(self) -> None:
        for member in self.members:
            if member.here:
                found = common_buffers(self.world, member.module, member.ranks)
                equalize(self.world, "the copying of buffers", found, member.ranks[0], member.ranks)

    def settle(self) -> None:
        """Make what every rank holds the state that a checkpoint saves."""
        if self.ready:
            self.world.meet("a checkpoint or the end of the run")
            for action in self.optimization.exchange.before if self.optimization else ():
                action()
            if self.placed:
                self.equalize_weights()
                self._copy_extra_state()
            else:
                self.equalize_buffers()

    def release(self, failed: bool) -> None:
        """Give the models back. After a failure, tables are gathered only if every rank turns up."""
        self.ready = False
        self._training.close()
        weights = [weight for weight in self.tables if isinstance(weight, TableWeight) and weight.table.shard]
        self.tables = {}
        if not failed:
            return _hand_back(weights)
        with suppress(Exception):
            with patched(self.world, seconds=_CLEAN_UP_SECONDS):
                self.world.meet("the clean-up after an error")
            # A late rank passes that meeting on our old message. It learns here that we have stopped waiting.
            counts = self.world.meet("the return of the tables", len(weights))
            if len(set(counts)) == 1:
                _hand_back(weights)

    def end(self) -> None:
        self._hooks.close()
        buffers.release()

    @property
    def _sharded(self) -> list[Embedding]:
        return [embedding for embedding in self._embeddings or () if embedding.why_whole is None]

    def _facts(self) -> list[str]:
        facts = []
        for name, parameter in self.trainer.lightning_module.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise ValueError(f"'{name}' belongs to a lazy module. Run one batch through the model before the run.")
            facts.append(f"'{name}' of shape {tuple(parameter.shape)} and {parameter.dtype}")
        for embedding in self._sharded:
            padding = [module.padding_idx for module in embedding.modules]
            facts.append(f"the table {list(embedding.paths)} with sparse={embedding.sparse} and padding_idx={padding}")
        return facts

    def _copy_extra_state(self) -> None:
        for member in self.members:
            parts = [m for m in member.module.modules() if type(m).get_extra_state is not nn.Module.get_extra_state]
            states = [part.get_extra_state() for part in parts] if self.world.rank == member.ranks[0] else None
            states = self.world.meet("the copying of extra state", move_data_to_device(states, "cpu"))[member.ranks[0]]
            for part, state in zip(parts, states) if not member.here else ():
                part.set_extra_state(state)

    def _move_to_device(self) -> None:
        """Models that run elsewhere stay on the CPU."""
        if not self.placed:
            self.trainer.lightning_module.to(self.trainer.strategy.root_device)
        for member in self.members:
            if self.placed and member.here:
                member.module.to(self.trainer.strategy.root_device)

    def _refuse_averaging(self) -> None:
        for callback in compat.callbacks(self.trainer):
            inner = getattr(callback, "callback", callback)
            if self.tables and isinstance(inner, callbacks.StochasticWeightAveraging | callbacks.WeightAveraging):
                raise ValueError(
                    f"{type(inner).__name__} keeps a second copy of every weight, which a sharded table cannot give."
                    " Remove it, or keep plain embeddings whole with `shard=[]`."
                )

    def _synchronize_layers(self) -> None:
        root, plugin = self.trainer.lightning_module, compat.layer_sync(self.trainer.strategy)
        if type(plugin) is TorchSyncBatchNorm:
            self._training.enter_context(batchnorm.synchronized(root, self.world))
        elif plugin is not None:
            plugin.apply(root)
            self._training.callback(plugin.revert, root)

    def _configure_optimizers(self) -> None:
        trainer, lone = self.trainer, self.members[0]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        exchange = Exchange(self._transport, self.tables, self._dense, scaler)
        if exchange.scaler and self.tables and self._transport.device.type == "cpu":
            self._training.enter_context(torch_compat.unscaling_on_the_host(exchange.scaler))
        shared = self._track_dense_parameters()
        self._training.callback(self._dense.release)
        if self.placed:
            held = [tensor if self.world.rank in self._dense.groups[tensor] else None for tensor in shared]
            exchange.following = PlacedHooks(self.world, [*self.tables, *held])
        for embedding in self._embeddings or ():
            for module in embedding.modules:
                if module.max_norm is not None and self.world.size > 1:
                    exchange.before.append(renormalizer := Renormalizer(self.world, module))
                    self._training.callback(renormalizer.hook.remove)
        self.optimization = Optimization(trainer, self.members, self._sharded, exchange)
        self._training.enter_context(self.optimization.attached())
        self.optimization.configure()
        if not lone.name and len(lone.optimizers) < len(trainer.optimizers):  # it must not see the tables' optimizers
            self._training.enter_context(compat.with_trainer(lone.module, trainer_view(trainer, lone)))

    def _track_dense_parameters(self) -> list[Tensor]:
        """Tell the exchange who holds each parameter. Returns those of models that run on different ranks."""
        users: dict[Tensor, list[Group]] = {}
        for member in self.members:
            for parameter in member.module.parameters():
                if parameter not in self.tables:
                    users.setdefault(parameter, []).append(member.ranks)
        for tensor, groups in users.items():
            self._dense.groups[tensor] = ranks = union(groups)
            if len(set(groups)) > 1 and tensor.is_floating_point():
                trainable = tensor.requires_grad
                hook = tensor.requires_grad_().register_hook(partial(self._weigh, len(ranks)))
                tensor.requires_grad_(trainable)
                self._training.callback(hook.remove)
        return [tensor for tensor, groups in users.items() if len(set(groups)) > 1]

    def _weigh(self, holders: int, grad: Tensor) -> Tensor:
        """The average will be over all ranks that hold the parameter, but each model's loss is a mean over its own."""
        return grad * (holders / len(self.world.running or self.world.everyone))

    def _is_training(self) -> bool:
        return self.trainer.training

    def _allocate(self) -> None:
        owners = self.optimization.owners if self.optimization else []
        per_row = self.optimization.state_per_row if self.optimization else {}
        rank_zero_info(summary.summary(self._embeddings or (), self.tables, owners, per_row, self._transport))
        pairs = [(embedding, self.tables[embedding.weight]) for embedding in self._sharded]
        needed = sum(t.bytes_to_allocate(e.weight.dtype) + summary.extra_bytes(e, t, per_row) for e, t in pairs)
        summary.check_memory(self._transport, needed)
        first_rank = {member.name: member.ranks[0] for member in self.members}
        for embedding, table in pairs:
            table.allocate(embedding.weight.dtype, first_rank[embedding.models[0]])
            table.gradient = Gradient(
                self.world, table.name, table.rows, table.count, embedding.sparse, self._is_training
            )


def _hand_back(weights: Sequence[Tensor]) -> None:
    for weight in weights:
        hand_back(weight)


def _holds_table(value: Any) -> bool:
    """Whether a constructor argument is, or contains, a table that cannot be stored as a hyperparameter."""
    if type(value) in (list, tuple, dict):
        return any(map(_holds_table, value.values() if isinstance(value, dict) else value))
    return isinstance(value, nn.Module) and any(
        isinstance(part, SharedEmbedding) or any(isinstance(p, TableWeight) for p in part.parameters(recurse=False))
        for part in value.modules()
    )


compat.filter_hyperparameters(_holds_table)
