"""Move tensors between ranks. Small ones travel inside the meeting, and large ones follow it on the process group."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where

_INLINE_BYTES = 1 << 19
"""For all ranks together, since every rank gets whatever is in a meeting."""
_CHUNK_BYTES = 1 << 25


class _Offer(NamedTuple):
    """A tensor as a meeting carries it. A large one leaves its ``data`` to a collective."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    data: bytearray | None = None

    @classmethod
    def of(cls, tensor: Tensor, limit: int) -> "_Offer":
        """With its data, if that has at most ``limit`` bytes."""
        data = bytearray(_bytes(tensor.cpu()).numpy()) if tensor.nbytes <= limit else None
        return cls(tensor.dtype, tuple(tensor.shape), data)

    def tensor(self, device: torch.device) -> Tensor:
        """The tensor if it came with its data, and otherwise room for it on ``device``."""
        if not self.data:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.frombuffer(self.data, dtype=self.dtype).view(self.shape).clone()


class Added(NamedTuple):
    """What :func:`add_up` gives."""

    total: Tensor
    """In a :func:`wide` dtype."""
    header: Any


def gather(control: Control, where: Where, tensor: Tensor, ranks: Ranks | None = None) -> list[Tensor]:
    """Every rank's tensor, whatever their shapes, on this one's device."""
    ranks, tensor = ranks or control.everyone, tensor.detach()
    if len(ranks) == 1:
        return [tensor]
    offers = control.gather(where, _Offer.of(tensor, _inline_bytes(control, ranks) // len(ranks)), ranks)
    return _take_up(control, where, tensor, dict(zip(ranks, offers)), ranks)


def gather_alike(control: Control, where: Where, tensor: Tensor, ranks: Ranks) -> Tensor:
    """Every rank's tensor, stacked."""
    parts = gather(control, where, tensor, ranks)
    _check_alike(where, ranks, parts)
    return torch.stack(parts)


def broadcast(control: Control, where: Where, tensor: Tensor, source: int, ranks: Ranks) -> Tensor:
    """The tensor of rank ``source``. On that rank the result is ``tensor`` itself, detached."""
    tensor = tensor.detach()
    if len(ranks) == 1:
        return tensor
    own = _Offer.of(tensor, _inline_bytes(control, ranks)) if source == control.rank else None
    offer = _combine_alike(control, f"{where} from rank {source}", tensor, own, ranks)
    return _take_up(control, where, tensor, {source: offer}, ranks)[0]


def add_up(control: Control, where: Where, tensor: Tensor, ranks: Ranks, header: Any = None) -> Added:
    """Add up the ranks' tensors, and merge a ``header`` in the same meeting. A lone rank makes no copy."""
    tensor, dtype = tensor.detach(), wide(tensor.dtype)
    if len(ranks) == 1:
        return Added(tensor.to(dtype), header)
    if tensor.nbytes <= _inline_bytes(control, ranks):
        values, header = _combine_alike(control, where, tensor, (summable(tensor), header), ranks)
        return Added(torch.from_numpy(values.reshape(tensor.shape)).to(tensor.device), header)
    total = tensor.to(control.groups.device, dtype, copy=True, memory_format=torch.contiguous_format)
    with control.uninterrupted():
        _, header = _combine_alike(control, where, tensor, (None, header), ranks)
        with control.committed(ranks):
            control.run(where, dist.all_reduce, total, ranks=ranks)
    return Added(total.to(tensor.device), header)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a sum over ranks neither overflows nor rounds much."""
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point or dtype.is_complex else torch.int64)


def summable(tensor: Tensor) -> np.ndarray:
    """The values as a flat array, which a meeting adds up."""
    return tensor.to("cpu", wide(tensor.dtype)).numpy(force=True).reshape(-1)


def bytes_per_row(tensor: Tensor) -> int:
    return tensor.shape[1:].numel() * tensor.itemsize


def _combine_alike(control: Control, where: Where, tensor: Tensor, value: Any, ranks: Ranks) -> Any:
    """Meet, refuse tensors that differ in shape or dtype, and return the merged ``value``."""
    kind = tensor.dtype, tuple(tensor.shape)
    by_kind = control.combine(where, {kind: value}, ranks)  # so that arrays of different kinds are not added up
    if len(by_kind) > 1:
        _check_alike(where, ranks, control.gather(where, _Offer(*kind), ranks))
    return by_kind[kind]


def _check_alike(where: Where, ranks: Ranks, parts: Sequence[Tensor | _Offer]) -> None:
    if len({(part.dtype, tuple(part.shape)) for part in parts}) > 1:
        found = "; ".join(f"rank {rank} has {tuple(part.shape)} of {part.dtype}" for rank, part in zip(ranks, parts))
        remedy = "Pass the same kind of tensor."
        if where is Point.ALL_GATHER and len({part.dtype for part in parts}) == 1:
            remedy = (
                "The last batches of an epoch may differ in size. Set drop_last=True in the DataLoader, pad the tensor"
                " to one shape, or add up with all_reduce()."
            )
        raise ValueError(f"{where} needs one shape and dtype on all ranks, but {found}. {remedy}")


def _inline_bytes(control: Control, ranks: Ranks) -> int:
    """The ranks that have a batch when others have none are no process group, so a meeting carries all their data."""
    return sys.maxsize if control.groups.lacks(ranks) else _INLINE_BYTES


def _take_up(control: Control, where: Where, own: Tensor, offers: dict[int, _Offer], ranks: Ranks) -> list[Tensor]:
    """The tensors that were offered, on the device of ``own``. Each large one is broadcast on the process group."""
    device = control.groups.device
    with control.together():
        parts = {rank: own if rank == control.rank else offer.tensor(device) for rank, offer in offers.items()}
        large = {rank: _bytes(parts[rank].to(device)) for rank, offer in offers.items() if offer.data is None}
    if large:
        with control.announced(where, ranks):
            for rank, data in large.items():
                for chunk in data.split(_CHUNK_BYTES):  # pings share the connection, and must not wait long
                    control.run(where, dist.broadcast, chunk, rank, ranks=ranks)
    return [part.to(own.device) for part in parts.values()]


def _bytes(tensor: Tensor) -> Tensor:
    """Backends take every dtype this way."""
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)
