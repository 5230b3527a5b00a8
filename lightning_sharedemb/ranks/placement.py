"""Which ranks run each model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

Ranks = tuple[int, ...]
"""Global ranks, in rising order."""


def union(lists: Iterable[Ranks]) -> Ranks:
    return tuple(sorted({rank for ranks in lists for rank in ranks}))


@dataclass(frozen=True)
class Placement:
    """The ranks of each model, out of ``size``.

    >>> placement = Placement.check({"lm": [2, 1], "tag": [0]}, ["lm", "tag"], 3)
    >>> placement.models, placement.is_split
    ({'lm': (1, 2), 'tag': (0,)}, True)
    """

    size: int
    models: Mapping[str, Ranks]

    @cached_property
    def is_joint(self) -> bool:
        """Whether the models are those of a JointModule, as opposed to a lone LightningModule."""
        return len(self.models) > 1

    @cached_property
    def is_split(self) -> bool:
        """Whether some rank does not run some model."""
        return any(len(ranks) < self.size for ranks in self.models.values())

    @classmethod
    def check(cls, given: Mapping[str, Sequence[int]] | None, models: Sequence[str], size: int) -> Self:
        """From the strategy's ``placement`` argument."""
        everyone = tuple(range(size))
        if given is None:
            return cls(size, dict.fromkeys(models, everyone))
        for name, ranks in given.items():
            if name not in models:
                raise ValueError(f"placement names the unknown model {name!r}. Use the names {list(models)}.")
            _check_ranks(name, ranks, size)
        if missing := [name for name in models if not given.get(name)]:
            raise ValueError(f"placement gives no rank to the model {missing[0]!r}. List the ranks of every model.")
        placement = cls(size, {name: tuple(sorted(given[name])) for name in models})
        if idle := sorted(set(everyone) - set(union(placement.models.values()))):
            raise ValueError(f"placement leaves rank {idle[0]} without a model. Give it one, or lower `devices`.")
        return placement


def _check_ranks(name: str, ranks: Sequence[int], size: int) -> None:
    if not isinstance(ranks, Sequence) or any(type(rank) is not int for rank in ranks):
        raise TypeError(f"placement gives {name!r} the ranks {ranks!r}. Give a list of integers, such as [0, 1].")
    if unknown := [rank for rank in ranks if not 0 <= rank < size]:
        raise ValueError(
            f"placement puts {name!r} on rank {unknown[0]}, but the run has ranks 0 to {size - 1}."
            " Use those, or raise `devices`."
        )
    if len(set(ranks)) < len(ranks):
        raise ValueError(f"placement repeats a rank for {name!r}: {list(ranks)}. List each rank once.")
