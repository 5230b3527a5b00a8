"""The reader of word2vec binary files."""

import re
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.files.vectors.reader import CHUNK_BYTES, Chunk, Reader
from lightning_sharedemb.files.vectors.reporting import quote
from lightning_sharedemb.files.vectors.text import ERRORS_REMEDY, HEADER

MAX_TOKEN_BYTES = 1 << 16
_MAX_HEADER_BYTES = 1 << 10
_OUT_OF_STEP = (
    "The header's width may be wrong, an earlier token may hold a space, or this may be a text file with a faulty row: "
    "then give it the suffix .txt. Otherwise download or write the file again."
)


class Word2VecReader(Reader):
    """Reads word2vec binary: a header line, then for each row a token, a space and little-endian float32s.

    The word2vec tool ends each row with a line feed, and gensim does not.
    """

    @override
    def read_header(self) -> None:
        line, _, self._after_header = self.file.read(_MAX_HEADER_BYTES).partition(b"\n")
        header = HEADER.fullmatch(line.decode("latin-1"))
        if header is None:
            raise self.error(
                "a word2vec binary file starts with a line such as '50000 300', and this one does not. "
                "If it is a fastText, GloVe or gensim model, use the .vec or .txt file of its vectors."
            )
        self.accept_header(int(header[1]), int(header[2]))
        self.unit = "row"

    @override
    def chunks(self) -> Iterator[Chunk]:
        return self.in_chunks(self._rows(), self._parse)

    def _parse(self, rows: list[bytes], positions: list[int]) -> Tensor:
        return torch.from_numpy(np.frombuffer(b"".join(rows), "<f4").astype(np.float32).reshape(-1, self.width))

    def _rows(self) -> Iterator[tuple[str, bytes]]:
        row_bytes = 4 * self.width
        pattern = re.compile(rb"(\n?)([^ ]{0,%d}+) (.{%d})" % (MAX_TOKEN_BYTES, row_bytes), re.DOTALL)
        data = self._after_header
        start = 0  # of the next row in `data`
        for index in range(self.promised):
            self.position = index + 1
            while (row := pattern.match(data, start)) is None:
                if len(data) - start > len(b"\n ") + MAX_TOKEN_BYTES + row_bytes:
                    raise self.error(f"no token ends within {MAX_TOKEN_BYTES} bytes. {_OUT_OF_STEP}")
                more = self.file.read(CHUNK_BYTES)
                if not more:
                    raise self.cut_short(index)
                data, start = data[start:] + more, 0
            separator, token, numbers = row.groups()
            if index <= 1:  # What comes before the second row must come before all later ones.
                expected = separator
            if separator != expected or b"\0" in token or b"\n" in token:
                raise self.error(f"a token should start here, but {quote(token)} does. {_OUT_OF_STEP}")
            yield self._decode(token), numbers
            start = row.end()
        rest = data[start:] + self.file.read(_MAX_HEADER_BYTES)
        if rest.strip(b"\n") or self.file.read(1):
            raise self.error(f"the file goes on after the {self.promised} rows in its header. {_OUT_OF_STEP}")

    def _decode(self, token: bytes) -> str:
        try:
            return token.decode(self.options.encoding, self.options.errors)
        except UnicodeError:
            raise self.error(
                f"the token {quote(token)} is not {self.options.encoding} text. If it looks like a word, pass the "
                f"file's encoding, such as encoding='latin-1'. {ERRORS_REMEDY} If it does not look like one: "
                f"{_OUT_OF_STEP}"
            ) from None
