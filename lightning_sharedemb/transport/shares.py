"""The order in which a rank lays out rows for their owners: the other ranks' shares in turn, and its own at the end.

So what must travel is one block, which a collective takes as it is.
"""

from collections.abc import Sequence


def spans(counts: Sequence[int], rank: int) -> list[slice]:
    """Where each rank's share lies on ``rank``, if they have ``counts`` rows.

    >>> spans([2, 5, 1], rank=1)
    [slice(0, 2, None), slice(3, 8, None), slice(2, 3, None)]
    """
    found, start = [], 0
    for count in travelling(counts, rank):
        found.append(slice(start, start + count))
        start += count
    found[rank] = slice(start, start + counts[rank])
    return found


def travelling(counts: Sequence[int], rank: int) -> list[int]:
    """The counts, with none for ``rank`` itself."""
    return [*counts[:rank], 0, *counts[rank + 1 :]]
