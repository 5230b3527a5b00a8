"""Writing a huge file without filling the system's cache with it."""

import os
import zlib
from contextlib import suppress
from typing import IO

from lightning_sharedemb.files.paths import COPY_BYTES

_LARGE_BYTES = 1 << 20
_CACHED_BYTES = 256 << 20


def write_through(file: IO[bytes], data: memoryview) -> int:
    """Write, and return the CRC.

    A large piece sets out for the disk at once, which then works while the rest is made. What was written long before
    it leaves the system's cache, so that a huge file does not push all else out.
    """
    crc = 0
    for start in range(0, len(data), COPY_BYTES):
        piece = data[start : start + COPY_BYTES]
        crc = zlib.crc32(piece, crc)
        file.write(piece)
        if len(piece) >= _LARGE_BYTES:
            position = file.tell() - len(piece)
            forget_cached(file, position, len(piece))
            if position > _CACHED_BYTES:
                forget_cached(file, position - _CACHED_BYTES, 2 * len(piece))
    return crc


def forget_cached(file: IO[bytes], start: int = 0, size: int = 0) -> None:
    """Ask the system to drop its copy of a file, or of a part. What is not on the disk yet stays, and is sent there."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
