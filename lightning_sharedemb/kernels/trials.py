"""A trial for each kernel. Its settings are what the kernel is compiled for, so it tries the code that will run.

The exception is a batch's own buffer that does not start on a multiple of 16 bytes, which is read in narrower parts.
"""

from types import ModuleType

import torch
from torch import Tensor

from lightning_sharedemb.kernels.arguments import (
    BagRange,
    Bags,
    Formula,
    IdRange,
    Pooling,
    Rates,
    Rounding,
    SplitRows,
    Target,
    Term,
)
from lightning_sharedemb.kernels.softmax import LogitGradient, Samples
from lightning_sharedemb.kernels.trial import Inputs, Results, RowFormat, TrialResult

_IDS = 300
"""More than one program takes."""
_ROWS = 24
_BAG = 5
_COLUMNS = {Formula.SGD: 0, Formula.ADAM: 2, Formula.AMSGRAD: 3}
"""Of state, where that is not one."""
_SAMPLES = 150
_SCORED_ROWS = 600


def look_up(version: ModuleType, inputs: Inputs, features: int, like: RowFormat | None, dtype: torch.dtype) -> Results:
    """Without rows, it is `locate`."""
    ranges = tuple(IdRange(end=2 * n + 2, table_rows=3, start=3 * n, padding=n % 3 - 1) for n in range(features))
    ids, check = inputs.integers(max(_IDS, 2 * features), 3), inputs.check()
    ids[-2] = 3
    if like is None:
        return {"addresses": version.locate(ids, ranges, check), "reports of a bad id": check.record}
    addresses, rows = version.look_up(inputs.table(3 * features, like), ids, ranges, check, dtype)
    return {"addresses": addresses, "rows": rows, "reports of a bad id": check.record}


def bound_bags(version: ModuleType, inputs: Inputs, features: int) -> Results:
    ranges = tuple(BagRange(3 * n, 3, 6 * n, 6, first_offset=0, offsets=(4, 0, 3)[n % 3]) for n in range(features))
    addresses, offsets = inputs.integers(6 * features, _ROWS), torch.tensor([0, 2, 2, 5], device=inputs.device)
    return {"bounds": version.bound_bags(addresses, offsets, ranges, inputs.check()), "ids in no bag": addresses}


def unique(version: ModuleType, inputs: Inputs, owners: int, last: int, dimensions: int) -> Results:
    """With two ``dimensions``, of pairs."""
    found, inverse, counts = version.unique(_in_dimensions(_addresses(inputs, _IDS), dimensions), owners, last)
    places = torch.maximum(inverse, ~inverse)
    return {
        "counts": counts,
        "unique addresses": found[places],
        "marks of padding": inverse < 0,
        "owners": torch.bucketize(places, torch.cat([counts[:last], counts[last + 1 :]]).cumsum(0), right=True),
    }


def gather(
    version: ModuleType, inputs: Inputs, like: RowFormat, dtype: torch.dtype, step: int, is_split: bool
) -> Results:
    out = inputs.eighths(_IDS, like.width, dtype=dtype)
    if is_split:
        version.gather_split(out, _split_table(inputs, like), _addresses(inputs, _IDS) * step, step)
    else:
        version.gather_into(out, inputs.table(_ROWS, like), _addresses(inputs, _IDS), step)
    return {"fetched rows": out}


def pool(
    version: ModuleType,
    inputs: Inputs,
    like: RowFormat,
    dtype: torch.dtype,
    is_ragged: bool,
    is_weighted: bool,
    mean: bool,
    is_split: bool,
) -> Results:
    addresses, edges = _addresses(inputs, 100), torch.tensor([0, 0, 1, 9, 100], device=inputs.device)
    bounds = torch.stack([edges[:-1], edges[1:]], 1) if is_ragged else None
    bags = Bags(len(edges) - 1, bounds, inputs.eighths(100, dtype=dtype) if is_weighted else None, mean)
    if is_split:
        out, pooling = version.pool_split(_split_table(inputs, like), addresses, bags, dtype)
    else:
        out, pooling = version.pool(inputs.table(_ROWS, like), addresses, bags, dtype)
    return {"bags": out, "bags of the ids": pooling.bags[addresses >= 0], "factors": pooling.factors[addresses >= 0]}


def sums(
    version: ModuleType, inputs: Inputs, width: int, dtype: torch.dtype, count: int, dimensions: int | None
) -> Results:
    """Of ``count`` terms, with and without bags. Then of slices of them, whose rows are not aligned.

    It coalesces addresses of so many ``dimensions``, and without those it is `sum_rows`.
    """
    n = _BAG * max(1, _IDS // _BAG // count)
    addresses, results = _addresses(inputs, n * count), Results()
    for shift in (0, 1):
        terms = []
        for number in range(count):
            pooling = Pooling(2 + inputs.integers(n, _BAG), inputs.eighths(n)) if (number + shift) % 2 else None
            terms.append(Term(n, inputs.eighths(n, shift + width, dtype=dtype)[:, shift:], 0.5, pooling, first_bag=2))
        by_row = inputs.eighths(_ROWS, width)
        if dimensions:
            found, values = version.coalesce(_in_dimensions(addresses, dimensions), terms, _ROWS)
            found = (
                found if dimensions == 1 else torch.where(found[:, 0] < 0, -1, found[:, 0] + 3 * (-found[:, 1] >> 40))
            )
            results[f"unique addresses {shift}"] = found[found >= 0].sort().values
            by_row[found[found >= 0]] = values[found >= 0]
        else:
            version.sum_rows(by_row, addresses, terms)
        results[f"sums {shift}"] = by_row[addresses[addresses >= 0]]
    return results


def norms(
    version: ModuleType, inputs: Inputs, width: int, dtype: torch.dtype, tables: int, has_holes: bool, checks: bool
) -> Results:
    values, firsts = inputs.eighths(_IDS, width, dtype=dtype), tuple(range(0, 2 * tables, 2))
    addresses = inputs.integers(_IDS, 2 * tables + 1) - 1 if has_holes else None
    if addresses is not None:
        addresses[-1] = 2 * tables - 1
        values[addresses < 0] = torch.nan
    if not checks:
        return {"norms": version.squared_norms(addresses, values, firsts)}
    version.check_sums(addresses, values, firsts, clean := inputs.check())
    values[-1, -1:] = torch.inf
    version.check_sums(addresses, values, firsts, spoiled := inputs.check())
    return {"reports of sums that are not finite": torch.cat([clean.record, spoiled.record])}


def check_finite(version: ModuleType, inputs: Inputs) -> Results:
    values, check = inputs.eighths(_IDS, dtype=torch.float64), inputs.check()
    values[-2] = torch.nan
    version.check_finite(values, check)
    return {"reports of norms that are not finite": check.record}


def update(
    version: ModuleType,
    inputs: Inputs,
    formula: Formula,
    like: RowFormat,
    tables: int,
    step: int,
    pitch: int,
    is_aligned: bool,
    has_one_rate: bool,
    has_places: bool,
    rounds: tuple[bool, bool] | None,
) -> Results:
    """Shards have rows ``pitch`` numbers apart. ``rounds`` says whether a rounding has keys, and an overflow."""
    height, width = 8 * max(1, 16 // tables), like.width
    memory = inputs.stored(inputs.eighths(tables * height * max(pitch, width) + 1, dtype=like.dtype), like.on_host)
    rows = (memory[:-1] if is_aligned else memory[1:]).view(tables * height, -1)
    shape = _COLUMNS.get(formula, 1), tables, height, *(() if formula is Formula.ROWWISE_ADAGRAD else (width,))
    state = inputs.stored(inputs.eighths(*shape, dtype=torch.float32 if rounds else like.dtype) + 2, like.on_host)
    targets = []
    for number, shard in enumerate(rows[:, :width].split(height)):
        rates = Rates(0.3 if has_one_rate else 1 / (2 + number), 0.1, -1, 0.2, 0.4, 0.7, 0.9)
        rates = rates if formula in (Formula.ADAM, Formula.AMSGRAD) else rates._replace(shrink=1)
        targets.append((Target(number * height * step, shard, tuple(state[:, number]), step), rates))
    n = tables * height - 1
    addresses = (torch.arange(n, device=inputs.device).flip(0) - 1) * step  # with a hole, and two rows left out
    places = inputs.integers(n, n + 1) - 1 if has_places else None
    rounding = None
    if rounds:
        keys, overflow = (
            addresses * -(2**40) if rounds[0] else None,
            addresses.new_full((1,), -1) if rounds[1] else None,
        )
        rounding = Rounding(tuple(range(-(2**62), tables - 2**62)), (2**33,) * tables, step + 2, keys, overflow)
    version.update(formula, addresses, inputs.eighths(n, width), targets, inputs.check().record, rounding, places)
    return {"updated rows": TrialResult(rows[:, :width], is_rounded=bool(rounds)), "columns of state": state}


def summarize(
    version: ModuleType, inputs: Inputs, width: int, dtype: torch.dtype, has_bias: bool, with_rows: bool
) -> Results:
    rows, samples = _scored(inputs, width, dtype, has_bias)
    summary = version.summarize(rows, samples, with_rows)
    return {name: _of_products(values, dtype) for name, values in zip(summary._fields, summary)}


def add_gradients(
    version: ModuleType,
    inputs: Inputs,
    width: int,
    dtype: torch.dtype,
    has_bias: bool,
    with_rows: bool,
    with_bias: bool,
    smooths: bool,
) -> Results:
    """Then with logits so large that a row gets no gradient unless both passes round them alike."""
    results = Results()
    rows, samples = _scored(inputs, width, dtype, has_bias)
    for size in (1, 1e9) if dtype == torch.float32 else (1,):
        if size > 1:  # All rows are one, so that no two nearly tie. The factor leaves no product exact.
            rows, samples = (
                rows[:1] * 0.7,
                Samples(inputs.eighths(_SAMPLES, width) * size / 3, samples.targets * 0 - 1, samples.bias[:1]),
            )
        top = version.summarize(rows, samples, with_rows=True).top
        logit_gradient = LogitGradient(
            top, inputs.eighths(_SAMPLES), inputs.eighths(_SAMPLES), inputs.eighths(_SAMPLES * smooths) / 8
        )
        of_rows, of_bias = inputs.eighths(len(rows), width), inputs.eighths(len(rows))
        version.add_gradients(
            rows, samples, logit_gradient, of_rows if with_rows else None, of_bias if with_bias else None
        )
        results[f"gradients of rows at {size}"] = _of_products(of_rows, dtype)
        results[f"gradients of the bias at {size}"] = _of_products(of_bias, dtype)
    return results


def _addresses(inputs: Inputs, n: int) -> Tensor:
    """The row 3 is padding."""
    addresses = inputs.integers(n, _ROWS)
    return addresses.masked_fill_(addresses == 3, ~3)


def _split_table(inputs: Inputs, like: RowFormat) -> SplitRows:
    return SplitRows(inputs.table(_ROWS // 2, like), inputs.table(_ROWS // 2, like._replace(on_host=False)))


def _in_dimensions(addresses: Tensor, dimensions: int) -> Tensor:
    """As pairs, three tables have the same keys."""
    if dimensions == 1:
        return addresses
    return torch.stack([torch.where(addresses < 0, -1, addresses % 3), -(addresses // 3 << 40)], 1)


def _scored(inputs: Inputs, width: int, dtype: torch.dtype, has_bias: bool) -> tuple[Tensor, Samples]:
    """A sample has three entries, so a logit's partial sums are exact even where cuBLAS rounds them to bfloat16."""
    hidden = torch.zeros(_SAMPLES, width, dtype=dtype, device=inputs.device)
    for _ in range(3):
        hidden.scatter_(1, inputs.integers(_SAMPLES, width)[:, None], inputs.eighths(_SAMPLES, 1, dtype=dtype))
    bias = inputs.eighths(_SCORED_ROWS if has_bias else 0, dtype=dtype)
    targets = (inputs.integers(_SAMPLES, 2 * _SCORED_ROWS) - _SCORED_ROWS).clamp_(min=-1)
    return inputs.eighths(_SCORED_ROWS, width, dtype=dtype), Samples(hidden, targets, bias)


def _of_products(values: Tensor, dtype: torch.dtype) -> TrialResult:
    """Users may let torch multiply float32 with the digits of float16."""
    return TrialResult(values, tolerance=2e-2 if dtype == torch.bfloat16 else 4e-3)
