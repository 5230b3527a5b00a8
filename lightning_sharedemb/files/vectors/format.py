"""What the readers and the writer of vector files share: limits, progress and the reader's interface."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from lightning_sharedemb.files.vectors.decoding import Decoding

MAX_WIDTH = 100_000
MAX_TOKEN_BYTES = 1 << 16
MAX_LINE = 1 << 22
BLOCK_BYTES = 1 << 22
BLOCK_ROWS = 1 << 14
PROGRESS_DELAY_SECONDS = 2
_NAMES_SHOWN = 5
_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK"),  # Lightning and torchrun
    *("SLURM_PROCID", "JSM_NAMESPACE_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
)

FETCH_AGAIN = "Download or write the file again."


class Block(NamedTuple):
    """Consecutive rows of a file."""

    tokens: list[str]  # Empty in a format without tokens.
    values: np.ndarray  # Numbers of the reader's dtype, or integers with the same bits.


class Reader(ABC):
    """One pass over a vector file of one format."""

    unit = "row"
    has_tokens = True
    dtype = torch.float32

    def __init__(self, path: str, file: IO[bytes], decoding: Decoding, wanted: torch.dtype | None) -> None:
        self.path = path
        self.file = file
        self.decoding = decoding
        self.parsed_as = np.dtype(np.float64 if wanted == torch.float64 else np.float32)  # For text and integers.
        self.position = 1  # The line or row that an error would be about.
        self.promised: int | None = None  # The rows that the header promises.
        self.width = 0
        self.unended_line: int | None = None  # The last line of a text, if it has no line end.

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


def is_first_process() -> bool:
    """Whether this process reports for all. Every rank may read a file before there is a Trainer to number them."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return all(os.environ.get(name, "0") in ("0", "-1") for name in _RANK_VARIABLES)


def progress(verb: str, path: str, rows: int | None) -> tqdm:
    """Return a progress bar that shows only once the work has taken a while."""
    return tqdm(
        desc=f"{verb} {os.path.basename(path)}",
        total=rows,
        unit=" rows",
        unit_scale=True,
        delay=PROGRESS_DELAY_SECONDS,
        leave=False,
        disable=not is_first_process(),
    )


def quote(text: object) -> str:
    """Show a piece of a file in an error, however long it is."""
    shown = repr(text)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."


def quote_some(names: list[str]) -> str:
    """Show the first few of some names in an error."""
    shown = ", ".join(map(quote, names[:_NAMES_SHOWN]))
    if len(names) > _NAMES_SHOWN:
        return f"{shown} and {len(names) - _NAMES_SHOWN} more"
    return shown
