"""The tiles that kernels work on, and the parts that several kernels share."""

import functools

import triton
import triton.language as tl

from lightning_sharedemb.kernels.cuda.launch import IS_INTERPRETED, Pointer, Tile

INTERPRETED = tl.constexpr(IS_INTERPRETED)


@functools.cache
def tile(width: int, elements: int = 1024) -> tuple[int, int]:
    """The rows and columns, both powers of two, of a tile. Kernels loop over the columns of wider rows."""
    columns = min(triton.next_power_of_2(max(width, 1)), elements)
    return elements // columns, columns


@triton.jit
def span(size: tl.constexpr) -> Tile:
    """This program's `size` items, in 64 bits."""
    return tl.program_id(0).to(tl.int64) * size + tl.arange(0, size)


@triton.jit
def to_float32(values: Tile) -> Tile:
    if values.dtype == tl.bfloat16:  # The interpreter's own cast is wrong for subnormals.
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def rounded(values: Tile, like: Pointer) -> Tile:
    """float32 values as the nearest of the type that `like` points to."""
    if INTERPRETED and like.dtype.element_ty == tl.bfloat16:  # The interpreter's own cast truncates.
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        values = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values.to(like.dtype.element_ty)


@triton.jit
def exp(values: Tile) -> Tile:
    """It gives zero for a subnormal result, which takes fewer instructions than `tl.exp`."""
    return tl.exp2(values * 1.4426950408889634)


@triton.jit
def read(pointers: Tile, mask: Tile) -> Tile:
    return to_float32(tl.load(pointers, mask, other=0))


@triton.jit
def copy(out: Tile, source: Tile, mask: Tile) -> None:
    """Copy values to pointers of their own type, or of float32."""
    values = tl.load(source, mask)
    if out.dtype != source.dtype:
        values = to_float32(values)
    tl.store(out, values, mask)


@triton.jit
def pointers_to(like: Pointer, memory: Tile, ALIGNED: tl.constexpr) -> Tile:
    """A column of pointers from a column of integers. Only those known to be aligned are read 16 bytes at a time."""
    pointers = memory.to(like.dtype)
    if ALIGNED:
        pointers = tl.multiple_of(pointers, [16, 16])
    return pointers


@triton.jit
def row_of(address: Tile) -> Tile:
    """The row that an address stands for, as itself or as padding."""
    return address ^ (address >> 63)


@triton.jit
def last_not_above(matrix: Pointer, entries: tl.int32, value: Tile, COLUMNS: tl.constexpr, BITS: tl.constexpr) -> Tile:
    """The last row of `matrix` whose rising first column does not pass `value`, else 0. `BITS` bits number the rows."""
    low = value * 0
    for bit in tl.static_range(BITS):
        probe = low + (1 << (BITS - 1 - bit))
        passed = tl.load(matrix + probe * COLUMNS, probe < entries, other=0) <= value
        low = tl.where(passed & (probe < entries), probe, low)
    return low


@triton.jit
def report(record: Pointer, number: tl.int64, bad: Tile, items: Tile, values: Tile, BLOCK: tl.constexpr) -> None:
    """Fill in the record of a `Check` with one of the `bad` entries, unless there is none or the record is taken."""
    lane = tl.arange(0, BLOCK)
    chosen = tl.min(tl.where(bad, lane, BLOCK))
    if chosen < BLOCK:
        item, value = tl.sum(tl.where(lane == chosen, items, 0)), tl.sum(tl.where(lane == chosen, values, 0))
        if tl.atomic_cas(record, tl.zeros([], tl.int64), number.to(tl.int64)) == 0:
            tl.store(record + 1, item)
            tl.store(record + 2, value)


def bits_for(entries: int) -> int:
    return (entries - 1).bit_length()
