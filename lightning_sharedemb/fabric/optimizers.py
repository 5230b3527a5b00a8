"""The optimizers of a loop, each of which steps all that it holds, as in one process."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.runs.optimizers import RunOptimizers, Users
from lightning_sharedemb.runs.tables import Tables
from lightning_sharedemb.sync.dense import DenseGradients
from lightning_sharedemb.trainer.base.compat import move_optimizer
from lightning_sharedemb.weight.weight import TableWeight


class LoopOptimizers(RunOptimizers):
    """They count as those of one model, so none loses a parameter to another."""

    def __init__(self, root: nn.Module, optimizers: Sequence[Optimizer], tables: Tables, dense: DenseGradients) -> None:
        super().__init__(tables, dense, move_optimizer)
        self.managed = [ManagedOptimizer(optimizer, "", self._control.everyone) for optimizer in optimizers]
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in root.named_parameters()}
        self._waiting: set[ManagedOptimizer] = set()
        """Those that hold a table, or a parameter on ``meta``, of a model that has yet to be set up."""
        self.reassign()

    def reassign(self) -> None:
        self.assign(self._names, {})

    def check_complete(self, managed: ManagedOptimizer) -> None:
        if managed in self._waiting:
            raise RuntimeError(
                f"This {type(managed.optimizer).__name__} holds a table whose model was not set up, so each rank would"
                " train its own. Pass every model to `fabric.setup`."
            )

    @override
    def _track_new_parameters(self, managed: ManagedOptimizer, users: Users) -> None:
        others = [parameter for parameter in managed.parameters() if parameter not in self._tables.by_weight]
        if any(isinstance(parameter, TableWeight) or parameter.is_meta for parameter in others):
            self._waiting.add(managed)
        else:
            super()._track_new_parameters(managed, users)
