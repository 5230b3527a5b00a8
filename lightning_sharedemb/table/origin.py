"""Where a table's rows come from when a run gives it a store, and where they return to."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_sharedemb.store import fingerprint
from lightning_sharedemb.store.first_values import Values
from lightning_sharedemb.store.initializer import Initializer


class Origin(NamedTuple):
    """Where one rank would get a table's rows from."""

    rank: int
    has_shard: bool
    """Whether the table has kept its rows from an earlier run."""
    has_values: bool = False
    values_on_every_rank: bool = False
    seed: int | None = None
    """That of its initializer, if its rows are still to be drawn."""
    sample: int | None = None
    """A checksum of the values that every rank has passed."""

    @classmethod
    def of(cls, values: Initializer | Values | None, rank: int, has_shard: bool) -> Self:
        if not isinstance(values, Values):
            return cls(rank, has_shard, seed=None if values is None else values.seed)
        tensor, on_every_rank = values
        sample = fingerprint.of_sample(tensor) if on_every_rank and type(tensor) is Tensor else None
        return cls(rank, has_shard, has_values=True, values_on_every_rank=on_every_rank, sample=sample)

    def agreed_with(self, origins: Sequence["Origin"], name: str) -> Self:
        """This one as it counts for all ranks, if their ``origins`` allow that."""
        lacks_values = not self.has_values and any(other.has_values for other in origins)
        if lacks_values or any(other.has_shard != self.has_shard for other in origins):
            raise RuntimeError(f"Only some ranks replaced the weight of '{name}'. Assign it on every rank.")
        if any(other.sample != self.sample for other in origins):  # as for any other weight, one rank's count
            return self._replace(values_on_every_rank=False)
        return self


class Home:
    """Where a user's tensor had the rows, before they moved into a store. It does not keep that memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._offset = int(tensor.storage_offset())

    def take_back(self, rows: Tensor) -> Tensor:
        """The ``rows``, in the user's own tensor if that still exists."""
        storage = self._storage()
        if storage is None:
            return rows
        with torch.inference_mode(False):
            original = rows.new_empty(0, device=storage.device).set_(storage, self._offset, rows.shape, rows.stride())
        if original.data_ptr() == rows.data_ptr():
            return rows
        if original.device != rows.device or not torch.equal(original, rows):  # a frozen one may be read-only
            original.copy_(rows)
        return original
