"""Move tensors between ranks. Small ones travel inside the meeting, and large ones follow it on the process group."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.placement import Ranks
from lightning_sharedemb.distributed.points import Where
from lightning_sharedemb.distributed.row_map import RowMap

_INLINE_BYTES = 1 << 18
_CHUNK_BYTES = 1 << 25


class _Packed(NamedTuple):
    """A tensor as a meeting carries it. A large one leaves its ``data`` to a collective."""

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


def gather(
    control: Control, where: Where, tensor: Tensor, ranks: Ranks | None = None, to: int | None = None
) -> list[Tensor]:
    """Every rank's tensor, whatever their shapes, on this one's device. With ``to``, the others get an empty list."""
    ranks = ranks or control.everyone
    tensor = tensor.detach()
    if len(ranks) == 1:
        return [tensor]
    wanted = to in (None, control.rank)
    parts = []
    for rank, packed in zip(ranks, control.gather(where, _Packed.of(tensor, to != control.rank), ranks)):
        if rank == control.rank:
            parts.append(tensor)
            if packed.data is None and to != rank:
                _transfer(control, tensor.to(control.device), rank, to, ranks)
        elif wanted and packed.data is None:
            parts.append(_transfer(control, packed.tensor(control.device), rank, to, ranks).to(tensor.device))
        elif wanted:
            parts.append(packed.tensor(tensor.device))
    return parts if wanted else []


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
    sources, offers = zip(*control.gather(where, (source, _Packed.of(tensor, source == control.rank)), ranks))
    if len(set(sources)) > 1:
        raise RuntimeError(f"The ranks are out of step at {where}: they name the sources {sources}. Give all the same.")
    _check_alike(where, ranks, offers)
    packed = offers[ranks.index(source)]
    if packed.data is not None:
        return tensor if source == control.rank else packed.tensor(tensor.device)
    staged = tensor.to(control.device) if source == control.rank else packed.tensor(control.device)
    _transfer(control, staged, source, None, ranks)
    return tensor if source == control.rank else staged.to(tensor.device)


def whole_rows(
    control: Control, where: Where, shard: Tensor, row_map: RowMap, to: int | None = None
) -> Iterator[Tensor]:
    """Consecutive CPU chunks of the tensor that the ranks hold a ``shard`` of. Every rank must read to the end."""
    step = max(1, _CHUNK_BYTES // max(1, shard.shape[1:].numel() * shard.itemsize * control.size))
    for start in range(0, row_map.height, step):
        if parts := gather(control, where, shard[start : start + step], to=to):
            chunk = torch.empty((sum(map(len, parts)), *shard.shape[1:]), dtype=shard.dtype, device="cpu")
            for rank, part in enumerate(parts):
                row_map.share(rank, chunk).copy_(part)
            yield chunk


def _transfer(control: Control, tensor: Tensor, source: int, to: int | None, ranks: Ranks) -> Tensor:
    data = _bytes(tensor)  # backends take every dtype this way
    if to is None:
        dist.broadcast(data, source, control.process_group(ranks))
    elif source == control.rank:
        dist.send(data, to, control.process_group(ranks))
    else:
        dist.recv(data, source, control.process_group(ranks))
    return tensor


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def _check_alike(where: Where, ranks: Ranks, parts: Sequence[Any]) -> None:
    if len({(part.dtype, tuple(part.shape)) for part in parts}) > 1:
        found = "; ".join(f"rank {rank} has {tuple(part.shape)} of {part.dtype}" for rank, part in zip(ranks, parts))
        raise ValueError(f"{where} needs one shape and dtype on all ranks, but {found}. Pass the same kind of tensor.")
