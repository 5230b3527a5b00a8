"""A keyed table as ordinary tensors, which torch's own operators look up. So it can be exported."""

from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.kernels.key_index import first_levels
from lightning_sharedemb.store.keyed.shard import FirstValues, Status
from lightning_sharedemb.table.features import Input, check_input, check_offsets, in_any_layout
from lightning_sharedemb.table.keyed import state
from lightning_sharedemb.table.keyed.table import KeyedTable, Options
from lightning_sharedemb.weight.functional import pool_rows
from lightning_sharedemb.weight.packed import PackedRows

PACKED_NAME = "packed"
"""In a state dict, in place of ``weight``, so that no table takes packed rows for numbers."""
_WHERE = "a KeyedEmbedding"


class PlainKeys(nn.Module):
    """The ``keys`` in rising order, and their ``rows``. A copy from ``to_plain`` has them, and a served table.

    Their module saves them, under the names of any keyed table.
    """

    keys: Tensor
    levels: Tensor
    """The numbers that first values are picked from."""

    def __init__(self, options: Options, seed: int, keys: Tensor, rows: PackedRows, first_dtype: torch.dtype) -> None:
        super().__init__()
        self.options, self.seed, self.rows = options, seed, rows
        self.for_training: dict[str, Tensor] = {}
        """The ages and the waiting keys, unless it is served."""
        levels = FirstValues(seed, options.init_std, first_dtype).values
        self.register_buffer("keys", keys, persistent=False)
        self.register_buffer("levels", levels.to(keys.device), persistent=False)
        rows.register_buffer("values", rows.values, persistent=False)

    @classmethod
    def of_table(cls, table: KeyedTable, like: Tensor) -> Self:
        """A copy, on the CPU. Any rank may call it alone."""
        saved = state.state_of(table)
        rows = PackedRows(saved["weight"], table.width, None, like)
        plain = cls(table.options, table.seed, saved["keys"], rows, saved["weight"].dtype)
        plain.for_training = {name: saved[name] for name in ("ages", *state.NAMES[Status.WAITING])}
        return plain

    def become(self, other: "PlainKeys") -> None:
        """For all modules that share it."""
        vars(self).update(vars(other))

    def state(self) -> dict[str, Tensor]:
        none = torch.zeros(0, dtype=torch.int64, device="cpu")
        for_training = self.for_training or {
            "ages": none.new_zeros(1).expand(len(self.keys)),
            **{name: none.clone() for name in state.NAMES[Status.WAITING]},
        }
        rows = {PACKED_NAME if self.rows.bits else "weight": self.rows.values.detach()}
        return {"keys": self.keys.detach(), **rows, **for_training, **state.numbers_of(self.seed, self.options)}

    def empty_table(self) -> KeyedTable:
        """One of the kind that a run trains."""
        return KeyedTable(self.options, self.seed, self.rows.like.dtype)

    def look_up(self, mode: str | None, given: Input) -> Tensor:
        return in_any_layout(partial(self._look_up, mode), given, mode is not None)

    def _look_up(self, mode: str | None, given: Input) -> Tensor:
        check_input(given, mode, _WHERE)
        check_offsets(given, _WHERE)
        rows = self._read(given.ids.to(self.keys.device, torch.int64).flatten())
        rows = rows.view(*given.ids.shape, self.options.width)
        return rows if mode is None else pool_rows(rows, given, mode, None)

    def _read(self, keys: Tensor) -> Tensor:
        if not self.keys.shape[0]:
            return self._first_values(keys)
        places = self._places(keys)
        rows, is_found = self.rows.read(places), self.keys[places] == keys
        if torch_compat.is_recording():
            return torch.where(is_found[:, None].to(rows.device), rows, self._first_values(keys))
        if not is_found.all():
            rows[~is_found] = self._first_values(keys[~is_found])
        return rows

    def _places(self, keys: Tensor) -> Tensor:
        """Of the last stored key that is not above each, or else 0. ONNX has no ``searchsorted``."""
        if not torch_compat.is_recording():
            return torch.searchsorted(self.keys, keys.contiguous(), right=True).sub_(1).clamp_(min=0)
        places, candidates = torch.zeros_like(keys), self.keys.shape[0]
        while candidates > 1:
            middles = places + candidates // 2
            places = torch.where(self.keys[middles] <= keys, middles, places)
            candidates -= candidates // 2
        return places

    def _first_values(self, keys: Tensor) -> Tensor:
        like = self.rows.like
        return self.levels[first_levels(keys, self.seed, self.options.width)].to(like.device, like.dtype)
