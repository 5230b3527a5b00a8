"""Measure what an optimizer step does to each table."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod, sqrt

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


@dataclass
class _Counts:
    """Of one table on one rank. If a batch updates it several times, the keys add up and the rest is of the last."""

    updated: int = 0
    squared_norm: float | None = None
    admitted: int = 0
    evicted: int = 0


class StepStatistics:
    """While it is among a step's ``watchers``, each rank notes figures of its own rows. It changes nothing."""

    def __init__(self, gradients: RunGradients) -> None:
        self._gradients = gradients
        self._counts: dict[Table, _Counts] = defaultdict(_Counts)
        self._unclipped: dict[Table, float] = {}
        """Squared norms, since the last backward pass."""
        self._before: dict[Table, tuple[int, int]] = {}
        """For each table of the update at hand: its rows, and those of them that have a gradient."""
        self._moving_all: set[Table] = set()

    def before_backward(self) -> None:
        self._unclipped.clear()

    def before_clipping(self, optimizers: Iterable[ManagedOptimizer]) -> None:
        tables = {each.table for managed in optimizers for each in managed.tables if each.table.has_gradient}
        if new := tables - self._unclipped.keys():
            norms = zip(self._gradients.tables, self._gradients.own_squared_norms().tolist())
            self._unclipped |= {table: norm for table, norm in norms if table in new}

    def before_update(self, settings: Mapping[ManagedOptimizer, Mapping[int, Settings] | None]) -> None:
        """An optimizer without ``settings`` does not step. Ranks that do not run its model clip its tables only now."""
        self.before_clipping(settings)
        moves_all = {
            each.table: each.table.has_gradient and moves_every_row(managed.optimizer, each, own[each.group_index])
            for managed, own in settings.items()
            if own is not None
            for each in managed.tables
        }
        self._moving_all = {table for table in moves_all if moves_all[table]}
        self._before = self._rows(list(moves_all))

    def after_update(self) -> None:
        for table, (held, touched) in self._rows(list(self._before)).items():
            counts, (held_before, touched_before) = self._counts[table], self._before[table]
            counts.admitted += touched - touched_before
            counts.evicted += touched - touched_before - (held - held_before)
            if table.has_gradient:
                counts.updated = held if table in self._moving_all else touched
                counts.squared_norm = self._unclipped.pop(table)

    def over_ranks(self, control: Control, optimizers: Sequence[ManagedOptimizer]) -> dict[str, dict[str, float]]:
        """The figures of each table, under its name. Every rank calls it."""
        tables, own = self._gradients.tables, {}
        states = {
            each.table: managed.optimizer.state.get(each.weight) for managed in optimizers for each in managed.tables
        }
        for table in tables:
            counts, held = self._counts[table], table.store.count_rows(table.number)
            size = _bytes(table, held, states.get(table) or {})
            sums = counts.updated, counts.squared_norm or 0, size, held, counts.admitted, counts.evicted
            own[table.name] = np.array(sums, np.float64), counts.updated, counts.squared_norm is not None
        merged, found = control.combine(Point.TABLE_MONITOR, own), {}
        for table in tables:
            summed, busiest, had_gradient = merged[table.name]
            updated, squared_norm, size, held, admitted, evicted = summed.tolist()
            figures = found[table.name] = {"rows_updated": updated, "bytes": size}
            if had_gradient:
                figures["grad_norm"] = sqrt(squared_norm)
            if updated:
                figures["imbalance"] = busiest * control.size / updated
            if table.store.grows:
                figures |= {"keys": held, "admitted": admitted, "evicted": evicted}
        return found

    def _rows(self, tables: Sequence[Table]) -> dict[Table, tuple[int, int]]:
        touched: dict[object, Counter[int]] = {}
        for gradient, numbers in by_group(table for table in tables if table.has_gradient).items():
            touched[gradient] = gradient.count_rows(numbers)
        return {
            table: (table.store.count_rows(table.number), touched.get(table.gradient, Counter())[table.number])
            for table in tables
        }


def _bytes(table: Table, rows: int, state: dict[str, object]) -> int:
    """Of this rank's rows and their optimizer state."""
    store = table.store
    size = rows * store.width * store.no_rows.itemsize
    for value in dict.values(state):  # which are this rank's own, and not views of the whole
        if isinstance(value, StoredColumn):
            size += rows * prod(value.shape[1:]) * store.dtype.itemsize
        elif isinstance(value, Tensor) and value.dim():
            size += sum(part.nbytes for part in torch_compat.sparse_parts(value)) if value.is_sparse else value.nbytes
    return size
