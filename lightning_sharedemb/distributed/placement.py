"""Who owns a row, and which ranks run a model."""

from collections.abc import Iterable, Mapping, Sequence

Group = tuple[int, ...]
"""Global ranks, in rising order."""


def rows_of(rank: int, size: int, count: int) -> range:
    """The ids that ``rank`` owns. Dealing ids in turn spreads the frequent words of a sorted vocabulary evenly."""
    return range(rank, count, size)


def union(groups: Iterable[Group]) -> Group:
    return tuple(sorted({rank for group in groups for rank in group}))


def place(placement: Mapping[str, Sequence[int]] | None, models: Sequence[str], size: int) -> dict[str, Group]:
    """Each model's group of ranks.

    >>> place({"lm": [2, 1], "tag": [0]}, ["lm", "tag"], 3)
    {'lm': (1, 2), 'tag': (0,)}
    """
    everyone = tuple(range(size))
    if placement is None:
        return dict.fromkeys(models, everyone)
    for name, ranks in placement.items():
        if name not in models:
            raise ValueError(f"placement names the unknown model {name!r}. Use the names {list(models)}.")
        if not isinstance(ranks, Sequence) or any(type(rank) is not int for rank in ranks):
            raise TypeError(f"placement gives {name!r} the ranks {ranks!r}. Give a list of integers, such as [0, 1].")
        if unknown := [rank for rank in ranks if rank not in everyone]:
            raise ValueError(
                f"placement puts {name!r} on rank {unknown[0]}, but the run has ranks 0 to {size - 1}."
                " Use those, or raise `devices`."
            )
        if len(set(ranks)) < len(ranks):
            raise ValueError(f"placement repeats a rank for {name!r}: {list(ranks)}. List each rank once.")
    if missing := [name for name in models if not placement.get(name)]:
        raise ValueError(f"placement gives no rank to the model {missing[0]!r}. List the ranks of every model.")
    groups = {name: tuple(sorted(placement[name])) for name in models}
    if idle := sorted(set(everyone) - set(union(groups.values()))):
        raise ValueError(f"placement leaves rank {idle[0]} without a model. Give it one, or lower `devices`.")
    return groups
