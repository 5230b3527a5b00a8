"""The reader of word2vec text, GloVe and fastText ``.vec`` files: a token and its numbers on each line."""

import io
import itertools
import re
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.files.vectors.reader import FETCH_AGAIN, MAX_WIDTH, Chunk, Reader
from lightning_sharedemb.files.vectors.reporting import quote

MAX_LINE = 1 << 22
HEADER = re.compile(r"[ \t]*(\d{1,30})[ \t]+(\d{1,30})\s*", re.ASCII)
NUMBER = re.compile(r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity)", re.ASCII | re.IGNORECASE)
_LIKE_A_NUMBER = re.compile(r"[-+]?(?:\.?\d|(?:nan|inf|infinity)$)", re.ASCII | re.IGNORECASE)
# Only these two separate fields. Real tokens hold other white space, such as U+00A0 and U+0085.
_FIELD = re.compile(r"[^ \t]+")
_LINE_END = re.compile(r"\r\n?|\n")
_BYTE_ORDER_MARK = "\ufeff"
_ENCODING_REMEDY = "Pass the file's encoding, such as encoding='latin-1' or encoding='utf-16'."
ERRORS_REMEDY = "If only some tokens are broken, pass errors='replace' or errors='ignore'."
_LAYOUT = "Each line must be a token and its numbers, with spaces between, as word2vec, GloVe and fastText write them."


class TextReader(Reader):
    """Reads text that has a token and its numbers on each line, with or without a header."""

    _width_source = "the header promises"

    @override
    def read_header(self) -> None:
        self._lines = self._read_lines()
        first = next(self._lines, None)
        if first is None:
            raise self.error(f"the file is empty. {FETCH_AGAIN}")
        if header := HEADER.fullmatch(first):
            self.accept_header(int(header[1]), int(header[2]))
            return
        self._lines = itertools.chain([first], self._lines)
        self._width_source = f"line {self.position} has"
        self.width = _numbers_at_end(first)
        if self.width == 0:
            raise self.error(
                f"{quote(first)} is neither a header nor a vector. {_LAYOUT} "
                "If the file is in UTF-16, pass encoding='utf-16-le' or 'utf-16-be'."
            )
        if self.width > MAX_WIDTH:
            raise self.error(f"the row has {self.width} numbers, but a row can have {MAX_WIDTH} at most. {_LAYOUT}")

    @override
    def chunks(self) -> Iterator[Chunk]:
        return self.in_chunks(self._rows(), self._parse)

    def _rows(self) -> Iterator[tuple[str, str]]:
        count = 0
        # Without a header, tokens that are all numbers, and not all whole ones, are the first column of a matrix.
        only_numbers = not self.promised
        first_fraction = None  # Its line.
        for count, line in enumerate(self._lines, 1):
            if self.promised and count > self.promised:
                self._check_surplus(line, count)
            token, numbers = self._split(line)
            if "\0" in token:  # They may stand for whole rows, which only a header would count.
                raise self.error(f"the token holds NUL characters, as a gap in a download does. {FETCH_AGAIN}")
            only_numbers = only_numbers and NUMBER.fullmatch(token) is not None
            if only_numbers and first_fraction is None and not token.isdigit():
                first_fraction = self.position
            yield token, numbers
        if count < self.promised:
            raise self.cut_short(count)
        if only_numbers and first_fraction is not None:
            self.position = first_fraction
            raise self.error(
                "every line starts with a number, so this looks like a matrix without tokens. Save it with numpy.save "
                f"as .npy. If those numbers are tokens, add the first line '{count} {self.width}'."
            )

    def _check_surplus(self, line: str, count: int) -> None:
        """Refuse a row that the header does not count, except the one ``<unk>`` that GloVe adds at the end."""
        fields = _fields(line)
        if count > self.promised + 1 or fields[0] != "<unk>" or len(fields) != 1 + self.width:
            raise self.error(f"the file goes on after the {self.promised} rows in its header. Correct the header.")

    def _read_lines(self) -> Iterator[str]:
        """Yield the lines that are not blank, without their ends, and keep ``position`` on the current one."""
        encoding = self.options.encoding
        try:
            with io.TextIOWrapper(self.file, encoding, self.options.errors) as text:
                while line := text.readline(MAX_LINE + 1):
                    if len(line) > MAX_LINE:
                        raise self.error(f"the line is longer than {MAX_LINE} characters. {_LAYOUT}")
                    if self.position == 1:
                        line = line.removeprefix(_BYTE_ORDER_MARK)
                    if content := line.rstrip(" \t\n"):
                        if content == line:
                            self.unended_line = self.position
                        yield content
                    self.position += 1
        except UnicodeDecodeError as error:  # The decoder works ahead of the current line.
            self.position += len(_LINE_END.findall(error.object[: error.start].decode(error.encoding, "replace")))
            raise self.error(
                f"the byte 0x{error.object[error.start]:02x} does not belong in {encoding} text ({error.reason}). "
                f"{_ENCODING_REMEDY} {ERRORS_REMEDY}"
            ) from None
        except UnicodeError as error:  # As for UTF-16 without a byte-order mark.
            raise self.error(f"this is not {encoding} text ({error}). {_ENCODING_REMEDY}") from None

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

    def _parse(self, rows: list[str], positions: list[int]) -> Tensor:
        try:
            with np.errstate(over="ignore"):
                values = np.loadtxt(rows, dtype=self.options.parsed_as, delimiter=" ", comments=None, ndmin=2)
        except ValueError:
            self.position, field = next(_bad_fields(rows, positions))
            raise self.error(f"{quote(field)} is not a number like -0.25 or 1e-3. Correct it. {_LAYOUT}") from None
        for index in np.flatnonzero(np.isinf(values).any(axis=1)):
            for field in itertools.compress(rows[index].split(" "), np.isinf(values[index])):
                if "inf" not in field.lower():
                    self.position = positions[index]
                    remedy = ", or pass dtype=torch.float64" if values.dtype == np.float32 else ""
                    raise self.error(f"{quote(field)} is too large for {values.dtype}. Correct it{remedy}.")
        return torch.from_numpy(values)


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
