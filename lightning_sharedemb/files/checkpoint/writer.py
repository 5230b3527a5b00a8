"""Write an archive, with gaps for tensors that are filled in afterwards."""

import os
import struct
from collections.abc import Sequence
from typing import IO, cast

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.files.checkpoint import checksum, layout
from lightning_sharedemb.files.checkpoint.page_cache import write_through
from lightning_sharedemb.files.paths import PathLike
from lightning_sharedemb.files.replacing import replacing


def save(obj: object, path: PathLike) -> None:
    """Stream ``torch.save(obj)`` to ``path``. If that fails, the previous file stays whole."""
    with replacing(path) as file:
        Skeleton(obj, file).seal()


class Skeleton:
    """``torch.save(obj)`` in an empty file that can be read too, but without checksums or the values of ``blanks``.

    Those are tensors in ``obj``, each of which fills a storage of its own. Their memory is never read.
    ``torch.serialization.skip_data`` would also empty whatever an object saves with torch while it is being pickled.
    """

    def __init__(self, obj: object, file: IO[bytes], blanks: Sequence[Tensor] = ()) -> None:
        sink = _Sink(file, {blank.data_ptr() for blank in blanks if blank.numel()})
        self._file = file
        self._sink = sink
        computes_crcs = torch.serialization.get_crc32_options()
        torch.serialization.set_crc32_options(False)
        try:
            torch.save(obj, cast(IO[bytes], sink))
        finally:
            torch.serialization.set_crc32_options(computes_crcs)
            if sink.error is not None:
                raise sink.error from None
        self.gaps = [sink.gaps[blank.data_ptr()] if blank.numel() else range(0) for blank in blanks]
        """The positions in the file for each one's values."""

    def seal(self, crcs: Sequence[int] = ()) -> None:
        """Complete the archive, once the gaps have been filled with bytes that have these ``crcs``."""
        known = self._sink.crcs | dict(zip(self.gaps, crcs, strict=True))
        entry_crcs = self._write_entry_crcs(known)
        self._write_seal(entry_crcs)

    def _write_entry_crcs(self, known: dict[range, int]) -> dict[range, int]:
        """Give each zip entry its CRC, and return them by their spans. Only those that are not ``known`` are read."""
        file = self._file
        entry_crcs = {}
        for span, positions in layout.crc_positions(file).items():
            entry_crcs[span] = known[span] if span in known else checksum.read(file, span)
            for position in positions:
                file.seek(position)
                file.write(struct.pack("<I", entry_crcs[span]))
        return entry_crcs

    def _write_seal(self, entry_crcs: dict[range, int]) -> None:
        """Add the CRC of the whole file. Only what lies between the entries is read for it."""
        file = self._file
        size = file.seek(0, os.SEEK_END)
        crc = 0
        start = 0
        for span, entry_crc in entry_crcs.items():
            crc_before = checksum.read(file, range(start, span.start), crc)
            crc = checksum.term(crc_before, len(span)) ^ entry_crc
            start = span.stop
        crc = checksum.read(file, range(start, size), crc)
        file.seek(size - len(layout.NO_COMMENT))
        file.write(layout.seal(crc))


class _Sink:
    """The file as torch gets it. torch hands it each storage in one piece, and without making a copy."""

    def __init__(self, file: IO[bytes], blank_addresses: set[int]) -> None:
        self.gaps: dict[int, range] = {}
        """By the address of the blank."""
        self.crcs: dict[range, int] = {}
        self.error: BaseException | None = None
        """The first, which torch would bury under one of its own."""
        self._file = file
        self._blank_addresses = blank_addresses
        self._position = 0

    def write(self, data: memoryview) -> int:
        if self.error is None:
            try:
                self._write(data)
            except BaseException as error:
                self.error = error
                raise
        return len(data)

    def flush(self) -> None:
        """Whoever opened the file flushes it."""

    def _write(self, data: memoryview) -> None:
        span = range(self._position, self._position + len(data))
        address = np.frombuffer(data, np.uint8).ctypes.data
        if address in self._blank_addresses:
            self.gaps[address] = span
            self._file.seek(span.stop)
        else:
            self.crcs[span] = write_through(self._file, data)
        self._position = span.stop
