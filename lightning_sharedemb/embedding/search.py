"""Cosine top-k in bounded memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.points import Point
from lightning_sharedemb.distributed.row_map import RowMap
from lightning_sharedemb.distributed.tensors import gather

_BLOCK_ELEMENTS = 1 << 22


@torch.no_grad()
def nearest(
    control: Control, name: str, rows: Tensor, row_map: RowMap, queries: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Scores and ids for this rank's 2-D ``queries``. Each rank searches its own ``rows`` for all ranks' queries."""
    where = Point.NEAREST.of(f"{name!r} with k={k}")
    dtype = torch.promote_types(rows.dtype, torch.float32)
    asked = gather(control, where, F.normalize(queries.to(rows.device, dtype), dim=1))
    alike = all(torch.equal(other, asked[0]) for other in asked[1:])
    with torch.autocast(rows.device.type, enabled=False):
        scores, local = _search(rows, asked[0] if alike else torch.cat(asked), k)
    start = 0 if alike else sum(len(other) for other in asked[: control.rank])
    scores, ids = (
        torch.cat([part[start : start + len(queries)] for part in gather(control, where, found)], dim=1)
        for found in (scores, row_map.ids(control.rank, local))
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
        best, places = cosines.topk(min(k, len(block)), dim=1)
        scores, order = torch.cat([scores, best], dim=1).topk(min(k, start + len(block)), dim=1)
        found = torch.cat([found, places + start], dim=1).gather(1, order)
    return scores, found
