"""Ranks send each other lists of tensors, of any shapes and dtypes, in one all-to-all."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Where
from lightning_sharedemb.transport.all_to_all import Transfer
from lightning_sharedemb.transport.mapping import round_up

Message = Sequence[Tensor]
Layout = list[tuple[torch.dtype, tuple[int, ...]]]


def layout_of(message: Message) -> Layout:
    return [(tensor.dtype, tuple(tensor.shape)) for tensor in message]


def swap(
    control: Control,
    where: Where,
    sent: Mapping[int, Message],
    expected: Mapping[int, Layout],
    device: torch.device,
    largest: Layout | None = None,
) -> dict[int, Message]:
    """Returns the messages that are ``expected``, on ``device`` and in the order of their ranks. Every rank calls it.

    All ranks agree on the size of the ``largest`` message. By default that is the largest that this one sends or gets.
    """
    if control.size == 1:
        return {rank: [tensor.to(device) for tensor in message] for rank, message in sent.items()}
    with control.together():
        layouts = {rank: layout_of(message) for rank, message in sent.items()}
        leaving = [_size(layouts.get(rank, [])) for rank in control.everyone]
        arriving = [_size(expected.get(rank, [])) for rank in control.everyone]
        flat = buffers.empty((sum(leaving),), torch.uint8, control.groups.device)
        for rank, message in _messages(flat, leaving, layouts).items():
            for room, tensor in zip(message, sent[rank]):
                room.copy_(tensor)
        most = max(leaving + arriving) if largest is None else _size(largest)
        transfer = Transfer(flat, leaving, arriving, most)
    with control.announced(where):
        transfer.run(control, flat)
    return _messages(transfer.result.to(device), arriving, expected)


def _size(layout: Layout) -> int:
    return sum(_sizes(layout))


def _sizes(layout: Layout) -> list[int]:
    """In bytes, such that each tensor starts on a cache line."""
    return [round_up(math.prod(shape) * dtype.itemsize, buffers.CACHE_LINE) for dtype, shape in layout]


def _messages(flat: Tensor, sizes: list[int], layouts: Mapping[int, Layout]) -> dict[int, Message]:
    """Each rank's message, as views of ``flat``. That has ``sizes[rank]`` bytes for each rank in turn."""
    parts = flat.split(sizes)
    found: dict[int, Message] = {}
    for rank, layout in sorted(layouts.items()):
        message = []
        for data, (dtype, shape) in zip(parts[rank].split(_sizes(layout)), layout):
            padded = data.view(dtype)
            message.append(padded[: math.prod(shape)].view(shape))
        found[rank] = message
    return found
