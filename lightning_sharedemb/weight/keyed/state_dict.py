"""A keyed table's entries in a state dict. They have the values of one moment, and a write to them is loaded."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb.table.keyed import state
from lightning_sharedemb.table.keyed.table import KeyedTable
from lightning_sharedemb.table.whole import is_saving, saving
from lightning_sharedemb.weight.views.source import CopiedRows
from lightning_sharedemb.weight.views.view import TableView

_CPU = torch.device("cpu")


def entries_of(table: KeyedTable) -> dict[str, Tensor]:
    """Any rank may call it alone. For a file, nothing is read until it is written or a hook uses it."""
    values: dict[str, Any] = {**state.parts_of(table)} if is_saving.get() else state.state_of(table)
    numbers = state.numbers_of(table.seed, table.options)
    values |= {name: number[None] for name, number in numbers.items()}
    siblings: weakref.WeakValueDictionary[str, CopiedRows] = weakref.WeakValueDictionary()
    entries = {}
    for name, value in values.items():
        source = siblings[name] = CopiedRows(table, name, value, partial(_load, table, siblings, name))
        view = TableView.of_source(source, source.dtype, _CPU)
        entries[name] = view[0] if name in numbers else view
    return entries


def ordinary(entries: Mapping[str, Any]) -> dict[str, Any]:
    """With ordinary tensors in place of views, which are only to be read."""
    return {name: each.read("a load") if isinstance(each, TableView) else each for name, each in entries.items()}


def complete(entries: dict[str, Any], prefix: str, table: KeyedTable) -> None:
    """Keep the table's entries together, under ``prefix`` and under any other that a hook has given its rows.

    A hook that picks parameters knows only ``weight``.
    """
    names = [name for name, each in entries.items() if isinstance(each, TableView) and each.matrix.table is table]
    for each in dict.fromkeys([prefix, *[name.removesuffix("weight") for name in names if name.endswith("weight")]]):
        found = {name for name in state.ALL_NAMES if each + name in entries}
        if "keys" in found and "weight" not in found:  # keys cannot be loaded without their rows
            for name in found:
                del entries[each + name]
        elif found and "keys" not in found:
            with saving():
                for name, value in entries_of(table).items():
                    entries.setdefault(each + name, value)


def _load(table: KeyedTable, siblings: Mapping[str, CopiedRows], name: str, values: Tensor) -> None:
    """The other entries of the same state dict stay up to date."""
    current = state.state_of(table)
    current[name] = values.view(current[name].shape)
    table.load(state.contents_of(table, current))
    for source in siblings.values():
        source.version = table.version
