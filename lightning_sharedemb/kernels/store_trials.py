"""Trials for the kernels of the stores that only a GPU has.

Which of several rows gets a place is up to a race, so the results are what a store would show, and not its memory.
"""

from types import ModuleType

import torch
from torch import Tensor

from lightning_sharedemb.kernels import caching, key_index
from lightning_sharedemb.kernels.arguments import Target
from lightning_sharedemb.kernels.caching import Cache
from lightning_sharedemb.kernels.key_index import Admission, KeyIndex
from lightning_sharedemb.kernels.trial import Inputs, Results, RowFormat

_ROWS = 256
_SETS = 8
_KEYS = 100
"""Of each of two tables."""


def find_cached(version: ModuleType, inputs: Inputs, ways: int, step: int, tables: int, is_lookup: bool) -> Results:
    like = RowFormat(1, torch.float32, on_host=False)
    cache = _cache(inputs, like, 0, (), like.dtype, ways, step)
    addresses, rows = torch.arange(_ROWS, device=inputs.device) * step, inputs.table(_ROWS, like)
    for number in range(ways):
        caching.refill(cache, addresses, [Target(0, rows, (), step)], number + 1)
    addresses[::3] = ~addresses[::3]
    bases = tuple((table * _ROWS * step // tables, (table + 1) << 40) for table in range(tables))
    hits = addresses.new_zeros(1)
    found = version.find_cached(cache, addresses, bases, hits if is_lookup else None)
    return {"places in a cache": found, "counts of hits": hits, "dirty slots": cache.is_dirty}


def refill(
    version: ModuleType,
    inputs: Inputs,
    like: RowFormat,
    columns: int,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    ways: int,
    step: int,
    tables: int,
    is_aligned: bool,
) -> Results:
    """One half of the rows fills the cache, and the other then displaces it. Each use negates a row and its state."""
    height, cache = 8 * max(1, _ROWS // 8 // tables), _cache(inputs, like, columns, shape, dtype, ways, step)
    memory = inputs.stored(inputs.eighths(tables * height * like.width + 1, dtype=like.dtype), like.on_host)
    rows = (memory[:-1] if is_aligned else memory[1:]).view(tables * height, -1)
    state = inputs.stored(inputs.eighths(columns, tables * height, *shape, dtype=dtype), like.on_host)
    spans = [slice(start, start + height) for start in range(0, len(rows), height)]
    targets = [Target(span.start * step, rows[span], tuple(state[:, span]), step) for span in spans]
    for number, half in enumerate((0, 1, 1, 1)):
        used = torch.arange(half, len(rows), 2, device=inputs.device)
        version.refill(cache, torch.cat([used * step, used[:1] * 0 - 1]), targets, number + 1)
        found = caching.find_cached(cache, used * step, ((0, -len(cache.rows) * step),), None) // step
        inputs.wait()
        for cached, shard in zip((cache.rows, *cache.state), (rows, *state)):
            cached[found[found < 0]] *= -1
            shard[found[found >= 0].to(shard.device)] *= -1
    caching.write_back(cache, cache.is_dirty.nonzero()[:, 0], targets)
    return {"cached rows": rows, "cached state": state, "counts of uses": cache.uses}


def read_keys(version: ModuleType, inputs: Inputs, like: RowFormat, dtype: torch.dtype, copies: bool) -> Results:
    index, _ = _after_steps(key_index, inputs, like, None)
    pairs = _pairs(inputs)
    pairs[::7, 0] = -1
    out = inputs.eighths(len(pairs), like.width, dtype=dtype)
    return {"places of keys": version.read_keys(out, index, pairs, copies), "rows of keys": out}


def admit(version: ModuleType, inputs: Inputs, like: RowFormat, dtype: torch.dtype | None) -> Results:
    """With state of that ``dtype``, or without any."""
    return _shown(inputs, *_after_steps(version, inputs, like, dtype))


def enter_keys(version: ModuleType, inputs: Inputs) -> Results:
    index, _ = _after_steps(key_index, inputs, RowFormat(1, torch.float32, on_host=False), None)
    index.counts[:2] = 0
    version.enter_keys(new := index._replace(entries=torch.zeros_like(index.entries[1:])), index.entries)
    return _shown(inputs, new, []) | {"free rows": new.free[int(new.counts[2]) :].sort().values}


def _pairs(inputs: Inputs) -> Tensor:
    numbers = torch.arange(2 * _KEYS, device=inputs.device)
    return torch.stack([numbers % 2, (numbers // 2 - 3) << 40], 1)


def _after_steps(
    version: ModuleType, inputs: Inputs, like: RowFormat, dtype: torch.dtype | None
) -> tuple[KeyIndex, list[Tensor]]:
    """Some keys have a row, some wait, and some have left or returned. Each step negates the rows that it has."""
    device, height = inputs.device, 4 * _KEYS
    index = KeyIndex(
        entries=torch.zeros(2 * height, 4, dtype=torch.int64, device=device),
        counts=torch.zeros(3, dtype=torch.int64, device=device),
        free=torch.arange(height, device=device).flip(0),
        clocks=torch.tensor([[1 << 60, 0], [9, 0]], device=device),
        settings=torch.tensor([[0, 1, -(1 << 62), 1], [1, 2, 5, 0]], device=device),
        levels=inputs.eighths(2, key_index.LEVELS, dtype=like.dtype),
        rows=inputs.table(height, like),
    )
    state = [inputs.eighths(height, *shape, dtype=dtype) for shape in ((like.width,), ())] if dtype else []
    fills = inputs.eighths(2, len(state), dtype=dtype or like.dtype)
    for bases, report in ((0, height), 0), ((0, height), 0), ((0, height), 1), ((-1, height), 0), ((0, height), 0):
        pairs = _pairs(inputs)
        pairs[inputs.integers(len(pairs), 4) == 0, 0] = -1
        step = Admission(bases, state, fills, torch.empty_like(index.clocks), inputs.check().record + report)
        places = version.admit(index, pairs, step)
        index.rows[places[places >= 0] % height] *= -1
        index = index._replace(clocks=step.clocks)
    return index, state


def _shown(inputs: Inputs, index: KeyIndex, state: list[Tensor]) -> Results:
    pairs = _pairs(inputs)
    out = index.rows.new_empty(len(pairs), index.rows.shape[1])
    places = key_index.read_keys(out, index, pairs, copies=True)
    of_keys = {f"state {number} of keys": each[places[places < len(each)]] for number, each in enumerate(state)}
    return {"rows of keys": out, "counts of keys": index.counts, "clocks": index.clocks, **of_keys}


def _cache(
    inputs: Inputs, like: RowFormat, columns: int, shape: tuple[int, ...], dtype: torch.dtype, ways: int, step: int
) -> Cache:
    tags, slots = torch.full((_SETS, ways), -1, device=inputs.device), _SETS * ways
    rows, state = (
        inputs.eighths(slots, like.width, dtype=like.dtype),
        inputs.eighths(columns, slots, *shape, dtype=dtype),
    )
    is_dirty, uses = tags.new_zeros(slots, dtype=torch.uint8), tags.new_zeros(8 * _ROWS, dtype=torch.uint8)
    return Cache(tags, rows, state, is_dirty, uses, tags.new_zeros(_SETS, dtype=torch.int32), step)
