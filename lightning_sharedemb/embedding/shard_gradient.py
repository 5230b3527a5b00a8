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

if TYPE_CHECKING:
    from lightning_sharedemb.embedding.table import Table

_NORMS = {"norm", "linalg_vector_norm", "linalg_norm"}
_EDITS = {
    "mul_",
    "div_",
    "__imul__",
    "__itruediv__",
    "neg_",
    "clamp_",
    "clip_",
    "clamp_min_",
    "clamp_max_",
    "nan_to_num_",
}
_LOCAL = {
    *("coalesce", "is_coalesced", "indices", "values", "_indices", "_values", "_nnz", "sparse_dim", "dense_dim"),
    *("clone", "to", "cpu", "isnan", "isinf", "isfinite", "as_subclass", "requires_grad_", "detach_"),
    *("dim", "size", "numel", "element_size", "is_floating_point", "is_complex", "__repr__", "__format__"),
    *("__get__", "__set__", torch_compat.shallow_copy_check.__name__, torch_compat.unscale.__name__),
}


class ShardGradient(Tensor):
    """It holds this rank's rows. What would take them for the whole gradient is answered for the whole, or refused."""

    table: "Table"

    @classmethod
    def of(cls, table: "Table", grad: Tensor) -> Tensor:
        """Turn ``grad`` itself into the table's."""
        grad.__class__ = cls
        vars(grad)["table"] = table
        return grad

    @classmethod
    @override
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        first = args[0] if args and isinstance(args[0], cls) else None
        if first is not None and (name == "detach" or func == Tensor.data.__get__):  # type: ignore[attr-defined]
            return first
        if first is not None and name in _NORMS and len(args) < 3 and kwargs.get("dim") is None:
            return first._norm(args[1] if len(args) > 1 else kwargs.get("p", kwargs.get("ord")))
        if name == "_foreach_zero_":  # from the zero_grad of a fused or foreach optimizer
            return [grad.zero_() for grad in args[0]]
        if first is not None and name == "zero_":
            if gradient := first.table.gradient:
                gradient.note_zeroed(first.table.seated().number)
        elif name not in _LOCAL and (args := _local_arguments(name, args)) is None:  # type: ignore[assignment]
            raise RuntimeError(
                f"The gradient of a sharded table holds one rank's rows, so `{name}` would not mean what it does in one"
                " process. You can take its norm, scale or clamp it in place, and set rows of a dense one to a number."
                " For anything else keep the table whole, with a plain embedding and `shard=[]`."
            )
        with torch_compat.without_subclass_dispatch():
            return func(*args, **kwargs)

    def _norm(self, order: float | str | None) -> Tensor:
        order = 2.0 if order in (None, "fro") else float(order)
        table, control, gradient = self.table, self.table.control, self.table.gradient
        if gradient is None:
            raise RuntimeError(f"The gradient of '{table.name}' ended with its run. Take its norm in a hook.")
        number = table.seated().number
        values = gradient.values(number) if gradient.has_arrived(number) else torch_compat.sparse_parts(self)[1]
        if gradient.outgoing.has(number):
            warnings.warn(f"The norm of '{table.name}' leaves out gradients that are still accumulating.", stacklevel=1)
        if order == 2 and control.running != control.everyone:  # some owners of rows do not run this model
            return values.new_tensor(math.sqrt(gradient.agreed_norms[number]))
        local = float(torch.linalg.vector_norm(values, order)) if values.numel() else 0.0
        parts = control.gather(Point.GRADIENT_NORM.of(repr(table.name)), local)
        return torch.linalg.vector_norm(values.new_tensor(parts), order or 1)


def refuse_partial_edit(table: "Table") -> None:
    if table.control.running != table.control.everyone:
        raise RuntimeError(
            f"Under `placement`, a model's hook would change the gradient of '{table.name}' on its own ranks only."
            " Use `self.clip_gradients` or `loss_weights`, or change it in a Trainer callback, which every rank runs."
        )


def _local_arguments(name: str, args: Sequence[Any]) -> Sequence[Any] | None:
    """The arguments that do to this rank's rows what ``args`` would do to the whole gradient, if there are any."""
    flat = [part for arg in args for part in (arg if isinstance(arg, list | tuple) else [arg])]
    table = next((part.table for part in flat if isinstance(part, ShardGradient)), None)
    if table is None or table.control.size == 1:
        return args
    if not isinstance(args[0], ShardGradient):
        return None
    if name in _EDITS:
        refuse_partial_edit(table)
        return [args[0], *(_own_part(table, arg) for arg in args[1:])]
    if name == "__setitem__" and not isinstance(args[1], tuple) and torch.as_tensor(args[2]).dim() == 0:
        refuse_partial_edit(table)
        chosen = torch.zeros(table.count, dtype=torch.bool, device=args[0].device)
        chosen[args[1]] = True
        return args[0], table.share_of(chosen), args[2]
    return None


def _own_part(table: "Table", argument: Any) -> Any:
    """A factor for each row is cut down to this rank's."""
    if isinstance(argument, Tensor) and argument.dim() == 2 and len(argument) == table.count:
        return table.share_of(argument)
    return argument
