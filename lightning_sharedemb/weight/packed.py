"""Served rows that stay in fewer bits than the model computes in, and the weight that stands for them."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.kernels import quantized
from lightning_sharedemb.store.initializer import block_rows
from lightning_sharedemb.table.features import (
    Input,
    bag_starts,
    check_input,
    check_offsets,
    in_any_layout,
    without_rest,
)
from lightning_sharedemb.table.limit import Limit
from lightning_sharedemb.weight import functional, metadata

_WHERE = "a served table"
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__set__"}


class PackedRows(nn.Module):
    """Rows that are decoded as they are read, by torch's operators alone. Without ``bits`` they are floats."""

    values: Tensor
    like: Tensor
    """It has the dtype and the device of what is read."""

    def __init__(self, values: Tensor, width: int, bits: int | None, like: Tensor) -> None:
        super().__init__()
        self.width, self.bits = width, bits
        self.register_buffer("values", values)
        self.register_buffer("like", torch.zeros((), dtype=like.dtype, device=like.device), persistent=False)

    def decoded(self, values: Tensor) -> Tensor:
        """Of any of its ``values``."""
        return self._converted(values if self.bits is None else quantized.unpack(values, self.bits))

    def block(self, index: int | slice | Tensor) -> Tensor:
        """The rows that indexing a tensor would give."""
        values = self.values[index]
        return self.decoded(values if self.bits else values.clone())

    def read(self, ids: Tensor, limit: Limit | None = None) -> Tensor:
        """A limit shrinks only what is returned."""
        values = self.values
        rows = self.decoded(F.embedding(ids if ids.device == values.device else ids.to(values.device), values))
        return rows if limit is None else limit.shrunk(rows)

    def pool(self, given: Input, mode: str, padding_idx: int | None, limit: Limit | None) -> Tensor:
        check_input(given, mode, _WHERE)
        check_offsets(given, _WHERE)
        ids, weights, values, bits = given.ids, given.weights, self.values, self.bits
        needs_rows = mode == "max" or limit is not None or (weights is not None and weights.requires_grad)
        if bits is None or needs_rows or not quantized.has_operators(values):
            return functional.pool_rows(self.read(ids, limit), given, mode, padding_idx)
        ids, offsets, weights = ids.ravel(), bag_starts(given), None if weights is None else weights.float().ravel()
        if padding_idx is not None:
            is_kept = ids != padding_idx
            offsets = F.pad(is_kept.cumsum(0), (1, 0))[offsets]
            ids, weights = ids[is_kept], None if weights is None else weights[is_kept]
        sums = quantized.sum_bags(values, bits, ids, offsets.contiguous(), weights)
        if mode == "mean":
            sums /= offsets.diff(append=offsets.new_full((1,), len(ids))).clamp_(min=1)[:, None]
        return self._converted(without_rest(sums, given))

    def linear(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """For a tied layer. It decodes a block at a time."""
        blocks = [self.values] if torch_compat.is_recording() else self.values.split(block_rows(self.width))
        scores = torch.cat([F.linear(input, self.decoded(block)) for block in blocks], -1)
        return scores if bias is None else scores + bias.to(scores.dtype)

    def _converted(self, rows: Tensor) -> Tensor:
        like = self.like
        return rows if rows.dtype == like.dtype and rows.device == like.device else rows.to(like)

    @override
    def extra_repr(self) -> str:
        return f"{len(self.values)} x {self.width}, {f'{self.bits} bits' if self.bits else self.values.dtype}"


class PackedWeight(Tensor):
    """The ``.weight`` of a table that has :class:`PackedRows`. It has no memory, and is only to be read.

    Lookups, rows by index and ``F.linear`` decode what they need. Any other use gets a decoded copy of all rows.
    """

    rows: PackedRows

    def __new__(cls, rows: PackedRows) -> Self:
        shape = len(rows.values), rows.width
        weight = torch_compat.make_wrapper(cls, shape, None, None, rows.like.dtype, rows.like.device)
        weight.rows = rows
        return weight

    @override
    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.rows.extra_repr()})"

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return PackedWeight, (self.rows,)

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return PackedWeight(copy.deepcopy(self.rows, memo))

    @classmethod
    @override
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding or func is F.embedding_bag:
            options = functional.options_of(func, args, kwargs)
            if isinstance(options["weight"], PackedWeight):
                return _look_up(options["weight"].rows, func is F.embedding_bag, options)
        if func is F.linear and len(args) > 1 and isinstance(args[1], PackedWeight):
            return args[1].rows.linear(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
        name = metadata.name_of(func)
        is_first = bool(args) and isinstance(args[0], PackedWeight)
        is_in_place = func.__name__ in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        target = kwargs.get("out", kwargs.get("tensor", args[0] if args else None) if is_in_place else None)
        if isinstance(target, PackedWeight):
            raise RuntimeError(
                f"The weight of a served table is only to be read, and `{name}` would change it. Change the model that"
                " was trained, and publish it again."
            )
        if is_first:
            rows = args[0].rows
            if name in ("detach", "data"):
                return args[0]
            if name in metadata.NAMES or name.startswith("new_"):
                return func(rows.like.expand(rows.values.shape[0], rows.width), *args[1:], **kwargs)
            if name == "__getitem__" and isinstance(args[1], int | slice | Tensor):
                picks_numbers = isinstance(args[1], Tensor) and args[1].dtype == torch.bool and args[1].dim() > 1
                if not picks_numbers:
                    return rows.block(args[1])
        args, kwargs = torch_compat.map_only(PackedWeight, _whole, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].rows.like.device
        return cls.__torch_function__(func.overloadpacket, types, args, kwargs)  # type: ignore[attr-defined]


def _whole(weight: PackedWeight) -> Tensor:
    return weight.rows.decoded(weight.rows.values)


def _look_up(rows: PackedRows, is_pooled: bool, options: dict[str, Any]) -> Tensor:
    """``options`` are all arguments of the torch function."""
    limit = None if options["max_norm"] is None else Limit(options["max_norm"], options["norm_type"])
    if not is_pooled:
        return in_any_layout(lambda given: rows.read(given.ids, limit), Input(options["input"]), False)
    padding = None if options["padding_idx"] is None else options["padding_idx"] % rows.values.shape[0]
    given = Input(options["input"], options["offsets"], options["per_sample_weights"], options["include_last_offset"])
    return in_any_layout(partial(rows.pool, mode=options["mode"], padding_idx=padding, limit=limit), given, True)


torch_compat.go_before_jagged(PackedWeight)
