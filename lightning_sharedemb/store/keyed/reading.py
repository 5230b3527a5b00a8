"""All keys of a keyed store, and their values. As with a lookup, no other rank has to make the same call."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.store.keyed.key_set import Field
from lightning_sharedemb.store.keyed.shard import KeyedShard, Status, chunk_length
from lightning_sharedemb.store.store import Store
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.sharded import ByKey, KeyOrder, Keys, Purpose

ShardAnswer = Callable[[KeyedShard, Message], Message]


class KeyedPart(ByKey):
    """One tensor of a keyed table's state: the keys that have some ``status``, or their values in a ``field``.

    It has the values of the moment in which it is read.
    """

    def __init__(self, store: Store, shard: KeyedShard, purpose: Purpose, status: Status, field: Field | None) -> None:
        self._store, self._shard, self._status, self._field = store, shard, status, field
        super().__init__(store.control, purpose, self._own_values(slice(0)), self._own_keys())
        self.source = shard, status, field

    @override
    def prepare(self, orders: dict[Hashable, KeyOrder]) -> None:
        self._keys = self._own_keys()
        self.local = self._own_values(slice(None))
        super().prepare(orders)

    @override
    def whole(self, keys: Tensor | None = None) -> Tensor:
        """Any rank may call it alone. It saves time to pass what :func:`sorted_keys` gives."""
        store = self._store
        if keys is None:
            keys = sorted_keys(store, self._status)
        if self._field is None:
            return keys
        whole = self._room_for_whole((len(keys), *self.local.shape[1:]), self.dtype, store.control.ranks_on_host)
        step = chunk_length(self.local.shape[1:].numel())
        for start in range(0, len(keys), step):
            grouped, inverse, sizes = kernels.on_keys().unique(keys[start : start + step].numpy(), store.control.size)
            keys_by_owner = list(torch.from_numpy(grouped).split(sizes.tolist()))
            padded_keys = torch.nn.utils.rnn.pad_sequence(keys_by_owner, batch_first=True)
            answers = ask(store, partial(_values, self._status, self._field), [[some] for some in padded_keys])
            found = torch.cat([padded[:size] for (padded,), size in zip(answers, sizes)])
            whole[start : start + step] = self._as_saved(found[torch.from_numpy(inverse)])
        return whole

    def _own_values(self, places: slice) -> Tensor:
        keys = self._shard.sets[self._status]
        return keys.keys()[places] if self._field is None else self._as_saved(keys.values(self._field)[places])

    def _as_saved(self, values: Tensor) -> Tensor:
        """A shard keeps the step of each key's last gradient, and a state has its age."""
        if self._field == self._shard.sets[self._status].entries:
            return self._shard.step - values[:, 1]
        return values

    def _own_keys(self) -> Keys:
        row_bytes = self._store.width * self._store.dtype.itemsize
        return Keys(self._shard.sets[self._status].keys(), (self._shard, self._status), row_bytes)


def ask(store: Store, answer: ShardAnswer, questions: Sequence[Message] | None = None) -> list[Message]:
    """Each owner's answer. The answers have one layout, and so do the ``questions``, if there are any."""
    return store.ask(partial(_answer, answer), questions or [[torch.zeros(1, device="cpu")]] * store.control.size)


def counts(store: Store, status: Status = Status.STORED) -> list[int]:
    """Each owner's number of keys."""
    return [int(count) for (count,) in ask(store, partial(_count, status))]


def sorted_keys(store: Store, status: Status = Status.STORED) -> Tensor:
    sizes = counts(store, status)
    keys = torch.empty(sum(sizes), dtype=torch.int64, device="cpu")
    step = min(chunk_length(1), max(*sizes, 1))
    parts = keys.split(sizes)
    for start in range(0, max(sizes), step):
        for part, (padded,) in zip(parts, ask(store, partial(_keys, status, start, step))):
            target = part[start : start + step]
            target.copy_(padded[: len(target)])
    keys.numpy().sort()  # torch would make two more tensors of this size
    return keys


def _answer(answer: ShardAnswer, store: Any, owner: int, question: Message) -> Message:
    return answer(store.shards[owner], question)


def _count(status: Status, shard: KeyedShard, question: Message) -> Message:
    return [torch.tensor(len(shard.sets[status]), device="cpu")]


def _keys(status: Status, start: int, length: int, shard: KeyedShard, question: Message) -> Message:
    keys = shard.sets[status].keys()[start : start + length]
    return [torch.cat([keys, keys.new_zeros(length - len(keys))])]


def _values(status: Status, field: Field, shard: KeyedShard, question: Message) -> Message:
    """Padding gets any value."""
    keys = question[0].cpu()
    source = shard.sets[status]
    if not len(source):
        return [keys.new_zeros((len(keys), *field.shape), dtype=field.dtype)]
    places = torch.from_numpy(source.find(keys.numpy())).clamp_(min=0)
    return [source.values(field).index_select(0, places)]
