"""Each kernel's contract, and the choice of the version that runs it.

Ids, indices, rows and offsets are 1-D contiguous int64 tensors on the data's device. Tables, optimizer state and
outputs are contiguous. No argument requires grad, and any may be empty. Indices are trusted: the compiled kernels
check no bounds, so test a user's ids with `out_of_range` first.

The updates work in place on distinct `rows`, with `g = sign * grad + weight_decay * table[rows]`.

The environment variable `LIGHTNING_SHAREDEMB_KERNELS` picks the version:

- `auto`, the default: numba on the CPU. On CUDA, Triton where it works, else the reference.
- `triton`: numba on the CPU and Triton on CUDA.
- `reference`: torch ops everywhere. They also serve the devices and dtypes that the others don't.
"""

import functools
import importlib.util
import os
import warnings
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from lightning_sharedemb.kernels import reference
from lightning_sharedemb.kernels.reference import Distinct

VARIABLE = "LIGHTNING_SHAREDEMB_KERNELS"
_CHOICES = ("auto", "reference", "triton")
_CPU_DTYPES = (torch.int64, torch.float32, torch.float64)
_CUDA_DTYPES = (torch.int64, torch.float32, torch.float16, torch.bfloat16)


def backend(data: Tensor, *others: Tensor | None) -> ModuleType:
    """The module whose kernels serve these tensors. Only the reference mixes dtypes."""
    dtype = data.dtype
    for other in others:
        if other is not None and other.dtype != dtype:
            return reference
    return _choose(chosen(), data.device, dtype)


@functools.cache
def chosen() -> str:
    """The variable's value. Reading it takes as long as a small kernel, so a run reads it once, as it starts."""
    return os.environ.get(VARIABLE) or "auto"


@functools.cache
def _choose(choice: str, device: torch.device, dtype: torch.dtype) -> ModuleType:
    """Import numba or Triton only once a tensor needs it: each takes a noticeable time, and Triton is optional."""
    if choice not in _CHOICES:
        raise ValueError(f"{VARIABLE} is {choice!r}. Set it to one of {', '.join(_CHOICES)}, or leave it unset.")
    if choice == "reference":
        return reference
    if device.type == "cpu" and dtype in _CPU_DTYPES:
        return importlib.import_module("lightning_sharedemb.kernels.cpu")
    if device.type == "cuda" and dtype in _CUDA_DTYPES and (choice == "triton" or _triton_works(device)):
        if importlib.util.find_spec("triton") is None:
            raise ImportError(f"{VARIABLE} is 'triton', but Triton is not installed. Install it or unset the variable.")
        return importlib.import_module("lightning_sharedemb.kernels.cuda")
    return reference


@functools.cache
def _triton_works(device: torch.device) -> bool:
    """Triton's first launch takes a C compiler and Python's headers, which this package does not require."""
    if importlib.util.find_spec("triton") is None:
        return False
    try:
        importlib.import_module("lightning_sharedemb.kernels.cuda").squared_norm(torch.ones(1, 1, device=device))
    except Exception as error:
        message = f"Triton failed ({error}), so slower torch ops are used. Set {VARIABLE}=reference to silence this."
        warnings.warn(message, stacklevel=2)
        return False
    return True


def out_of_range(ids: Tensor, limit: int) -> int | None:
    """An id outside `[0, limit)`, or None if there is none."""
    return backend(ids).out_of_range(ids, limit)


def positions(ids: Tensor, owners: int, stride: int) -> Tensor:
    """Where each id's row is when the owners' shards lie `stride` rows apart."""
    return backend(ids).positions(ids, owners, stride)


def distinct(ids: Tensor, owners: int, limit: int, skip: int | None = None) -> Distinct:
    """The distinct ids other than `skip`, grouped by their owner `id % owners`. All ids are in `[0, limit)`."""
    return backend(ids).distinct(ids, owners, limit, skip)


def gather(source: Tensor, index: Tensor) -> Tensor:
    """`source[index]`, as a fresh tensor that is not a view."""
    return backend(source).gather(source, index)


def pool(source: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool) -> Tensor:
    """The sum or mean of each bag's weighted rows, as a fresh tensor that is not a view.

    Bag `b` is `index[offsets[b] : offsets[b + 1]]`, and an empty one gives zeros.
    """
    return backend(source, weights).pool(source, index, offsets, _packed(weights), mean)


def sum_rows(
    out: Tensor,
    inverse: Tensor,
    grad: Tensor,
    scale: float,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
    mean: bool = False,
) -> None:
    """Overwrite `out[k]` with the sum of `scale * grad[i]` over `inverse[i] == k`. Every `k` occurs; -1 is skipped.

    This is the backward of `gather`, or with `offsets` that of `pool`, where `grad` has one row per bag. `grad` may
    have any strides. `out` is float32 if `grad` has half precision, and else has its dtype.
    """
    backend(grad, weights).sum_rows(out, inverse, grad, float(scale), offsets, _packed(weights), mean)


def merge(pieces: Sequence[tuple[Tensor, Tensor]], limit: int) -> tuple[Tensor, Tensor]:
    """Add one or more `(rows, values)`, each with distinct rows in `[0, limit)`, into one such pair in fresh memory."""
    return backend(pieces[0][1]).merge(pieces, limit)


def average(vectors: Sequence[Tensor]) -> None:
    """Replace each of some contiguous CPU vectors, of one length and dtype, by their mean."""
    backend(vectors[0]).average(vectors)


def stream(out: Tensor, source: Tensor) -> None:
    """Copy between contiguous CPU tensors of one shape that don't overlap, where `out` will not be read soon."""
    backend(out, source).stream(out, source)


def squared_norm(values: Tensor) -> Tensor:
    """The sum of squares as a 0-d float64 tensor, which is not finite if any element is not."""
    return backend(values).squared_norm(values.contiguous())


def sgd(table: Tensor, rows: Tensor, grad: Tensor, *, lr: float, weight_decay: float, sign: float) -> None:
    """`row -= lr * g`."""
    backend(table, grad).sgd(table, rows, grad, float(lr), float(weight_decay), float(sign))


def adagrad(
    table: Tensor, sums: Tensor, rows: Tensor, grad: Tensor, *, lr: float, eps: float, weight_decay: float, sign: float
) -> None:
    """`sums += g * g`, then `row -= lr * g / (sqrt(sums) + eps)`."""
    backend(table, sums, grad).adagrad(table, sums, rows, grad, *map(float, (lr, eps, weight_decay, sign)))


def rowwise_adagrad(
    table: Tensor, sums: Tensor, rows: Tensor, grad: Tensor, *, lr: float, eps: float, weight_decay: float, sign: float
) -> None:
    """As `adagrad`, but `sums` is 1-D and grows by each row's mean of `g * g`."""
    backend(table, sums, grad).rowwise_adagrad(table, sums, rows, grad, *map(float, (lr, eps, weight_decay, sign)))


def adam(
    table: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor | None,
    rows: Tensor,
    grad: Tensor,
    *,
    step_size: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    shrink: float,
    sign: float,
) -> None:
    """Advance the moments `m` and `v`, then `row = row * shrink - step_size * m / (sqrt(v) + eps)`.

    The caller folds the bias corrections into `step_size` and `eps`. `max_exp_avg_sq`, if given, keeps the largest
    `v` so far and stands in for it (AMSGrad).
    """
    state = (exp_avg, exp_avg_sq, max_exp_avg_sq)
    settings = map(float, (step_size, beta1, beta2, eps, weight_decay, shrink, sign))
    backend(table, *state, grad).adam(table, *state, rows, grad, *settings)


def _packed(weights: Tensor | None) -> Tensor | None:
    return None if weights is None else weights.contiguous()
