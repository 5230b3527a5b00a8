"""Rows that are stored in 16 bits, while lookups, gradients and optimizer state keep the table's dtype."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.kernels import rounding

_BLOCK_ELEMENTS = 1 << 18
_SMALL_CHANGE = 1 / 16
"""Of a row's norm."""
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
    check_range(rows, dtype)
    for block in rows.split(_block_rows(rows)):
        block.copy_(block.to(dtype))


def narrowed(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in a table's storage ``dtype``."""
    check_range(rows, dtype)
    return rows.to(dtype, copy=True)


@torch.no_grad()
def check_range(rows: Tensor, dtype: torch.dtype | None, name: str | None = None) -> None:
    """Raise if a finite value would be infinite in the storage ``dtype``, if there is one."""
    if dtype is None or rows.dtype == dtype or not rows.numel() or rows.is_meta:
        return
    for block in rows.split(_block_rows(rows)):
        if block.abs().max() <= torch.finfo(dtype).max:
            continue
        beyond = block[block.isfinite() & block.to(dtype).isinf()]
        if len(beyond):
            table = f"'{name}'" if name else "A table"
            raise ValueError(f"{table} cannot store the value {float(beyond[0]):g}. {remedy_for_overflow(dtype)}")


def remedy_for_overflow(dtype: torch.dtype) -> str:
    largest = torch.finfo(dtype).max
    if dtype == torch.float16:
        return f"storage_dtype={dtype} ends at {largest:,.0f}.\nUse torch.bfloat16, or keep the rows smaller."
    return f"storage_dtype={dtype} ends at {largest:.3g}.\nLeave storage_dtype out, or keep the rows smaller."


def store_update(shard: Tensor, values: Tensor, ids: range, salt: int) -> bool:
    """Round the new ``values`` of all rows into the shard, as a fused update would. Returns whether any overflowed."""
    step = _block_rows(shard)
    has_overflowed = False
    for start in range(0, len(shard), step):
        old, new = shard[start : start + step], values[start : start + step]
        changed = (old != new).any(1).nonzero()[:, 0]
        rows, is_beyond = rounding.saturated(new[changed], shard.dtype)
        old[changed] = rounding.round_rows(rows, ids.start + (start + changed) * ids.step, salt, shard.dtype)
        has_overflowed |= bool(is_beyond.any())
    return has_overflowed


def keep_small_changes(old: Tensor, new: Tensor, ids: Tensor, salt: int) -> Tensor:
    """``new`` in the 16 bits of ``old``. It is rounded to nearest, but stochastically where the change is small.

    Rounding to nearest would undo such a change or skew it, in the same way at each step of a moving average.
    """
    nearest = new.to(old.dtype)
    by_chance = rounding.round_rows(rounding.saturated(new, old.dtype)[0], ids, salt, old.dtype)
    wide = old.to(new.dtype)
    is_small = (new - wide).norm(dim=1, keepdim=True) < _SMALL_CHANGE * wide.norm(dim=1, keepdim=True)
    return torch.where((nearest == old) | is_small, by_chance, nearest)


def _block_rows(rows: Tensor) -> int:
    return max(1, _BLOCK_ELEMENTS // rows.shape[1:].numel())
