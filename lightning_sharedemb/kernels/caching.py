"""A cache of rows on the device, in torch ops. `__init__.py` states the contracts.

The cache is set-associative: a hash of an address picks a *set*, and the row may be in any of that set's few *slots*.
So it needs no memory for each row of the table, and a search reads one line of memory.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.kernels.arguments import Target
from lightning_sharedemb.kernels.rounding import ID_STRIDE, scaled, signed

MOST_USES = 255


class Cache(NamedTuple):
    """Copies of some rows of a shard and of their state. While a row is here, that in the shard is out of date."""

    tags: Tensor
    """By set, the address that each of its slots holds, or -1."""
    rows: Tensor
    state: Tensor
    """By column and slot."""
    is_dirty: Tensor
    """For each slot, whether it may differ from the shard, as uint8."""
    uses: Tensor
    """In how many recent updates a row has been, as uint8. If there are more rows than counts, they share those."""
    locks: Tensor
    """For each set, the number of the last refill that has changed it, as int32."""
    step: int
    """From the address of one row of the shard to that of the next."""


def find_cached(cache: Cache, addresses: Tensor, bases: tuple[tuple[int, int], ...], hits: Tensor | None) -> Tensor:
    rows = torch.maximum(addresses, ~addresses)
    sets = _sets(cache, rows)
    is_cached, way = (cache.tags[sets] == rows[:, None]).max(1)
    slots = sets * cache.tags.shape[1] + way
    firsts, starts = torch.tensor(bases, device=addresses.device).T.contiguous()
    found = starts[torch.bucketize(rows, firsts, right=True) - 1] + slots * cache.step
    if hits is None:
        is_cached &= addresses >= 0
        cache.is_dirty[slots[is_cached]] = 1
    else:
        hits += is_cached.sum()
    return torch.where(is_cached, torch.where(addresses < 0, ~found, found), addresses)


def refill(cache: Cache, addresses: Tensor, targets: Sequence[Target], number: int) -> None:
    addresses = torch.cat([addresses[is_own] for _, is_own in _by_target(addresses, targets)])
    counters, sets = addresses // cache.step % len(cache.uses), _sets(cache, addresses)
    cache.uses[counters] = uses = cache.uses[counters].clamp(max=MOST_USES - 1) + 1
    tags = cache.tags[sets]
    least, way = cache.uses[tags // cache.step % len(cache.uses)].masked_fill(tags < 0, 0).min(1)
    candidates = ((tags != addresses[:, None]).all(1) & (uses > least)).nonzero()[:, 0]
    chosen = sets.new_full((len(cache.tags),), -1).scatter_reduce_(0, sets[candidates], candidates, "amax")
    chosen = chosen[chosen >= 0]
    addresses, slots = addresses[chosen], sets[chosen] * cache.tags.shape[1] + way[chosen]
    write_back(cache, slots[cache.is_dirty[slots] > 0], targets)
    cache.tags.view(-1)[slots] = addresses
    for cached, places, shard, rows in _copies(cache, slots, targets):
        cached.index_copy_(0, places, shard.index_select(0, rows).to(cached.device))


def write_back(cache: Cache, slots: Tensor, targets: Sequence[Target]) -> None:
    """Copy some slots to the shards, which makes them clean. It waits for the device, and has no other version."""
    for cached, places, shard, rows in _copies(cache, slots, targets):
        shard.index_copy_(0, rows, cached.index_select(0, places).to(shard.device))
    cache.is_dirty[slots] = 0


def _sets(cache: Cache, addresses: Tensor) -> Tensor:
    return scaled(addresses * signed(ID_STRIDE), len(cache.tags))


def _by_target(addresses: Tensor, targets: Sequence[Target]) -> Iterator[tuple[Target, Tensor]]:
    for target in targets:
        yield target, (addresses >= target.first) & (addresses < target.pointers[1])


def _copies(cache: Cache, slots: Tensor, targets: Sequence[Target]) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """For the rows and each column of each target: the cache's tensor and its slots, and the shard's and its rows."""
    tags = cache.tags.view(-1)[slots]
    for target, is_own in _by_target(tags, targets):
        places, rows = slots[is_own], ((tags[is_own] - target.first) // cache.step).to(target.rows.device)
        for cached, shard in zip((cache.rows, *cache.state), (target.rows, *target.state)):
            yield cached, places, shard, rows
