"""All keys of a keyed table, and their values. As with a lookup, no other rank has to make the same call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.store.keyed.key_set import Field
from lightning_sharedemb.store.keyed.shard import KeyedShard, Status, chunk_length
from lightning_sharedemb.store.store import Store
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.sharded import ByKey, Orders, Purpose

ShardAnswer = Callable[[KeyedShard, Message], Message]


class KeyedPart(ByKey):
    """One tensor of a keyed table's state: the keys that have some ``status``, or their values in a ``field``.

    It has the values of the moment in which it is read.
    """

    def __init__(
        self, store: Store, table: int, shard: KeyedShard, purpose: Purpose, status: Status, field: Field | None
    ) -> None:
        self._store, self._table, self._shard, self._status, self._field = store, table, shard, status, field
        super().__init__(store.control, purpose, self._own_values(slice(0)), shard.sets[status].keys())
        self.source = shard, status, field

    @override
    def prepare(self, orders: Orders) -> None:
        self._store.flush()
        self._keys = self._shard.sets[self._status].keys()
        self.local = self._own_values(slice(None))
        super().prepare(orders)

    @override
    def row_count(self) -> int:
        return sum(counts(self._store, self._table, self._status))

    @override
    def whole(self, keys: Tensor | None = None) -> Tensor:
        """Any rank may call it alone. It saves time to pass what :func:`sorted_keys` gives."""
        store = self._store
        if keys is None:
            keys = sorted_keys(store, self._table, self._status)
        if self._field is None:
            return keys
        whole = self._room_for_whole((len(keys), *self.local.shape[1:]), self.dtype, store.control.ranks_on_host)
        step = chunk_length(self.local.shape[1:].numel())
        for some_keys, rows in zip(keys.split(step), whole.split(step)):
            questions = [[some_keys]] * store.control.size
            for is_there, values in ask(store, self._table, partial(_values, self._status, self._field), questions):
                rows[is_there] = self._as_saved(values)
        return whole

    def _own_values(self, places: slice) -> Tensor:
        keys = self._shard.sets[self._status]
        return keys.keys()[places] if self._field is None else self._as_saved(keys.values(self._field)[places])

    def _as_saved(self, values: Tensor) -> Tensor:
        """A shard keeps the step of each key's last gradient, and a state has its age."""
        if self._field == self._shard.sets[self._status].entries:
            return self._shard.step - values[:, 1]
        return values


def ask(store: Store, table: int, answer: ShardAnswer, questions: Sequence[Message] | None = None) -> list[Message]:
    """Each owner's answer. It must be a copy, since the keys may change once it is given."""
    return store.ask(
        partial(_answer, table, answer), questions or [[torch.zeros(1, device="cpu")]] * store.control.size
    )


def counts(store: Store, table: int, status: Status = Status.STORED) -> list[int]:
    """Each owner's number of keys."""
    return [int(count) for (count,) in ask(store, table, partial(_count, status))]


def sorted_keys(store: Store, table: int, status: Status = Status.STORED) -> Tensor:
    parts = [torch.empty(0, dtype=torch.int64, device="cpu")]
    for start in range(0, max(counts(store, table, status)), chunk_length(1)):
        parts += [keys for (keys,) in ask(store, table, partial(_keys, status, slice(start, start + chunk_length(1))))]
    keys = torch.cat(parts)
    keys.numpy().sort()  # torch would make two more tensors of this size
    return keys


def _answer(table: int, answer: ShardAnswer, store: Any, owner: int, question: Message) -> Message:
    store.flush()
    return answer(store.shards[table][owner], question)


def _count(status: Status, shard: KeyedShard, question: Message) -> Message:
    return [torch.tensor(len(shard.sets[status]), device="cpu")]


def _keys(status: Status, span: slice, shard: KeyedShard, question: Message) -> Message:
    return [shard.sets[status].keys()[span].clone(memory_format=torch.contiguous_format)]


def _values(status: Status, field: Field, shard: KeyedShard, question: Message) -> Message:
    """Which of the keys in the question are here, and their values."""
    source = shard.sets[status]
    places = torch.from_numpy(source.find(question[0].cpu().numpy()))
    return [places >= 0, source.values(field).index_select(0, places[places >= 0])]
