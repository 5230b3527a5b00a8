"""Reads of a sharded weight that carry a gradient. Rows by index or slice cost a lookup, forward and backward."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.table import graph
from lightning_sharedemb.table.features import ID_DTYPES, Feature, Input
from lightning_sharedemb.table.lookup import look_up_one
from lightning_sharedemb.weight.views.geometry import as_tensor
from lightning_sharedemb.weight.views.source import TableRows
from lightning_sharedemb.weight.views.view import TableView


def view_of(feature: Feature, ids: range | None = None) -> TableView:
    """A view of the weight, or of some of its rows, that is in the autograd graph if the weight would be."""
    weight = feature.weight
    assert weight is not None
    with torch_compat.outside_transforms():
        if feature.trainable and torch.is_grad_enabled():
            return _ReadThroughView.apply(weight, feature, ids)
        return TableView.of_source(TableRows(feature.table), feature.dtype, weight.device, ids)


def get_item(feature: Feature, index: Any) -> Tensor:
    """``weight[index]``."""
    count = feature.table.count
    first, *rest = index if isinstance(index, tuple) and index else [index]
    if not all(isinstance(part, slice) or part is Ellipsis for part in rest) or len(rest) > 1:
        return view_of(feature)[index]
    if isinstance(first, np.ndarray | range) or (isinstance(first, list) and first and isinstance(first[0], int)):
        first = torch.as_tensor(first)
    if isinstance(first, Tensor) and first.dtype is torch.bool and first.shape == (count,):
        first = first.nonzero()[:, 0]
    is_id_tensor = isinstance(first, Tensor) and first.dtype in ID_DTYPES
    if is_id_tensor and first.dim():
        counts_from_end = (first < 0) & (first >= -count)
        rows = select(feature, torch.where(counts_from_end, first + count, first))
        return rows[..., rest[0]] if rest and rest[0] is not Ellipsis else rows
    if (is_id_tensor or type(first) is int or isinstance(first, np.integer)) and -count <= int(first) < count:
        row = int(first) % count
        return view_of(feature, range(row, row + 1))[(0, *rest)]
    if isinstance(first, slice) and (ids := range(count)[first]) and ids.step > 0:
        return view_of(feature, ids)[(slice(None), *rest)]
    return view_of(feature)[index]


def select(feature: Feature, ids: Tensor) -> Tensor:
    assert feature.weight is not None
    return look_up_one(feature._replace(is_dense=True), Input(ids.to(feature.weight.device)))


class _ReadThroughView(torch.autograd.Function):
    """Puts a view of the weight in the autograd graph. It reads no rows: the operations on the view do."""

    @staticmethod
    @override
    def forward(ctx: Any, weight: Tensor, feature: Feature, ids: range | None) -> Tensor:
        ctx.feature, ctx.ids = feature, ids
        return TableView.of_source(TableRows(feature.table), feature.dtype, weight.device, ids)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        table = ctx.feature.table
        destination = graph.destination(ctx.feature, ctx.next_functions[0][0])
        if destination is graph.Destination.NOWHERE:
            return None, None, None
        if ctx.ids is None:
            return grad, None, None
        ids = as_tensor(ctx.ids, grad.device)
        grad = grad.to_dense()
        if destination is graph.Destination.TENSOR:
            return grad.new_zeros(table.count, table.width).index_add(0, ids, grad), None, None
        graph.record(table, ids, grad, is_dense=True)
        return None, None, None
