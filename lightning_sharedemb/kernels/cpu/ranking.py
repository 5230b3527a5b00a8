"""The kernel that keeps each query's highest scores."""

import numpy as np
from torch import Tensor

from lightning_sharedemb.kernels.cpu.jit import Memory, Pointer, Real, integers, jit, pointer
from lightning_sharedemb.kernels.cpu.launch import launch

_SPAN = 256
"""The queries whose scores are compared at once. Few such spans hold one that is better."""


def keep_best(best: Tensor, found: Tensor, scores: Tensor, first: int) -> None:
    launch(_keep_best, scores.numel(), (best, scores), (found,), len(scores), *best.shape, first)


@jit
def _keep_best(
    part: int,
    parts: int,
    zero: Real,
    best_at: Memory,
    scores_at: Memory,
    found_at: Memory,
    rows: int,
    queries: int,
    k: int,
    first: int,
) -> None:
    best, scores, found = pointer(best_at, zero), pointer(scores_at, zero), integers(found_at)
    stop = queries * (part + 1) // parts
    bars = np.full(_SPAN, zero)
    for low in range(queries * part // parts, stop, _SPAN):
        span = min(_SPAN, stop - low)
        for i in range(span):
            bars[i] = best[(low + i + 1) * k - 1]
        for row in range(rows):
            start, better = row * queries + low, np.int32(0)
            for i in range(span):
                better = np.int32(better + (scores[start + i] > bars[i]))
            for i in range(span if better else 0):
                if bars[i] < scores[start + i]:
                    _insert(best, found, (low + i) * k, k, scores[start + i], first + row)
                    bars[i] = best[(low + i + 1) * k - 1]


@jit
def _insert(best: Pointer, found: Pointer, start: int, k: int, score: Real, row: int) -> None:
    place = start + k - 1
    while place > start and best[place - 1] < score:
        best[place], found[place] = best[place - 1], found[place - 1]
        place -= 1
    best[place], found[place] = score, row
