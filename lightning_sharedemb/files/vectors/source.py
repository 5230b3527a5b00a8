"""Getting at the bytes of a vector file, through its compression and the archive that holds it."""

import gzip
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple, Self

from fsspec.compression import compr

from lightning_sharedemb.files.paths import COPY_BYTES, PathLike, local_path, reading
from lightning_sharedemb.files.vectors.reporting import quote_some
from lightning_sharedemb.files.vectors.suffixes import compression, format_suffix

# fsspec's form. Its own tar:// knows no .tgz, and stops before the checksum of the compression.
_MEMBER_URL = re.compile(r"(?P<kind>zip|tar)://(?P<member>.+?)::(?P<archive>.+)")
# What macOS and Windows add to the folders that they pack.
_LITTER = re.compile(r"(^|/)(__MACOSX/.*|\._[^/]*|\.DS_Store|Thumbs\.db|desktop\.ini)$")


class _Member(NamedTuple):
    """A file in an archive, with its ``ZipInfo`` or ``TarInfo``."""

    name: str
    size: int
    entry: Any


class Source:
    """A stored file and, if that is an archive, the member to read."""

    def __init__(self, path: str) -> None:
        self._stored, self._wanted = path, None
        self.packing = "tar" if format_suffix(path) == ".tar" else compression(path)
        """The archive format or the compression."""
        if url := _MEMBER_URL.fullmatch(path):
            self.packing, self._wanted, self._stored = url.groups()

    @property
    def suffix(self) -> str:
        """The suffix that names the format. A member without one takes that of its archive, as in ``a.bin.zip``."""
        return (format_suffix(self._member.name) if self._member else "") or format_suffix(self._stored)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        member = self._member
        with reading(self._stored) as stored, _decompressed(self._stored, stored) as file:
            if member is None:
                yield file
                return
            with _reading_archive():
                if self.packing == "zip":
                    opened: Any = zipfile.ZipFile(file).open(member.entry)  # noqa: SIM115
                else:
                    opened = tarfile.TarFile(fileobj=file).extractfile(member.entry)
            with opened, _decompressed(member.name, opened) as inner:
                yield inner

    @cached_property
    def _member(self) -> _Member | None:
        if self.packing not in ("zip", "tar"):
            return None
        path = self._stored
        with reading(path) as stored, _decompressed(path, stored) as file, _reading_archive():
            members = list(_zip_members(file) if self.packing == "zip" else _tar_members(file))
        files = [member for member in members if not _LITTER.search(member.name)]
        names = quote_some([member.name for member in files])
        if self._wanted is not None:
            for member in reversed(members):  # As in tar, a later member replaces an earlier one of the same name.
                if PurePosixPath("/", member.name) == PurePosixPath("/", self._wanted):
                    return member
            raise FileNotFoundError(f"{path} holds no file {self._wanted!r}. Name one that it holds: {names}.")
        if not files:
            raise ValueError(f"{path} holds no files. Download or write it again.")
        if len(files) > 1:
            largest = max(files, key=lambda member: member.size)
            example = f"{self.packing}://{largest.name[:300]}::{path}"
            raise ValueError(f"{path} holds {len(files)} files: {names}. Unpack it, or name one, as in {example!r}.")
        return files[0]


def absolute_name(path: PathLike) -> str:
    """Return a name for the file that holds after a change of the working folder."""
    name = os.fspath(path)
    if url := _MEMBER_URL.fullmatch(name):
        return f"{url['kind']}://{url['member']}::{absolute_name(url['archive'])}"
    return local_path(name) or name


def is_packing_error(error: Exception) -> bool:
    """Tell a damaged archive or compressed stream from a fault of the disk or network."""
    if type(error) is OSError:  # As bz2 raises it.
        return error.errno is None
    # zipfile raises RuntimeError, or its subclass NotImplementedError, for encryption and unknown methods.
    of_archives = zipfile.BadZipFile | RuntimeError | tarfile.TarError
    return isinstance(error, EOFError | gzip.BadGzipFile | zlib.error | lzma.LZMAError | of_archives)


@contextmanager
def _reading_archive() -> Iterator[None]:
    """Make packing errors of those that damaged names and offsets cause."""
    try:
        yield
    except (ValueError, OSError, OverflowError) as error:
        raise RuntimeError(error) from error


def _decompressed(name: str, file: IO[bytes]) -> IO[bytes]:
    codec = compression(name)
    if codec is None or codec == "zip":  # Of several files in a zip, fsspec would take the first in silence.
        return file
    return compr[codec](file, mode="rb")


def _zip_members(file: IO[bytes]) -> Iterator[_Member]:
    for entry in zipfile.ZipFile(file).infolist():
        if not entry.filename.endswith("/"):
            yield _Member(entry.filename, entry.file_size, entry)


class _CheckedHeader(tarfile.TarInfo):
    """tarfile would take an invalid header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.InvalidHeaderError as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from error


def _tar_members(file: IO[bytes]) -> Iterator[_Member]:
    for entry in tarfile.TarFile(fileobj=file, tarinfo=_CheckedHeader):
        if entry.size < 0:  # Older Pythons would go round in circles.
            raise tarfile.ReadError("a member has a negative size")
        if entry.isfile():
            yield _Member(str(PurePosixPath(entry.name)), entry.size, entry)
    if any(file.read(tarfile.BLOCKSIZE)):  # tarfile stops at the first empty block, and an archive ends with two.
        raise tarfile.ReadError("a member's header is invalid")
    while file.read(COPY_BYTES):  # The checksum of the compression comes after the end of the archive.
        pass
