"""A keyed table as plain tensors, which `docs/checkpoints.md` describes."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.store.keyed import reading
from lightning_sharedemb.store.keyed.key_set import Column
from lightning_sharedemb.store.keyed.shard import OLDEST, Entries, Kind
from lightning_sharedemb.table.keyed.table import Contents, KeyedTable


class Names(NamedTuple):
    """What a state calls the three tensors of one kind of keys."""

    keys: str
    payload: str
    ages: str


NAMES = {
    Kind.STORED: Names("keys", "weight", "ages"),
    Kind.WAITING: Names("waiting_keys", "waiting_counts", "waiting_ages"),
}
ALL_NAMES = (*NAMES[Kind.STORED], *NAMES[Kind.WAITING], "seed", "init_std")
OPTIONAL_NAME = "init_std"
"""Even a strict load does without it, since the first states of format 2 lack it."""

_is_deferring = ContextVar("is_deferring", default=False)
_watches: "weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.finalize[..., Any]]" = weakref.WeakKeyDictionary()


class Deferred(NamedTuple):
    """Stands for a tensor of the state, in a checkpoint that is not yet written. Without a column it is the keys.

    If a hook calls one of a tensor's methods on it, or copies it, it is read into memory.
    """

    table: KeyedTable
    kind: Kind
    column: Column | None

    @property
    def label(self) -> str:
        """It tells the parts of a table apart, and is the same on every rank."""
        if self.column is None:
            return NAMES[self.kind].keys
        return f"column {self.column.segment}"

    def whole(self, keys: Tensor | None = None) -> Tensor:
        """In this rank's memory. It saves time to pass the table's sorted ``keys`` of this kind."""
        table, kind, column = self
        if keys is None:
            keys = reading.sorted_keys(table, kind)
        if column is None:
            return keys
        like = self._converted(table.group.shard.sets[kind].values(column)[:0])
        remedy = "Look up the rows that you need, or write them to a file with `save_vectors` or a checkpoint."
        shape = len(keys), like.shape[1:].numel()
        whole = table.room_for("A copy of the state", shape, like.dtype, torch.device("cpu"), remedy)
        whole = whole.view(len(keys), *like.shape[1:])
        start = 0
        for chunk in reading.values(table, kind, column, keys):
            whole[start : start + len(chunk)] = self._converted(chunk)
            start += len(chunk)
        return whole

    def local(self) -> Tensor:
        """This rank's part, in the order of its places."""
        source = self.table.group.shard.sets[self.kind]
        return source.keys() if self.column is None else self._converted(source.values(self.column))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name.endswith("_"):
            raise RuntimeError(
                f"`{name}` would change a copy, and not the checkpoint. Assign a new tensor to the entry."
            )
        return getattr(self.whole(), name)

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def _converted(self, values: Tensor) -> Tensor:
        """A shard keeps the step of each key's last gradient, and a state has its age."""
        shard = self.table.group.shard
        if self.column == shard.sets[self.kind].entries:
            return shard.step - values[:, 1]
        return values


@contextmanager
def deferring() -> Iterator[None]:
    """In the block, a state has :class:`Deferred` in place of its large tensors."""
    token = _is_deferring.set(True)
    try:
        yield
    finally:
        _is_deferring.reset(token)


def state_of(table: KeyedTable) -> dict[str, Any]:
    table.refuse_lost_write()
    state: dict[str, Any] = {}
    for kind, keys in table.group.shard.sets.items():
        parts: list[Any] = [Deferred(table, kind, each) for each in (None, keys.payload, keys.entries)]
        if not _is_deferring.get():
            rising = reading.sorted_keys(table, kind)
            parts = [part.whole(rising) for part in parts]
        state.update(zip(NAMES[kind], parts))
    if not _is_deferring.get():
        _watch(table, state["weight"])
    state["seed"] = torch.tensor(table.seed, device="cpu")
    state["init_std"] = torch.tensor(table.options.init_std, dtype=torch.float64, device="cpu")
    return state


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


def contents_of(table: KeyedTable, state: Mapping[str, Any]) -> Contents:
    """Check a state. Only ``keys`` and ``weight`` must be there."""
    for name, value in state.items():
        is_real = name in ("weight", "init_std")
        if not isinstance(value, Tensor) or not (is_real or value.dtype == torch.int64):
            found = value.dtype if isinstance(value, Tensor) else type(value).__name__
            wanted = "a tensor" if is_real else "a tensor of int64"
            raise ValueError(f"`{name}` holds {found}. It must be {wanted}.")
    if type(state["weight"]) is Tensor and (watch := _watches.get(state["weight"].untyped_storage())):
        watch.detach()
    entries = {kind: _checked_entries(state, kind, table.width) for kind in NAMES}
    options = table.options._replace(init_std=float(state.get("init_std", table.options.init_std)))
    options.check()
    return Contents(int(state.get("seed", table.seed)), options.init_std, entries)


def _checked_entries(state: Mapping[str, Tensor], kind: Kind, width: int) -> Entries:
    names = NAMES[kind]
    empty = torch.empty(0, dtype=torch.int64, device="cpu")
    keys = state.get(names.keys, empty).detach().cpu().contiguous()
    if keys.dim() != 1 or not _rise(keys):
        raise ValueError(f"`{names.keys}` must be a vector of unique keys in rising order. Sort it with its rows.")
    payload = state.get(names.payload, empty).detach().cpu()
    ages = state.get(names.ages, empty.new_zeros(1).expand(len(keys))).cpu()
    payload_shape = (len(keys), width) if kind is Kind.STORED else (len(keys),)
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
