"""What a lookup is asked for, and the errors for bad input."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.kernels.arguments import IdRange
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.table.table import Table

MODES = ("sum", "mean", "max")
ID_DTYPES = (torch.int64, torch.int32)


class Feature(NamedTuple):
    """One use of a sharded table in a lookup, with its padding and pooling."""

    table: Table
    dtype: torch.dtype
    weight: Tensor | None = None
    trainable: bool = False
    padding_idx: int | None = None
    mode: str | None = None
    """How its ids are pooled, if they are."""
    name: str | int | None = None
    """In a collection."""
    has_hooks: bool = False
    """Whether its weight has gradient hooks. They need a lookup of their own, which an unused output leaves alone."""
    is_dense: bool = False
    """Whether torch's gradient for it is dense even if the table is sparse, as that of ``weight[ids]`` is."""

    @override
    def __str__(self) -> str:
        if self.name is None:
            return repr(self.table.name)
        return f"the feature {self.name!r} (table {self.table.name!r})"

    def id_range(self, end: int) -> IdRange:
        table = self.table
        padding = -1 if self.padding_idx is None else self.padding_idx % table.count
        return IdRange(end, table.count, table.group.store.addresses.starts[table.number], padding)


class Input(NamedTuple):
    """A feature's arguments, as ``F.embedding_bag`` takes them."""

    ids: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None
    include_last_offset: bool = False


def check_input(given: Input, mode: str | None, where: object) -> None:
    """Check all that shapes and dtypes tell. ``where`` prints as the table or the feature."""
    ids, offsets, weights, include_last_offset = given
    if not isinstance(ids, Tensor) or ids.dtype not in ID_DTYPES:
        raise TypeError(
            f"rank {_rank()} looked up ids of type {type_of(ids)} in {where}. The table was not changed.\n"
            + remedy_for(ids)
        )
    if ids.is_nested:
        raise TypeError(
            f"{where} cannot take these nested ids. Build them with layout=torch.jagged, and"
            " give a collection a mapping."
        )
    if mode is None:
        return
    if mode not in MODES:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}.")
    if weights is not None and mode != "sum":
        raise NotImplementedError(f"In {where}, per_sample_weights needs mode='sum', not mode={mode!r}.")
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(
            f"In {where}, per_sample_weights has shape {tuple(weights.shape)}. Give that of ids, {tuple(ids.shape)}."
        )
    if offsets is None and ids.dim() == 2:
        return
    if offsets is None or ids.dim() != 1 or offsets.dim() != 1 or offsets.dtype not in ID_DTYPES:
        raise ValueError(f"In {where}, bags need 2-D ids and no offsets, or 1-D ids and 1-D integer offsets.")
    if include_last_offset and offsets.shape[0] == 0:
        raise bad_offsets(where, len(ids))


def check_offsets(given: Input, where: object) -> None:
    """For torch's operators, which trust them. It reads their values, so a graph goes without."""
    if given.offsets is not None and not torch_compat.is_recording() and given.offsets.shape[0]:
        edges, count = given.offsets.cpu().numpy(), given.ids.numel()
        if edges[0] != 0 or edges[-1] > count or np.count_nonzero(edges[1:] < edges[:-1]):
            raise bad_offsets(where, count)


def bag_starts(given: Input) -> Tensor:
    """Offsets into the flat ids, to be pooled without ``include_last_offset`` and passed to :func:`without_rest`."""
    ids = given.ids
    if given.offsets is None:
        return torch.arange(ids.shape[0], dtype=ids.dtype, device=ids.device) * ids.shape[1]
    return given.offsets


def without_rest(pooled: Tensor, given: Input) -> Tensor:
    """A last offset starts a bag of the ids that follow all others. Some of torch's modes would count those in."""
    return pooled[:-1] if given.include_last_offset and given.offsets is not None else pooled


def is_jagged(ids: object) -> bool:
    return isinstance(ids, Tensor) and ids.layout is torch.jagged


def in_any_layout(look_up: Callable[[Input], Tensor], given: Input, is_pooled: bool) -> Tensor:
    """Call a lookup that takes only ordinary ids. Jagged ones give jagged rows, or a pooled row for each entry."""
    if not is_jagged(given.ids):
        return look_up(given)
    return like_ids(look_up(flattened(given, is_pooled)), given.ids, is_pooled)


def flattened(given: Input, is_pooled: bool) -> Input:
    """An input with jagged ids, as one with ordinary ids. If it ``is_pooled``, each of their entries is a bag."""
    ids: Any = given.ids
    weights: Any = given.weights
    if given.offsets is not None:
        raise ValueError("Jagged ids have their own offsets. Leave `offsets` out.")
    if weights is not None and not is_jagged(weights):
        raise ValueError("Jagged ids need jagged per_sample_weights. Build those with the offsets of the ids.")
    if not (is_pooled or ids.is_contiguous()):
        raise ValueError("Jagged ids must be contiguous, as in torch. Pass `ids.contiguous()`.")
    if not is_pooled:
        return Input(ids.values())
    ids = ids.contiguous()
    return Input(ids.values(), ids.offsets(), None if weights is None else weights.contiguous().values(), True)


def like_ids(rows: Tensor, ids: Any, is_pooled: bool) -> Tensor:
    """The result for jagged ``ids``, from that of their :func:`flattened` form."""
    if is_pooled:
        return rows
    return torch.nested.nested_tensor_from_jagged(rows, ids.offsets())


def bad_id(where: object, value: int, count: int, is_sharded: bool = True) -> IndexError:
    unchanged = " The table was not changed." if is_sharded else ""
    return IndexError(
        f"rank {_rank()} looked up id {value} in {where}, which has rows 0 to {count - 1}.{unchanged}\n"
        "Check that the vocabulary and num_embeddings agree."
    )


def bad_offsets(where: object, ids: int) -> ValueError:
    return ValueError(f"In {where}, offsets must start at 0, never fall, and not pass the number of ids, {ids}.")


def type_of(ids: object) -> object:
    if isinstance(ids, Tensor):
        return ids.dtype
    return f"{type(ids).__module__}.{type(ids).__name__}".removeprefix("builtins.")


def remedy_for(ids: object) -> str:
    """For ids that are not a tensor of int64 or int32."""
    if isinstance(ids, np.ndarray | np.generic):
        return "A NumPy array is not a tensor. Convert it with `torch.as_tensor`."
    if isinstance(ids, list | tuple | Mapping) and any(isinstance(leaf, Tensor) for leaf in torch_compat.leaves(ids)):
        return (
            "A batch holds several tensors if the Trainer has several loaders, or if each sample has several parts."
            " Pass the one that has the ids. To give each model of a JointModule its own loader, pass a dict of them."
        )
    if not isinstance(ids, Tensor):
        return "Pass a tensor of int64 or int32, such as `torch.tensor([3, 7])`."
    if ids.dtype == torch.uint64:
        return "Pass int64. For keys, `view(torch.int64)` keeps every bit."
    return (
        "Pass a tensor of int64 or int32 ids, for example `ids.long()`. The keys of a KeyedEmbedding must never have"
        " been floats, which round large ones together."
    )


def _rank() -> int:
    control = Control.active or Control.current
    return control.rank if control else 0
