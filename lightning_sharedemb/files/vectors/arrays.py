"""The readers of ``.npy`` and safetensors files, which each format's own library opens and checks."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.files.paths import own_name
from lightning_sharedemb.files.vectors.reader import CHUNK_BYTES, FETCH_AGAIN, Chunk, Reader
from lightning_sharedemb.files.vectors.reporting import quote, quote_some

SAFETENSORS_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
LENGTH_BYTES = 8
"""A safetensors file starts with the length of its header."""


class ArrayReader(Reader):
    """Reads a matrix from a local file. A subclass says how to map it, and what to convert the numbers to."""

    _map: partial[np.ndarray]
    _converted_to: np.dtype
    _dtype: torch.dtype
    _tokens: Sequence[str] = ()

    @property
    def _name(self) -> str:
        """By which a library can open the file. Only on Linux has a temporary copy no name of its own."""
        return own_name(self.file) or f"/dev/fd/{self.file.fileno()}"

    @override
    def chunks(self) -> Iterator[Chunk]:
        step = max(CHUNK_BYTES // (self.width * self._dtype.itemsize), 1)
        for first in range(0, self.promised, step):
            rows = slice(first, first + step)
            yield Chunk(self._tokens[rows], partial(self._read, rows))

    def _read(self, rows: slice) -> Tensor:
        """The file is mapped anew for each chunk, so that the pages which were read do not add up in this process."""
        return torch.from_numpy(np.array(self._map()[rows], self._converted_to, order="C")).view(self._dtype)

    @override
    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.path}: {problem}")


class NpyReader(ArrayReader):
    """Reads a two-dimensional array from ``numpy.save``. Nothing is ever unpickled."""

    has_tokens = False

    @override
    def read_header(self) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # Of headers from Python 2, and of damaged ones.
                array = np.load(self._name, mmap_mode="r", allow_pickle=False)
        except OSError:
            raise
        except Exception as error:  # The header is Python source, and fails in all the ways that source can.
            raise self.error(
                f"NumPy can't map the array ({error!s:.200}), so it is cut short, damaged or not of numbers. "
                f"{FETCH_AGAIN}"
            ) from error
        if array.ndim != 2 or array.dtype.kind not in "fiu" or array.itemsize > 8:
            raise self.error(
                f"the array has shape {quote(array.shape)} and dtype {quote(array.dtype.name)}. "
                "Save a two-dimensional array of float16, float32, float64 or integers."
            )
        self.accept_header(*array.shape)
        if self.file.seek(0, os.SEEK_END) > array.offset + array.nbytes:
            raise self.error(f"the file goes on after its {self.promised} rows. Save one array in it, with numpy.save.")
        order = "F" if np.isfortran(array) else "C"
        self._map = partial(np.memmap, self.file, array.dtype, "r", array.offset, array.shape, order)
        self._converted_to = array.dtype.newbyteorder("=") if array.dtype.kind == "f" else self.options.parsed_as
        self._dtype = getattr(torch, self._converted_to.name)


class SafetensorsReader(ArrayReader):
    """Reads the tensor ``weight`` of a safetensors file, or else its only two-dimensional one.

    The rows are named by the metadata ``tokens``, or else by an int64 tensor ``keys``. They are mapped here, as
    integers of the same bits: the library gives NumPy no bfloat16, and torch no file that is larger than the memory.
    """

    @override
    def read_header(self) -> None:
        from safetensors import SafetensorError, safe_open  # here, so that a GPU's ready image can train without it

        try:
            with safe_open(self._name, "numpy") as tensors:
                name = self._accept_table(tensors)
                self._tokens = self._listed_tokens(tensors) or self._keys(tensors)
        except SafetensorError as error:
            raise self.error(
                f"the safetensors library can't open it ({error!s:.200}), so it is cut short, damaged or of another "
                "format. Download or write it again, or correct its suffix."
            ) from error
        self.has_tokens = bool(self._tokens)
        self._converted_to = np.dtype(f"i{self._dtype.itemsize}")
        stored = self._converted_to.newbyteorder("<")
        self._map = partial(np.memmap, self.file, stored, "r", self._offset_of(name), (self.promised, self.width))

    def _accept_table(self, tensors: Any) -> str:
        """Return the name of the table."""
        names = tensors.keys()
        if "weight" in names:
            names = ["weight"]
        else:
            names = [name for name in names if len(tensors.get_slice(name).get_shape()) == 2]
        if not names:
            raise self.error("the file holds no two-dimensional tensor. Save the table in it, with the name 'weight'.")
        if len(names) > 1:
            raise self.error(
                f"the file holds no tensor 'weight', and {len(names)} that could be the table: {quote_some(names)}. "
                "Load the one that you want with the safetensors library, and use from_pretrained."
            )
        table = tensors.get_slice(names[0])
        shape, dtype = table.get_shape(), table.get_dtype()
        if len(shape) != 2 or dtype not in SAFETENSORS_DTYPES:
            raise self.error(
                f"the tensor {quote(names[0])} has shape {quote(shape)} and dtype {quote(dtype)}, but a table has two "
                f"dimensions and one of {', '.join(SAFETENSORS_DTYPES)}. "
                "Load it with the safetensors library, convert it, and use from_pretrained."
            )
        self.accept_header(*shape)
        self._dtype = SAFETENSORS_DTYPES[dtype]
        return names[0]

    def _listed_tokens(self, tensors: Any) -> list[str]:
        text = (tensors.metadata() or {}).get("tokens")
        if text is None:
            return []
        try:
            tokens = json.loads(text)
        except (ValueError, RecursionError):
            tokens = None
        if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
            fault = "is not a JSON list of strings"
        elif len(tokens) != self.promised:
            fault = f"has {len(tokens)} tokens for {self.promised} rows"
        elif len(set(tokens)) != self.promised:
            fault = f"repeats {quote(Counter(tokens).most_common(1)[0][0])}"
        else:
            return tokens
        raise self.error(
            f"the metadata 'tokens' {fault}. Write the file again with one distinct token for each row, or load it "
            "with the safetensors library and use from_pretrained."
        )

    def _keys(self, tensors: Any) -> list[str]:
        if "keys" in tensors.keys():  # noqa: SIM118
            keys = tensors.get_slice("keys")
            if keys.get_dtype() == "I64" and keys.get_shape() == [self.promised]:
                return [str(key) for key in tensors.get_tensor("keys").tolist()]
        return []

    def _offset_of(self, name: str) -> int:
        """The library has checked the offsets, but does not tell them."""
        self.file.seek(0)
        length = int.from_bytes(self.file.read(LENGTH_BYTES), "little")
        return LENGTH_BYTES + length + json.loads(self.file.read(length))[name]["data_offsets"][0]
