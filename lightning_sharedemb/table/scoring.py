"""Samples on their way to the rows that they are scored against."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base.profiling import Stage
from lightning_sharedemb.kernels.arguments import wide
from lightning_sharedemb.kernels.softmax import LogitGradient, Samples
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.store import Store
from lightning_sharedemb.transport import messages
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.row_map import RowMap


class Scoring(NamedTuple):
    """Samples to score against all rows. From those and their ``logit_gradient``, owners compute the rows' gradient."""

    hidden: Tensor
    targets: Tensor
    bias: Tensor
    """A row for each owner, padded to one length."""
    logit_gradient: LogitGradient | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.hidden, self.targets, self.bias, *(self.logit_gradient or ())))

    def to_owners(self, row_map: RowMap) -> list[Message]:
        """A message for each."""
        holders, rows = row_map.owners(self.targets), row_map.rows(self.targets)
        return [
            (self.hidden, rows.masked_fill(holders != owner, -1), self.bias[owner], *(self.logit_gradient or ()))
            for owner in range(row_map.ranks)
        ]


def deliver(store: Store, table: int, scorings: Sequence[Scoring], grad: Tensor) -> None:
    """Add what all ranks' scorings give this rank's rows to ``grad``. Every rank calls it. They end at a meeting."""
    control, spec, device = store.control, store.specs[table], store.transport.device
    where = Point.SCORING.of(repr(spec.name))
    waiting = list(scorings)
    with Stage.SCORE.range(), control.together(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        rows = store.shard(table, control.rank)
        adds_once = control.size == 1 and len(scorings) == 1
        total = grad if adds_once else grad.to(wide(grad.dtype))
        while True:
            sent = dict(enumerate(waiting.pop(0).to_owners(spec.row_map))) if waiting else {}
            received = messages.swap(control, where, sent, device)
            if not received:
                break
            for message in received.values():
                kernels.add_gradients(rows, Samples(*message[:3]), LogitGradient(*message[3:]), total, None)
        if total is not grad:
            grad.copy_(total)
