"""The reader of word2vec text, GloVe and fastText ``.vec`` files: a token and its numbers on each line."""

import io
import itertools
import re
from collections.abc import Iterator

import numpy as np
import torch
from typing_extensions import override

from lightning_sharedemb.files.vectors.decoding import ENCODING_REMEDY, ERRORS_REMEDY, line_ends_before
from lightning_sharedemb.files.vectors.format import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    FETCH_AGAIN,
    MAX_LINE,
    MAX_WIDTH,
    Block,
    Reader,
    quote,
)

HEADER = re.compile(r"[ \t]*(\d{1,30})[ \t]+(\d{1,30})\s*", re.ASCII)
NUMBER = re.compile(r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity)", re.ASCII | re.IGNORECASE)
_LIKE_A_NUMBER = re.compile(r"[-+]?(?:\.?\d|(?:nan|inf|infinity)$)", re.ASCII | re.IGNORECASE)
# Only these two separate fields. Real tokens hold other white space, such as U+00A0 and U+0085.
_FIELD = re.compile(r"[^ \t]+")
_BYTE_ORDER_MARK = "\ufeff"
_LAYOUT = "Each line must be a token and its numbers, with spaces between, as word2vec, GloVe and fastText write them."


class TextReader(Reader):
    """Reads text that has a token and its numbers on each line, with or without a header."""

    unit = "line"
    _width_source = "the header promises"

    @override
    def read_header(self, size: int | None) -> None:
        self.dtype = getattr(torch, self.parsed_as.name)
        self._lines = self._read_lines()
        first = next(self._lines, None)
        if first is None:
            raise self.error(f"the file is empty. {FETCH_AGAIN}")
        if header := HEADER.fullmatch(first):
            self.accept_header(int(header[1]), int(header[2]), len(" 0"), size)
            return
        self._lines = itertools.chain([first], self._lines)
        self._width_source = f"line {self.position} has"
        self.width = _numbers_at_end(first)
        if self.width == 0:
            raise self.error(f"{quote(first)} is neither a header nor a vector. {_LAYOUT}")
        if self.width > MAX_WIDTH:
            raise self.error(f"the row has {self.width} numbers, but a row can have {MAX_WIDTH} at most. {_LAYOUT}")

    @override
    def blocks(self, values: bool = True) -> Iterator[Block]:
        rows = 0
        # Without a header, tokens that are all numbers, and not all whole ones, are the first column of a matrix.
        only_numbers = self.promised is None
        first_fraction = None  # Its line.
        while True:
            tokens = []
            numbers = []
            positions = []
            size = 0
            for line in self._lines:
                if self.promised is not None and rows >= self.promised:
                    self._check_surplus(line, rows - self.promised)
                token, rest = self._split(line)
                tokens.append(token)
                numbers.append(rest)
                positions.append(self.position)
                rows += 1
                size += len(line)
                if size >= BLOCK_BYTES or len(tokens) == BLOCK_ROWS:
                    break
            if not tokens:
                break
            only_numbers = only_numbers and all(map(NUMBER.fullmatch, tokens))
            if only_numbers and first_fraction is None:
                first_fraction = next((at for at, token in zip(positions, tokens) if not token.isdigit()), None)
            if values:
                yield Block(tokens, self._parse(numbers, positions))
            else:
                yield Block(tokens, np.empty((len(tokens), 0), np.float32))
        if self.promised is not None and rows < self.promised:
            raise self.cut_short(rows)
        if only_numbers and first_fraction is not None:
            self.position = first_fraction
            raise self.error(
                "every line starts with a number, so this looks like a matrix without tokens. Save it with numpy.save "
                f"as .npy. If those numbers are tokens, add the first line '{rows} {self.width}'."
            )

    def _check_surplus(self, line: str, earlier: int) -> None:
        """Refuse a row that the header does not count, except the one ``<unk>`` that GloVe adds at the end."""
        fields = _fields(line)
        if earlier or fields[0] != "<unk>" or len(fields) != 1 + self.width:
            raise self.too_long()

    def _read_lines(self) -> Iterator[str]:
        """Yield the lines that are not blank, without their ends, and keep ``position`` on the current one."""
        for line in self._decode_lines():
            if "\0" in line:
                raise self.error(
                    "the line holds a NUL character, which does not belong in text. "
                    f"Check that this is a vector file, and is not damaged. {ENCODING_REMEDY}"
                )
            if len(line) > MAX_LINE:
                raise self.error(f"the line is longer than {MAX_LINE} characters. {_LAYOUT}")
            if self.position == 1:
                line = line.removeprefix(_BYTE_ORDER_MARK)
            if content := line.rstrip(" \t\n"):
                if content == line:
                    self.unended_line = self.position
                yield content
            self.position += 1

    def _decode_lines(self) -> Iterator[str]:
        encoding = self.decoding.encoding
        try:
            with io.TextIOWrapper(self.file, encoding, self.decoding.errors) as text:
                while line := text.readline(MAX_LINE + 1):
                    yield line
        except UnicodeDecodeError as error:
            self.position += line_ends_before(error)  # The decoder works ahead of the current line.
            raise self.error(
                f"the byte 0x{error.object[error.start]:02x} does not belong in {encoding} text ({error.reason}). "
                f"{ENCODING_REMEDY} {ERRORS_REMEDY}"
            ) from None
        except UnicodeError as error:  # As for UTF-16 without a byte-order mark.
            raise self.error(f"this is not {encoding} text ({error}). {ENCODING_REMEDY}") from None

    def _split(self, line: str) -> tuple[str, str]:
        """Return the token, and its ``width`` numbers with one space between each two."""
        token, _, rest = line.partition(" ")
        if rest and rest.count(" ") == self.width - 1 and "\t" not in line and "  " not in line:
            return token, rest
        fields = _fields(line)
        words = len(fields) - self.width
        if words == 0 and line[0] in " \t":  # gensim writes the empty token, and a space, as they are.
            return line[: line.index(fields[0]) - 1], " ".join(fields)
        # A token may hold spaces, as some of GloVe's do, but one that holds a number can't be told from a long row.
        if words < 1 or any(map(_LIKE_A_NUMBER.match, fields[1:words])):
            raise self.error(
                f"{len(fields) - 1} fields follow the token {quote(fields[0])}, but {self._width_source} "
                f"{self.width} numbers. Correct the line. If the file is cut short, download or write it again."
            )
        last_word = next(itertools.islice(_FIELD.finditer(line), words - 1, None))
        return line[: last_word.end()].lstrip(" \t"), " ".join(fields[words:])

    def _parse(self, rows: list[str], positions: list[int]) -> np.ndarray:
        try:
            with np.errstate(over="ignore"):
                values = np.loadtxt(rows, dtype=self.parsed_as, delimiter=" ", comments=None, ndmin=2)
        except ValueError:
            self.position, field = next(_bad_fields(rows, positions))
            raise self.error(f"{quote(field)} is not a number like -0.25 or 1e-3. Correct it. {_LAYOUT}") from None
        for index in np.flatnonzero(np.isinf(values).any(axis=1)):
            for field in itertools.compress(rows[index].split(" "), np.isinf(values[index])):
                if "inf" not in field.lower():
                    self.position = positions[index]
                    remedy = ", or pass dtype=torch.float64" if self.dtype == torch.float32 else ""
                    raise self.error(f"{quote(field)} is too large for {self.parsed_as}. Correct it{remedy}.")
        return values


def _numbers_at_end(line: str) -> int:
    """Count the fields that look like numbers, from the end. The first field is a token, whatever it looks like."""
    count = 0
    for field in reversed(_fields(line)[1:]):
        if not _LIKE_A_NUMBER.match(field):
            break
        count += 1
    return count


def _bad_fields(rows: list[str], positions: list[int]) -> Iterator[tuple[int, str]]:
    """Yield the position of its row and the text of each field that is not a number."""
    for position, row in zip(positions, rows):
        for field in row.split(" "):
            if not NUMBER.fullmatch(field):
                yield position, field


def _fields(line: str) -> list[str]:
    return list(filter(None, line.replace("\t", " ").split(" ")))
