"""The store of keyed tables on a GPU."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels.arguments import Bags, Pooling, Rounding, SplitRows, Target
from lightning_sharedemb.store.budget import Budget
from lightning_sharedemb.store.keyed.device_keys import DeviceKeys
from lightning_sharedemb.store.keyed.store import KeyedColumn, KeyedStore
from lightning_sharedemb.store.store import Column, Rule, Store, first_place


class DeviceKeyedStore(KeyedStore):
    """During a run, lookups and updates work on a copy of this rank's shards on its GPU.

    Any other use is the host store's. A read first flushes the copy. A change also drops it, and the next step makes a
    new one. If the GPU has no room for that, this rank goes on in host memory, and the others need not know.
    """

    _keys: DeviceKeys | None = None
    _budget: Budget | None = None
    """While the keys may be on the GPU."""
    _is_open = False

    # From run to run

    @override
    def open(self) -> None:
        self._is_open = True

    @override
    def use_gpu(self, budget: Budget, cache_bytes: int) -> None:
        self._budget = budget
        self._with_room(0)

    @override
    def close(self) -> None:
        self._leave()
        self._budget, self._is_open = None, False
        super().close()

    @override
    def flush(self) -> None:
        if self._is_open and self.own(0).is_inherited:
            raise RuntimeError(
                "A forked process, such as a DataLoader worker, cannot read a keyed table that is in a run on a GPU."
                " Read it in the main process, for example in `on_train_epoch_start`, and give the dataset that copy."
            )
        if self._keys is not None and self._keys.is_dirty:
            with self.control.uninterrupted():
                self._keys.flush()

    @override
    def count_rows(self, table: int) -> int:
        return super().count_rows(table) if self._keys is None else self._keys.count_rows(table)

    @override
    def count_held(self, addresses: Tensor) -> list[int]:
        if self._keys is None:
            return super().count_held(addresses)
        index, first_values = self._keys.index, self.no_rows.new_empty(len(addresses), self.width)
        places = kernels.read_keys(first_values, index, addresses, copies=False)
        return Store.count_held(self, addresses[places < len(index.rows)])

    # Lookups

    @override
    def read_into(self, out: Tensor, addresses: Tensor, counts: Sequence[int]) -> None:
        if self._keys is None:
            super().read_into(out, addresses, counts)
        else:
            kernels.read_keys(out, self._keys.index, addresses, copies=True)

    @override
    def read(self, addresses: Tensor, bags: Bags | None) -> tuple[Tensor, Pooling | None]:
        assert self._keys is not None
        index, dtype = self._keys.index, self.dtype if bags is None else self.no_rows.dtype
        rows = buffers.empty((len(addresses), self.width), dtype, addresses.device)
        places = kernels.read_keys(rows, index, addresses, copies=bags is None)
        return (rows, None) if bags is None else kernels.pool(SplitRows(index.rows, rows), places, bags, self.dtype)

    # Updates

    @override
    def column(self, table: int, shape: tuple[int, ...], fill: float) -> Column:
        self._leave()
        return super().column(table, shape, fill)

    @override
    def adopt(self, table: int, name: str, values: Column, fill: float, saved_rows: int | None = None) -> Column:
        if not isinstance(values, KeyedColumn) or values.attached.fill != fill:
            self._leave()
        return super().adopt(table, name, values, fill, saved_rows)

    @override
    def reserve(self, arrived: Iterable[Tensor]) -> None:
        for addresses in arrived:
            if self._with_room(len(addresses)) is None:
                super().reserve([addresses])

    @override
    def update(self, addresses: Tensor, sums: Tensor, rule: Rule) -> None:
        has_room = self._keys is not None and self._keys.has_room(len(addresses))
        keys = self._keys if has_room else self._with_room(len(addresses))
        if keys is None:
            return super().update(addresses, sums, rule)
        places = keys.admit(addresses, {each.table for each in rule.tables}, rule.record)
        targets = []
        for table, columns, rates, _ in rule.tables:
            self.own(table).loaded_keys = None
            state = tuple([keys.column(table, each.attached) for each in columns if isinstance(each, KeyedColumn)])
            targets.append((Target(first_place(table), keys.index.rows, state), rates))
        salts = [each.salt for each in rule.tables]
        rounding = None if salts[0] is None else Rounding.by_key(salts, addresses[:, 1], rule.overflow)
        kernels.update(rule.formula, places, sums, targets, rule.record, rounding)
        return keys.end_step()

    @override
    def pass_step(self, table: int, record: Tensor) -> None:
        if self._keys is None:
            super().pass_step(table, record)
        else:
            self.own(table).loaded_keys = None
            self._keys.admit(self.no_addresses, {table}, record)

    # Whole shards

    @override
    def editing(self, table: int) -> AbstractContextManager[Tensor]:
        self._leave()
        return super().editing(table)

    def _with_room(self, new: int) -> DeviceKeys | None:
        """If they cannot grow beside their old memory, they take the way through the host, and may get less room."""
        with self.control.uninterrupted():
            if self._keys is not None:
                with suppress(torch.OutOfMemoryError):
                    self._keys.make_room(new)
                    return self._keys
                self._leave()
            if self._budget is not None:
                with suppress(torch.OutOfMemoryError):
                    self._keys = DeviceKeys(self, self._budget, new)
                    self.reads_in_place = self.is_readable
                    return self._keys
                self._budget = None
                names = ", ".join(repr(spec.name) for spec in self.specs)
                warnings.warn(
                    f"The keys of {names} have outgrown the GPU of rank {self.control.rank}, and are now in host"
                    " memory, where steps are slower. To stay on the GPU, use `evict_after`, `admit_after`, more GPUs"
                    " or a larger `device_memory`.",
                    stacklevel=1,
                )
            return None

    def _leave(self) -> None:
        with self.control.uninterrupted():
            self.flush()
            self._keys, self.reads_in_place = None, False
