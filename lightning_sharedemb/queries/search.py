"""The rows that score highest against some queries, found in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.queries import owners
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.limit import Renormalized
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.row_map import RowMap
from lightning_sharedemb.transport.tensors import gather

Read = Callable[[slice], Tensor]
"""Gives some of the rows to search."""

METRICS = ("cosine", "dot")
_QUERIES_AT_ONCE = 1024
_BLOCK_ELEMENTS = 1 << 22
_CACHED_ELEMENTS = 1 << 18
"""A CPU scores so few at once that they are still in its cache when they are compared."""
_TILE = 16
"""A BLAS rounds the ragged edge of a product in another way, where equal rows would not tie. So both factors are padded
to a multiple of this."""
_PATIENCE = 4e-12
"""The seconds that a rank waits for the others, for each multiplication of a search: a fifth of what one takes."""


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


def nearest(source: Table | Tensor, queries: Tensor, k: int, metric: str, excluded: Tensor) -> tuple[Tensor, Tensor]:
    """Scores and ids for this rank's 2-D ``queries``, in a sharded table or in ordinary rows.

    No other rank has to make the same call, but ranks that all do share the work.
    """

    def search_shards(own: Tensor) -> list[Message]:
        if isinstance(source, Tensor):
            return [_search_shard(k, metric, source, RowMap(len(source)), 0, (own, excluded))]
        return _search_table(source, own, k, metric, excluded)

    if isinstance(source, Tensor):
        like = source
        count = len(source)
    else:
        like = torch.empty(0, dtype=source.store.dtype, device=source.store.device)
        count = source.count
    return best(search_shards, lambda: range(count), like, queries, k, metric, excluded)


@torch.no_grad()
def best(
    search_shards: Callable[[Tensor], list[Message]],
    all_ids: Callable[[], range | Tensor],
    like: Tensor,
    queries: Tensor,
    k: int,
    metric: str,
    excluded: Tensor,
) -> tuple[Tensor, Tensor]:
    """Merge each shard's scores and ids. The rows are ``like`` a tensor, and ``all_ids`` gives their ids in order."""
    own = queries.to(like.device, torch.promote_types(like.dtype, torch.float32))
    is_broken = ~own.isfinite().all(1, keepdim=True)
    if metric == "cosine":
        own = F.normalize(own, dim=1)
    own = own.masked_fill(is_broken, 0)
    with torch.autocast(like.device.type, enabled=False):
        answers = search_shards(own)

    scores = torch.cat([answer[0] for answer in answers], dim=1)
    found = torch.cat([answer[1] for answer in answers], dim=1)
    found, by_id = found.sort(dim=1)
    scores, by_score = scores.gather(1, by_id).sort(dim=1, descending=True, stable=True)
    scores = scores[:, :k]
    found = found.gather(1, by_score[:, :k])
    if (scores == -torch.inf).any():
        _fill_empty_places(scores, found, excluded.to(like.device), all_ids())
    return scores.masked_fill(is_broken, torch.nan).to(queries.device), found.to(queries.device)


def _search_table(table: Table, queries: Tensor, k: int, metric: str, excluded: Tensor) -> list[Message]:
    control = table.control
    pending = None
    if metric == "dot":  # max_norm changes no cosine
        pending = max_norm.seen_alone(table)
        if pending is None:
            max_norm.apply_before_use(table)
    if control.size > 1 and control.present == control.everyone and pending is None:
        where = Point.NEAREST.of(f"{table.name!r} with k={k} and metric={metric!r}")
        patience = _PATIENCE * table.count * table.width * max(len(queries), _TILE)
        with control.waiting.lock, control.together():
            if table.group.transport.do_all_come(where, patience):
                return _search_together(table, where, queries, k, metric, excluded)
    work = partial(_search_shard, k, metric, pending=pending and pending._replace(ids=pending.ids.cpu()))
    return owners.ask(table, work, [(queries, excluded)] * control.size)


def _search_together(
    table: Table, where: Where, queries: Tensor, k: int, metric: str, excluded: Tensor
) -> list[Message]:
    """Each rank searches its own rows for all ranks' queries, and only once if they are the same."""
    control = table.control
    asked, pairs = gather(control, where, queries), gather(control, where, excluded)
    if _are_all_equal(asked) and _are_all_equal(pairs):
        asked, pairs = asked[:1], pairs[:1]
    starts = list(accumulate(map(len, asked[:-1]), initial=0))
    renumbered = torch.cat([some + some.new_tensor([start, 0]) for some, start in zip(pairs, starts)])
    question = torch.cat(asked), renumbered
    scores, ids = _search_shard(k, metric, table.rows, table.row_map, control.rank, question)
    scores_by_owner = gather(control, where, scores)
    ids_by_owner = gather(control, where, ids)
    start = starts[control.rank] if len(starts) > 1 else 0
    own = slice(start, start + len(queries))
    return [(scores[own], ids[own]) for scores, ids in zip(scores_by_owner, ids_by_owner)]


def _are_all_equal(tensors: Sequence[Tensor]) -> bool:
    return all(torch.equal(tensor, tensors[0]) for tensor in tensors[1:])


def _search_shard(
    k: int,
    metric: str,
    shard: Tensor,
    row_map: RowMap,
    owner: int,
    question: Message,
    pending: Renormalized | None = None,
) -> Message:
    """From queries and their excluded pairs to scores and ids."""
    queries, excluded = question
    numbers, ids = excluded.cpu().unbind(1)
    left_out = torch.stack([row_map.rows(ids), numbers], dim=1)[row_map.owners(ids) == owner]

    def read(span: slice) -> Tensor:
        rows = shard[span].to(queries.dtype)
        if pending is None:
            return rows
        return pending.shrunk(rows, row_map.ids(owner, torch.arange(span.start, span.start + len(rows), device="cpu")))

    scores, rows = search_rows(shard, read, queries, k, metric, left_out)
    return scores, row_map.ids(owner, rows)


def search_rows(
    rows: Tensor, read: Read, queries: Tensor, k: int, metric: str, left_out: Tensor
) -> tuple[Tensor, Tensor]:
    """Each query's best scores, and their rows. A place that no row has taken scores ``-inf``.

    ``left_out`` has pairs of a row and a query's number. The ``rows`` are numbered as ``read`` gives them.
    """
    scores, found = _search_blocks(rows, read, queries, k, metric, left_out, checks_rows=False)
    if not scores.isposinf().any():
        return scores, found
    # A finite row whose score overflows comes first. Any other comes last, and only now is it worth looking for those.
    return _search_blocks(rows, read, queries, k, metric, left_out, checks_rows=True)


def _search_blocks(
    rows: Tensor, read: Read, queries: Tensor, k: int, metric: str, left_out: Tensor, checks_rows: bool
) -> tuple[Tensor, Tensor]:
    count = len(queries)
    queries = _padded(queries)
    highest = queries.new_full((len(queries), k), -torch.inf)
    found = torch.zeros_like(highest, dtype=torch.int64)
    for first in range(0, len(queries), _QUERIES_AT_ONCE):
        span = slice(first, first + _QUERIES_AT_ONCE)
        some = queries[span]
        their_best, their_found = highest[span], found[span]
        pairs = left_out[(left_out[:, 1] >= first) & (left_out[:, 1] < first + len(some))]
        pairs[:, 1] -= first
        for start, block, scores in _scores(rows, read, some, k, metric, pairs):
            if checks_rows:
                scores.masked_fill_(~block.isfinite().all(1, keepdim=True), -torch.inf)
            kernels.keep_best(their_best, their_found, scores, start)
    return highest[:count], found[:count]


def _scores(
    rows: Tensor, read: Read, queries: Tensor, k: int, metric: str, left_out: Tensor
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each block's first row, its rows, and its scores by row and query. All scores use the same memory."""
    elements = _CACHED_ELEMENTS if rows.is_cpu else _BLOCK_ELEMENTS
    step = _whole_tiles(max(k, elements // max(len(queries), rows.shape[1])))
    left_out = left_out[left_out[:, 0].argsort()]
    starts = torch.arange(0, len(rows) + step, step, device="cpu")
    bounds = torch.searchsorted(left_out[:, 0].contiguous(), starts).tolist()
    places = (left_out[:, 0] % step * len(queries) + left_out[:, 1]).to(rows.device)
    room = queries.new_empty(min(step, _whole_tiles(len(rows))), len(queries))
    columns = queries.T.contiguous()
    blocks = _blocks(rows, read, step, queries.dtype, metric)
    for number, (block, (low, high)) in enumerate(zip(blocks, pairwise(bounds))):
        if len(block) == len(room):
            scores = torch.mm(block, columns, out=room)
        else:
            padded = _padded(block)
            scores = torch.mm(padded, columns, out=room[: len(padded)])[: len(block)]
        if low < high:
            scores.view(-1).index_fill_(0, places[low:high], -torch.inf)
        yield number * step, block, scores


def _blocks(rows: Tensor, read: Read, step: int, dtype: torch.dtype, metric: str) -> Iterator[Tensor]:
    """Several are converted at once, since each call of torch costs about a tenth of a block's product."""
    length = step * max(1, _CACHED_ELEMENTS // (step * rows.shape[1]))
    for start in range(0, len(rows), length):
        some = read(slice(start, start + length)).to(dtype)
        if metric == "cosine":
            some = some / torch.linalg.vector_norm(some, dim=1, keepdim=True).clamp_min_(1e-12)
        yield from some.split(step)


def _whole_tiles(count: int) -> int:
    return count + -count % _TILE


def _padded(vectors: Tensor) -> Tensor:
    """With vectors of zeros up to a whole tile."""
    return F.pad(vectors, (0, 0, 0, _whole_tiles(len(vectors)) - len(vectors)))


def _fill_empty_places(scores: Tensor, found: Tensor, excluded: Tensor, all_ids: range | Tensor) -> None:
    """A query that has any has found every row that scores above ``-inf``. The others follow, by rising id."""
    is_empty = scores == -torch.inf
    for query in is_empty.any(1).nonzero()[:, 0].tolist():
        empty, ids = is_empty[query], found[query]
        taken = torch.cat([ids[~empty], excluded[excluded[:, 0] == query, 1]])
        lowest = torch.as_tensor(all_ids[: len(taken) + len(ids)], device=ids.device)
        others = lowest[~torch.isin(lowest, taken)]
        wanted = int(empty.sum())
        if len(others) < wanted:
            raise _too_few(len(ids) - wanted + len(others), len(ids))
        ids[empty] = others[:wanted]


def _too_few(left: int, k: int) -> ValueError:
    return ValueError(f"exclude leaves a query only {left} rows, and k={k}. Lower k, or exclude fewer.")
