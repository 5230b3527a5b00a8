"""What a store, a gradient and an update know of a table."""

from dataclasses import dataclass

import torch

from lightning_sharedemb.transport.row_map import RowMap


@dataclass(frozen=True)
class TableSpec:
    """All about a table that stays the same throughout a run."""

    name: str
    row_map: RowMap
    """It deals the rows of the table's weight to the ranks."""
    width: int
    dtype: torch.dtype
    """That of lookups, gradients and optimizer state."""
    storage_dtype: torch.dtype | None
    """If the rows are stored in 16 bits."""
    sparse: bool
    """Whether its gradient is kept as a list of rows."""

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.row_map.count, self.width))

    def rows_of(self, rank: int) -> int:
        return len(self.row_map.ids_of(rank))
