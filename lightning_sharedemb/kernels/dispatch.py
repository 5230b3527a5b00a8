"""The choice of the version that runs a kernel.

The environment variable `LIGHTNING_SHAREDEMB_KERNELS` picks it:

- `auto`, the default: numba on the CPU. On CUDA, Triton where it works, else the reference.
- `triton`: numba on the CPU and Triton on CUDA.
- `reference`: torch ops everywhere. They also serve the devices and dtypes that the others don't.

numba computes in float32 and float64, and Triton in float32.
"""

import functools
import importlib.util
import os
from types import ModuleType

import torch
from torch import Tensor

from lightning_sharedemb.base import warn
from lightning_sharedemb.kernels import reference, trial
from lightning_sharedemb.kernels.rounding import STORAGE_DTYPES

VARIABLE = "LIGHTNING_SHAREDEMB_KERNELS"
_CHOICES = ("auto", "reference", "triton")
_CPU_DTYPES = (torch.int64, torch.float32, torch.float64)
_CUDA_DTYPES = (torch.int64, torch.float32, torch.float16, torch.bfloat16)
_WIDE_DTYPES = (torch.float32, torch.float64)


def backend(index: Tensor, rows: Tensor | None = None, dtype: torch.dtype | None = None) -> ModuleType:
    """The module whose kernels work on the device of `index`, reach `rows` from there, and convert them to `dtype`."""
    if rows is None:
        return _choose(chosen(), index.device, index.dtype)
    if index.is_cuda and rows.is_cpu and not rows.is_pinned():
        return reference
    if dtype is None or dtype == rows.dtype:
        return _choose(chosen(), index.device, rows.dtype)
    if rows.dtype in STORAGE_DTYPES and dtype in _WIDE_DTYPES:
        return _choose(chosen(), index.device, dtype, rows.dtype)
    return reference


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
