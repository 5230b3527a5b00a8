"""Every kernel in torch ops, for any device and dtype. The faster versions are tested against these.

`__init__.py` states the contracts. Half-precision data is computed on in float32 and rounded once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels.arguments import (
    LARGEST_SQUARE,
    BagRange,
    Bags,
    Check,
    Formula,
    IdRange,
    Pooling,
    Rates,
    Rounding,
    SplitRows,
    Target,
    Targets,
    Term,
    Unique,
    wide,
)
from lightning_sharedemb.kernels.caching import find_cached, refill  # noqa: F401 - a part of this version
from lightning_sharedemb.kernels.key_index import admit, enter_keys, read_keys  # noqa: F401 - likewise
from lightning_sharedemb.kernels.rounding import mixed, round_rows, saturated, scaled
from lightning_sharedemb.kernels.softmax import add_gradients, summarize  # noqa: F401 - a part of this version

_AVERAGE_BLOCK = 1 << 16  # stays in the cache from the sum to the copies


def locate(ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
    ends, table_rows, start, padding = _columns(ranges, ids.device)
    feature = torch.bucketize(torch.arange(len(ids), device=ids.device) % max(ranges[-1].end, 1), ends, right=True)
    bad = (ids < 0) | (ids >= table_rows[feature])
    _report(check, bad, feature, ids)
    addresses = start[feature] + ids
    return torch.where(ids == padding[feature], ~addresses, addresses).masked_fill_(bad, -1)


def look_up(
    source: Tensor, ids: Tensor, ranges: tuple[IdRange, ...], check: Check, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    addresses = locate(ids, ranges, check)
    out = buffers.empty((addresses.numel(), source.shape[1]), dtype, addresses.device)
    gather_into(out, source, addresses, 1)
    return addresses, out


def bound_bags(addresses: Tensor, offsets: Tensor, ranges: tuple[BagRange, ...], check: Check) -> Tensor:
    bounds = [addresses.new_empty(0, 2)]
    for feature, own in enumerate(ranges):
        if not own.bags:
            continue
        if own.offsets:
            edges = functional.pad(offsets[own.first_offset :][: own.offsets], (0, 1), value=own.ids)
        else:
            edges = torch.arange(own.bags + 1, device=addresses.device) * (own.ids // own.bags)
        starts, stops = edges[: own.bags], edges[1 : own.bags + 1]
        bad = (starts < 0) | (starts > stops) | (stops > own.ids)
        bad[0] |= starts[0] != 0
        _report(check, bad, torch.full_like(starts, feature), starts)
        bounds.append(torch.stack([starts, stops], 1).masked_fill(bad[:, None], 0) + own.first_id)
        end_of_last_bag = bounds[-1][-1, 1]
        addresses[end_of_last_bag : own.first_id + own.ids] = -1
    return torch.cat(bounds)


def unique(addresses: Tensor, owners: int, last: int) -> Unique:
    found, inverse = _unique(addresses)
    owner_of = _rows(found) % owners if found.dim() == 1 else scaled(mixed(found[:, 1]), owners)
    order = owner_of.masked_fill(owner_of == last, owners).argsort(stable=True)
    counts = owner_of.new_zeros(owners).index_add_(0, owner_of, torch.ones_like(owner_of))
    inverse = order.argsort()[inverse]
    return Unique(found[order], torch.where(_is_padding(addresses), ~inverse, inverse), counts)


def gather_into(out: Tensor, source: Tensor, addresses: Tensor, step: int) -> None:
    rows = (_rows(addresses) // step).to(source.device)
    if (out.dtype, out.device) == (source.dtype, source.device):
        torch.index_select(source, 0, rows, out=out)
    else:
        out.copy_(source.index_select(0, rows))


def pool(source: Tensor, addresses: Tensor, bags: Bags, dtype: torch.dtype) -> tuple[Tensor, Pooling]:
    device = addresses.device
    kept = addresses >= 0
    if bags.bounds is None:
        starts = torch.arange(bags.number, device=device) * (len(addresses) // max(bags.number, 1))
    else:
        starts = bags.bounds[:, 0].cummax(0).values  # bags with bad offsets are out of order
    bag_of = torch.bucketize(torch.arange(len(addresses), device=device), starts, right=True) - 1
    kept_before = functional.pad(kept.cumsum(0), (1, 0))
    edges = kept_before[functional.pad(starts, (0, 1), value=len(addresses))]  # of the bags, without the padding
    factors = torch.ones(len(addresses), dtype=wide(dtype), device=device)
    if bags.weights is not None:
        factors *= bags.weights
    if bags.mean:
        factors /= edges.diff().clamp_(min=1)[bag_of]
    if not len(addresses) or not bags.number:
        return addresses.new_zeros(bags.number, source.shape[1], dtype=dtype), Pooling(bag_of, factors)
    rows = addresses[kept]
    if dtype != source.dtype:  # The rows that are read make a table of their own, in the wide type.
        stored, source = source, torch.empty(len(rows), source.shape[1], dtype=wide(dtype), device=device)
        gather_into(source, stored, rows, 1)
        rows = torch.arange(len(rows), device=device)
    out = functional.embedding_bag(
        rows.to(source.device),
        source,
        edges[:-1].to(source.device),
        mode="mean" if bags.mean else "sum",
        per_sample_weights=None if bags.weights is None else bags.weights[kept].to(source.device, source.dtype),
    )
    return out.to(device, dtype), Pooling(bag_of, factors)


def gather_split(out: Tensor, rows: SplitRows, addresses: Tensor, step: int) -> None:
    index, height = _rows(addresses) // step, len(rows.first)
    for part, is_own, start in (rows.first, index < height, 0), (rows.rest, index >= height, height):
        out[is_own] = part.index_select(0, (index[is_own] - start).to(part.device)).to(out)


def pool_split(rows: SplitRows, addresses: Tensor, bags: Bags, dtype: torch.dtype) -> tuple[Tensor, Pooling]:
    gather_split(each := rows.rest.new_empty(len(addresses), rows.rest.shape[1]), rows, addresses, 1)
    return pool(each, torch.arange(len(each), device=each.device).masked_fill_(addresses < 0, -1), bags, dtype)


def sum_rows(out: Tensor, inverse: Tensor, terms: Sequence[Term]) -> None:
    # Padding goes to a spare first row, since selecting the other ids would copy the gradient.
    sums = buffers.empty((len(out) + 1, out.shape[1]), out.dtype, out.device).zero_()
    for term, places in zip(terms, inverse.split([term.ids for term in terms])):
        grad = term.grad.to(out.dtype)
        if term.pooling is not None:
            bags = (term.pooling.bags - term.first_bag).clamp_(0, len(grad) - 1)
            grad = grad[bags] * term.pooling.factors[:, None]
        sums.index_add_(0, (places + 1).clamp_(min=0), grad, alpha=term.scale)
    out.copy_(sums[1:])


def coalesce(addresses: Tensor, terms: Sequence[Term], most: int) -> tuple[Tensor, Tensor]:
    found, inverse = _unique(addresses)
    grad = terms[0].grad
    sums = buffers.empty((len(found), grad.shape[1]), wide(grad.dtype), grad.device)
    sum_rows(sums, inverse.masked_fill_(_is_padding(addresses), -1), terms)
    return found, sums


def squared_norms(addresses: Tensor | None, values: Tensor, firsts: tuple[int, ...]) -> Tensor:
    squares = torch.linalg.vector_norm(values, dim=1, dtype=torch.float64).square()
    if values.dtype == torch.float64:
        squares = torch.where(values.isfinite().all(1), squares.clamp(max=LARGEST_SQUARE), squares)
    if addresses is None:
        return squares.sum()[None]
    after = torch.bucketize(addresses, torch.tensor(firsts, device=values.device), right=True)
    return squares.new_zeros(1 + len(firsts)).index_add_(0, after, squares)[1:]


def check_sums(addresses: Tensor | None, values: Tensor, firsts: tuple[int, ...], check: Check) -> None:
    check_finite(squared_norms(addresses, values, firsts), check)


def check_finite(norms: Tensor, check: Check) -> None:
    places = torch.arange(len(norms), device=norms.device)
    _report(check, ~norms.isfinite(), places, places)


def update(
    formula: Formula,
    addresses: Tensor,
    grad: Tensor,
    targets: Targets,
    record: Tensor,
    rounding: Rounding | None,
    places: Tensor | None,
) -> None:
    if record[0]:
        return
    if places is not None:
        grad = functional.pad(grad, (0, 0, 0, 1))[places]
    addresses, order = addresses.sort()
    edges = torch.tensor([target.pointers[:2] for target, _ in targets], device=order.device)
    for number, (start, stop) in enumerate(torch.searchsorted(addresses, edges).tolist()):
        target, rates = targets[number]
        own = order[start:stop]
        rows = ((addresses[start:stop] - target.first) // target.step).to(target.rows.device)
        weight, *state = _stepped(formula, rows, grad[own].to(rows.device), target, rates)
        if rounding is not None and rounding.overflow is not None:
            weight, has_overflowed = saturated(weight, target.rows.dtype)
            if has_overflowed.any():
                rounding.overflow.copy_(target.first + rows[has_overflowed][0] * target.step)
        if rounding is not None:
            weight = round_rows(weight, _ids(rounding, number, rows, own), rounding.salts[number], target.rows.dtype)
        for column, values in zip((target.rows, *target.state), (weight, *state)):
            column.index_copy_(0, rows, values.to(column.dtype))


def average(vectors: Sequence[Tensor]) -> None:
    for blocks in zip(*(vector.split(_AVERAGE_BLOCK) for vector in vectors)):
        mean = torch.stack(blocks).mean(0)
        for block in blocks:
            block.copy_(mean)


def keep_best(best: Tensor, found: Tensor, scores: Tensor, first: int) -> None:
    k = best.shape[1]
    by_query = scores.T
    queries, rows = (by_query > best[:, -1:]).nonzero(as_tuple=True)
    if not len(rows):
        return
    # Each query that changes gets a line, with its best so far and then its better scores. The lines are sorted.
    changed, lines, counts = queries.unique_consecutive(return_inverse=True, return_counts=True)
    columns = k + torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[lines]
    padding = 0, int(counts.max())
    all_scores = functional.pad(best[changed], padding, value=-torch.inf)
    all_rows = functional.pad(found[changed], padding)
    all_scores[lines, columns] = by_query[queries, rows]
    all_rows[lines, columns] = first + rows
    all_scores, order = all_scores.sort(dim=1, descending=True, stable=True)
    best[changed] = all_scores[:, :k]
    found[changed] = all_rows.gather(1, order[:, :k])


def _ids(rounding: Rounding, target: int, rows: Tensor, places: Tensor) -> Tensor:
    """The ids of a target's `rows`, which have `places` among the addresses."""
    if rounding.keys is not None:
        return rounding.keys[places]
    return rounding.first_ids[target] + rows * rounding.id_step


def _stepped(formula: Formula, rows: Tensor, grad: Tensor, target: Target, rates: Rates) -> list[Tensor]:
    """The new values of the rows and of each state column, in the dtype of `grad`."""
    columns = target.rows, *target.state
    weight, *state = (column.index_select(0, rows).to(grad.dtype) for column in columns)
    g = grad * rates.sign
    if rates.weight_decay:  # An infinite weight times 0 would be NaN.
        g.add_(weight, alpha=rates.weight_decay)
    if formula is Formula.SGD:
        change = g
    elif formula is Formula.ADAGRAD:
        change = g / (state[0].addcmul_(g, g).sqrt() + rates.eps)
    elif formula is Formula.ROWWISE_ADAGRAD:
        change = g / (state[0].add_(g.square().mean(1)).sqrt() + rates.eps)[:, None]
    elif formula in (Formula.MOMENTUM, Formula.NESTEROV):
        buffer = state[0].mul_(rates.rate1).add_(g)
        change = buffer if formula is Formula.MOMENTUM else g.add(buffer, alpha=rates.rate1)
    else:
        state[0].add_(g - state[0], alpha=rates.rate1)
        state[1].add_(g * g - state[1], alpha=rates.rate2)
        if formula is Formula.AMSGRAD:
            state[2] = torch.maximum(state[1], state[2])
        change = state[0] / (state[-1].sqrt() + rates.eps)
    weight.mul_(rates.shrink).add_(change, alpha=-rates.lr)
    return [weight, *state]


def _rows(addresses: Tensor) -> Tensor:
    return torch.maximum(addresses, ~addresses)


def _is_padding(addresses: Tensor) -> Tensor:
    return (addresses if addresses.dim() == 1 else addresses[:, 0]) < 0


def _unique(addresses: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs are numbered by their keys first, since torch is far slower to find unique rows."""
    if addresses.dim() == 1:
        return torch.unique(addresses, return_inverse=True)
    keys, of_key = torch.unique(addresses[:, 1], return_inverse=True)
    found, inverse = torch.unique(addresses[:, 0] * len(keys) + of_key, return_inverse=True)
    return torch.stack([found // max(len(keys), 1), keys[found % max(len(keys), 1)]], 1), inverse


def _columns(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return torch.tensor(rows, device=device).T.contiguous()


def _report(check: Check, bad: Tensor, items: Tensor, values: Tensor) -> None:
    if bad.any() and not check.record[0]:
        check.record[0], check.record[1], check.record[2] = check.number, items[bad][0], values[bad][0]
