"""The hit rate of a GPU's cache, and the bytes that cross the bus in a step. Neither needs a GPU.

The cache runs on the CPU, and may hold a fifth of a table of width 64 with Adagrad's state. Every batch is new.
"""

import argparse
import math
import statistics

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels.arguments import SplitRows, Target
from lightning_sharedemb.store.budget import Budget
from lightning_sharedemb.store.cache import RowCache

ROWS, WIDTH = 2_000_000, 64
ROW_BYTES = 4 * WIDTH
WORKS = [("Zipf", 1_000_000, 120), ("uniform", 1_000_000, 40), ("Zipf", 57_000, 1200)]
"""The kind of ids, their number and that of the steps, of which the last quarter counts."""


def draw(kind: str, n: int) -> tuple[Tensor, Tensor]:
    """Ids as in `gpu.py`, and the rank of each by frequency."""
    draws = torch.rand(n, dtype=torch.float64)
    ranks = (draws * math.log(ROWS)).exp().long() - 1 if kind == "Zipf" else (draws * ROWS).long()
    return ranks * 7919 % ROWS, ranks


def measure(kind: str, n: int, steps: int) -> None:
    torch.manual_seed(0)
    shard, size = Target(0, torch.zeros(ROWS, WIDTH), (torch.zeros(ROWS, WIDTH),)), 2 * ROWS * ROW_BYTES // 5
    cache = RowCache(shard.rows, 1, Budget(torch.device("cpu"), size), size)
    figures = []
    for _ in range(steps):
        ids, ranks = draw(kind, n)
        unique = kernels.unique(ids, 1)
        addresses = unique.addresses[: int(unique.counts)]
        _, found = cache.find(addresses)
        cache.take_hit_rate()
        source, _ = cache.find(ids)
        hit_rate, missed = cache.take_hit_rate() or 0.0, int((found < ROWS).sum())
        best = float((ranks < len(source.rest)).double().mean()) if isinstance(source, SplitRows) else 0.0
        # A row that misses is read and written with its state, or else it is read and another is written back.
        crossing = (1 - hit_rate) * n * ROW_BYTES + missed * 4 * ROW_BYTES
        figures.append((hit_rate, best, 1 - missed / len(addresses), crossing, (n + 4 * len(addresses)) * ROW_BYTES))
        assert cache.accept({0: shard})
        cache.before_update(addresses)
    hit_rate, best, of_unique, crossing, uncached = map(statistics.mean, zip(*figures[-steps // 4 :]))
    warm = next(step for step, (own, *_) in enumerate(figures) if own > 0.95 * hit_rate)
    print(
        f"{n:>9,} {kind:<8}{hit_rate:7.1%} of ids hit ({best:.1%} at best), {of_unique:.1%} of unique rows."
        f" {crossing / 1e6:.1f} MB cross the bus, and {uncached / 1e6:.1f} with no cache. Warm after {warm} steps."
    )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for work in WORKS:
        measure(*work)
