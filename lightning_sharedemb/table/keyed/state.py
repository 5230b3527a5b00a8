"""A keyed table as plain tensors, which `docs/checkpoints.md` describes."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.keyed.reading import KeyedPart, sorted_keys
from lightning_sharedemb.store.keyed.shard import OLDEST, Entries, Status
from lightning_sharedemb.store.keyed.store import KeyedContents
from lightning_sharedemb.table.keyed.table import KeyedTable
from lightning_sharedemb.table.whole import is_saving, saving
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

_watches: "weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.finalize[..., Any]]" = weakref.WeakKeyDictionary()


def state_of(table: KeyedTable) -> dict[str, Any]:
    """Any rank may call it alone."""
    table.refuse_lost_write()
    store = table.store
    state: dict[str, Any] = {}
    for status, keys in store.own.sets.items():
        rising = None if is_saving.get() else sorted_keys(store, status)
        for name, field in zip(NAMES[status], (None, keys.payload, keys.entries)):
            part = KeyedPart(store, store.own, Purpose(Point.CHECKPOINT, table.name, name), status, field)
            state[name] = part if rising is None else part.whole(rising)
    if not is_saving.get():
        _watch(table, state["weight"])
    state["seed"] = torch.tensor(table.seed, device="cpu")
    state["init_std"] = torch.tensor(table.options.init_std, dtype=torch.float64, device="cpu")
    return state


def complete(state: dict[str, Any], prefix: str, table: KeyedTable) -> None:
    """Keep the table's entries together, under ``prefix`` and under any other that a hook has given its rows.

    A hook that picks parameters knows only ``weight``, and one that picks tensors drops every sharded value.
    """
    rows = table.store.blocks(0, Point.CHECKPOINT).source
    names = [name for name, value in state.items() if isinstance(value, KeyedPart) and value.source == rows]
    for each in dict.fromkeys([prefix, *[name.removesuffix("weight") for name in names if name.endswith("weight")]]):
        found = {name for name in ALL_NAMES if each + name in state}
        if "keys" in found and "weight" not in found:  # keys cannot be loaded without their rows
            for name in found:
                del state[each + name]
        elif found and "keys" not in found:
            with saving():
                for name, value in state_of(table).items():
                    state.setdefault(each + name, value)


def _watch(table: KeyedTable, rows: Tensor) -> None:
    """Notice a write to a copy of the ``rows`` that is dropped before the table changes. It was meant for the table."""
    with torch.inference_mode(False):
        counter = rows.detach()
        counter.data = rows.new_empty(0)  # it still counts the writes, and lets the memory go
    writes, version, reference = torch_compat.version(counter), table.version, weakref.ref(table)

    def check() -> None:
        if (table := reference()) and table.version == version and torch_compat.version(counter) != writes:
            table.has_lost_write = True

    if rows.numel():
        _watches[rows.untyped_storage()] = weakref.finalize(rows.untyped_storage(), check)


def contents_of(table: KeyedTable, state: Mapping[str, Any]) -> KeyedContents:
    """Check a state. Only ``keys`` and ``weight`` must be there."""
    for name, value in state.items():
        is_real = name in ("weight", "init_std")
        if not isinstance(value, Tensor) or not (is_real or value.dtype == torch.int64):
            found = value.dtype if isinstance(value, Tensor) else type(value).__name__
            wanted = "a tensor" if is_real else "a tensor of int64"
            raise ValueError(f"`{name}` holds {found}. It must be {wanted}.")
    if type(state["weight"]) is Tensor and (watch := _watches.get(state["weight"].untyped_storage())):
        watch.detach()
    entries = {status: _checked_entries(state, status, table.width) for status in NAMES}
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
    if len(ages) and not 0 <= ages.min() <= ages.max() < OLDEST:
        raise ValueError(f"`{names.ages}` counts steps, so it cannot hold {int(ages.min())} to {int(ages.max())}.")
    return Entries(keys, payload, ages)


def _rise(keys: Tensor) -> bool:
    return bool((keys[1:] > keys[:-1]).all())
