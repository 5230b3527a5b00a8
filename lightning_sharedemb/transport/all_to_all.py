"""Each rank sends every other its rows of a tensor.

Every exchange goes the same way. A meeting announces it, the ranks find out their :class:`Sizes`, and they allocate
and send in :func:`allocating`. All of that is in one ``uninterrupted`` block.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.ranks.waiting import Waiting
from lightning_sharedemb.transport import shares
from lightning_sharedemb.transport.tensors import bytes_per_row

K = TypeVar("K", bound=Hashable)

_SMALL_BYTES = 1 << 19
_FEW_RANKS = 4

Announcement = tuple[int, dict[int, Sequence[int]] | None]
"""What a header says of some rows: the most between any two ranks, and among few ranks each sender's counts."""

_fitting_bytes: WeakKeyDictionary[Waiting, dict[Hashable, int]] = WeakKeyDictionary()
"""For some ranks and each kind of exchange, a size that has fitted into their memory since the last failure."""


class Sizes(NamedTuple):
    """The rows that this rank sends to each, and those that it receives from each."""

    sent: list[int]
    received: list[int]
    most: int
    """The most rows between any two ranks. All ranks agree on it."""

    def travelling(self, rank: int) -> "Sizes":
        """Without the rows that ``rank`` has for itself."""
        return Sizes(shares.travelling(self.sent, rank), shares.travelling(self.received, rank), self.most)


class Flight(NamedTuple):
    """An all-to-all that all ranks have started."""

    group: dist.ProcessGroup
    work: "dist.Work"
    target: Tensor

    def wait(self, control: Control) -> None:
        """Call it in ``committed``."""
        control.finish(Point.ROWS, self.group, self.work, self.target)


def announce(control: Control, sent: Sequence[int]) -> Announcement:
    """Among few ranks the meeting carries all counts, which saves a round trip. Among many they would swell it."""
    return max(sent), ({control.rank: sent} if control.size <= _FEW_RANKS else None)


def find_sizes(control: Control, announced: Mapping[K, Announcement], own: Mapping[K, list[int]]) -> dict[K, Sizes]:
    """From the merged announcements and the counts of this rank's ``own``. All ranks get the keys in one order."""
    keys = sorted(announced, key=str)
    nothing = [0] * control.size
    sent = [own.get(key, nothing) for key in keys]
    if control.size <= _FEW_RANKS:
        received = []
        for key in keys:
            by_sender = announced[key][1] or {}
            received.append([by_sender.get(sender, nothing)[control.rank] for sender in control.everyone])
    else:
        with control.committed():
            counts = torch.tensor(list(zip(*sent)), dtype=torch.int64, device="cpu")
            arrived, one_each = torch.empty_like(counts), [1] * control.size
            all_to_all(control, counts, arrived, Sizes(one_each, one_each, 1))
        received = arrived.T.tolist()
    return {key: Sizes(sent[place], received[place], announced[key][0]) for place, key in enumerate(keys)}


@contextmanager
def allocating(control: Control, kind: Hashable, size: int) -> Iterator[AbstractContextManager[None]]:
    """The block allocates for an exchange, and then sends in the context that it is given, which is ``committed``.

    The ranks agree on the ``size`` only at the meeting, after which a failure is final. So if it is larger than any of
    its kind that has fitted so far, they meet once more before they send, and can recover from a lack of memory.
    """
    fitting, key = _fitting_bytes.setdefault(control.waiting, {}), (kind, control.generation)
    if size <= fitting.get(key, 0):
        with control.committed():
            yield nullcontext()
    else:
        with control.together():
            yield control.announced(Point.ALLOCATION)
        fitting[key] = size + size // 4


def room_for(rows: int, like: Tensor) -> Tensor:
    return buffers.empty((rows, *like.shape[1:]), like.dtype, like.device)


def all_to_all(control: Control, source: Tensor, target: Tensor, sizes: Sizes) -> None:
    """Both tensors have their rows in the order of the ranks. Call it in ``committed``."""
    if flight := start_all_to_all(control, source, target, sizes):
        flight.wait(control)


def start_all_to_all(control: Control, source: Tensor, target: Tensor, sizes: Sizes) -> Flight | None:
    """Returns what must be waited for, unless the rows have arrived already."""
    row_bytes = bytes_per_row(source)
    if not (source.is_cpu and sizes.most * row_bytes <= _SMALL_BYTES and control.can_swap):
        group = control.groups.private(control.everyone, target.device)
        return Flight(group, dist.all_to_all_single(target, source, sizes.received, sizes.sent, group, True), target)
    # For so few bytes, gloo's threads take several times longer to hand over than a Unix socket takes to deliver.
    leaving = source.view(-1).view(torch.uint8).numpy()
    arriving = target.view(-1).view(torch.uint8).numpy().data
    parts = {rank: leaving[span].tobytes() for rank, span in enumerate(_spans(sizes.sent, row_bytes))}
    own = {control.rank: parts.pop(control.rank)}
    parts = own | control.swap(Point.ROWS, parts)
    for rank, span in enumerate(_spans(sizes.received, row_bytes)):
        arriving[span] = parts[rank]
    return None


def _spans(counts: Sequence[int], row_bytes: int) -> list[slice]:
    return [slice(start * row_bytes, stop * row_bytes) for start, stop in pairwise(accumulate(counts, initial=0))]
