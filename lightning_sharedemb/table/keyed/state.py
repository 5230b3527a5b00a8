"""A keyed table as plain tensors, which `docs/checkpoints.md` describes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.keyed.reading import KeyedPart, sorted_keys
from lightning_sharedemb.store.keyed.shard import OLDEST, Entries, Status, chunk_length, is_absent
from lightning_sharedemb.store.keyed.store import KeyedContents
from lightning_sharedemb.table.keyed.table import KeyedTable, Options
from lightning_sharedemb.transport.sharded import Purpose


class Names(NamedTuple):
    """What a state calls the three tensors of one status of keys."""

    keys: str
    payload: str
    ages: str


NAMES = {
    Status.STORED: Names("keys", "weight", "ages"),
    Status.WAITING: Names("waiting_keys", "waiting_counts", "waiting_ages"),
}
ALL_NAMES = (*NAMES[Status.STORED], *NAMES[Status.WAITING], "seed", "init_std")
OPTIONAL_NAME = "init_std"
"""Even a strict load does without it, since the first states of format 2 lack it."""


def parts_of(table: KeyedTable) -> dict[str, KeyedPart]:
    """The tensors that have a row for each key of some status. Nothing is read yet."""
    store, number = table.store, table.number
    return {
        name: KeyedPart(store, number, store.own(number), Purpose(Point.CHECKPOINT, table.name, name), status, field)
        for status, keys in store.own(number).sets.items()
        for name, field in zip(NAMES[status], (None, keys.payload, keys.entries))
    }


def numbers_of(seed: int, options: Options) -> dict[str, Tensor]:
    """The rest of a table's state."""
    init_std = torch.tensor(options.init_std, dtype=torch.float64, device="cpu")
    return {"seed": torch.tensor(seed, device="cpu"), "init_std": init_std}


def state_of(table: KeyedTable) -> dict[str, Tensor]:
    """A copy. Any rank may call it alone."""
    parts, state = parts_of(table), dict[str, Tensor]()
    for status, names in NAMES.items():
        rising = sorted_keys(table.store, table.number, status)
        state |= {name: parts[name].whole(rising) for name in names}
    return state | numbers_of(table.seed, table.options)


def contents_of(table: KeyedTable, state: Mapping[str, Any]) -> KeyedContents:
    """Check a state. Only ``keys`` and ``weight`` must be there."""
    for name, value in state.items():
        is_real = name in ("weight", "init_std")
        if not isinstance(value, Tensor) or not (is_real or value.dtype == torch.int64):
            found = value.dtype if isinstance(value, Tensor) else type(value).__name__
            wanted = "a tensor" if is_real else "a tensor of int64"
            raise ValueError(f"`{name}` holds {found}. It must be {wanted}.")
    entries = {status: _checked_entries(state, status, table.width) for status in NAMES}
    entries[Status.WAITING] = _without(entries[Status.WAITING], entries[Status.STORED].keys)
    options = table.options._replace(init_std=float(state.get("init_std", table.options.init_std)))
    options.check()
    return KeyedContents(int(state.get("seed", table.seed)), options.init_std, entries)


def _checked_entries(state: Mapping[str, Tensor], status: Status, width: int) -> Entries:
    names = NAMES[status]
    empty = torch.empty(0, dtype=torch.int64, device="cpu")
    keys = state.get(names.keys, empty).detach().cpu().contiguous()
    if keys.dim() != 1 or not _rise(keys):
        raise ValueError(f"`{names.keys}` must be a vector of unique keys in rising order. Sort it with its rows.")
    payload = state.get(names.payload, empty).detach().cpu()
    ages = state.get(names.ages, empty.new_zeros(1).expand(len(keys))).cpu()
    payload_shape = (len(keys), width) if status is Status.STORED else (len(keys),)
    for name, tensor, shape in ((names.payload, payload, payload_shape), (names.ages, ages, (len(keys),))):
        if tensor.shape != shape:
            raise ValueError(
                f"`{name}` has the shape {tuple(tensor.shape)}, and {len(keys):,} keys in a table of width"
                f" {width} need {shape}. Build the table with the embedding_dim that it was saved with."
            )
    for name, steps in ((names.ages, ages), (names.payload, payload if status is Status.WAITING else empty)):
        if len(steps) and not 0 <= steps.min() <= steps.max() < OLDEST:
            raise ValueError(f"`{name}` counts steps, so it cannot hold {int(steps.min())} to {int(steps.max())}.")
    return Entries(keys, payload, ages)


def _without(waiting: Entries, stored: Tensor) -> Entries:
    """A key that has been given a row waits no more. Usually there is none, and nothing is copied."""
    stays = torch.cat([is_absent(some, stored) for some in waiting.keys.split(chunk_length(1))])
    return waiting if stays.all() else Entries(*[each[stays] for each in waiting])


def _rise(keys: Tensor) -> bool:
    return bool((keys[1:] > keys[:-1]).all())
