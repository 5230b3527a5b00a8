"""The tensor that users get for ``weight.data``, ``weight.T``, optimizer state, a state dict's entries and the like."""

import copy
import weakref
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.base.torch_compat import Operator
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.weight.views import reading, writing
from lightning_sharedemb.weight.views.geometry import Geometry
from lightning_sharedemb.weight.views.lazy import LazyTensor
from lightning_sharedemb.weight.views.lending import ReadOnlyStorage
from lightning_sharedemb.weight.views.matrix import LazyMatrix
from lightning_sharedemb.weight.views.operators import Call
from lightning_sharedemb.weight.views.source import RowSource
from lightning_sharedemb.weight.views.storage import LazyStorage

_of_sources: "weakref.WeakValueDictionary[tuple[Table, Hashable, torch.dtype, torch.device], LazyStorage]"
_of_sources = weakref.WeakValueDictionary()


class TableView(LazyTensor):
    """A tensor that stands for a :class:`RowSource`, a part of one, or a result that has not been computed yet.

    It has a shape and strides, and no memory. Every operator on it ends here, below autograd. A view operator gives
    another view, a read fetches rows, and a write goes to the owners of the rows.
    """

    copies_stay_sharded: ClassVar[bool] = False

    is_entry = False
    """Whether it stands for the very tensor that an optimizer holds, so that a change of shape or memory must count."""

    __torch_function__ = torch_compat.no_torch_function  # type: ignore[assignment]

    @classmethod
    def of_source(
        cls, source: RowSource, dtype: torch.dtype, device: torch.device, ids: range | None = None
    ) -> "TableView":
        """All rows, or some. The views of one source share their storage, and their count of changes."""
        key = source.table, source.key, dtype, device
        backing = _of_sources.get(key)
        if backing is None or not backing.is_source:
            backing = _of_sources[key] = cls._tracked(LazyMatrix.of_source(source, dtype, device), is_source=True)
        return cls._on(backing, None if ids is None else Geometry.of_rows(ids, source.shape[1]))

    @classmethod
    def of_result(cls, matrix: LazyMatrix, geometry: Geometry | None = None) -> "TableView":
        return cls._on(cls._tracked(matrix, is_source=False), geometry)

    @classmethod
    def sharded_copies(cls) -> AbstractContextManager[None]:
        """In the block, which every rank runs, a clone or a deep copy of a whole table has only this rank's rows."""
        return patched(cls, copies_stay_sharded=True)

    @property
    def is_whole_source(self) -> bool:
        return self.backing.is_source and self.is_form_of(self.source)

    def is_form_of(self, source: RowSource) -> bool:
        """Whether this is all of the source, in any dtype and on any device."""
        own = self.matrix.source if self.backing.whole is None else None
        shows_source = own is not None and own.table is source.table and own.key == source.key
        return shows_source and self.is_everything and self.shape == source.shape

    @torch.no_grad()
    def ordinary(self, use: str) -> Tensor:
        """The values in an ordinary tensor, which for a source is a copy, and for a result is its memory."""
        if not self.backing.is_source:
            self.backing.compute(use)
        return self.read(use, may_alias=False)

    # What torch does without an operator

    @property
    @override
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        value = value.detach()
        if self.is_entry and (value.shape, value.dtype) == (self.shape, self.dtype):
            self.copy_(value)
        elif isinstance(value, TableView):
            self._point_to(value.backing, value.geometry, value)
        else:
            self._point_to(LazyStorage(self.matrix, value), Geometry.of(value)._replace(offset=0), value)

    @override
    def numpy(self, *, force: bool = False) -> Any:
        rows = self.matrix.in_place(is_lent=True) if self.backing.is_source else None
        values = self.ordinary("`numpy`") if rows is None else self.geometry.in_storage(rows)
        array = values.detach().requires_grad_(self.requires_grad).numpy(force=force)
        if self._is_copy:
            array.flags.writeable = False
        return array

    @override
    def tolist(self) -> Any:
        return self.read("`tolist`").tolist()

    @override
    def untyped_storage(self) -> torch.UntypedStorage:
        rows = self.backing.lent("`untyped_storage`")
        return ReadOnlyStorage.of(rows) if self.backing.is_source else rows.untyped_storage()

    @override
    def data_ptr(self) -> int:
        return self.geometry.in_storage(self.backing.lent("`data_ptr`")).data_ptr()

    @override
    def share_memory_(self) -> Self:
        return self

    @override
    def is_shared(self) -> bool:
        return False

    @override
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        if self.backing.is_source:
            raise BufferError(f"'{self.matrix.table.name}' is sharded, and has no memory to lend. Clone it.")
        return self.ordinary("DLPack").__dlpack__(*args, **kwargs)

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        use = "pickling or torch.save"
        values = self._lasting(use) if self.is_whole_source else self.ordinary(use)
        return values.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        """``torch.distributed.checkpoint`` reads later, while other ranks wait where they answer no lookups."""
        from torch.distributed.checkpoint import metadata, planner

        self.backing.lent(f"`{Point.OTHER_CHECKPOINT}`")
        self.matrix.table.control.answer_others(Point.OTHER_CHECKPOINT)
        chunk = metadata.ChunkStorageMetadata(torch.Size([0] * self.dim()), self.shape)
        data = planner.TensorWriteData(chunk, metadata.TensorProperties(self.dtype), self.shape)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets), planner.WriteItemType.TENSOR, tensor_data=data
            )
        ]

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.backing.is_source:
            values = copy.deepcopy(self.ordinary("`deepcopy`"), memo)
        elif self.is_whole_source:  # tied weights stay tied
            if id(self.backing) not in memo:
                memo[id(self.backing)] = self.detach().clone()
            values = memo[id(self.backing)]
        else:
            values = self.detach().clone()
        return values.detach().requires_grad_(self.requires_grad)

    @override
    def __repr__(self) -> str:  # type: ignore[override]
        if self.backing.whole is not None or self.numel() <= 1000:
            return repr(self.read("printing").detach())
        return f"TableView(shape={tuple(self.shape)}, {self.dtype}, of '{self.matrix.table.name}')"

    @override
    def __format__(self, format_spec: str) -> str:
        return format(self.item() if self.dim() == 0 else repr(self), format_spec)

    # Operators

    @classmethod
    @override
    @never_compiled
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
        def wrap(result: Tensor) -> Tensor:
            backing = self.backing
            if result.dtype != self.dtype:
                backing = LazyStorage(self.matrix, backing.copy("`view`").view(-1).view(result.dtype))
                backing.is_read_only = self._is_copy
            return self.make(backing, Geometry.of(result), result.dtype, self.home)

        with torch.inference_mode(self.is_inference()):
            return torch_compat.map_only(Tensor, wrap, _on_meta(call))

    def _reshape(self, call: Call) -> Tensor:
        """``t_``, ``unsqueeze_`` and the like, which change this view and no values."""
        if call.name not in ("set_", "resize_", "resize_as_"):
            self._point_to(self.backing, Geometry.of(_on_meta(call)), self)
        elif call.name == "set_" or tuple(call.arguments.get("size") or ()) != self.shape:
            raise writing.cannot_reshape(self.matrix.table, call.use)
        return self

    def _point_to(self, backing: LazyStorage, geometry: Geometry, like: Tensor) -> None:
        if self.is_entry:
            raise RuntimeError(
                f"The optimizer's state for the sharded '{self.matrix.table.name}' cannot get another shape or dtype in"
                " place. Assign a new tensor to its entry in `optimizer.state`."
            )
        with torch.inference_mode(self.is_inference()):
            torch_compat.set_data(self, self.make(backing, geometry, like.dtype, like.device))
        self.backing, self.home = backing, like.device

    @property
    def _is_copy(self) -> bool:
        """Whether the memory that it hands out is a copy, so that a write to that would be lost."""
        return self.backing.is_source or self.backing.is_read_only

    @torch.no_grad()
    def _lasting(self, use: str) -> Tensor:
        return self.geometry.in_storage(self.backing.copy(use))

    @classmethod
    def _tracked(cls, matrix: LazyMatrix, is_source: bool) -> LazyStorage:
        backing = LazyStorage(matrix, is_source=is_source)
        with torch.inference_mode(False):
            geometry = Geometry.of(torch.empty(matrix.shape, device="meta"))
            backing.track(cls.make(None, geometry, matrix.dtype, matrix.device))
        return backing

    @classmethod
    def _on(cls, backing: LazyStorage, geometry: Geometry | None) -> "TableView":
        view = (backing.counter if geometry is None else backing.counter.as_strided(*geometry)).detach()
        assert isinstance(view, TableView)
        view.backing = backing
        return view


def _on_meta(call: Call) -> Any:
    return call.with_each(TableView, lambda view: view.geometry.on_meta(view.dtype)).run()


def _run(call: Call) -> Any:
    written = call.written()
    has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.all(Tensor))
    may_defer = not has_graph and not torch_compat.inside_backward()
    for view in written:
        if isinstance(view, TableView):
            _check_writable(view, call)
    call = call.with_each(TableView, TableView.resolved)
    if not call.all(TableView):
        result = call.run()
    elif written:
        result = _change(call, may_defer)
    elif call.is_foreign:
        result = reading.foreign(call)
    elif call.name == "clone" and TableView.copies_stay_sharded and call.first.is_everything:
        result = TableView.of_result(call.first.matrix.sharded_copy(call.use), call.first.geometry)
    elif may_defer and call.name != "clone" and call.returns_one_tensor and (matrix := reading.deferred(call)):
        result = TableView.of_result(matrix)
    else:
        result = reading.read(call)
    return written[0] if len(written) == 1 and call.returns_one_tensor else result


@torch.no_grad()
def _collective(call: Call) -> Any:
    """One of ``torch.distributed`` that fills its first argument, though its schema does not say so."""
    first = torch_compat.leaves(next(iter(call.arguments.values())))
    targets = {id(view): view for view in first if isinstance(view, TableView)}
    copies = {id(view): view.clone() for view in call.all(TableView)}
    for view in targets.values():
        writing.meet_before(view.matrix.table, call.use)
    result = call.with_each(TableView, lambda view: copies[id(view)]).run()
    if targets:
        dist.Work.unbox(torch_compat.leaves(result)[-1]).wait()
    for key, view in targets.items():
        view.copy_(copies[key])
    return result


def _check_writable(view: TableView, call: Call) -> None:
    name = view.matrix.table.name
    if call.is_foreign and view.backing.is_source:
        raise RuntimeError(
            f"{call.use} is not one of torch's own operators, so it cannot change the sharded '{name}'. Let it change a"
            " `clone()`, and `copy_` that back on every rank."
        )
    if view.backing.is_read_only:
        raise RuntimeError(f"{call.use} would change a copy, since '{name}' is sharded. Write in the table's dtype.")
    if view.backing.is_source and view.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"a leaf Variable that requires grad, '{name}', is being used in the in-place operation {call.use}."
            " Make the write in `torch.no_grad()`."
        )


def _change(call: Call, may_defer: bool) -> Any:
    """A result that is changed in place stays deferred if it can, and is computed otherwise."""
    written = call.written()
    results = [each for each in written if isinstance(each, TableView) and not each.backing.is_source]
    changes_all = len(written) == len(results) == 1 and results[0] is call.first and call.first.is_everything
    if may_defer and changes_all and (matrix := reading.deferred(call)):
        call.first.backing.matrix = matrix
        return None
    for view in results:
        view.backing.compute(call.use)
    call = call.with_each(TableView, TableView.resolved)
    if any(isinstance(each, TableView) for each in call.written()):
        return writing.write(call)
    return (
        reading.foreign(call) if call.is_foreign else call.with_each(TableView, lambda view: view.read(call.use)).run()
    )
