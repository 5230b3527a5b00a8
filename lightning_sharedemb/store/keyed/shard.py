"""One owner's part of a keyed table, and how its keys come and go."""

import os
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels.key_index import LEVELS
from lightning_sharedemb.store.keyed.key_set import SEGMENTS, Attached, Field, KeySet
from lightning_sharedemb.transport.segments import Segments

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
OLDEST = 1 << 60
"""The count of steps starts here, so that no age that is loaded makes a step negative."""


class Status(Enum):
    """A key has a row, or waits for one with a count of its steps."""

    STORED = 0
    WAITING = 1


class Entries(NamedTuple):
    """Some keys of one status, with what a table keeps for each."""

    keys: Tensor
    payload: Tensor
    """Their rows or their counts."""
    ages: Tensor
    """The steps since each one's last gradient."""

    def split(self) -> Iterator["Entries"]:
        step = chunk_length(self.payload.shape[1:].numel())
        for start in range(0, len(self.keys), step):
            yield Entries(*[tensor[start : start + step] for tensor in self])


def chunk_length(width: int) -> int:
    """How many keys to move at once."""
    return max(1, (1 << 20) // max(width, 8))


def is_absent(keys: Tensor, rising: Tensor) -> Tensor:
    return torch.searchsorted(rising, keys) == torch.searchsorted(rising, keys, right=True)


class FirstValues:
    """The row of a key that has none. Its numbers are picked from the quantiles of N(0, ``std``), in float32."""

    def __init__(self, seed: int, std: float, dtype: torch.dtype) -> None:
        self.seed = seed
        self.std = std
        self.values = self.quantiles(std).float().to(dtype)

    @staticmethod
    def quantiles(std: float) -> Tensor:
        middles = (torch.arange(LEVELS, dtype=torch.float64, device="cpu") + 0.5) / LEVELS
        return torch.special.ndtri(middles) * std

    def read(self, out: Tensor, positions: np.ndarray, rows: Tensor, places: np.ndarray, keys: np.ndarray) -> None:
        """Fill ``out`` at ``positions`` with the ``rows`` at ``places``, and with first values where those are -1."""
        source = _as_integers(rows), places, keys, self.seed, _as_integers(self.values)
        kernels.on_keys().read(_as_integers(out), positions, *source)


class KeyedShard:
    """One owner's keys: those that have a row, and those that wait for one. Only the owner changes it."""

    def __init__(self, segments: Segments, width: int, dtype: torch.dtype, owner: int, owners: int) -> None:
        self.stored = KeySet(segments, 0, (width,), dtype)
        self.waiting = KeySet(segments, SEGMENTS, (), torch.int64)
        self.sets = {Status.STORED: self.stored, Status.WAITING: self.waiting}
        self._process = segments.process
        self.step = OLDEST
        """The last that has ended. Each owner counts for itself, and all have the same."""
        self.has_moved = False
        """Whether a later run has copied the keys to other memory."""
        self.loaded_keys: Tensor | None = None
        """All owners' keys in the checkpoint that the run has loaded, until they change. Its state has their order."""
        self._owner, self._owners = owner, owners
        self._next_segment = 2 * SEGMENTS

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork, which shares the memory with its parent and must leave it alone."""
        return self._process != os.getpid()

    @property
    def rows(self) -> Tensor:
        return self.stored.values(self.stored.payload)

    def read(self, out: Tensor, positions: np.ndarray, keys: np.ndarray, first_values: FirstValues) -> None:
        first_values.read(out, positions, self.rows, self.stored.find(keys), keys)

    def attach(self, shape: tuple[int, ...], dtype: torch.dtype, name: str, ranks_on_host: int) -> Attached:
        """A field for a column of optimizer state. Every rank attaches the same ones, in the same order."""
        field = Field(self._next_segment, shape, dtype)
        self._next_segment += 1
        return self.stored.attach(field, name, ranks_on_host)

    # A step

    def admit(self, keys: np.ndarray, admit_after: int, first_values: FirstValues) -> np.ndarray:
        """The step at hand brings gradients for unique ``keys``. Returns their places, or -1 for those that wait."""
        places = self.stored.find(keys)
        new = np.flatnonzero(places < 0)
        self.stored.touch(places[places >= 0], self.step + 1)
        if not len(new):
            return places
        if admit_after or len(self.waiting):
            new = new[self._have_waited(keys[new], admit_after)]
        added = self.stored.add(keys[new], self.step + 1)
        new_places, rows = np.arange(added.start, added.stop), self.rows
        first_values.read(rows, new_places, rows, places[new], keys[new])
        places[new] = new_places
        return places

    def end_step(self, evict_after: int | None) -> None:
        self.step += 1
        self.loaded_keys = None
        if evict_after is not None:
            for keys in self.sets.values():
                keys.remove_until(self.step - evict_after)

    def _have_waited(self, keys: np.ndarray, admit_after: int) -> np.ndarray:
        """Whether each has had enough steps dropped. The others have one more counted."""
        waiting = self.waiting
        places = waiting.find(keys)
        is_known = places >= 0
        counts = np.zeros(len(keys), np.int64)
        counts[is_known] = waiting.values(waiting.payload).numpy()[places[is_known]]
        is_ready = counts >= admit_after
        waiting.values(waiting.payload).numpy()[places[is_known]] += 1
        waiting.touch(places[is_known], self.step + 1)
        waiting.remove(np.sort(places[is_known & is_ready]))
        added = waiting.add(keys[~is_known & ~is_ready], self.step + 1)
        waiting.values(waiting.payload)[added] = 1
        return is_ready

    # Loading

    def owns(self, keys: Tensor) -> Tensor:
        return torch.from_numpy(kernels.on_keys().owners(keys.contiguous().numpy(), self._owners) == self._owner)

    def keep_only(self, status: Status, keys: Tensor) -> None:
        """``keys`` rise."""
        own = self.sets[status].keys()
        gone = [np.empty(0, np.int64)]
        for start in range(0, len(own), chunk_length(1)):
            some = own[start : start + chunk_length(1)].contiguous()
            gone.append(start + np.flatnonzero(is_absent(some, keys).numpy()))
        self.sets[status].remove(np.concatenate(gone))

    def put(self, status: Status, entries: Entries) -> Tensor:
        """Add or overwrite those of the entries that belong here, and return their places. The memory is reserved."""
        target = self.sets[status]
        is_own = self.owns(entries.keys)
        keys, payload, ages = (tensor[is_own] for tensor in entries)
        places = target.find(keys.numpy())
        added = target.add(keys.numpy()[places < 0], self.step)
        places[places < 0] = np.arange(added.start, added.stop)
        target.set_steps(places, self.step - ages.numpy())
        target.values(target.payload)[torch.from_numpy(places)] = payload.to(target.payload.dtype)
        return torch.from_numpy(places)

    def entries(self, status: Status) -> Iterator[Entries]:
        """Copies, in chunks."""
        source = self.sets[status]
        keys, steps = source.values(source.entries).unbind(1)
        for some in Entries(keys, source.values(source.payload), steps).split():
            yield Entries(some.keys.contiguous().clone(), some.payload.clone(), self.step - some.ages)


def _as_integers(tensor: Tensor) -> np.ndarray:
    """NumPy and numba lack bfloat16."""
    return tensor.view(_INTEGERS[tensor.itemsize]).numpy()
