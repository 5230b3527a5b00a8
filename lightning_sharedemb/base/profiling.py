"""Name the stages of a step in ``torch.profiler``."""

from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from typing import Any

import torch

from lightning_sharedemb.base import torch_compat

_NOTHING = nullcontext()


class Stage(Enum):
    """A stage shows as a range such as ``sharedemb::lookup``."""

    LOOKUP = "lookup"
    FETCH = "fetch_rows"
    SCORE = "score"
    COALESCE = "coalesce_gradients"
    EXCHANGE = "exchange"
    DENSE = "average_dense"
    CLIP = "clip"
    UPDATE = "update"

    def range(self) -> AbstractContextManager[Any]:
        """A range costs as much as a small kernel, so there is none unless a profiler is running."""
        if torch_compat.profiler_is_running():
            return torch.profiler.record_function(f"sharedemb::{self.value}")
        return _NOTHING
