"""A loader that lasts on all its ranks until the longest has ended."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from typing_extensions import override

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point

from .position import is_stateful

_END = object()
_IN_PASS = "pass_on_this_rank"
"""In the saved state of a loader that ends before those of other ranks: the pass's batches, and whether it has."""


class Supply(NamedTuple):
    """What a loader has for the next batch, on one rank or on all."""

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
        loader: Any,
        lengths: Mapping[int, int | float],
        ranks: Ranks,
        before_pass: Callable[[], None],
    ) -> None:
        """``lengths`` has those of the ranks that read the loader, and ``ranks`` are those that meet."""
        self.loader = loader
        self.is_read_here = control.rank in lengths
        self.length = max(lengths.values())
        self.given = 0
        self.last: Supply | None = None
        """What all ranks had for the batch that was given last."""
        self._control = control
        self._before_pass = before_pass
        self._lengths = lengths
        self._ranks = ranks
        self._batches: Iterator[Any] = iter(())
        self._ahead: list[Any] = []
        """The next batch, once it has been fetched."""
        self._agreed: Supply | None = None
        self._state_before_peek: Any = None
        self._resumed: Any = None
        """What :meth:`saved_state` gave in an earlier run, until the next pass."""
        self._given_before = 0
        """The batches of this pass that an earlier run has given."""

    def __len__(self) -> int:
        if self.length == math.inf:
            raise NotImplementedError
        return int(self.length)

    def __iter__(self) -> Self:
        if self.is_read_here:
            if self.length:  # A rank that knows all its loaders' lengths does not start an empty last one.
                self._before_pass()
            self._batches = iter(self.loader)
        self.given, self._ahead, self._agreed, self._state_before_peek = 0, [], None, None
        resumed, self._resumed = self._resumed, None
        self._given_before, has_ended = (0, False) if own_state(resumed) is resumed else resumed[_IN_PASS]
        if has_ended:
            if next(self._batches, _END) is not _END:  # It has started again, which is for the next pass.
                self.loader.load_state_dict(own_state(resumed))
            self._ahead = [_END]
        return self

    def __next__(self) -> Any:
        if self.has_ended():
            raise StopIteration
        self.last, self._agreed, self._state_before_peek = self._agreed, None, None
        self.given += 1
        return None if self._ahead[0] is _END else self._ahead.pop()  # A loader that has ended is not asked again.

    def has_ended(self) -> bool:
        """On all ranks. It fetches the next batch to find out."""
        self._agreed = self._agreed or self._agree(self._fetch())
        return not self._agreed.goes_on

    def peek(self) -> bool:
        """:meth:`has_ended`, long before the batch is needed."""
        if not self._ahead and is_stateful(self.loader):
            self._state_before_peek = copy.deepcopy(self.loader.state_dict())
        return self.has_ended()

    def saved_state(self) -> Any:
        """The loader's state after the batches that have been given, for :meth:`resume_from`."""
        has_ended = bool(self._ahead) and self._ahead[0] is _END
        if self._state_before_peek is not None and not has_ended:
            return self._state_before_peek
        state, given = self.loader.state_dict(), self._given_before + self.given
        own_length = self._lengths.get(self._control.rank, self.length)
        others_go_on = given < self.length and (self._agreed is None or self._agreed.goes_on)
        if others_go_on and (has_ended or own_length < self.length) and isinstance(state, dict):
            return {**state, _IN_PASS: (given, has_ended or own_length <= given)}
        return state

    def resume_from(self, saved: Any) -> None:
        """The loader has its own state back. If that is from its end, it stays there for this pass."""
        self._resumed = saved

    def _agree(self, own: Supply) -> Supply:
        return self._control.combine(Point.NEXT_BATCH, own, self._ranks)

    def _fetch(self) -> Supply:
        rank = self._control.rank
        if not self.is_read_here:
            self._ahead = [None]
            return Supply(goes_on=False)
        if not self._ahead:
            # Lightning never asks the longest loader for a batch too many. A resume needs all of them in that state.
            is_used_up = self._lengths[rank] <= self.given < self.length and is_stateful(self.loader)
            self._ahead = [_END if is_used_up else next(self._batches, _END)]
        if self._ahead[0] is _END:
            return Supply(goes_on=False, ended=frozenset([rank]))
        return Supply(goes_on=True, empty=frozenset([rank] if self._ahead[0] is None else ()))


class ByLength(InStep):
    """For evaluation, where no rank should wait for another: the lengths tell which ranks have a batch."""

    @override
    def _agree(self, own: Supply) -> Supply:
        ended = {rank for rank, length in self._lengths.items() if length <= self.given}
        return Supply(goes_on=len(ended) < len(self._lengths), ended=frozenset(ended | own.ended))


def own_state(saved: Any) -> Any:
    """The loader's part of what :meth:`InStep.saved_state` has given."""
    if isinstance(saved, dict) and _IN_PASS in saved:
        return {key: value for key, value in saved.items() if key != _IN_PASS}
    return saved
