"""What the readers of all formats share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, AnyStr, NamedTuple

import numpy as np
from torch import Tensor

MAX_WIDTH = 100_000
CHUNK_BYTES = 1 << 20
CHUNK_ROWS = 1 << 14
FETCH_AGAIN = "Download or write the file again."


@dataclass(frozen=True)
class ReadOptions:
    """What the caller says about a file."""

    encoding: str
    errors: str
    parsed_as: np.dtype
    """The dtype in which text and integers are read."""


class Chunk(NamedTuple):
    """Consecutive rows of a file."""

    tokens: Sequence[str]
    """Empty if the file has none."""
    values: Callable[[], Tensor]
    """Reads their numbers, which takes far longer."""


class Reader(ABC):
    """One pass over a vector file of one format."""

    has_tokens = True
    unit = "line"

    def __init__(self, path: str, file: IO[bytes], options: ReadOptions) -> None:
        self.path = path
        self.file = file
        self.options = options
        self.position = 1
        """The line or row that an error would be about."""
        self.promised = 0
        """The rows that the header promises, if there is one."""
        self.width = 0
        self.unended_line: int | None = None
        """The last line of a text, if it has no line end."""

    @abstractmethod
    def read_header(self) -> None:
        """Set ``promised`` and ``width``."""

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """Yield every row, in chunks of about ``CHUNK_BYTES``."""

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.path}, {self.unit} {self.position}: {problem}")

    def accept_header(self, rows: int, width: int) -> None:
        promise = f"the header promises {rows} rows of {width} numbers"
        if rows < 1 or width < 1:
            raise self.error(f"{promise}, so there are no vectors. {FETCH_AGAIN}")
        if width > MAX_WIDTH:
            raise self.error(f"{promise}, but a row can have {MAX_WIDTH} at most. Check that this is a vector file.")
        self.promised, self.width = rows, width

    def cut_short(self, rows: int) -> ValueError:
        return self.error(
            f"the header promises {self.promised} rows, but the file ends after {rows}, so it is cut short. "
            f"{FETCH_AGAIN} If you removed rows, correct the header."
        )

    def in_chunks(
        self, rows: Iterator[tuple[str, AnyStr]], parse: Callable[[list[AnyStr], list[int]], Tensor]
    ) -> Iterator[Chunk]:
        """Group tokens and their numbers as the file has them. ``parse`` gets those, and the rows' positions."""
        tokens, numbers, positions, size = [], [], [], 0
        for token, rest in rows:
            tokens.append(token)
            numbers.append(rest)
            positions.append(self.position)
            size += len(token) + len(rest)
            if size >= CHUNK_BYTES or len(tokens) == CHUNK_ROWS:
                yield Chunk(tokens, partial(parse, numbers, positions))
                tokens, numbers, positions, size = [], [], [], 0
        if tokens:
            yield Chunk(tokens, partial(parse, numbers, positions))
