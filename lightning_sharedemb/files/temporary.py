"""The hidden files that saves write beside their targets, and removing those that killed saves have left."""

import os
import posixpath
import re
import secrets
import socket
import time
import zlib
from contextlib import suppress

from fsspec import AbstractFileSystem

from lightning_sharedemb.files.access import boot_id

_NAME = re.compile(r"\.sharedemb-[0-9a-f]{8}-(?P<host>[0-9a-f]{8})-(?P<process>\d{1,9})-[0-9a-f]{16}\.tmp")
_IDLE_SECONDS = 24 * 60 * 60


def new_name(target: str) -> str:
    """A name, without a folder, that tells which process writes the file."""
    return f"{_prefix(target)}{_host()}-{os.getpid()}-{secrets.token_hex(8)}.tmp"


def clear_abandoned(
    filesystem: AbstractFileSystem, folder: str, target: str | None = None, idle_seconds: float = _IDLE_SECONDS
) -> None:
    """Remove the hidden files, of one target or of all, whose processes have ended. No save fails because of this.

    Of another host's file, only ``idle_seconds`` without a write say so.
    """
    names = []
    with suppress(Exception):
        names = hidden_names(filesystem, folder, target)
    for name in names:
        path, found = posixpath.join(folder, name), _NAME.fullmatch(name)
        assert found is not None
        with suppress(Exception):
            has_ended = found["host"] == _host() and _has_ended(int(found["process"]))
            if has_ended or time.time() - filesystem.modified(path).timestamp() > idle_seconds:
                filesystem.rm_file(path)


def hidden_names(filesystem: AbstractFileSystem, folder: str, target: str | None) -> list[str]:
    """Of one target or of all."""
    names = map(posixpath.basename, filesystem.ls(folder, detail=False))
    return [name for name in names if _NAME.fullmatch(name) and (target is None or name.startswith(_prefix(target)))]


def _prefix(target: str) -> str:
    return f".sharedemb-{zlib.crc32(os.fsencode(os.path.basename(target))):08x}-"


def _has_ended(process: int) -> bool:
    try:
        if os.name == "posix":  # On Windows this would kill it.
            os.kill(process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _host() -> str:
    """The same for processes that know each other by their ids, as those of two containers do not."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(boot_id() + socket.gethostname() + namespace)):08x}"
