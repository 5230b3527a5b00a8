"""Each sample's loss, in the autograd graph."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.kernels.softmax import LogitGradient, Summary
from lightning_sharedemb.queries import scoring
from lightning_sharedemb.table import graph
from lightning_sharedemb.table.features import Feature
from lightning_sharedemb.table.scoring import Scoring
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.row_map import RowMap

_SAMPLES_ON_CPU = 1024
_SAMPLES_ON_GPU = 8192
_ELEMENTS_IN_FLIGHT = 1 << 24
"""Of the samples that all ranks send one owner at a time."""


class Losses(torch.autograd.Function):
    """The cross-entropy of each of a matrix of samples, none of them ignored, against all rows of ``weight``.

    ``feature`` is that of a sharded weight, and else ``None``. Backward computes the gradients of ``hidden`` and
    ``bias``. For a sharded weight it only records the samples.
    """

    @staticmethod
    @override
    def forward(
        ctx: Any,
        weight: Tensor,
        hidden: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        smoothing: float,
        feature: Feature | None,
        is_recorded: bool,
    ) -> Tensor:
        count = len(weight)
        rows: Table | Tensor
        if feature is None:
            rows = weight.detach()
            row_map = RowMap(count)
        else:
            rows = feature.table
            row_map = feature.table.row_map
        samples = Scoring(hidden, targets, scoring.bias_by_owner(bias, row_map, hidden))
        summary = _summarize(rows, samples, row_map, with_rows=is_recorded and ctx.needs_input_grad[1])

        ctx.save_for_backward(weight if feature is None else None, hidden, bias, targets, *summary)
        ctx.smoothing = smoothing
        ctx.feature = feature
        ctx.row_map = row_map
        if feature is not None:
            ctx.version = feature.table.version
            ctx.ranks = len(feature.table.control.running)

        aim = summary.target_logits - summary.top
        if smoothing:
            logit_sum = hidden.to(aim.dtype) @ summary.row_sum
            if bias is not None:
                logit_sum += bias.sum(dtype=aim.dtype)
            aim = (1 - smoothing) * aim + smoothing * (logit_sum / count - summary.top)
        return _total_mass(summary).log() - aim

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(grad.device.type, enabled=False):
            return *_gradients(ctx, grad), None, None, None, None


@torch.compiler.disable
def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    weight, hidden, bias, targets, *saved = ctx.saved_tensors
    summary = Summary(*saved)
    feature = ctx.feature
    wants_rows, wants_hidden, wants_bias = ctx.needs_input_grad[:3]
    destination = graph.Destination.TENSOR if wants_rows else graph.Destination.NOWHERE
    if feature is not None:
        _refuse_changed_rows(feature, ctx.version)
        weight = feature.weight
        if wants_rows:
            destination = graph.destination(feature, ctx.next_functions[0][0])

    if torch.is_grad_enabled():
        grads = _differentiable(weight, hidden, bias, targets, ctx.smoothing, grad)
        if destination is graph.Destination.NOWHERE:
            return None, *grads[1:]
        return grads

    logit_gradient = _logit_gradient(summary, grad, ctx.smoothing, ctx.row_map.count)
    of_hidden = _of_hidden(summary, logit_gradient) if wants_hidden else None
    if feature is None or destination is graph.Destination.TENSOR:
        whole = weight.detach()
        row_map = RowMap(ctx.row_map.count)
        samples = Scoring(hidden, targets, scoring.bias_by_owner(bias, row_map, hidden))
        if feature is not None:  # the blocks of a whole copy may round the logits otherwise than the shards' did
            whole = whole.ordinary("A gradient of `cross_entropy` for a hook or for `autograd.grad`")
            logit_gradient = _logit_gradient(
                _summarize(whole, samples, row_map, with_rows=False), grad, ctx.smoothing, row_map.count
            )
        of_rows, of_bias = _whole_gradients(
            whole, samples._replace(logit_gradient=logit_gradient), wants_rows, wants_bias
        )
        return of_rows, of_hidden, of_bias

    scored = Scoring(hidden, targets, scoring.bias_by_owner(bias, ctx.row_map, hidden), logit_gradient)
    if destination is graph.Destination.OWNERS:
        _record(feature, scored, ctx.ranks)
    of_bias = _of_bias(feature.table, scored) if wants_bias else None
    return None, of_hidden, of_bias


def _summarize(rows: Table | Tensor, samples: Scoring, row_map: RowMap, with_rows: bool) -> Summary:
    summaries = [scoring.summarize(rows, part, with_rows) for part in _parts(samples, row_map)]
    *by_sample, row_sums = zip(*summaries)  # the sum of the rows is the same in every part
    return Summary._make([*map(torch.cat, by_sample), row_sums[0]])


def _logit_gradient(summary: Summary, grad: Tensor, smoothing: float, count: int) -> LogitGradient:
    total = _total_mass(summary)
    return LogitGradient(
        summary.top, grad / total, grad * (smoothing - summary.rest / total), grad * (-smoothing / count)
    )


def _of_bias(table: Table, scored: Scoring) -> Tensor:
    return reduce(torch.add, (scoring.bias_gradient(table, part) for part in _parts(scored, table.row_map)))


def _of_hidden(summary: Summary, logit_gradient: LogitGradient) -> Tensor:
    grad = logit_gradient.of_mass[:, None] * summary.rest_rows
    return grad.addcmul_(logit_gradient.of_target[:, None], summary.target_rows).addr_(
        logit_gradient.of_all, summary.row_sum
    )


def _record(feature: Feature, scored: Scoring, ranks: int) -> None:
    """A model's loss is the mean over its ``ranks``."""
    table, gradient = feature.table, feature.table.gradient
    if gradient is None or not gradient.is_wanted():
        return
    assert scored.logit_gradient is not None
    top, *factors = scored.logit_gradient
    scaled = LogitGradient(top, *[factor * (gradient.outgoing.scale / ranks) for factor in factors])
    gradient.outgoing.add_scorings(table.number, _parts(scored._replace(logit_gradient=scaled), table.row_map))


def _whole_gradients(
    rows: Tensor, scored: Scoring, wants_rows: bool, wants_bias: bool
) -> tuple[Tensor | None, Tensor | None]:
    assert scored.logit_gradient is not None
    like = scored.logit_gradient.top
    of_rows = like.new_zeros(rows.shape, device=rows.device) if wants_rows else None
    of_bias = like.new_zeros(len(rows)) if wants_bias else None
    if wants_rows or wants_bias:
        for part in _parts(scored, RowMap(len(rows))):
            scoring.add_whole_gradients(rows, part, of_rows, of_bias)
    return of_rows, of_bias


def _differentiable(
    weight: Tensor, hidden: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients for ``create_graph=True``. The graph has to keep all logits, so this builds them."""
    rows = weight.to(hidden.device, hidden.dtype)
    wanted = F.one_hot(targets, len(rows)).to(grad.dtype) * (1 - smoothing) + smoothing / len(rows)
    logit_gradient = (grad[:, None] * (F.linear(hidden, rows, bias).softmax(1, dtype=grad.dtype) - wanted)).to(
        hidden.dtype
    )
    of_rows = (logit_gradient.T @ hidden).to(weight.device)
    of_hidden = logit_gradient @ rows
    of_bias = None if bias is None else logit_gradient.sum(0)
    return of_rows, of_hidden, of_bias


def _refuse_changed_rows(feature: Feature, version: int) -> None:
    if feature.table.version != version:
        raise RuntimeError(
            f"{feature} was changed in place between `cross_entropy` and its backward, which needs the same rows."
            " Call backward before the optimizer step or the write."
        )


def _parts(everything: Scoring, row_map: RowMap) -> Iterator[Scoring]:
    """Equal runs of the samples, each of which is scored at once. There is one even without samples."""
    hidden, targets, bias, logit_gradient = everything
    most = _SAMPLES_ON_CPU if hidden.is_cpu else _SAMPLES_ON_GPU
    most = max(1, min(most, _ELEMENTS_IN_FLIGHT // (row_map.ranks * hidden.shape[1])))
    count = max(1, -(-len(hidden) // most))
    split = [tensor.tensor_split(count) for tensor in (hidden, targets, *(logit_gradient or ()))]
    for some_hidden, some_targets, *factors in zip(*split):
        yield Scoring(some_hidden, some_targets, bias, LogitGradient(*factors) if logit_gradient else None)


def _total_mass(summary: Summary) -> Tensor:
    return summary.rest + (summary.target_logits - summary.top).exp()
