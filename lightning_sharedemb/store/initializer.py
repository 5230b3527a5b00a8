"""How a table's first values are made, without making them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lightning_sharedemb.base import buffers, torch_compat
from lightning_sharedemb.files.vectors import VectorFile
from lightning_sharedemb.store.precision import check_range, round_to_nearest
from lightning_sharedemb.transport.row_map import RowMap

# Changing this changes the table that a seed gives.
_BLOCK_ELEMENTS = 1 << 20


def block_rows(width: int) -> int:
    return max(1, _BLOCK_ELEMENTS // width)


def draw_seed() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))


@dataclass(frozen=True)
class FileRows:
    """Rows that come from a vector file. ``pairs`` holds rising file rows, and the table row of each."""

    file: VectorFile
    pairs: tuple[Tensor, Tensor] | None = None

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Ids and their rows, a chunk at a time."""
        start = 0
        for chunk in self.file.chunks():
            stop = start + len(chunk)
            if self.pairs is None:
                yield torch.arange(start, stop), chunk
            else:
                sources, targets = self.pairs
                first, last = torch.searchsorted(sources, torch.tensor([start, stop])).tolist()
                yield targets[first:last], chunk[sources[first:last] - start]
            start = stop


@dataclass(frozen=True)
class Initializer:
    """Draws a table's first values in blocks of rows, each from a seed of its own, so any rank can make any block.

    A file may overwrite some rows. So may ``saved_rows``, the first rows as a checkpoint has them. A whole table is
    rounded to the ``storage_dtype``.
    """

    count: int
    width: int
    dtype: torch.dtype
    init: Callable[[Tensor], object] | None = None
    padding_idx: int | None = None
    file_rows: FileRows | None = None
    seed: int = field(default_factory=draw_seed)
    saved_rows: Tensor | None = None
    storage_dtype: torch.dtype | None = None

    @property
    def starts(self) -> range:
        """The first row of each block that counts. There are none when a file gives every row."""
        covered = self.file_rows is not None and self.file_rows.pairs is None
        step = block_rows(self.width)
        saved = 0 if self.saved_rows is None else len(self.saved_rows)
        return range(saved // step * step, 0 if covered else self.count, step)

    @torch.no_grad()
    def block(self, start: int) -> Tensor:
        size = block_rows(self.width)
        if self.count > size and getattr(self.init, "func", self.init) in (nn.init.orthogonal_, nn.init.eye_):
            raise ValueError(
                "This init needs all rows at once, and a large table gets its first values in blocks. Use one that"
                " draws each number by itself, such as nn.init.normal_, or pass a whole tensor to `from_pretrained`."
            )
        rows = torch.empty(min(size, self.count - start), self.width, dtype=self.dtype, device="cpu")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed + start // size)
            if self.init is None:
                rows.normal_()
            else:
                with torch_compat.with_fan_out(rows, self.count):
                    self.init(rows.fill_(torch.nan))
                if rows.isnan().any():
                    raise ValueError(
                        "init left rows unset or NaN. It must fill its argument in place, as nn.init does."
                    )
        if self.padding_idx is not None and start <= self.padding_idx < start + len(rows):
            rows[self.padding_idx - start] = 0
        return rows

    def fill(self, whole: Tensor) -> None:
        for start in self.starts:
            rows = self.block(start)
            whole[start : start + len(rows)] = rows
        self.overlay(whole, RowMap(self.count), 0)
        if self.storage_dtype is not None:
            round_to_nearest(whole, self.storage_dtype)

    def overlay(self, shard: Tensor, row_map: RowMap, rank: int) -> None:
        """Write the file's rows and the saved ones into the shard of ``rank``."""
        if self.file_rows is not None:
            for ids, rows in self.file_rows:
                own = row_map.owners(ids) == rank
                check_range(rows, self.storage_dtype)
                shard[row_map.rows(ids[own])] = rows[own].to(shard)
        if self.saved_rows is not None:
            share = row_map.share(rank, self.saved_rows)
            check_range(share, self.storage_dtype)
            buffers.copy_rows(shard[: len(share)], share)
