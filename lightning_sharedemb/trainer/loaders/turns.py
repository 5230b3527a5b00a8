"""Read training loaders for models that take turns."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

from .in_step import InStep


class Turns:
    """Stands for a ``CombinedLoader``'s iterator. A loader gives a batch on its model's turn, and else ``None``.

    An epoch is a number of whole cycles, so that all epochs have one length and keep to ``global_step``. A loader
    that has ended starts again with its next cycle, and so not at all in the last one.
    """

    def __init__(
        self,
        loaders: Sequence[InStep],
        limits: Sequence[int | float],
        owners: Sequence[str],
        cycle: Sequence[str],
        mode: str,
        resumes_at: int,
    ) -> None:
        """``owners`` names the model of each loader, and ``cycle`` that of each batch. A resume starts within it."""
        self._loaders = loaders
        self._limits = limits
        self._owners = owners
        self._cycle = cycle
        self._mode = mode
        self._resumes_at = resumes_at
        self._in_use = [number for number, owner in enumerate(owners) if owner in cycle]
        self._finished: set[int] = set()
        self._batches: Iterator[list[Any]] = iter(())
        self._count = 0

    def __len__(self) -> int:
        cycles = [self._length(number) / self._cycle.count(self._owners[number]) for number in self._in_use]
        needed = (min if self._mode == "min_size" else max)(cycles, default=0)
        if needed == math.inf:
            raise NotImplementedError
        return math.ceil(needed) * len(self._cycle)

    def __iter__(self) -> Self:
        for number in self._in_use:
            iter(self._loaders[number])
        self._finished, self._batches, self._count = set(), self._cycles(), 0
        return self

    def __next__(self) -> tuple[list[Any], int, int]:
        batches = next(self._batches)
        self._count += 1
        return batches, self._count - 1, 0

    def reset(self) -> None:
        self._batches = iter(())

    def _cycles(self) -> Iterator[list[Any]]:
        start = self._resumes_at
        while not self._is_epoch_over():
            waiting = {number for number in self._in_use if self._owners[number] not in self._cycle[:start]}
            may_restart = waiting if self._mode == "max_size_cycle" else set()
            for turn in self._cycle[start:]:
                batches = [None] * len(self._loaders)
                for number in (number for number in self._in_use if self._owners[number] == turn):
                    if number in may_restart and self._has_ended(number):
                        iter(self._loaders[number])
                    may_restart.discard(number)
                    if not self._has_ended(number):
                        batches[number] = next(self._loaders[number])
                yield batches
            start = 0

    def _is_epoch_over(self) -> bool:
        """A loader with a length is not read ahead, which would put too late a position into a checkpoint."""
        for number in self._in_use:
            loader = self._loaders[number]
            if loader.given >= self._length(number) or (loader.length == math.inf and loader.peek()):
                self._finished.add(number)
        return bool(self._finished) if self._mode == "min_size" else len(self._finished) == len(self._in_use)

    def _has_ended(self, number: int) -> bool:
        loader = self._loaders[number]
        has_ended = loader.given >= self._limits[number] or loader.has_ended()
        if has_ended:
            self._finished.add(number)
        return has_ended

    def _length(self, number: int) -> int | float:
        return min(self._loaders[number].length, self._limits[number])
