"""The ``.weight`` of a table whose rows are not in one ordinary tensor."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed.points import Point
from lightning_sharedemb.embedding.features import Feature, Input
from lightning_sharedemb.embedding.initializer import Initializer, block_rows
from lightning_sharedemb.embedding.lookup import look_up_one
from lightning_sharedemb.embedding.table import Table, TableState, Values

_METADATA = {
    *("dtype", "device", "layout", "names", "itemsize", "element_size", "get_device", "__dir__"),
    *("requires_grad", "requires_grad_", "is_leaf", "retains_grad", "grad_fn"),
    *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla", "is_shared", "is_inference", "is_contiguous"),
    *("is_sparse", "is_sparse_csr", "is_mkldnn", "is_nested", "is_quantized", "is_complex", "is_floating_point"),
    torch_compat.shallow_copy_check.__name__,
}
_CONVERSIONS = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type"}
_FILLS: dict[str, Any] = {"zeros_like": 0, "empty_like": 0, "ones_like": 1, "full_like": None}


class TableWeight(nn.Parameter):
    """A parameter with the table's shape, dtype and device, and no elements, so nothing can mistake a shard for it.

    Lookups go to the table. Before a run, any other use allocates the rows and turns this very object into an
    ordinary parameter. While the table is sharded, such a use is an error.
    """

    table: Table
    origin: "TableWeight | None" = None
    """The sharded weight that this one was detached or converted from."""
    converted = False
    """Whether torch would have made this one as a copy. It serves lookups and ``Module.to``, and holds no values."""

    @classmethod
    def unallocated(cls, initializer: Initializer, like: Tensor, requires_grad: bool) -> Self:
        weight = torch_compat.make_subclass(cls, like.new_empty(0), requires_grad)
        weight.table = Table(initializer.count, initializer.width, initializer)
        return weight

    @classmethod
    def take_over(cls, parameter: Tensor) -> Self:
        """Turn an ordinary parameter into a TableWeight. Optimizers and other modules that hold it follow."""
        if not isinstance(parameter, cls):
            table = Table(parameter.shape[0], parameter.shape[1], Values(parameter.data))
            parameter.grad, parameter.data = None, parameter.new_empty(0)
            parameter.__class__ = cls
            vars(parameter)["table"] = table
        assert isinstance(parameter, cls)
        return parameter

    def become_whole(self, values: Tensor) -> None:
        """Turn into an ordinary parameter that holds ``values``."""
        values = values.to(self.device, self.dtype)
        self.table.drop_rows()
        del self.table
        parameter: Tensor = self
        parameter.__class__ = nn.Parameter
        parameter.data = values

    def materialize(self, values: Tensor | None = None) -> Tensor:
        """Allocate all rows in this process, with ``values`` or else the table's first values."""
        with torch.inference_mode(False), torch.no_grad():
            remedy = "Leave `.weight` alone until the run starts, and give first values with `init=`."
            whole = self.table.room_for_whole(self.dtype, self.device, remedy)
            if values is not None:
                whole.copy_(values)
            else:
                self.initializer.fill(whole)
            self.become_whole(whole)
        return self

    @property
    def sharded(self) -> bool:
        """Whether a run has claimed the table, and has not given it back whole."""
        return self.table.state is not TableState.PENDING

    @property
    def initializer(self) -> Initializer:
        """Of a table that is not sharded."""
        assert isinstance(self.table.first_values, Initializer)
        return self.table.first_values

    def feature(self, padding_idx: int | None, mode: str | None = None, name: str | int | None = None) -> Feature:
        with torch_compat.without_subclass_dispatch():
            return Feature(self.table, self.dtype, self.requires_grad, padding_idx, mode, name)

    @property
    @override
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size((self.table.count, self.table.width))

    @property
    @override
    def ndim(self) -> int:  # type: ignore[override]
        return 2

    @property
    @override
    def nbytes(self) -> int:  # type: ignore[override]
        return self.numel() * self.itemsize

    @property
    @override
    def grad(self) -> Tensor | None:
        seat = self.table.seat
        if seat is None or seat.group.gradient is None or self.origin is not None:
            return None
        return seat.group.gradient.get(seat.number)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self.table.gradient is not None:
            self.table.gradient.set(self.table.seated().number, value)
        elif value is not None:
            self._whole("setting the gradient").grad = value

    @property
    @override
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, TableWeight) and value._same_rows(self):  # how Module.to changes dtype and device
            with torch_compat.without_subclass_dispatch():
                Tensor.data.__set__(self, value.new_empty(0))  # type: ignore[attr-defined]
        else:
            self.copy_(value)

    @override
    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @override
    def dim(self) -> int:
        return 2

    @override
    def numel(self) -> int:
        return self.table.count * self.table.width

    @override
    def __len__(self) -> int:
        return self.table.count

    ndimension = dim
    nelement = numel

    @override
    def detach(self) -> Tensor:
        return self._view(self) if self.sharded else self._whole("detach").detach()

    @override
    def copy_(self, other: Any, non_blocking: bool = False) -> Tensor:
        if isinstance(other, TableWeight):
            other = self if other.table is self.table and not other.converted else other._whole("a copy of it")
        if other is self:
            return self
        if self.sharded and not self.converted:
            self.table.assign(other)
        elif self.origin is None:
            self.materialize(other)
        else:
            self._whole("a copy of it").copy_(other)
        return self

    @override
    def __repr__(self) -> str:  # type: ignore[override]
        state = "not allocated yet" if self.table.seat is None else f"this rank holds {self.table.local_rows}"
        return f"TableWeight({self.table.count} x {self.table.width}, {self.dtype}, {state})"

    @override
    def __format__(self, format_spec: str) -> str:
        return repr(self)

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.sharded or self.origin is not None:
            return self._whole("copying, pickling or torch.save").__reduce_ex__(protocol)
        return TableWeight.unallocated, (self.initializer, self._empty(), self.requires_grad)

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self.sharded or self.origin is not None:
            return self._whole("copying, pickling or torch.save").clone()
        return memo.setdefault(id(self), self.unallocated(self.initializer, self._empty(), self.requires_grad))

    @classmethod
    @override
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__  # type: ignore[attr-defined]
        if name in _METADATA:
            with torch_compat.without_subclass_dispatch():
                return func(*args, **kwargs)
        if func in (F.embedding, F.embedding_bag) and isinstance(args[1], cls) and args[1].sharded:
            return args[1]._look_up(args[0], func is F.embedding_bag, **kwargs)
        if name == "equal":  # Lightning's fine-tuning callbacks compare parameters by value
            for one, other in (args, args[::-1]):
                if isinstance(one, cls) and one.sharded:
                    return one._equals(other)
        if args and isinstance(weight := args[0], cls):
            if name == "numel":
                return weight.numel()
            if name in _CONVERSIONS and (weight.sharded or not torch.is_grad_enabled()):
                return weight._convert(lambda tensor: func(tensor, *args[1:], **kwargs))
            if name in _FILLS and weight.sharded:
                value: Any = _FILLS[name] if name != "full_like" else (*args[1:], kwargs.get("fill_value"))[0]
                filled = torch.full((), value, dtype=kwargs.get("dtype") or weight.dtype).expand(weight.shape)
                if weight.table.state is TableState.CLAIMED:
                    return filled  # optimizer state, which takes no memory until each rank copies its own rows
                return filled.to(kwargs.get("device") or weight.device).contiguous()
        if any(isinstance(arg, cls) for arg in args[1:]) and name in ("to", "type_as"):  # `x.to(weight)` reads no rows
            return func(args[0], *(arg._empty() if isinstance(arg, cls) else arg for arg in args[1:]), **kwargs)
        if name.startswith("new_") and isinstance(args[0], cls):
            return func(args[0]._empty(), *args[1:], **kwargs)

        def whole(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(whole, value))
            return value._whole(f"`{name}`") if isinstance(value, TableWeight) else value

        return func(*map(whole, args), **{key: whole(value) for key, value in kwargs.items()})

    def _look_up(self, ids: Tensor, pooled: bool, padding_idx: int | None = None, **options: Any) -> Tensor:
        if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
            self._whole("a lookup with max_norm or scale_grad_by_freq")
        if not pooled:
            return look_up_one(self.feature(padding_idx), Input(ids))
        given = Input(ids, options["offsets"], options["per_sample_weights"], options["include_last_offset"])
        return look_up_one(self.feature(padding_idx, options["mode"]), given)

    def _equals(self, other: Tensor) -> bool:
        table = self.table
        theirs = other.table if isinstance(other, TableWeight) and other.sharded else None
        if theirs is table or other.shape != self.shape:
            return theirs is table
        with torch.no_grad():
            if theirs is None:
                differs = not torch.equal(table.rows, table.share_of(other).to(table.rows))
            else:  # its ids may be dealt to other ranks
                ids = table.row_map.ids(table.control.rank, torch.arange(len(table.rows), device=table.rows.device))
                step = block_rows(table.width)
                blocks = zip(table.rows.split(step), ids.split(step))
                differs = not all(torch.equal(rows, F.embedding(some, other).to(rows)) for rows, some in blocks)
        return not table.control.agree(Point.COMPARISON.of(repr(table.name)), differs)[0]

    def _convert(self, convert: Callable[[Tensor], Any]) -> Any:
        """``to``, ``cpu`` and the like, without touching rows."""
        empty = self._empty()
        like = convert(empty)
        if like is empty or not isinstance(like, Tensor):
            return self if like is empty else like
        if self.origin is not None:  # a snapshot, as of a state_dict, which needs values of its own
            return convert(self._whole("a copy of it"))
        if self.sharded:
            return self._view(like)
        return self.unallocated(self.initializer, like, requires_grad=False)

    def _same_rows(self, other: "TableWeight") -> bool:
        if other.sharded:
            return self.table is other.table
        return not self.sharded and self.table.first_values is other.table.first_values

    def _empty(self) -> Tensor:
        with torch_compat.without_subclass_dispatch():
            return self.new_empty(0)

    def _view(self, like: Tensor) -> "TableWeight":
        trainable = like is not self and self.requires_grad and torch.is_grad_enabled()
        view = torch_compat.make_subclass(TableWeight, self._empty() if like is self else like, trainable)
        view.table, view.origin = self.table, self if self.origin is None else self.origin
        view.converted = self.converted or like is not self
        return view

    def _whole(self, use: str) -> Tensor:
        """All rows as an ordinary tensor, which only a table outside a run can give."""
        table = self.table
        if not self.sharded and not self.converted:
            return self.materialize() if self.origin is None else self.origin.detach()
        if table.plain:
            remedy = "To keep a whole copy on each rank, pass `shard=[]` to SharedEmbeddingStrategy."
        else:
            remedy = (
                "Read rows with `table(ids)`. On every rank, `table.full_tensor()` gives all rows, `to_plain(model)` a"
                " whole copy and `trainer.save_checkpoint` a file. Give first values with `init=`."
            )
        raise RuntimeError(f"'{table.name}' is sharded over the ranks, and {use} needs its whole weight. {remedy}")
