"""Several tensors of one dtype, laid out for one all-to-all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.transport import shares
from lightning_sharedemb.transport.all_to_all import Sizes


class Part(NamedTuple):
    """Rows of one ``shape``. Each of this rank's ``own`` tensors comes with each rank's count of rows."""

    shape: tuple[int, ...]
    sizes: Sizes
    own: Sequence[tuple[Tensor, list[int] | None]]


class Shipment(NamedTuple):
    """The arguments of an all-to-all, and for each part the tensors that this rank then has, by rising sender."""

    source: Tensor
    target: Tensor
    sizes: Sizes
    arrived: list[list[Tensor]]


def pack(rank: int, parts: Sequence[Part], dtype: torch.dtype, device: torch.device) -> Shipment:
    """A lone tensor goes as it is, and several are copied into one vector. The rank's own share stays where it is."""
    if len(parts) == 1 and len(parts[0].own) == 1:
        ((shape, sizes, ((rows, _),)),) = parts
        sizes = sizes.travelling(rank)
        leaves = sum(sizes.sent)
        target = buffers.empty((sum(sizes.received), *shape), dtype, device)
        below = sum(sizes.received[:rank])
        return Shipment(rows[:leaves], target, sizes, [[target[:below], rows[leaves:], target[below:]]])

    widths = np.array([[torch.Size(part.shape).numel()] for part in parts])
    sent = widths * [part.sizes.sent for part in parts]  # in elements, by part and rank
    received = widths * [part.sizes.received for part in parts]
    sent[:, rank] = received[:, rank] = 0
    most = int(widths[:, 0] @ [part.sizes.most for part in parts])
    sizes = Sizes(sent.sum(0).tolist(), received.sum(0).tolist(), most)
    source = buffers.empty((sum(sizes.sent),), dtype, device)
    target = buffers.empty((sum(sizes.received),), dtype, device)

    pieces = target.split_with_sizes(received.T.ravel().tolist())
    arrived, split = [], []
    for number, part in enumerate(parts):
        own = [[tensor[span] for span in shares.spans(counts or (), rank)] for tensor, counts in part.own]
        by_sender = [piece.view(-1, *part.shape) for piece in pieces[number :: len(parts)]]
        by_sender[rank : rank + 1] = [by_receiver[rank] for by_receiver in own]
        arrived.append(by_sender)
        split += own
    leaving = [piece.view(-1) for receiver, some in enumerate(zip(*split)) if receiver != rank for piece in some]
    if leaving:
        torch.cat(leaving, out=source)
    return Shipment(source, target, sizes, arrived)
