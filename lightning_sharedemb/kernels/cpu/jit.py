"""What the numba kernels are written with.

Kernels take places in memory, not arrays. That makes a call several times cheaper, compiles one version per dtype
whatever the layout, and leaves no index wraparound to defeat the vectorizer. A scalar, `zero`, carries the dtype.
Another, `stored`, carries that of the rows, which `formats` converts.

numba's disk cache only notices changes to a kernel's own file: after editing this one, delete `__pycache__`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lightning_sharedemb.base.buffers import CACHE_LINE
from lightning_sharedemb.kernels.cpu.numba_compat import cache_on_disk

Memory: TypeAlias = int
Pointer: TypeAlias = Any
Real: TypeAlias = Any

PAGE_BURST = 128
"""For how many rows a kernel calls `find_page` in one loop."""


def jit(function: Callable[..., Any], fastmath: set[str] | bool = False) -> Any:
    """Compile on the first call, and cache on disk if there is somewhere to write, and room."""
    compiled = numba.njit(function, nogil=True, error_model="numpy", fastmath=fastmath, no_cfunc_wrapper=True)
    cache_on_disk(compiled)
    return compiled


def jit_reduction(function: Callable[..., Any]) -> Any:
    """As `jit`, but sums may be reordered so that they vectorize. Infinities and NaN keep their meaning."""
    return jit(function, fastmath={"reassoc"})


@jit
def lookahead(width: int) -> int:
    """How many rows ahead to prefetch: about as many cache lines as a core can have in flight."""
    return 24 if width <= 16 else 16 if width <= 32 else 12 if width <= 128 else 4


@jit
def row_of(address: int) -> int:
    """The row that an address stands for, as itself or as padding."""
    return address ^ (address >> 63)


@jit
def find_tables(tables: np.ndarray, firsts: np.ndarray, addresses_at: Memory, n: int) -> None:
    """For each address, the last of the rising `firsts` that does not pass it, else 0.

    All searches take each step together. One after another, they would stall on every mispredicted branch.
    """
    addresses, size = integers(addresses_at), len(firsts)
    tables[:n] = 0
    while size > 1:
        half = size >> 1
        for i in range(n):
            tables[i] += half & (firsts[np.uint64(tables[i] + half)] - addresses[i] - 1) >> 63
        size -= half


@jit
def report(record_at: Memory, number: int, item: int, value: int) -> None:
    """Fill in the record of a `Check`, unless it is taken."""
    record = integers(record_at)
    if record[0] == 0:
        record[0], record[1], record[2] = number, item, value


def _as_pointer(element: types.Type) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(element), emit


@intrinsic
def pointer(typing_context: Any, memory: types.Type, like: types.Type) -> Any:
    """`pointer(memory, like)`: a pointer to elements of the type of the scalar `like`."""
    result, emit = _as_pointer(like)
    return result(types.int64, like), emit


@intrinsic
def integers(typing_context: Any, memory: types.Type) -> Any:
    """`integers(memory)`: a pointer to int64."""
    result, emit = _as_pointer(types.int64)
    return result(types.int64), emit


@intrinsic
def cast(typing_context: Any, value: types.Type, like: types.Type) -> Any:
    """`cast(value, like)`: `value` in the type of `like`, so that float32 loops are not promoted to float64."""
    return like(like, like), lambda context, builder, signature, args: args[0]


@intrinsic
def prefetch(typing_context: Any, base: types.Type, start: types.Type, count: types.Type) -> Any:
    """`prefetch(base, start, count)`: start loading `base[start : start + count]`. It never faults."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> None:
        i64 = ir.IntType(64)
        first = builder.ptrtoint(builder.gep(args[0], [args[1]]), i64)
        stop = builder.add(first, builder.mul(args[2], i64(base.dtype.bitwidth // 8)))
        first = builder.and_(first, i64(-CACHE_LINE))
        with cgutils.for_range_slice(builder, first, stop, i64(CACHE_LINE)) as (line, _):
            _prefetch_line(builder, line)

    return types.void(base, types.int64, types.int64), emit


@intrinsic
def find_page(typing_context: Any, memory: types.Type) -> Any:
    """`find_page(memory)`: start loading one cache line, for the sake of its page's entry in the TLB.

    A core overlaps the TLB misses of a short loop of these, but not those of rows that have much work between them.
    """
    return types.void(types.int64), lambda context, builder, signature, args: _prefetch_line(builder, args[0])


def _prefetch_line(builder: ir.IRBuilder, memory: ir.Value) -> None:
    byte_pointer, i32 = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [byte_pointer, i32, i32, i32])
    hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(hint, [builder.inttoptr(memory, byte_pointer), i32(0), i32(2), i32(1)])  # into the L2 cache


@jit
def divide(value: int, divisor: int) -> int:
    """`value // divisor` for values below 2 ** 52. In a loop it is several times as fast as an integer division."""
    if divisor == 1:
        return value
    quotient = int(value * (1.0 / divisor))
    rest = value - quotient * divisor
    return quotient + (rest >= divisor) - (rest < 0)
