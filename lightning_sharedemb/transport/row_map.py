"""Which rank and row hold an id."""

import zlib
from dataclasses import dataclass
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class RowMap:
    """Deals a table's ``count`` ids to the ranks in turn, starting at the rank ``shift``.

    That spreads the frequent words of a sorted vocabulary evenly.

    >>> row_map = RowMap(count=7, ranks=3, shift=1)
    >>> [list(row_map.ids_of(rank)) for rank in range(3)]
    [[2, 5], [0, 3, 6], [1, 4]]
    """

    count: int
    ranks: int = 1
    shift: int = 0

    @classmethod
    def staggered(cls, count: int, ranks: int) -> Self:
        """Tables start at different ranks, so that the first ids of many, and very small tables, are spread too.

        Those of one size start at the same rank, so that a gradient or optimizer state of one fits the other.
        """
        return cls(count, ranks, zlib.crc32(str(count).encode()) % ranks)

    @property
    def height(self) -> int:
        """The most rows that a rank holds."""
        return -(-self.count // self.ranks)

    def ids_of(self, rank: int) -> range:
        return range((rank - self.shift) % self.ranks, self.count, self.ranks)

    def owners(self, ids: Tensor) -> Tensor:
        return (ids + self.shift) % self.ranks

    def rows(self, ids: Tensor) -> Tensor:
        """Each id's row in its owner's shard."""
        return ids // self.ranks

    def ids(self, rank: int | Tensor, rows: Tensor) -> Tensor:
        return rows * self.ranks + (rank - self.shift) % self.ranks

    def share(self, rank: int, block: Tensor, first_id: int = 0) -> Tensor:
        """A view of what ``rank`` owns in a block that has an entry for each id from ``first_id`` on."""
        return block[(rank - self.shift - first_id) % self.ranks :: self.ranks]
