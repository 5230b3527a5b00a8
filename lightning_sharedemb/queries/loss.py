"""Each sample's loss, in the autograd graph."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.kernels.softmax import LogitGradient, Samples, Summary
from lightning_sharedemb.queries import scoring
from lightning_sharedemb.table import graph
from lightning_sharedemb.table.features import Feature
from lightning_sharedemb.table.table import Table


class Losses(torch.autograd.Function):
    """The cross-entropy of each of a matrix of samples against all rows of ``weight``.

    ``feature`` is that of a sharded weight, and else ``None``. ``bias`` may be empty. Backward computes the gradients
    of ``hidden`` and ``bias``. For a sharded weight it only records the samples.
    """

    @staticmethod
    @override
    def forward(
        ctx: Any,
        weight: Tensor,
        hidden: Tensor,
        targets: Tensor,
        bias: Tensor,
        smoothing: float,
        feature: Feature | None,
        is_recorded: bool,
    ) -> Tensor:
        rows = weight.detach() if feature is None else feature.table
        with_rows = is_recorded and ctx.needs_input_grad[1]
        summary = scoring.summarize(rows, Samples(hidden, targets, bias), with_rows)

        ctx.save_for_backward(weight if feature is None else None, hidden, targets, bias, *summary)
        ctx.smoothing = smoothing
        ctx.feature = feature
        if feature is not None:
            ctx.version = feature.table.version
            ctx.ranks = len(feature.table.control.running)

        aim = summary.target_logits - summary.top
        if smoothing:
            logit_sum = hidden.to(aim.dtype) @ summary.row_sum + bias.sum(dtype=aim.dtype)
            aim = (1 - smoothing) * aim + smoothing * (logit_sum / len(weight) - summary.top)
        return _total_mass(summary).log() - aim

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(grad.device.type, enabled=False):
            of_rows, of_hidden, of_bias = _gradients(ctx, grad)
        return of_rows, of_hidden, None, of_bias, None, None, None


@never_compiled
def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    weight, *saved = ctx.saved_tensors
    samples, summary = Samples(*saved[:3]), Summary(*saved[3:])
    feature, smoothing = ctx.feature, ctx.smoothing
    wants_rows, wants_hidden, _, wants_bias = ctx.needs_input_grad[:4]
    destination = graph.Destination.TENSOR if wants_rows else graph.Destination.NOWHERE
    if feature is not None:
        _refuse_changed_rows(feature, ctx.version)
        weight = feature.weight
        if wants_rows:
            destination = graph.destination(feature, ctx.next_functions[0][0])
        gradient = feature.table.gradient
        if destination is graph.Destination.OWNERS and gradient and gradient.is_whole(feature.table.number):
            destination = graph.Destination.TENSOR  # which this rank can add to it

    if torch.is_grad_enabled():
        grads = _differentiable(weight, samples, smoothing, grad)
        return (None, *grads[1:]) if destination is graph.Destination.NOWHERE else grads

    total = _total_mass(summary)
    of_mass, of_target = grad / total, grad * (smoothing - summary.rest / total)
    of_all = grad * (-smoothing / len(weight)) if smoothing else grad.new_empty(0)
    logit_gradient = LogitGradient(summary.top, of_mass, of_target, of_all)
    of_hidden = _of_hidden(summary, logit_gradient) if wants_hidden else None
    of_bias = total.new_zeros(len(weight)) if wants_bias else None
    of_rows = None
    if destination is graph.Destination.OWNERS:
        _record(feature.table, samples, logit_gradient, ctx.ranks)
    elif destination is graph.Destination.TENSOR and feature is None:
        of_rows = total.new_zeros(weight.shape, device=weight.device)
    elif destination is graph.Destination.TENSOR:
        use = "A gradient of `cross_entropy` for a hook, for `autograd.grad` or for a whole `weight.grad`"
        of_rows = feature.table.room_for(use, weight.shape, total.dtype, weight.device).zero_()
    rows = weight.detach() if feature is None else feature.table
    scoring.add_gradients(rows, samples, logit_gradient, of_rows, of_bias)
    return of_rows, of_hidden, of_bias


def _of_hidden(summary: Summary, logit_gradient: LogitGradient) -> Tensor:
    grad = logit_gradient.of_mass[:, None] * summary.rest_rows
    grad.addcmul_(logit_gradient.of_target[:, None], summary.target_rows)
    return grad.addr_(logit_gradient.of_all, summary.row_sum) if len(logit_gradient.of_all) else grad


def _record(table: Table, samples: Samples, logit_gradient: LogitGradient, ranks: int) -> None:
    """A model's loss is the mean over its ``ranks``."""
    gradient = table.gradient
    if gradient is not None and gradient.is_wanted():
        top, *factors = logit_gradient
        scaled = LogitGradient(top, *[factor * (gradient.outgoing.scale / ranks) for factor in factors])
        gradient.outgoing.add_scorings(table.number, scoring.parts(table.row_map, samples, scaled))


def _differentiable(weight: Tensor, samples: Samples, smoothing: float, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients for ``create_graph=True``. The graph has to keep all logits, so this builds them."""
    hidden, targets, bias = samples
    rows = weight.to(hidden.device, hidden.dtype)
    found = F.linear(hidden, rows, bias if len(bias) else None).softmax(1, dtype=grad.dtype)
    wanted = F.one_hot(targets, len(rows)).to(grad.dtype) * (1 - smoothing) + smoothing / len(rows)
    of_logits = (grad[:, None] * (found - wanted)).to(hidden.dtype)
    return (of_logits.T @ hidden).to(weight.device), of_logits @ rows, of_logits.sum(0)


def _refuse_changed_rows(feature: Feature, version: int) -> None:
    if feature.table.version != version:
        raise RuntimeError(
            f"{feature} was changed in place between `cross_entropy` and its backward, which needs the same rows."
            " Call backward before the optimizer step or the write."
        )


def _total_mass(summary: Summary) -> Tensor:
    return summary.rest + (summary.target_logits - summary.top).exp()
