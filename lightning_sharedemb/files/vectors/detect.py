"""Choosing the reader for a vector file."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from lightning_sharedemb.files.paths import local_copy, local_path
from lightning_sharedemb.files.vectors.arrays import ArrayReader, NpyReader, SafetensorsReader
from lightning_sharedemb.files.vectors.binary import Word2VecReader
from lightning_sharedemb.files.vectors.reader import Reader, ReadOptions
from lightning_sharedemb.files.vectors.source import Source, is_packing_error
from lightning_sharedemb.files.vectors.text import HEADER, MAX_LINE, NUMBER, TextReader

_SAMPLE_LINES = 5
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_SAFETENSORS_START = re.compile(rb'.{4}\x00{4}\{\s*["}]', re.DOTALL)  # A length in 8 bytes, then JSON.
_TAR_HEADER = re.compile(rb".{257}ustar(\x0000|  \x00)", re.DOTALL)
_OTHER_KINDS = {
    b"\xba\x16O/": "a fastText model. Use the .vec file that fastText wrote beside it.",
    b"\x1f\x8b": "compressed with gzip. Unpack it, or end its name with .gz.",
    b"BZh91AY": "compressed with bzip2. Unpack it, or end its name with .bz2.",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or end its name with .xz.",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it.",
    b"PK\x03\x04": "a zip archive, as .npz files and checkpoints are. Unpack it, or load it and use from_pretrained.",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`.",
    **dict.fromkeys(
        (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
        "a pickle, such as a gensim model. Load it there, and export its vectors with save_word2vec_format.",
    ),
}


@contextmanager
def open_reader(path: str, options: ReadOptions) -> Iterator[Reader]:
    """Open a vector file and read its header. Damage to its packing is a ``ValueError`` throughout the block."""
    source, reader = Source(path), None
    try:
        with source.open() as file:
            kind = _detect(path, source.suffix, file.read(MAX_LINE), options.encoding)
        with source.open() as file, ExitStack() as stack:  # Opened twice, since not every stream can seek.
            if issubclass(kind, ArrayReader) and (source.packing or not local_path(path)):
                file = stack.enter_context(local_copy(file, path))
            reader = kind(path, file, options)
            reader.read_header()
            yield reader
    except Exception as error:
        if not (source.packing and is_packing_error(error)):
            raise
        place = "line 1" if reader is None else f"{reader.unit} {reader.position}"
        raise ValueError(
            f"{path}, {place} or later: the file is cut short, damaged or not {source.packing} data ({error}). "
            "Download or write it again, or correct its suffix."
        ) from error


def _detect(path: str, suffix: str, start: bytes, encoding: str) -> type[Reader]:
    """Go by the contents where they are clear, and by the suffix otherwise.

    The word2vec tool writes text or binary under any name, and text read as binary can pass every other check.
    """
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return NpyReader
    if _SAFETENSORS_START.match(start):  # First, since a length can look like the mark of another kind.
        return SafetensorsReader
    _refuse_other_kinds(path, start)
    if not start:
        return TextReader
    if suffix == ".npy":
        raise ValueError(f"{path}, line 1: this is not a .npy file. Write it with numpy.save, or correct its suffix.")
    sample = start.split(b"\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    header = HEADER.fullmatch(sample[0].decode("latin-1"))
    if header is not None and all(_is_text_row(line, int(header[2])) for line in sample[1:]):
        return TextReader
    if suffix == ".safetensors":
        return SafetensorsReader
    looks_binary = _CONTROL_CHARACTER.search(b"\n".join(sample).decode(encoding, "replace")) is not None
    if header is None:
        return Word2VecReader if suffix == ".bin" and looks_binary else TextReader
    # A text file whose first row is sound has a fault further on, which its own reader reports best.
    looks_binary = looks_binary and not _is_text_row(sample[1], int(header[2]))
    return Word2VecReader if suffix == ".bin" or looks_binary else TextReader


def _refuse_other_kinds(path: str, start: bytes) -> None:
    for mark, kind in _OTHER_KINDS.items():
        if start.startswith(mark):
            raise ValueError(f"{path}, line 1: this is not a vector file, but {kind}")
    if _TAR_HEADER.match(start):
        raise ValueError(
            f"{path}, line 1: this is not a vector file, but a tar archive. "
            "Unpack it, or end its name with .tar, or with .tar.gz if it is compressed."
        )


def _is_text_row(line: bytes, width: int) -> bool:
    fields = re.split("[ \t]+", line.decode("latin-1").rstrip(" \t\r\n"))
    if fields == [""]:  # A blank line, or the end of the file.
        return True
    words = len(fields) - width
    return words > 0 and all(map(NUMBER.fullmatch, fields[words:]))
