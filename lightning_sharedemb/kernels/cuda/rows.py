"""Kernels that find rows, and read or pool them."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from lightning_sharedemb.base.streams import constant
from lightning_sharedemb.kernels.arguments import BagRange, Bags, Check, IdRange, Pooling, SplitRows
from lightning_sharedemb.kernels.cuda.launch import Pointer, kernel, launch
from lightning_sharedemb.kernels.cuda.tiles import bits_for, copy, last_not_above, read, report, row_of, span, tile
from lightning_sharedemb.kernels.terms import Matrix

_BLOCK = 256
_BAG_TILE = 512
_COPY_TILE = 2048


def locate(ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
    return _locate_into(None, None, ids, ranges, check, width=0, height=_BLOCK, columns=1)


def look_up(
    source: Tensor, ids: Tensor, ranges: tuple[IdRange, ...], check: Check, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    width = source.shape[1]
    out = ids.new_empty((ids.numel(), width), dtype=dtype)
    height, columns = tile(width, _COPY_TILE)
    addresses = _locate_into(out, source, ids, ranges, check, width, height, columns)
    return addresses, out


def bound_bags(addresses: Tensor, offsets: Tensor, ranges: tuple[BagRange, ...], check: Check) -> Tensor:
    n = ranges[-1].first_bag + ranges[-1].bags
    entries = len(ranges)
    out = addresses.new_empty(n, 2)
    matrix = constant(ranges, torch.int64, addresses.device)
    launch(_bound_bags, n, _BLOCK, out, addresses, offsets, matrix, *check, n, entries, bits_for(entries), _BLOCK)
    return out


def gather_into(out: Tensor, source: Tensor, addresses: Tensor, step: int, rest: Tensor | None = None) -> None:
    n, width = addresses.numel(), source.shape[1]
    height, columns = tile(width, _COPY_TILE)
    launch(_gather, n, height, out, source, rest, addresses, n, len(source), step, width, height, columns)


def pool(
    source: Tensor, addresses: Tensor, bags: Bags, dtype: torch.dtype, rest: Tensor | None = None
) -> tuple[Tensor, Pooling]:
    n, width = addresses.numel(), source.shape[1]
    out = addresses.new_empty((bags.number, width), dtype=dtype)
    pooling = Pooling(torch.empty_like(addresses), addresses.new_empty(n, dtype=torch.float32))
    tensors = out, source, rest, addresses, bags.bounds, bags.weights, *pooling
    scalars = len(source), n // max(bags.number, 1)
    launch(_pool, bags.number, 1, *tensors, *scalars, bags.mean, width, *tile(width, _BAG_TILE), warps=1)
    return out, pooling


def gather_split(out: Tensor, rows: SplitRows, addresses: Tensor, step: int) -> None:
    gather_into(out, rows.first, addresses, step, rows.rest)


def pool_split(rows: SplitRows, addresses: Tensor, bags: Bags, dtype: torch.dtype) -> tuple[Tensor, Pooling]:
    return pool(rows.first, addresses, bags, dtype, rows.rest)


def address_of(memory: Tensor, device: torch.device) -> Tensor:
    address = torch.empty(1, dtype=torch.int64, device=device)
    launch(_address_of, 1, 1, address, memory)
    return address


def _locate_into(
    out: Tensor | None,
    source: Tensor | None,
    ids: Tensor,
    ranges: tuple[IdRange, ...],
    check: Check,
    width: int,
    height: int,
    columns: int,
) -> Tensor:
    """Return the addresses of the ids. With a `source`, also copy their rows to `out`."""
    addresses = torch.empty_like(ids)
    n = ids.numel()
    entries = len(ranges)
    tensors = addresses, out, source, ids, constant(_by_first_position(ranges), torch.int64, ids.device), check.record
    scalars = check.number, n, ranges[-1].end, entries
    constants = bits_for(entries), width, height, columns
    launch(_locate, n, height, *tensors, *scalars, *constants)
    return addresses


@functools.lru_cache(1024)
def _by_first_position(ranges: tuple[IdRange, ...]) -> Matrix:
    """The ranges, with where each one starts in place of where it ends."""
    firsts = [0] + [each.end for each in ranges]
    return tuple((first, *each[1:]) for first, each in zip(firsts, ranges))


@kernel()
def _address_of(out: Pointer, memory: Pointer) -> None:
    tl.store(out, memory.to(tl.int64))


@kernel("out", "source")
def _locate(
    addresses: Pointer,
    out: Pointer,
    source: Pointer,
    ids: Pointer,
    ranges: Pointer,
    record: Pointer,
    number: tl.int64,
    n: tl.int64,
    period: tl.int64,
    entries: tl.int32,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the addresses, and with a `source` the rows too."""
    i = span(HEIGHT)
    feature = last_not_above(ranges, entries, i % period, 4, BITS)
    key, own = tl.load(ids + i, i < n, other=0), ranges + feature * 4
    bad = (i < n) & ((key < 0) | (key >= tl.load(own + 1)))
    report(record, number, bad, feature, key, HEIGHT)
    address = tl.load(own + 2) + key
    address = tl.where(bad, -1, tl.where(key == tl.load(own + 3), -1 - address, address))
    tl.store(addresses + i, address, i < n)
    if source is not None:
        for left in range(0, WIDTH, COLUMNS):
            column = left + tl.arange(0, COLUMNS)[None, :]
            mask = (i[:, None] < n) & (column < WIDTH)
            copy(out + i[:, None] * WIDTH + column, source + row_of(address)[:, None] * WIDTH + column, mask)


@kernel()
def _bound_bags(
    out: Pointer,
    addresses: Pointer,
    offsets: Pointer,
    ranges: Pointer,
    record: Pointer,
    number: tl.int64,
    n: tl.int64,
    entries: tl.int32,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = span(BLOCK)
    feature = last_not_above(ranges, entries, i, 6, BITS)
    own = ranges + feature * 6
    bag, bags, first_id, ids = i - tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    at, offset_count = offsets + tl.load(own + 4) + bag, tl.load(own + 5)
    size, given = ids // tl.maximum(bags, 1), (i < n) & (offset_count > 0)
    start = tl.where(given, tl.load(at, given, other=0), bag * size)
    has_end = given & (bag + 1 < offset_count)
    stop = tl.where(has_end, tl.load(at + 1, has_end, other=0), tl.where(given, ids, start + size))
    bad = (i < n) & ((start < 0) | (start > stop) | (stop > ids) | ((bag == 0) & (start != 0)))
    report(record, number, bad, feature, start, BLOCK)
    start, stop = tl.where(bad, 0, start), tl.where(bad, 0, stop)
    tl.store(out + 2 * i, first_id + start, i < n)
    tl.store(out + 2 * i + 1, first_id + stop, i < n)
    left_over = tl.where(bag == bags - 1, ids - stop, 0)
    while tl.max(left_over) > 0:
        left_over -= 1
        tl.store(addresses + first_id + stop + left_over, -1, left_over >= 0)


@kernel("out", "source", "rest")
def _gather(
    out: Pointer,
    source: Pointer,
    rest: Pointer,
    addresses: Pointer,
    n: tl.int64,
    height: tl.int64,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i = span(HEIGHT)[:, None]
    row = row_of(tl.load(addresses + i, i < n, other=0)) // STEP
    for left in range(0, WIDTH, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        mask = (i < n) & (column < WIDTH)
        if rest is not None:  # A choice between two pointers would keep both from being read 16 bytes at a time.
            copy(out + i * WIDTH + column, rest + (row - height) * WIDTH + column, mask & (row >= height))
            mask &= row < height
        copy(out + i * WIDTH + column, source + row * WIDTH + column, mask)


@kernel("out", "source", "rest")
def _pool(
    out: Pointer,
    source: Pointer,
    rest: Pointer,
    addresses: Pointer,
    bounds: Pointer,
    weights: Pointer,
    bag_of: Pointer,
    factors: Pointer,
    height: tl.int64,
    size: tl.int64,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    bag = tl.program_id(0).to(tl.int64)
    start, stop = bag * size, (bag + 1) * size
    if bounds is not None:
        start, stop = tl.load(bounds + 2 * bag), tl.load(bounds + 2 * bag + 1)
    length = tl.full([], 1, tl.float32)
    if MEAN:
        kept, at = tl.zeros([HEIGHT], tl.int32), start
        while at < stop:
            place = at + tl.arange(0, HEIGHT)
            kept += (tl.load(addresses + place, place < stop, other=-1) >= 0).to(tl.int32)
            at += HEIGHT
        length = tl.maximum(tl.sum(kept), 1).to(tl.float32)
    for left in range(0, WIDTH, COLUMNS):
        column = left + tl.arange(0, COLUMNS)
        totals, at = tl.zeros([HEIGHT, COLUMNS], tl.float32), start
        while at < stop:
            i = at + tl.arange(0, HEIGHT)[:, None]
            row, weight = tl.load(addresses + i, i < stop, other=-1), tl.full([HEIGHT, 1], 1, tl.float32)
            if weights is not None:
                weight = read(weights + i, row >= 0)
            mask = (row >= 0) & (column[None, :] < WIDTH)
            values = read(source + row * WIDTH + column[None, :], mask & (row < height))
            if rest is not None:
                values += read(rest + (row - height) * WIDTH + column[None, :], mask & (row >= height))
            totals += weight * values
            tl.store(bag_of + i, bag, i < stop)
            tl.store(factors + i, tl.div_rn(weight, length), i < stop)
            at += HEIGHT
        tl.store(out + bag * WIDTH + column, tl.div_rn(tl.sum(totals, 0), length), column < WIDTH)
