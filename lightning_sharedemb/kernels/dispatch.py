"""The choice of the version that runs a kernel.

The environment variable `LIGHTNING_SHAREDEMB_KERNELS` picks it:

- `auto`, the default: numba on the CPU. On CUDA, Triton where it passes its trial, else the reference.
- `triton`: numba on the CPU and Triton on CUDA, without a trial.
- `reference`: torch ops everywhere. They also serve the devices and dtypes that the others don't.

numba computes in float32 and float64, and Triton in float32.
"""

import functools
import importlib.util
import os
from types import ModuleType

import torch
from torch import Tensor

from lightning_sharedemb.kernels import reference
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
        return _choose(chosen(), index.device, dtype)
    return reference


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
    if device.type != "cuda" or dtype not in _CUDA_DTYPES:
        return reference
    if choice == "auto":
        return importlib.import_module("lightning_sharedemb.kernels.cuda.tried") if triton_works(device) else reference
    if importlib.util.find_spec("triton") is None:
        raise ImportError(f"{VARIABLE} is 'triton', but Triton is not installed. Install it or unset the variable.")
    return importlib.import_module("lightning_sharedemb.kernels.cuda")


@functools.cache
def triton_works(device: torch.device) -> bool:
    """Whether it can launch anything. It needs a C compiler for that, which we do not."""
    if importlib.util.find_spec("triton") is None:
        return False
    trial = importlib.import_module("lightning_sharedemb.kernels.trial")  # which imports torch's compiler
    return bool(trial.passes(lambda: address_on(device, torch.empty(1, device=device))))


def address_on(device: torch.device, memory: Tensor) -> int:
    """Where Triton's kernels find a tensor of that device, or one in pinned host memory. It waits for the device."""
    return int(importlib.import_module("lightning_sharedemb.kernels.cuda").address_of(memory, device))
