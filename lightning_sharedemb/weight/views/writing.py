"""Operations that change a table. Every rank makes the same call, and changes its own rows."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store import fingerprint, precision
from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.weight.views import reading
from lightning_sharedemb.weight.views import storage as all_contents
from lightning_sharedemb.weight.views.geometry import Geometry, Ids, as_slice, as_tensor, places_among
from lightning_sharedemb.weight.views.matrix import Computed, Stored, blocks, own_slice
from lightning_sharedemb.weight.views.operators import Call, aten
from lightning_sharedemb.weight.views.storage import Region

_INITIALIZERS = {"trunc_normal_", "reset_parameters", "initialize_weights"}
_ARITHMETIC = {"add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv", "addmm", "addr", "index_add", "scatter_add"}


def write(call: Call) -> None:
    """``call`` changes a table. If torch refuses its arguments, the table is as it was."""
    targets = [value for value in call.written() if isinstance(value, Region)]
    for target in targets:
        _check(target.matrix.table, call.use)
    for region in call.all(Region):
        for table in sorted(region.matrix.sources, key=lambda table: table.name):
            max_norm.apply_together(table, Point.WRITE.of(repr(table.name)))
    if any(target.matrix.table.first_values is not None for target in targets):
        _write_first_values(call, targets)
        return
    call = _simplified(call)
    values = _describe_values(call, targets[0].matrix.table)
    target = call.written()[0]
    if len(call.written()) == 1 and _goes_by_rows(call, target):
        _write_by_rows(call, target, values)
    elif target is call.first and (indexed := reading.by_unique_rows(call)):
        on_unique_rows, ids = indexed
        _write_copies(on_unique_rows, {target: ids}, values, call.row_index())
    else:
        _write_copies(call, {each: each.geometry.span(each.matrix.width) for each in targets}, values)


def meet_before(table: Table, use: str) -> None:
    """Before a write that starts with a call of ``torch.distributed``, where a rank would answer no lookups."""
    _check(table, use)
    table.control.barrier(Point.WRITE.of(f"{table.name!r} by {use}"))


def _check(table: Table, use: str) -> None:
    if table.control.is_placed:
        raise RuntimeError(
            f"Under `placement`, {use} in a model's hook would change '{table.name}' on that model's ranks only."
            " The table was not changed.\nMake the write in a Trainer callback, which every rank runs."
        )
    if table.control.size > 1 and torch_compat.inside_backward():
        raise RuntimeError(
            f"{use} would change '{table.name}' during backward, when each rank has only its own gradient."
            " The table was not changed.\nMake the write after backward, or let an optimizer step the table."
        )


def _simplified(call: Call) -> Call:
    """An equivalent call that goes by rows, for some that do not."""
    if call.name == "index_put_" and (masked_fill := _as_masked_fill(call)):
        return masked_fill
    target = call.first
    is_alone = len(call.all(Region)) == 1 and all(tensor.dim() == 0 for tensor in call.all(Tensor))
    if is_alone and isinstance(target, Region) and (call.is_elementwise or call.is_random):
        width = target.matrix.width
        if target.geometry.fills_rows(width) and (call.is_elementwise or len(target.geometry.size) == 1):
            as_rows = Region(target.contents, Geometry.of_rows(target.geometry.span(width), width))
            return call.with_each(Region, lambda _: as_rows)
    return call


def _as_masked_fill(call: Call) -> Call | None:
    """An ``index_put_`` as ``masked_fill_``, if it is ``target[mask] = number``."""
    if len(call.arguments["indices"]) != 1 or call.arguments.get("accumulate"):
        return None
    target = call.first
    mask = call.arguments["indices"][0]
    value = call.arguments["values"]
    shape = reading.shape_of(mask)
    dtype = mask.matrix.dtype if isinstance(mask, Region) else mask.dtype
    if not (isinstance(value, Tensor) and value.dim() == 0 and dtype is torch.bool):
        return None
    if not isinstance(target, Region) or shape != target.geometry.size[: len(shape)]:
        return None
    extra = len(target.geometry.size) - len(shape)
    if isinstance(mask, Region):
        size, stride, offset = mask.geometry
        mask = Region(mask.contents, Geometry(size + (1,) * extra, stride + (1,) * extra, offset))
    else:
        for _ in range(extra):
            mask = mask.unsqueeze(-1)
    return Call(aten.masked_fill_.Tensor, {"self": target, "mask": mask, "value": value})


def _goes_by_rows(call: Call, target: Region) -> bool:
    size = target.geometry.size
    operands = _shapes(call)
    if target.rows is None or not all(reading.fits(tensor, size[0], len(size)) for tensor in call.all(Tensor)):
        return False
    if call.is_random:
        return len(operands) == 1
    return call.keeps_rows_apart(len(size)) and torch.broadcast_shapes(*operands) == size and _keeps_shape(call, size)


def _keeps_shape(call: Call, size: tuple[int, ...]) -> bool:
    """torch resizes an ``out=`` that the operands do not fill."""
    if "out" not in call.arguments:
        return True
    return call.is_elementwise and torch.broadcast_shapes(*_shapes(call.with_arguments(out=None))) == size


def _shapes(call: Call) -> list[tuple[int, ...]]:
    return [region.geometry.size for region in call.all(Region)] + [tensor.shape for tensor in call.all(Tensor)]


def _write_by_rows(call: Call, target: Region, description: str) -> None:
    """Block by block. An operand that has the same rows, of any table, is read as it is needed."""
    table = target.matrix.table
    ids = target.rows
    dimensions = len(target.geometry.size)
    assert ids is not None

    def prepared(region: Region) -> Region | Tensor:
        is_alike = region.rows == ids and len(region.geometry.size) == dimensions
        return region if is_alike else region.read(call.use, may_alias=False)

    call = call.with_each(Region, prepared)
    results = {region.contents for region in call.all(Region) if not region.contents.is_table}
    results = {contents for contents in results if table in contents.matrix.sources}
    becomes_table = _copies_everything(call, target)

    def run(places: range, block: Tensor) -> None:
        def entries(region: Region) -> Tensor:
            return target.geometry.in_rows(block) if region is target else region.entries(places)

        on_block = call.with_each(Tensor, lambda tensor: reading.part_of(tensor, places, dimensions))
        on_block.with_each(Region, entries).run()

    def changed() -> Iterator[tuple[range, Tensor]]:
        """This rank's ids and their new values."""
        if call.is_random:
            yield from _draw(target, ids, run)
            return
        for places in blocks(places_among(ids, table.local_rows), table.width):
            block = target.matrix.block(ids[as_slice(places)])
            run(places, block)
            yield ids[as_slice(places)], block

    run(range(0), target.matrix.block(range(0)))  # so that every rank raises what torch would, before any change
    if table.precision is not None:
        _check_range_by_rows(call, target, changed)
    all_contents.before_change([table], spared=results)
    if not becomes_table:
        for contents in results:
            contents.set_aside(call.use)
    with _changing(table, call, [target], description) as shard:
        salt = _salt(table, call)
        for some, block in changed():
            _store(table, shard, some, block, salt)
    if becomes_table:
        for contents in results:
            stored = Stored(table, target.matrix.dtype, target.matrix.device)
            contents.stand_for(Computed(table, stored.block, stored.sources))


def _check_range_by_rows(call: Call, target: Region, changed: Callable[[], Iterator[tuple[range, Tensor]]]) -> None:
    """Try a write to 16-bit rows on their wider copies. A random one draws the same numbers again afterwards."""
    table, device = target.matrix.table, target.matrix.device
    if target.matrix.dtype == table.store.no_rows.dtype:
        return
    with table.control.together(), ExitStack() as stack:
        if generator := call.arguments.get("generator"):
            stack.callback(generator.set_state, generator.get_state())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else [], call.is_random))
        for _, block in changed():
            precision.check_range(block, table.store.no_rows.dtype, table.name)


def _copies_everything(call: Call, target: Region) -> bool:
    """Whether the source will equal the table, so that it need not be kept."""
    source = call.all(Region)[-1]
    if call.family != "copy" or not (source.is_everything and target.is_everything):
        return False
    kinds = {(each.geometry.size, each.matrix.dtype, each.matrix.device) for each in (source, target)}
    return len(kinds) == 1 and target.matrix.dtype == target.matrix.table.store.no_rows.dtype


def _draw(target: Region, ids: range, run: Callable[[range, Tensor], None]) -> Iterator[tuple[range, Tensor]]:
    """Each rank draws the numbers for all rows and keeps its own, so a seed gives what it gives in one process."""
    table, matrix = target.matrix.table, target.matrix
    for places in blocks(range(len(ids)), table.width):
        some = ids[as_slice(places)]
        own = as_slice(places_among(some, table.local_rows))
        block = torch.empty(len(some), table.width, dtype=matrix.dtype, device=matrix.device)
        block[own] = matrix.block(some[own])
        run(places, block)
        yield some[own], block[own]


def _write_copies(call: Call, ids: dict[Region, Ids], description: str, index: Tensor | Region | None = None) -> None:
    """Fetch the rows of each target, let torch change them, and keep those that this rank owns."""
    copies = {target: target.matrix.read(some, call.use) for target, some in ids.items()}

    def values(region: Region) -> Tensor:
        if region not in copies:
            return region.read(call.use)
        if index is None:
            return region.geometry.in_span(copies[region])
        return region.geometry.in_rows(copies[region])

    on_copies = call.with_each(Region, values)
    on_copies.run()
    for given, changed in zip(call.written(), on_copies.written()):
        if isinstance(given, Region) and index is None and tuple(changed.shape) != given.geometry.size:
            raise cannot_reshape(given.matrix.table, call.use)
    for target, rows in copies.items():
        _check_range(target.matrix.table, rows)
    for target, some in ids.items():
        table = target.matrix.table
        all_contents.before_change([table])
        with _changing(table, call, [target, some], description) as shard:
            _store(table, shard, some, copies[target], _salt(table, call))


def _write_first_values(call: Call, targets: list[Region]) -> None:
    """While a run is set up, the table has no shards."""
    target = call.first
    source = call.arguments.get("src")
    all_contents.before_change([each.matrix.table for each in targets])
    if call.name == "copy_" and target.is_everything and len(target.geometry.size) == 2:
        if isinstance(source, Region):
            source = source.read(call.use, may_alias=False)
        target.matrix.table.start_from_whole(source)
        return
    copies = {each: each.matrix.read(range(each.matrix.table.count), call.use) for each in targets}

    def values(region: Region) -> Tensor:
        if region not in copies:
            return region.read(call.use)
        return region.geometry.in_storage(copies[region])

    call.with_each(Region, values).run()
    for each, whole in copies.items():
        _check_range(each.matrix.table, whole)
        each.matrix.table.start_from_whole(whole)


def _check_range(table: Table, rows: Tensor) -> None:
    if table.precision is not None:
        with table.control.together():
            precision.check_range(rows, table.precision.dtype, table.name)


def cannot_reshape(table: Table, use: str) -> Exception:
    return RuntimeError(
        f"{use} would change the shape or the memory of '{table.name}', which is sharded. The table was not changed.\n"
        "Use the form of the operation that returns a new tensor, or make the change before the run."
    )


def _changing(table: Table, call: Call, where: list[Region | Ids], values: str) -> AbstractContextManager[Tensor]:
    return table.changing(f"{call.use} at {' and '.join(map(_fingerprint, where))}{values}")


def _describe_values(call: Call, table: Table) -> str:
    """Each row gets what its owner computes, so the ranks compare what they compute from."""
    if table.control.size == 1 or _is_initializing():
        return ""
    return f" with values whose checksum is {fingerprint.of_values(reading.operands_of(call)):08x}"


def _is_initializing() -> bool:
    """Such a function may copy in draws of its own. As in any random fill, those of any rank will do."""
    return any(frame.f_code.co_name in _INITIALIZERS for frame, _ in traceback.walk_stack(None))


def _fingerprint(where: Region | Ids) -> str:
    if isinstance(where, Region):
        return f"a view of shape {where.geometry.size} from element {where.geometry.offset}"
    if isinstance(where, range):
        return f"{len(where)} rows"
    return f"{len(where)} ids with the checksum {fingerprint.of_values([where]):08x}"


def _salt(table: Table, call: Call) -> int | None:
    """Arithmetic in place counts as an update of 16-bit rows, whose small changes must add up."""
    if table.precision is not None and (call.family in _ARITHMETIC or call.arguments.get("accumulate")):
        return table.precision.count_update()
    return None


def _store(table: Table, shard: Tensor, ids: Ids, block: Tensor, salt: int | None) -> None:
    """Keep those of the rows that this rank owns."""
    places: slice | Tensor | None = own_slice(table, ids)
    if places is None:
        ids = as_tensor(ids, block.device)
        is_own = table.row_map.owners(ids) == table.control.rank
        ids, block = ids[is_own], block[is_own]
        places = table.row_map.rows(ids).to(shard.device)
    elif shard[places].data_ptr() == block.data_ptr():
        return
    if salt is not None:
        block = precision.keep_small_changes(shard[places], block.to(shard.device), as_tensor(ids, shard.device), salt)
    shard[places] = block if isinstance(places, slice) else block.to(shard)
