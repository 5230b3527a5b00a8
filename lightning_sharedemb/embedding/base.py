"""What ``SharedEmbedding`` and ``KeyedEmbedding`` have in common."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from typing_extensions import override

from lightning_sharedemb.base import warn
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.files import vectors
from lightning_sharedemb.store.precision import Precision
from lightning_sharedemb.transport.sharded import Sharded


class TableModule(nn.Module):
    """The base of this package's embedding modules, which may store their rows in 16 bits."""

    row_precision: Precision | None
    """``None`` unless the module has a ``storage_dtype``."""

    @property
    def storage_dtype(self) -> torch.dtype | None:
        return None if self.row_precision is None else self.row_precision.dtype

    def settings(self) -> str:
        """What must be the same on every rank, besides the arguments of an ``nn.Embedding``."""
        return f"storage_dtype={self.storage_dtype}"

    def check_averaging(self, callback: str) -> None:
        """Raise if a callback cannot keep an average of the table."""

    def complete_state(self, state: dict[str, Any], prefix: str) -> None:
        """Keep the table's entries in a checkpoint together, whatever a hook has done to its ``state_dict``."""

    def _init_precision(self, storage_dtype: torch.dtype | None, seed: int) -> None:
        self.row_precision = None if storage_dtype is None else Precision(storage_dtype, seed)

    def _storage_repr(self) -> str:
        """The end of ``extra_repr``."""
        return f", storage_dtype={self.storage_dtype}" if self.row_precision else ""

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig" and value is not None:
            warn.on_first_rank(
                f"torch's quantization passes over a {type(self).__name__}. Use `publish(model, folder, bits=8)` and"
                " `load_published`."
            )
        super().__setattr__(name, value)

    @override
    @never_compiled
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


def save_sharded(
    rows: Sharded, path: str | os.PathLike[str], tokens: vectors.Tokens | None, keys: Callable[[], np.ndarray] | None
) -> None:
    """Write a vector file on rank 0. Every rank calls it."""
    control, where = rows.control, rows.purpose.where
    with control.together():
        control.barrier(where)
        own_keys = keys() if keys and control.rank == 0 else None
        rows.prepare({})
        chunks = (block for _, block in rows.blocks([0]))
        if control.rank == 0:
            count, width = rows.shape
            vectors.write_vectors(path, tokens, count, width, rows.dtype, chunks, own_keys)
        else:
            for _ in chunks:  # each block takes rows from every rank
                pass
        control.barrier(where)
