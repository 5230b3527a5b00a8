"""`keep_best` for a GPU, in torch ops whose shapes do not depend on the scores, so that the host never waits."""

import math

import torch
from torch import Tensor


def keep_best(best: Tensor, found: Tensor, scores: Tensor, first: int) -> None:
    """It reads the scores once, for the peak of each run of rows. The best k lie in the k runs with the best peaks."""
    (queries, k), count = best.shape, len(scores)
    length = max(1, math.isqrt(count // k))
    runs = count // length
    peaks = _ordered(scores[: runs * length].view(runs, length, queries).amax(1).T)
    chosen = peaks.sort(dim=1, descending=True, stable=True).indices[:, :k].sort(dim=1).values
    in_runs = torch.arange(length, device=scores.device).add(chosen[:, :, None], alpha=length).flatten(1)
    left_over = torch.arange(runs * length, count, device=scores.device).expand(queries, -1)
    rows = torch.cat([in_runs, left_over], 1)
    candidates = torch.cat([best, _ordered(scores.T.gather(1, rows))], 1)
    candidates, order = candidates.sort(dim=1, descending=True, stable=True)
    best.copy_(candidates[:, :k])
    torch.gather(torch.cat([found, rows + first], 1), 1, order[:, :k], out=found)


def _ordered(scores: Tensor) -> Tensor:
    """Where a sort puts NaN may depend on its sign."""
    return scores.nan_to_num(nan=torch.inf, posinf=torch.inf, neginf=-torch.inf)
