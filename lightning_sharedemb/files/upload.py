"""Replace a file on a remote file system, so that an upload that is cut off leaves the previous one whole."""

import errno
import os
import posixpath
import secrets
import shutil
from contextlib import suppress
from typing import IO, Any

from fsspec import AbstractFileSystem

from lightning_sharedemb.files import temporary
from lightning_sharedemb.files.paths import COPY_BYTES, name_of

_S3 = {"s3", "s3a"}
_OBJECT_STORES = {*_S3, "gs", "gcs", "abfs", "abfss", "az"}
"""These show an upload only once it is whole, and a move would copy it."""
_S3_PARTS = 10_000
_S3_PART_BYTES = 50 << 20
"""What s3fs takes by default. Before 2025.12 it does so even where that makes too many parts."""


def upload(file: IO[bytes], filesystem: AbstractFileSystem, name: str) -> None:
    """Make the contents of a local file those of ``name``."""
    folder = posixpath.dirname(name)
    with suppress(PermissionError):  # One may be allowed to write in a bucket but not to create it.
        filesystem.makedirs(folder or "/", exist_ok=True)
    if _protocols(filesystem) & _OBJECT_STORES and filesystem.async_impl and name_of(file):
        _send(file, filesystem, name)
        return
    before = _details(filesystem, name)
    if before is not None and before["type"] == "directory":
        raise OSError(errno.EISDIR, f"Could not write {name}: it is a folder. Give the name of a file.")
    hidden = posixpath.join(folder, temporary.new_name(name))
    is_whole = False
    try:
        _send(file, filesystem, hidden)
        is_whole = True
        _replace(file, filesystem, hidden, name)
    except BaseException as error:
        with suppress(Exception):  # The link may be down.
            if not is_whole or _details(filesystem, name) == before:
                is_whole = False
                filesystem.rm_file(hidden)
        if is_whole:
            error.add_note(f"The upload was whole. If {name} is missing or damaged, move {hidden} there.")
        raise
    # Only for this target, and after its save: until then, a hidden file may be the one whole copy.
    temporary.clear_abandoned(filesystem, folder, name)


def _send(file: IO[bytes], filesystem: AbstractFileSystem, name: str) -> None:
    size, source = file.seek(0, os.SEEK_END), name_of(file)
    file.seek(0)
    if filesystem.async_impl and source:  # It can size its parts only if it is given the file.
        options = {}
        if _protocols(filesystem) & _S3 and size > _S3_PARTS * _S3_PART_BYTES:
            options["chunksize"] = size // _S3_PARTS + 1
        filesystem.put_file(source, name, **options)
    else:
        with filesystem.open(name, "wb") as remote:
            shutil.copyfileobj(file, remote, COPY_BYTES)


def _replace(file: IO[bytes], filesystem: AbstractFileSystem, hidden: str, name: str) -> None:
    try:
        _move(filesystem, hidden, name)
    except NotImplementedError:  # The hidden copy stays until the second is whole.
        _send(file, filesystem, name)
        with suppress(NotImplementedError):
            filesystem.rm_file(hidden)
    except OSError as error:
        if error.errno not in (None, errno.EEXIST) or not filesystem.exists(name):
            raise
        _replace_in_two_moves(filesystem, hidden, name)


def _replace_in_two_moves(filesystem: AbstractFileSystem, hidden: str, name: str) -> None:
    """For SMB, WebHDFS and others whose move does not overwrite."""
    aside = f"{name}.previous-{secrets.token_hex(4)}"
    try:
        _move(filesystem, name, aside)
        _move(filesystem, hidden, name)
    except BaseException as error:
        try:
            if _details(filesystem, name) is None:
                _move(filesystem, aside, name)
        except Exception:
            error.add_note(f"If {name} is missing, the previous file is at {aside}.")
        raise
    filesystem.rm_file(aside)


def _move(filesystem: AbstractFileSystem, source: str, target: str) -> None:
    if getattr(filesystem.mv, "__func__", None) is AbstractFileSystem.mv:  # which would take the name for a pattern
        filesystem.cp_file(source, target)
        filesystem.rm_file(source)
    else:
        filesystem.mv(source, target)
    if _details(filesystem, source) is not None:  # WebHDFS reports no error.
        raise OSError(f"Could not move {source} to {target}. Check that you may rename files in that folder.")


def _details(filesystem: AbstractFileSystem, name: str) -> dict[str, Any] | None:
    filesystem.invalidate_cache()
    try:
        return dict(filesystem.info(name))
    except FileNotFoundError:
        return None


def _protocols(filesystem: AbstractFileSystem) -> set[str]:
    return {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)
