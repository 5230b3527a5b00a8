"""Watch an optimizer's step on a shard for operators whose result depends on how the rows are split."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat

_SELECTIONS = ("index_select", "gather", "embedding", "take", "new_")


class RowsJoined(Exception):
    """Its message is the reason to refuse the optimizer."""


class RowsApart(torch_compat.DispatchMode):
    """Refuses random draws, and reductions over more than one row.

    A norm is found when it is computed. So it does not matter from which size or step on the optimizer acts on it.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width

    @override
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise RowsJoined(f"it draws random numbers with `{name}`, and each rank would draw its own")
        result = func(*args, **kwargs or {})
        if args and not (func.is_view or name.startswith(_SELECTIONS) or torch.Tag.dynamic_output_shape in func.tags):
            sources = args[0] if isinstance(args[0], list | tuple) else args[:1]
            results = result if isinstance(result, list | tuple) else [result]
            if any(map(self._joins_rows, sources, results)):
                raise RowsJoined(f"it is not elementwise, since its `{name}` combines several rows")
        return result

    def _joins_rows(self, source: object, result: object) -> bool:
        """A result with fewer numbers than its source must have an entry for each row of that."""
        if not isinstance(source, Tensor) or not isinstance(result, Tensor) or result.numel() >= source.numel():
            return False
        return result.shape[:1] != source.shape[:1] or source.numel() > len(source) * self._width
