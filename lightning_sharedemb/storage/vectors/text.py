"""The reader of word2vec text, GloVe and fastText ``.vec`` files: a token and its numbers on each line."""

import io
import itertools
import re
from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from lightning_sharedemb.storage.vectors.format import (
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
_LAYOUT = "Each line must be a token and its numbers, with spaces between, as word2vec, GloVe and fastText write them."


class TextReader(Reader):
    """A token and its numbers on each line."""

    unit = "line"
    _width_source = "the header promises"

    @override
    def read_header(self, size: int | None) -> None:
        self._lines = self._read_lines()
        first = next(self._lines, None)
        if first is None:
            raise self.error(f"the file is empty. {FETCH_AGAIN}")
        if header := HEADER.fullmatch(first):
            self.accept_header(int(header[1]), int(header[2]), len(" 0"), size)
            return
        self._lines = itertools.chain([first], self._lines)
        self._width_source = f"line {self.position} has"
        self.width = sum(1 for _ in itertools.takewhile(_LIKE_A_NUMBER.match, reversed(_fields(first)[1:])))
        if self.width == 0:
            raise self.error(f"{quote(first)} is neither a header nor a vector. {_LAYOUT}")
        if self.width > MAX_WIDTH:
            raise self.error(f"the row has {self.width} numbers, but a row can have {MAX_WIDTH} at most. {_LAYOUT}")

    @override
    def blocks(self, values: bool = True) -> Iterator[Block]:
        rows = 0
        only_numbers, fraction = self.promised is None, None
        while True:
            tokens, numbers, positions, size = [], [], [], 0
            for line in self._lines:
                if rows == self.promised:
                    raise self.too_long()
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
            if only_numbers and fraction is None:
                fraction = next((at for at, token in zip(positions, tokens) if not token.isdigit()), None)
            yield Block(tokens, self._parse(numbers, positions) if values else np.empty((len(tokens), 0), np.float32))
        if self.promised is not None and rows < self.promised:
            raise self.cut_short(rows)
        if only_numbers and fraction is not None:
            self.position = fraction
            raise self.error(
                "every line starts with a number, so this looks like a matrix without tokens. Save it with numpy.save "
                f"as .npy. If those numbers are tokens, add the first line '{rows} {self.width}'."
            )

    def _read_lines(self) -> Iterator[str]:
        """Yield the lines that are not blank, without their ends, and keep ``position`` on the current one."""
        # Undecodable bytes are kept as surrogates, so that their error can name the line.
        with io.TextIOWrapper(self.file, encoding="utf-8-sig", errors="surrogateescape") as text:
            while line := text.readline(MAX_LINE + 1):
                if not line.isascii() or "\0" in line:
                    self._check_encoding(line)
                if len(line) > MAX_LINE:
                    raise self.error(f"the line is longer than {MAX_LINE} characters. {_LAYOUT}")
                if content := line.rstrip(" \t\n"):
                    if content == line:
                        self.doubt = (
                            f"{self.path}, line {self.position}: the last line has no line end, so its last number "
                            "may be cut short. If the file is whole, add a line end to silence this."
                        )
                    yield content
                self.position += 1

    def _check_encoding(self, line: str) -> None:
        if bad := re.search("[\0\udc80-\udcff]", line):
            raise self.error(
                f"the byte 0x{ord(bad[0]) & 0xFF:02x} does not belong in UTF-8 text. If this is a vector file in "
                "another encoding, save it as UTF-8, as with `iconv -f latin1 -t utf-8` or `iconv -f utf-16 -t utf-8`. "
                "If it is UTF-8 with broken tokens, `iconv -c -f utf-8 -t utf-8` drops the stray bytes."
            )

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
                values = np.loadtxt(rows, dtype=np.float32, delimiter=" ", comments=None, ndmin=2)
        except ValueError:
            self.position, field = next(
                (at, field)
                for at, row in zip(positions, rows)
                for field in row.split(" ")
                if not NUMBER.fullmatch(field)
            )
            raise self.error(f"{quote(field)} is not a number like -0.25 or 1e-3. Correct it. {_LAYOUT}") from None
        for index in np.flatnonzero(np.isinf(values).any(axis=1)):
            for field in itertools.compress(rows[index].split(" "), np.isinf(values[index])):
                if "inf" not in field.lower():
                    self.position = positions[index]
                    raise self.error(
                        f"{quote(field)} is too large for float32. Correct it, or use a float64 .npy file."
                    )
        return values


def _fields(line: str) -> list[str]:
    return list(filter(None, line.replace("\t", " ").split(" ")))
