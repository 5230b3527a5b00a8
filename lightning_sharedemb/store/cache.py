"""A GPU's copy of the rows that are updated most often, for a store in host memory."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels.arguments import SplitRows, Target
from lightning_sharedemb.kernels.caching import Cache, write_back
from lightning_sharedemb.store.budget import Budget
from lightning_sharedemb.store.store import first_place

_WAYS = 8
"""The slots of a set. Their tags fill 64 bytes."""
_COUNTS_PER_SLOT = 16
_AGING = 64
"""All counts of uses are halved once updates have had so many addresses for each slot."""
_ELEMENTS_AT_ONCE = 1 << 22


class RowCache:
    """Caches rows of a matrix in host memory, with their optimizer state, in at most ``size`` bytes of a budget.

    A row enters just before its update, if it has been in more updates than one that it displaces. That sends no more
    across the bus than updating it in place would, so no batch makes the cache cost more than its search.
    """

    def __init__(self, rows: Tensor, step: int, budget: Budget, size: int) -> None:
        self._rows, self._step, self._budget, self._size = rows, step, budget, size
        self._memory: Cache | None = None
        self._layout: list[tuple[torch.Size, torch.dtype]] | None = None
        """That of the columns which the memory has been taken for."""
        self._shards: dict[int, Target] = {}
        """The tables that may have rows here, by rising number."""
        self._copies: dict[int, Target] = {}
        """The cache as each of those tables' updates sees it."""
        self._refills = 0
        self._unaged = 0
        self.is_dirty = False
        """Whether the shards may be out of date."""
        self._lookups = 0
        with torch.inference_mode(False):
            self._hits = torch.zeros(1, dtype=torch.int64, device=budget.device)

    def find(self, addresses: Tensor) -> tuple[Tensor | SplitRows, Tensor]:
        """For a lookup: where the rows are up to date, and their addresses there."""
        self._lookups += len(addresses)
        if self._memory is None or not self._shards:
            return self._rows, addresses
        found = kernels.find_cached(self._memory, addresses, ((0, len(self._rows) * self._step),), self._hits)
        return SplitRows(self._rows, self._memory.rows), found

    def take_hit_rate(self) -> float | None:
        """The share of the rows read since the last call that were here, if any were read. It waits for the device."""
        lookups, hits = self._lookups, int(self._hits)
        self._lookups = 0
        self._hits.zero_()
        return hits / lookups if lookups else None

    def accept(self, shards: Mapping[int, Target]) -> bool:
        """Whether it can serve an update of some tables. If not, it holds none of their rows.

        Its first update decides which columns it has, and so how many rows.
        """
        if all(self._shards.get(table) is shard for table, shard in shards.items()):
            return True
        if not self._shards.keys().isdisjoint(shards):
            self.clear()
        layout, *others = [[(each.shape[1:], each.dtype) for each in shard.state] for shard in shards.values()]
        if layout != self._layout and not self._shards:
            self._layout, self._memory = layout, None
            with suppress(torch.OutOfMemoryError):
                self._memory = self._allocate(layout)
        if self._memory is None or any(each != self._layout for each in (layout, *others)):
            return False
        self._shards = dict(sorted({**self._shards, **shards}.items()))
        for table in shards:
            self._copies[table] = Target(first_place(table), self._memory.rows, tuple(self._memory.state), self._step)
        return True

    def before_update(self, addresses: Tensor) -> tuple[Tensor, Mapping[int, Target]]:
        """After :meth:`accept`. Returns the addresses, of which the cached ones now refer to further targets."""
        cache = self._memory
        assert cache is not None
        self.is_dirty = True
        self._refills = self._refills % (2**31 - 1) + 1
        self._unaged += len(addresses)
        if self._unaged > _AGING * len(cache.rows):
            cache.uses.bitwise_right_shift_(1)
            self._unaged = 0
        kernels.refill(cache, addresses, list(self._shards.values()), self._refills)
        bases = tuple([(shard.first, first_place(table)) for table, shard in self._shards.items()])
        return kernels.find_cached(cache, addresses, bases, None), self._copies

    def flush(self) -> None:
        """Copy what has changed to the shards."""
        if self.is_dirty and self._memory is not None:
            for slots in self._memory.is_dirty.nonzero()[:, 0].split(max(1, _ELEMENTS_AT_ONCE // self._rows.shape[1])):
                write_back(self._memory, slots, list(self._shards.values()))
            self.is_dirty = False

    def clear(self) -> None:
        """Before the shards are changed in another way. The counts of uses stay, so the same rows soon return."""
        if self._shards and self._memory is not None:
            self.flush()
            self._shards, self._copies = {}, {}
            self._memory.tags.fill_(-1)

    def _allocate(self, layout: list[tuple[torch.Size, torch.dtype]]) -> Cache | None:
        (height, width), empty = self._rows.shape, self._budget.empty
        shape, dtype = layout[0] if layout else (torch.Size(), self._rows.dtype)
        per_slot = width * self._rows.itemsize + len(layout) * shape.numel() * dtype.itemsize + 8 + 1
        per_set, size = _WAYS * per_slot + 4, min(self._size, self._budget.left())
        sets = max(size // (per_set + _WAYS * _COUNTS_PER_SLOT), (size - height) // per_set)
        sets = min(sets, -(-height // _WAYS))
        if sets < 1:
            return None
        slots = sets * _WAYS
        return Cache(
            tags=empty((sets, _WAYS), torch.int64).fill_(-1),
            rows=empty((slots, width), self._rows.dtype),
            state=empty((len(layout), slots, *shape), dtype),
            is_dirty=empty((slots,), torch.uint8).zero_(),
            uses=empty((min(height, slots * _COUNTS_PER_SLOT),), torch.uint8).zero_(),
            locks=empty((sets,), torch.int32).zero_(),
            step=self._step,
        )
