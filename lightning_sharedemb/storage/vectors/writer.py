"""The writer of word2vec text, word2vec binary and ``.npy`` files."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
import torch
from fsspec.compression import compr
from torch import Tensor

from lightning_sharedemb.storage.files import PathLike, replacing
from lightning_sharedemb.storage.vectors.format import (
    MAX_TOKEN_BYTES,
    MAX_WIDTH,
    compression,
    format_suffix,
    progress,
    quote,
)

# What word2vec, GloVe and fastText take for the end of a token, and what UTF-8 can't encode.
_NOT_IN_A_TOKEN = re.compile("[ \t\r\n\0\ud800-\udfff]")
_NUMPY_DTYPES = {torch.float16: "float16", torch.float64: "float64"}
_PIECE_NUMBERS = 1 << 17
_GZIP_LEVEL = 3  # The default of 9 takes many times as long on digits, for little gain.


def write_vectors(
    path: PathLike,
    tokens: Sequence[str] | None,
    count: int,
    width: int,
    dtype: torch.dtype,
    chunks: Iterable[Tensor],
    ids: Iterable[Any] | None = None,
) -> None:
    """Stream consecutive ``[n, width]`` chunks to a file, in the format that its suffix picks.

    ``.bin`` is word2vec binary, ``.npy`` is numpy's format, and any other is word2vec text. ``tokens=None`` names each
    row by its entry of ``ids``, or else by its number. The arguments are checked before any chunk is taken, and an
    error leaves the previous file whole.
    """
    name = os.fspath(path)
    suffix, codec = format_suffix(name), compression(name)
    _check_format(name, tokens, width, dtype)
    if tokens is not None:
        _check_tokens(name, tokens, count)
    stored = np.dtype(_NUMPY_DTYPES.get(dtype, "float32"))  # numpy has no bfloat16, and float32 holds it exactly.
    labels = iter(map(str, range(count) if ids is None else ids) if tokens is None else tokens)
    with replacing(path) as file, ExitStack() as stack:
        if codec:
            options = {"compresslevel": _GZIP_LEVEL} if codec == "gzip" else {}
            file = stack.enter_context(compr[codec](file, mode="wb", **options))
        _write_header(file, suffix, count, width, stored)
        bar = stack.enter_context(progress("Writing", name, count))
        for rows in _pieces(name, chunks, count, width, getattr(torch, stored.name)):
            if suffix == ".npy":
                file.write(rows.tobytes())
            else:
                names = list(itertools.islice(labels, len(rows)))
                file.write(_binary_rows(name, names, rows) if suffix == ".bin" else _text_rows(names, rows))
            bar.update(len(rows))


def _check_format(path: str, tokens: Sequence[str] | None, width: int, dtype: torch.dtype) -> None:
    if compression(path) == "zip":
        raise ValueError(f"Can't write {path}: zip archives are only read. End the name with .gz.")
    if format_suffix(path) == ".npy" and tokens is not None:
        raise ValueError(f"Can't write tokens to {path}: a .npy file holds none. Leave them out, or use .bin or .txt.")
    if width > MAX_WIDTH or not dtype.is_floating_point:
        raise ValueError(
            f"Can't write {path}: a row is at most {MAX_WIDTH} floating-point numbers, not {width} of {dtype}. "
            "Save full_tensor() with torch.save."
        )


def _check_tokens(path: str, tokens: Sequence[str], count: int) -> None:
    if isinstance(tokens, str | Mapping | Set):
        raise ValueError(
            f"Can't write {path}: tokens is a {type(tokens).__name__}. Give a list, in the order of the ids."
        )
    if len(tokens) != count:
        raise ValueError(f"Can't write {path}: {len(tokens)} tokens for {count} rows. Give one token for each row.")
    seen: set[str] = set()
    for index, token in enumerate(tokens):
        if fault := _token_fault(token, seen):
            raise ValueError(f"Can't write {path}: token {index}, {quote(token)}, {fault}")
        seen.add(token)


def _token_fault(token: object, seen: set[str]) -> str | None:
    remedy = "or save to .npy and keep the tokens in a file of their own."
    if not isinstance(token, str):
        return f"is of type {type(token).__name__}. Give strings."
    if not token:
        return f"is empty, which the format can't hold. Rename it, {remedy}"
    if bad := _NOT_IN_A_TOKEN.search(token):
        return f"holds {bad[0]!r}, which the format can't. Replace that, as with '_', {remedy}"
    if len(token.encode()) > MAX_TOKEN_BYTES:
        return f"is longer than {MAX_TOKEN_BYTES} bytes. Shorten it, {remedy}"
    if token in seen:
        return f"is repeated, and readers keep only its first row. Rename it, {remedy}"
    return None


def _pieces(path: str, chunks: Iterable[Tensor], count: int, width: int, dtype: torch.dtype) -> Iterator[np.ndarray]:
    """Cut the chunks to a size that is cheap to format, and check that they add up to the table."""
    rows = 0
    for chunk in chunks:
        if chunk.shape[1:] != (width,) or (rows := rows + len(chunk)) > count:
            raise ValueError(f"Can't write {path}: a chunk of {tuple(chunk.shape)} does not fit in {(count, width)}.")
        for piece in chunk.detach().split(_PIECE_NUMBERS // max(width, 1)):
            yield piece.to("cpu", dtype).numpy()
    if rows != count:
        raise ValueError(f"Can't write {path}: the chunks hold {rows} rows, not {count}.")


def _write_header(file: IO[bytes], suffix: str, count: int, width: int, dtype: np.dtype) -> None:
    if suffix == ".npy":
        np.lib.format.write_array_header_1_0(
            file, {"descr": dtype.str, "fortran_order": False, "shape": (count, width)}
        )
    else:
        file.write(b"%d %d\n" % (count, width))


def _text_rows(tokens: list[str], rows: np.ndarray) -> bytes:
    # Nine digits identify a float32, and repr a float64.
    line = "%s" + (" %r" if rows.dtype == np.float64 else " %.9g") * rows.shape[1] + "\n"
    return "".join([line % (token, *row) for token, row in zip(tokens, rows.tolist())]).encode()


def _binary_rows(path: str, tokens: list[str], rows: np.ndarray) -> bytes:
    with np.errstate(over="ignore"):
        narrow = rows.astype("<f4")
    if len(overflows := np.flatnonzero((np.isinf(narrow) & np.isfinite(rows)).any(axis=1))):
        raise ValueError(f"Can't write {path}: the row of {quote(tokens[overflows[0]])} overflows float32. Use .npy.")
    return b"".join([b"%b %b\n" % (token.encode(), row.tobytes()) for token, row in zip(tokens, narrow)])
