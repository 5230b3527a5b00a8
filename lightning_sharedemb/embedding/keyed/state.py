"""A keyed table as plain tensors, which `docs/checkpoints.md` describes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.embedding.keyed import reading
from lightning_sharedemb.embedding.keyed.key_set import Column
from lightning_sharedemb.embedding.keyed.shard import OLDEST, Entries, Kind, chunk_length
from lightning_sharedemb.embedding.keyed.table import Contents, KeyedTable

NAMES = {Kind.STORED: ("keys", "weight", "ages"), Kind.WAITING: ("waiting_keys", "waiting_counts", "waiting_ages")}
ALL_NAMES = (*NAMES[Kind.STORED], *NAMES[Kind.WAITING], "seed")
Collect = Callable[[Iterator[Tensor], tuple[int, ...], torch.dtype], Tensor]
"""Makes one tensor, of a shape and dtype, from consecutive chunks."""

_is_deferring = ContextVar("is_deferring", default=False)


class Deferred(NamedTuple):
    """Stands for a tensor of the state, in a checkpoint that is not yet written. Without a column it is the keys.

    If a hook calls one of a tensor's methods on it, or copies it, it is read into memory.
    """

    table: KeyedTable
    kind: Kind
    column: Column | None

    def whole(self, collect: Collect, done: dict[Any, Any]) -> Tensor:
        """``done`` keeps what has been read, for the other parts of the same state."""
        if self not in done:
            done[self] = self._read(collect, done)
        return done[self]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.whole(in_memory(self.table), {}), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole(in_memory(self.table), {}).__reduce_ex__(protocol)

    def _read(self, collect: Collect, done: dict[Any, Any]) -> Tensor:
        table, kind, column = self
        if column is None:
            keys = reading.sorted_keys(table, kind)
            return collect(iter(keys.split(chunk_length(1))), (len(keys),), keys.dtype)
        keys, shard = self._replace(column=None).whole(collect, done), table.group.shard
        chunks = reading.values(table, kind, column, keys)
        if column == shard.sets[kind].entries:
            return collect((shard.step - entries[:, 1] for entries in chunks), (len(keys),), torch.int64)
        return collect(chunks, (len(keys), *column.shape), column.dtype)


@contextmanager
def deferring() -> Iterator[None]:
    """In the block, a state has :class:`Deferred` in place of its large tensors."""
    token = _is_deferring.set(True)
    try:
        yield
    finally:
        _is_deferring.reset(token)


def state_of(table: KeyedTable) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for kind, keys in table.group.shard.sets.items():
        state.update(zip(NAMES[kind], [Deferred(table, kind, each) for each in (None, keys.payload, keys.entries)]))
    if not _is_deferring.get():
        done: dict[Any, Any] = {}
        state = {name: part.whole(in_memory(table), done) for name, part in state.items()}
    return {**state, "seed": torch.tensor(table.seed, device="cpu")}


def in_memory(table: KeyedTable) -> Collect:
    def collect(chunks: Iterator[Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        remedy = "Look up the rows that you need, or write them to a file with `save_vectors` or a checkpoint."
        room = shape[0], torch.Size(shape[1:]).numel()
        whole, start = table.room_for("A copy of the state", room, dtype, torch.device("cpu"), remedy).view(shape), 0
        for chunk in chunks:
            whole[start : start + len(chunk)] = chunk
            start += len(chunk)
        return whole

    return collect


def contents_of(table: KeyedTable, state: Mapping[str, Any]) -> Contents:
    """Check a state. Only ``keys`` and ``weight`` must be there."""
    for name, value in state.items():
        if not isinstance(value, Tensor) or (name != "weight" and value.dtype != torch.int64):
            found = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"`{name}` holds {found}. It must be a tensor{' of int64' * (name != 'weight')}.")
    entries, none = {}, torch.empty(0, dtype=torch.int64, device="cpu")
    for kind, (of_keys, of_payload, of_ages) in NAMES.items():
        keys = state.get(of_keys, none).detach().cpu().contiguous()
        if keys.dim() != 1 or not _rise(keys):
            raise ValueError(f"`{of_keys}` must be a vector of distinct keys in rising order. Sort it with its rows.")
        payload = state.get(of_payload, none).detach().cpu()
        ages = state.get(of_ages, none.new_zeros(1).expand(len(keys))).cpu()
        payload_shape = (len(keys), table.width) if kind is Kind.STORED else (len(keys),)
        for name, tensor, shape in ((of_payload, payload, payload_shape), (of_ages, ages, (len(keys),))):
            if tensor.shape != shape:
                raise ValueError(
                    f"`{name}` has the shape {tuple(tensor.shape)}, and {len(keys):,} keys in a table of width"
                    f" {table.width} need {shape}. Build the table with the embedding_dim that it was saved with."
                )
        if len(ages) and not 0 <= ages.min() <= ages.max() < OLDEST:
            raise ValueError(f"`{of_ages}` counts steps, so it cannot hold {int(ages.min())} to {int(ages.max())}.")
        entries[kind] = Entries(keys, payload, ages)
    return Contents(int(state.get("seed", table.seed)), entries)


def _rise(keys: Tensor) -> bool:
    return bool((keys[1:] > keys[:-1]).all())
