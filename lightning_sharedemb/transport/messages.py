"""Ranks send each other lists of tensors, of any shapes and dtypes, in one all-to-all."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Where
from lightning_sharedemb.transport.all_to_all import Sizes, all_to_all, allocating, room_for
from lightning_sharedemb.transport.mapping import round_up

Message = Sequence[Tensor]
_Layout = tuple[tuple[torch.dtype, tuple[int, ...]], ...]


def swap(control: Control, where: Where, sent: Mapping[int, Message], device: torch.device) -> dict[int, Message]:
    """Send some ranks a message each. Every rank calls it, and gets those for it on ``device``, by rising sender.

    A message that a rank sends itself is not copied.
    """
    received: dict[int, Message] = {}
    if control.rank in sent:
        received[control.rank] = [tensor.to(device) for tensor in sent[control.rank]]
    if control.size == 1:
        return received
    with control.uninterrupted(), control.together():
        layouts = {rank: _layout(message) for rank, message in sent.items() if rank != control.rank}
        leaving = _sizes_by_rank(control, layouts)
        source = buffers.empty((sum(leaving),), torch.uint8, control.groups.device)
        receivers: dict[_Layout, list[int]] = {}
        for rank, message in _messages(source, leaving, layouts).items():
            receivers.setdefault(layouts[rank], []).append(rank)
            for room, tensor in zip(message, sent[rank]):
                room.copy_(tensor)

        announced, most = control.combine(where, ({control.rank: receivers}, max(leaving)))
        expected = {
            sender: layout
            for sender, some in announced.items()
            for layout, ranks in some.items()
            if control.rank in ranks
        }
        arriving = _sizes_by_rank(control, expected)
        with allocating(control, str(where), most) as sending:
            target = room_for(sum(arriving), source)
            if most:
                with sending:
                    all_to_all(control, source, target, Sizes(leaving, arriving, most))
    received |= _messages(target.to(device), arriving, expected)
    return {sender: received[sender] for sender in sorted(received)}


def _layout(message: Message) -> _Layout:
    return tuple((tensor.dtype, tuple(tensor.shape)) for tensor in message)


def _sizes(layout: _Layout) -> list[int]:
    """In bytes, such that each tensor starts on a cache line."""
    return [round_up(math.prod(shape) * dtype.itemsize, buffers.CACHE_LINE) for dtype, shape in layout]


def _sizes_by_rank(control: Control, layouts: Mapping[int, _Layout]) -> list[int]:
    return [sum(_sizes(layouts.get(rank, ()))) for rank in control.everyone]


def _messages(flat: Tensor, sizes: list[int], layouts: Mapping[int, _Layout]) -> dict[int, Message]:
    """Each rank's message, as views of ``flat``. That has ``sizes[rank]`` bytes for each rank in turn."""
    parts = flat.split(sizes)
    found: dict[int, Message] = {}
    for rank, layout in layouts.items():
        padded = zip(parts[rank].split(_sizes(layout)), layout)
        found[rank] = [data.view(dtype)[: math.prod(shape)].view(shape) for data, (dtype, shape) in padded]
    return found
