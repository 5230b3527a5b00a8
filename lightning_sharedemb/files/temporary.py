"""The hidden files that saves write beside their targets, and how to tell those that killed saves have left."""

import os
import re
import secrets
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO

from lightning_sharedemb.files.access import boot_id

with suppress(ImportError):  # Windows, where no folder counts as shared by hosts
    import fcntl

_NAME = re.compile(r"\.sharedemb-[0-9a-f]{8}-(?P<host>[0-9a-f]{8})-(?P<process>\d{1,9})-[0-9a-f]{16}\.tmp")
_IDLE_SECONDS = 24 * 60 * 60


def prefix(target: str) -> str:
    """How the names of the hidden files for a target start."""
    return f".sharedemb-{zlib.crc32(os.fsencode(os.path.basename(target))):08x}-"


def new_name(target: str) -> str:
    """A name, without a folder, that tells which process writes the file."""
    return f"{prefix(target)}{_host()}-{os.getpid()}-{secrets.token_hex(8)}.tmp"


def is_abandoned(name: str, modified: Callable[[], float]) -> bool:
    """Whether a file is one of ours whose process has ended. Of another host's, only a day without a write says so."""
    found = _NAME.fullmatch(name)
    if found is None:
        return False
    if found["host"] == _host() and os.name == "posix":
        try:
            os.kill(int(found["process"]), 0)
        except ProcessLookupError:
            return True
        except PermissionError:  # It runs, as another user.
            pass
    return time.time() - modified() > _IDLE_SECONDS


def clear_abandoned(folder: str, by_locks: bool) -> None:
    """Remove what killed saves have left in a local folder. They had other targets too, if names count the steps."""
    with suppress(OSError):
        for name in filter(_NAME.fullmatch, os.listdir(folder)):
            path = os.path.join(folder, name)
            with suppress(OSError), ExitStack() as stack:
                is_free = _lock(stack.enter_context(open(path, "rb")), exclusive=False) if by_locks else None
                if is_free or (is_free is None and is_abandoned(name, partial(os.path.getmtime, path))):
                    os.unlink(path)


@contextmanager
def created(folder: str, target: str, mode: int, locked: bool) -> Iterator[IO[bytes]]:
    """Open a new hidden file, which the block may close and rename. Otherwise it is removed when the block ends."""
    while True:
        path = os.path.join(folder, new_name(target))
        try:
            with open(path, "x+b", opener=partial(os.open, mode=mode)) as file, ExitStack() as stack:
                if locked:
                    holder = stack.enter_context(open(os.dup(file.fileno()), "rb"))  # The lock outlasts `file`.
                    if _lock(holder, exclusive=True) is False or not os.path.exists(path):
                        continue  # Another save came before the lock, and took the file for an abandoned one.
                yield file
                return
        finally:
            with suppress(FileNotFoundError):
                os.unlink(path)


def _lock(file: IO[bytes], exclusive: bool) -> bool | None:
    """Return whether the lock was free, or ``None`` if the file system has no locks."""
    try:
        fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _host() -> str:
    """The same for processes that know each other by their ids, as those of two containers do not."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(boot_id() + socket.gethostname() + namespace)):08x}"
