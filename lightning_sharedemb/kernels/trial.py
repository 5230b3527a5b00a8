"""Check a version of a kernel on a tiny table, before it is trusted with a user's."""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.base import buffers, torch_compat, warn
from lightning_sharedemb.kernels import reference
from lightning_sharedemb.kernels.arguments import Check

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_SAME_BITS = 0.9


class RowFormat(NamedTuple):
    """How a table's rows are stored."""

    width: int
    dtype: torch.dtype
    on_host: bool
    """Whether a GPU reaches them across the bus."""


class TrialResult(NamedTuple):
    """One result of a trial."""

    values: Tensor
    tolerance: float | None = None
    """As a share of the largest value. By default it follows from the dtype."""
    is_rounded: bool = False
    """Whether it was rounded stochastically. Then nearly all values must be the same, and not only near."""


class Inputs:
    """Makes a trial's tensors. Each version gets the same, and torch's own generators are left alone."""

    def __init__(self, device: torch.device, pins: ExitStack) -> None:
        self.device = device
        self._pins = pins
        self._generator = torch.Generator().manual_seed(0)

    def integers(self, n: int, end: int) -> Tensor:
        return torch.randint(end, (n,), generator=self._generator, device="cpu").to(self.device)

    def eighths(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """From -1 to 1. Their sums and products are exact in any order."""
        return (self.integers(torch.Size(shape).numel(), 17).view(shape) - 8).to(dtype) / 8

    def stored(self, values: Tensor, on_host: bool) -> Tensor:
        if not on_host or self.device.type == "cpu" or not values.numel():
            return values
        memory = buffers.allocate_pages(values.shape, values.dtype).copy_(values)
        self._pins.enter_context(buffers.pinned(memory))
        self._pins.callback(self.wait)
        return memory

    def table(self, rows: int, like: RowFormat) -> Tensor:
        return self.stored(self.eighths(rows, like.width, dtype=like.dtype), like.on_host)

    def check(self) -> Check:
        return Check(torch.zeros(3, dtype=torch.int64, device=self.device), 1)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


Results = dict[str, Tensor | TrialResult]
Trial = Callable[..., Results]
"""From a version of the kernels, `Inputs` and the settings of a variant to some results, by name."""


def compare_with_reference(trial: Trial, version: ModuleType, device: torch.device, *variant: Any) -> None:
    """Raise if the version gives another result. It leaves the caller's modes as they are."""
    expected = _results(trial, reference, torch.device("cpu"), variant)
    for name, found in _results(trial, version, device, variant).items():
        if not _agrees(found.values, expected[name]):
            raise ArithmeticError(f"its {name} differ from torch's")


def passes(attempt: Callable[[], object]) -> bool:
    """It warns if not. A lack of memory is raised, since it says nothing about the kernel."""
    try:
        with torch_compat.outside_dispatch_modes():
            attempt()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        remedy = "Set LIGHTNING_SHAREDEMB_KERNELS=reference to silence this."
        warn.on_first_rank(f"A Triton kernel failed ({error}), so slower torch ops are used. {remedy}")
        return False
    return True


def _results(
    trial: Trial, version: ModuleType, device: torch.device, variant: tuple[Any, ...]
) -> dict[str, TrialResult]:
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False), ExitStack() as pins:
        results = trial(version, inputs := Inputs(device, pins), *variant)
        inputs.wait()
        described = {
            name: each if isinstance(each, TrialResult) else TrialResult(each) for name, each in results.items()
        }
        return {name: each._replace(values=each.values.to("cpu", copy=True)) for name, each in described.items()}


def _agrees(found: Tensor, expected: TrialResult) -> bool:
    values = expected.values
    if found.shape != values.shape or not values.is_floating_point() or not values.numel():
        return torch.equal(found, values)
    if expected.is_rounded and (found == values).sum() < _SAME_BITS * values.numel():
        return False
    tolerance = expected.tolerance or _TOLERANCES[values.dtype]
    return bool((found.double() - values.double()).abs().max() <= tolerance * values.double().abs().max())
