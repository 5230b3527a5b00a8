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
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, NamedTuple, Self

from fsspec.compression import compr
from typing_extensions import override

from lightning_sharedemb.files.paths import PathLike, local_path, reading
from lightning_sharedemb.files.vectors.reader import CHUNK_BYTES
from lightning_sharedemb.files.vectors.reporting import quote_some
from lightning_sharedemb.files.vectors.suffixes import compression, format_suffix

# fsspec's form. Its own tar:// knows no .tgz, and stops before the checksum of the compression.
_MEMBER_URL = re.compile(r"(?P<kind>zip|tar)://(?P<member>.+?)::(?P<archive>.+)")
# What macOS and Windows add to the folders that they pack.
_LITTER = re.compile(r"(^|/)(__MACOSX/.*|\._[^/]*|\.DS_Store|Thumbs\.db|desktop\.ini)$")


class _Member(NamedTuple):
    """A file in an archive."""

    name: str
    size: int
    entry: zipfile.ZipInfo | tarfile.TarInfo


@dataclass(frozen=True)
class Source:
    """A stored file and, if that is an archive, the member to read."""

    path: str
    member: _Member | None = None

    @classmethod
    def find(cls, path: str) -> Self:
        kind = packing(path)
        if url := _MEMBER_URL.fullmatch(path):
            return cls(url["archive"], _named_member(url["archive"], url["kind"], url["member"]))
        if kind in ("zip", "tar"):
            return cls(path, _only_member(path, kind))
        return cls(path)

    @property
    def suffix(self) -> str:
        """The suffix that names the format. A member without one takes that of its archive, as in ``a.bin.zip``."""
        if self.member is not None and (suffix := format_suffix(self.member.name)):
            return suffix
        return format_suffix(self.path)

    @property
    def is_plain_and_local(self) -> bool:
        return self.member is None and compression(self.path) is None and local_path(self.path) is not None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with reading(self.path) as stored, _decompressed(self.path, stored) as file:
            if self.member is None:
                yield file
            else:
                with _open_member(file, self.member) as member, _decompressed(self.member.name, member) as inner:
                    yield inner


def absolute_name(path: PathLike) -> str:
    """Return a name for the file that holds after a change of the working folder."""
    name = os.fspath(path)
    if url := _MEMBER_URL.fullmatch(name):
        return f"{url['kind']}://{url['member']}::{absolute_name(url['archive'])}"
    return local_path(name) or name


def packing(path: str) -> str | None:
    """Name the archive format or the compression that a path implies."""
    if url := _MEMBER_URL.fullmatch(path):
        return url["kind"]
    return "tar" if format_suffix(path) == ".tar" else compression(path)


def is_packing_error(error: Exception) -> bool:
    """Tell a damaged archive or compressed stream from a fault of the disk or network."""
    if type(error) is OSError:  # As bz2 raises it.
        return error.errno is None
    # zipfile raises RuntimeError, or its subclass NotImplementedError, for encryption and unknown methods.
    of_archives = zipfile.BadZipFile | RuntimeError | tarfile.TarError
    return isinstance(error, EOFError | gzip.BadGzipFile | zlib.error | lzma.LZMAError | of_archives)


def _decompressed(name: str, file: IO[bytes]) -> IO[bytes]:
    codec = compression(name)
    if codec is None or codec == "zip":  # Of several files in a zip, fsspec would take the first in silence.
        return file
    return compr[codec](file, mode="rb")


def _open_member(file: IO[bytes], member: _Member) -> IO[bytes]:
    if isinstance(member.entry, zipfile.ZipInfo):
        with _damage_as(zipfile.BadZipFile):
            return zipfile.ZipFile(file).open(member.entry)
    opened = tarfile.TarFile(fileobj=file).extractfile(member.entry)
    assert opened is not None
    return opened


def _members(path: str, kind: str) -> list[_Member]:
    with reading(path) as stored, _decompressed(path, stored) as file:
        return _zip_members(file) if kind == "zip" else _tar_members(file)


def _zip_members(file: IO[bytes]) -> list[_Member]:
    with _damage_as(zipfile.BadZipFile):
        entries = zipfile.ZipFile(file).infolist()
    return [_Member(entry.filename, entry.file_size, entry) for entry in entries if not entry.filename.endswith("/")]


class _StrictHeader(tarfile.TarInfo):
    """A tar header that is refused if it is damaged. tarfile would take it for the end of the archive."""

    @classmethod
    @override
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.InvalidHeaderError as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(error) from error


def _tar_members(file: IO[bytes]) -> list[_Member]:
    members = []
    with _damage_as(tarfile.ReadError):
        for entry in tarfile.TarFile(fileobj=file, tarinfo=_StrictHeader):
            if entry.size < 0:  # Older Pythons would go round in circles.
                raise tarfile.ReadError("a member has a negative size")
            if entry.isfile():
                members.append(_Member(str(PurePosixPath(entry.name)), entry.size, entry))
    while file.read(CHUNK_BYTES):  # The checksum of the compression comes after the end of the archive.
        pass
    return members


@contextmanager
def _damage_as(kind: type[Exception]) -> Iterator[None]:
    """Give one type to the errors that damaged names and offsets cause."""
    try:
        yield
    except (ValueError, OSError, OverflowError) as error:
        raise kind(error) from error


def _only_member(path: str, kind: str) -> _Member:
    files = _without_litter(_members(path, kind))
    if len(files) == 1:
        return files[0]
    if not files:
        raise ValueError(f"{path} holds no files. Download or write it again.")
    largest = max(files, key=lambda member: member.size)
    example = f"{kind}://{largest.name[:300]}::{path}"
    names = quote_some([member.name for member in files])
    raise ValueError(f"{path} holds {len(files)} files: {names}. Unpack it, or name one, as in {example!r}.")


def _named_member(path: str, kind: str, name: str) -> _Member:
    members = _members(path, kind)
    for member in reversed(members):  # As in tar, a later member replaces an earlier one of the same name.
        if PurePosixPath("/", member.name) == PurePosixPath("/", name):
            return member
    names = quote_some([member.name for member in _without_litter(members)])
    raise FileNotFoundError(f"{path} holds no file {name!r}. Name one that it holds: {names}.")


def _without_litter(members: list[_Member]) -> list[_Member]:
    return [member for member in members if not _LITTER.search(member.name)]
