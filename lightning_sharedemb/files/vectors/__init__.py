"""Vector files: word2vec, GloVe, fastText ``.vec``, ``.npy`` and safetensors, streamed in chunks of rows."""

import codecs
import itertools
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.files.paths import PathLike
from lightning_sharedemb.files.vectors.detect import open_reader
from lightning_sharedemb.files.vectors.reader import Reader, ReadOptions
from lightning_sharedemb.files.vectors.reporting import is_first_process, progress, quote
from lightning_sharedemb.files.vectors.source import absolute_name
from lightning_sharedemb.files.vectors.vocabulary import Tokens, in_order_of_ids
from lightning_sharedemb.files.vectors.writer import write_vectors

__all__ = ["Tokens", "VectorFile", "in_order_of_ids", "read_tokens", "scan", "write_vectors"]


@dataclass(frozen=True)
class VectorFile:
    """A checked vector file, from ``scan``. It holds the tokens, but no values and no open file."""

    path: str
    tokens: list[str] | None = field(repr=False)
    count: int
    width: int
    dtype: torch.dtype
    _options: ReadOptions = field(repr=False)
    _chunks: list[tuple[int, list[int]]] = field(repr=False)  # The checksum of each, and its rows to drop.

    def rows_of(self, tokens: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return the rows that hold any of ``tokens``, in rising order, and the place in ``tokens`` of each."""
        if self.tokens is None:
            raise ValueError(f"{self.path} holds no tokens to select by. Leave `tokens` out.")
        row_of = {token: row for row, token in enumerate(self.tokens)}
        found = sorted((row_of[token], place) for place, token in enumerate(tokens) if token in row_of)
        if not found:
            raise ValueError(
                f"{self.path} has none of the tokens, so no row would come from it. They start with"
                f" {quote(list(tokens)[:3])}, and the file's with {quote(self.tokens[:3])}. Spell them as the file"
                " does, in the same case and without line ends, or pass the file's `encoding`."
            )
        rows, places = torch.tensor(found, dtype=torch.int64, device="cpu").T.contiguous()
        return rows, places

    def chunks(self) -> Iterator[Tensor]:
        """Read the file again, and yield its rows as consecutive ``[n, width]`` CPU tensors of a few MB at most.

        Each chunk is compared with what ``scan`` saw before it is yielded, so a changed file is a ``ValueError``.
        """
        changed = ValueError(
            f"{self.path} has changed since it was first read. "
            "Keep it as it is until the table is allocated, or call from_vectors again."
        )
        with open_reader(self.path, self._options) as reader, progress("Loading", self.path, self.count) as bar:
            for chunk, scanned in itertools.zip_longest(reader.chunks(), self._chunks):
                if chunk is None or scanned is None:
                    raise changed
                rows, (checksum, repeats) = chunk.values(), scanned
                if _checksum(chunk.tokens, rows) != checksum:
                    raise changed
                if repeats:
                    rows = rows[np.delete(np.arange(len(rows)), repeats)]
                bar.update(len(rows))
                if len(rows):
                    yield rows


def scan(
    path: PathLike, *, encoding: str = "utf-8", errors: str = "strict", dtype: torch.dtype | None = None
) -> VectorFile:
    """Check a whole vector file and describe it, keeping only its tokens. A fault is a ``ValueError``.

    ``dtype`` is that of the table, if it is given. Text and integers are read as float64 for a table of float64.
    """
    options, name = _options(encoding, errors, dtype), absolute_name(path)
    vocabulary = _Vocabulary()
    chunks = []
    count = 0
    with open_reader(name, options) as reader, progress("Checking", name, reader.promised) as bar:
        for chunk in reader.chunks():
            rows, repeats = chunk.values(), vocabulary.add(chunk.tokens)
            chunks.append((_checksum(chunk.tokens, rows), repeats))
            count += len(rows) - len(repeats)
            bar.update(len(rows))
    _warn(reader, vocabulary)
    tokens = list(vocabulary.tokens) if reader.has_tokens else None
    return VectorFile(name, tokens, count, reader.width, rows.dtype, options, chunks)


def read_tokens(path: PathLike, *, encoding: str = "utf-8", errors: str = "strict") -> list[str]:
    """List the tokens of a vector file, in the order of the rows of ``SharedEmbedding.from_vectors(path)``.

    The vectors are not loaded. A repeated token is listed once, where it first appears, with a warning.

    Args:
        path: A word2vec text or binary, GloVe, fastText ``.vec`` or safetensors file, as a local path or an fsspec
            URL. It may be compressed, with a suffix such as ``.gz``, or be the one file in a zip or tar archive.
        encoding: The encoding of a text file, or of the tokens in a word2vec binary file.
        errors: What to do with bytes that are not in that encoding, as in ``bytes.decode``.

    Raises:
        ValueError: If the file is malformed, with the line and the remedy, or has no tokens, as a ``.npy`` file.

    Example::

        ids = {token: index for index, token in enumerate(read_tokens("glove.6B.50d.txt"))}
        table = SharedEmbedding.from_vectors("glove.6B.50d.txt")
        king = table(torch.tensor(ids["king"]))
    """
    options, name = _options(encoding, errors, None), absolute_name(path)
    vocabulary = _Vocabulary()
    with open_reader(name, options) as reader, progress("Reading", name, reader.promised) as bar:
        if not reader.has_tokens:
            raise ValueError(
                f"{name} holds numbers but no tokens. Its rows are in the order of the ids: use the vocabulary that it "
                "was saved with, or a .bin, .vec or .txt file, or a .safetensors file that was saved with tokens."
            )
        for chunk in reader.chunks():
            vocabulary.add(chunk.tokens)
            bar.update(len(chunk.tokens))
    _warn(reader, vocabulary)
    return list(vocabulary.tokens)


def _options(encoding: str, errors: str, dtype: torch.dtype | None) -> ReadOptions:
    codecs.lookup(encoding)
    codecs.lookup_error(errors)  # A decoder would look it up only when it meets a bad byte.
    return ReadOptions(encoding, errors, np.dtype(np.float64 if dtype == torch.float64 else np.float32))


class _Vocabulary:
    """The unique tokens of a file, in order."""

    def __init__(self) -> None:
        self.tokens: dict[str, None] = {}
        self.repeated: Counter[str] = Counter()

    def add(self, tokens: Sequence[str]) -> list[int]:
        """Take the next tokens, and return the indices of those seen before."""
        repeats = []
        for index, token in enumerate(tokens):
            if token in self.tokens:
                repeats.append(index)
                self.repeated[token] += 1
            self.tokens[token] = None
        return repeats


def _checksum(tokens: Sequence[str], rows: Tensor) -> int:
    text = "\n".join([f"{rows.dtype} {rows.shape}", *tokens])
    return zlib.crc32(rows.view(torch.uint8).numpy().data, zlib.crc32(text.encode(errors="surrogatepass")))


def _warn(reader: Reader, vocabulary: _Vocabulary) -> None:
    """Say which rules have settled what the file leaves open."""
    if not is_first_process():
        return
    if reader.unended_line:
        warnings.warn(
            f"{reader.path}, line {reader.unended_line}: the last line has no line end, and is read as a whole line."
            " If the file is cut short, download or write it again. Otherwise add a line end to silence this.",
            stacklevel=3,
        )
    if vocabulary.repeated:
        warnings.warn(
            f"{reader.path}: dropped {vocabulary.repeated.total()} row(s) with a repeated token, such as "
            f"{quote(next(iter(vocabulary.repeated)))}. Each token keeps its first vector.",
            stacklevel=3,
        )
