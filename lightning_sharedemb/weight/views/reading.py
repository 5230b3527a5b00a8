"""Operations that read a table. None of them needs another rank to make the same call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.table.features import bad_id
from lightning_sharedemb.weight.views import matrix as matrices
from lightning_sharedemb.weight.views.geometry import Ids, as_slice, place_of, rows_at
from lightning_sharedemb.weight.views.matrix import Computed
from lightning_sharedemb.weight.views.operators import Call
from lightning_sharedemb.weight.views.storage import Region


def read(call: Call) -> Any:
    """Fetch the rows that the call needs, and let torch compute."""
    first = call.first
    if call.reads_only_shapes:
        return call.with_each(Region, _stand_in).run()
    if call.name == "equal":
        return _are_equal(*call.arguments.values())
    if indexed := by_unique_rows(call):
        call, ids = indexed
        rows = first.geometry.in_rows(first.matrix.read(ids, call.use))
        return call.with_each(Region, lambda region: rows if region is first else region.read(call.use)).run()
    if call.name == "clone":
        return _cloned(first, call)
    return call.with_each(Region, lambda region: region.read(call.use)).run()


def by_unique_rows(call: Call) -> tuple[Call, Tensor] | None:
    """If the call selects rows of its first argument by an index: the same call for just those rows, and their ids."""
    first = call.first
    index = call.row_index()
    if not isinstance(first, Region) or first.rows is None or index is None:
        return None
    if any(region is first for region in call.all(Region)[1:]):
        return None
    index = _values(index, call.use)
    count = first.geometry.size[0]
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
    ids = first.ids_at(places)
    assert isinstance(ids, Tensor)
    return call, ids


def deferred(call: Call) -> Computed | None:
    """The result as a matrix that is computed on demand, if the table is large and the call keeps its rows apart.

    So ``average.copy_(0.9 * average + 0.1 * weight)`` runs block by block, on the rank that owns the rows.
    """
    regions, tensors = call.all(Region), call.all(Tensor)
    table = regions[0].matrix.table
    dimensions = len(regions[0].geometry.size)
    if table.count * table.width <= matrices.BLOCK_ELEMENTS or not call.keeps_rows_apart(dimensions):
        return None
    alike = (region.has_all_rows and region.geometry.size[0] == table.count for region in regions)
    if not all(alike) or any(len(region.geometry.size) != dimensions for region in regions):
        return None
    small = max(table.count, matrices.BLOCK_ELEMENTS)
    if not all(fits(tensor, table.count, dimensions) and tensor.numel() <= small for tensor in tensors):
        return None
    sources = frozenset().union(*[region.matrix.sources for region in regions])
    kept = call.with_each(Tensor, lambda tensor: tensor.detach().clone())
    result = Computed(table, _row_function(kept, dimensions), sources)
    result.operands = operands_of(kept)
    return result if result.width else None


def operands_of(call: Call) -> list[object]:
    """Its arguments, with those of each deferred result in its place."""
    operands: list[object] = []
    for value in torch_compat.leaves(call.arguments):
        operands += value.matrix.operands if isinstance(value, Region) else [value]
    return operands


def fits(tensor: Tensor, length: int, dimensions: int) -> bool:
    """Whether :func:`part_of` can cut an ordinary operand to match a block of rows."""
    if tensor.layout is not torch.strided or tensor.dim() > dimensions:
        return False
    return tensor.dim() < dimensions or len(tensor) in (1, length)


def part_of(tensor: Tensor, places: Ids, dimensions: int) -> Tensor:
    if tensor.dim() < dimensions or len(tensor) == 1:
        return tensor
    return rows_at(tensor, places)


def _row_function(call: Call, dimensions: int) -> Callable[[Ids], Tensor]:
    """A function from ids to those rows of the result.

    It holds the regions as they are now, whatever is written to them later. It never changes an operand.
    """
    in_place = bool(call.written())
    kept = call.with_each(Region, lambda region: _Operand(region, copies=in_place and region is call.first))

    def compute(ids: Ids) -> Tensor:
        on_block = kept.with_each(Tensor, lambda tensor: part_of(tensor, ids, dimensions))
        on_block = on_block.with_each(_Operand, lambda operand: operand.rows(ids))
        with torch.autocast(on_block.all(Tensor)[0].device.type, enabled=False):
            result = on_block.run()
        return on_block.first if in_place else torch_compat.leaves(result)[0]

    return compute


class _Operand:
    """An operand of a deferred result. It keeps the matrix that its region has now, even if the region gets another."""

    def __init__(self, region: Region, copies: bool) -> None:
        self._matrix = region.matrix
        self._geometry = region.geometry
        self._copies = copies

    def rows(self, ids: Ids) -> Tensor:
        rows = self._geometry.in_rows(self._matrix.block(ids))
        return rows.clone() if self._copies else rows


def _cloned(region: Region, call: Call) -> Tensor:
    """The rows that were fetched are a copy already."""
    values = region.read(call.use, may_alias=False)
    is_compact = values.is_contiguous() and values.untyped_storage().nbytes() == values.nbytes
    return values if is_compact else call.with_arguments(self=values).run()


def _stand_in(region: Region) -> Tensor:
    return torch.empty((), dtype=region.matrix.dtype, device=region.matrix.device).expand(region.geometry.size)


def _are_equal(one: Region | Tensor, other: Region | Tensor) -> bool:
    """Block by block, since Lightning's fine-tuning callbacks compare all parameters by value."""
    shape = shape_of(one)
    if shape != shape_of(other):
        return False
    regions = [part for part in (one, other) if isinstance(part, Region)]
    if len(regions) == 2 and regions[0].contents is regions[1].contents and regions[0].geometry == regions[1].geometry:
        return True
    if any(region.rows is None for region in regions):
        return torch.equal(_values(one, "`equal`"), _values(other, "`equal`"))
    for places in matrices.blocks(range(shape[0]), regions[0].matrix.width):
        if not torch.equal(_entries(one, places), _entries(other, places)):
            return False
    return True


def shape_of(operand: Region | Tensor) -> tuple[int, ...]:
    return operand.geometry.size if isinstance(operand, Region) else tuple(operand.shape)


def _values(operand: Region | Tensor, use: str) -> Tensor:
    return operand.read(use) if isinstance(operand, Region) else operand


def _entries(operand: Region | Tensor, places: range) -> Tensor:
    return operand.entries(places) if isinstance(operand, Region) else operand[as_slice(places)]
