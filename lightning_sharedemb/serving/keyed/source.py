"""A keyed table's rows on their way to a folder. A part is a range of keys."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.serving.changes import Change
from lightning_sharedemb.serving.manifest import TableEntry
from lightning_sharedemb.serving.sources import PartSource

_LOWEST, _HIGHEST = -(1 << 63), (1 << 63) - 1
_SAMPLES_IN_PART = 64
_KEYS_AT_ONCE = 1 << 20


class KeyedSource(PartSource):
    """This rank's ``keys``, in any order, and their ``rows``."""

    def __init__(self, entry: TableEntry, control: Control, keys: Tensor, rows: Tensor) -> None:
        super().__init__(entry, control)
        self._keys, self._rows = keys.numpy(force=True), rows
        self.rows_in_part = max(1, self.rows_in_part // 2)  # since it may double before it is split

    @override
    def starts(self, earlier: Sequence[int]) -> list[int]:
        """A part is split once a sample of the keys says that it has twice its size."""
        stride = max(1, self.rows_in_part // _SAMPLES_IN_PART)
        in_part = self.rows_in_part // stride
        places = np.random.default_rng(0).choice(len(self._keys), len(self._keys) // stride, replace=False)
        samples = np.sort(np.concatenate(self.control.gather(self.where, self._keys[places])))
        starts = list(earlier) or [_LOWEST]
        for some in np.split(samples, np.searchsorted(samples, np.array(starts[1:], np.int64))):
            if len(some) > 2 * in_part:
                starts += some[in_part::in_part].tolist()
        return sorted(starts)

    @override
    def _own_shares(self, starts: Sequence[int]) -> Iterator[Change]:
        """Sorting all keys would take more memory, so each pass over them picks those of a few parts."""
        ends = [*(start - 1 for start in starts[1:]), _HIGHEST]
        step = max(1, _KEYS_AT_ONCE * self.control.size // self.rows_in_part)
        for first in range(0, len(starts), step):
            some_ends = np.array(ends[first : first + step], np.int64)
            places = self._places_between(starts[first], int(some_ends[-1]))
            places = places[np.argsort(self._keys[places])]
            keys = self._keys[places]
            for low, high in pairwise([0, *np.searchsorted(keys, some_ends, "right")]):
                yield self._stored(keys[low:high], self._rows, torch.from_numpy(places[low:high]))

    def _places_between(self, lowest: int, highest: int) -> np.ndarray:
        found = [np.empty(0, np.int64)]
        for start in range(0, len(self._keys), _KEYS_AT_ONCE):
            some = np.ascontiguousarray(self._keys[start : start + _KEYS_AT_ONCE])
            found.append(start + np.flatnonzero((some >= lowest) & (some <= highest)))
        return np.concatenate(found)
