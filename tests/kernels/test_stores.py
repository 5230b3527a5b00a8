"""The kernels of a GPU's stores against plain Python, in every version. `test_triton.py` runs them interpreted too."""

import random

import numpy as np
import pytest
import torch

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels import caching
from lightning_sharedemb.kernels.arguments import Bags, SplitRows, Target, Term
from lightning_sharedemb.kernels.caching import Cache
from lightning_sharedemb.kernels.key_index import Admission, KeyIndex
from lightning_sharedemb.store.keyed.shard import FirstValues
from tests.kernels.test_contracts import device  # noqa: F401 - a fixture
from tests.support.scenario import KEYS

# ruff: noqa: F811 - arguments that are fixtures

LIFETIMES = [(0, 2**61), (1, 2), (2, 1)]
"""Each table's `admit_after` and `evict_after`."""
SEEDS = [3, -(2**62), 2**63 - 1]


def new_index(device, size, width, dtype):
    index = KeyIndex(
        entries=torch.zeros(2 * size, 4, dtype=torch.int64),
        counts=torch.zeros(3, dtype=torch.int64),
        free=torch.arange(size).flip(0),
        clocks=torch.tensor([[50, 0]] * 3),
        settings=torch.tensor([(*lifetime, seed, n % 2) for n, (lifetime, seed) in enumerate(zip(LIFETIMES, SEEDS))]),
        levels=torch.stack([FirstValues(0, std, dtype).values for std in (1.0, 0.5)]),
        rows=torch.full((size, width), torch.nan, dtype=dtype),
    )
    return KeyIndex(*[each.to(device) for each in index])


def on_the_host(table, keys, width, dtype):
    out, nowhere = torch.empty(len(keys), width, dtype=dtype), np.full(len(keys), -1)
    first_values = FirstValues(SEEDS[table], (1.0, 0.5)[table % 2], dtype)
    first_values.read(out, np.arange(len(keys)), out[:0], nowhere, keys.numpy())
    return out


@pytest.mark.parametrize(("width", "dtype"), [(1, torch.float32), (7, torch.bfloat16), (70, torch.float32)])
def test_keys_come_and_go_as_in_a_dict(device, width, dtype):
    """A row is negated at each of its steps, and its state counts them."""
    draw, index, known, now = random.Random(width), new_index(device, 400, width, dtype), {}, [0, 0, 0]
    everything = [(table, key) for table in range(3) for key in KEYS.tolist()]
    first = torch.cat([on_the_host(table, KEYS, width, dtype) for table in range(3)]).float()
    state, fills = (
        [torch.empty(400, *shape, device=device) for shape in [(width,), ()]],
        torch.tensor([[0.0, 5], [1, 6], [2, 7]]),
    )
    for step in range(12):
        pairs, tables = (
            [*draw.sample(everything, draw.randrange(100)), (-1, 0)],
            draw.choice([(0, 1, 2), (0, 1, 2), (1,)]),
        )
        bases, record = (
            tuple(1000 * n if n in tables else -1 for n in range(3)),
            torch.tensor([step == 5], device=device).long(),
        )
        admission = Admission(bases, state, fills.to(device), torch.empty_like(index.clocks), record)
        places = kernels.admit(index, torch.tensor(pairs, device=device), admission)
        index, rows = index._replace(clocks=admission.clocks), places[places >= 0] % 1000
        index.rows[rows] *= -1
        state[0][rows] += 1
        for table in tables if step != 5 else ():
            now[table] += 1
            known |= {pair: (known.get(pair, (0,))[0] + 1, now[table]) for pair in pairs if pair[0] == table}
        steps = {pair: count - LIFETIMES[pair[0]][0] for pair, (count, _) in known.items()}
        stepped = [pair[0] if step != 5 and pair[0] in tables and steps[pair] > 0 else -1 for pair in pairs]
        assert (places // 1000).tolist() == stepped
        known = {pair: each for pair, each in known.items() if each[1] > now[pair[0]] - LIFETIMES[pair[0]][1]}
        counts = torch.tensor([max(steps[pair], 0) if pair in known else 0 for pair in everything])
        if step % 3 == 2:
            old, index = index.entries, index._replace(entries=index.entries.new_zeros(draw.randrange(500, 900), 4))
            index.counts[:2] = 0
            kernels.enter_keys(index, old)
            assert index.counts.tolist() == [len(known), 0, int((counts > 0).sum())]
            held = index.entries[(index.entries[:, 0] > 0) & (index.entries[:, 3] >= 0), 3]
            assert sorted(held.tolist() + index.free[len(held) :].tolist()) == list(range(400))

        asked, out = torch.tensor([*everything, (-1, 1)], device=device), torch.ones(121, width, device=device)
        found = kernels.read_keys(out, index, asked, copies=True)[:-1][counts.to(device) > 0]
        assert torch.equal(out[:-1].cpu(), first * (-1) ** counts[:, None]) and not out[-1].any()
        own = fills[asked[:-1, 0].cpu()][counts > 0]
        assert torch.equal(state[0][found].cpu(), (own[:, :1] + counts[counts > 0, None]).expand(-1, width))
        assert torch.equal(state[1][found].cpu(), own[:, 1])
    found = kernels.read_keys(rest := torch.empty_like(out, dtype=dtype), index, asked, copies=False)
    pooled, _ = kernels.pool(SplitRows(index.rows, rest), found, Bags(11, None, None, False), torch.float32)
    torch.testing.assert_close(pooled, out.view(11, 11, width).sum(1))


def new_cache(device, sets, ways, width, state, counters, step):
    tags, slots = torch.full((sets, ways), -1, device=device), sets * ways
    rows, state = (
        torch.zeros(slots, width, device=device),
        torch.zeros(len(state), slots, *state.shape[2:], device=device),
    )
    is_dirty, uses = tags.new_zeros(slots, dtype=torch.uint8), tags.new_zeros(counters, dtype=torch.uint8)
    return Cache(tags, rows, state, is_dirty, uses, tags.new_zeros(sets, dtype=torch.int32), step)


@pytest.mark.parametrize(
    ("width", "shape", "ways", "step", "counters"),
    [(3, (0, 3), 1, 1, 300), (40, (3, 40), 8, 3, 300), (4, (1,), 2, 2, 37)],
)
def test_a_cache_never_shows_or_leaves_an_old_row(device, width, shape, ways, step, counters):
    """The second of three tables is never cached."""
    rows, state = torch.randn(300, width, device=device), torch.randn(shape[0], 300, *shape[1:], device=device)
    expected, cache = [rows.clone(), *state.clone()], new_cache(device, 5, ways, width, state, counters, step)
    targets = [Target(n * step + step - 1, rows[n : n + 100], tuple(state[:, n : n + 100]), step) for n in (0, 200)]
    everything, hits = torch.arange(300, device=device), torch.zeros(1, dtype=torch.int64, device=device)
    for number in range(1, 13):
        used = (torch.randn(150, device=device) * 20 + number * 25).long().clamp(0, 299).unique()
        addresses = torch.cat([used * step + step - 1, used[:1] * 0 - 1])
        kernels.refill(cache, addresses, targets, number)
        found = kernels.find_cached(cache, addresses, ((0, 300 * step),), None)[:-1] // step
        for cached, shard, plain in zip((cache.rows, *cache.state), (rows, *state), expected):
            cached[found[found >= 300] - 300] += 1
            shard[found[found < 300]] += 1
            plain[used] += 1
        if number % 4 == 0:
            caching.write_back(cache, cache.is_dirty.nonzero()[:, 0], targets)
            assert all(map(torch.equal, (rows, *state), expected)) and not cache.is_dirty.any()
            cache.uses.zero_()
        asked = torch.where(everything % 5 == 0, ~(everything * step + step - 1), everything * step + step - 1)
        found = kernels.find_cached(cache, asked, ((0, 300 * step),), hits.zero_())
        assert torch.equal(kernels.gather(SplitRows(rows, cache.rows), found, step), expected[0])
        assert torch.equal(found < 0, asked < 0) and hits == (cache.tags >= 0).sum() > 0
        assert not ((cache.tags // step >= 100) & (cache.tags // step < 200)).any()
    assert (cache.tags // step >= 200).any()


def test_a_rows_count_of_uses_stops_at_its_limit(device):
    rows = torch.zeros(2, 1, device=device)
    cache = new_cache(device, 1, 1, 1, rows[:0], 2, 1)
    cache.uses[0] = 254
    for number in (1, 2):
        kernels.refill(cache, torch.arange(2, device=device), [Target(0, rows, ())], number)
    assert cache.uses.tolist() == [255, 2] and cache.tags.tolist() == [[0]]


def call_the_stores(table, ids, check):
    """Every kernel, for rows like those of `table`."""
    pairs, width, wide = torch.stack([ids % 3, ids], 1), table.shape[1], table.float()
    kernels.unique(pairs, 3)
    kernels.coalesce(pairs, [Term(4, wide)])
    index = new_index("cpu", 8, width, table.dtype)
    for state in [], [torch.zeros(8, width)]:
        kernels.admit(
            index, pairs, Admission((0, 8, 16), state, torch.zeros(3, len(state)), index.clocks.clone(), check.record)
        )
    kernels.enter_keys(index, torch.zeros(5, 4, dtype=torch.int64))
    kernels.read_keys(wide.clone(), index, pairs, copies=True)
    kernels.read_keys(table.clone(), index, pairs, copies=False)
    kernels.gather(SplitRows(table, table), ids, 2, torch.float32)
    kernels.pool(SplitRows(table, table), ids, Bags(2, None, None, True), torch.float32)
    for state in wide[None][:0], wide[None, :, 0].contiguous(), torch.stack([wide, wide]):
        cache = new_cache("cpu", 1, 8, width, state, 4, 2)._replace(rows=table.repeat(2, 1))
        kernels.refill(cache, ids * 2, [Target(0, table, tuple(state), 2)], 1)
    for hits in None, ids[:1].clone():
        kernels.find_cached(cache, ids, ((0, 8), (4, 16)), hits)
