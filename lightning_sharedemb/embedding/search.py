"""Cosine top-k in bounded memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharedemb.distributed.tensors import gather
from lightning_sharedemb.distributed.world import World

_BLOCK_ELEMENTS = 1 << 22


@torch.no_grad()
def nearest(world: World, tag: str, rows: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Scores and ids for this rank's 2-D ``queries``. Each rank searches its own ``rows`` for all ranks' queries."""
    dtype = torch.promote_types(rows.dtype, torch.float32)
    asked = gather(world, f"{tag} with k={k}", F.normalize(queries.to(rows.device, dtype), dim=1))
    alike = all(torch.equal(other, asked[0]) for other in asked[1:])
    with torch.autocast(rows.device.type, enabled=False):
        scores, local = _search(rows, asked[0] if alike else torch.cat(asked), k)
    start = 0 if alike else sum(len(other) for other in asked[: world.rank])
    scores, ids = (
        torch.cat([part[start : start + len(queries)] for part in gather(world, tag, found)], dim=1)
        for found in (scores, local * world.size + world.rank)
    )
    scores, order = scores.topk(k, dim=1)
    return scores.to(queries.device), ids.gather(1, order).to(queries.device)


def _search(rows: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    scores = queries.new_empty(len(queries), 0)
    found = torch.empty_like(scores, dtype=torch.int64)
    step = max(k, _BLOCK_ELEMENTS // max(len(queries), rows.shape[1]))
    for start in range(0, len(rows), step):
        block = rows[start : start + step].to(queries.dtype)
        cosines = (queries @ block.T).div_(torch.linalg.vector_norm(block, dim=1).clamp_min_(1e-12))
        best, where = cosines.topk(min(k, len(block)), dim=1)
        scores, order = torch.cat([scores, best], dim=1).topk(min(k, start + len(block)), dim=1)
        found = torch.cat([found, where + start], dim=1).gather(1, order)
    return scores, found
