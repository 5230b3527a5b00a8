"""Every kernel in torch ops, for any device and dtype. The faster versions are tested against these.

`dispatch` documents the contracts. Half-precision data is computed on in float32 and rounded once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lightning_sharedemb.kernels import buffers

_AVERAGE_BLOCK = 1 << 16  # stays in the cache from the sum to the copies


class Distinct(NamedTuple):
    """The distinct ids of a batch, grouped by owner."""

    rows: Tensor
    """Each distinct id as its owner's local row: owner 0's first, in any order inside a group."""
    inverse: Tensor
    """For each id of the batch, its index in `rows`, or -1 if it was skipped."""
    counts: list[int]
    """The size of each owner's group."""


def out_of_range(ids: Tensor, limit: int) -> int | None:
    if ids.numel() == 0:
        return None
    low, high = torch.stack(torch.aminmax(ids)).tolist()
    return low if low < 0 else high if high >= limit else None


def positions(ids: Tensor, owners: int, stride: int) -> Tensor:
    return (ids // owners).add_(ids % owners, alpha=stride)


def distinct(ids: Tensor, owners: int, limit: int, skip: int | None = None) -> Distinct:
    if owners == 1 and skip is None:  # Spares a GPU ten launches and a second wait.
        rows, inverse = torch.unique(ids, return_inverse=True)
        return Distinct(rows, inverse, [len(rows)])
    # Sorting by position groups the ids by owner. The skipped id sorts last, past every group.
    stride = max(1, -(-limit // owners))
    keys = positions(ids, owners, stride)
    if skip is not None:
        keys.masked_fill_(ids == skip, owners * stride)
    keys, inverse = torch.unique(keys, return_inverse=True)
    bounds = torch.searchsorted(keys, torch.arange(owners + 1, device=ids.device) * stride)
    counts = bounds.diff().tolist()
    total = sum(counts)
    if total < len(keys):
        inverse.masked_fill_(inverse == total, -1)
    return Distinct(keys[:total] % stride, inverse, counts)


def gather(source: Tensor, index: Tensor) -> Tensor:
    if not source.is_cpu:
        return source.index_select(0, index)
    out = buffers.empty((index.numel(), source.shape[1]), source.dtype, source.device)
    return torch.index_select(source, 0, index, out=out)


def pool(source: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool) -> Tensor:
    if index.numel() == 0 or source.numel() == 0:
        return source.new_zeros(offsets.numel() - 1, source.shape[1])
    mode = "mean" if mean and weights is None else "sum"
    out = functional.embedding_bag(index, source, offsets[:-1], mode=mode, per_sample_weights=weights)
    if mean and weights is not None:
        out /= offsets.diff().clamp_(min=1)[:, None]
    return out


def sum_rows(
    out: Tensor,
    inverse: Tensor,
    grad: Tensor,
    scale: float,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
    mean: bool = False,
) -> None:
    if out.numel() == 0:
        return
    grad = grad.to(out.dtype)
    if offsets is not None:
        lengths = offsets.diff()
        if mean:
            grad = grad / lengths.clamp(min=1)[:, None]
        grad = grad.repeat_interleave(lengths, dim=0, output_size=inverse.numel())
    if weights is not None:
        grad = grad * weights[:, None]
    # Skipped ids go to a spare first row: selecting the others would copy the gradient and wait for the device.
    sums = buffers.empty((len(out) + 1, out.shape[1]), out.dtype, out.device).zero_()
    torch.mul(sums.index_add_(0, inverse + 1, grad)[1:], scale, out=out)


def merge(pieces: Sequence[tuple[Tensor, Tensor]], limit: int) -> tuple[Tensor, Tensor]:
    first = pieces[0][1]
    if len(pieces) == 1:
        return pieces[0][0].clone(), buffers.empty(first.shape, first.dtype, first.device).copy_(first)
    rows, inverse = torch.unique(torch.cat([rows for rows, _ in pieces]), return_inverse=True)
    sums = buffers.empty((len(rows), first.shape[1]), _wide(first.dtype), first.device).zero_()
    for (_, values), slots in zip(pieces, inverse.split([len(values) for _, values in pieces])):
        sums.index_add_(0, slots, values.to(sums.dtype))
    return rows, sums.to(first.dtype)


def average(vectors: Sequence[Tensor]) -> None:
    for blocks in zip(*(vector.split(_AVERAGE_BLOCK) for vector in vectors)):
        mean = torch.stack(blocks).mean(0)
        for block in blocks:
            block.copy_(mean)


def stream(out: Tensor, source: Tensor) -> None:
    out.copy_(source)


def squared_norm(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dtype=torch.float64).square()


def sgd(table: Tensor, rows: Tensor, grad: Tensor, lr: float, weight_decay: float, sign: float) -> None:
    weight, g = _weight_and_gradient(table, rows, grad, weight_decay, sign)
    _write(table, rows, weight.add_(g, alpha=-lr))


def adagrad(
    table: Tensor, sums: Tensor, rows: Tensor, grad: Tensor, lr: float, eps: float, weight_decay: float, sign: float
) -> None:
    weight, g = _weight_and_gradient(table, rows, grad, weight_decay, sign)
    total = _read(sums, rows).addcmul_(g, g)
    _write(sums, rows, total)
    _write(table, rows, weight.addcdiv_(g, total.sqrt_().add_(eps), value=-lr))


def rowwise_adagrad(
    table: Tensor, sums: Tensor, rows: Tensor, grad: Tensor, lr: float, eps: float, weight_decay: float, sign: float
) -> None:
    weight, g = _weight_and_gradient(table, rows, grad, weight_decay, sign)
    total = _read(sums, rows).add_(g.square().mean(dim=1))
    _write(sums, rows, total)
    _write(table, rows, weight.addcdiv_(g, total.sqrt_().add_(eps)[:, None], value=-lr))


def adam(
    table: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor | None,
    rows: Tensor,
    grad: Tensor,
    step_size: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    shrink: float,
    sign: float,
) -> None:
    weight, g = _weight_and_gradient(table, rows, grad, weight_decay, sign)
    m, v = _read(exp_avg, rows), _read(exp_avg_sq, rows)
    _write(exp_avg, rows, m.add_(g - m, alpha=1 - beta1))
    _write(exp_avg_sq, rows, v.add_(g * g - v, alpha=1 - beta2))
    if max_exp_avg_sq is not None:
        v = torch.maximum(v, _read(max_exp_avg_sq, rows))
        _write(max_exp_avg_sq, rows, v)
    _write(table, rows, weight.mul_(shrink).addcdiv_(m, v.sqrt_().add_(eps), value=-step_size))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _read(source: Tensor, rows: Tensor) -> Tensor:
    return source.index_select(0, rows).to(_wide(source.dtype))


def _write(target: Tensor, rows: Tensor, values: Tensor) -> None:
    target.index_copy_(0, rows, values.to(target.dtype))


def _weight_and_gradient(
    table: Tensor, rows: Tensor, grad: Tensor, weight_decay: float, sign: float
) -> tuple[Tensor, Tensor]:
    weight = _read(table, rows)
    g = grad.to(weight.dtype)
    if sign != 1:
        g = g * sign
    return weight, g.add(weight, alpha=weight_decay) if weight_decay else g
