"""The keys of some keyed tables on a device, in torch ops. `__init__.py` states the contracts.

One linearly probed hash table has an *entry* of four integers for each key: its table's number plus one, which is zero
where the entry is vacant, the key, the step of its last gradient, and its row. A key that waits for a row has the
complement of its count of steps there instead.

Eviction takes no work in a step. An entry whose step is too old counts as absent, and its key gets a new entry if it
returns. Now and then all others go into a new hash table, which frees the rows of the old ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.kernels.rounding import ID_STRIDE, mixed, scaled, signed

LEVELS = 1 << 16
"""How many numbers a first value is picked from."""


class KeyIndex(NamedTuple):
    """The keys of a group on one rank, with their rows."""

    entries: Tensor
    """Some must stay vacant."""
    counts: Tensor
    """The entries that the hash table has started with, those that it has got since, and the rows in use."""
    free: Tensor
    """Its numbers from the count of rows on are the rows that are not in use."""
    clocks: Tensor
    """For each table, its last step, and the last step whose keys it has evicted, which is zero or more."""
    settings: Tensor
    """For each table, `admit_after`, `evict_after`, its seed, and its row of `levels`."""
    levels: Tensor
    """The numbers that first values are picked from, in the dtype of the rows."""
    rows: Tensor


class Admission(NamedTuple):
    """What a step does to each table of a `KeyIndex`."""

    bases: tuple[int, ...]
    """The address of row 0 for each table that steps, and -1 for the others."""
    state: Sequence[Tensor]
    """Columns with a value for each row."""
    fills: Tensor
    """By table and column, the state of a new row."""
    clocks: Tensor
    """It gets the clocks after the step."""
    record: Tensor


def read_keys(out: Tensor, index: KeyIndex, pairs: Tensor, copies: bool) -> Tensor:
    is_key = pairs[:, 0] >= 0
    slots, is_found = _find(index, pairs, is_key)
    rows = index.entries[slots, 3].masked_fill_(~is_found, -1)
    is_first = is_key & (rows < 0)
    out[is_first] = _first_values(index, pairs[is_first]).to(out.dtype)
    if copies:
        out[rows >= 0] = index.rows[rows[rows >= 0]].to(out.dtype)
        out[~is_key] = 0
    return torch.where(is_first, len(index.rows) + torch.arange(len(pairs), device=pairs.device), rows)


def admit(index: KeyIndex, pairs: Tensor, step: Admission) -> Tensor:
    bases = torch.tensor(step.bases, device=pairs.device).masked_fill_(step.record[0] != 0, -1)
    now = index.clocks[:, 0] + 1
    later = torch.stack([now, (now - index.settings[:, 1]).clamp_(min=0)], 1)
    step.clocks.copy_(torch.where(bases[:, None] >= 0, later, index.clocks))

    is_wanted = (pairs[:, 0] >= 0) & (bases[pairs[:, 0].clamp(min=0)] >= 0)
    own = pairs[is_wanted]
    tables = own[:, 0]
    slots, is_found = _find(index, own, tables >= 0)
    rows = index.entries[slots, 3].masked_fill_(~is_found, ~0)
    slots[~is_found] = _claim(index.entries, slots[~is_found], tables[~is_found])
    is_new = (rows < 0) & (~rows >= index.settings[tables, 0])
    new_rows = index.free[int(index.counts[2]) :][: int(is_new.sum())]
    rows = torch.where(rows < 0, rows - 1, rows).masked_scatter_(is_new, new_rows)
    index.entries[slots, 1:] = torch.stack([own[:, 1], now[tables], rows], 1)
    index.counts[1:] += torch.stack([(~is_found).sum(), is_new.sum()])
    index.rows[new_rows] = _first_values(index, own[is_new])
    for column, fills in zip(step.state, step.fills[tables[is_new]].T):
        column[new_rows] = fills.view(-1, *[1] * (column.dim() - 1))
    return pairs.new_full((len(pairs),), -1).masked_scatter_(is_wanted, torch.where(rows < 0, -1, bases[tables] + rows))


def enter_keys(index: KeyIndex, entries: Tensor) -> None:
    entries = entries[entries[:, 0] > 0]
    is_live = entries[:, 2] > index.clocks[entries[:, 0] - 1, 1]
    live, freed = entries[is_live], entries[~is_live & (entries[:, 3] >= 0), 3]
    tables = live[:, 0] - 1
    index.entries[_claim(index.entries, _home(index.entries, tables, live[:, 1]), tables)] = live
    index.counts[0] += len(live)
    index.counts[2] -= len(freed)
    index.free[int(index.counts[2]) :][: len(freed)] = freed


def _home(entries: Tensor, tables: Tensor, keys: Tensor) -> Tensor:
    return scaled(mixed(mixed(keys) + tables), len(entries))


def _find(index: KeyIndex, pairs: Tensor, searching: Tensor) -> tuple[Tensor, Tensor]:
    """Where each search has ended, and whether at the key's entry. If not, that entry is vacant."""
    tables, keys = pairs.unbind(1)
    slots, is_found = _home(index.entries, tables, keys), torch.zeros_like(searching)
    evicted = index.clocks[tables.clamp(min=0), 1]
    while searching.any():
        held = index.entries[slots]
        is_found |= searching & (held[:, 0] == tables + 1) & (held[:, 1] == keys) & (held[:, 2] > evicted)
        searching = searching & (held[:, 0] > 0) & ~is_found
        slots = (slots + searching) % len(index.entries)
    return slots, is_found


def _claim(entries: Tensor, slots: Tensor, tables: Tensor) -> Tensor:
    """A vacant entry for each of the `tables`, from its slot on."""
    waiting, slots = torch.arange(len(slots), device=slots.device), slots.clone()
    while len(waiting):
        wanted, of_waiting = slots[waiting].unique(return_inverse=True)
        winners = torch.zeros_like(wanted).scatter_reduce_(0, of_waiting, waiting, "amax")
        wins = (entries[slots[waiting], 0] == 0) & (winners[of_waiting] == waiting)
        entries[slots[waiting[wins]], 0] = tables[waiting[wins]] + 1
        waiting = waiting[~wins]
        slots[waiting] = (slots[waiting] + 1) % len(entries)
    return slots


def _first_values(index: KeyIndex, pairs: Tensor) -> Tensor:
    """Those of `cpu/keys.py`."""
    _, _, seeds, which = index.settings[pairs[:, 0]].T
    return index.levels[which[:, None], first_levels(pairs[:, 1], seeds, index.rows.shape[1])]


def first_levels(keys: Tensor, seeds: Tensor | int, width: int) -> Tensor:
    """Which of the `LEVELS` each number of each key's first value is. One hash serves four columns."""
    counters = torch.arange(1, (width + 3) // 4 + 1, device=keys.device)
    bits = mixed(mixed(mixed(keys) + seeds)[:, None] + counters * signed(ID_STRIDE))
    return torch.stack([(bits >> shift) & (LEVELS - 1) for shift in (0, 16, 32, 48)], -1).flatten(1)[:, :width]
