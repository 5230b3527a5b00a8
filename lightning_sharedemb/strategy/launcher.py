"""Start the ranks, and bring a trained table back to the parent of a spawn or fork."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn
from typing_extensions import override

from lightning_sharedemb.distributed.points import Point
from lightning_sharedemb.embedding.discovery import OWN_EMBEDDINGS
from lightning_sharedemb.embedding.keyed.state import deferring
from lightning_sharedemb.embedding.module import SharedEmbedding
from lightning_sharedemb.embedding.weight import TableWeight
from lightning_sharedemb.storage import handover

from ..joint import compat
from ..joint.framework import TrainerFn, pl
from . import meta, saving

if TYPE_CHECKING:
    from .strategy import SharedEmbeddingStrategy


class ScriptLauncher(compat.ScriptLauncher):
    """Runs rank 0 here. It runs the script again for each other rank, unless an outside launcher has."""

    def __init__(self, strategy: "SharedEmbeddingStrategy") -> None:
        assert strategy.cluster_environment is not None
        super().__init__(strategy.cluster_environment, strategy.num_processes, strategy.num_nodes)
        self._strategy = strategy

    @property
    @override
    def is_interactive_compatible(self) -> bool:
        return self.num_processes == 1

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kwargs: Any) -> Any:
        self._strategy.check_layout(args[0], trainer)
        if self.num_processes * self.num_nodes == 1:
            self.cluster_environment.validate_settings(num_devices=1, num_nodes=1)
            return self._strategy.run_as_rank(function, *args, **kwargs)
        return super().launch(partial(self._strategy.run_as_rank, function), *args, trainer=trainer, **kwargs)


class ProcessLauncher(compat.ProcessLauncher):
    """Spawns or forks every rank, and waits."""

    def __init__(self, strategy: "SharedEmbeddingStrategy", start_method: Any) -> None:
        super().__init__(strategy, start_method)
        self.strategy = strategy
        self._spawns = start_method != "fork"
        self._handover = ""

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kwargs: Any) -> Any:
        self.strategy.check_layout(args[0], trainer)
        if self._spawns and args[0] is not None:
            _check_functions(args[0])
            for weight in args[0].parameters():
                if isinstance(weight, TableWeight):
                    weight.table.leave_lone_store()  # or a copy would be pickled, and freed before a child has it
        with handover.place() as self._handover:
            result = super().launch(function, *args, trainer=trainer, **kwargs)
        if isinstance(result, BaseException):
            raise result
        return result

    @override
    def in_child(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        for module in args:
            if self._spawns and isinstance(module, nn.Module):  # pickling has put its tensors in memory that all share
                for tensor in (*module.parameters(), *module.buffers()):
                    if not isinstance(tensor, TableWeight) and not self._only_read(module, tensor):
                        tensor.data = tensor.data.clone()
        try:
            return self.strategy.run_as_rank(function, *args, **kwargs)
        except (SystemExit, KeyboardInterrupt) as stop:  # these end a child quietly, and its parent would wait forever
            return stop

    @override
    def save_weights(self, trainer: pl.Trainer) -> str | None:
        """Write the weights, with whole tables, for the parent on each host. Every rank calls it."""
        if trainer.state.fn != TrainerFn.FITTING:
            return None
        control = self.strategy.control
        with control.together(), handover.explaining_no_room():
            for receiver in range(0, control.size, self.strategy.num_processes):
                with deferring():
                    state = trainer.lightning_module.state_dict()
                saving.write(state, control, receiver, partial(handover.writing, self._handover))
            control.barrier(Point.RETURN)
        return self._handover

    @override
    def load_weights(self, trainer: pl.Trainer, path: str) -> None:
        """Not strictly, as in Lightning, because the ranks may have added or removed layers."""
        meta.materialize(trainer.lightning_module)
        trainer.lightning_module.load_state_dict(handover.take(path), strict=False)

    def _only_read(self, module: nn.Module, tensor: Any) -> bool:
        """A SharedEmbedding's first values are copied into shards, so one copy serves all ranks."""
        tables = (part for part in module.modules() if isinstance(part, SharedEmbedding))
        return self.strategy.world_size > 1 and any(table.weight is tensor for table in tables)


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
