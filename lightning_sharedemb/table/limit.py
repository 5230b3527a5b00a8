"""The limit that ``max_norm`` puts on the length of a row."""

from typing import NamedTuple

import torch
from torch import Tensor


class Limit(NamedTuple):
    """A lookup's ``max_norm`` and ``norm_type``: how long a row may be, and by which norm."""

    max_norm: float
    norm_type: float

    def shrink(self, rows: Tensor, which: Tensor) -> None:
        torch.embedding_renorm_(rows, which, self.max_norm, self.norm_type)

    def shrunk(self, rows: Tensor) -> Tensor:
        """A copy of all ``rows``, as :meth:`shrink` would leave them."""
        norms = torch.linalg.vector_norm(rows, self.norm_type, -1, keepdim=True)
        return torch.where(norms > self.max_norm, rows * (self.max_norm / (norms + 1e-7)), rows)


class Renormalized(NamedTuple):
    """The ids that this rank has looked up with a limit, and whose rows their owners have yet to shrink."""

    limit: Limit
    ids: Tensor

    def shrunk(self, rows: Tensor, ids: Tensor) -> Tensor:
        """A copy of the ``rows`` of some ``ids``, as this rank's lookups have left them."""
        rows = rows.clone()
        self.limit.shrink(rows, torch.isin(ids.to(rows.device), self.ids.to(rows.device)).nonzero()[:, 0])
        return rows
