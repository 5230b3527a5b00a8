"""The ranks write sharded tensors into one file. Those that can open it write side by side, for all."""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

import torch

from lightning_sharedemb.files.access import Access, Identity, is_shared_by_hosts
from lightning_sharedemb.files.checkpoint import checksum
from lightning_sharedemb.files.checkpoint.page_cache import forget_cached, write_through
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.transport.sharded import Sharded

_EDGE_BYTES = 64


def fill(
    control: Control, owner: int, tensors: Sequence[Sharded], file: IO[bytes] | None, gaps: Sequence[range]
) -> list[int]:
    """Write each tensor into its gap, and return their CRCs. Every rank calls it, and ``owner`` has the file and gaps.

    An error must be reported to the other ranks by the caller.
    """
    if not tensors:
        return []
    offer = None
    if file is not None:
        _hand_over(file)
        offer = Access.of(file), gaps
    offer = control.broadcast(Point.CHECKPOINT, offer, owner)
    assert offer is not None
    access, gaps = offer
    with _opened(access, file) as own:
        hosts = control.gather(Point.CHECKPOINT, None if own is None else Identity.of(own.fileno()).host)
        writers = [rank for rank, host in enumerate(hosts) if host is not None]
        edges: dict[range, int] | None = {} if len(set(hosts) - {None}) > 1 else None
        terms = [_write_blocks(own, tensor, gap, writers, edges) for tensor, gap in zip(tensors, gaps)]
        if own is not None:
            _hand_over(own)
        all_terms, all_edges = zip(*control.gather(Point.CHECKPOINT, (terms, edges or {})))
    if file is not None:
        _hand_over(file)
        _check_edges(file, all_edges)
    return checksum.add_up(all_terms)


def _write_blocks(
    file: IO[bytes] | None, tensor: Sharded, gap: range, writers: Sequence[int], edges: dict[range, int] | None
) -> int:
    """Write the blocks that fall to this rank, and return its term of the CRC. Without a file, it only sends its rows.

    Where several hosts write, ``edges`` gets the CRCs of the first and last bytes of each block.
    """
    term = 0
    for first_row, rows in tensor.blocks(writers):
        assert file is not None
        data = rows.view(-1).view(torch.uint8).numpy().data
        span = gap[first_row * tensor.row_bytes :][: len(data)]
        file.seek(span.start)
        term ^= checksum.term(write_through(file, data), gap.stop - span.stop)
        if edges is not None:
            for edge in (slice(_EDGE_BYTES), slice(-_EDGE_BYTES, None)):
                edges[span[edge]] = zlib.crc32(data[edge])
    return term


@contextmanager
def _opened(access: Access, file: IO[bytes] | None) -> Iterator[IO[bytes] | None]:
    """The owner opens its file again too, since NFS fills up partial pages for a descriptor that can also read."""
    with access.opened("wb") as own:
        try:
            yield own or file
        except BaseException:
            if own is not None and access.name is not None:  # the owner may have been killed
                with suppress(OSError):
                    os.unlink(access.name)
            raise


def _hand_over(file: IO[bytes]) -> None:
    """Let other hosts see what this one has written, and this one see what they write from now on."""
    file.flush()
    if is_shared_by_hosts(file.fileno()):
        os.fsync(file.fileno())
        forget_cached(file)


def _check_edges(file: IO[bytes], all_edges: Sequence[dict[range, int]]) -> None:
    """A file system that lets one host overwrite another's bytes must not cost the previous checkpoint."""
    for rank, edges in enumerate(all_edges):
        if any(checksum.read(file, span) != crc for span, crc in edges.items()):
            raise OSError(
                f"The file system has lost some of what rank {rank} wrote to {file.name} while other hosts wrote there."
                " Any previous checkpoint is unchanged. Save to a disk that only rank 0's host sees, or to a URL."
            )
