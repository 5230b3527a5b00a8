"""Opening local and remote files, and explaining a full disk."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]

COPY_BYTES = 4 << 20
SET_TMPDIR = "Free some space there, or set TMPDIR to a folder on another disk."
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def resolve(path: PathLike) -> tuple[AbstractFileSystem, str]:
    """Return the file system of ``path`` and the name there. Nothing in a name is a pattern."""
    name = os.fspath(path)
    if "://" in name:
        return url_to_fs(name)
    return LocalFileSystem(), os.path.abspath(os.path.expanduser(name))


def local_path(path: PathLike) -> str | None:
    """Return the absolute name of a local file, or ``None`` for a remote one."""
    filesystem, name = resolve(path)
    return name if isinstance(filesystem, LocalFileSystem) else None


@contextmanager
def reading(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a local or remote file for reading."""
    filesystem, name = resolve(path)  # Held until the end: an archive's file system closes its files when dropped.
    open_file = open if isinstance(filesystem, LocalFileSystem) else filesystem.open
    with open_file(name, "rb") as file:
        yield file


@contextmanager
def reading_locally(path: PathLike) -> Iterator[IO[bytes]]:
    """Open ``path``, or a local copy of it if it is remote."""
    with reading(path) as source, nullcontext(source) if local_path(path) else local_copy(source, path) as file:
        yield file


@contextmanager
def local_copy(source: IO[bytes], path: PathLike) -> Iterator[IO[bytes]]:
    """Copy a stream to a private temporary file. On Linux that has no name, so a killed process leaves nothing."""
    temporary_file = tempfile.TemporaryFile if sys.platform == "linux" else tempfile.NamedTemporaryFile
    with temporary_file() as copy:
        with explaining_full_disk(f"copy {os.fspath(path)} to {tempfile.gettempdir()}", SET_TMPDIR):
            shutil.copyfileobj(source, copy, COPY_BYTES)
            copy.flush()
        yield copy


def own_name(file: IO[bytes]) -> str | None:
    """The name by which a file was opened, or ``None`` if it was opened by a descriptor."""
    return file.name if isinstance(file.name, str) else None


def name_of(file: IO[bytes]) -> str | None:
    """Return a name for code that opens an open file again. On Unix it holds even if the file has no other by now."""
    alias = f"/dev/fd/{file.fileno()}"
    return alias if os.path.exists(alias) else own_name(file)


@contextmanager
def explaining_full_disk(action: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(error.errno, f"Could not {action}: {os.strerror(error.errno)}. {remedy}") from error
