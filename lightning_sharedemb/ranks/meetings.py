"""How the ranks' values become one, in a number of messages that grows with the logarithm of the ranks."""

from functools import cache
from typing import Any, NamedTuple

from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where

Key = tuple[Where, int]
"""A meeting, with a hash of its ranks if they are not all."""
Headers = dict[Key, tuple[int, int, int, Any]]
"""For each meeting that some rank is at: how many are, how many it needs, the lowest of them, and their merged value.

They are plain tuples, which pickle faster. While the ranks are in step, their size does not depend on the ranks.
"""
LOOKUP: Key = (str(Point.LOOKUP), 0)


def merge_headers(one: Headers, other: Headers) -> Headers:
    merged = one | other
    for key in one.keys() & other.keys():
        arrived, needed, lowest, value = one[key]
        other_arrived, _, other_lowest, other_value = other[key]
        merged[key] = arrived + other_arrived, needed, min(lowest, other_lowest), merge(value, other_value)
    return merged


def can_some_go_on(headers: Headers) -> bool:
    """Whether some meeting has the ranks that it needs. A lookup needs none. If not, all would wait for ever."""
    return any(needed in (0, arrived) for arrived, needed, _, _ in headers.values())


def describe(headers: Headers) -> str:
    """Say where the ranks are, for an error.

    >>> describe({(Point.SAVE, 0): (1, 4, 2, None), (Point.BARRIER, 0): (3, 4, 0, None)})
    'rank 0 is at a barrier, with 2 more; rank 2 is at trainer.save_checkpoint()'
    """
    places = {}
    for (where, _), (arrived, _, lowest, _) in headers.items():
        places[lowest] = f"rank {lowest} is at {where}"
        if arrived > 1:
            places[lowest] += f", with {arrived - 1} more"
    return "; ".join(places[rank] for rank in sorted(places))


def merge(one: Any, other: Any) -> Any:
    """Flags and integers give their maximum, sets their union, and arrays their sum. ``None`` counts as nothing.

    Tuples, named or not, merge item by item, and dicts key by key. A class with a method ``merge`` uses that.

    >>> merge((False, {1}, {"a": 2, "b": None}), (True, {2}, {"a": 1, "b": 3, "c": b"x"}))
    (True, {1, 2}, {'a': 2, 'b': 3, 'c': b'x'})
    """
    if one is None:
        return other
    if other is None:
        return one
    if isinstance(one, int):
        return max(one, other)
    if isinstance(one, set | frozenset):
        return one | other
    if isinstance(one, dict):
        return one | {key: merge(one.get(key), value) for key, value in other.items()}
    if hasattr(one, "merge"):
        return one.merge(other)
    if isinstance(one, tuple):
        items = map(merge, one, other)
        return tuple(items) if type(one) is tuple else type(one)(*items)
    return one + other


class Hop(NamedTuple):
    """A rank sends what it has to the ``targets``, and then merges what the ``sources`` have, in their order."""

    targets: Ranks
    sources: Ranks
    """This rank is among them, unless what arrives has its value already."""


@cache
def hops(rank: int, size: int) -> list[Hop]:
    """Recursive doubling. A rank past the last power of two hands its value to a lower one, and gets the result back.

    >>> hops(0, 3)
    [Hop(targets=(), sources=(0, 2)), Hop(targets=(1,), sources=(0, 1)), Hop(targets=(2,), sources=(0,))]
    >>> hops(2, 3)
    [Hop(targets=(0,), sources=(0,))]
    """
    bits = size.bit_length() - 1
    extra = rank ^ (1 << bits)
    if extra < rank:
        return [Hop(targets=(extra,), sources=(extra,))]
    partners = [rank ^ (1 << bit) for bit in range(bits)]
    doubling = [Hop((partner,), (min(rank, partner), max(rank, partner))) for partner in partners]
    if extra >= size:
        return doubling
    take_in = Hop(targets=(), sources=(rank, extra))
    give_back = Hop(targets=(extra,), sources=(rank,))
    return [take_in, *doubling, give_back]


def one_hop(rank: int, ranks: Ranks) -> list[Hop]:
    """Each rank tells every other."""
    return [Hop(tuple([other for other in ranks if other != rank]), ranks)]


def partners(rank: int, size: int) -> set[int]:
    """The ranks that this one sends to in its :func:`hops`."""
    return {target for hop in hops(rank, size) for target in hop.targets}
