"""What a published folder's manifest says. `docs/serving.md` describes the format."""

import json
import re
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch

from lightning_sharedemb.kernels import quantized

FORMAT = 1
FILE_NAME = re.compile(r"\d+-[0-9a-f]{16}\.safetensors")
"""The version that has written a file, and a random number. So a name stands for the same contents in any folder."""


@dataclass(frozen=True)
class FileEntry:
    """A safetensors file, which never changes."""

    name: str
    bytes: int
    crc32: int

    def __post_init__(self) -> None:
        if not FILE_NAME.fullmatch(self.name):
            raise ValueError(f"it names the file {self.name!r}")


@dataclass(frozen=True)
class PartEntry:
    """The ``count`` rows of a table whose ids or keys lie from ``start`` to the next part's."""

    start: int
    count: int
    files: tuple[FileEntry, ...]
    """The first has all rows that the part had then, and each of the others has a change."""

    def continues(self, earlier: "PartEntry") -> bool:
        return self.files[: len(earlier.files)] == earlier.files


@dataclass(frozen=True)
class RowEncoding:
    """How a table's rows are stored."""

    width: int
    dtype: str
    """That in which they were trained. It is also that of the files, unless there are ``bits``."""
    bits: int | None

    @property
    def trained_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.trained_dtype if self.bits is None else torch.uint8

    @property
    def stored_width(self) -> int:
        return self.width if self.bits is None else quantized.packed_width(self.width, self.bits)

    @property
    def row_bytes(self) -> int:
        return self.stored_width * self.stored_dtype.itemsize


@dataclass(frozen=True)
class Draw:
    """What decides the first values of a keyed table."""

    seed: int
    init_std: float


@dataclass(frozen=True)
class TableEntry:
    """A table, under the ``names`` that its weight has in a state dict."""

    names: tuple[str, ...]
    rows: RowEncoding
    growable: bool
    padding: dict[str, int]
    """By name, the ``padding_idx`` of the modules that have one."""
    first_values: Draw | None
    """Only a keyed table has them."""
    parts: tuple[PartEntry, ...] = field(default=(), repr=False)

    @property
    def count(self) -> int:
        return sum(part.count for part in self.parts)

    @classmethod
    def of_json(cls, data: dict[str, Any]) -> Self:
        parts = [
            PartEntry(part["start"], part["count"], tuple(FileEntry(**file) for file in part["files"]))
            for part in data["parts"]
        ]
        first_values = data["first_values"] and Draw(**data["first_values"])
        names, rows = tuple(data["names"]), RowEncoding(**data["rows"])
        return cls(names, rows, data["growable"], data["padding"], first_values, tuple(parts))


@dataclass(frozen=True)
class Manifest:
    """One version of a published model."""

    version: int
    state: FileEntry
    """All of the model's state but its tables."""
    tables: tuple[TableEntry, ...]

    def file_names(self) -> set[str]:
        return {self.state.name, *(file.name for table in self.tables for part in table.parts for file in part.files)}

    def to_bytes(self) -> bytes:
        data = {"format": FORMAT, **asdict(self)}
        return _compact({**data, "crc32": zlib.crc32(_compact(data))}) + b"\n"

    @classmethod
    def of_bytes(cls, text: bytes, path: str) -> Self:
        try:
            data = json.loads(text)
            number = data["format"]
            if number <= FORMAT:
                if data.pop("crc32") != zlib.crc32(_compact(data)):
                    raise ValueError("its checksum is wrong")
                return cls(data["version"], FileEntry(**data["state"]), tuple(map(TableEntry.of_json, data["tables"])))
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise ValueError(
                f"{path} is damaged, or is not from publish ({type(error).__name__}: {error!s:.200}). Copy it again"
                " from where it was published, or publish to a new folder."
            ) from error
        raise ValueError(
            f"{path} has the newer format {number}, and this version of lightning_sharedemb knows formats up to"
            f" {FORMAT}. Upgrade the package."
        )


def _compact(data: object) -> bytes:
    return json.dumps(data, sort_keys=True, separators=(",", ":")).encode()
