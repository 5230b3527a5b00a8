"""``weight.grad`` of a sharded table, as users and torch see it."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed.points import Point
from lightning_sharedemb.embedding import metadata
from lightning_sharedemb.embedding.table_gradient import TableGradient, sparse_rows

if TYPE_CHECKING:
    from lightning_sharedemb.embedding.gradient import GroupGradient
    from lightning_sharedemb.embedding.table import Table

_NORMS = {"norm", "linalg_vector_norm", "linalg_norm"}
_EDITS = {
    *("mul_", "div_", "__imul__", "__itruediv__", "__idiv__", "neg_", "nan_to_num_"),
    *("clamp_", "clip_", "clamp_min_", "clamp_max_"),
}


class GradientView(Tensor):
    """It has the table's shape, and no values. Norms, scaling and clamping run on the shards.

    For any other use the ranks gather the gradient, and from then on this stands for that tensor.
    """

    gradient: TableGradient

    @classmethod
    def of(cls, gradient: TableGradient, like: Tensor) -> Tensor:
        table = gradient.table
        shape = torch.Size((table.count, table.width))
        if gradient.is_dense:
            view = metadata.placeholder(shape, like)
        else:
            view = sparse_rows(shape, like.new_empty(0, dtype=torch.int64), like.new_empty(0, table.width))
        view.__class__ = cls
        vars(view)["gradient"] = gradient
        return view

    @classmethod
    @override
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, metadata.name_of(func)
        if name in metadata.NAMES:
            return metadata.answer(func, name, args, kwargs)
        if name in ("_foreach_zero_", "_foreach_mul_", "_foreach_clamp_min_", "_foreach_clamp_max_", "_foreach_norm"):
            method = name.removeprefix("_foreach_")  # from zero_grad and from clipping
            each = [[arg] * len(args[0]) if not isinstance(arg, list | tuple) else arg for arg in args]
            return [getattr(grad, method)(*rest) for grad, *rest in zip(*each)]
        if args and isinstance(first := args[0], cls):
            result = first._on_shards(func, name, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        args, kwargs = torch_compat.map_only(cls, lambda view: view._whole(name), (args, kwargs))
        return func(*args, **kwargs)

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._whole("deepcopy").clone()

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._whole("pickling").__reduce_ex__(protocol)

    def _on_shards(self, func: Callable[..., Any], name: str, rest: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result, if it takes no gathering."""
        gradient, table = self.gradient, self.gradient.table
        if name in ("detach", "detach_", "data") and (not rest or rest[0] is self):
            return self
        if name in metadata.CONVERSIONS and func(empty := self._like(), *rest, **kwargs) is empty:
            return self
        if name in ("__repr__", "__format__") and gradient.whole is None:
            return f"the gradient of '{table.name}', {table.count} x {table.width}, sharded over the ranks"
        if name == "zero_":
            if group := self._group():
                group.note_zeroed(table.seated().number)
            gradient.zero()
            return self
        if name in _NORMS and len(rest) < 2 and kwargs.get("dim") is None and not kwargs.get("keepdim"):
            order = rest[0] if rest else kwargs.get("p", kwargs.get("ord"))
            if order in (None, "fro") or (name != "linalg_norm" and order != "nuc" and order >= 0):
                return self._norm(2.0 if order in (None, "fro") else float(order), kwargs.get("dtype"))
        if name in _EDITS or name == "__setitem__":
            refuse_partial_edit(table)
            self._catch_up()
            if gradient.whole is None and self._edit(func, name, rest, kwargs):
                return None if name == "__setitem__" else self
        return NotImplemented

    def _edit(self, func: Callable[..., Any], name: str, rest: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Do to this rank's rows what the call would do to the whole gradient, if that is possible."""
        table, values = self.gradient.table, self.gradient.values()
        tensors = [part for part in torch_compat.leaves((rest, kwargs)) if isinstance(part, Tensor) and part.dim()]
        if name == "__setitem__":
            index, value = rest
            by_rows = not isinstance(index, tuple) and not (isinstance(index, Tensor) and index.dim() > 1)
            if table.sparse or not by_rows or index is None or not isinstance(value, int | float):
                return False
            chosen = torch.zeros(table.count, dtype=torch.bool, device=values.device)
            chosen[index] = True
            values[table.share_of(chosen)] = value
            return True
        if table.sparse and (tensors or (self.gradient.is_dense and func(values.new_zeros(1), *rest, **kwargs).any())):
            return False
        if any(part.dim() > 2 or (part.dim() == 2 and len(part) not in (1, table.count)) for part in tensors):
            return False

        def own_part(part: Tensor) -> Tensor:
            has_rows = part.dim() == 2 and len(part) == table.count
            return (table.share_of(part) if has_rows else part).to(values.device)

        rest, kwargs = torch_compat.map_only(Tensor, own_part, (rest, kwargs))
        func(values, *rest, **kwargs)
        return True

    def _norm(self, order: float, dtype: torch.dtype | None) -> Tensor:
        table, group, like = self.gradient.table, self._group(), self._like()
        if table.control.is_placed and group is not None and order == 2:  # some owners of rows do not run this model
            number = table.seated().number
            if group.outgoing.has(number):
                warnings.warn(f"The norm of '{table.name}' leaves out what is still accumulating.", stacklevel=1)
            return like.new_tensor(math.sqrt(group.agreed_norms[number]), dtype=dtype)
        self._catch_up()
        if (whole := self.gradient.whole) is not None:
            values = whole.coalesce().values() if whole.is_sparse else whole
        else:
            values = self.gradient.values()
        parts = [float(torch.linalg.vector_norm(values, order, dtype=dtype)) if values.numel() else 0.0]
        if whole is None:
            parts = table.control.gather(Point.GRADIENT_NORM.of(repr(table.name)), parts[0])
        return torch.linalg.vector_norm(like.new_tensor(parts, dtype=dtype), order or 1)

    def _whole(self, use: str) -> Tensor:
        table = self.gradient.table
        if table.control.is_placed:
            raise RuntimeError(
                f"Under `placement`, `{use}` in a model's hook needs the gradient of '{table.name}' from ranks that do"
                " not run that model. Take only its norm there, or use it in a Trainer callback, which every rank runs."
            )
        self._catch_up()
        with torch.no_grad():
            return self.gradient.gather(self._like())

    def _catch_up(self) -> None:
        if group := self._group():
            group.catch_up(self.gradient.table.seated().number)

    def _group(self) -> "GroupGradient | None":
        """That of the table's group, unless this gradient has been dropped since."""
        group = self.gradient.table.gradient
        return group if group is not None and group.holds(self.gradient) else None

    def _like(self) -> Tensor:
        with torch_compat.without_subclass_dispatch():
            return torch.empty(0, dtype=self.dtype, device=self.device)


def refuse_partial_edit(table: "Table") -> None:
    if table.control.is_placed:
        raise RuntimeError(
            f"Under `placement`, a model's hook would change the gradient of '{table.name}' on its own ranks only."
            " Use `self.clip_gradients` or `loss_weights`, or change it in a Trainer callback, which every rank runs."
        )
