"""A table's optimizer state as users find it: this rank's rows, which must not pass for the whole."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.control import Control

_BY_ID = ("index_", "narrow", "select", "gather", "scatter", "take", "embedding")


class StateShard(Tensor):
    """A tensor with an entry for each row of this rank's shard. So is any result that is computed from it row by row.

    It refuses to be indexed by row, since an id would pick another row, and to be saved without the other shards.
    """

    @classmethod
    @override
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch_compat.without_subclass_dispatch():
            if _picks_rows(func.__name__, args):
                raise IndexError(
                    "The optimizer's state of a sharded table has only this rank's rows, so an id would pick another"
                    " row. Take `state.as_subclass(torch.Tensor)`, whose row i belongs to the id `table.local_rows[i]`."
                )
            result = func(*args, **kwargs or {})
            given = torch_compat.leaves((args, kwargs))
            rows = next(each.shape[:1] for each in given if isinstance(each, cls))
            if type(result) is Tensor and result.shape[:1] == rows and all(result is not each for each in given):
                result.__class__ = cls
        return result

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    @override
    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        with (Control.current or Control()).together():  # Often one rank saves, while the others wait for it.
            raise RuntimeError(
                "The optimizer's state of a sharded table has only this rank's rows, so the file would lack the"
                " others. Call `trainer.save_checkpoint` on every rank, which saves the state whole."
            )


def mark(state: dict[str, Any], is_column: Callable[[str, object], bool], count: int) -> None:
    """Turn the columns that have fewer than ``count`` rows into shards, in place."""
    for name, value in state.items():
        if type(value) is Tensor and is_column(name, value) and len(value) < count:
            value.__class__ = StateShard


def unmark(state: dict[str, Any]) -> None:
    """For a step, which works on the shard as if it were the table."""
    for value in state.values():
        if isinstance(value, StateShard):
            tensor: Tensor = value
            tensor.__class__ = Tensor


def _picks_rows(name: str, args: Sequence[Any]) -> bool:
    """A mask that has been computed from a shard picks the right ones."""
    if name not in ("__getitem__", "__setitem__"):
        return name.startswith(_BY_ID)
    first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    if isinstance(first, Tensor):
        return isinstance(args[0], StateShard) and not (isinstance(first, StateShard) and first.dtype is torch.bool)
    return (
        isinstance(args[0], StateShard) and first is not ... and not (isinstance(first, slice) and first == slice(None))
    )
