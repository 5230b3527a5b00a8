"""Reading and writing stored rows, with the bits that `kernels/rounding.py` defines.

numba has no 16-bit floats, so uint16 stands for bfloat16 and int16 for float16. It also does all integer arithmetic in
64 bits, which halves what a vector holds, so the conversions are written in LLVM's own instructions.

numba's disk cache only notices changes to a kernel's own file: after editing this one, delete `__pycache__`.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import uint64

from lightning_sharedemb.kernels import rounding
from lightning_sharedemb.kernels.cpu.jit import Pointer, jit

_LANES = 16
_BFLOAT16 = types.uint16
_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
_ID_STRIDE, _ID_MIX_1, _ID_MIX_2 = map(uint64, (rounding.ID_STRIDE, rounding.ID_MIX_1, rounding.ID_MIX_2))


@intrinsic
def widen(typing_context: Any, value: types.Type, zero: types.Type) -> Any:
    """`widen(value, zero)`: a stored value in the type of `zero`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> ir.Value:
        if value == zero:
            return args[0]
        convert = _from_bfloat16 if value == _BFLOAT16 else _from_float16
        return context.cast(builder, convert(builder, args[0]), types.float32, zero)

    return zero(value, zero), emit


@jit
def round_row(out: Pointer, row: Pointer, width: int, salt: int, row_id: int) -> None:
    """Round the wide `row` stochastically into the 16-bit `out`."""
    seed = uint64(salt) + uint64(row_id) * _ID_STRIDE
    seed = (seed ^ (seed >> uint64(30))) * _ID_MIX_1
    seed = (seed ^ (seed >> uint64(27))) * _ID_MIX_2
    seed ^= seed >> uint64(31)
    rest = width & -_LANES
    for column in range(0, rest, _LANES):
        _round_vector(out, row, column, seed)
    for column in range(rest, width):
        _round_one(out, row, column, seed)


def _rounder(lanes: int) -> Any:
    """`round(out, row, column, seed)`: round `lanes` values, from `column` on."""

    @intrinsic
    def round_lanes(typing_context: Any, out: types.Type, row: types.Type, column: types.Type, seed: types.Type) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> None:
            target, source = (_vector_at(builder, base, args[2], lanes) for base in args[:2])
            values = builder.load(source, align=1)
            if row.dtype == types.float64:
                values = builder.fptrunc(values, ir.VectorType(_F32, lanes))
            convert = _to_bfloat16 if out.dtype == _BFLOAT16 else _to_float16
            bits = convert(builder, values, _noise(builder, args[3], args[2], lanes))
            builder.store(builder.trunc(bits, ir.VectorType(_I16, lanes)), target, align=1)

        return types.void(out, row, types.int64, types.uint64), emit

    return round_lanes


_round_vector, _round_one = _rounder(_LANES), _rounder(1)


def _from_bfloat16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.zext(value, _I32), _I32(16)), _F32)


def _from_float16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Moving the exponent and the fraction into place gives a normal value. The two ends of the range need more."""
    rebias, tiny = _I32(rounding.FLOAT16_REBIAS), _F32(rounding.FLOAT16_TINY)
    moved = builder.shl(builder.sext(value, _I32), _I32(13))
    normal = builder.add(builder.and_(moved, _I32(0x7FFF << 13)), rebias)
    size = builder.bitcast(normal, _F32)
    subnormal = builder.bitcast(builder.fsub(builder.fadd(size, size), tiny), _I32)
    not_finite = builder.add(normal, rebias)
    bits = builder.select(builder.fcmp_ordered("<", size, tiny), subnormal, normal)
    bits = builder.select(builder.fcmp_ordered(">=", size, _F32(2**16)), not_finite, bits)
    sign = builder.and_(moved, _I32(-(2**31)))
    return builder.bitcast(builder.or_(bits, sign), _F32)


def _to_bfloat16(builder: ir.IRBuilder, values: ir.Value, noise: ir.Value) -> ir.Value:
    ints = noise.type
    rounded = builder.lshr(builder.add(builder.bitcast(values, ints), noise), ints(16))
    return builder.select(builder.fcmp_ordered("==", values, values), rounded, ints(rounding.BFLOAT16_NAN))


def _to_float16(builder: ir.IRBuilder, values: ir.Value, noise: ir.Value) -> ir.Value:
    ints = noise.type
    tiny, infinity = values.type(rounding.FLOAT16_TINY), ints(rounding.FLOAT16_INFINITY)
    bits = builder.bitcast(values, ints)
    normal = builder.and_(bits, ints(2**31 - 1))
    size = builder.bitcast(normal, values.type)
    subnormal = builder.sub(builder.bitcast(builder.fadd(size, tiny), ints), ints(rounding.EXPONENT_ONE))
    exact = builder.select(builder.fcmp_ordered("<", size, tiny), subnormal, normal)
    exact = builder.sub(exact, ints(rounding.FLOAT16_REBIAS))
    rounded = builder.lshr(builder.add(exact, builder.lshr(noise, ints(3))), ints(13))
    rounded = builder.select(builder.icmp_signed("<", rounded, infinity), rounded, infinity)
    signed = builder.or_(rounded, builder.and_(builder.lshr(bits, ints(16)), ints(0x8000)))
    return builder.select(builder.fcmp_ordered("==", values, values), signed, ints(rounding.FLOAT16_NAN))


def _noise(builder: ir.IRBuilder, seed: ir.Value, column: ir.Value, lanes: int) -> ir.Value:
    """16 random bits for each of `lanes` columns."""
    ints = ir.VectorType(_I32, lanes)
    start, stride = builder.trunc(builder.lshr(seed, seed.type(32)), _I32), builder.trunc(seed, _I32)
    first = builder.add(start, builder.mul(stride, builder.trunc(column, _I32)))
    offsets = builder.mul(_repeated(builder, stride, ints), ints(list(range(lanes))))
    bits = builder.add(_repeated(builder, first, ints), offsets)
    bits = builder.xor(bits, builder.lshr(bits, ints(16)))
    return builder.lshr(builder.mul(bits, ints(rounding.COLUMN_MIX)), ints(16))


def _repeated(builder: ir.IRBuilder, value: ir.Value, ints: ir.VectorType) -> ir.Value:
    zeros = ints(None)
    return builder.shuffle_vector(builder.insert_element(zeros, value, _I32(0)), zeros, zeros)


def _vector_at(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, lanes: int) -> ir.Value:
    return builder.bitcast(builder.gep(base, [index]), ir.VectorType(base.type.pointee, lanes).as_pointer())
