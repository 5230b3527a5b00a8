"""The header of a safetensors file: its length in 8 bytes, then JSON that says where each tensor lies."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lightning_sharedemb.files.vectors.format import quote

LENGTH_BYTES = 8
MAX_JSON_BYTES = 100_000_000  # The safetensors library reads no more.
DTYPE_NAMES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32", torch.float64: "F64"}
KEY_BYTES = 8
_ALIGNMENT = 8
_MAX_SIZE = 1 << 62


class HeaderError(Exception):
    """A fault in a header, as a clause that the reader puts in its own error."""


class Entry(NamedTuple):
    """What the header says of one tensor. Its offsets count from the end of the header."""

    name: str
    dtype: str
    shape: list[int]
    start: int
    stop: int


@dataclass(frozen=True)
class Header:
    """The tensors of a file, which follow each other without gaps, and its metadata."""

    entries: dict[str, Entry]
    metadata: dict[str, Any]
    data_bytes: int

    @classmethod
    def parse(cls, text: bytes) -> "Header":
        fields = _from_json(text)
        if not isinstance(fields, dict):
            raise HeaderError("it is not a JSON object")
        metadata = fields.pop("__metadata__", None) or {}
        if not isinstance(metadata, dict):
            raise HeaderError("its metadata is not a JSON object")
        entries = {name: _entry(name, description) for name, description in fields.items()}
        end = 0
        for entry in sorted(entries.values(), key=lambda entry: (entry.start, entry.stop)):
            if entry.start != end or entry.stop < entry.start:
                raise HeaderError(
                    f"the tensor {quote(entry.name)} has the offsets {entry.start} to {entry.stop}, "
                    f"but the data before it ends at {end}"
                )
            end = entry.stop
        return cls(entries, metadata, end)

    def tokens(self, count: int) -> list[str] | None:
        """Return the tokens in the metadata, if it has any. There must be ``count`` distinct ones."""
        if "tokens" not in self.metadata:
            return None
        tokens = _from_json(self.metadata["tokens"])
        if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
            raise HeaderError("it is not a JSON list of strings")
        if len(tokens) != count:
            raise HeaderError(f"it has {len(tokens)} tokens for {count} rows")
        if len(set(tokens)) != count:
            token, _ = Counter(tokens).most_common(1)[0]
            raise HeaderError(f"it repeats {quote(token)}")
        return tokens


def encode_header(
    path: str, tokens: Sequence[str] | None, count: int, width: int, dtype: torch.dtype, has_keys: bool
) -> bytes:
    """Describe a file of ``keys``, if it has them, and then ``weight``. In that order both are aligned."""
    metadata = {"format": "pt"}
    if tokens is not None:
        listed = _to_json(list(tokens))
        metadata["tokens"] = listed.encode(errors="backslashreplace").decode()  # UTF-8 has no lone surrogates.
    fields: dict[str, object] = {"__metadata__": metadata}
    start = 0
    if has_keys:
        start = count * KEY_BYTES
        fields["keys"] = {"dtype": "I64", "shape": [count], "data_offsets": [0, start]}
    stop = start + count * width * dtype.itemsize
    fields["weight"] = {"dtype": DTYPE_NAMES[dtype], "shape": [count, width], "data_offsets": [start, stop]}
    text = _to_json(fields).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(
            f"Can't write {path}: the tokens make a header of {len(text):,} bytes, and safetensors allows "
            f"{MAX_JSON_BYTES:,}. Leave them out and keep them in a file of their own, or use .bin."
        )
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _from_json(text: Any) -> object:
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        raise HeaderError("it is not JSON text") from None


def _entry(name: str, description: object) -> Entry:
    match description:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, stop]}:
            if all(type(size) is int and 0 <= size < _MAX_SIZE for size in [*shape, start, stop]):
                return Entry(name, dtype, shape, start, stop)
    raise HeaderError(f"the tensor {quote(name)} lacks a valid dtype, shape or pair of offsets")
