"""Check an archive, with the ranks sharing the work, and map it."""

import os
import stat
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple

import torch

from lightning_sharedemb.base.memory import available_bytes, format_bytes
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.files.access import Access, Identity
from lightning_sharedemb.files.checkpoint import checksum, layout, mapped
from lightning_sharedemb.files.paths import PathLike, name_of, reading_locally
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point

# The pickled magic number that starts torch's format from before the zip, which has no checksum and can't be mapped.
_LEGACY_START = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_SIGNS_OF_DAMAGE = ("PytorchStreamReader", "inline_container", "mmap can only", "record size")
_ALIGNMENT = 16
_COPIED_BYTES = 16 << 20
_ONE_AT_A_TIME = threading.RLock()


class _Expected(NamedTuple):
    """The CRC that some bytes of a file must have."""

    span: range
    crc: int
    name: str
    suffix: bytes = b""
    """What the CRC counts after them."""


def load(
    path: PathLike, *, weights_only: bool | None = None, verify: bool = True, control: Control | None = None
) -> Any:
    """Load an archive to the CPU, with its tensors mapped from the file. With a ``control``, every rank calls it.

    With ``verify``, the file is first read once on each host, and damage is a ``ValueError``: any flipped bit in a
    sealed file, and any in the entries of a file from plain ``torch.save``.
    """
    control = control or Control()
    with control.together(), _opened(path, control) as file:
        expected, can_be_mapped = _inspect(file, path)
        if verify:
            _verify(file, path, expected, control)
        file.seek(0)
        try:
            if can_be_mapped and (name := name_of(file)):
                return _load_mapped(file, name, weights_only)
            return torch.load(file, map_location="cpu", weights_only=weights_only)
        except RuntimeError as error:
            if not any(sign in str(error) for sign in _SIGNS_OF_DAMAGE):
                raise
            raise _damaged(path, "torch can't read it as an archive") from error


@contextmanager
def _opened(path: PathLike, control: Control) -> Iterator[IO[bytes]]:
    """A host's ranks read the file that the first of them has opened, or fetched."""
    first = control.rank - control.rank % control.ranks_on_host
    with ExitStack() as stack:
        file: IO[bytes] | None
        if control.rank == first:
            file = stack.enter_context(reading_locally(path))
            control.gather(Point.LOAD, Access.of(file))
        else:
            access: Access = control.gather(Point.LOAD, None)[first]
            file = stack.enter_context(access.opened("rb"))
        if file is None:
            file = stack.enter_context(reading_locally(path))
        control.barrier(Point.LOAD)
        yield file


def _inspect(file: IO[bytes], path: PathLike) -> tuple[list[_Expected], bool]:
    """Return the file's checksums, and whether its tensors lie there as they would in memory."""
    file.seek(0)
    if file.read(len(_LEGACY_START)) == _LEGACY_START:
        return [], False
    size = file.seek(0, os.SEEK_END)
    start = file.seek(max(size - len(layout.seal(0)), 0))
    tail = file.read()
    if seal := layout.SEAL.fullmatch(tail):
        return [_Expected(range(start), int(seal[1], 16), "its contents", layout.NO_COMMENT)], True
    if tail[-layout.END_RECORD_BYTES :].startswith(layout.END_RECORD) and tail.endswith(layout.NO_COMMENT):
        return _inspect_entries(file, path)
    # A damaged seal comes here too, so it can't pass for a file that never had one.
    cause = "it is cut short, or is not a file from torch.save" if size else "it is empty"
    raise _damaged(path, cause)


def _inspect_entries(file: IO[bytes], path: PathLike) -> tuple[list[_Expected], bool]:
    """For a file from plain ``torch.save``. If a zip tool has packed it anew, it is checked here, as a whole."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = [entry for entry in archive.infolist() if entry.file_size]
            # zipfile reads an entry that is marked as a folder. torch skips it, and goes on with unwritten memory.
            if any(entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY for entry in entries):
                raise zipfile.BadZipFile("a file is marked as a folder")
            for entry in archive.infolist():
                archive.open(entry).close()  # which checks its header
            spans = [layout.data_span(file, entry) for entry in entries]
            is_repacked = any(_is_repacked(entry, span) for entry, span in zip(entries, spans))
            if is_repacked and (failed := archive.testzip()):
                raise zipfile.BadZipFile(f"the checksum of {failed!r} does not match")
    except Exception as error:  # zipfile meets damaged headers with errors of many types.
        raise _damaged(path, f"its zip entries can't be read ({error})") from error
    if is_repacked:
        _check_memory(path, sum(entry.file_size for entry in entries))
        return [], False
    if not any(entry.CRC for entry in entries):  # as after torch.serialization.set_crc32_options(False)
        return [], True
    return [_Expected(span, entry.CRC, f"its entry {entry.filename!r}") for entry, span in zip(entries, spans)], True


def _is_repacked(entry: zipfile.ZipInfo, span: range) -> bool:
    return entry.compress_type != zipfile.ZIP_STORED or len(span) != entry.file_size or span.start % _ALIGNMENT != 0


def _check_memory(path: PathLike, size: int) -> None:
    copies = Control.active.ranks_on_host if Control.active else 1
    needed = size * copies
    free = available_bytes(torch.device("cpu"))
    if free is not None and needed > free:
        raise MemoryError(
            f"A zip tool has repacked {os.fspath(path)}, so each rank must read all of it into memory. That takes"
            f" {format_bytes(needed)}, and {format_bytes(free)} is available. Use the file as it was saved, or load and"
            " save it again with torch on a larger machine."
        )


def _verify(file: IO[bytes], path: PathLike, expected: Sequence[_Expected], control: Control) -> None:
    """The ranks that have the same file open each check a share. A host may have a copy of its own."""
    identity = Identity.of(file.fileno())
    fingerprint = zlib.crc32(repr(expected).encode())
    identities, fingerprints = zip(*control.gather(Point.LOAD, (identity, fingerprint)))
    sharing = [rank for rank, theirs in enumerate(identities) if theirs == identity]
    place = sharing.index(control.rank)
    terms = []
    for part in expected:
        start = len(part.span) * place // len(sharing)
        stop = len(part.span) * (place + 1) // len(sharing)
        terms.append(checksum.term(checksum.read(file, part.span[start:stop]), len(part.span) - stop))
    all_terms = control.gather(Point.LOAD, terms)
    crcs = checksum.add_up(all_terms[rank] for rank in sharing)
    for part, crc in zip(expected, crcs):
        if zlib.crc32(part.suffix, crc) != part.crc:
            raise _damaged(path, f"the checksum of {part.name} does not match")
    control.barrier(Point.LOAD)
    if len(set(fingerprints)) > 1:
        raise ValueError(f"The hosts have different files at {os.fspath(path)}. Copy one checkpoint to all of them.")


def _load_mapped(file: IO[bytes], name: str, weights_only: bool | None) -> Any:
    """torch gets our mapping, since Linux refuses its own for a file that is larger than the host's memory."""
    memory, is_writable = mapped.map_privately(file.fileno(), os.fstat(file.fileno()).st_size)
    whole = mapped.as_tensor(memory, torch.uint8).untyped_storage()
    original = torch.UntypedStorage.from_file

    def from_file(filename: str, *args: Any, **kwargs: Any) -> Any:
        return whole if filename == name else original(filename, *args, **kwargs)

    def place(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        """A callback or a metric may keep a small tensor of the checkpoint, and change it in place."""
        return storage if is_writable or storage.nbytes() > _COPIED_BYTES else storage.clone()

    with _ONE_AT_A_TIME, patched(torch.UntypedStorage, from_file=staticmethod(from_file)):
        return torch.load(name, map_location=place, weights_only=weights_only, mmap=True)  # type: ignore[arg-type]


def _damaged(path: PathLike, cause: str) -> ValueError:
    return ValueError(
        f"The checkpoint {os.fspath(path)} is damaged: {cause}. "
        "Copy it again from where it was written, or use an earlier checkpoint."
    )
