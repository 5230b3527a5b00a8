"""``F.embedding`` and ``F.embedding_bag`` on a sharded table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.distributed.transport import Reading
from lightning_sharedemb.embedding.table import Table


class Bags(NamedTuple):
    """How ids are pooled. ``offsets`` ends with the number of ids."""

    offsets: Tensor
    weights: Tensor | None
    mean: bool


def embedding(table: Table, ids: Tensor, padding_idx: int | None, trainable: bool) -> Tensor:
    rows = _look_up(table, _checked(table, ids), _padding(table, padding_idx), None, trainable)
    return rows.view(*ids.shape, table.width)


def embedding_bag(
    table: Table,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
    trainable: bool,
) -> Tensor:
    flat, padding_idx = _checked(table, ids), _padding(table, padding_idx)
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}.")
    if weights is not None and mode != "sum":
        raise NotImplementedError(f"per_sample_weights needs mode='sum', as in nn.EmbeddingBag, not mode={mode!r}.")
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(f"per_sample_weights has shape {tuple(weights.shape)}. Give that of ids, {tuple(ids.shape)}.")
    bounds, total = _bounds(ids, offsets, include_last_offset)
    flat = flat if total == flat.numel() else flat[:total]
    weights = None if weights is None else weights.reshape(-1)[:total].to(table.rows.dtype).contiguous()
    if padding_idx is not None:
        kept = flat != padding_idx
        bounds = F.pad(kept.cumsum(0), (1, 0))[bounds]
        flat, weights = flat[kept], None if weights is None else weights[kept]
    if mode == "max" or (weights is not None and weights.requires_grad and torch.is_grad_enabled()):
        return bag_of_distinct_rows(
            lambda distinct: _look_up(table, distinct, None, None, trainable),
            flat,
            None,
            offsets=bounds,
            per_sample_weights=weights,
            mode=mode,
            include_last_offset=True,
        )
    return _look_up(
        table, flat, None, Bags(bounds, None if weights is None else weights.detach(), mode == "mean"), trainable
    )


def bag_of_distinct_rows(
    look_up: Callable[[Tensor], Tensor], ids: Tensor, padding_idx: int | None, **options: Any
) -> Tensor:
    """Let torch pool a small dense copy of the rows in use. It covers what the pooling kernel and sparse bags lack."""
    distinct, inverse = ids.unique(return_inverse=True)
    padding = [] if padding_idx is None else (distinct == padding_idx).nonzero().flatten().tolist()
    return F.embedding_bag(
        inverse.to(ids.dtype), look_up(distinct), padding_idx=padding[0] if padding else None, **options
    )


def _checked(table: Table, ids: Tensor) -> Tensor:
    world = table.world
    world.check_process("a lookup")
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(
            f"rank {world.rank} looked up ids of type {getattr(ids, 'dtype', type(ids).__name__)} in '{table.name}'."
            " The table was not changed.\nPass a tensor of int64 or int32 ids, for example `ids.long()`."
        )
    flat = ids.long().contiguous().view(-1)
    if (wrong := kernels.out_of_range(flat, table.count)) is not None:
        raise IndexError(
            f"rank {world.rank} looked up id {wrong} in '{table.name}', which has rows 0 to {table.count - 1}."
            " The table was not changed.\nCheck that the vocabulary and num_embeddings agree."
        )
    return flat


def _padding(table: Table, padding_idx: int | None) -> int | None:
    return padding_idx if padding_idx is None or padding_idx >= 0 else padding_idx + table.count


def _bounds(ids: Tensor, offsets: Tensor | None, include_last_offset: bool) -> tuple[Tensor, int]:
    """Where each bag starts and the last one ends, and that end as a number."""
    if ids.dim() == 2 and offsets is None:
        total, size = ids.numel(), ids.shape[1]
        if not size:
            return ids.new_zeros(len(ids) + 1, dtype=torch.int64), 0
        return torch.arange(0, total + 1, size, device=ids.device), total
    if ids.dim() != 1 or offsets is None or offsets.dim() != 1 or offsets.dtype not in (torch.int64, torch.int32):
        raise ValueError("Bags need 2-D ids and no offsets, or 1-D ids and 1-D integer offsets.")
    bounds = offsets.to(ids.device, torch.int64).contiguous()
    if not include_last_offset:
        bounds = F.pad(bounds, (0, 1), value=len(ids) if len(bounds) else 0)
    if len(bounds):
        first, last, falls = torch.stack([bounds[0], bounds[-1], (bounds.diff() < 0).sum()]).tolist()
        if first == 0 and last <= len(ids) and not falls:
            return bounds, last
    raise ValueError(f"offsets must start at 0, never fall, and not pass the number of ids, {len(ids)}.")


def _look_up(table: Table, ids: Tensor, padding_idx: int | None, bags: Bags | None, trainable: bool) -> Tensor:
    reading = _read(table, ids)
    if not (trainable and torch.is_grad_enabled()):
        return _combine(reading, bags)
    # The weight itself stays out of the graph: this leaf only makes autograd call us back.
    return _Lookup.apply(torch.empty(0, requires_grad=True), ids, table, reading, padding_idx, bags)


def _read(table: Table, ids: Tensor) -> Reading:
    device = table.rows.device
    assert table.shard is not None
    if ids.device == device:
        return table.shard.read(ids)
    distinct = kernels.distinct(ids, 1, table.count)  # each row crosses between the devices once
    return Reading(_combine(table.shard.read(distinct.rows.to(device)), None).to(ids.device), distinct.inverse)


def _combine(reading: Reading, bags: Bags | None) -> Tensor:
    if bags is None:
        return kernels.gather(reading.source, reading.position)
    return kernels.pool(reading.source, reading.position, *bags)


class _Lookup(torch.autograd.Function):
    """Backward sums the gradients of repeated ids into a parcel for their owners. It never changes the table."""

    @staticmethod
    def forward(
        ctx: Any, leaf: Tensor, ids: Tensor, table: Table, reading: Reading, padding_idx: int | None, bags: Bags | None
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table, ctx.padding_idx, ctx.bags = table, padding_idx, bags
        ctx.distinct = reading.distinct if padding_idx is None else None
        ctx.ranks = len(table.world.running or table.world.everyone)  # a model's loss is the mean over its ranks
        return _combine(reading, bags)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        table: Table = ctx.table
        if table.gradient is None or table.transport is None:
            raise RuntimeError(f"'{table.name}' is sharded, so only a run can train it. For a copy, use `to_plain`.")
        if not table.gradient.wanted():
            return (None,) * 6
        (ids,) = ctx.saved_tensors
        distinct = ctx.distinct or kernels.distinct(ids, table.world.size, table.count, ctx.padding_idx)
        dtype = torch.promote_types(grad.dtype, torch.float32)
        parcel = table.transport.parcel(table.key, distinct.rows, distinct.counts, table.width, dtype)
        sums = (
            parcel.values
            if parcel.values.device == grad.device
            else torch.empty_like(parcel.values, device=grad.device)
        )
        kernels.sum_rows(sums, distinct.inverse, grad.detach(), table.gradient.scale / ctx.ranks, *(ctx.bags or ()))
        if sums is not parcel.values:
            parcel.values.copy_(sums)
        table.gradient.parcels.append(parcel)
        return (None,) * 6
