"""Refuse to go on with gradients that an exchange has made equal, and that only some ranks have changed since.

A test of a rank's own loss is the usual cause. Its weights would part from the others' for good.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.optim.clipping import dense_parameters, gradient_values
from lightning_sharedemb.optim.gradients import RunGradients
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.sync.dense import DenseGradients
from lightning_sharedemb.table.gradient import UnusualTables
from lightning_sharedemb.table.table import Table

_ROUNDING = 0.01
"""Relative. Hosts of different kinds may round a norm differently, and in bfloat16 that is up to 0.8%."""
_REFUSAL = (
    "The ranks have cleared or changed a gradient differently, after an exchange had made it equal. Do the same on"
    " every rank, and decide only by values that `all_reduce` has made equal, and not by a rank's own loss or batch."
    " Under Fabric, ranks that have left out a `fabric.backward` also miss what the loop does after it."
    " Under `placement`, a Trainer callback sees the dense gradients of only those models that run on its rank."
)

KeptTables = frozenset[tuple[int, int]]
"""Those with an exchanged gradient that is neither cleared nor zeroed, by the place of their group and their number."""


def kept_tables(tables: RunGradients) -> KeptTables:
    return frozenset((place, table) for place, gradient in enumerate(tables.groups) for table in gradient.kept())


def refuse_uneven_tables(kept: set[KeptTables], unusual: Mapping[int, UnusualTables]) -> None:
    """``kept`` is what the ranks had as an exchange began. A whole gradient is each rank's own, and so may differ."""
    for place, table in frozenset.union(*kept) - frozenset.intersection(*kept):
        if place not in unusual or table not in unusual[place].whole:
            raise RuntimeError(_REFUSAL)


class GradientReport(NamedTuple):
    """Of one optimizer's gradients on one rank, just before its step."""

    gradients: int
    changes: tuple[float, ...]
    """The scalars of the edits to the tables' gradients, and the norms of the dense ones if any has changed."""

    def matches(self, other: "GradientReport") -> bool:
        return (self.gradients, len(self.changes)) == (other.gradients, len(other.changes)) and np.allclose(
            self.changes, other.changes, rtol=_ROUNDING, atol=0, equal_nan=True
        )


Reports = dict[int | str, set[GradientReport]]
"""By the place of an optimizer, or the name of a table."""


def report(optimizers: Sequence[ManagedOptimizer], dense: DenseGradients, rank: int, is_split: bool) -> Reports:
    """If some models run on only some ranks, clearing and the layers that they share are left to ``PlacedHooks``."""
    changed = () if dense.has_custom_sync else dense.unaveraged().values()  # A user's own may leave them unequal.
    reports: Reports = {}
    for place, managed in enumerate(optimizers):
        for each in managed.tables if is_split else ():
            if each.table.has_gradient_values:
                reports[each.table.name] = {GradientReport(1, tuple(_scalars([each.table])))}
        if rank not in managed.ranks:
            continue
        shared = [each.parameter for each in managed.shared] if is_split else []
        stepped = set(dense_parameters(managed)).difference(shared)
        layers = [each for each in dense.holders if each in stepped]  # in one order on all ranks
        tables = [] if is_split else [each.table for each in managed.tables if each.table.has_gradient_values]
        changes = _scalars(tables)
        if not stepped.isdisjoint(changed):  # Views of one tensor all show a change, but may be views on one rank only.
            norms = torch_compat.norm_of_each([gradient_values(each).detach() for each in layers])
            changes += torch.stack([each.to(norms[0].device) for each in norms]).tolist()
        reports[place] = {GradientReport(len(layers) + len(tables), tuple(changes))}
    return reports


def _scalars(tables: Sequence[Table]) -> list[float]:
    return [float(each) for table in tables if table.gradient for each in table.gradient.scalars(table.number)]


def refuse_differences(merged: Reports) -> None:
    for reports in merged.values():
        if not all(itertools.starmap(GradientReport.matches, itertools.permutations(reports, 2))):
            raise RuntimeError(_REFUSAL)
