"""Numbered stretches of one rank's memory, each of which can grow."""

import errno
import os
import sys

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base.buffers import CACHE_LINE, HUGE_PAGE, discard
from lightning_sharedemb.transport.mapping import SharedFile, round_up, use_huge_pages

_SEGMENT_BYTES = 1 << 41
_FILE_BYTES = 1 << 62


class Segments:
    """One rank's growing memory, in segments that have numbers. A segment starts as zeros.

    These are in ordinary memory, and are copied when they grow. They serve where there can be no file in memory.
    """

    def __init__(self) -> None:
        self.process = os.getpid()
        self._views: dict[int, Tensor] = {}

    def view(self, segment: int, size: int) -> Tensor:
        """The first ``size`` bytes. It may no longer be valid once a larger one has been asked for."""
        memory = self._views.get(segment)
        if memory is None or len(memory) < size:
            with torch.inference_mode(False):
                memory = self._enlarged(segment, memory, size)
                self._views[segment] = memory
        return memory[:size]

    def take(self, segment: int, used: int, size: int) -> None:
        """Prepare for writes up to ``size``. Nothing has been written from ``used`` on."""
        self.view(segment, size)

    def release(self, segment: int) -> None:
        self._views.pop(segment, None)

    def _enlarged(self, segment: int, memory: Tensor | None, size: int) -> Tensor:
        """At least ``size`` bytes, which start with what the segment's ``memory`` holds so far."""
        larger = torch.zeros(round_up(size + size // 4 + 1, CACHE_LINE), dtype=torch.uint8, device="cpu")
        if memory is not None:
            larger[: len(memory)] = memory
        return larger


class FileSegments(Segments):
    """Segments far apart in a file in memory, whose untouched parts cost nothing. To grow, one is only mapped anew.

    The ranks of a host may share one file, and read each other's segments.
    """

    def __init__(self, file: SharedFile, owner: int = 0, owners: int = 1) -> None:
        super().__init__()
        if not _can_make_file():
            raise OSError(
                errno.EFBIG,
                "A keyed table on shared memory needs a huge sparse file in memory, which `ulimit -f` forbids. Lift"
                ' that limit, or pass transport="collective".',
            )
        file.resize(_FILE_BYTES)
        self._file = file
        self._owner = owner
        self._owners = owners

    @override
    def take(self, segment: int, used: int, size: int) -> None:
        memory = self.view(segment, round_up(size, HUGE_PAGE))
        if size > HUGE_PAGE:
            use_huge_pages(memory[round_up(used, HUGE_PAGE) :])

    @override
    def release(self, segment: int) -> None:
        memory = self._views.pop(segment, None)
        if memory is not None and self.process == os.getpid():  # a fork must leave its parent's memory alone
            discard(memory)

    @override
    def _enlarged(self, segment: int, memory: Tensor | None, size: int) -> Tensor:
        offset = (segment * self._owners + self._owner) * _SEGMENT_BYTES
        return self._file.map(round_up(size + size // 2 + 1, HUGE_PAGE), offset=offset)


def private() -> Segments:
    """Segments that only this process reads."""
    return FileSegments(SharedFile.new()) if _can_make_file() else Segments()


def _can_make_file() -> bool:
    if sys.platform != "linux":
        return False
    import resource  # which Windows lacks

    soft_limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return soft_limit == resource.RLIM_INFINITY
