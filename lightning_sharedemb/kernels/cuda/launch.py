"""Launching Triton kernels.

`kernel[grid](...)` works out at each call which compiled variant its arguments need, which takes several times as long
as the launch. Here few things tell variants apart, so a launch looks its own up and calls it directly.
"""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.kernels import compiling

# Triton evaluates annotations, and accepts only its own types. Those of scalars fix their width.
Tile: TypeAlias = tl.tensor
Pointer: TypeAlias = tl.tensor

IS_INTERPRETED = triton.knobs.runtime.interpret


class Kernel:
    """A function whose parameters are pointers, then scalars, then constants. The first pointer is never ``None``.

    It is compiled for the constants, for the dtype of each pointer, and for whether each of the pointers that are named
    in ``rows`` is a multiple of 16 bytes. Triton would also compile again for each count that is 1 or a multiple of 16.
    """

    def __init__(self, function: Callable[..., None], rows: tuple[str, ...]) -> None:
        parameters = inspect.signature(function).parameters
        names, kinds = list(parameters), [each.annotation for each in parameters.values()]
        self.name = function.__name__
        self._pointers = sum(kind is Pointer for kind in kinds)
        self._first_constant = sum(kind is not tl.constexpr for kind in kinds)
        self._rows = [names.index(name) for name in rows]
        unspecialized = [name for name in names[: self._first_constant] if name not in rows]
        self.source = triton.jit(function, do_not_specialize=unspecialized)
        self._compiled: dict[Hashable, Any] = {}

    def variant(self, args: tuple[Any, ...]) -> Hashable:
        dtypes = [None if each is None else each.dtype for each in args[: self._pointers]]
        alignments = [args[place] is None or args[place].data_ptr() % 16 == 0 for place in self._rows]
        return *dtypes, *alignments, *args[self._first_constant :]

    def run(self, programs: int, device: int, args: tuple[Any, ...], warps: int, stages: int) -> None:
        """On the current device, which has the index ``device``."""
        if IS_INTERPRETED:
            self.source[(programs,)](*args)
            return
        key = device, warps, stages, self.variant(args)
        if (compiled := self._compiled.get(key)) is None:
            with (
                compiling.in_turn(triton.knobs.cache.dir, self.name),
                patched(triton.knobs.compilation, listener=_note),
            ):
                compiled = self.source.warmup(*args, grid=(1,), num_warps=warps, num_stages=stages)
            self._compiled[key] = compiled
        stream = triton.runtime.driver.active.get_current_stream(device)
        start = compiled.run  # which loads the function first
        start(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *args)


def _note(cache_hit: bool, **_: Any) -> None:
    if not cache_hit:
        compiling.announce()


def kernel(*rows: str) -> Callable[[Callable[..., None]], Kernel]:
    """Makes a `Kernel`. ``rows`` names the pointers that gain from reading or writing 16 bytes at a time."""
    return lambda function: Kernel(function, rows)


def launch(function: Kernel, items: int, per_program: int, *args: Any, warps: int = 4, stages: int = 3) -> None:
    """Run enough programs for `items`, on the device of the first argument, which need not be the current one."""
    if not items:
        return
    programs, device = -(-items // per_program), args[0].get_device()
    if device < 0 or device == torch.cuda.current_device():
        function.run(programs, device, args, warps, stages)
    else:
        with torch.cuda.device(device):
            function.run(programs, device, args, warps, stages)


def unless_empty(tensor: torch.Tensor) -> torch.Tensor | None:
    """For a pointer that a kernel can do without."""
    return tensor if tensor.numel() else None
