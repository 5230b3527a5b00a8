"""The readers of word2vec binary and ``.npy`` files."""

import io
import re
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from typing_extensions import override

from lightning_sharedemb.files.vectors.decoding import ERRORS_REMEDY
from lightning_sharedemb.files.vectors.format import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    FETCH_AGAIN,
    MAX_TOKEN_BYTES,
    Block,
    Reader,
    quote,
)
from lightning_sharedemb.files.vectors.text import HEADER

MAX_HEADER_BYTES = 1 << 10
_MAX_NPY_HEADER_BYTES = 10_000  # As in numpy.
_NOT_IN_A_TOKEN = re.compile(rb"[\0\n]")
_OUT_OF_STEP = (
    "The header's width may be wrong, an earlier token may hold a space, or this may be a text file with a faulty row: "
    "then give it the suffix .txt. Otherwise download or write the file again."
)


class Word2VecReader(Reader):
    """Reads word2vec binary: a header line, then for each row a token, a space and little-endian float32s.

    The word2vec tool ends each row with a line feed, and gensim does not.
    """

    @override
    def read_header(self, size: int | None) -> None:
        self.unit = "line"
        header = HEADER.fullmatch(self.file.readline(MAX_HEADER_BYTES).decode("latin-1"))
        if header is None:
            raise self.error(
                "a word2vec binary file starts with a line such as '50000 300', and this one does not. "
                "If it is a fastText, GloVe or gensim model, use the .vec or .txt file of its vectors."
            )
        self.accept_header(int(header[1]), int(header[2]), 4, size)
        self.unit = "row"

    @override
    def blocks(self, values: bool = True) -> Iterator[Block]:
        assert self.promised is not None
        row_bytes = 4 * self.width
        longest_row = 1 + MAX_TOKEN_BYTES + 1 + row_bytes
        data = b""
        start = 0  # of the next row in `data`
        rows = 0
        expects_line_feed = False
        while rows < self.promised:
            tokens = []
            pieces = []
            size = 0
            last = min(rows + BLOCK_ROWS, self.promised)
            while rows < last and size < BLOCK_BYTES:
                self.position = rows + 1
                if len(data) - start < longest_row:
                    more = self.file.read(max(BLOCK_BYTES, longest_row))
                    if more:
                        data = data[start:] + more
                        start = 0
                has_line_feed = data.startswith(b"\n", start)
                if rows <= 1:  # What comes before the second row must come before all later ones.
                    expects_line_feed = has_line_feed
                if has_line_feed:
                    start += 1
                space = data.find(b" ", start, start + MAX_TOKEN_BYTES + 1)
                if space < 0 and len(data) - start > MAX_TOKEN_BYTES:
                    raise self.error(f"no token ends within {MAX_TOKEN_BYTES} bytes. {_OUT_OF_STEP}")
                end = space + 1 + row_bytes
                if space < 0 or end > len(data):
                    raise self.cut_short(rows)
                if has_line_feed != expects_line_feed or _NOT_IN_A_TOKEN.search(data, start, space):
                    raise self.error(f"a token should start here, but {quote(data[start:space])} does. {_OUT_OF_STEP}")
                tokens.append(self._decode(data[start:space]))
                pieces.append(data[space + 1 : end])
                size += end - start
                start = end
                rows += 1
            numbers = np.frombuffer(b"".join(pieces), "<f4").astype(np.float32)
            yield Block(tokens, numbers.reshape(len(tokens), self.width))
        rest = data[start:] + self.file.read(MAX_HEADER_BYTES)
        if rest.strip(b"\n") or self.file.read(1):
            raise self.error(f"the file goes on after the {rows} rows in its header. {_OUT_OF_STEP}")

    def _decode(self, token: bytes) -> str:
        try:
            return token.decode(self.decoding.encoding, self.decoding.errors)
        except UnicodeError:
            raise self.error(
                f"the token {quote(token)} is not {self.decoding.encoding} text. If it looks like a word, pass the "
                f"file's encoding, such as encoding='latin-1'. {ERRORS_REMEDY} If it does not look like one: "
                f"{_OUT_OF_STEP}"
            ) from None


class NpyReader(Reader):
    """Reads a two-dimensional array from ``numpy.save``. Nothing is ever unpickled."""

    has_tokens = False

    @override
    def read_header(self, size: int | None) -> None:
        shape, self._by_column, self._dtype = self._read_description()
        if len(shape) != 2 or self._dtype.kind not in "fiu" or self._dtype.itemsize > 8:
            raise self.error(
                f"the array has shape {quote(shape)} and dtype {quote(self._dtype.name)}. "
                "Save a two-dimensional array of float16, float32, float64 or integers."
            )
        self._native = self._dtype.newbyteorder("=") if self._dtype.kind == "f" else self.parsed_as
        self.dtype = getattr(torch, self._native.name)
        self._start = self.file.tell()
        self.accept_header(int(shape[0]), int(shape[1]), self._dtype.itemsize, size)
        self._block_rows = max(BLOCK_BYTES // (self.width * self._dtype.itemsize), 1)
        if self._by_column and size is None and shape[0] > self._block_rows:
            raise self.error(
                "the array is stored by column, which can't be streamed from a compressed file or an archive. "
                "Unpack the file, or save numpy.ascontiguousarray(array)."
            )

    @override
    def blocks(self, values: bool = True) -> Iterator[Block]:
        assert self.promised is not None
        for first in range(0, self.promised, self._block_rows):
            self.position = first + 1
            rows = min(self._block_rows, self.promised - first)
            yield Block([], self._read_rows(first, rows, self.promised).astype(self._native, order="C"))
        if self.file.read(1):
            self.position = self.promised + 1
            raise self.error(f"the file goes on after its {self.promised} rows. Save one array in it, with numpy.save.")

    def _read_description(self) -> tuple[tuple[int, ...], bool, np.dtype]:
        """Return the array's shape, whether it is stored by column, and its dtype."""
        is_version_1 = self.file.read(np.lib.format.MAGIC_LEN).endswith(b"\x01\x00")
        if is_version_1:
            length = self.file.read(2)
            parse = np.lib.format.read_array_header_1_0
        else:
            length = self.file.read(4)
            parse = np.lib.format.read_array_header_2_0
        text = self.file.read(min(int.from_bytes(length, "little"), _MAX_NPY_HEADER_BYTES))
        header = io.BytesIO(length + text)
        try:
            with warnings.catch_warnings(action="ignore"):  # Of headers from Python 2, and of damaged ones.
                return parse(header)
        except Exception as error:  # The header is Python source, and fails in all the ways that source can.
            raise self.error(f"the .npy header is cut short or damaged. {FETCH_AGAIN}") from error

    def _read_rows(self, first: int, rows: int, total: int) -> np.ndarray:
        item = self._dtype.itemsize
        if self._by_column and rows < total:
            columns = []
            for column in range(self.width):
                self.file.seek(self._start + (column * total + first) * item)
                columns.append(self.file.read(rows * item))
            data = b"".join(columns)
        else:
            data = self.file.read(rows * self.width * item)
        if len(data) < rows * self.width * item:
            whole_rows = first + len(data) // (self.width * item)
            self.position = whole_rows + 1
            raise self.cut_short(whole_rows)
        return np.frombuffer(data, self._dtype).reshape((rows, self.width), order="F" if self._by_column else "C")
