"""Measure what an optimizer step does to each table."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isclose, prod, sqrt
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.optim.formulas import Settings
from lightning_sharedemb.optim.gradients import RunGradients, by_group
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.optim.updates import moves_every_row
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.store import StoredColumn
from lightning_sharedemb.table.table import Table

_ROUNDING = 1e-5
"""How far two sums of the same squares may differ."""


class _SquaredNorms(NamedTuple):
    """Of a gradient on one rank."""

    unclipped: float
    latest: float
    has_changed: bool = False
    """Whether anything but clipping has changed the gradient between the two."""


class _Rows(NamedTuple):
    """Of one table on one rank."""

    held: int
    touched: int
    """Those that have a gradient."""


@dataclass
class _Counts:
    """Of one table on one rank. If a batch updates it several times, the keys add up and the rest is of the last."""

    updated: int = 0
    squared_norms: _SquaredNorms | None = None
    admitted: int = 0
    evicted: int = 0


class StepStatistics:
    """While it is among a step's ``watchers``, each rank notes figures of its own rows. It changes nothing."""

    def __init__(self, gradients: RunGradients) -> None:
        self._gradients = gradients
        self._counts: dict[Table, _Counts] = defaultdict(_Counts)
        self._clipped: dict[Table, _SquaredNorms] = {}
        """As clipping has left them, until the update."""
        self._norms: dict[Table, _SquaredNorms] = {}
        """As the clipping or the update at hand has found them."""
        self._before: dict[Table, _Rows] = {}
        """For each table of the update at hand."""
        self._moving_all: set[Table] = set()

    def before_clipping(self) -> None:
        self._norms = {}
        for table, now in self._squared_norms().items():
            last = self._clipped.get(table, _SquaredNorms(now, now))
            self._norms[table] = _SquaredNorms(last.unclipped, now, not isclose(last.latest, now, rel_tol=_ROUNDING))

    def after_clipping(self) -> None:
        for table, now in self._squared_norms().items():
            found = self._norms[table]
            self._clipped[table] = _SquaredNorms(found.latest if found.has_changed else found.unclipped, now)

    def before_update(self, settings: Mapping[ManagedOptimizer, Mapping[int, Settings]]) -> None:
        self.before_clipping()
        moves_all = {
            each.table: each.table.has_gradient and moves_every_row(managed.optimizer, each, own[each.group_index])
            for managed, own in settings.items()
            for each in managed.tables
        }
        self._moving_all = {table for table in moves_all if moves_all[table]}
        self._before = self._rows(list(moves_all))

    def after_update(self) -> None:
        changed = self._rows([table for table in self._before if table.store.grows])
        for table, before in self._before.items():
            counts, after = self._counts[table], changed.get(table, before)
            counts.admitted += after.touched - before.touched
            counts.evicted += after.touched - before.touched - (after.held - before.held)
            if table.has_gradient:
                counts.updated = after.held if table in self._moving_all else after.touched
                counts.squared_norms = self._norms[table]
            self._clipped.pop(table, None)

    def over_ranks(self, control: Control, optimizers: Sequence[ManagedOptimizer]) -> dict[str, dict[str, float]]:
        """The figures of each table, under its name. Every rank calls it."""
        tables, own, sizes = self._gradients.tables, {}, Counter[Table]()
        own_rows = {table: table.store.count_rows(table.number) for table in tables}
        for managed in optimizers:
            for each in managed.tables:
                state = managed.optimizer.state.get(each.weight, {})
                sizes[each.table] += _state_bytes(state, own_rows[each.table], each.table.store.dtype.itemsize)
        for table in tables:
            counts, store, held = self._counts[table], table.store, own_rows[table]
            size = sizes[table] + held * store.width * store.no_rows.itemsize
            unclipped, applied, has_changed = counts.squared_norms or (0, 0, None)
            sums = counts.updated, unclipped, applied, size, held, counts.admitted, counts.evicted
            own[table.name] = np.array(sums, np.float64), counts.updated, has_changed
        merged, found = control.combine(Point.TABLE_MONITOR, own), {}
        for table in tables:
            summed, busiest, has_changed = merged[table.name]
            updated, unclipped, applied, size, held, admitted, evicted = summed.tolist()
            figures = found[table.name] = {"rows_updated": updated, "bytes": size}
            if has_changed is not None:
                figures["grad_norm"] = sqrt(applied if has_changed else unclipped)
            if updated:
                figures["imbalance"] = busiest * control.size / updated
            if table.store.grows:
                figures |= {"keys": held, "admitted": admitted, "evicted": evicted}
        return found

    def _squared_norms(self) -> dict[Table, float]:
        return dict(zip(self._gradients.tables, self._gradients.own_squared_norms().tolist()))

    def _rows(self, tables: Sequence[Table]) -> dict[Table, _Rows]:
        touched: dict[object, Counter[int]] = {}
        for gradient, numbers in by_group(table for table in tables if table.has_gradient).items():
            touched[gradient] = gradient.count_touched(numbers)
        return {
            table: _Rows(table.store.count_rows(table.number), touched.get(table.gradient, Counter())[table.number])
            for table in tables
        }


def _state_bytes(state: dict[str, object], rows: int, itemsize: int) -> int:
    size = 0
    for value in dict.values(state):  # which are this rank's own, and not views of the whole
        if isinstance(value, StoredColumn):
            size += rows * prod(value.shape[1:]) * itemsize
        elif isinstance(value, Tensor) and value.dim():
            size += sum(part.nbytes for part in torch_compat.sparse_parts(value)) if value.is_sparse else value.nbytes
    return size
