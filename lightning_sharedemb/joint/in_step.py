"""A training loader that ends on every rank at once."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.points import Point

from .framework import rank_zero_warn

_END = object()


class NoBatch(dict[str, Any]):
    """Stands for a batch of ``None`` on a rank whose peers have one, since Lightning would skip the whole step."""


class Fetched(NamedTuple):
    """What a loader has given on one rank, or on any."""

    has_ended: bool
    goes_on: bool
    has_batch: bool


class InStep:
    """A loader that ends on all ranks when it ends on one. Where its model does not run, it yields ``None``."""

    def __init__(self, control: Control, loader: Iterable[Any] | None, length: int | float, whole_batch: bool) -> None:
        self._control = control
        self._loader = loader
        self._length = length
        self._whole_batch = whole_batch
        self._ahead: list[Any] = []
        self._agreed: Fetched | None = None
        self._error: Exception | None = None

    def __len__(self) -> int:
        if self._length == math.inf:
            raise NotImplementedError
        return int(self._length)

    def __iter__(self) -> Self:
        self._batches = itertools.repeat(None) if self._loader is None else iter(self._loader)
        self._ahead = []
        self._agreed = None
        self._error = None
        return self

    def read_ahead(self) -> Fetched | None:
        """The loader's error waits until Lightning asks for the batch."""
        try:
            return self._fetch()
        except Exception as error:
            self._error = error
            return None

    def take_agreement(self, fetched: Fetched) -> None:
        self._agreed = fetched

    def __next__(self) -> Any:
        fetched = self._agreed or self._control.combine(Point.NEXT_BATCH, self._fetch())
        self._agreed = None
        batch = self._ahead.pop()
        if fetched.has_ended:
            if fetched.goes_on:
                warn_of_uneven_data()
            raise StopIteration
        if batch is None and self._whole_batch and fetched.has_batch:
            return NoBatch()
        return batch

    def _fetch(self) -> Fetched:
        if self._error is not None:
            raise self._error
        if not self._ahead:
            self._ahead.append(next(self._batches, _END))
        (batch,) = self._ahead
        has_ended = batch is _END
        return Fetched(has_ended, goes_on=not has_ended and self._loader is not None, has_batch=batch is not None)


def warn_of_uneven_data() -> None:
    rank_zero_warn(
        "A training loader has fewer batches on some ranks than on others. It ends on all with the shortest, so the"
        " rest are not trained on. Give the ranks equal shares, or let the short ones yield None until the others end."
    )
