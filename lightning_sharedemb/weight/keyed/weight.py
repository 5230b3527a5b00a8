"""The parameter that stands for a keyed table in optimizers and in the autograd graph."""

import io
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.store.keyed.addresses import refuse_gradient
from lightning_sharedemb.table.keyed import state
from lightning_sharedemb.table.keyed.table import KeyedTable, Options
from lightning_sharedemb.weight import metadata
from lightning_sharedemb.weight.weight import TableWeight


class KeyedWeight(TableWeight):
    """The ``.weight`` of a ``KeyedEmbedding``: a parameter without rows, for optimizers and autograd to hold.

    A read or a write of its values raises, where it would otherwise do nothing in silence.
    """

    table: KeyedTable

    @classmethod
    def of(cls, options: Options, seed: int, like: Tensor, requires_grad: bool = True) -> Self:
        return cls._of(KeyedTable(options, seed, like.dtype), like, requires_grad)

    @classmethod
    def restored(cls, options: Options, saved: dict[str, Tensor], like: Tensor, requires_grad: bool) -> Self:
        weight = cls.of(options, 0, like, requires_grad)
        weight.table.load(state.contents_of(weight.table, saved))
        return weight

    @classmethod
    def take_over_for(cls, table: KeyedTable, parameter: Tensor) -> None:
        """Turn an ordinary parameter without rows into the weight of ``table``. Whatever holds it follows."""
        torch_compat.set_trapped_data(parameter, parameter.shape, parameter)
        parameter.__class__ = cls
        vars(parameter)["table"] = table

    @classmethod
    def unpickled(cls, options: Options, data: bytes, like: Tensor, requires_grad: bool) -> Self:
        return cls.restored(options, torch.load(io.BytesIO(data), weights_only=True), like, requires_grad)

    @property
    @override
    def data(self) -> Tensor:
        self._refuse("`.data`")

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:  # else Module.to is changing the dtype or the device
            self._refuse("assigning `.data`")
        torch_compat.set_trapped_data(self, self.shape, value)

    @override
    def show_rows(self, like: Tensor | None = None, is_hidden: bool = False) -> None:
        """It has none."""

    @override
    def detach(self) -> NoReturn:
        self._refuse("`detach`")

    @override
    def materialize(self, values: Tensor | None = None) -> NoReturn:
        self._refuse("this use")

    @override
    def __repr__(self) -> str:  # type: ignore[override]
        return f"KeyedWeight(width {self.table.width}, {self.dtype})"

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        """As bytes, since multiprocessing would share the tensors through descriptors that close with them."""
        data = io.BytesIO()
        torch.save(state.state_of(self.table), data)
        return KeyedWeight.unpickled, (self.table.options, data.getvalue(), self._empty(), self.requires_grad)

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = self.restored(self.table.options, state.state_of(self.table), self._empty(), self.requires_grad)
        return memo.setdefault(id(self), copy)

    @classmethod
    @override
    def _use_values(cls, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "equal":  # by which Lightning's finetuning tells parameters apart
            return args[0] is args[1]
        weight = next(leaf for leaf in torch_compat.leaves((args, kwargs)) if isinstance(leaf, cls))
        converts = name in metadata.CONVERSIONS or name == "type_as"
        if not (converts or name.startswith("new_") or name.endswith("_like")):
            weight._refuse(f"`{name}`")
        empty = weight._empty().view(weight.shape)
        result = func(*torch_compat.map_only(cls, lambda _: empty, args), **kwargs)
        if converts and getattr(result, "is_meta", False):
            weight._refuse("a move to the meta device")
        return weight if result is empty else result

    @override
    def _can_look_up(self, has_limit: bool = False) -> bool:
        """Only its module does."""
        return False

    @override
    def _assign_gradient(self, value: Tensor) -> NoReturn:
        refuse_gradient(self.table.name)

    def _refuse(self, use: str) -> NoReturn:
        raise RuntimeError(
            f"The weight of a KeyedEmbedding only stands for its rows, so {use} has no values to work on. Read rows"
            " with `table(keys)` or `state_dict()`, and set them with `init_std` or `load_state_dict`. In a loop over"
            " parameters, pass over those whose `numel()` is 0. To export the model, copy it with `to_plain`."
            " To `fully_shard`, pass `ignored_params={table.weight}`."
        )
