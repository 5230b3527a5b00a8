"""A third store needs no change elsewhere. It keeps some rows in a write-back cache, and NaN in their usual place."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.runs import plan
from lightning_sharedemb.store.fixed import FixedStore
from lightning_sharedemb.store.store import Store
from tests.support.oracle import reference
from tests.support.scenario import Case, Model, Table, Use, assert_same
from tests.support.training import train

CACHED_IDS = 5


class CachedStore(Store):
    """The lowest ids of each table, which are the first rows of each shard, are read and updated in a cache."""

    cached_updates = 0

    def __init__(self, specs, transport):
        few = [replace(spec.row_map, count=min(spec.row_map.count, CACHED_IDS)) for spec in specs]
        self.main = FixedStore.allocate(specs, transport, None)
        self.cache = FixedStore.allocate([replace(spec, row_map=n) for spec, n in zip(specs, few)], transport, None)
        self.edited = set()
        super().__init__(specs, transport, self.main.addresses, self.main.device, self.main.is_readable)

    @classmethod
    def allocate(cls, specs, transport, rows):
        return cls(specs, transport)

    def read_into(self, out, addresses, counts):
        self.main.read_into(out, addresses, counts)
        cached = self.in_cache(torch.where(addresses < 0, ~addresses, addresses))
        self.cache.read_into(rows := out[cached >= 0], cached[cached >= 0], counts)
        out[cached >= 0] = rows

    def column(self, table, shape, fill):
        return self.main.column(table, shape, fill)

    def adopt(self, table, name, values, fill, saved_rows=None):
        return self.main.adopt(table, name, values, fill, saved_rows)

    def update(self, addresses, sums, rule):
        cached = self.in_cache(addresses)
        self.main.update(addresses.masked_fill(cached >= 0, -1), sums, rule)
        self.cache.update(cached, sums, rule)  # its rows are the first, so they have their state in the same places
        CachedStore.cached_updates += 1

    def shard(self, table, owner):
        rows, cached = self.main.shard(table, owner), self.cache.shard(table, owner)
        if table in self.edited:
            return rows
        return torch.cat([cached, rows[len(cached) :]])

    @contextmanager
    def editing(self, table):
        with self.main.editing(table) as rows, self.cache.editing(table) as cached:
            rows[: len(cached)] = cached
            self.edited.add(table)
            yield rows
            self.edited.remove(table)
            cached.copy_(rows[: len(cached)])
            rows[: len(cached)] = torch.nan

    def in_cache(self, addresses):
        """Each one's address there, or -1."""
        cached = torch.full_like(addresses, -1)
        for table in range(len(self.specs)):
            ids = self.addresses.ids(table, addresses)
            is_cached = (self.addresses.tables(addresses) == table) & (ids < CACHED_IDS)
            cached[is_cached] = self.cache.addresses.of_ids(table, ids[is_cached])
        return cached


def train_in_cache(case, **options):
    with patched(plan, FixedStore=CachedStore), patched(CachedStore, cached_updates=0):
        return train(case, **options), CachedStore.cached_updates


def model(optimizer, *modes, **options):
    return Model(optimizer=optimizer, uses=tuple(Use(table=n, mode=mode) for n, mode in enumerate(modes)), **options)


TWO = Table(padding=1), Table(count=9)
CASES = {
    "two models": Case(batches=7, epochs=2, accumulate=2, clip=0.3),
    "a group in a collection": Case(tables=TWO, models={"a": model("adagrad", "rows", "mean", calls="mapping")}),
    "bags": Case(tables=TWO, models={"a": model("adamw", "max", "learned")}, erratic=True, batches=10),
    "a plain table": Case(tables=(Table(plain=True),), models={"a": model("rowwise", "sum")}, uneven=True),
    "an own step": Case(
        tables=(Table(sparse=False), Table(optimizer="sgd")), models={"a": model("rmsprop", "rows", "rows")}
    ),
    "reads of the weight": Case(models={"a": model("sgd", "rows", reads_weight="whole")}),
    "an output layer": Case(models={"a": model("adagrad", "rows", scores="bias")}, accumulate=2),
    "16-bit rows": Case(tables=(Table(storage=torch.bfloat16),), models={"a": model("sgd", "rows")}, double=True),
}


@pytest.mark.sweep
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_store_with_a_cache_is_exact(ranks, transport, size):
    for name, case in CASES.items():
        case = replace(case, size=size, transport=transport)
        weights, updates = zip(*ranks(size).run(train_in_cache, case))
        assert min(updates) > 0, name
        assert_same(weights, reference(case), 1e-9 if case.double else 2e-5)


def test_a_checkpoint_of_a_store_with_a_cache_resumes_on_other_ranks(ranks, transport, tmp_path):
    case = replace(CASES["two models"], transport=transport, epochs=1)
    ranks(2).run(train_in_cache, case, save=tmp_path / "a.ckpt")
    ranks(3).run(train_in_cache, replace(case, size=3), ckpt_path=tmp_path / "a.ckpt", save=tmp_path / "b.ckpt")
    longer = replace(case, epochs=2)
    weights, _ = zip(*ranks(2).run(train_in_cache, longer, ckpt_path=tmp_path / "b.ckpt"))
    assert_same(weights, reference(longer), 2e-5)
