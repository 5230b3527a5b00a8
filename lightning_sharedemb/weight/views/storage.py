"""What views share, as ordinary views share a storage, and what becomes of it when a table changes."""

import weakref
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from lightning_sharedemb.table.table import Table
from lightning_sharedemb.weight.views.matrix import LazyMatrix

_tracked: "weakref.WeakSet[LazyStorage]" = weakref.WeakSet()
"""It is empty while nobody holds a view, so that a step then pays nothing."""


class LazyStorage:
    """The values of some views: a source, or a deferred result. Either may turn into an ordinary tensor, ``whole``."""

    counter: Tensor
    """A view whose count of changes the others share, so that backward notices what an update has changed."""

    def __init__(self, matrix: LazyMatrix, whole: Tensor | None = None, is_source: bool = False) -> None:
        self.matrix = matrix
        self.whole = whole
        self.is_source = is_source
        """Whether a write to it changes the source."""
        self.is_read_only = False
        self.snapshot: Tensor | None = None
        """A source's copy for pickles, in which views of it must share memory. It serves until the table changes."""

    def track(self, counter: Tensor) -> None:
        """Users get views of it, so it has to hear of the table's changes."""
        self.counter = counter
        _tracked.add(self)

    def become_whole(self, whole: Tensor) -> None:
        self.whole, self.is_source, self.snapshot = whole, False, None
        _tracked.discard(self)

    def compute(self, use: str) -> Tensor:
        """Get memory of its own. A source's views then keep its present values, and no longer follow it."""
        whole = self.matrix.read(self.matrix.all_ids, use) if self.whole is None else self.whole
        self.become_whole(whole)
        return whole

    def lent(self, use: str) -> Tensor:
        """All rows, for code that wants their address. Those of a source are only to be read."""
        return self.matrix.mirrored(use, is_lent=True) if self.is_source else self.compute(use)

    def copy(self, use: str) -> Tensor:
        """All rows, in memory that lasts and is no source's."""
        if not self.is_source:
            return self.compute(use)
        if self.snapshot is None:
            self.snapshot = self.matrix.read(self.matrix.all_ids, use)
        return self.snapshot


def are_any() -> bool:
    return bool(_tracked)


def following(tables: Collection[Table]) -> list[LazyStorage]:
    return [storage for storage in _tracked if not storage.matrix.follows.isdisjoint(tables)]


def before_change(tables: Collection[Table], spared: Iterable[LazyStorage] = ()) -> None:
    """Compute the deferred results that depend on the tables, while those still have the old values."""
    for storage in set(following(tables)).difference(spared):
        storage.snapshot = None
        if not storage.is_source:
            storage.compute("keeping a result while the table changes")


def before_update(tables: Collection[Table]) -> None:
    before_change(tables)
    torch.autograd.graph.increment_version([storage.counter for storage in following(tables)])
