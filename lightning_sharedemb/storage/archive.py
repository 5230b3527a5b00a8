"""``torch.save`` archives that are replaced whole, mapped when read, and checked for damage.

A zip's own CRCs cover its entries, but not its headers or padding. So ``save`` adds a seal: a zip comment with the
CRC of the whole archive as torch wrote it. Other readers, ``torch.load`` among them, ignore the comment.
"""

import os
import shutil
import stat
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

import torch

from lightning_sharedemb.storage.files import COPY_BYTES, NO_ROOM, PathLike, local_path, reading, replacing

# A zip ends with a record of 22 bytes, whose last two give the length of the comment that follows it.
_END_RECORD, _END_RECORD_BYTES = b"PK\x05\x06", 22
_NO_COMMENT = b"\0\0"
# The pickled magic number that starts torch's format from before the zip, which has no checksum and can't be mapped.
_LEGACY_START = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


def save(obj: Any, path: PathLike) -> None:
    """Stream ``torch.save(obj)`` to ``path``. If that fails, the previous file stays whole."""
    with replacing(path) as file:
        write(obj, file)


def write(obj: Any, file: IO[bytes]) -> None:
    """Stream ``torch.save(obj)`` and its seal to an empty, seekable file."""
    sink = _ChecksumWriter(file)
    try:
        torch.save(obj, cast(IO[bytes], sink))
    finally:
        if sink.error is not None:
            raise sink.error from None
    file.seek(-len(_NO_COMMENT), os.SEEK_END)
    file.write(_seal(sink.crc))


def load(path: PathLike, *, weights_only: bool | None = None, verify: bool = True) -> Any:
    """Load an archive to the CPU, with its tensors mapped from the file.

    With ``verify``, the file is first read once, and damage is a ``ValueError``: any flipped bit in a file from
    ``save``, and any in the entries of a file from plain ``torch.save``.
    """
    with _local_file(path) as file:
        if file.read(len(_LEGACY_START)) == _LEGACY_START:
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=weights_only)
        _check(file, path, verify)
        file.seek(0)
        # torch maps only by name. This one is the file that was checked, even if it is unnamed or replaced by now.
        alias = f"/dev/fd/{file.fileno()}"
        name = alias if os.path.exists(alias) else local_path(path)
        try:
            return torch.load(name or file, map_location="cpu", weights_only=weights_only, mmap=name is not None)
        except RuntimeError as error:
            if not any(sign in str(error) for sign in ("PytorchStreamReader", "inline_container", "mmap can only")):
                raise
            raise _damaged(path, "torch can't read it as an archive") from error


class _ChecksumWriter:
    """Passes writes on and keeps their CRC, and the first error, which torch would bury under one of its own."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.crc = 0
        self.error: BaseException | None = None

    def write(self, data: memoryview) -> int:
        if self.error is None:
            try:
                for start in range(0, len(data), COPY_BYTES):
                    piece = data[start : start + COPY_BYTES]
                    self.crc = zlib.crc32(piece, self.crc)
                    self.file.write(piece)
            except BaseException as error:
                self.error = error
                raise
        return len(data)

    def flush(self) -> None:
        """Whoever opened the file flushes it."""


def _seal(crc: int) -> bytes:
    """Return what takes the place of an empty zip comment: a length and the text."""
    comment = b"lightning-sharedemb crc32 %08x" % crc
    return struct.pack("<H", len(comment)) + comment


def _check(file: IO[bytes], path: PathLike, verify: bool) -> None:
    size = file.seek(0, os.SEEK_END)
    blank = _seal(0)
    file.seek(max(size - len(blank), 0))
    tail = file.read()
    if len(tail) == len(blank) and tail.startswith(blank[:-8]):
        if verify and tail != _seal(zlib.crc32(_NO_COMMENT, _crc(file, size - len(blank)))):
            raise _damaged(path, "its checksum does not match its contents")
    elif tail[-_END_RECORD_BYTES:].startswith(_END_RECORD) and tail.endswith(_NO_COMMENT):
        if verify:
            _check_entries(file, path)
    else:  # A damaged seal comes here too, so it can't pass for a file that never had one.
        raise _damaged(path, "it is cut short, or is not a file from torch.save" if size else "it is empty")


def _crc(file: IO[bytes], size: int) -> int:
    file.seek(0)
    crc = 0
    for start in range(0, size, COPY_BYTES):
        crc = zlib.crc32(file.read(min(COPY_BYTES, size - start)), crc)
    return crc


def _check_entries(file: IO[bytes], path: PathLike) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            # zipfile reads an entry that is marked as a folder. torch skips it, and goes on with unwritten memory.
            if any(entry.file_size and entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY for entry in entries):
                raise zipfile.BadZipFile("a file is marked as a folder")
            # After torch.serialization.set_crc32_options(False), torch writes every CRC as zero.
            failed = archive.testzip() if any(entry.CRC for entry in entries) else None
    except Exception as error:  # zipfile meets damaged headers with errors of many types.
        raise _damaged(path, f"its zip headers can't be read ({error})") from error
    if failed is not None:
        raise _damaged(path, f"the checksum of its entry {failed!r} does not match")


def _damaged(path: PathLike, cause: str) -> ValueError:
    return ValueError(
        f"The checkpoint {os.fspath(path)} is damaged: {cause}. "
        "Copy it again from where it was written, or use an earlier checkpoint."
    )


@contextmanager
def _local_file(path: PathLike) -> Iterator[IO[bytes]]:
    """Open ``path``, or an unnamed local copy of it if it is remote."""
    with reading(path) as source:
        if local_path(path) is not None:
            yield source
            return
        try:
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(source, copy, COPY_BYTES)
                copy.seek(0)
                yield copy
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            raise OSError(
                error.errno,
                f"Could not copy {os.fspath(path)} to {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space there, or set TMPDIR to a folder on another disk.",
            ) from error
