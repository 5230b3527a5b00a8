"""The writer of word2vec text, word2vec binary, ``.npy`` and safetensors files."""

import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO

import numpy as np
import torch
from fsspec.compression import compr
from torch import Tensor

from lightning_sharedemb.files.paths import PathLike
from lightning_sharedemb.files.replacing import replacing
from lightning_sharedemb.files.vectors.arrays import LENGTH_BYTES, SAFETENSORS_DTYPES
from lightning_sharedemb.files.vectors.binary import MAX_TOKEN_BYTES
from lightning_sharedemb.files.vectors.reader import MAX_WIDTH
from lightning_sharedemb.files.vectors.reporting import progress, quote
from lightning_sharedemb.files.vectors.suffixes import compression, format_suffix, other_format
from lightning_sharedemb.files.vectors.vocabulary import Tokens, in_order_of_ids

# What word2vec, GloVe and fastText take for the end of a token, and what UTF-8 can't encode.
_NOT_IN_A_TOKEN = re.compile("[ \t\r\n\0\ud800-\udfff]")
# JSON reads these two back as one character.
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}
_MAX_HEADER_BYTES = 100_000_000  # The safetensors library reads no more.
_PIECE_NUMBERS = 1 << 17
_GZIP_LEVEL = 3  # The default of 9 takes many times as long on digits, for little gain.


def write_vectors(
    path: PathLike,
    tokens: Tokens | None,
    count: int,
    width: int,
    dtype: torch.dtype,
    chunks: Iterable[Tensor],
    keys: np.ndarray | None = None,
) -> None:
    """Stream consecutive ``[n, width]`` chunks to a file, in the format that its suffix picks.

    ``.bin`` is word2vec binary, and ``.npy`` and ``.safetensors`` are those formats. The suffix of another format is
    refused, and one that claims no format gives word2vec text. ``tokens=None`` names each word2vec row by its entry of
    ``keys``, or else by its number. A safetensors file holds ``keys`` in either case. The arguments are checked
    before any chunk is taken, and an error leaves the previous file whole.
    """
    name = os.fspath(path)
    suffix = format_suffix(name)
    _check_format(name, tokens, width, dtype)
    if tokens is not None:
        tokens = in_order_of_ids(tokens, keys)
        _check_tokens(name, tokens, count)
    stored = _stored_dtype(suffix, dtype)
    labels = map(str, tokens or (range(count) if keys is None else keys))
    if suffix == ".safetensors":
        header = _safetensors_header(name, tokens, count, width, stored, keys)
    elif suffix == ".npy":
        header = _npy_header(count, width, stored)
    else:
        header = b"%d %d\n" % (count, width)
    with _compressing(name) as file, progress("Writing", name, count) as bar:
        file.write(header)
        if suffix == ".safetensors" and keys is not None:
            for piece in torch.from_numpy(keys).split(_PIECE_NUMBERS):
                file.write(_raw_rows(piece))
        for rows in _pieces(name, chunks, count, width, stored):
            file.write(_encode_rows(name, suffix, labels, rows))
            bar.update(len(rows))


@contextmanager
def _compressing(path: str) -> Iterator[IO[bytes]]:
    with replacing(path) as file, ExitStack() as stack:
        if codec := compression(path):
            options = {"compresslevel": _GZIP_LEVEL} if codec == "gzip" else {}
            file = stack.enter_context(compr[codec](file, mode="wb", **options))
        yield file


def _check_format(path: str, tokens: Tokens | None, width: int, dtype: torch.dtype) -> None:
    if suffix := other_format(path):
        raise ValueError(
            f"Can't write {path}: save_vectors does not write {suffix} files. End the name with .safetensors, .npy, "
            ".bin for word2vec binary, or .txt or .vec for word2vec text. Add .gz, .bz2 or .xz to compress."
        )
    if format_suffix(path) == ".npy" and tokens is not None:
        raise ValueError(f"Can't write tokens to {path}: a .npy file holds none. Leave them out, or use .bin or .txt.")
    if format_suffix(path) == ".safetensors" and dtype not in _DTYPE_NAMES:
        raise ValueError(f"Can't write {path} in {dtype}. Convert the table to float16, bfloat16, float32 or float64.")
    if width > MAX_WIDTH or not dtype.is_floating_point:
        raise ValueError(
            f"Can't write {path}: a row is at most {MAX_WIDTH} floating-point numbers, not {width} of {dtype}. "
            "Save full_tensor() with torch.save."
        )


def _check_tokens(path: str, tokens: Sequence[str], count: int) -> None:
    if len(tokens) != count:
        raise ValueError(f"Can't write {path}: {len(tokens)} tokens for {count} rows. Give one token for each row.")
    seen: set[str] = set()
    suffix = format_suffix(path)
    for index, token in enumerate(tokens):
        if fault := _token_fault(token, seen, suffix):
            raise ValueError(f"Can't write {path}: token {index}, {quote(token)}, {fault}")
        seen.add(token)


def _token_fault(token: str, seen: set[str], suffix: str) -> str | None:
    if token in seen:
        return "is repeated, so it names no one row. Rename it, or save to .npy and keep the tokens in another file."
    if suffix != ".safetensors":
        return _word2vec_token_fault(token)
    if _SURROGATE_PAIR.search(token):
        return "holds a pair of surrogates, which would be read back as one character. Replace them with it."
    return None


def _word2vec_token_fault(token: str) -> str | None:
    remedy = "or save to .safetensors, which holds such tokens."
    if not token:
        return f"is empty, which the format can't hold. Rename it, {remedy}"
    if bad := _NOT_IN_A_TOKEN.search(token):
        return f"holds {bad[0]!r}, which the format can't. Replace that, as with '_', {remedy}"
    if len(token.encode()) > MAX_TOKEN_BYTES:
        return f"is longer than {MAX_TOKEN_BYTES} bytes. Shorten it, {remedy}"
    return None


def _stored_dtype(suffix: str, dtype: torch.dtype) -> torch.dtype:
    if suffix == ".safetensors" or dtype in (torch.float16, torch.float64):
        return dtype
    return torch.float32  # NumPy has no bfloat16, and float32 holds it exactly.


def _pieces(path: str, chunks: Iterable[Tensor], count: int, width: int, dtype: torch.dtype) -> Iterator[Tensor]:
    """Cut the chunks to a size that is cheap to format, and check that they add up to the table."""
    rows = 0
    for chunk in chunks:
        if chunk.shape[1:] != (width,) or rows + len(chunk) > count:
            raise ValueError(f"Can't write {path}: a chunk of {tuple(chunk.shape)} does not fit in {(count, width)}.")
        rows += len(chunk)
        for piece in chunk.detach().split(_PIECE_NUMBERS // max(width, 1)):
            yield piece.to("cpu", dtype)
    if rows != count:
        raise ValueError(f"Can't write {path}: the chunks hold {rows} rows, not {count}.")


def _safetensors_header(
    path: str, tokens: Sequence[str] | None, count: int, width: int, dtype: torch.dtype, keys: np.ndarray | None
) -> bytes:
    """The library writes only tensors that are whole in memory. With ``keys`` before ``weight``, both are aligned."""
    metadata = {"format": "pt"}
    if tokens is not None:
        listed = _to_json(list(tokens))
        metadata["tokens"] = listed.encode(errors="backslashreplace").decode()  # UTF-8 has no lone surrogates.
    fields: dict[str, object] = {"__metadata__": metadata}
    start = 0
    if keys is not None:
        start = keys.nbytes
        fields["keys"] = {"dtype": "I64", "shape": [count], "data_offsets": [0, start]}
    stop = start + count * width * dtype.itemsize
    fields["weight"] = {"dtype": _DTYPE_NAMES[dtype], "shape": [count, width], "data_offsets": [start, stop]}
    text = _to_json(fields).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    if len(text) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"Can't write {path}: the tokens make a header of {len(text):,} bytes, and safetensors allows "
            f"{_MAX_HEADER_BYTES:,}. Leave them out and keep them in a file of their own, or use .bin."
        )
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _npy_header(count: int, width: int, dtype: torch.dtype) -> bytes:
    header = io.BytesIO()
    description = {"descr": f"<f{dtype.itemsize}", "fortran_order": False, "shape": (count, width)}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()


def _encode_rows(path: str, suffix: str, labels: Iterator[str], rows: Tensor) -> bytes:
    if suffix in (".npy", ".safetensors"):
        return _raw_rows(rows)
    tokens = list(itertools.islice(labels, len(rows)))
    if suffix == ".bin":
        return _binary_rows(path, tokens, rows.numpy())
    return _text_rows(tokens, rows.numpy())


def _raw_rows(rows: Tensor) -> bytes:
    if rows.dtype == torch.bfloat16:
        rows = rows.view(torch.int16)
    numbers = rows.numpy()
    return numbers.astype(numbers.dtype.newbyteorder("<"), copy=False).tobytes()


def _text_rows(tokens: list[str], rows: np.ndarray) -> bytes:
    # Nine digits identify a float32, and repr a float64.
    number = " %r" if rows.dtype == np.float64 else " %.9g"
    line = "%s" + number * rows.shape[1] + "\n"
    return "".join([line % (token, *row) for token, row in zip(tokens, rows.tolist())]).encode()


def _binary_rows(path: str, tokens: list[str], rows: np.ndarray) -> bytes:
    with np.errstate(over="ignore"):
        narrow = rows.astype("<f4")
    overflows = np.flatnonzero((np.isinf(narrow) & np.isfinite(rows)).any(axis=1))
    if len(overflows):
        raise ValueError(f"Can't write {path}: the row of {quote(tokens[overflows[0]])} overflows float32. Use .npy.")
    return b"".join([b"%b %b\n" % (token.encode(), row.tobytes()) for token, row in zip(tokens, narrow)])
