"""All keys of a keyed table, and their values. As with a lookup, no other rank has to make the same call."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.keyed.key_set import Column
from lightning_sharedemb.store.keyed.shard import KeyedShard, Kind, chunk_length
from lightning_sharedemb.table.keyed.table import KeyedTable
from lightning_sharedemb.transport.messages import Message


def ask(
    table: KeyedTable, answer: Callable[[KeyedShard, int, Message], Message], questions: Sequence[Message] | None = None
) -> list[Message]:
    """Each owner's answer. The answers have one layout, and so do the ``questions``, if there are any."""
    group = table.group
    group.control.refuse_fork(Point.LOOKUP)
    questions = questions or [[torch.zeros(1, device="cpu")]] * group.control.size
    return group.transport.ask_owners(group.memory, answer, questions)


def counts(table: KeyedTable, kind: Kind = Kind.STORED) -> list[int]:
    """Each owner's number of keys."""
    return [int(count) for (count,) in ask(table, partial(_count, kind))]


def sorted_keys(table: KeyedTable, kind: Kind = Kind.STORED) -> Tensor:
    sizes = counts(table, kind)
    keys = torch.empty(sum(sizes), dtype=torch.int64, device="cpu")
    step = min(chunk_length(1), max(*sizes, 1))
    parts = keys.split(sizes)
    for start in range(0, max(sizes), step):
        for part, (padded,) in zip(parts, ask(table, partial(_keys, kind, start, step))):
            target = part[start : start + step]
            target.copy_(padded[: len(target)])
    keys.numpy().sort()  # torch would make two more tensors of this size
    return keys


def values(table: KeyedTable, kind: Kind, column: Column, keys: Tensor) -> Iterator[Tensor]:
    """A column's values for some of the table's keys, in consecutive chunks."""
    ranks = table.group.control.size
    step = chunk_length(torch.Size(column.shape).numel())
    for start in range(0, len(keys), step):
        grouped, inverse, sizes = kernels.on_keys().unique(keys[start : start + step].numpy(), ranks)
        keys_by_owner = list(torch.from_numpy(grouped).split(sizes.tolist()))
        padded_keys = torch.nn.utils.rnn.pad_sequence(keys_by_owner, batch_first=True)
        answers = ask(table, partial(_values, kind, column), [[some] for some in padded_keys])
        found = torch.cat([padded[:size] for (padded,), size in zip(answers, sizes)])
        yield found[torch.from_numpy(inverse)]


def _count(kind: Kind, shard: KeyedShard, owner: int, question: Message) -> Message:
    return [torch.tensor(len(shard.sets[kind]), device="cpu")]


def _keys(kind: Kind, start: int, length: int, shard: KeyedShard, owner: int, question: Message) -> Message:
    keys = shard.sets[kind].keys()[start : start + length]
    return [torch.cat([keys, keys.new_zeros(length - len(keys))])]


def _values(kind: Kind, column: Column, shard: KeyedShard, owner: int, question: Message) -> Message:
    """Padding gets any value."""
    keys = question[0].cpu()
    source = shard.sets[kind]
    if not len(source):
        return [keys.new_zeros((len(keys), *column.shape), dtype=column.dtype)]
    places = torch.from_numpy(source.find(keys.numpy())).clamp_(min=0)
    return [source.values(column).index_select(0, places)]
