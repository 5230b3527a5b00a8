"""`nearest` in one process, beside the matrix product that it cannot do without."""

import argparse
import statistics
import timeit
from functools import partial

import harness
import torch
from torch import Tensor

from lightning_sharedemb import SharedEmbedding

QUERIES, WIDTH, EXCLUDED = 1024, 64, 50


def product(rows: Tensor, queries: Tensor, block_rows: int) -> None:
    """In blocks and into one buffer, which is faster than making the whole result."""
    scores = torch.empty(block_rows, len(queries))
    for block in rows.split(block_rows):
        torch.mm(block, queries.T, out=scores[: len(block)])


def compare(count: int, rounds: int) -> None:
    rows, queries = torch.randn(count, WIDTH), torch.randn(QUERIES, WIDTH)
    table, exclude = SharedEmbedding.from_pretrained(rows), torch.randint(count, (QUERIES, EXCLUDED))
    searches = {
        "cosine": partial(table.nearest, queries),
        "dot": partial(table.nearest, queries, metric="dot"),
        f"dot, {EXCLUDED} excluded": partial(table.nearest, queries, metric="dot", exclude=exclude),
    }
    print(f"{QUERIES:,} queries on {count:,} x {WIDTH}, one thread; {harness.hardware()}")
    for name, search in searches.items():
        seconds, ratios = [], []
        for _ in range(rounds):
            alone = min(timeit.timeit(partial(product, rows, queries, size), number=1) for size in (512, 4096))
            seconds.append(timeit.timeit(search, number=1))
            ratios.append(seconds[-1] / alone)
        print(f"{name}: {harness.spread(seconds)} s, {statistics.median(ratios):.2f}x the product alone")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    compare(arguments.rows, arguments.rounds)
