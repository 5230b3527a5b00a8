"""Move tensors between ranks. Small ones travel inside the meeting, and large ones follow it on the process group."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharedemb.distributed.placement import Group
from lightning_sharedemb.distributed.world import World

_INLINE_BYTES = 1 << 18
_CHUNK_BYTES = 1 << 25


class _Packed(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    data: bytearray | None

    @classmethod
    def of(cls, tensor: Tensor, send: bool = True) -> "_Packed":
        inline = send and tensor.nbytes <= _INLINE_BYTES
        return cls(tensor.dtype, tuple(tensor.shape), bytearray(_bytes(tensor.cpu()).numpy()) if inline else None)

    def tensor(self, device: torch.device) -> Tensor:
        """The tensor, if it came inline, else room for it."""
        if not self.data:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.frombuffer(self.data, dtype=self.dtype).view(self.shape).to(device, copy=True)


def gather(world: World, tag: str, tensor: Tensor, group: Group | None = None, to: int | None = None) -> list[Tensor]:
    """Every rank's tensor, whatever their shapes, on this one's device. With ``to``, the others get an empty list."""
    group = group or world.everyone
    tensor = tensor.detach()
    if len(group) == 1:
        return [tensor]
    wanted = to in (None, world.rank)
    parts = []
    for rank, packed in zip(group, world.meet(tag, _Packed.of(tensor, to != world.rank), group)):
        if rank == world.rank:
            parts.append(tensor)
            if packed.data is None and to != rank:
                _transfer(world, tensor.to(world.device), rank, to, group)
        elif wanted and packed.data is None:
            parts.append(_transfer(world, packed.tensor(world.device), rank, to, group).to(tensor.device))
        elif wanted:
            parts.append(packed.tensor(tensor.device))
    return parts if wanted else []


def gather_alike(world: World, tag: str, tensor: Tensor, group: Group) -> Tensor:
    """Every rank's tensor, stacked."""
    parts = gather(world, tag, tensor, group)
    _check_alike(tag, group, parts)
    return torch.stack(parts)


def broadcast(world: World, tag: str, tensor: Tensor, source: int, group: Group) -> Tensor:
    """The tensor of rank ``source``. On that rank the result is ``tensor`` itself, detached."""
    tensor = tensor.detach()
    if len(group) == 1:
        return tensor
    offers = world.meet(f"{tag} from rank {source}", _Packed.of(tensor, source == world.rank), group)
    _check_alike(tag, group, offers)
    packed = offers[group.index(source)]
    if packed.data is not None:
        return tensor if source == world.rank else packed.tensor(tensor.device)
    staged = tensor.to(world.device) if source == world.rank else packed.tensor(world.device)
    _transfer(world, staged, source, None, group)
    return tensor if source == world.rank else staged.to(tensor.device)


def whole_rows(world: World, tag: str, local: Tensor, count: int, to: int | None = None) -> Iterator[Tensor]:
    """Consecutive CPU chunks of the ``count`` rows that the ranks hold in turn. Every rank must read to the end."""
    step = max(1, _CHUNK_BYTES // max(1, local.shape[1:].numel() * local.itemsize * world.size))
    for start in range(0, -(-count // world.size), step):
        if parts := gather(world, tag, local[start : start + step], to=to):
            chunk = torch.empty((sum(map(len, parts)), *local.shape[1:]), dtype=local.dtype)
            for rank, part in enumerate(parts):
                chunk[rank :: world.size] = part
            yield chunk


def _transfer(world: World, tensor: Tensor, source: int, to: int | None, group: Group) -> Tensor:
    data = _bytes(tensor)  # backends take every dtype this way
    if to is None:
        dist.broadcast(data, source, world.process_group(group))
    elif source == world.rank:
        dist.send(data, to, world.process_group(group))
    else:
        dist.recv(data, source, world.process_group(group))
    return tensor


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def _check_alike(tag: str, group: Group, parts: list[Any]) -> None:
    if len({(part.dtype, tuple(part.shape)) for part in parts}) > 1:
        found = "; ".join(f"rank {rank} has {tuple(part.shape)} of {part.dtype}" for rank, part in zip(group, parts))
        raise ValueError(f"{tag} needs one shape and dtype on all ranks, but {found}. Pass the same kind of tensor.")
