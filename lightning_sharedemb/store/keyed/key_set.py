"""Some keys of one owner, with a place for each in fields that grow and shrink with them."""

import math
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base.memory import available_bytes, format_bytes
from lightning_sharedemb.transport.segments import Segments

# The segments of a set, counted from its first.
_HEADER, _ENTRIES, _INDEX, _BOUNDS, _PAYLOAD = range(5)
SEGMENTS = 5
_MOST_KEYS = (1 << 32) - 1
_SPARE_BYTES = 8 << 20
_UNCHECKED_BYTES = 1 << 20
_WORKING_BYTES = 64 << 20
"""Growth leaves a rank so much, so that our error comes before the system ends the process."""


class Field(NamedTuple):
    """Describes an array with a value for each key: its segment, and one value's shape and dtype. Ranks agree on it."""

    segment: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes_per_key(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Attached:
    """A further field, which follows the keys for as long as somebody holds this. New keys get ``fill``."""

    def __init__(self, field: Field) -> None:
        self.field = field
        self.fill = 0.0


class KeySet:
    """A hash set of keys that gives each a place in its fields. The places are 0 to ``len(self) - 1``, without gaps.

    All that a reader needs is in the segments, so another rank can read a set through its own mapping of them. Only
    the owner calls the methods that change it.
    """

    def __init__(self, segments: Segments, first: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        """It takes ``SEGMENTS`` segments from ``first`` on. Its ``payload`` has the ``shape`` and ``dtype``."""
        self.entries = Field(first + _ENTRIES, (2,), torch.int64)
        """Each key, and the step of its last gradient."""
        self.payload = Field(first + _PAYLOAD, shape, dtype)
        self.attached: weakref.WeakSet[Attached] = weakref.WeakSet()
        self._segments, self._first = segments, first
        self._header = segments.view(first + _HEADER, 16).view(torch.int64).numpy()
        """The number of keys, and the size of the index."""
        self.capacity = 0

    def __len__(self) -> int:
        return int(self._header[0])

    def values(self, field: Field) -> Tensor:
        """By place. The tensor serves until the set next changes."""
        count = len(self)
        memory = self._segments.view(field.segment, count * field.bytes_per_key)
        return memory.view(field.dtype).view(count, *field.shape)

    def keys(self) -> Tensor:
        return self.values(self.entries)[:, 0]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's place, or -1."""
        return kernels.on_keys().find(self._index(), self.values(self.entries).numpy(), keys)

    # Changes

    def reserve(self, count: int, name: str, ranks_on_host: int) -> None:
        """Take the memory for ``count`` keys in all, or raise. Others may be reading meanwhile."""
        if count <= self.capacity:
            return
        fields = self.entries, self.payload, *[each.field for each in self.attached]
        per_key = sum(field.bytes_per_key for field in fields)
        capacity = count + min(count, max(count // 64, _SPARE_BYTES // per_key))
        sizes = {}
        for field in fields:
            sizes[field.segment] = self.capacity * field.bytes_per_key, capacity * field.bytes_per_key
        sizes[self._first + _INDEX] = 4 * _index_size(self.capacity), 4 * _index_size(capacity)
        sizes[self._first + _BOUNDS] = 8 * _block_count(self.capacity), 8 * _block_count(capacity)
        self._take(sizes, count, name, ranks_on_host)
        self.capacity = capacity

    def attach(self, field: Field, name: str, ranks_on_host: int) -> Attached:
        """Its values start as zeros."""
        self._take({field.segment: (0, self.capacity * field.bytes_per_key)}, len(self), name, ranks_on_host)
        attached = Attached(field)
        self.attached.add(attached)
        weakref.finalize(attached, self._segments.release, field.segment).atexit = False
        return attached

    def add(self, keys: np.ndarray, step: int) -> slice:
        """Give the next places to unique keys that are not here yet. Their payload is left to the caller."""
        first = len(self)
        count = len(self) + len(keys)
        assert count <= self.capacity
        self._header[0] = count
        entries = self.values(self.entries).numpy()
        entries[first:, 0], entries[first:, 1] = keys, step
        if self._header[1] < _index_size(count):
            self._header[1] = _index_size(count)
            self._index()[:] = 0
            kernels.on_keys().enter(self._index(), entries, 0)
        else:
            kernels.on_keys().enter(self._index(), entries, first)
        for each in self.attached:
            self.values(each.field)[first:] = each.fill
        return slice(first, count)

    def touch(self, places: np.ndarray, step: int) -> None:
        self.values(self.entries).numpy()[places, 1] = step

    def set_steps(self, places: np.ndarray, steps: np.ndarray) -> None:
        """As :meth:`touch`, but they may be earlier than before."""
        self.values(self.entries).numpy()[places, 1] = steps
        self._bounds()[places // kernels.on_keys().BLOCK] = 0

    def remove(self, places: np.ndarray) -> None:
        """The ``places`` rise. The last keys move into them."""
        if not len(places):
            return
        entries = self.values(self.entries).numpy()
        sources = torch.from_numpy(kernels.on_keys().remove(self._index(), entries, self._bounds(), places))
        targets = torch.from_numpy(places[: len(sources)])
        for field in (self.payload, *[each.field for each in self.attached]):
            values = self.values(field)
            step = max(1, _SPARE_BYTES // field.bytes_per_key)
            for some_targets, some_sources in zip(targets.split(step), sources.split(step)):
                values.index_copy_(0, some_targets, values.index_select(0, some_sources))
        self._header[0] -= len(places)

    def remove_until(self, step: int) -> None:
        """Remove the keys whose last gradient came at ``step`` or before."""
        self.remove(kernels.on_keys().expired(self.values(self.entries).numpy(), self._bounds(), step))

    def _index(self) -> np.ndarray:
        return self._segments.view(self._first + _INDEX, 4 * int(self._header[1])).numpy().view(np.uint32)

    def _bounds(self) -> np.ndarray:
        return self._segments.view(self._first + _BOUNDS, 8 * _block_count(len(self))).numpy().view(np.int64)

    def _take(self, sizes: dict[int, tuple[int, int]], count: int, name: str, ranks_on_host: int) -> None:
        """``sizes`` has the old and the new size of some segments."""
        if count > _MOST_KEYS:
            raise MemoryError(f"'{name}' would have more than {_MOST_KEYS:,} keys on one rank. Use more ranks.")
        needed = sum(new - old for old, new in sizes.values()) * ranks_on_host
        free = available_bytes(torch.device("cpu")) if needed > _UNCHECKED_BYTES else None
        if free is not None and needed + _WORKING_BYTES * ranks_on_host > free:
            raise _outgrown(name, count, needed, f"{format_bytes(free)} is available")
        try:
            for segment, (old, new) in sizes.items():
                self._segments.take(segment, old, new)
        except (OSError, MemoryError) as error:
            raise _outgrown(name, count, needed, "the system has refused it, perhaps for `ulimit -v`") from error


def _index_size(count: int) -> int:
    """At most half of it is in use."""
    if not count:
        return 0
    return 1 << (2 * count - 1).bit_length()


def _block_count(count: int) -> int:
    return -(-count // kernels.on_keys().BLOCK)


def cannot_map(name: str) -> MemoryError:
    """For a rank that reads the sets of other owners."""
    return MemoryError(
        f"'{name}' has outgrown this rank's address space, since on shared memory each rank maps all keys.\nRaise"
        ' `ulimit -v`, or resume from the last checkpoint with `evict_after`, `admit_after` or transport="collective".'
    )


def _outgrown(name: str, count: int, needed: int, cause: str) -> MemoryError:
    return MemoryError(
        f"'{name}' has outgrown the host's memory: room for {count:,} keys on this rank needs {format_bytes(needed)}"
        f" more, and {cause}.\nResume from the last checkpoint with `evict_after` or `admit_after`, on more hosts, or"
        " with an optimizer that has less state."
    )
