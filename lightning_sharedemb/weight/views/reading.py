"""Operations that read a table. None of them needs another rank to make the same call."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.table.features import bad_id
from lightning_sharedemb.weight.views import matrix
from lightning_sharedemb.weight.views.geometry import Ids, place_of
from lightning_sharedemb.weight.views.lazy import LazyTensor, fits, part_of, values_of
from lightning_sharedemb.weight.views.matrix import LazyMatrix
from lightning_sharedemb.weight.views.operators import Call
from lightning_sharedemb.weight.views.storage import LazyStorage


def read(call: Call) -> Any:
    """Fetch the rows that the call needs, and let torch compute."""
    first = call.first
    if call.reads_only_shapes:
        return call.with_each(LazyTensor, _stand_in).run()
    if call.name == "equal":
        return _are_equal(*call.arguments.values())
    if call.name == "clone":  # the rows that are fetched are a copy already
        rows = first.read(call.use, may_alias=False)
        is_compact = rows.is_contiguous() and rows.untyped_storage().nbytes() == rows.nbytes
        return rows if is_compact else call.with_arguments(self=rows).run()
    if indexed := by_unique_rows(call):
        call, ids = indexed
        rows = first.geometry.in_rows(first.matrix.read(ids, call.use))
        call = call.with_each(LazyTensor, lambda view: rows if view is first else view)
    operands = {id(view): _operand(view, call) for view in call.all(LazyTensor)}
    result = call.with_each(LazyTensor, lambda view: operands[id(view)]).run()
    return torch_compat.map_only(Tensor, partial(_apart_from, operands.values()), result)


def foreign(call: Call) -> Any:
    """Another library's operator gets rows that are in place, or a result. It may keep them, or their address."""

    def memory(view: LazyTensor) -> Tensor:
        rows = view.matrix.in_place(is_lent=True) if view.backing.is_source else view.backing.compute(call.use)
        if rows is None:
            raise RuntimeError(
                f"{call.use} is not one of torch's own operators, so it needs memory, which this tensor of the sharded"
                f" '{view.matrix.table.name}' does not have here. Pass it a `clone()`, or only the rows that it needs."
            )
        return view.geometry.in_storage(rows)

    return call.with_each(LazyTensor, memory).run()


def _operand(view: LazyTensor, call: Call) -> Tensor:
    """Autograd is above this, but some kernels ask whether it records, and only then keep what backward needs."""
    values = view.read(call.use, is_repeated=call.is_of_a_layer)
    return values.requires_grad_() if view.requires_grad and torch.is_grad_enabled() else values


def _apart_from(operands: Iterable[Tensor], result: Tensor) -> Tensor:
    """A few operators return their argument's memory without saying so, and a write to the result must not reach it."""
    is_plain = result.layout is torch.strided and not result.is_nested
    return (
        result
        if is_plain and not any(torch_compat.share_storage(result, each) for each in operands)
        else result.clone()
    )


def by_unique_rows(call: Call) -> tuple[Call, Ids] | None:
    """If the call selects rows of its first argument by an index: the same call for just those rows, and their ids."""
    first, index = call.first, call.row_index()
    if not isinstance(first, LazyTensor) or first.ids is None or index is None:
        return None
    if any(view is first for view in call.all(LazyTensor)[1:]):
        return None
    index, count = values_of(index, call.use), len(first)
    if index.dtype in (torch.bool, torch.uint8):
        if index.shape != (count,):
            return None
        index = index.nonzero()[:, 0]
    lowest = -count if call.family in ("index", "index_put", "_index_put_impl", "index_fill") else 0
    bad = index[(index < lowest) | (index >= count)]
    if len(bad):
        raise bad_id(repr(first.matrix.table.name), int(bad[0]), count)
    places, inverse = (index.long() % count).unique(return_inverse=True)
    call = call.with_row_index(inverse.to(index.dtype))
    if call.arguments.get("padding_idx", -1) >= 0:
        padding = place_of(call.arguments["padding_idx"], places)
        call = call.with_arguments(padding_idx=-1 if padding is None else padding)
    return call, first.ids_at(places)


def deferred(call: Call) -> LazyMatrix | None:
    """The result as a matrix that is computed on demand, if the table is large and the call keeps its rows apart.

    So ``average.copy_(0.9 * average + 0.1 * weight)`` runs block by block, on the rank that owns the rows.
    """
    views = call.all(LazyTensor)
    table, dimensions = views[0].matrix.table, views[0].dim()

    def suits(operand: Tensor) -> bool:
        if isinstance(operand, LazyTensor):
            return operand.dim() == dimensions and operand.ids == range(table.count) == range(operand.matrix.shape[0])
        return fits(operand, table.count, dimensions) and operand.numel() <= max(table.count, matrix.BLOCK_ELEMENTS)

    # A write into 16-bit rows must be able to tell whether its values were computed from those rows.
    is_large = table.count * table.width > (0 if table.precision else matrix.BLOCK_ELEMENTS)
    if not (is_large and call.keeps_rows_apart(dimensions) and all(map(suits, call.all(Tensor)))):
        return None
    kept = call.with_each(Tensor, _as_it_is_now)
    follows = frozenset().union(*[view.matrix.follows for view in views])
    result = LazyMatrix(table, partial(_rows_of_result, kept, dimensions), follows, operands_of(kept))
    first = views[0]
    if call.name == "_to_copy" and first.is_everything and first.shape == first.matrix.shape:  # as autocast makes
        source = first.matrix.source
        if (
            source is not None
            and table.first_values is None
            and first.dtype == source.dtype
            and result.dtype.is_floating_point
            and result.device.type != "meta"
        ):
            return LazyMatrix.of_source(source, result.dtype, result.device)
    return result if result.width else None


def operands_of(call: Call) -> list[object]:
    """Its arguments. In the place of a view stand its geometry and, for a deferred result, its own arguments."""
    operands: list[object] = []
    for value in torch_compat.leaves(call.arguments):
        if isinstance(value, LazyTensor):
            operands += [*value.shape, *value.stride(), value.storage_offset(), *value.matrix.operands]
        else:
            operands.append(value)
    return operands


def _as_it_is_now(operand: Tensor) -> Tensor:
    """A lazy one keeps its matrix and its geometry, even if the user's view gets others."""
    if isinstance(operand, LazyTensor):
        return operand.make(LazyStorage(operand.matrix), operand.geometry, operand.dtype, operand.home)
    return operand.detach().clone()


def _rows_of_result(call: Call, dimensions: int, ids: Ids) -> Tensor:
    """It never changes an operand, even if the call is in place."""
    call = call.with_each(Tensor, lambda operand: part_of(operand, ids, dimensions))
    if written := call.written():
        call = call.with_each(Tensor, lambda operand: operand.clone() if operand is written[0] else operand)
    with torch.autocast(call.all(Tensor)[0].device.type, enabled=False):
        result = call.run()
    return torch_compat.leaves(call.written() or result)[0].contiguous()


def _stand_in(view: LazyTensor) -> Tensor:
    return torch.empty((), dtype=view.dtype, device=view.home).expand(view.shape)


def _are_equal(one: Tensor, other: Tensor) -> bool:
    """Block by block, since Lightning's fine-tuning callbacks compare all parameters by value."""
    views = [each for each in (one, other) if isinstance(each, LazyTensor)]
    if one.shape != other.shape:
        return False
    if len(views) == 2 and len({(view.backing, view.geometry) for view in views}) == 1:
        return True
    if any(view.ids is None for view in views):
        return torch.equal(values_of(one, "`equal`"), values_of(other, "`equal`"))
    parts = matrix.blocks(range(len(one)), views[0].matrix.width)
    return all(torch.equal(part_of(one, places, 1), part_of(other, places, 1)) for places in parts)
