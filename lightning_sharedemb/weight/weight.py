"""The ``.weight`` of a table whose rows are not in one ordinary tensor."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.queries.cross_entropy import linear_cross_entropy
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.store.first_values import Values
from lightning_sharedemb.store.initializer import Initializer
from lightning_sharedemb.table import compiled, graph, max_norm
from lightning_sharedemb.table.bound import BoundLookup
from lightning_sharedemb.table.features import Feature
from lightning_sharedemb.table.limit import Limit
from lightning_sharedemb.table.table import Table, TableState
from lightning_sharedemb.weight import functional, gradient_view, indexing, metadata
from lightning_sharedemb.weight.views import storage
from lightning_sharedemb.weight.views.matrix import LazyMatrix
from lightning_sharedemb.weight.views.source import TableRows
from lightning_sharedemb.weight.views.view import TableView
from lightning_sharedemb.weight.views.writing import cannot_reshape

_FILLS = ("zeros_like", "empty_like", "ones_like", "full_like")
_CHANGES_TO_AUTOGRAD = {"__set__", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook"}


class TableWeight(nn.Parameter):
    """A parameter with the table's shape, dtype and device. Its memory is the rows if this rank sees all, or else none.

    Before a run, any use of its values allocates the rows and turns this very object into an ordinary parameter. While
    the table is sharded, rows by index are a lookup, and any other use gets a :class:`TableView` in its place. An
    operator that has got past ``__torch_function__`` is trapped, and brought back there.
    """

    table: Table

    @classmethod
    def unallocated(cls, initializer: Initializer, like: Tensor, requires_grad: bool) -> Self:
        return cls._of(Table(initializer.count, initializer.width, initializer), like, requires_grad)

    @classmethod
    def of_values(cls, values: Tensor, dtype: torch.dtype, requires_grad: bool) -> Self:
        """They keep their own dtype until they are used."""
        table = Table(values.shape[0], values.shape[1], Values(values))
        return cls._of(table, values.new_empty(0, dtype=dtype), requires_grad)

    @classmethod
    def take_over(cls, parameter: Tensor) -> Self:
        """Turn an ordinary parameter into a TableWeight. Optimizers and other modules that hold it follow."""
        if not isinstance(parameter, cls):
            table = Table(parameter.shape[0], parameter.shape[1], Values(parameter.data))
            parameter.grad = None
            torch.autograd.graph.increment_version(parameter)  # for the run's writes, which torch does not count
            torch_compat.set_trapped_data(parameter, parameter.shape, parameter)
            parameter.__class__ = cls
            vars(parameter)["table"] = table
        assert isinstance(parameter, cls)
        return parameter

    def become_whole(self, values: Tensor) -> None:
        """Turn into an ordinary parameter that holds ``values``. Views that users have kept follow it."""
        table = self.table
        values = values.to(self.device, self.dtype)
        storage.before_change([table])
        for each in self._storages():
            each.become_whole(values.to(each.matrix.device, each.matrix.dtype).contiguous())
        table.drop_rows()
        del self.table
        parameter: Tensor = self
        parameter.__class__ = nn.Parameter
        torch_compat.set_data(parameter, values)

    def show_rows(self, like: Tensor | None = None, is_hidden: bool = False) -> None:
        """Take the rows for memory if this rank sees them all, in this dtype and on this device or those of ``like``.

        Call it whenever they have moved. Only compiled extensions read that memory, since operators are trapped.
        """
        like = self._empty() if like is None else like
        table, rows = self.table, None
        table.lookups = {}
        if not is_hidden and table.last_group is not None and table.state is not TableState.CLAIMED:
            rows = table.store.whole(table.number, is_lent=True)
        if rows is not None and (rows.dtype, rows.device) != (like.dtype, like.device):
            rows = None
        torch_compat.set_trapped_data(self, self.shape, like, rows)

    def make_traceable(self) -> None:
        """Let ``torch.compile`` keep its lookups in the graph. Call it once it has its rows."""
        table = self.table
        table.has_had_hooks |= self._feature().has_hooks
        table.anchor = compiled.anchor_for(self.bound, table.store.dtype, table.group.device)
        with torch.inference_mode(False), torch.enable_grad():
            table.anchor_accumulator = torch.autograd.graph.get_gradient_edge(table.anchor).node

    def materialize(self, values: Tensor | None = None) -> Tensor:
        """Allocate all rows in this process, with ``values`` or else the table's first values."""
        table = self.table
        with torch.inference_mode(False), torch.no_grad():
            remedy = "Leave `.weight` alone until the run starts, and give first values with `init=`."
            whole = table.room_for("Allocating it in one process", self.shape, self.dtype, self.device, remedy)
            if values is not None:
                whole.copy_(values)
            else:
                table.fill_with_first_values(whole)
            self.become_whole(whole)
        return self

    @property
    def sharded(self) -> bool:
        """Whether a run has claimed the table, and has not given it back whole."""
        return self.table.state is not TableState.PENDING

    @property
    def initializer(self) -> Initializer | None:
        """Of a table that no run has, if nothing else gives its first values."""
        first_values = self.table.first_values
        return first_values if isinstance(first_values, Initializer) and not self.sharded else None

    def feature(
        self,
        padding_idx: int | None = None,
        mode: str | None = None,
        name: str | int | None = None,
        limit: Limit | None = None,
    ) -> Feature:
        if is_dynamo_compiling():  # The operator comes here again.
            with torch_compat.without_subclass_dispatch():
                return Feature(self.table, self.dtype, None, self.requires_grad, padding_idx, mode, name)
        if limit is not None:  # The rows in memory are shrunk only later.
            self.show_rows(is_hidden=True)
        if self.table.renormalized is not None:
            max_norm.apply_before_use(self.table, limit)
        return self._feature(padding_idx, mode, name)

    def bound(
        self, padding_idx: int | None = None, mode: str | None = None, name: str | int | None = None
    ) -> BoundLookup:
        """The lookup of a :meth:`feature` without a limit. A run keeps it, unless the weight is frozen."""
        table = self.table
        lookup = table.lookups.get((padding_idx, mode, name))
        if lookup is None or table.renormalized is not None:
            lookup = BoundLookup(self.feature(padding_idx, mode, name))
            if table.state is TableState.SHARDED and lookup.feature.trainable:
                table.lookups[padding_idx, mode, name] = lookup
        return lookup

    def _feature(
        self, padding_idx: int | None = None, mode: str | None = None, name: str | int | None = None
    ) -> Feature:
        if padding_idx is not None and not -self.table.count <= padding_idx < self.table.count:
            raise IndexError(f"padding_idx is {padding_idx}, and '{self.table.name}' has {self.table.count} rows.")
        with torch_compat.without_subclass_dispatch():
            return Feature(
                self.table, self.dtype, self, self.requires_grad, padding_idx, mode, name, graph.has_hooks(self)
            )

    @property
    @override
    @never_compiled
    def grad(self) -> Tensor | None:
        """During backward it is this rank's own, as under DDP."""
        gradient = self.table.gradient
        if (gradient is not None and gradient.is_hidden) or torch_compat.is_tracing():
            return None
        local = torch_compat.get_grad(self)
        if local is not None or gradient is None:
            return local
        return gradient_view.shown(self.table, gradient, self)

    @grad.setter
    @never_compiled
    def grad(self, value: Tensor | None) -> None:
        gradient = self.table.gradient
        if value is not None and not self.sharded:
            self.materialize().grad = value
        elif torch_compat.get_grad(self) is not None:
            torch_compat.set_grad(self, value)
        elif value is None:
            if gradient is not None:
                gradient.clear([self.table.number])
        elif gradient is None:
            raise self.table.cannot_train()
        elif not gradient_view.is_gradient_of(self.table, value):
            self._assign_gradient(value)

    @property
    @override
    def data(self) -> Tensor:
        return self.detach().data

    @data.setter
    def data(self, value: Tensor) -> None:
        table = self.table
        if self._has_same_rows(value):  # how Module.to changes dtype and device
            self.show_rows(torch.empty(0, dtype=value.dtype, device=value.device))
            return
        if value.shape != self.shape and table.in_run:
            raise cannot_reshape(table, f"assigning {tuple(value.shape)} to `.data`")
        value = value.detach()
        for old in self._storages():  # as in torch, a view from before keeps the old values
            old.compute("keeping a view from before `.data` was assigned")
        if value.shape == self.shape and (self.sharded or isinstance(value, TableView)):
            with torch.no_grad():
                self.copy_(value)
            table.assignments += 1
            table.assigned = _memory_of(value)
            return
        value = value.ordinary("`.data`") if isinstance(value, TableView) else value
        if self.sharded:
            storage.before_change([table])
            with table.changing(f"`.data` of shape {tuple(value.shape)}"):
                pass
        self.become_whole(value)

    @override
    def detach(self) -> Tensor:
        if not self.sharded:
            return self.materialize().detach()
        with torch_compat.outside_transforms():
            return TableView.of_source(TableRows(self.table), self.dtype, self.device)

    @override
    def __repr__(self) -> str:  # type: ignore[override]
        state = "not allocated yet" if self.table.last_group is None else f"this rank holds {self.table.local_rows}"
        return f"TableWeight({self.table.count} x {self.table.width}, {self.dtype}, {state})"

    @override
    def __format__(self, format_spec: str) -> str:
        return repr(self)

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        if initializer := self.initializer:
            return TableWeight.unallocated, (initializer, self._empty(), self.requires_grad)
        return nn.Parameter, (self.detach(), self.requires_grad)

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy: nn.Parameter
        if self.initializer:
            copy = self._pending(self.initializer, self._empty(), self.requires_grad)
        elif isinstance(values := self.detach().clone(), TableView):  # it has only this rank's rows
            copy = self._pending(Values(values, on_every_rank=True), values, self.requires_grad)
        else:
            copy = nn.Parameter(values, self.requires_grad)
        return memo.setdefault(id(self), copy)

    @classmethod
    @override
    @torch_compat.only_inlined
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() and func in (F.embedding, F.embedding_bag):
            options = functional.options_of(func, args, kwargs)
            weight, ids = options.pop("weight"), options.pop("input")
            is_usual = options["max_norm"] is None and not options["scale_grad_by_freq"]
            if is_usual and is_traceable(weight, options["padding_idx"]) and weight._can_look_up():
                return functional.look_up(weight.feature, ids, func is F.embedding_bag, **options)
            args, kwargs = (ids, weight), options
        return cls._call(func, args, kwargs)

    @classmethod
    @never_compiled
    def _call(cls, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_lookup = func is F.embedding or func is F.embedding_bag
        if is_lookup and isinstance(args[1], cls) and args[1]._can_look_up(has_limit=kwargs["max_norm"] is not None):
            return args[1]._look_up(args[0], func is F.embedding_bag, kwargs)
        name = metadata.name_of(func)
        if name in metadata.NAMES:
            result = metadata.answer(func, name, args, kwargs)
            if func.__name__ in _CHANGES_TO_AUTOGRAD:
                args[0].table.lookups = {}
                args[0].table.has_had_hooks |= args[0]._feature().has_hooks
            return result
        if name == "untyped_storage" and torch_compat.is_tracing():  # which must fetch and allocate nothing
            return torch.UntypedStorage(args[0].nbytes, device="meta")
        if func in (torch.autograd.grad, torch.autograd.backward):
            return graph.differentiate(func, args, kwargs, TableWeight)
        return cls._use_values(func, name, args, kwargs)

    @classmethod
    def _use_values(cls, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call that is neither a lookup, nor about the weight's metadata, nor a backward pass."""
        if name == "linear_cross_entropy" and isinstance(args[1], cls) and args[1]._can_look_up():
            result = linear_cross_entropy(args[1].feature(), args[0], args[2], **kwargs)
        elif args and isinstance(args[0], cls):
            result = args[0]._without_view(func, name, args[1:], kwargs)
        elif name in ("to", "type_as"):  # `x.to(weight)` reads no rows
            return func(*torch_compat.map_only(cls, cls._empty, args), **kwargs)
        else:
            result = NotImplemented
        if result is not NotImplemented:
            return result

        weights = {id(leaf): leaf for leaf in torch_compat.leaves((args, kwargs)) if isinstance(leaf, cls)}
        views: dict[int, Tensor] = {}
        for key, weight in weights.items():
            views[key] = weight._view() if weight.sharded else weight.materialize()
        args, kwargs = torch_compat.map_only(cls, lambda weight: views[id(weight)], (args, kwargs))
        if args and isinstance(args[0], TableView) and func is getattr(Tensor, name, None):
            func = getattr(TableView, name)  # which may override it
        result = func(*args, **kwargs)
        for key, view in views.items():
            if result is view:
                if isinstance(view, TableView) and not view.is_whole_source:
                    raise cannot_reshape(weights[key].table, f"`{name}`")
                return weights[key]
        return result

    def _look_up(self, ids: Tensor, pooled: bool, options: dict[str, Any]) -> Tensor:
        has_more = pooled and not (options["offsets"] is None and options["per_sample_weights"] is None)
        if has_more or options["max_norm"] is not None or options["scale_grad_by_freq"]:
            return functional.look_up(self.feature, ids, pooled, **options)
        return self.bound(options["padding_idx"], options["mode"] if pooled else None)(ids)

    def _assign_gradient(self, value: Tensor) -> None:
        table = self.table
        if value.shape != self.shape:
            raise RuntimeError(
                f"The gradient of '{table.name}' has the shape {tuple(self.shape)}, so it cannot take the shape"
                f" {tuple(value.shape)}. Assign a tensor with a row for each id."
            )
        gradient_view.refuse_partial_edit(table)
        assert table.gradient is not None
        if withheld := table.gradient.withheld(table.number):
            raise RuntimeError(withheld.why_unusable)
        table.gradient.assign(table.number, value if type(value) is Tensor else value.clone())
        table.gradient.of(table.number).is_dense |= table.shows_dense

    def _without_view(self, func: Callable[..., Any], name: str, rest: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call that needs only some rows, or none."""
        if name in metadata.CONVERSIONS:
            return self._convert(lambda tensor: func(tensor, *rest, **kwargs))
        if name.startswith("new_"):
            return func(self._empty(), *rest, **kwargs)
        if name == "copy_" and rest and rest[0] is self:
            return self
        if name == "copy_" and not self.sharded and rest and not (self.requires_grad and torch.is_grad_enabled()):
            return self.materialize(rest[0])
        is_next = not self.sharded and Control.active is not None  # Under Fabric, optimizers come before the set-up.
        if name in _FILLS and (self.table.state is TableState.CLAIMED or is_next) and _is_called_by_optimizer():
            row = func(self._empty().new_empty(1, self.table.width), *rest, **kwargs).detach()
            # Its state takes no memory until each rank copies its own rows.
            return TableView.of_result(LazyMatrix(self.table, lambda ids: row.repeat(len(ids), 1), frozenset()))
        if name == "__getitem__" and self._can_look_up():
            return indexing.get_item(self.feature(), *rest)
        if name == "index_select" and self._can_look_up():
            given = dict(zip(("dim", "index"), rest), **kwargs)
            if given.keys() == {"dim", "index"} and given["dim"] in (0, -2) and given["index"].dim() == 1:
                return indexing.select(self.feature(), given["index"])
        return NotImplemented

    def _convert(self, convert: Callable[[Tensor], Any]) -> Any:
        """``to``, ``cpu`` and the like. Without a gradient they touch no rows, since ``Module.to`` calls them."""
        empty = self._empty()
        like = convert(empty)
        if like is empty:
            return self
        if not isinstance(like, Tensor):
            return like
        if like.is_meta:
            return like.new_empty(self.shape)
        if self.sharded and not (torch.is_grad_enabled() and self.requires_grad):
            return TableView.of_result(LazyMatrix.of_source(TableRows(self.table), like.dtype, like.device))
        first = self.table.first_values
        has_own_rows = isinstance(first, Values) and isinstance(first.tensor, TableView) and like.dtype == self.dtype
        if first and (self.initializer or has_own_rows) and not torch.is_grad_enabled():
            return self._pending(first, like, requires_grad=False)
        return NotImplemented

    def _pending(self, first_values: Initializer | Values, like: Tensor, requires_grad: bool) -> Self:
        """Another weight of this shape, which allocates nothing until it is used or a run shards it."""
        table = Table(self.table.count, self.table.width, first_values)
        table.stays_sharded = self.table.stays_sharded
        return self._of(table, like, requires_grad)

    def _view(self) -> TableView:
        return indexing.view_of(self._feature() if max_norm.seen_alone(self.table) else self.feature())

    def _can_look_up(self, has_limit: bool = False) -> bool:
        table = self.table
        if table.renormalized is not None and not has_limit and max_norm.seen_alone(table):
            return False  # A view knows how to shrink those rows.
        return (
            table.state is not TableState.PENDING and table.first_values is None and not torch_compat.inside_transform()
        )

    def _has_same_rows(self, other: Tensor) -> bool:
        if isinstance(other, TableWeight):
            first = self.table.first_values
            return other is self or (first is not None and first is other.table.first_values)
        return isinstance(other, TableView) and other.is_form_of(TableRows(self.table))

    def _empty(self) -> Tensor:
        with torch_compat.without_subclass_dispatch():
            return torch.empty(0, dtype=self.dtype, device=self.device)

    def _storages(self) -> list[storage.LazyStorage]:
        """Those of the views that users have of it."""
        following = storage.following([self.table])
        return [each for each in following if each.is_source and isinstance(each.matrix.source, TableRows)]

    @classmethod
    def _of(cls, table: Table, like: Tensor, requires_grad: bool) -> Self:
        with torch.inference_mode(False):
            weight = torch_compat.make_subclass(
                cls, torch.empty(0, dtype=like.dtype, device=like.device), requires_grad
            )
        torch_compat.set_trapped_data(weight, (table.count, table.width), like)
        weight.table = table
        return weight


def is_traceable(weight: object, padding_idx: object) -> bool:
    """Whether ``torch.compile`` is tracing this call, and can keep a lookup in that weight in its graph."""
    if not (is_dynamo_compiling() and isinstance(weight, TableWeight)):
        return False
    if not (padding_idx is None or isinstance(padding_idx, int)):  # It takes one of NumPy's for a tensor.
        return False
    table = weight.table
    return table.anchor is not None and table.first_values is None and not table.has_had_hooks


def _memory_of(value: Tensor) -> Callable[[], object] | None:
    """For ``Table.assigned``. It keeps nothing alive."""
    if not isinstance(value, TableView):
        return weakref.ref(value.untyped_storage())
    if not value.backing.is_source:
        return None
    reference, assignments = weakref.ref(value.matrix.table), value.matrix.table.assignments
    return lambda: table if (table := reference()) and table.assignments == assignments else None


def _is_called_by_optimizer() -> bool:
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), torch.optim.Optimizer):
        frame = frame.f_back
    return frame is not None


def _trapped(operator: torch_compat.Operator, *args: Any, **kwargs: Any) -> Any:
    """``torch.tensor(weight)``, a compiled extension and a few others call operators without ``__torch_function__``."""
    weights = [leaf for leaf in torch_compat.leaves((args, kwargs)) if isinstance(leaf, TableWeight)]
    if not weights or operator.overloadpacket.__name__ == torch_compat.shallow_copy_check.__name__:
        raise RuntimeError(
            "No other tensor can share the memory of a table's weight, which may be spread over the ranks. To tie two"
            " layers, give both the same parameter, as in `head.weight = table.weight`. For a copy, use `clone()`."
        )
    return weights[0]._use_values(operator, str(operator), args, kwargs)


torch_compat.go_before_jagged(TableWeight)
torch_compat.on_trapped(_trapped)
