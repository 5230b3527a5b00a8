"""Tensors that a served table has given up. Whatever still holds one must not go on with its old values."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.weight import metadata


class RetiredTensor(nn.Parameter):
    """It has no memory, and any use of its values raises."""

    @classmethod
    @override
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = metadata.name_of(func)
        return metadata.answer(func, name, args, kwargs or {}) if name in metadata.NAMES else _refuse()

    def __getattr__(self, name: str) -> NoReturn:
        """For what the weight of a table had."""
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse()

    @override
    def __repr__(self) -> str:  # type: ignore[override]
        return "RetiredTensor()"


def retire(tensor: Tensor) -> None:
    with torch_compat.without_subclass_dispatch():
        torch_compat.set_data(tensor, torch.empty(0, dtype=tensor.dtype, device=tensor.device))
    vars(tensor).clear()
    tensor.__class__ = RetiredTensor


def _refuse() -> NoReturn:
    raise RuntimeError(
        "load_published has replaced this tensor of a table. Give it the whole model, with every layer that shares the"
        " table. Export a served model again after each version, or export a copy from `copy.deepcopy`."
    )
