"""A loader that lasts on all its ranks until the longest has ended."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point

_END = object()


class Fetched(NamedTuple):
    """What a loader has given on one rank, or on all."""

    goes_on: bool
    ended: frozenset[int] = frozenset()
    """The ranks that have run out of batches."""
    empty: frozenset[int] = frozenset()
    """The ranks whose batch is ``None``."""


class InStep:
    """Yields ``None`` where the loader has ended, and where its model does not run. Ranks meet for each batch."""

    def __init__(
        self,
        control: Control,
        loader: Iterable[Any] | None,
        lengths: Mapping[int, int | float],
        ranks: Ranks,
        before_pass: Callable[[], None],
    ) -> None:
        """``lengths`` has those of the ranks that read the loader, and ``ranks`` are those that meet."""
        self.length = max(lengths.values())
        self.last = Fetched(goes_on=True)
        """What all ranks had for the batch that was given last."""
        self.ended_state: Any = None
        """The state that a resume has given the loader, if it had ended on this rank and not on all."""
        self.state_before_peek: Any = None
        """The loader's state without the batch that :meth:`peek` has fetched, until that is given."""
        self._control = control
        self._before_pass = before_pass
        self._loader: Any = loader
        self._lengths = lengths
        self._ranks = ranks
        self._ahead: list[Any] = []
        self._agreed: Fetched | None = None

    def __len__(self) -> int:
        if self.length == math.inf:
            raise NotImplementedError
        return int(self.length)

    def __iter__(self) -> Self:
        self._before_pass()
        self._batches = itertools.repeat(None) if self._loader is None else iter(self._loader)
        self.given, self.state_before_peek = 0, None
        self._ahead = []
        if self.ended_state is not None:
            if next(self._batches, _END) is not _END:  # It has started again, which is for the next pass.
                self._loader.load_state_dict(self.ended_state)
            self._ahead, self.ended_state = [_END], None
        self._agreed = None
        return self

    def __next__(self) -> Any:
        if self.has_ended():
            raise StopIteration
        assert self._agreed is not None
        self.last, self._agreed = self._agreed, None
        self.given += 1
        self.state_before_peek = None
        batch = self._ahead[0]
        if batch is _END:  # It stays, since a loader that has ended must not be asked again.
            return None
        return self._ahead.pop()

    def has_ended(self) -> bool:
        """On all ranks. It fetches the next batch to find out."""
        self._agreed = self._agreed or self._agree(self._fetch())
        return not self._agreed.goes_on

    def peek(self) -> bool:
        """:meth:`has_ended`, long before the batch is needed."""
        state = None
        if not self._ahead and hasattr(self._loader, "state_dict"):
            state = copy.deepcopy(self._loader.state_dict())
        has_ended = self.has_ended()
        if state is not None and self._ahead[0] is not _END:
            self.state_before_peek = state
        return has_ended

    def is_waiting(self) -> bool:
        """Whether the loader has ended on this rank, and is not known to have ended on all."""
        return bool(self._ahead) and self._ahead[0] is _END and (self._agreed is None or self._agreed.goes_on)

    def _agree(self, own: Fetched) -> Fetched:
        return self._control.combine(Point.NEXT_BATCH, own, self._ranks)

    def _stays_at_its_end(self) -> bool:
        """Lightning never asks the longest loader for a batch too many. A resume needs all of them in that state."""
        is_used_up = self._lengths.get(self._control.rank, math.inf) <= self.given < self.length
        return is_used_up and hasattr(self._loader, "state_dict")

    def _fetch(self) -> Fetched:
        if not self._ahead:
            self._ahead.append(_END if self._stays_at_its_end() else next(self._batches, _END))
        (batch,) = self._ahead
        if self._loader is None:
            return Fetched(goes_on=False)
        if batch is _END:
            return Fetched(goes_on=False, ended=frozenset([self._control.rank]))
        return Fetched(goes_on=True, empty=frozenset([self._control.rank] if batch is None else ()))


class ByLength(InStep):
    """For evaluation, where no rank should wait for another: the lengths tell which ranks have a batch."""

    def _agree(self, own: Fetched) -> Fetched:
        ended = {rank for rank, length in self._lengths.items() if length <= self.given}
        return Fetched(goes_on=len(ended) < len(self._lengths), ended=frozenset(ended | own.ended))
