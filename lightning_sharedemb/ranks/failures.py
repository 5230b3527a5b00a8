"""What a rank that fails tells the others, so that they raise the same error."""

import builtins
import errno
import os
from collections import Counter
from typing import NamedTuple

from lightning_sharedemb.ranks.placement import Ranks


class RelayedError(NamedTuple):
    """An error as it travels to other ranks: the name of its nearest built-in class, and the argument for that.

    The error itself may not pickle, or may hold large tensors.
    """

    kind: str
    argument: str | int | None

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "RelayedError":
        if "relayed" in vars(error):
            return vars(error)["relayed"]
        if isinstance(error, SystemExit):
            code = error.code if isinstance(error.code, int | None) else str(error.code)
            return cls("SystemExit", code)
        kind = next(base.__name__ for base in type(error).__mro__ if _is_plain(base))
        if kind == "Exception":
            kind = "RuntimeError"
        return cls(kind, f"{error} [{type(error).__name__} on rank {rank}]")

    def rebuilt(self) -> BaseException:
        error = getattr(builtins, self.kind)(self.argument)
        error.relayed = self
        return error


class Notice(NamedTuple):
    """Tells the other ranks that a rank has failed, and how far it had come in that generation."""

    rank: int
    generation: int
    error: RelayedError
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


def with_remedy(error: BaseException) -> BaseException:
    """Add a remedy to the error if its cause is too many open files, which gloo and torch report in their own way."""
    remedy = "Raise `ulimit -n`, or run fewer ranks and DataLoader workers on each host."
    if os.strerror(errno.EMFILE) in str(error) and "ulimit -n" not in str(error):
        if isinstance(error, OSError) and error.strerror:
            error.strerror = f"{error.strerror}. {remedy}"
        elif len(error.args) == 1:
            error.args = (f"{error.args[0]}\n{remedy}",)
    return error


def _is_plain(kind: type) -> bool:
    """Whether it is a built-in error that another rank can make from a message, and raise anywhere."""
    return kind.__module__ == "builtins" and not issubclass(kind, UnicodeError | BaseExceptionGroup | StopIteration)
