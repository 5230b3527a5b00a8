"""What ``SharedEmbedding`` and ``KeyedEmbedding`` have in common."""

from typing import Any

import torch
from torch import nn
from typing_extensions import override

from lightning_sharedemb.store.precision import Precision


class TableModule(nn.Module):
    """The base of this package's embedding modules, which may store their rows in 16 bits."""

    row_precision: Precision | None = None
    """``None`` unless the module has a ``storage_dtype``. The default also serves modules pickled without it."""

    @property
    def storage_dtype(self) -> torch.dtype | None:
        return None if self.row_precision is None else self.row_precision.dtype

    def _init_precision(self, storage_dtype: torch.dtype | None, seed: int) -> None:
        self.row_precision = None if storage_dtype is None else Precision(storage_dtype, seed)

    def _storage_repr(self) -> str:
        """The end of ``extra_repr``."""
        return f", storage_dtype={self.storage_dtype}" if self.row_precision else ""

    @override
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.row_precision:
            self.row_precision.save(destination, prefix)


def check_function(name: str, function: object) -> None:
    """Check a constructor's argument that takes a function or ``None``."""
    if function is not None and not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}. Use functools.partial.")


def unsupported_dtype(dtype: torch.dtype) -> TypeError:
    return TypeError(f"A table holds floating-point numbers, not {dtype}. Pass, say, dtype=torch.float32.")
