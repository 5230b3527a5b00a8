"""Each kernel's contract, and the choice of the version that runs it.

Ids, addresses and offsets are 1-D contiguous int64 tensors, and a kernel runs on their device. Rows and their state are
contiguous, and lie on that device or in host memory. No argument requires grad, and any may be empty. Addresses are
trusted: the compiled kernels check no bounds, so get them from `locate`.

Rows may be stored in bfloat16 or float16 while all else has a wider `dtype`. numba serves float32 and float64 as that
dtype, and Triton float32.

No kernel returns a Python number, and the Triton versions never make the host wait for the device.

The environment variable `LIGHTNING_SHAREDEMB_KERNELS` picks the version:

- `auto`, the default: numba on the CPU. On CUDA, Triton where it works, else the reference.
- `triton`: numba on the CPU and Triton on CUDA.
- `reference`: torch ops everywhere. They also serve the devices and dtypes that the others don't.
"""

import functools
import importlib.util
import os
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from lightning_sharedemb.base import warn
from lightning_sharedemb.kernels import reference, trial
from lightning_sharedemb.kernels.arguments import (
    BagRange,
    Bags,
    Check,
    Formula,
    IdRange,
    Pooling,
    Rounding,
    Targets,
    Term,
    Unique,
)
from lightning_sharedemb.kernels.rounding import STORAGE_DTYPES

VARIABLE = "LIGHTNING_SHAREDEMB_KERNELS"
_CHOICES = ("auto", "reference", "triton")
_CPU_DTYPES = (torch.int64, torch.float32, torch.float64)
_CUDA_DTYPES = (torch.int64, torch.float32, torch.float16, torch.bfloat16)
_WIDE_DTYPES = (torch.float32, torch.float64)
_MOST_BY_INSERTION = 1024


def backend(index: Tensor, rows: Tensor | None = None) -> ModuleType:
    """The module whose kernels work on the device of `index`, and can reach `rows` from there."""
    if rows is None:
        return _choose(chosen(), index.device, index.dtype)
    if index.is_cuda and rows.is_cpu and not rows.is_pinned():
        return reference
    return _choose(chosen(), index.device, rows.dtype)


def _converting_backend(index: Tensor, rows: Tensor, dtype: torch.dtype) -> ModuleType:
    """The module whose kernels also convert between the dtype of `rows` and `dtype`."""
    if rows.dtype not in STORAGE_DTYPES or dtype not in _WIDE_DTYPES:
        return reference
    if index.is_cuda and rows.is_cpu and not rows.is_pinned():
        return reference
    return _choose(chosen(), index.device, dtype, rows.dtype)


def _gathering_backend(index: Tensor, rows: Tensor, dtype: torch.dtype) -> ModuleType:
    if dtype != rows.dtype:
        return _converting_backend(index, rows, dtype)
    if dtype in STORAGE_DTYPES and index.is_cpu:  # numba cannot compute in 16 bits, but it can copy them.
        return _converting_backend(index, rows, torch.float32)
    return backend(index, rows)


@functools.cache
def chosen() -> str:
    """The variable's value. Reading it takes as long as a small kernel, so a run reads it once, as it starts."""
    return os.environ.get(VARIABLE) or "auto"


@functools.cache
def _choose(choice: str, device: torch.device, dtype: torch.dtype, storage: torch.dtype | None = None) -> ModuleType:
    """Import numba or Triton only once a tensor needs it: each takes a noticeable time, and Triton is optional."""
    if choice not in _CHOICES:
        raise ValueError(f"{VARIABLE} is {choice!r}. Set it to one of {', '.join(_CHOICES)}, or leave it unset.")
    if choice == "reference":
        return reference
    if device.type == "cpu" and dtype in _CPU_DTYPES:
        return importlib.import_module("lightning_sharedemb.kernels.cpu")
    if device.type == "cuda" and dtype in _CUDA_DTYPES and (choice == "triton" or _passes_trials(device, storage)):
        if importlib.util.find_spec("triton") is None:
            raise ImportError(f"{VARIABLE} is 'triton', but Triton is not installed. Install it or unset the variable.")
        return importlib.import_module("lightning_sharedemb.kernels.cuda")
    return reference


def _passes_trials(device: torch.device, storage: torch.dtype | None) -> bool:
    """16-bit rows have a trial of their own, so that their kernels are compiled only for those who use them."""
    return triton_works(device) and (storage is None or triton_works(device, storage=storage))


@functools.cache
def triton_works(device: torch.device, on_host: bool = False, storage: torch.dtype | None = None) -> bool:
    """Try a step on a tiny table, on the device or in host memory. Triton also needs a C compiler, which we do not."""
    if importlib.util.find_spec("triton") is None:
        return False
    try:
        kernels = importlib.import_module("lightning_sharedemb.kernels.cuda")
        trial.compare_with_reference(kernels, device, on_host, storage)
    except Exception as error:
        remedy = f"Set {VARIABLE}=reference to silence this."
        warn.on_first_rank(f"Triton failed ({error}), so slower torch ops are used. {remedy}")
        return False
    return True


@functools.cache
def on_keys() -> ModuleType:
    """The kernels of keyed tables, which state their own contracts. They exist only for numba."""
    return importlib.import_module("lightning_sharedemb.kernels.cpu.keys")


def locate(ids: Tensor, ranges: tuple[IdRange, ...], owners: int, stride: int, check: Check) -> Tensor:
    """Each id's address: row `start + id // owners` of the owner `(id + shift) % owners`.

    An id outside its table is reported with its feature, and gets the address -1.
    """
    return backend(ids).locate(ids, ranges, owners, stride, check)


def look_up(
    source: Tensor,
    ids: Tensor,
    ranges: tuple[IdRange, ...],
    owners: int,
    stride: int,
    check: Check,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The addresses from `locate`, and the rows that `gather` gives for them."""
    dtype = dtype or source.dtype
    return _gathering_backend(ids, source, dtype).look_up(source, ids, ranges, owners, stride, check, dtype)


def bound_bags(addresses: Tensor, offsets: Tensor, ranges: tuple[BagRange, ...], check: Check) -> Tensor:
    """Each bag's first position and its end, from offsets that count within each feature.

    Addresses past a feature's last bag become -1. A bag with bad offsets is reported with its feature, and is empty.
    """
    return backend(addresses).bound_bags(addresses, offsets, ranges, check)


def unique(addresses: Tensor, owners: int, stride: int) -> Unique:
    """The unique addresses, grouped by owner. A row as padding counts apart from the same row as itself."""
    return backend(addresses).unique(addresses, owners, stride)


def gather(source: Tensor, addresses: Tensor, first: int = 0, dtype: torch.dtype | None = None) -> Tensor:
    """The rows, as a fresh tensor that is not a view. `source` starts at the address `first`.

    They have `dtype`, by default that of `source`. Only the rows that are read are converted.
    """
    dtype = dtype or source.dtype
    return _gathering_backend(addresses, source, dtype).gather(source, addresses, first, dtype)


def pool(source: Tensor, addresses: Tensor, bags: Bags, dtype: torch.dtype | None = None) -> tuple[Tensor, Pooling]:
    """The weighted sum or the mean of each bag's rows, as a fresh tensor that is not a view. An empty bag gives zeros.

    The result and the contiguous weights have `dtype`, by default that of `source`. Sums and pooling are as for a table
    of that dtype.
    """
    if dtype is None or dtype == source.dtype:
        return backend(addresses, source).pool(source, addresses, bags, source.dtype)
    return _converting_backend(addresses, source, dtype).pool(source, addresses, bags, dtype)


def sum_rows(out: Tensor, inverse: Tensor, terms: Sequence[Term]) -> None:
    """Overwrite `out[k]` with the sum of the gradients of all ids whose `inverse` is `k`. Other rows are undefined.

    This is the backward of `gather` and `pool`. The terms cover `inverse` in order, have one dtype, and may have any
    strides. `out` is float32 if they have half precision, and else has their dtype.
    """
    backend(inverse, terms[0].grad).sum_rows(out, inverse, terms)


def coalesce(addresses: Tensor, terms: Sequence[Term]) -> tuple[Tensor, Tensor]:
    """The unique addresses and their `sum_rows`, in fresh memory.

    Entries with a negative address are holes. Leaving them in spares a GPU the counting.
    """
    return backend(addresses, terms[0].grad).coalesce(addresses, terms)


def squared_norms(addresses: Tensor | None, values: Tensor, firsts: tuple[int, ...] = (0,)) -> Tensor:
    """For tables that start at the rising addresses `firsts`, the sum of squares of their contiguous `values`.

    Without addresses, all rows are the first table's. A sum is float64, and is finite exactly when its values are.
    """
    return backend(values, values).squared_norms(addresses, values, firsts)


def check_finite(norms: Tensor, check: Check) -> None:
    """Report the position of a norm that is not finite."""
    backend(check.record).check_finite(norms, check)


def update(
    formula: Formula,
    addresses: Tensor,
    grad: Tensor,
    targets: Targets,
    record: Tensor,
    rounding: Rounding | None = None,
) -> None:
    """Step the rows at unique `addresses` in place, unless `record` holds a report.

    The state of the targets has the dtype of their rows. Addresses outside them are passed over. `grad` is
    contiguous, and has the dtype that `sum_rows` gives for such rows.

    With `rounding`, the rows are bfloat16 or float16, and the state has one dtype of its own for all targets. The step
    is computed in the dtype of `grad`, and each new row is stored as `rounding.round_rows` gives it.
    """
    first, _ = targets[0]
    if rounding is None:
        version = backend(addresses, first.rows)
    elif all(column.dtype == grad.dtype for column in first.state):
        version = _converting_backend(addresses, first.rows, grad.dtype)
    else:
        version = reference
    version.update(formula, addresses, grad, targets, record, rounding)


def average(vectors: Sequence[Tensor]) -> None:
    """Replace each of some contiguous CPU vectors, of one length and dtype, by their mean."""
    backend(vectors[0]).average(vectors)


def stream(out: Tensor, source: Tensor) -> None:
    """Copy between contiguous CPU tensors of one shape and dtype that don't overlap. `out` will not be read soon."""
    backend(out).stream(out, source)


def keep_best(best: Tensor, found: Tensor, scores: Tensor, first: int) -> None:
    """Merge the `scores`, of the rows from `first` on by queries, into each query's falling `best` and `found`.

    All are contiguous. NaN is passed over, and of equal scores the earlier stays ahead. A GPU takes the reference, and
    the host waits for it.
    """
    if scores.is_cpu and best.shape[1] <= _MOST_BY_INSERTION:
        backend(scores).keep_best(best, found, scores, first)
    else:
        reference.keep_best(best, found, scores, first)
