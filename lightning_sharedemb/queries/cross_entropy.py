"""``cross_entropy`` as users call it: its checks, ignored samples and reductions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.kernels.arguments import IdRange
from lightning_sharedemb.queries.loss import Losses
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.features import Feature

_REDUCTIONS = ("mean", "sum", "none")
_WORTH_A_WAIT = 1 << 38
"""Samples times rows times width. With less work, a lone GPU trains on ignored samples too, and spares their count."""


def cross_entropy(
    weight: Tensor,
    feature: Feature | None,
    hidden: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
) -> Tensor:
    """``feature`` is that of a sharded weight, and else ``None``."""
    name = "the table" if feature is None else str(feature)
    _check_samples(name, weight, hidden, targets)
    _check_options(name, weight, bias, ignore_index, label_smoothing, reduction)
    dtype, is_mixed = _dtype_of_logits(name, weight, hidden, bias)
    samples = hidden.reshape(-1, hidden.shape[-1])
    ids = targets.reshape(-1).to(hidden.device, torch.int64)
    if torch_compat.inside_transform() or (feature is not None and feature.table.first_values is not None):
        logits = F.linear(samples, weight, bias)
        loss = F.cross_entropy(
            logits, ids, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )
        return loss.view(targets.shape) if reduction == "none" else loss

    device = weight.device if feature is None else feature.table.group.device_for(hidden)
    is_ignored, kept = ids == ignore_index, None
    # A postponed error holds back only this rank's update, so with other ranks it cannot wait.
    errors = DeviceErrors.postponing if Control.active and Control.active.size == 1 else None
    if errors and samples.numel() * len(weight) < _WORTH_A_WAIT:
        samples, ids = samples.masked_fill(is_ignored[:, None], 0), ids.masked_fill(is_ignored, 0)
    else:
        kept = (~is_ignored).nonzero()[:, 0]
        samples, ids = samples.index_select(0, kept), ids[kept]
    ids = _checked(errors or DeviceErrors(device), ids.to(device), name, len(weight), ignore_index)
    bias = torch.empty(0, dtype=dtype, device=device) if bias is None else bias.to(device, dtype)
    arguments = samples.to(device, dtype), ids, bias, label_smoothing, feature, torch.is_grad_enabled()
    with torch.autocast(device.type, enabled=False):
        losses = Losses.apply(weight, *arguments).to(hidden.device)

    if kept is None:
        losses = losses.masked_fill(is_ignored, 0)
    else:
        losses = losses.new_zeros(len(is_ignored)).index_copy(0, kept, losses)
    if reduction == "none":
        loss = losses.view(targets.shape)
    elif reduction == "mean":
        loss = losses.sum() / (~is_ignored).sum()
    else:
        loss = losses.sum()
    return loss if is_mixed else loss.to(dtype)


def linear_cross_entropy(feature: Feature, hidden: Tensor, target: Tensor, **options: Any) -> Any:
    """``options`` are those of the torch function. ``NotImplemented`` stands for a call that needs all logits."""
    class_weights = options["weight"]
    smoothing = options["label_smoothing"]
    reduction = options["reduction"]
    if target.is_floating_point() or (class_weights is not None and smoothing):
        return NotImplemented
    assert feature.weight is not None
    ignore_index = -100 if options["ignore_index"] is None else options["ignore_index"]
    arguments = feature.weight, feature, hidden, target, options.get("linear_bias"), ignore_index, smoothing
    if class_weights is None:
        return cross_entropy(*arguments, reduction)
    if class_weights.shape != (feature.table.count,) or reduction not in _REDUCTIONS:
        return NotImplemented  # torch raises the error
    losses = cross_entropy(*arguments, "none")
    is_ignored = target == ignore_index
    weights = class_weights[target.long().masked_fill(is_ignored, 0)].masked_fill(is_ignored, 0)
    if reduction == "none":
        return losses * weights
    total = (losses * weights).sum()
    return total if reduction == "sum" else total / weights.sum()


def _checked(errors: DeviceErrors, targets: Tensor, name: str, count: int, ignore_index: int) -> Tensor:
    """Until a postponed error is raised, a bad target counts as 0."""

    def explain(_: int, target: int) -> Exception:
        return IndexError(
            f"cross_entropy got the target {target}, but {name} has rows 0 to {count - 1}. Check that the vocabulary"
            f" and num_embeddings agree, and mark padding with ignore_index ({ignore_index})."
        )

    id_range = IdRange(end=1, table_rows=count, start=0, padding=-1)
    return errors.checked(explain, targets.device, kernels.locate, targets.contiguous(), (id_range,)).clamp_(min=0)


def _check_samples(name: str, weight: Tensor, hidden: Tensor, targets: Tensor) -> None:
    if not isinstance(hidden, Tensor) or not hidden.is_floating_point():
        raise TypeError(f"cross_entropy got hidden of type {_type_of(hidden)}. Pass a floating-point tensor.")
    if hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"cross_entropy got hidden of shape {tuple(hidden.shape)}, but the rows of {name} have width"
            f" {weight.shape[1]}. Pass vectors of that width along the last dimension."
        )
    if not isinstance(targets, Tensor) or targets.dtype not in (torch.int64, torch.int32, torch.uint8):
        raise TypeError(f"cross_entropy got targets of type {_type_of(targets)}. Pass a tensor of int64 ids.")
    if targets.shape != hidden.shape[:-1]:
        raise ValueError(
            f"cross_entropy got targets of shape {tuple(targets.shape)} for hidden of shape {tuple(hidden.shape)}."
            f" Pass one id for each vector, in the shape {tuple(hidden.shape[:-1])}."
        )


def _check_options(
    name: str, weight: Tensor, bias: Tensor | None, ignore_index: int, label_smoothing: float, reduction: str
) -> None:
    if bias is not None and not (isinstance(bias, Tensor) and bias.is_floating_point()):
        raise TypeError(f"cross_entropy got a bias of type {_type_of(bias)}. Pass a floating-point tensor.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"cross_entropy got a bias of shape {tuple(bias.shape)}, but {name} has {len(weight)} rows. Pass a vector"
            " with an entry for each id, on every rank."
        )
    if ignore_index is None:
        raise TypeError("ignore_index=None is no id. Leave it out, which ignores only the target -100.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing={label_smoothing} is outside 0 to 1.")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction={reduction!r} is unknown. Use 'mean', 'sum' or 'none'.")


def _dtype_of_logits(name: str, weight: Tensor, hidden: Tensor, bias: Tensor | None) -> tuple[torch.dtype, bool]:
    """That which ``F.linear`` would give, and whether autocast has chosen it."""
    dtypes = {each.dtype for each in (weight, hidden, bias) if each is not None}
    if torch.is_autocast_enabled(hidden.device.type) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(hidden.device.type), True
    if len(dtypes) > 1:
        of_bias = "" if bias is None else f" and a bias of {bias.dtype}"
        raise TypeError(
            f"cross_entropy got hidden of {hidden.dtype}{of_bias}, but {name} holds {weight.dtype}. Convert to that."
        )
    return weight.dtype, False


def _type_of(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__
