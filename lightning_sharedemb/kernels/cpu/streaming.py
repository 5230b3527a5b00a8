"""A copy whose stores bypass the cache.

An ordinary store first reads the line that it is about to overwrite, which doubles the traffic to cold memory.
"""

import platform
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.buffers import CACHE_LINE
from lightning_sharedemb.kernels import reference
from lightning_sharedemb.kernels.cpu.jit import Memory, Real, jit, pointer
from lightning_sharedemb.kernels.cpu.launch import launch


def stream(out: Tensor, source: Tensor) -> None:
    if torch_compat.ops_are_observed() or not torch_compat.memory_holds_values(source):
        return reference.stream(out, source)
    launch(_stream, out.numel(), (out, source), (), out.numel(), out.itemsize)


@intrinsic
def _stream_line(typing_context: Any, out_at: types.Type, source_at: types.Type) -> Any:
    """Copy one cache line. `out_at` must be the start of one."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> None:
        out, source = (builder.inttoptr(at, ir.VectorType(ir.IntType(64), CACHE_LINE // 8).as_pointer()) for at in args)
        store = builder.store(builder.load(source, align=1), out, align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def _drain(typing_context: Any) -> Any:
    """Make streamed lines visible to other cores. On x86, LLVM's own fence does not promise that."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> None:
        if platform.machine().lower() in ("x86_64", "amd64"):
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.sfence"), [])
        else:
            builder.fence("seq_cst")

    return types.void(), emit


@jit
def _stream(part: int, parts: int, zero: Real, out_at: Memory, source_at: Memory, n: int, itemsize: int) -> None:
    out, source, per_line = pointer(out_at, zero), pointer(source_at, zero), CACHE_LINE // itemsize
    start, stop = n * part // parts, n * (part + 1) // parts
    first = min(stop, start + -(out_at // itemsize + start) % per_line)
    last = stop - (stop - first) % per_line
    for i in range(start, first):
        out[i] = source[i]
    for i in range(first, last, per_line):
        _stream_line(out_at + i * itemsize, source_at + i * itemsize)
    for i in range(last, stop):
        out[i] = source[i]
    _drain()
