"""What a rank that fails tells the others, so that they raise the same error."""

import builtins
from collections import Counter
from typing import Any, NamedTuple

from lightning_sharedemb.distributed.placement import Ranks


class Description(NamedTuple):
    """The nearest built-in class and its argument. The error itself may not pickle, or may hold large tensors."""

    kind: str
    argument: Any

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Description":
        if "relayed" in vars(error):
            return vars(error)["relayed"]
        if isinstance(error, SystemExit):
            return cls("SystemExit", error.code if isinstance(error.code, int | None) else str(error.code))
        name = next(each.__name__ for each in type(error).__mro__ if _is_plain(each))
        return cls("RuntimeError" if name == "Exception" else name, f"{error} [{type(error).__name__} on rank {rank}]")

    def rebuilt(self) -> BaseException:
        error = getattr(builtins, self.kind)(self.argument)
        error.relayed = self
        return error


class Notice(NamedTuple):
    """A rank has failed, and how far it had come in that generation."""

    rank: int
    generation: int
    error: Description
    passed: Counter[Ranks]
    """The meetings that it has passed, by their ranks."""
    committed: Counter[Ranks]
    """The collectives and updates that it has finished, by their ranks."""
    is_final: bool
    """Whether it failed where the ranks cannot recover."""

    def ends_meeting(self, ranks: Ranks, passed: Counter[Ranks]) -> bool:
        """A meeting that the rank has passed must be passed by all, since it may have acted on it."""
        return self.rank in ranks and self.passed[ranks] <= passed[ranks]

    def lacks(self, committed: Counter[Ranks]) -> bool:
        """Whether the rank has left out a collective or an update that another has begun."""
        return any(self.rank in ranks and self.committed[ranks] < count for ranks, count in committed.items())

    def contradicts(self, other: "Notice") -> bool:
        return self.lacks(other.committed) or other.lacks(self.committed)


def _is_plain(kind: type) -> bool:
    return kind.__module__ == "builtins" and not issubclass(kind, UnicodeError | BaseExceptionGroup | StopIteration)
