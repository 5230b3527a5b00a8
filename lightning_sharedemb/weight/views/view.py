"""The tensor that users get for ``weight.data``, ``weight.T``, ``weight[2:5]`` and the like."""

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.torch_compat import Operator
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.weight.views import reading, writing
from lightning_sharedemb.weight.views.geometry import Geometry
from lightning_sharedemb.weight.views.matrix import Matrix, SetAside, Stored
from lightning_sharedemb.weight.views.operators import Call
from lightning_sharedemb.weight.views.storage import Contents, Region

_of_tables: "weakref.WeakValueDictionary[tuple[Table, torch.dtype, torch.device], Contents]"
_of_tables = weakref.WeakValueDictionary()


class TableView(Tensor):
    """A tensor that stands for a sharded table, a part of one, or a result that has not been computed yet.

    It has a shape and strides, and no memory. Every operator on it ends here, below autograd. A view operator gives
    another view, a read fetches rows, and a write goes to the owners of the rows.
    """

    contents: Contents
    home: torch.device
    copies_stay_sharded: ClassVar[bool] = False

    __torch_function__ = torch_compat.no_torch_function  # type: ignore[assignment]

    @classmethod
    def of_table(cls, table: Table, dtype: torch.dtype, device: torch.device, ids: range | None = None) -> "TableView":
        """All rows, or some. The views of one table share their contents, and their count of changes."""
        contents = _of_tables.get((table, dtype, device))
        if contents is None or not contents.is_table:
            contents = cls._new_contents(Stored(table, dtype, device), (table.count, table.width))
            _of_tables[table, dtype, device] = contents
        return cls._on(contents, None if ids is None else Geometry.of_rows(ids, table.width))

    @classmethod
    def of_result(cls, matrix: Matrix, shape: tuple[int, ...]) -> "TableView":
        return cls._on(cls._new_contents(matrix, shape), None)

    @classmethod
    @contextmanager
    def sharded_copies(cls) -> Iterator[None]:
        """In the block, which every rank runs, a clone or a deep copy of a whole table has only this rank's rows."""
        before, cls.copies_stay_sharded = cls.copies_stay_sharded, True
        try:
            yield
        finally:
            cls.copies_stay_sharded = before

    @property
    def table(self) -> Table | None:
        """The table, if this is all of one."""
        table = self.contents.matrix.table
        return table if self.contents.is_table and self.is_form_of(table) else None

    def is_form_of(self, table: Table) -> bool:
        """Whether this is all of the table, in any dtype and on any device."""
        region = self._resolved()
        if not isinstance(region, Region) or not isinstance(region.matrix, Stored):
            return False
        return region.matrix.table is table and region.is_everything and self.dim() == 2

    def ordinary(self, use: str) -> Tensor:
        """The values in an ordinary tensor, which for a table is a copy."""
        region = self._resolved()
        if isinstance(region, Tensor):
            return region
        with torch.no_grad():
            return region.read(use, may_alias=not self.contents.is_table)

    # What torch does without an operator

    @property
    @override
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        value = value.detach()
        if isinstance(value, TableView):
            self._point_to(value.contents, Geometry.of(value), value)
        else:
            contents = Contents.of_whole(self.contents.matrix, value)
            self._point_to(contents, Geometry.of(value)._replace(offset=0), value)

    @override
    def numpy(self, *, force: bool = False) -> Any:
        array = self.ordinary("`numpy`").detach().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = not (self.contents.is_table or self.contents.is_read_only)  # a write would be lost
        return array

    @override
    def tolist(self) -> Any:
        return self.ordinary("`tolist`").tolist()

    @override
    def untyped_storage(self) -> torch.UntypedStorage:
        return self._lasting("`untyped_storage`").untyped_storage()

    @override
    def data_ptr(self) -> int:
        return self._lasting("`data_ptr`").data_ptr()

    @override
    def share_memory_(self) -> Self:
        return self

    @override
    def is_shared(self) -> bool:
        return False

    @override
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        if self.contents.is_table:
            raise BufferError(f"'{self.contents.matrix.table.name}' is sharded, and has no memory to lend. Clone it.")
        return self.ordinary("DLPack").__dlpack__(*args, **kwargs)

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        use = "pickling or torch.save"
        values = self._lasting(use) if self.table else self.ordinary(use)
        return values.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.contents.is_table:
            values = copy.deepcopy(self.ordinary("`deepcopy`"), memo)
        elif self.table:  # tied weights stay tied
            if id(self.contents) not in memo:
                memo[id(self.contents)] = self.detach().clone()
            values = memo[id(self.contents)]
        else:
            values = self.detach().clone()
        return values.detach().requires_grad_(self.requires_grad)

    @override
    def __repr__(self) -> str:  # type: ignore[override]
        if self.contents.whole is not None or self.numel() <= 1000:
            return repr(self.ordinary("printing"))
        return f"TableView(shape={tuple(self.shape)}, {self.dtype}, of '{self.contents.matrix.table.name}')"

    @override
    def __format__(self, format_spec: str) -> str:
        return format(self.item() if self.dim() == 0 else repr(self), format_spec)

    # Operators

    @classmethod
    @override
    def __torch_dispatch__(cls, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator is torch.ops.prim.device.default:
            return args[0].home
        kwargs = kwargs or {}
        if operator.has_kernel_for_dispatch_key(torch_compat.COMPOSITE):  # inference mode leaves these whole
            return operator.decompose(*args, **kwargs)
        call = Call.of(operator, args, kwargs)
        if operator.namespace == "c10d" and call.name.endswith("_"):
            return _collective(call)
        if operator.is_view or operator is torch_compat.reshaped:
            return args[0]._view(call)
        if torch.Tag.inplace_view in operator.tags:
            return args[0]._reshape(call)
        if not call.name.startswith("_foreach_"):
            return _run(call)
        results = [_run(single) for single in call.one_by_one()]
        return None if call.written() else torch_compat.leaves(results)

    def _view(self, call: Call) -> Any:
        contents = self.contents

        def wrap(result: Tensor) -> Tensor:
            same = contents if result.dtype == self.dtype else self._reinterpreted(result.dtype)
            return self._make(same, Geometry.of(result), result.dtype, self.home)

        with torch.inference_mode(self.is_inference()):
            return torch_compat.map_only(Tensor, wrap, call.with_each(TableView, TableView._on_meta).run())

    def _reshape(self, call: Call) -> Tensor:
        """``t_``, ``unsqueeze_`` and the like, which change this view and no values."""
        if call.name in ("set_", "resize_", "resize_as_"):
            if tuple(call.arguments.get("size") or ()) != tuple(self.shape) or call.name == "set_":
                raise writing.cannot_reshape(self.contents.matrix.table, call.use)
            return self
        self._point_to(self.contents, Geometry.of(call.with_each(TableView, TableView._on_meta).run()), self)
        return self

    def _point_to(self, contents: Contents, geometry: Geometry, like: Tensor) -> None:
        with torch.inference_mode(self.is_inference()):
            torch_compat.set_data(self, self._make(contents, geometry, like.dtype, like.device))
        self.contents = contents
        self.home = like.device

    def _reinterpreted(self, dtype: torch.dtype) -> Contents:
        contents = self.contents
        whole = contents.snapshot("`view`").view(-1).view(dtype)
        return Contents.of_whole(contents.matrix, whole, is_read_only=contents.is_table or contents.is_read_only)

    def _on_meta(self) -> Tensor:
        return Geometry.of(self).on_meta(self.dtype)

    def _resolved(self) -> Region | Tensor:
        geometry = Geometry.of(self)
        whole = self.contents.whole
        return Region(self.contents, geometry) if whole is None else geometry.in_storage(whole)

    def _lasting(self, use: str) -> Tensor:
        with torch.no_grad():
            return Geometry.of(self).in_storage(self.contents.snapshot(use))

    @classmethod
    def _make(cls, contents: Any, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> "TableView":
        view = torch_compat.make_wrapper(cls, *geometry, dtype)
        view.contents, view.home = contents, device
        return view

    @classmethod
    def _new_contents(cls, matrix: Matrix, shape: tuple[int, ...]) -> Contents:
        contents = Contents(matrix)
        with torch.inference_mode(False):
            geometry = Geometry.of(torch.empty(shape, device="meta"))
            contents.counter = cls._make(None, geometry, matrix.dtype, matrix.device)
        return contents

    @classmethod
    def _on(cls, contents: Contents, geometry: Geometry | None) -> "TableView":
        counter = contents.counter if geometry is None else contents.counter.as_strided(*geometry)
        view = counter.detach()
        assert isinstance(view, TableView)
        view.contents = contents
        return view


def _run(call: Call) -> Any:
    written = call.written()
    has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.all(Tensor))
    for view in written:
        if isinstance(view, TableView):
            _check_writable(view, call)
    call = call.with_each(TableView, TableView._resolved)
    may_defer = not has_graph and not torch_compat.inside_backward()
    if not call.all(Region):
        result = call.run()
    elif written:
        result = _change(call, may_defer)
    else:
        return _result(call, may_defer)
    return written[0] if len(written) == 1 and call.returns_one_tensor else result


@torch.no_grad()
def _collective(call: Call) -> Any:
    """One of ``torch.distributed`` that fills its first argument, though its schema does not say so."""
    first = torch_compat.leaves(next(iter(call.arguments.values())))
    targets = {id(view): view for view in first if isinstance(view, TableView)}
    copies = {id(view): view.clone() for view in call.all(TableView)}
    for view in targets.values():
        writing.meet_before(view.contents.matrix.table, call.use)
    result = call.with_each(TableView, lambda view: copies[id(view)]).run()
    if targets:
        dist.Work.unbox(torch_compat.leaves(result)[-1]).wait()
    for key, view in targets.items():
        view.copy_(copies[key])
    return result


def _check_writable(view: TableView, call: Call) -> None:
    name = view.contents.matrix.table.name
    if view.contents.is_read_only:
        raise RuntimeError(f"{call.use} would change a copy, since '{name}' is sharded. Write in the table's dtype.")
    if view.contents.is_table and view.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"a leaf Variable that requires grad, '{name}', is being used in the in-place operation {call.use}."
            " Make the write in `torch.no_grad()`."
        )


def _result(call: Call, may_defer: bool) -> Any:
    first = call.first
    if call.name == "clone":
        if TableView.copies_stay_sharded and first.is_everything:
            return TableView.of_result(SetAside(first.matrix, call.use), first.geometry.size)
    elif may_defer and call.returns_one_tensor:
        matrix = reading.deferred(call)
        if matrix:
            return TableView.of_result(matrix, matrix.shape)
    return reading.read(call)


def _tensor_if_computed(region: Region) -> Region | Tensor:
    whole = region.contents.whole
    return region if whole is None else region.geometry.in_storage(whole)


def _change(call: Call, may_defer: bool) -> Any:
    """A result that is changed in place stays deferred if it can, and is computed otherwise."""
    results = [each for each in call.written() if isinstance(each, Region) and not each.contents.is_table]
    changes_all = len(call.written()) == 1 and bool(results) and results[0] is call.first and call.first.is_everything
    if may_defer and changes_all:
        matrix = reading.deferred(call)
        if matrix:
            call.first.contents.stand_for(matrix)
            return None
    for region in results:
        region.contents.compute(call.use)
    call = call.with_each(Region, _tensor_if_computed)
    if any(isinstance(each, Region) for each in call.written()):
        return writing.write(call)
    return call.with_each(Region, lambda region: region.read(call.use)).run()
