"""``weight.grad`` of a sharded table, as users and torch see it."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, SupportsFloat

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table.gradient import GroupGradient
from lightning_sharedemb.table.shard_gradient import ShardGradient
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport import fsdp
from lightning_sharedemb.weight import metadata

_NORMS = {"norm", "linalg_vector_norm", "linalg_norm"}
_EDITS = {
    *("mul_", "div_", "__imul__", "__itruediv__", "__idiv__", "neg_", "nan_to_num_"),
    *("clamp_", "clip_", "clamp_min_", "clamp_max_"),
}
_VIEWS = {"__getitem__", "select", "unbind", "__iter__", "t", "T", "mT", "transpose", "permute", "unsqueeze"}
"""Of a sparse tensor these give a copy, so a write to the result would be lost."""
_LAYOUT = {"is_sparse", "layout", "sparse_dim", "dense_dim"}
_FOREACH = ("_foreach_zero_", "_foreach_mul_", "_foreach_clamp_min_", "_foreach_clamp_max_", "_foreach_norm")
"""What ``zero_grad`` and clipping call on a list of gradients."""


class GradientView(Tensor):
    """The ``weight.grad`` of a sharded table: a tensor with the table's shape, and no memory.

    Norms, scaling and clamping run on the shards. For any other use the ranks gather the gradient, and from then on
    this stands for that tensor.
    """

    table: Table
    gradient: ShardGradient
    home: torch.device
    sparse_in_pass: int | None
    """If it was sparse when it was handed out, the number of backward passes by then."""

    @classmethod
    @override
    @never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = metadata.name_of(func)
        if name in _LAYOUT:
            args = [args[0]._with_current_layout()]
        if name in metadata.NAMES:
            return metadata.answer(func, name, args, kwargs)
        if name in _FOREACH:
            return _call_on_each(name.removeprefix("_foreach_"), args)
        if args and isinstance(args[0], cls):
            result = args[0]._on_shards(func, name, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        args, kwargs = torch_compat.map_only(cls, lambda view: view._whole(name), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    @override
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what gets past ``__torch_function__``, as ``torch.tensor(grad)`` does."""
        if operator is torch.ops.prim.device.default:
            return args[0].home
        if operator.__name__.startswith(("sparse_dim", "dense_dim")):
            return 1 if args[0].is_sparse else 2 * operator.__name__.startswith("dense_dim")
        args, kwargs = torch_compat.map_only(cls, lambda view: view._whole(operator.__name__), (args, kwargs or {}))
        return operator(*args, **kwargs)

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._whole("deepcopy").clone()

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._whole("pickling").__reduce_ex__(protocol)

    def _on_shards(self, func: Callable[..., Any], name: str, rest: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result, if it takes no gathering."""
        gradient, table = self.gradient, self.table
        if name in ("detach", "detach_", "data") and (not rest or rest[0] is self):
            return self
        if name in metadata.CONVERSIONS:
            empty = self._like()
            if func(empty, *rest, **kwargs) is empty:
                return self
        if name in ("__repr__", "__format__") and gradient.whole is None:
            return f"the gradient of '{table.name}', {table.count} x {table.width}, sharded over the ranks"
        if name == "zero_":
            self._refuse_replaced()
            if group := self._group():
                group.mark_zeroed(table.number)
            gradient.zero()
            return self
        if name in _NORMS:
            order = _order_over_all_elements(name, rest, kwargs)
            if order is not None:
                return self._norm(order, kwargs.get("dtype"))
        if name in _EDITS or name == "__setitem__":
            refuse_partial_edit(table)
            self._catch_up()
            if group := self._group():
                group.agreed_norms.pop(table.number, None)
            if gradient.whole is None and self._edit(func, name, rest, kwargs):
                gradient.was_zeroed = False
                gradient.scalars += _scalars(rest[1:] if name == "__setitem__" else rest, kwargs)
                return None if name == "__setitem__" else self
        return NotImplemented

    def _edit(self, func: Callable[..., Any], name: str, rest: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Do to this rank's rows what the call would do to the whole gradient, if that is possible."""
        table = self.table
        if any(map(fsdp.holds, torch_compat.leaves((rest, kwargs)))):
            raise TypeError(
                f"torch's clipping cannot take the gradient of '{table.name}' together with those under FSDP. Use"
                " `fabric.clip_gradients`, or the Trainer's `gradient_clip_val` or `self.clip_gradients`."
            )
        values = self.gradient.values()
        tensors = [part for part in torch_compat.leaves((rest, kwargs)) if isinstance(part, Tensor) and part.dim()]
        if name == "__setitem__":
            index, value = rest
            by_rows = not isinstance(index, tuple) and not (isinstance(index, Tensor) and index.dim() > 1)
            if table.sparse or not by_rows or index is None or not isinstance(value, int | float):
                return False
            chosen = torch.zeros(table.count, dtype=torch.bool, device=self.device)
            chosen[index] = True
            values[table.share_of(chosen).to(values.device)] = value
            return True
        if table.sparse and tensors:
            return False
        zero = values.new_zeros(1, device=self.device)
        if table.sparse and func(zero, *rest, **kwargs).any():  # it changes rows that are not stored
            if self.gradient.is_dense:
                return False
            if name.startswith(("clamp", "clip")) and not table.lazy:
                raise RuntimeError(
                    f"`{name}` to a range without zero would give every row of '{table.name}' a gradient, which is"
                    " kept sparse. Build the table with sparse=False."
                )
        if any(part.dim() > 2 or (part.dim() == 2 and len(part) not in (1, table.count)) for part in tensors):
            return False

        def own_part(part: Tensor) -> Tensor:
            has_rows = part.dim() == 2 and len(part) == table.count
            return (table.share_of(part) if has_rows else part).to(values.device)

        rest, kwargs = torch_compat.map_only(Tensor, own_part, (rest, kwargs))
        func(values, *rest, **kwargs)
        return True

    def _norm(self, order: float, dtype: torch.dtype | None) -> Tensor:
        table = self.table
        group = self._group()
        like = self._like()
        if table.control.is_placed and group is not None and order == 2:
            return like.new_tensor(group.known_norm(table.number), dtype=dtype)
        self._catch_up()
        whole = self.gradient.whole
        values = self.gradient.values() if whole is None else whole
        if values.is_sparse:
            values = values.coalesce().values()
        norm = float(torch.linalg.vector_norm(values, order, dtype=dtype)) if values.numel() else 0.0
        parts = [norm]
        if whole is None:
            parts = table.control.gather(Point.GRADIENT_NORM.of(repr(table.name)), norm)
        return torch.linalg.vector_norm(like.new_tensor(parts, dtype=dtype), order or 1)

    def _whole(self, use: str) -> Tensor:
        table = self.table
        if table.control.is_placed:
            raise RuntimeError(
                f"Under `placement`, `{use}` in a model's hook needs the gradient of '{table.name}' from ranks that do"
                " not run that model. Take only its norm there, or use it in a Trainer callback, which every rank runs."
            )
        self._catch_up()
        if use in _VIEWS and table.acts_as_dense:
            self.gradient.make_dense()
        if self.gradient.whole is None and self.gradient.is_dense and table.sparse:
            table.warn_of_large_read(str(Point.WHOLE_GRADIENT), table.count * table.width * self.itemsize)
        with torch.no_grad():
            return self.gradient.gather(self._like())

    def _catch_up(self) -> None:
        if self.gradient.why_unusable:
            raise RuntimeError(self.gradient.why_unusable)
        if group := self._group():
            group.catch_up(self.table.number)
            self._refuse_replaced()
            told, self.gradient.called_sparse_in_pass = self.gradient.called_sparse_in_pass, None
            if told == group.passes and self.gradient.is_dense:
                raise RuntimeError(
                    f"The gradient of '{self.table.name}' has shown as sparse on this rank while batches accumulate,"
                    " but another rank's part is dense. Use it in `on_before_optimizer_step`, or pass sparse=False."
                )

    def _with_current_layout(self) -> Tensor:
        """While batches accumulate it is this rank's own, since ranks that have had no loss may not come to ask."""
        if (group := self._group()) is None:
            return self
        self._refuse_replaced()
        view = _view(self.table, group, self.gradient, self._like())
        self.gradient.called_sparse_in_pass = view.sparse_in_pass if group.is_incomplete(self.table.number) else None
        return view

    def _refuse_replaced(self) -> None:
        """torch adds a dense part to a sparse gradient in a new tensor, and leaves the old one as it was."""
        table, group = self.table, self._group()
        if group is None or table.acts_as_dense or self.sparse_in_pass in (None, group.passes):
            return
        if group.of(table.number).is_dense:
            raise RuntimeError(
                f"This gradient of '{table.name}' was sparse, and a dense one has replaced it in a later backward pass."
                " Read `weight.grad` again, or keep `weight.grad.clone()`."
            )

    def _group(self) -> GroupGradient | None:
        """That of the table's group, unless this gradient has been dropped since."""
        group = self.table.gradient
        return group if group is not None and group.holds(self.gradient) else None

    def _like(self) -> Tensor:
        with torch_compat.without_subclass_dispatch():
            return torch.empty(0, dtype=self.dtype, device=self.device)


def _scalars(*arguments: Any) -> list[SupportsFloat]:
    """A tensor among them is copied, and read only when the ranks compare them."""
    parts = torch_compat.leaves(arguments)
    tensors = [part.detach().clone() for part in parts if isinstance(part, Tensor) and part.numel() == 1]
    return [*(part for part in parts if isinstance(part, Real)), *tensors]


def shown(table: Table, group: GroupGradient, weight: Tensor) -> Tensor | None:
    """What users get for the gradient. A sparse one stays behind a view, or a write to its ``data`` would be lost."""
    gradient = group.of(table.number) if group.exists(table.number) else group.withheld(table.number)
    if gradient is None:
        return None
    if (whole := gradient.whole) is None:
        gradient.is_dense |= table.shows_dense
    elif not (whole.is_sparse or group.is_incomplete(table.number) or table.control.is_placed):
        return whole
    return _view(table, group, gradient, weight)


def _view(table: Table, group: GroupGradient, gradient: ShardGradient, like: Tensor) -> GradientView:
    whole, shape = gradient.whole, torch.Size((table.count, table.width))
    is_dense = gradient.is_dense if whole is None or group.is_incomplete(table.number) else not whole.is_sparse
    layout = torch.strided if is_dense else torch.sparse_coo
    view: GradientView = torch_compat.make_wrapper(GradientView, shape, None, None, like.dtype, like.device, layout)
    view.table, view.gradient, view.home = table, gradient, like.device
    view.sparse_in_pass = None if is_dense else group.passes
    return view


def is_gradient_of(table: Table, value: Tensor) -> bool:
    """Whether it is the very gradient that the table has now."""
    if not isinstance(value, GradientView) or value.table is not table or table.gradient is None:
        return False
    return table.gradient.holds(value.gradient)


def _call_on_each(method: str, args: Sequence[Any]) -> list[Any]:
    """Call a method on each gradient in ``args[0]``. Another argument is a list of that length, or counts for all."""
    lists = [arg if isinstance(arg, list | tuple) else [arg] * len(args[0]) for arg in args]
    return [getattr(grad, method)(*rest) for grad, *rest in zip(*lists)]


def _order_over_all_elements(name: str, rest: Sequence[Any], kwargs: dict[str, Any]) -> float | None:
    """The order of a call from ``_NORMS``, if the shards' own norms are enough to compute it."""
    if len(rest) > 1 or kwargs.get("dim") is not None or kwargs.get("keepdim"):
        return None
    order = rest[0] if rest else kwargs.get("p", kwargs.get("ord"))
    if order in (None, "fro"):
        return 2.0
    is_matrix_norm = name == "linalg_norm" or order == "nuc"
    if not is_matrix_norm and order >= 0:
        return float(order)
    return None


def refuse_partial_edit(table: Table) -> None:
    if table.control.is_placed:
        raise RuntimeError(
            f"Under `placement`, a model's hook would change the gradient of '{table.name}' on its own ranks only."
            " Use `loss_weights`, or `self.clip_gradients` with one of Lightning's precision plugins, or change it in a"
            " Trainer callback, which every rank runs."
        )
