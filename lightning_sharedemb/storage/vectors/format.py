"""What the readers and the writer of vector files share: limits, compression, progress and the reader's interface."""

import gzip
import lzma
import os
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, NamedTuple

import numpy as np
from fsspec.compression import compr
from fsspec.utils import infer_compression
from tqdm.auto import tqdm

from lightning_sharedemb.storage.files import reading

MAX_WIDTH = 100_000
MAX_TOKEN_BYTES = 1 << 16
MAX_LINE = 1 << 22
BLOCK_BYTES = 1 << 22
BLOCK_ROWS = 1 << 14
PROGRESS_DELAY_SECONDS = 2

FETCH_AGAIN = "Download or write the file again."


class Block(NamedTuple):
    """Consecutive rows of a file."""

    tokens: list[str]  # Empty in a format without tokens.
    values: np.ndarray


class Reader(ABC):
    """One pass over a vector file of one format."""

    unit = "row"
    has_tokens = True

    def __init__(self, path: str, file: IO[bytes]) -> None:
        self.path = path
        self.file = file
        self.position = 1  # The line or row that an error would be about.
        self.promised: int | None = None  # The rows that the header promises.
        self.width = 0
        self.doubt: str | None = None  # Something to warn of, once the whole file has been read.

    @abstractmethod
    def read_header(self, size: int | None) -> None:
        """Set ``promised`` and ``width``, and check them against the file's size if that is known."""

    @abstractmethod
    def blocks(self, values: bool = True) -> Iterator[Block]:
        """Yield every row, in blocks of about ``BLOCK_BYTES``. With ``values=False`` a block may have no columns."""

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.path}, {self.unit} {self.position}: {problem}")

    def accept_header(self, rows: int, width: int, least_bytes_per_number: int, size: int | None) -> None:
        promise = f"the header promises {rows} rows of {width} numbers"
        if rows < 1 or width < 1:
            raise self.error(f"{promise}, so there are no vectors. {FETCH_AGAIN}")
        if width > MAX_WIDTH:
            raise self.error(f"{promise}, but a row can have {MAX_WIDTH} at most. Check that this is a vector file.")
        if size is not None and rows * width * least_bytes_per_number > size:
            raise self.error(f"{promise}, but the file has only {size} bytes, so it is cut short. {FETCH_AGAIN}")
        self.promised, self.width = rows, width

    def cut_short(self, rows: int) -> ValueError:
        return self.error(
            f"the header promises {self.promised} rows, but the file ends after {rows}, so it is cut short. "
            f"{FETCH_AGAIN} If you removed rows, correct the header."
        )

    def too_long(self) -> ValueError:
        return self.error(f"the file goes on after the {self.promised} rows in its header. Correct the header.")


def format_suffix(path: str) -> str:
    """Return the suffix that names the format: ``.bin`` for ``words.bin.gz``."""
    name = path.split("::")[0] if "://" in path else path
    return os.path.splitext(os.path.splitext(name)[0] if compression(path) else name)[1].lower()


def compression(path: str) -> str | None:
    """Return fsspec's name for the compression that the suffix implies."""
    return infer_compression(path.split("::")[0] if "://" in path else path)


@contextmanager
def decompressing(path: str) -> Iterator[IO[bytes]]:
    """Open a file for reading, through the compression that its suffix implies."""
    with ExitStack() as stack:
        file = stack.enter_context(reading(path))
        if codec := compression(path):
            file = stack.enter_context(_only_member(path, file) if codec == "zip" else compr[codec](file, mode="rb"))
        yield file


def _only_member(path: str, file: IO[bytes]) -> IO[bytes]:
    """Open the one file in a zip. Of several, fsspec would take the first in silence."""
    try:
        archive = zipfile.ZipFile(file)
        names = archive.namelist()
        if len(names) == 1:
            return archive.open(names[0])
    except (ValueError, OSError, OverflowError) as error:  # From damaged names and offsets.
        raise zipfile.BadZipFile(error) from error
    example = f"zip://{names[0][:200] if names else 'NAME'}::{path}"
    raise ValueError(f"{path} holds {len(names)} files. Unpack it, or name one, as in {example!r}.")


def is_compression_error(error: Exception) -> bool:
    """Tell a damaged compressed stream from a fault of the disk or network."""
    if type(error) is OSError:  # As bz2 raises it.
        return error.errno is None
    # zipfile raises RuntimeError, or its subclass NotImplementedError, for encryption and unknown methods.
    return isinstance(
        error, EOFError | gzip.BadGzipFile | zlib.error | lzma.LZMAError | zipfile.BadZipFile | RuntimeError
    )


def progress(verb: str, path: str, rows: int | None) -> tqdm:
    """Return a progress bar that shows only once the work has taken a while."""
    description = f"{verb} {os.path.basename(path)}"
    return tqdm(desc=description, total=rows, unit=" rows", unit_scale=True, delay=PROGRESS_DELAY_SECONDS, leave=False)


def quote(text: object) -> str:
    """Show a piece of a file in an error, however long it is."""
    shown = repr(text)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."
