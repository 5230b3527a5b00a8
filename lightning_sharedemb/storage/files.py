"""Local and remote files, and replacing one without ever exposing half of it."""

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]

COPY_BYTES = 4 << 20
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
    with open(name, "rb") if isinstance(filesystem, LocalFileSystem) else filesystem.open(name, "rb") as file:
        yield file


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Give a seekable binary file that takes the place of ``path`` when the block ends without an error.

    Until then the previous file stays whole. Where the system has ``O_TMPFILE`` the new file has no name until it
    is complete, so a killed process leaves no part of it. A remote file is written in the system's temporary folder,
    then uploaded in a transaction.
    """
    local = local_path(path)
    try:
        with _uploading(path) if local is None else _renaming(local) as file:
            yield file
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        place = f"there and in {tempfile.gettempdir()}" if local is None else f"in {os.path.dirname(local)}"
        raise OSError(
            error.errno,
            f"Could not write {os.fspath(path)}: {error.strerror}. Any previous file of that name is unchanged. "
            f"Free some space {place}, or save to another disk.",
        ) from error


@contextmanager
def _uploading(path: PathLike) -> Iterator[IO[bytes]]:
    filesystem, name = resolve(path)
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        with suppress(PermissionError):  # One may be allowed to write in a bucket but not to create it.
            filesystem.makedirs(name.rpartition("/")[0] or "/", exist_ok=True)
        with filesystem.transaction, filesystem.open(name, "wb") as remote:
            shutil.copyfileobj(file, remote, COPY_BYTES)


@contextmanager
def _renaming(target: str) -> Iterator[IO[bytes]]:
    if os.path.exists(target) and not os.path.isfile(target):
        code = errno.EISDIR if os.path.isdir(target) else errno.EINVAL
        raise OSError(code, f"Could not write {target}: it is a folder or a device. Give the name of a file.")
    folder = os.path.dirname(target)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f".{uuid.uuid4().hex}.tmp")
    unnamed = _open_unnamed(folder)
    try:
        with open(temporary, "xb") if unnamed is None else open(unnamed, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:
                # A link can't overwrite, so an existing target takes a second name and a rename.
                try:
                    _link(unnamed, target)
                except FileExistsError:
                    _link(unnamed, temporary)
                    os.replace(temporary, target)
        if unnamed is None:
            os.replace(temporary, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
    _sync_folder(folder)


def _open_unnamed(folder: str) -> int | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):  # Not every file system has it. A real fault shows again with the named file.
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def _link(descriptor: int, name: str) -> None:
    # src_dir_fd is unused for an absolute path, but without it Python calls link(), which does not follow /proc's link.
    os.link(f"/proc/self/fd/{descriptor}", name, src_dir_fd=descriptor, follow_symlinks=True)


def _sync_folder(folder: str) -> None:
    """Make a new name survive a power cut, on the systems that can sync a folder."""
    with suppress(OSError), ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        os.fsync(descriptor)
