"""A softmax over some rows and its gradients, one block of logits at a time, in torch ops for any device.

A sample's target is kept apart from the rest of the rows. Its probability minus one would otherwise lose all digits in
half precision, where that probability is near one.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.kernels.arguments import wide

_CPU_BLOCK_ELEMENTS = 1 << 18
"""So few logits stay in a core's cache between the operations on them."""
_GPU_BLOCK_ELEMENTS = 1 << 25
_FLOOR = -50.0
"""A logit so far below the top has probability zero. A CPU takes up to 100 times as long on subnormal numbers."""


class Samples(NamedTuple):
    """The samples to score. The work runs on the device of `hidden`, and the logits are rounded to its dtype."""

    hidden: Tensor
    targets: Tensor
    """Each sample's target among the rows at hand, or -1 if it is elsewhere."""
    bias: Tensor
    """At least one entry for each row, or none at all."""


class Summary(NamedTuple):
    """What a softmax needs of some rows. A row's *mass* for a sample is `exp(logit - top)`."""

    top: Tensor
    """Each sample's largest logit."""
    rest: Tensor
    """The mass of all rows but its target."""
    rest_rows: Tensor
    """The sum of those rows, each times its mass. Like `target_rows`, it has no columns unless it was asked for."""
    target_logits: Tensor
    """Zero where the target is elsewhere, as in `target_rows`."""
    target_rows: Tensor
    row_sum: Tensor
    """One vector, the sum of all rows."""


class LogitGradient(NamedTuple):
    """The gradient of each sample's logits, in factors."""

    top: Tensor
    of_mass: Tensor
    """A row that is not the target gets its mass times this."""
    of_target: Tensor
    of_all: Tensor
    """Every row gets this besides, from label smoothing. Without that it is empty."""


class _ScoredRows(NamedTuple):
    """Some consecutive rows, and every sample's logits for them."""

    span: slice
    rows: Tensor
    logits: Tensor
    """By sample and row. All blocks use the same memory."""
    targets: tuple[Tensor, Tensor] | None
    """The samples whose target is here, and its place among the block's rows."""


def summarize(rows: Tensor, samples: Samples, with_rows: bool) -> Summary:
    n, width = samples.hidden.shape
    like = samples.hidden.new_empty(0, dtype=wide(samples.hidden.dtype))
    top = like.new_full((n,), torch.finfo(like.dtype).min)  # and not -inf, which a bias may make of a whole block
    rest = like.new_zeros(n)
    target_logits = like.new_zeros(n)
    row_sum = like.new_zeros(width)
    rest_rows, target_rows = like.new_zeros(2, n, width if with_rows else 0)
    for block in _blocks(rows, samples):
        if block.targets is not None:
            aiming, places = block.targets
            target_logits[aiming] = block.logits[aiming, places]
            if with_rows:
                target_rows[aiming] = block.rows[places].to(like.dtype)
        earlier_top = top
        top = torch.maximum(top, block.logits.amax(1))
        shrinking = _exp_(earlier_top - top)
        masses = _masses(block, top)
        rest = torch.addcmul(masses.sum(1), rest, shrinking)
        row_sum += block.rows.sum(0, dtype=like.dtype)
        if with_rows:
            _add_product(rest_rows.mul_(shrinking[:, None]), masses, block.rows)
    return Summary(top, rest, rest_rows, target_logits, target_rows, row_sum)


def merge(parts: list[Summary]) -> Summary:
    """The summary of all the parts' rows."""
    if len(parts) == 1:
        return parts[0]
    tops, rests, rest_rows, *sums = map(torch.stack, zip(*parts))
    return Summary(*merge_rests(tops, rests, rest_rows), *[each.sum(0) for each in sums])


def merge_rests(tops: Tensor, rests: Tensor, rest_rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Those fields of a summary, from those of its parts, which are stacked. It overwrites the last two."""
    top = tops.amax(0)
    shrinking = _exp_(tops - top)
    return top, rests.mul_(shrinking).sum(0), rest_rows.mul_(shrinking[..., None]).sum(0)


def add_gradients(
    rows: Tensor, samples: Samples, logit_gradient: LogitGradient, of_rows: Tensor | None, of_bias: Tensor | None
) -> None:
    """The parts of a logit's gradient are added before the product, in which a frequent target's nearly cancel."""
    top, of_mass, of_target, of_all = logit_gradient
    hidden = samples.hidden.to(_product_dtype(samples.hidden.dtype))
    for block in _blocks(rows, samples):
        grads = _masses(block, top).mul_(of_mass[:, None])
        if block.targets is not None:
            grads[block.targets] = of_target[block.targets[0]]
        if len(of_all):
            grads += of_all[:, None]
        if of_rows is not None:
            _add_product(of_rows[block.span], grads.T, hidden)
        if of_bias is not None:
            of_bias[block.span] += grads.sum(0)


def _blocks(rows: Tensor, samples: Samples) -> Iterator[_ScoredRows]:
    """Both passes take the same blocks, so they round alike. That matters where the logits are very large."""
    hidden, targets, bias = samples
    if not len(hidden):
        return
    hidden = hidden.clone()  # its alignment in memory may change the rounding too
    block_elements = _CPU_BLOCK_ELEMENTS if hidden.is_cpu else _GPU_BLOCK_ELEMENTS
    step = max(1, block_elements // max(hidden.shape))
    targets, order = targets.sort()
    places = targets % step
    bounds = torch.searchsorted(targets, torch.arange(0, len(rows) + step, step, device=hidden.device)).tolist()
    room = hidden.new_empty(len(hidden) * min(step, len(rows)))
    for start, (low, high) in zip(range(0, len(rows), step), pairwise(bounds)):
        span = slice(start, min(start + step, len(rows)))
        some = rows[span].to(hidden)
        logits = room[: len(hidden) * len(some)].view(len(hidden), len(some))
        if len(bias):
            torch.addmm(bias[span], hidden, some.T, out=logits)
        else:
            torch.mm(hidden, some.T, out=logits)
        aims = (order[low:high], places[low:high]) if low < high else None
        yield _ScoredRows(span, some, logits.to(wide(hidden.dtype)), aims)


def _masses(block: _ScoredRows, top: Tensor) -> Tensor:
    """The block's masses, which overwrite its logits. They are zero for the targets."""
    masses = _exp_(block.logits.sub_(top[:, None]))
    if block.targets is not None:
        masses[block.targets] = 0
    return masses


def _exp_(differences: Tensor) -> Tensor:
    """`exp` in place, with exactly zero below `_FLOOR`."""
    return torch.threshold_(differences.clamp_(_FLOOR - 1, 0).exp_(), math.exp(_FLOOR), 0)


def _add_product(total: Tensor, masses: Tensor, vectors: Tensor) -> None:
    dtype = _product_dtype(vectors.dtype)
    if (total.dtype, total.device) == (dtype, masses.device):
        total.addmm_(masses.to(dtype), vectors.to(dtype))
    else:
        total += (masses.to(dtype) @ vectors.to(dtype)).to(total.device)


def _product_dtype(dtype: torch.dtype) -> torch.dtype:
    """In float16, the masses of a large table would underflow."""
    return torch.float32 if dtype == torch.float16 else dtype
