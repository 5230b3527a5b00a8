"""Keep the replicas of a ``max_norm`` embedding equal. Its lookups shrink rows in place, on one rank only."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.transport.tensors import gather


class Renormalizer:
    """Records the ids that a module with ``max_norm`` looks up. Calling it shrinks the same rows on every rank."""

    def __init__(self, control: Control, module: nn.Embedding | nn.EmbeddingBag) -> None:
        self._control = control
        self._module = module
        self._seen = torch.empty(0, dtype=torch.int64)
        self.hook = module.register_forward_pre_hook(self._record, with_kwargs=True)

    def _record(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if "input" in kwargs:
            ids = kwargs["input"]
        elif args:
            ids = args[0]
        else:  # a subclass has another name for it
            ids = next(iter(kwargs.values()))
        if isinstance(ids, Tensor) and not ids.is_floating_point():
            self._seen = torch.cat([self._seen, ids.flatten().cpu()]).unique()

    @torch.no_grad()
    def __call__(self) -> None:
        """Shrink here the rows that other ranks have looked up. Every rank calls it."""
        module = self._module
        ids = torch.cat(gather(self._control, Point.MAX_NORM, self._seen))
        F.embedding(ids.to(module.weight.device), module.weight, max_norm=module.max_norm, norm_type=module.norm_type)
        self._seen = self._seen[:0]
