"""The exchange before a step: table gradients go to their owners, and dense gradients are averaged."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.distributed.transport import Transport
from lightning_sharedemb.embedding.gradient import Gradient
from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.optim.placed_hooks import PlacedHooks
from lightning_sharedemb.sync.dense import DenseGradients


class Exchange:
    """Afterwards every ``.grad`` holds what one process would have, or this rank's rows of it."""

    def __init__(
        self,
        transport: Transport,
        tables: Mapping[Tensor, Table],
        dense: DenseGradients,
        scaler: torch.GradScaler | None,
    ) -> None:
        self.world = transport.world
        self.tables = tables
        self.dense = dense
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.before: list[Callable[[], None]] = []
        self.following: PlacedHooks | None = None
        """Set under placement."""
        self.done = False
        """Whether there has been an exchange since this batch began."""
        self.had_loss: set[str] = set()
        """The models that have had a loss in this step: here, and after the exchange anywhere."""
        self.overflow = False
        self._transport = transport

    @property
    def gradients(self) -> dict[int, Gradient]:
        return {table.key: table.gradient for table in self.tables.values() if table.gradient is not None}

    @torch.no_grad()
    def __call__(self, held_back: bool = False) -> None:
        """Every rank calls it. Tables whose gradients are held back take part only when ``held_back`` is set."""
        for action in self.before:
            action()
        gradients = self.gradients
        parcels = []
        for gradient in gradients.values():
            if held_back or not gradient.held_back:
                parcels += gradient.parcels
                gradient.parcels = []
        pieces, notes = self._transport.deliver(
            f"the gradient exchange{self.world.about}", parcels, (self.dense.changes(), self.had_loss)
        )
        changes = [changed for changed, _ in notes]
        self.had_loss = set().union(*(models for _, models in notes))
        # Each norm is taken while its sum is in the cache, and the host waits once for all of them.
        norms = {gradients[key]: kernels.squared_norm(gradients[key].add(pieces[key])) for key in sorted(pieces)}
        self.dense.average(changes)
        self.done = True
        if pieces or any(changes):
            self._check(list(norms), torch.stack(list(norms.values())).tolist() if norms else [])
        if not any(gradient.parcels for gradient in gradients.values()):
            self._transport.recycle()

    def end_step(self) -> None:
        self.had_loss, self.overflow = set(), False

    def agree_on_norms(self) -> None:
        """Hooks and a GradScaler may have changed the gradients since the exchange. Every rank calls it."""
        gradients = self.gradients.values()
        own = [0.0 if gradient.summed is None else gradient.squared_norm() for gradient in gradients]
        for gradient, parts in zip(gradients, zip(*self.world.meet("the norms of the gradients", own))):
            gradient.whole_squared_norm = sum(parts)

    def _check(self, gradients: list[Gradient], found: list[float]) -> None:
        """Agree on the norms, which also tell whether every number is finite. This meeting frees the mailboxes."""
        placed = self.scaler is not None and len(set(self.dense.groups.values()) - {self.world.everyone}) > 0
        own = list(map(Gradient.squared_norm, gradients, found)), not placed or self.dense.finite()
        norms, finite = zip(*self.world.meet("the check of the gradients", own))
        self.overflow |= not all(finite)
        for gradient, parts in zip(gradients, zip(*norms)):
            gradient.whole_squared_norm = sum(parts)
            if math.isfinite(gradient.whole_squared_norm):
                continue
            if self.scaler is None:
                owners = [rank for rank, part in enumerate(parts) if not math.isfinite(part)]
                raise RuntimeError(
                    f"The gradient of '{gradient.name}' is not finite, in rows that ranks {owners} own. The table"
                    " was not changed.\nLook for NaN or infinity in the loss and the data, or lower the learning rate."
                )
            self.overflow = True
            gradient.poison()
