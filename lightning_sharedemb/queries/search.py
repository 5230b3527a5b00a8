"""The rows that score highest against some queries. Each shard is searched in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.queries import owners
from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.limit import Renormalized
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.row_map import RowMap

Read = Callable[[slice], Tensor]
"""Gives some of the rows to search, which it numbers in the order of their ids."""

METRICS = ("cosine", "dot")
_QUERIES_AT_ONCE = 1024
_BLOCK_ELEMENTS = 1 << 26
"""A GPU takes longer over so many scores than the host takes to queue the operations on them."""
_CACHED_ELEMENTS = 1 << 18
"""A CPU scores so few at once that they are still in its cache when they are compared."""
_TILE = 16
"""A BLAS rounds the ragged edge of a product in another way, where equal rows would not tie. So both factors are padded
to a multiple of this."""


def check_arguments(queries: Tensor, width: int, count: int, k: int, metric: str) -> None:
    if queries.shape[-1:] != (width,):
        raise ValueError(f"queries has shape {tuple(queries.shape)}. Pass vectors of {width}, or ids.")
    if not 1 <= k <= count:
        raise ValueError(f"k={k} is outside 1 to {count}, the number of rows.")
    if metric not in METRICS:
        raise ValueError(f"metric={metric!r} is unknown. Use 'cosine' or 'dot'.")


def excluded_ids(exclude: Tensor | None, shape: torch.Size) -> Tensor:
    """Check ``exclude`` for queries of ``shape``, and give it a row for each."""
    if exclude is not None:
        exclude = torch.as_tensor(exclude)
    if exclude is None or not exclude.numel():
        return torch.empty(shape.numel(), 0, dtype=torch.int64, device="cpu")
    if exclude.is_floating_point() or exclude.is_complex() or exclude.dtype == torch.bool:
        raise TypeError(f"exclude holds {exclude.dtype}. Pass the ids to leave out as integers, padded with -1.")
    if exclude.dim() == 0 or exclude.shape[:-1] not in (shape, ()):
        raise ValueError(
            f"exclude has shape {tuple(exclude.shape)}. Pass a row of ids for each of the {tuple(shape)} queries,"
            " padded with -1, or one vector for all."
        )
    return exclude.to("cpu", torch.int64).expand(*shape, -1).reshape(shape.numel(), exclude.shape[-1])


def excluded_pairs(exclude: Tensor | None, shape: torch.Size, count: int, k: int) -> Tensor:
    """For a table of ``count`` ids. Each unique row of the result is a query's number and an id."""
    ids = excluded_ids(exclude, shape).sort(dim=1).values
    if not ids.numel():
        return ids.new_empty(0, 2)
    bad = ids[(ids < -1) | (ids >= count)]
    if len(bad):
        raise IndexError(f"exclude holds id {int(bad[0])}, but the table has rows 0 to {count - 1}. Pad with -1.")
    is_new = ids > F.pad(ids[:, :-1], (1, 0), value=-1)
    left = count - int(is_new.sum(1).max())
    if left < k:
        raise _too_few(left, k)
    return torch.stack([is_new.nonzero()[:, 0], ids[is_new]], dim=1)


@torch.no_grad()
def nearest(rows: Table | Tensor, queries: Tensor, k: int, metric: str, excluded: Tensor) -> tuple[Tensor, Tensor]:
    """Scores and ids for this rank's 2-D ``queries``. No other rank has to make the same call."""
    pending = None
    if isinstance(rows, Table) and metric == "dot":  # max_norm changes no cosine
        pending = max_norm.seen_alone(rows)
        if pending is None:
            max_norm.apply_before_use(rows)
    work = partial(_search_shard, k, metric, pending and pending._replace(ids=pending.ids.cpu()))
    like = rows if isinstance(rows, Tensor) else rows.store
    questions = [(prepared(queries, metric, like.dtype, like.device), excluded)] * owners.row_map_of(rows).ranks
    with torch.autocast(like.device.type, enabled=False):
        return merged(owners.ask(rows, work, questions), queries, k)


def prepared(queries: Tensor, metric: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The queries as rows of that ``dtype`` are multiplied with them. One that is not finite becomes zero."""
    queries = queries.to(device, torch.promote_types(dtype, torch.float32))
    queries = queries.masked_fill(~queries.isfinite().all(1, keepdim=True), 0)
    return F.normalize(queries, dim=1) if metric == "cosine" else queries


def merged(answers: Sequence[Message], queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best of the scores and ids that :func:`best_rows` has found in each shard."""
    scores, ids = (torch.cat(parts, dim=1).to(queries.device) for parts in zip(*answers))
    ids, by_id = ids.sort(dim=1)
    scores, by_score = scores.gather(1, by_id).sort(dim=1, descending=True, stable=True)
    scores, ids = scores[:, :k], ids.gather(1, by_score[:, :k])
    if scores.isneginf().any():
        raise _too_few(k - int(scores.isneginf().sum(1).max()), k)
    scores = scores.masked_fill(scores == torch.finfo(scores.dtype).min, -torch.inf)
    return scores.masked_fill(~queries.to(scores.dtype).isfinite().all(1, keepdim=True), torch.nan), ids


def _too_few(left: int, k: int) -> ValueError:
    return ValueError(f"exclude leaves a query only {left} rows, and k={k}. Lower k, or exclude fewer.")


def _search_shard(
    k: int, metric: str, pending: Renormalized | None, shard: Tensor, row_map: RowMap, owner: int, question: Message
) -> Message:
    """From queries and their excluded pairs to scores and ids."""
    queries, excluded = question
    numbers, ids = excluded.cpu().unbind(1)
    left_out = torch.stack([numbers, row_map.rows(ids)], dim=1)[row_map.owners(ids) == owner]

    def read(span: slice) -> Tensor:
        if pending is None:
            return shard[span]
        ids = row_map.ids(owner, torch.arange(span.start, span.stop, device="cpu"))
        return pending.shrunk(shard[span].to(queries.dtype), ids)

    scores, rows = best_rows(read, len(shard), queries, k, metric, left_out)
    return scores, row_map.ids(owner, rows)


def best_rows(read: Read, count: int, queries: Tensor, k: int, metric: str, left_out: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's best scores among ``count`` rows, and those rows. ``left_out`` pairs a query's number with a row.

    A place that no row has taken scores ``-inf``. A row that is not finite gets the lowest finite score.
    """
    scores = queries.new_empty(len(queries), k)
    rows = torch.empty_like(scores, dtype=torch.int64)
    for first in range(0, len(queries), _QUERIES_AT_ONCE):
        some = slice(first, first + _QUERIES_AT_ONCE)
        pairs = left_out[left_out[:, 0] // _QUERIES_AT_ONCE == first // _QUERIES_AT_ONCE]
        pairs[:, 0] -= first
        for checks_rows in (False, True):  # that is slow, and changes no result that is finite
            scores[some], rows[some] = _search(read, count, queries[some], k, metric, pairs, checks_rows)
            if scores[some].isfinite().all():
                break
    return scores, rows


def _search(
    read: Read, count: int, queries: Tensor, k: int, metric: str, left_out: Tensor, checks_rows: bool
) -> tuple[Tensor, Tensor]:
    """One pass over the rows. The scores of each block, by row and query, use the same memory."""
    columns = _padded(queries).T.contiguous()
    width, lanes = columns.shape
    elements = _CACHED_ELEMENTS if queries.is_cpu else _BLOCK_ELEMENTS
    step = _whole_tiles(max(k, elements // max(lanes, width)))
    room = queries.new_empty(min(step, _whole_tiles(count)), lanes)
    best = queries.new_full((lanes, k), -torch.inf)
    found = torch.zeros_like(best, dtype=torch.int64)
    lowest = torch.finfo(queries.dtype).min

    places = (left_out[:, 1] * lanes + left_out[:, 0]).sort().values
    bounds = torch.searchsorted(places, torch.arange(0, count + step, step, device="cpu") * lanes).tolist()
    places = (places % (step * lanes)).to(queries.device)

    blocks = _blocks(read, count, step, queries, metric)
    for number, (block, (low, high)) in enumerate(zip(blocks, pairwise(bounds))):
        if len(block) == len(room):
            scores = torch.mm(block, columns, out=room)
        else:
            scores = torch.mm(_padded(block), columns, out=room[: _whole_tiles(len(block))])[: len(block)]
        if checks_rows:
            scores.nan_to_num_(nan=lowest, posinf=torch.inf, neginf=lowest)
            scores.masked_fill_(~block.isfinite().all(1, keepdim=True), lowest)
        if low < high:
            scores.view(-1).index_fill_(0, places[low:high], -torch.inf)
        kernels.keep_best(best, found, scores, number * step)
    return best[: len(queries)], found[: len(queries)]


def _blocks(read: Read, count: int, step: int, queries: Tensor, metric: str) -> Iterator[Tensor]:
    """Several are converted at once, since each call of torch costs about a tenth of a block's product."""
    length = step * max(1, _CACHED_ELEMENTS // (step * queries.shape[1]))
    for start in range(0, count, length):
        some = read(slice(start, min(start + length, count))).to(queries)
        if metric == "cosine":
            some = some / torch.linalg.vector_norm(some, dim=1, keepdim=True).clamp_min_(1e-12)
        yield from some.split(step)


def _whole_tiles(count: int) -> int:
    return count + -count % _TILE


def _padded(vectors: Tensor) -> Tensor:
    """With vectors of zeros up to a whole tile."""
    return F.pad(vectors, (0, 0, 0, _whole_tiles(len(vectors)) - len(vectors)))
