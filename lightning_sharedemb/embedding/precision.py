"""Rows that are stored in 16 bits, while lookups, gradients and optimizer state keep the table's dtype."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb import torch_compat
from lightning_sharedemb.kernels import rounding

_BLOCK_ELEMENTS = 1 << 18
_METADATA = "rounding"


@dataclass(eq=False)
class Precision:
    """The ``dtype`` that a table's rows are stored in, and what decides how its updates round.

    A module and its table share one. The seed and the count travel in the metadata of a state dict, where they leave
    its keys those of a plain embedding.
    """

    dtype: torch.dtype
    seed: int
    updates: int = 0

    def count_update(self) -> int:
        """Returns the salt of the update's random bits."""
        self.updates += 1
        return rounding.salt(self.seed, self.updates)

    def take_back_update(self) -> None:
        self.updates -= 1

    def continue_from(self, seed: int, updates: int) -> None:
        self.seed, self.updates = seed, updates

    def save(self, state_dict: dict[str, Any], prefix: str) -> None:
        torch_compat.module_metadata(state_dict, prefix)[_METADATA] = self.seed, self.updates

    def load(self, metadata: dict[str, Any]) -> None:
        if _METADATA in metadata:
            self.continue_from(*metadata[_METADATA])


def checked_storage_dtype(storage_dtype: torch.dtype | None, dtype: torch.dtype) -> torch.dtype | None:
    """The argument, or ``None`` if it only repeats a ``dtype`` of more than 16 bits."""
    if storage_dtype in rounding.STORAGE_DTYPES:
        return storage_dtype
    if storage_dtype not in (None, dtype):
        raise TypeError(f"storage_dtype={storage_dtype!r} is not supported. Pass torch.bfloat16 or torch.float16.")
    return None


@torch.no_grad()
def round_to_nearest(rows: Tensor, dtype: torch.dtype) -> None:
    """Leave only values that ``dtype`` holds."""
    for block in rows.split(_block_rows(rows)):
        block.copy_(block.to(dtype))
    warn_of_overflow(rows, dtype)


def warn_of_overflow(rows: Tensor, dtype: torch.dtype) -> None:
    """For first or loaded ``rows`` that have just been rounded. bfloat16 has the range of float32."""
    if dtype == torch.float16 and any(block.isinf().any() for block in rows.split(_block_rows(rows))):
        warnings.warn(
            "A table with storage_dtype=torch.float16 has got values that are infinite there, where the largest is"
            " 65,504. Use torch.bfloat16, or scale the rows down.",
            stacklevel=1,
        )


def store_update(shard: Tensor, values: Tensor, ids: range, salt: int) -> None:
    """Round the new ``values`` of all rows into the shard, as a fused update would."""
    step = _block_rows(shard)
    for start in range(0, len(shard), step):
        old, new = shard[start : start + step], values[start : start + step]
        changed = (old != new).any(1).nonzero()[:, 0]
        old[changed] = rounding.round_rows(new[changed], ids.start + (start + changed) * ids.step, salt, shard.dtype)


def _block_rows(rows: Tensor) -> int:
    return max(1, _BLOCK_ELEMENTS // rows.shape[1])
