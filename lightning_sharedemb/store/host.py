"""The store of fixed tables that do not fit their GPU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers
from lightning_sharedemb.base.streams import constant
from lightning_sharedemb.kernels.arguments import Bags, IdRange, Pooling, Reader, Rounding
from lightning_sharedemb.store.budget import Budget
from lightning_sharedemb.store.cache import RowCache
from lightning_sharedemb.store.fixed import FixedStore
from lightning_sharedemb.store.store import Column, Rule, Store, read_rows
from lightning_sharedemb.transport.transport import RowMemory, Transport


class HostStore(FixedStore):
    """Each rank keeps its own shards in host memory, where its GPU's kernels reach them.

    During a run the GPU caches rows. Any other use of the shards first flushes the cache, and a change empties it.
    """

    is_on_host = True
    _cache: RowCache | None = None
    _is_open = False

    # From run to run

    @classmethod
    @override
    def _new_memory(cls, transport: Transport, shape: tuple[int, int], dtype: torch.dtype) -> RowMemory:
        rows = buffers.allocate_pages(shape, dtype)
        return RowMemory(rows, rows, rows) if transport.is_local else RowMemory(rows)

    @override
    def open(self) -> None:
        super().open()
        self.needs_flush = self._is_open = True

    @override
    def use_gpu(self, budget: Budget, cache_bytes: int) -> None:
        self._cache = RowCache(self._source, self.control.size, budget, cache_bytes)

    @override
    def close(self) -> None:
        self.flush()
        self._cache, self._is_open = None, False
        super().close()

    @override
    def flush(self) -> None:
        super().flush()
        if self._cache is not None and self._cache.is_dirty:
            with self.control.uninterrupted():
                self._cache.flush()

    @override
    def take_hit_rate(self) -> float | None:
        return None if self._cache is None else self._cache.take_hit_rate()

    # Lookups

    @override
    def read_into(self, out: Tensor, addresses: Tensor, counts: Sequence[int]) -> None:
        if self._cache is None:
            return super().read_into(out, addresses, counts)
        return kernels.gather_into(out, *self._cache.find(addresses), self.control.size)

    @override
    def read(self, addresses: Tensor, bags: Bags | None) -> tuple[Tensor, Pooling | None]:
        if self._cache is None:
            return super().read(addresses, bags)
        return read_rows(*self._cache.find(addresses), bags, self.dtype)

    @override
    def reader(self, ranges: tuple[IdRange, ...], device: torch.device) -> Reader:
        return Store.reader(self, ranges, device)

    # Updates

    @override
    def adopt(self, table: int, name: str, values: Column, fill: float, saved_rows: int | None = None) -> Column:
        self.flush()
        return super().adopt(table, name, values, fill, saved_rows)

    @override
    def update(self, addresses: Tensor, sums: Tensor, rule: Rule) -> None:
        """One kernel steps the rows in the cache and those in host memory."""
        cache, tables = self._cache, self._with_rows(rule)
        shards = {each.table: self._target(each) for each in tables}
        if rule.every_row:
            self._clear_cache()
        if cache is None or rule.every_row or not shards or not cache.accept(shards):
            return super().update(addresses, sums, rule)
        rounding = None
        if tables[0].salt is not None:
            starts = constant(self.addresses.starts, torch.int64, addresses.device)
            ids = addresses - starts[self.addresses.tables(addresses)]
            rounding = Rounding.by_key([each.salt for each in tables] * 2, ids, rule.overflow)
        places, copies = cache.before_update(addresses)
        targets = [(some[each.table], each.rates) for some in (shards, copies) for each in tables]
        return kernels.update(rule.formula, places, sums, targets, rule.record, rounding)

    # Whole shards

    @override
    def whole(self, table: int, is_lent: bool = False) -> Tensor | None:
        """Memory that is lent would not follow the updates."""
        return None if is_lent and self._is_open else super().whole(table, is_lent)

    @override
    def editing(self, table: int) -> AbstractContextManager[Tensor]:
        self._clear_cache()
        return super().editing(table)

    def _clear_cache(self) -> None:
        if self._cache is not None:
            self._cache.clear()
