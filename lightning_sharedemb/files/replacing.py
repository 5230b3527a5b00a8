"""Replacing a file without ever exposing half of it."""

import errno
import os
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from lightning_sharedemb.files import temporary
from lightning_sharedemb.files.access import is_shared_by_hosts
from lightning_sharedemb.files.paths import PathLike, explaining_full_disk, local_path, resolve
from lightning_sharedemb.files.permissions import PRIVATE, copy_permissions
from lightning_sharedemb.files.upload import upload


@contextmanager
def replacing(path: PathLike, follow_link: bool = True) -> Iterator[IO[bytes]]:
    """Give a file, to write and read, that takes the place of ``path`` when the block ends without an error.

    Until then the previous file stays whole. Where the system has ``O_TMPFILE`` the new file has no name until it
    is complete, so a killed process leaves no part of it. Elsewhere the next save removes what is left. As with
    ``open``, a file keeps its permissions, and with ``follow_link`` a symbolic link stays while its target changes.
    A remote file is written in the system's temporary folder, then uploaded.
    """
    with explaining_full_target(path), replacing_in(*resolve(path), follow_link) as file:
        yield file


def explaining_full_target(path: PathLike) -> AbstractContextManager[None]:
    local = local_path(path)
    place = f"there and in {tempfile.gettempdir()}" if local is None else f"in {os.path.dirname(local)}"
    remedy = f"Any previous file of that name is unchanged. Free some space {place}, or save to another disk."
    return explaining_full_disk(f"write {os.fspath(path)}", remedy)


@contextmanager
def replacing_in(filesystem: AbstractFileSystem, name: str, follow_link: bool) -> Iterator[IO[bytes]]:
    """:func:`replacing` on a file system. Behind a ``dir://`` or a cache, the one that holds the file decides how."""
    if isinstance(filesystem, LocalFileSystem):
        with _renaming(name, follow_link) as file:
            yield file
    elif isinstance(filesystem, DirFileSystem):
        with replacing_in(filesystem.fs, posixpath.join(filesystem.path, name.lstrip("/")), follow_link) as file:
            yield file
    elif isinstance(filesystem, CachingFileSystem):
        with replacing_in(filesystem.fs, name, follow_link) as file:
            yield file
        filesystem.pop_from_cache(name)
        with suppress(FileNotFoundError):  # simplecache keeps no list of its files, so it has popped nothing.
            os.unlink(os.path.join(filesystem.storage[-1], filesystem.hash_name(name)))
    else:
        with tempfile.TemporaryFile() as file:
            yield file
            file.flush()
            upload(file, filesystem, name)


@contextmanager
def _renaming(name: str, follow_link: bool) -> Iterator[IO[bytes]]:
    target = os.path.realpath(name) if follow_link else name
    exists = os.path.exists(target)
    if exists and not os.path.isfile(target):
        code = errno.EISDIR if os.path.isdir(target) else errno.EINVAL
        raise OSError(code, f"Could not write {name}: it is a folder or a device. Give the name of a file.")
    folder = os.path.dirname(target)
    os.makedirs(folder, exist_ok=True)
    temporary.clear_abandoned(LocalFileSystem(), folder)  # of every target, since names may count the steps
    hidden = os.path.join(folder, temporary.new_name(target))
    mode = PRIVATE if exists else 0o666
    unnamed = _open_unnamed(folder, mode)
    try:
        with open(hidden if unnamed is None else unnamed, "x+b", opener=partial(os.open, mode=mode)) as file:
            copy_permissions(target, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:
                # Without src_dir_fd, which is otherwise unused, Python calls link(), and that follows no link of /proc.
                os.link(f"/proc/self/fd/{unnamed}", hidden, src_dir_fd=unnamed, follow_symlinks=True)
        os.replace(hidden, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(hidden)
    _sync_folder(folder)


def _open_unnamed(folder: str, mode: int) -> int | None:
    """Open a new file without a name, if possible. Not where other hosts may write their parts, since they need one."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd") and not is_shared_by_hosts(folder):
        with suppress(OSError):  # Not every file system has it. A real fault shows again with the named file.
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def _sync_folder(folder: str) -> None:
    """Make a new name survive a power cut, on the systems that can sync a folder."""
    with suppress(OSError), ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        os.fsync(descriptor)
