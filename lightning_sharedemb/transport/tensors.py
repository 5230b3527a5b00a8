"""Move tensors between ranks. Small ones travel inside the meeting, and large ones follow it on the process group."""

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.transport.row_map import RowMap

T = TypeVar("T")
_INLINE_BYTES = 1 << 19
"""For all ranks together, since every rank gets whatever is in a meeting."""
_CHUNK_BYTES = 1 << 25


class _Packed(NamedTuple):
    """A tensor as a meeting carries it. A large one leaves its ``data`` to a collective."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    data: bytearray | None

    @classmethod
    def of(cls, tensor: Tensor, limit: int) -> "_Packed":
        """With its data, if that has at most ``limit`` bytes."""
        data = None
        if tensor.nbytes <= limit:
            data = bytearray(_bytes(tensor.cpu()).numpy())
        return cls(tensor.dtype, tuple(tensor.shape), data)

    def tensor(self, device: torch.device) -> Tensor:
        """The tensor, if it came inline, else room for it."""
        if not self.data:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.frombuffer(self.data, dtype=self.dtype).view(self.shape).to(device, copy=True)


def gather(control: Control, where: Where, tensor: Tensor, ranks: Ranks | None = None) -> list[Tensor]:
    """Every rank's tensor, whatever their shapes, on this one's device."""
    ranks = ranks or control.everyone
    tensor = tensor.detach()
    if len(ranks) == 1:
        return [tensor]
    own = _Packed.of(tensor, _inline_bytes(control, ranks) // len(ranks))
    offers = dict(zip(ranks, control.gather(where, own, ranks)))
    large = {rank: packed for rank, packed in offers.items() if packed.data is None}
    parts = {}
    if large:
        with control.together():
            parts = _to_all(control, where, tensor, large, ranks)
    parts[control.rank] = tensor
    gathered = []
    for rank in ranks:
        if rank in parts:
            gathered.append(parts[rank].to(tensor.device))
        else:
            gathered.append(offers[rank].tensor(tensor.device))
    return gathered


def gather_alike(control: Control, where: Where, tensor: Tensor, ranks: Ranks) -> Tensor:
    """Every rank's tensor, stacked."""
    parts = gather(control, where, tensor, ranks)
    check_alike(where, ranks, parts)
    return torch.stack(parts)


def add_up(control: Control, where: Where, tensor: Tensor, ranks: Ranks) -> Tensor:
    """The sum of the ranks' tensors, which have one shape and a floating-point dtype."""
    tensor = tensor.detach()
    if len(ranks) == 1:
        return tensor
    if tensor.nbytes <= _inline_bytes(control, ranks):
        return torch.as_tensor(control.combine(where, summable(tensor), ranks)).to(tensor)
    total = tensor.to(control.groups.device, copy=True, memory_format=torch.contiguous_format)
    with control.announced(where, ranks):
        control.run(where, dist.all_reduce, total, ranks=ranks)
    return total.to(tensor.device)


def add_up_alike(control: Control, ranks: Ranks, where: Where, tensor: Tensor, facts: T) -> tuple[Tensor, T]:
    """The sum of the ranks' tensors, as a new one of a ``wide`` dtype, and their ``facts``, which the meeting merges.

    Unlike :func:`add_up`, it takes any dtype, and checks that the tensors are alike.
    """
    is_inline = tensor.nbytes <= _inline_bytes(control, ranks)
    device = tensor.device if len(ranks) == 1 else "cpu" if is_inline else control.groups.device
    total = tensor.to(device, wide(tensor.dtype), copy=True, memory_format=torch.contiguous_format)
    if len(ranks) == 1:
        return total, facts
    kind = _Packed.of(tensor, -1)
    with control.uninterrupted():
        # A meeting adds up only the arrays that have one key.
        sums, facts = control.combine(where, ({kind: total.view(-1).numpy() if is_inline else None}, facts), ranks)
        if len(sums) > 1:
            check_alike(where, ranks, control.gather(where, kind, ranks))
        if is_inline:
            total.view(-1).numpy()[:] = sums[kind]
        else:
            with control.committed(ranks):
                control.run(where, dist.all_reduce, total, ranks=ranks)
    return total.to(tensor.device), facts


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a sum over ranks neither overflows nor rounds much."""
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point or dtype.is_complex else torch.int64)


def summable(tensor: Tensor) -> np.ndarray:
    """The values as an array, which a meeting adds up. NumPy has no bfloat16."""
    return tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32)).resolve_conj().numpy()


def broadcast(control: Control, where: Where, tensor: Tensor, source: int, ranks: Ranks) -> Tensor:
    """The tensor of rank ``source``. On that rank the result is ``tensor`` itself, detached."""
    tensor = tensor.detach()
    if len(ranks) == 1:
        return tensor
    is_source = source == control.rank
    own = _Packed.of(tensor, _inline_bytes(control, ranks) if is_source else -1)  # no other rank sends data
    own_kind = source, own.dtype, own.shape
    kinds, offers = control.combine(where, ({own_kind}, {source: own.data}), ranks)
    if len(kinds) > 1:
        sources, found = zip(*control.gather(where, (source, own._replace(data=None)), ranks))
        if len(set(sources)) > 1:
            raise RuntimeError(
                f"The ranks are out of step at {where}: they name the sources {sources}. Give all the same."
            )
        check_alike(where, ranks, found)
    packed = own._replace(data=offers[source])
    if packed.data is not None:
        return tensor if is_source else packed.tensor(tensor.device)
    with control.together():
        arrived = _to_all(control, where, tensor, {source: packed}, ranks)[source]
    return tensor if is_source else arrived.to(tensor.device)


def whole_rows(control: Control, where: Where, shard: Tensor, row_map: RowMap) -> Iterator[Tensor]:
    """Consecutive CPU chunks of the tensor that the ranks hold a ``shard`` of. Every rank gets and reads them all."""
    step = rows_of_each_rank(_CHUNK_BYTES, bytes_per_row(shard), control.size)
    for start in range(0, row_map.height, step):
        parts = gather(control, where, shard[start : start + step])
        chunk = torch.empty((sum(map(len, parts)), *shard.shape[1:]), dtype=shard.dtype, device="cpu")
        for rank, part in enumerate(parts):
            row_map.share(rank, chunk).copy_(part)
        yield chunk


def bytes_per_row(tensor: Tensor) -> int:
    return tensor.shape[1:].numel() * tensor.itemsize


def rows_of_each_rank(total_bytes: int, row_bytes: int, ranks: int) -> int:
    """How many rows each rank gives, if all together should have about ``total_bytes``. It is at least one."""
    return max(1, total_bytes // max(1, row_bytes * ranks))


def check_alike(where: Where, ranks: Ranks, parts: Sequence[Tensor | _Packed]) -> None:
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


def _to_all(control: Control, where: Where, own: Tensor, large: dict[int, _Packed], ranks: Ranks) -> dict[int, Tensor]:
    """Each rank that has a ``large`` tensor broadcasts it on the process group."""
    device = control.groups.device
    parts = {}
    for rank, packed in large.items():
        parts[rank] = own.to(device) if rank == control.rank else packed.tensor(device)
    data = {rank: _bytes(part) for rank, part in parts.items()}
    with control.announced(where, ranks):
        for rank, some in data.items():
            for chunk in some.split(_CHUNK_BYTES):  # pings share the connection, and must not wait long
                control.run(where, dist.broadcast, chunk, rank, ranks=ranks)
    return parts


def _bytes(tensor: Tensor) -> Tensor:
    """Backends take every dtype this way."""
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)
