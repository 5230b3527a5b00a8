"""A gradient with the shape of its table, as a tied layer gives, on its way to the owners of the rows."""

import torch
from torch import Tensor

from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.store import Store
from lightning_sharedemb.transport import messages

_ELEMENTS_IN_FLIGHT = 1 << 21
"""That a rank sends at a time. So the exchange needs no second copy of the gradient."""


def deliver(store: Store, table: int, full: Tensor | None, grad: Tensor) -> None:
    """Add this rank's rows of all ranks' ``full`` gradients to ``grad``. Every rank calls it, with or without one."""
    control, spec = store.control, store.specs[table]
    where = Point.EXCHANGE.of(repr(spec.name))
    shares = {} if full is None else {owner: spec.row_map.share(owner, full) for owner in control.everyone}
    step = max(1, _ELEMENTS_IN_FLIGHT // (control.size * spec.width))
    with control.together(), torch.no_grad():
        for start in range(0, spec.row_map.height, step):
            rows = slice(start, start + step)
            sent = {owner: [share[rows]] for owner, share in shares.items()}
            if parts := [part for (part,) in messages.swap(control, where, sent, grad.device).values()]:
                grad[rows] += sum(parts[1:], parts[0])
