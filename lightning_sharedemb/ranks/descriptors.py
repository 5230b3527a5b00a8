"""The remedy for a process that has run out of file descriptors."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

_REMEDY = "Raise `ulimit -n`, or run fewer ranks and DataLoader workers on each host."


def add_remedy(error: BaseException) -> None:
    """Change the error's message, if that is its cause. gloo and torch report it in errors of their own."""
    if os.strerror(errno.EMFILE) not in str(error) or "ulimit -n" in str(error):
        return
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror}. {_REMEDY}"
    elif len(error.args) == 1:
        error.args = (f"{error.args[0]}\n{_REMEDY}",)


@contextmanager
def with_remedy() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        add_remedy(error)
        raise
