"""A softmax over some rows and its gradients, with the results of `kernels/softmax.py`.

For narrow rows it is attention with the rows as keys and values, and no logit reaches memory. A wide row does not fit
a program's registers, so cuBLAS makes the logits of a block of rows, and one pass turns them into masses.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_sharedemb.kernels import softmax
from lightning_sharedemb.kernels.cuda import attention, logits
from lightning_sharedemb.kernels.softmax import LogitGradient, Samples, Summary


def summarize(rows: Tensor, samples: Samples, with_rows: bool) -> Summary:
    if not len(rows) or not len(samples.hidden):
        return softmax.summarize(rows, samples, with_rows)
    samples = _packed(samples)
    target_rows, target_logits = _of_targets(rows, samples)
    lowest = torch.finfo(torch.float32).min  # and not -inf, which a bias may make of all logits so far
    top = target_logits.masked_fill(samples.targets < 0, lowest).clamp_(min=lowest)
    way = attention if attention.fits(samples.hidden) else logits
    rest = way.start_rest(samples.hidden, top, len(rows), with_rows)
    row_sum = top.new_zeros(rows.shape[1])
    for _, some, scored in _blocks(rows, samples, way.block_rows(rows.shape[1])):
        way.add_to_rest(some, scored, *rest)
        row_sum += some.sum(0, dtype=torch.float32)
    target_rows = target_rows if with_rows else top.new_empty(len(top), 0)
    return Summary(*softmax.merge_rests(*rest), target_logits, target_rows, row_sum)


def add_gradients(
    rows: Tensor, samples: Samples, logit_gradient: LogitGradient, of_rows: Tensor | None, of_bias: Tensor | None
) -> None:
    if not len(samples.hidden):
        return
    samples, logit_gradient = _packed(samples), LogitGradient(*map(Tensor.contiguous, logit_gradient))
    way, top = attention if attention.fits(samples.hidden) else logits, logit_gradient.top
    for span, some, scored in _blocks(rows, samples, way.block_rows(rows.shape[1])):
        own = None if of_rows is None else of_rows[span]
        room = own
        if own is not None and not (_is_packed(own) and (own.device, own.dtype) == (top.device, top.dtype)):
            room = top.new_zeros(own.shape)
        way.add_to_gradients(some, scored, logit_gradient, room, None if of_bias is None else of_bias[span])
        if own is not None and room is not None and room is not own:
            own += room.to(own.device)


def _is_packed(rows: Tensor) -> bool:
    """Kernels read such rows many bytes at a time."""
    return rows.is_contiguous() and rows.data_ptr() % 16 == 0


def _packed(samples: Samples) -> Samples:
    """Both passes must round alike, and the alignment of `hidden` in memory may change that."""
    hidden, targets, bias = samples
    return Samples(hidden.clone(memory_format=torch.contiguous_format), targets, bias.contiguous())


def _of_targets(rows: Tensor, samples: Samples) -> tuple[Tensor, Tensor]:
    """Their rows and logits, in float32. Both are zero for a target that is elsewhere."""
    hidden, targets, bias = samples
    is_elsewhere, places = targets < 0, targets.clamp(min=0)
    target_rows = rows.index_select(0, places.to(rows.device)).to(hidden).float().masked_fill_(is_elsewhere[:, None], 0)
    found = (target_rows * hidden).sum(1)
    if len(bias):
        found += bias[places]
    return target_rows, found.to(hidden.dtype).float().masked_fill_(is_elsewhere, 0)


def _blocks(rows: Tensor, samples: Samples, step: int) -> Iterator[tuple[slice, Tensor, Samples]]:
    """Each block's place, its packed rows in the dtype of the logits, and the samples as it numbers its rows."""
    hidden, targets, bias = samples
    for start in range(0, len(rows), step):
        span = slice(start, min(start + step, len(rows)))
        some = rows[span].to(hidden)
        some = some if _is_packed(some) else some.clone(memory_format=torch.contiguous_format)
        yield span, some, Samples(hidden, targets - start, bias[span])
