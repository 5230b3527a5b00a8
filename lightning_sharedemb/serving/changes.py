"""Rows by id or key, as a part's files hold them: finding what has changed, and applying it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

_NO_IDS = np.empty(0, np.int64)
_COMPARED_BYTES = 1 << 20


class Change(NamedTuple):
    """The stored ``rows`` of some rising ``ids``, and the keys that have left. A whole part is a change too."""

    ids: np.ndarray
    rows: Tensor
    removed: np.ndarray = _NO_IDS

    @classmethod
    def of_file(cls, tensors: dict[str, Tensor], start: int) -> Self:
        """Rows without ids count from the ``start`` of their part."""
        rows = tensors["rows"]
        ids = tensors["ids"].numpy() if "ids" in tensors else np.arange(start, start + len(rows))
        return cls(ids, rows, tensors["removed"].numpy() if "removed" in tensors else _NO_IDS)

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + self.rows.nbytes + self.removed.nbytes

    def to_file(self, with_ids: bool) -> dict[str, Tensor]:
        tensors = {"rows": self.rows.contiguous()}
        if with_ids:
            tensors["ids"] = torch.from_numpy(self.ids)
        if len(self.removed):
            tensors["removed"] = torch.from_numpy(self.removed)
        return tensors


def merged(changes: Sequence[Change]) -> Change:
    """One change that does what these do in turn."""
    if len(changes) == 1:
        return changes[0]
    ids = np.concatenate([ids for change in changes for ids in (change.ids, change.removed)])
    has_row = np.concatenate([np.arange(len(each.ids) + len(each.removed)) < len(each.ids) for each in changes])
    order = np.argsort(ids, kind="stable")
    last = order[np.append(np.diff(ids[order]) != 0, True)[: len(ids)]]
    kept, removed = last[has_row[last]], last[~has_row[last]]
    places = torch.from_numpy(np.cumsum(has_row)[kept] - 1)
    return Change(ids[kept], torch.cat([change.rows for change in changes]).index_select(0, places), ids[removed])


def difference(whole: Change, files: Iterable[Change]) -> Change:
    """What must follow a part's ``files`` to make it ``whole``. Rows are compared by their bytes."""
    is_stale, removed = np.ones(len(whole.ids), bool), _NO_IDS
    for file in files:
        count = len(file.ids)
        removed = np.setdiff1d(removed, file.removed, assume_unique=True)
        if np.array_equal(whole.ids[:count], file.ids):
            is_stale[:count] = _differ(whole.rows[:count], file.rows)
        else:
            places, stays = _find(whole.ids, file.ids)
            is_stale[places] = _differ(_take(whole.rows, places), _take(file.rows, np.flatnonzero(stays)))
            removed = np.union1d(removed, file.ids[~stays])
        is_stale[_find(whole.ids, file.removed)[0]] = True
    places = np.flatnonzero(is_stale)
    return Change(whole.ids[places], _take(whole.rows, places), removed)


def _find(rising: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of those ``ids`` that are there, and which those are."""
    places = np.searchsorted(rising, ids)
    is_there = places < len(rising)
    is_there[is_there] = rising[places[is_there]] == ids[is_there]
    return places[is_there], is_there


def _take(rows: Tensor, places: np.ndarray) -> Tensor:
    return rows.index_select(0, torch.from_numpy(places))


def _differ(ours: Tensor, theirs: Tensor) -> np.ndarray:
    """For each row. Most are equal, so one pass over long words is quicker than a reduction along each row."""
    row_bytes = ours.shape[1] * ours.itemsize
    word = math.gcd(row_bytes, 8)
    left, right = (rows.contiguous().view(torch.uint8).numpy().view(f"u{word}") for rows in (ours, theirs))
    differs, step = np.zeros(len(ours), bool), max(1, _COMPARED_BYTES // row_bytes)
    for start in range(0, len(ours), step):
        span = slice(start, start + step)
        differs[span][np.flatnonzero(left[span] != right[span]) // (row_bytes // word)] = True
    return differs
