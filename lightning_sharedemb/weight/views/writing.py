"""Operations that change a table. Every rank makes the same call, and changes its own rows."""

import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store import fingerprint, precision
from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.weight.views import reading, storage
from lightning_sharedemb.weight.views.geometry import Geometry, Ids, as_slice, as_tensor, own_slice, places_among
from lightning_sharedemb.weight.views.lazy import LazyTensor, fits, part_of
from lightning_sharedemb.weight.views.matrix import LazyMatrix, blocks
from lightning_sharedemb.weight.views.operators import Call, aten
from lightning_sharedemb.weight.views.source import RowSource

_INITIALIZERS = {"trunc_normal_", "reset_parameters", "initialize_weights"}
_ARITHMETIC = {"add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv", "addmm", "addr", "index_add", "scatter_add"}


def write(call: Call) -> None:
    """``call`` changes a table. If torch refuses its arguments, the table is as it was."""
    targets = [value for value in call.written() if isinstance(value, LazyTensor)]
    for target in targets:
        _check(target.matrix.table, call.use)
    for view in call.all(LazyTensor):
        for table in sorted(view.matrix.follows, key=lambda table: table.name):
            max_norm.apply_together(table, Point.WRITE.of(repr(table.name)))
    if any(target.source.takes_whole for target in targets):
        _write_whole(call, targets)
        return
    call = _as_masked_fill(call) or _over_whole_rows(call) or call
    target, *others = call.written()
    if not others and _goes_by_rows(call, target):
        _write_by_rows(call, target)
    elif target is call.first and (indexed := reading.by_unique_rows(call)):
        call, ids = indexed
        _write_copies(call, {target: ids})
    else:
        _write_copies(call, {each: each.span for each in call.written() if isinstance(each, LazyTensor)})


def meet_before(table: Table, use: str) -> None:
    """Before a write that starts with a call of ``torch.distributed``, where a rank would answer no lookups."""
    _check(table, use)
    table.control.barrier(Point.WRITE.of(f"{table.name!r} by {use}"))


def cannot_reshape(table: Table, use: str) -> Exception:
    return RuntimeError(
        f"{use} would change the shape or the memory of '{table.name}', which is sharded. The table was not changed.\n"
        "Use the form of the operation that returns a new tensor, or make the change before the run."
    )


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


# Block by block, on the owners


def _as_masked_fill(call: Call) -> Call | None:
    """``target[mask] = number``, as a call that goes by rows."""
    if call.name != "index_put_" or len(call.arguments["indices"]) != 1 or call.arguments.get("accumulate"):
        return None
    target, (mask,), value = call.first, call.arguments["indices"], call.arguments["values"]
    if value.dim() or mask.dtype is not torch.bool or mask.shape != target.shape[: mask.dim()]:
        return None
    mask = mask.view(*mask.shape, *[1] * (target.dim() - mask.dim()))
    return Call(aten.masked_fill_.Tensor, {"self": target, "mask": mask, "value": value})


def _over_whole_rows(call: Call) -> Call | None:
    """A call that treats all elements of some rows alike, as ``weight.view(-1).clamp_(0)``, on just those rows."""
    target, others = call.first, call.all(Tensor)[1:]
    if not isinstance(target, LazyTensor) or any(each.dim() or isinstance(each, LazyTensor) for each in others):
        return None
    width = target.matrix.width
    if not target.geometry.fills_rows(width) or not (call.is_elementwise or (call.is_random and target.dim() == 1)):
        return None
    rows = target.make(target.backing, Geometry.of_rows(target.span, width), target.dtype, target.home)
    return call.with_each(LazyTensor, lambda _: rows)


def _goes_by_rows(call: Call, target: LazyTensor) -> bool:
    operands = call.all(Tensor)
    if target.ids is None or not all(fits(operand, len(target), target.dim()) for operand in operands):
        return False
    if "out" in call.arguments and not call.is_elementwise:
        return False
    if call.is_random:
        return len(operands) == 1
    shapes = [each.shape for each in call.with_arguments(out=None).all(Tensor)]  # torch resizes an `out=` to theirs
    return call.keeps_rows_apart(target.dim()) and torch.broadcast_shapes(*shapes) == target.shape


def _write_by_rows(call: Call, target: LazyTensor) -> None:
    """An operand that has the same rows, of any table, is read as it is needed."""
    source, table = target.source, target.matrix.table
    change, is_arithmetic = _describe(call, target), _is_arithmetic(call, table)

    def prepared(view: LazyTensor) -> Tensor:
        return view if view.ids == target.ids and view.dim() == target.dim() else view.read(call.use, may_alias=False)

    call = call.with_each(LazyTensor, prepared)
    _run_on_block(call, target, range(0), target.matrix.block(range(0)))  # every rank raises what torch would
    if source.precision is not None and target.dtype != source.precision.dtype:
        _try_in_16_bits(call, target)

    # A deferred operand that follows the table keeps its values, at the cost of a shard, unless it becomes the table.
    operands = {view.backing for view in call.all(LazyTensor)}
    results = [each for each in storage.following([table]) if each in operands and not each.is_source]
    becomes_table = _copies_everything(call, target)
    storage.before_change([table], spared=results)
    for each in () if becomes_table else results:
        each.matrix = each.matrix.sharded_copy(call.use)
    _store(source, change, _changed_blocks(call, target), is_arithmetic)
    for each in results if becomes_table else ():
        each.matrix = LazyMatrix.of_source(source, target.dtype, target.home)


def _changed_blocks(call: Call, target: LazyTensor) -> Iterator[tuple[Ids, Tensor]]:
    """This rank's ids and their new values.

    In a random fill each rank draws the numbers for all rows, so that a seed gives what it gives in one process.
    """
    matrix, table, ids = target.matrix, target.matrix.table, target.ids
    assert ids is not None
    for places in blocks(range(len(ids)) if call.is_random else places_among(ids, table.local_rows), table.width):
        some = ids[as_slice(places)]
        own = as_slice(places_among(some, table.local_rows))
        if call.is_random:
            block = torch.empty(len(some), matrix.width, dtype=matrix.dtype, device=matrix.device)
            block[own] = matrix.block(some[own])
        else:
            block = matrix.block(some)
        _run_on_block(call, target, places, block)
        yield some[own], block[own]


def _run_on_block(call: Call, target: LazyTensor, places: range, block: Tensor) -> None:
    def part(operand: Tensor) -> Tensor:
        return target.geometry.in_rows(block) if operand is target else part_of(operand, places, target.dim())

    call.with_each(Tensor, part).run()


def _try_in_16_bits(call: Call, target: LazyTensor) -> None:
    """Make the write on wider copies of the rows. A random one draws the same numbers again afterwards."""
    with ExitStack() as stack:
        if generator := call.arguments.get("generator"):
            stack.callback(generator.set_state, generator.get_state())
        stack.enter_context(torch.random.fork_rng([target.home] if target.home.type == "cuda" else [], call.is_random))
        _check_range(target.source, (block for _, block in _changed_blocks(call, target)))


def _copies_everything(call: Call, target: LazyTensor) -> bool:
    source = call.all(LazyTensor)[-1]
    if call.family != "copy" or not (source.is_everything and target.is_everything):
        return False
    kinds = {(each.shape, each.dtype, each.home) for each in (source, target)}
    return len(kinds) == 1 and target.dtype == target.source.dtype


# On copies of the rows


def _write_copies(call: Call, ids: Mapping[LazyTensor, Ids]) -> None:
    """Each rank makes the whole call, and keeps the rows that it owns."""
    for target, rows in _changed_copies(call, ids).items():
        change = _describe(call, target, ids[target])
        storage.before_change([target.matrix.table])
        _store(target.source, change, [(ids[target], rows)], _is_arithmetic(call, target.matrix.table))


def _write_whole(call: Call, targets: list[LazyTensor]) -> None:
    storage.before_change([each.matrix.table for each in targets])
    if call.name == "copy_" and call.first.is_everything and call.first.shape == call.first.source.shape:
        source = call.arguments["src"]  # The old values are not needed.
        values = {call.first: source.read(call.use, may_alias=False) if isinstance(source, LazyTensor) else source}
    else:
        values = _changed_copies(call, {each: each.matrix.all_ids for each in targets})
    for target, whole in values.items():
        target.source.replace(whole)


def _changed_copies(call: Call, ids: Mapping[LazyTensor, Ids]) -> dict[LazyTensor, Tensor]:
    """Fetch some rows of each target, and let torch change them. A range holds all the target, and a tensor a part."""
    copies = {target: target.matrix.read(some, call.use) for target, some in ids.items()}

    def values(view: LazyTensor) -> Tensor:
        if view not in copies:
            return view.read(call.use)
        if isinstance(some := ids[view], range):
            return view.geometry.in_storage(copies[view], some.start * view.matrix.width)
        return view.geometry.in_rows(copies[view])

    on_copies = call.with_each(LazyTensor, values)
    on_copies.run()
    for target, changed in zip(call.written(), on_copies.written()):
        if isinstance(ids.get(target), range) and changed.shape != target.shape:
            raise cannot_reshape(target.matrix.table, call.use)
    for target, rows in copies.items():
        _check_range(target.source, [rows])
    return copies


# Into the shard


def _check_range(source: RowSource, changed: Iterable[Tensor]) -> None:
    if source.precision is not None:
        with source.table.control.together():
            for rows in changed:
                precision.check_range(rows, source.precision.dtype, source.table.name)


def _is_arithmetic(call: Call, table: Table) -> bool:
    """Whether the new values are computed from the table's old ones."""
    if call.family == "copy":
        return any(view.matrix.source is None and table in view.matrix.follows for view in call.all(LazyTensor))
    return call.family in _ARITHMETIC or bool(call.arguments.get("accumulate"))


def _describe(call: Call, target: LazyTensor, ids: Ids | None = None) -> str:
    """Each row gets what its owner computes, so the ranks compare where they write and what they compute from."""
    change = f"{call.use} at a view of shape {tuple(target.shape)} from element {target.storage_offset()}"
    if target.matrix.table.control.size == 1:
        return change
    if isinstance(ids, Tensor):
        change += f" and {len(ids)} ids with the checksum {fingerprint.of_values([ids]):08x}"
    # An initializer may copy in draws of its own. As in any random fill, those of any rank will do.
    if any(frame.f_code.co_name in _INITIALIZERS for frame, _ in traceback.walk_stack(None)):
        return change
    return f"{change} with values whose checksum is {fingerprint.of_values(reading.operands_of(call)):08x}"


def _store(source: RowSource, change: str, changed: Iterable[tuple[Ids, Tensor]], is_arithmetic: bool) -> None:
    """Keep those of the changed rows that this rank owns."""
    table = source.table
    with source.changing(change) as shard:
        salt = None
        if source.precision is not None and is_arithmetic:
            salt = source.precision.count_update()  # as in an update of 16-bit rows, small changes must add up
        for ids, block in changed:
            places: slice | Tensor | None = own_slice(table.local_rows, ids)
            if places is None:
                ids = as_tensor(ids, block.device)
                is_own = table.row_map.owners(ids) == table.control.rank
                ids, block = ids[is_own], block[is_own]
                places = table.row_map.rows(ids).to(shard.device)
            elif shard[places].data_ptr() == block.data_ptr():
                continue
            if salt is not None:
                ids, block = as_tensor(ids, shard.device), block.to(shard.device)
                block = precision.keep_small_changes(shard[places], block, ids, salt)
            shard[places] = block if isinstance(places, slice) else block.to(shard)
