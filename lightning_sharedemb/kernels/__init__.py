"""The embedding's inner loops and their contracts: tensors in, tensors out, with no autograd.

Each kernel has a reference in torch ops and a numba version for the CPU, and those of a GPU's step have one in Triton.
`dispatch` picks the version, and `arguments` describes what they take.

Ids, addresses and offsets are 1-D contiguous int64 tensors, and a kernel runs on their device. Rows and their state are
contiguous unless a `Target` says otherwise, and lie on that device or in host memory. No argument requires grad, and
any may be empty. Addresses are trusted: the compiled kernels check no bounds, so get them from `locate`.

Rows may be stored in bfloat16 or float16 while all else has a wider `dtype`. `rounding` defines how they are rounded.

No kernel returns a Python number, and the Triton versions never make the host wait for the device.
"""

import functools
import importlib
import itertools
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels import ranking, reference
from lightning_sharedemb.kernels.arguments import (
    BagRange,
    Bags,
    Check,
    Formula,
    IdRange,
    Pooling,
    Reader,
    Rounding,
    SplitRows,
    Target,
    Targets,
    Term,
    Unique,
)
from lightning_sharedemb.kernels.caching import Cache
from lightning_sharedemb.kernels.dispatch import backend
from lightning_sharedemb.kernels.key_index import Admission, KeyIndex
from lightning_sharedemb.kernels.rounding import STORAGE_DTYPES
from lightning_sharedemb.kernels.softmax import LogitGradient, Samples, Summary

_MOST_BY_INSERTION = 1024
_BLOCK_ON_CPU = 1 << 23
_BLOCK_ON_GPU = 1 << 26
"""How many numbers one launch of a step on every row covers."""


@functools.cache
def on_keys() -> ModuleType:
    """The kernels of keyed tables in host memory, which state their own contracts. They exist only for numba."""
    return importlib.import_module("lightning_sharedemb.kernels.cpu.keys")


def locate(ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
    """Each id's address, which is `start + id`.

    An id outside its table is reported with its feature, and gets the address -1.
    """
    return backend(ids).locate(ids, ranges, check)


def look_up(
    source: Tensor, ids: Tensor, ranges: tuple[IdRange, ...], check: Check, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The addresses from `locate`, and the rows that `gather` gives for them."""
    return reader(source, ranges, dtype or source.dtype, ids.device)(ids, check)


def reader(source: Tensor, ranges: tuple[IdRange, ...], dtype: torch.dtype, device: torch.device) -> Reader:
    """`look_up` as a function of the ids, which are on `device`, and the check. It serves while `source` stays put."""
    version = _copying_backend(torch.empty(0, dtype=torch.int64, device=device), source, dtype)
    if hasattr(version, "BoundReader"):
        return version.BoundReader(source, ranges, dtype)
    return lambda ids, check: version.look_up(source, ids, ranges, check, dtype)


def bound_bags(addresses: Tensor, offsets: Tensor, ranges: tuple[BagRange, ...], check: Check) -> Tensor:
    """Each bag's first position and its end, from offsets that count within each feature.

    Addresses past a feature's last bag become -1. A bag with bad offsets is reported with its feature, and is empty.
    """
    return backend(addresses).bound_bags(addresses, offsets, ranges, check)


def unique(addresses: Tensor, owners: int, last: int = 0) -> Unique:
    """The unique addresses or pairs, grouped by owner. A row as padding counts apart from the same row as itself.

    The owners follow each other in rising order, but `last` comes at the end.
    """
    return backend(addresses).unique(addresses, owners, last)


def gather(source: Tensor | SplitRows, addresses: Tensor, step: int = 1, dtype: torch.dtype | None = None) -> Tensor:
    """What `gather_into` gives, as a fresh tensor that is not a view. It has `dtype`, by default that of `source`."""
    like = source if isinstance(source, Tensor) else source.first
    out = buffers.empty((addresses.numel(), like.shape[1]), dtype or like.dtype, addresses.device)
    gather_into(out, source, addresses, step)
    return out


def gather_into(out: Tensor, source: Tensor | SplitRows, addresses: Tensor, step: int = 1) -> None:
    """The row of an address is `source[address // step]`. Only the rows that are read are converted."""
    if isinstance(source, SplitRows):
        backend(addresses, source.first, out.dtype).gather_split(out, source, addresses, step)
    else:
        _copying_backend(addresses, source, out.dtype).gather_into(out, source, addresses, step)


def pool(
    source: Tensor | SplitRows, addresses: Tensor, bags: Bags, dtype: torch.dtype | None = None
) -> tuple[Tensor, Pooling]:
    """The weighted sum or the mean of each bag's rows, as a fresh tensor that is not a view. An empty bag gives zeros.

    The result and the contiguous weights have `dtype`, by default that of `source`. Sums and pooling are as for a table
    of that dtype.
    """
    if isinstance(source, SplitRows):
        dtype = dtype or source.first.dtype
        return backend(addresses, source.first, dtype).pool_split(source, addresses, bags, dtype)
    dtype = dtype or source.dtype
    return backend(addresses, source, dtype).pool(source, addresses, bags, dtype)


def sum_rows(out: Tensor, inverse: Tensor, terms: Sequence[Term]) -> None:
    """Overwrite `out[k]` with the sum of the gradients of all ids whose `inverse` is `k`. Other rows are undefined.

    This is the backward of `gather` and `pool`. The terms cover `inverse` in order, have one dtype, and may have any
    strides. `out` is float32 if they have half precision, and else has their dtype.
    """
    backend(inverse, terms[0].grad).sum_rows(out, inverse, terms)


def coalesce(addresses: Tensor, terms: Sequence[Term], rows: int | None = None) -> tuple[Tensor, Tensor]:
    """The unique addresses or pairs and their `sum_rows`, in fresh memory. They refer to at most so many `rows`.

    Entries with a negative address are holes, whose sums are undefined. They spare the host a wait for a GPU's count.
    """
    most = len(addresses) if rows is None else min(rows, len(addresses))
    return backend(addresses, terms[0].grad).coalesce(addresses, terms, most)


def squared_norms(addresses: Tensor | None, values: Tensor, firsts: tuple[int, ...] = (0,)) -> Tensor:
    """For tables that start at the rising addresses `firsts`, the sum of squares of their contiguous `values`.

    Without addresses, all rows are the first table's. A sum is float64, and is finite exactly when its values are.
    """
    return backend(values, values).squared_norms(addresses, values, firsts)


def check_finite(norms: Tensor, check: Check) -> None:
    """Report the position of a norm that is not finite."""
    backend(check.record).check_finite(norms, check)


def check_sums(addresses: Tensor | None, values: Tensor, firsts: tuple[int, ...], check: Check) -> None:
    """`check_finite` of the `squared_norms`, for when nothing else needs those. On a GPU that is one launch."""
    backend(values, values).check_sums(addresses, values, firsts, check)


def update(
    formula: Formula,
    addresses: Tensor,
    grad: Tensor,
    targets: Targets,
    record: Tensor,
    rounding: Rounding | None = None,
    places: Tensor | None = None,
) -> None:
    """Step the rows at unique `addresses` in place, unless `record` holds a report.

    The state of the targets has the dtype of their rows. Addresses outside them are passed over, and no other owner's
    may lie within them. `grad` is contiguous, and has the dtype that `sum_rows` gives for such rows. It has a row for
    each address, unless `places` gives each one's row in it, or -1 for a gradient of zero.

    With `rounding`, the rows are bfloat16 or float16, and the state has one dtype of its own for all targets. The step
    is computed in the dtype of `grad`, and each new row is stored as `rounding.round_rows` gives it.
    """
    first, _ = targets[0]
    if rounding is None:
        version = backend(addresses, first.rows)
    elif all(column.dtype == grad.dtype for column in first.state):
        version = backend(addresses, first.rows, grad.dtype)
    else:
        version = reference
    version.update(formula, addresses, grad, targets, record, rounding, places)


def update_every_row(
    formula: Formula, addresses: Tensor, grad: Tensor, targets: Targets, record: Tensor, rounding: Rounding | None
) -> None:
    """As `update`, but all other rows of the targets step too, with a gradient of zero that is never built."""
    (first, _), (last, _) = targets[0], targets[-1]
    device, step, end = addresses.device, first.step, last.pointers[1]
    size = max(1, (_BLOCK_ON_CPU if addresses.is_cpu else _BLOCK_ON_GPU) // grad.shape[1])
    numbers = torch.arange(len(addresses), device=device)
    rows = (addresses - first.first) // step  # which is negative for a hole
    for top, start in zip(itertools.count(0, size), range(first.first, end, size * step)):
        block = torch.arange(start, min(start + size * step, end), step, device=device)
        places = block.new_full((len(block) + 2,), -1)  # Its two ends take the addresses of other blocks.
        places[(rows - (top - 1)).clamp_(0, len(block) + 1)] = numbers
        update(formula, block, grad, targets, record, rounding, places[1:-1])


def find_cached(cache: Cache, addresses: Tensor, bases: tuple[tuple[int, int], ...], hits: Tensor | None) -> Tensor:
    """The addresses, with `base + slot * step` in place of each that is cached. Padding stays padding.

    `bases` has rising first addresses, each with the base of those from there on. A lookup passes `hits`, one integer
    that counts the cached ones. Without it they are about to be updated, so their slots become dirty.
    """
    return backend(addresses).find_cached(cache, addresses, bases, hits)


def refill(cache: Cache, addresses: Tensor, targets: Sequence[Target], number: int) -> None:
    """Count a use of the unique `addresses` that are within the rising `targets`, and cache some of them.

    In each set, any one address that has had more uses than the least used slot takes its place, and that slot is
    written back if it is dirty. So the targets must hold all that is cached. `number` differs from call to call.
    """
    backend(addresses, targets[0].rows).refill(cache, addresses, targets, number)


def read_keys(out: Tensor, index: KeyIndex, pairs: Tensor, copies: bool) -> Tensor:
    """Write to `out` the first value of each key that has no row. If it `copies`, also the rows, and zeros for padding.

    Returns where each key's values are in the index's rows followed by `out`, or -1 for padding.
    """
    return backend(pairs, index.rows, out.dtype).read_keys(out, index, pairs, copies)


def admit(index: KeyIndex, pairs: Tensor, step: Admission) -> Tensor:
    """Count a gradient for unique `pairs`, and give a row to those that have waited for `admit_after` steps.

    Returns each one's `base + row`, or -1. The index has room for all. While the record holds a report, no table steps.
    """
    return backend(pairs).admit(index, pairs, step)


def enter_keys(index: KeyIndex, entries: Tensor) -> None:
    """Add the entries that are neither vacant nor evicted, whose keys it lacks. Evicted ones free their rows."""
    backend(entries).enter_keys(index, entries)


def average(vectors: Sequence[Tensor]) -> None:
    """Replace each of some contiguous CPU vectors, of one length and dtype, by their mean."""
    backend(vectors[0]).average(vectors)


def summarize(rows: Tensor, samples: Samples, with_rows: bool) -> Summary:
    """What a softmax needs of the `rows`, which may have any device, dtype and strides.

    `with_rows` adds what the gradient of `hidden` needs, which spares backward a pass over the rows.
    """
    return backend(samples.targets, samples.hidden).summarize(rows, samples, with_rows)


def add_gradients(
    rows: Tensor, samples: Samples, logit_gradient: LogitGradient, of_rows: Tensor | None, of_bias: Tensor | None
) -> None:
    """Add a softmax's gradients of the rows and of the bias to `of_rows` and `of_bias`, where those are given.

    `of_bias` is float32 or wider. `of_rows` may also have the dtype and the device of the rows.
    """
    backend(samples.targets, samples.hidden).add_gradients(rows, samples, logit_gradient, of_rows, of_bias)


def keep_best(best: Tensor, found: Tensor, scores: Tensor, first: int) -> None:
    """Merge the `scores`, of the rows from `first` on by queries, into each query's falling `best` and `found`.

    All are contiguous. Of equal scores the earlier stays ahead. NaN is passed over, or on a GPU counts as infinity.
    """
    if not scores.is_cpu:
        ranking.keep_best(best, found, scores, first)
    elif best.shape[1] <= _MOST_BY_INSERTION:
        backend(scores).keep_best(best, found, scores, first)
    else:
        reference.keep_best(best, found, scores, first)


def _copying_backend(index: Tensor, rows: Tensor, dtype: torch.dtype) -> ModuleType:
    """numba cannot compute in 16 bits, but it can copy them."""
    stays_narrow = dtype == rows.dtype and dtype in STORAGE_DTYPES
    return backend(index, rows, torch.float32 if stays_narrow and index.is_cpu else dtype)
