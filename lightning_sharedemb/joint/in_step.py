"""A training loader that ends on every rank at once."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from lightning.pytorch.utilities import rank_zero_warn

from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.points import Point

_END = object()


class NoBatch(dict[str, Any]):
    """Stands for a batch of ``None`` on a rank whose peers have one, since Lightning would skip the whole step."""


class Fetched(NamedTuple):
    """What a loader has given on one rank, or on any."""

    has_ended: bool
    goes_on: bool
    has_batch: bool


class InStep:
    """Where its model does not run, it yields ``None``."""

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
        self._ahead, self._agreed, self._error = [], None, None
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
        batch, self._agreed = self._ahead.pop(), None
        if fetched.has_ended:
            if fetched.goes_on:
                warn_of_uneven_data()
            raise StopIteration
        return NoBatch() if batch is None and self._whole_batch and fetched.has_batch else batch

    def _fetch(self) -> Fetched:
        if self._error is not None:
            raise self._error
        if not self._ahead:
            self._ahead.append(next(self._batches, _END))
        (batch,) = self._ahead
        return Fetched(batch is _END, batch is not _END and self._loader is not None, batch is not None)


def warn_of_uneven_data() -> None:
    rank_zero_warn(
        "A training loader has fewer batches on some ranks than on others. It ends on all with the shortest, so the"
        " rest are not trained on. Give the ranks equal shares, or let the short ones yield None until the others end."
    )
