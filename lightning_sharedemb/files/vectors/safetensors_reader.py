"""The reader of safetensors files."""

from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from lightning_sharedemb.files.vectors.format import BLOCK_BYTES, FETCH_AGAIN, Block, Reader, quote, quote_some
from lightning_sharedemb.files.vectors.safetensors_header import (
    DTYPE_NAMES,
    KEY_BYTES,
    LENGTH_BYTES,
    MAX_JSON_BYTES,
    Entry,
    Header,
    HeaderError,
)

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class SafetensorsReader(Reader):
    """Reads the tensor ``weight`` of a safetensors file, or else its only two-dimensional one.

    The rows are named by the metadata ``tokens``, or else by an int64 tensor ``keys``. Blocks hold the bits of the
    numbers as integers, since NumPy has no bfloat16.
    """

    @override
    def read_header(self, size: int | None) -> None:
        self._offset = 0
        header = self._parse_header()
        self._data_start = self._offset
        self._end = self._data_start + header.data_bytes
        if size is not None and size != self._end:
            raise self.error(
                f"the header promises {self._end} bytes, but the file has {size}, so it is cut short or damaged. "
                f"{FETCH_AGAIN}"
            )
        self._table = self._choose_table(header)
        self._accept_table(self._table)
        self._tokens = self._read_tokens(header)
        self.has_tokens = self._tokens is not None

    @override
    def blocks(self, values: bool = True) -> Iterator[Block]:
        assert self.promised is not None
        tokens = self._tokens or []
        if not values:
            yield Block(tokens, np.empty((self.promised, 0)))
            return
        bits = np.dtype(f"i{self.dtype.itemsize}")
        row_bytes = self.width * bits.itemsize
        block_rows = max(BLOCK_BYTES // row_bytes, 1)
        self._go_to(self._data_start + self._table.start)
        for first in range(0, self.promised, block_rows):
            self.position = first + 1
            rows = min(block_rows, self.promised - first)
            numbers = np.frombuffer(self._read(rows * row_bytes, "the rows"), bits.newbyteorder("<"))
            yield Block(tokens[first : first + rows], numbers.astype(bits).reshape(rows, self.width))
        self._check_end()

    @override
    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.path}: {problem}")

    def _parse_header(self) -> Header:
        length = int.from_bytes(self._read(LENGTH_BYTES, "its header"), "little")
        if length > MAX_JSON_BYTES:
            raise self.error(
                f"the header claims {length:,} bytes, and safetensors allows {MAX_JSON_BYTES:,}, so the file is "
                "damaged or of another format. Download or write it again, or correct its suffix."
            )
        try:
            return Header.parse(self._read(length, "its header"))
        except HeaderError as fault:
            raise self.error(f"the safetensors header is damaged: {fault}. {FETCH_AGAIN}") from None

    def _choose_table(self, header: Header) -> Entry:
        if "weight" in header.entries:
            return header.entries["weight"]
        names = [name for name, entry in header.entries.items() if len(entry.shape) == 2]
        if not names:
            raise self.error("the file holds no two-dimensional tensor. Save the table in it, with the name 'weight'.")
        if len(names) > 1:
            raise self.error(
                f"the file holds no tensor 'weight', and {len(names)} that could be the table: {quote_some(names)}. "
                "Load the one that you want with the safetensors library, and use from_pretrained."
            )
        return header.entries[names[0]]

    def _accept_table(self, table: Entry) -> None:
        if len(table.shape) != 2 or table.dtype not in _DTYPES:
            raise self.error(
                f"the tensor {quote(table.name)} has shape {quote(table.shape)} and dtype {quote(table.dtype)}, but a "
                f"table has two dimensions and one of {', '.join(_DTYPES)}. "
                "Load it with the safetensors library, convert it, and use from_pretrained."
            )
        self.dtype = _DTYPES[table.dtype]
        rows, width = table.shape
        self._check_length(table, rows * width * self.dtype.itemsize)
        self.accept_header(rows, width, self.dtype.itemsize, None)

    def _check_length(self, entry: Entry, needed: int) -> None:
        if entry.stop - entry.start != needed:
            raise self.error(
                f"the safetensors header is damaged: the tensor {quote(entry.name)} needs {needed} bytes, but its "
                f"offsets give it {entry.stop - entry.start}. {FETCH_AGAIN}"
            )

    def _read_tokens(self, header: Header) -> list[str] | None:
        assert self.promised is not None
        try:
            tokens = header.tokens(self.promised)
        except HeaderError as fault:
            raise self.error(
                f"the metadata 'tokens' does not name the rows: {fault}. Write the file again with one distinct "
                "token for each row, or load it with the safetensors library and use from_pretrained."
            ) from None
        keys = header.entries.get("keys")
        if tokens is not None or keys is None or keys.dtype != "I64" or keys.shape != [self.promised]:
            return tokens
        self._check_length(keys, self.promised * KEY_BYTES)
        self._go_to(self._data_start + keys.start)
        numbers = np.frombuffer(self._read(keys.stop - keys.start, "its keys"), "<i8")
        return [str(key) for key in numbers.tolist()]

    def _check_end(self) -> None:
        """Read to the end, which shows the length and the checksum of a packed file."""
        if self._offset < self._end:
            self._go_to(self._end - 1)
            self._read(1, "its last tensors")
        if self.file.read(1):
            raise self.error(f"the file goes on after the {self._end} bytes that its header promises. {FETCH_AGAIN}")

    def _go_to(self, offset: int) -> None:
        if offset != self._offset:
            self.file.seek(offset)
            self._offset = offset

    def _read(self, length: int, part: str) -> bytes:
        """Read in pieces, so that a false length takes no more memory than the file has bytes."""
        pieces = []
        stop = self._offset + length
        while self._offset < stop:
            piece = self.file.read(min(stop - self._offset, BLOCK_BYTES))
            if not piece:
                raise self.error(f"the file ends within {part}, so it is cut short. {FETCH_AGAIN}")
            pieces.append(piece)
            self._offset += len(piece)
        return b"".join(pieces)
