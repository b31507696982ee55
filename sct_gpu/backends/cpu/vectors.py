"""Operations that Numba's optimizer does not find by itself, written in LLVM's IR."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

TILE = 64  # float32 values: eight AVX2 registers


def _vector_at(context: Any, builder: Any, kind: Any, array: Any, width: int, start: Any) -> Any:
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [start])
    return builder.bitcast(first, ir.VectorType(context.get_value_type(kind.dtype), width).as_pointer())


def _multiply_add(builder: Any, total: Any, factor: Any, vector: Any) -> Any:
    one = builder.insert_element(ir.Constant(vector.type, None), factor, ir.Constant(ir.IntType(32), 0))
    spread = builder.shuffle_vector(one, one, ir.Constant(ir.VectorType(ir.IntType(32), vector.type.count), None))
    return builder.fadd(total, builder.fmul(spread, vector, flags=["contract"]), flags=["contract"])


def _adder(width: int) -> Any:
    """`target.flat[at : at + width] += factor * source.flat[start : start + width]`, for contiguous arrays."""

    def typed(_context: Any, target: Any, _at: Any, _factor: Any, source: Any, _start: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, given: Any) -> None:
            sums = _vector_at(context, builder, target, given[0], width, given[1])
            vector = builder.load(_vector_at(context, builder, source, given[3], width, given[4]), align=4)
            builder.store(_multiply_add(builder, builder.load(sums, align=4), given[2], vector), sums, align=4)

        return types.void(target, types.int64, target.dtype, source, types.int64), generate

    return intrinsic(typed)


add_2, add_32 = _adder(2), _adder(32)


def _add_tile_rows(
    _context: Any, target: Any, _at: Any, tile: Any, rows: Any, factors: Any, _low: Any, _high: Any
) -> Any:
    """`target.flat[at : at + TILE] += factors[low:high] @ tile[rows[low:high]]`, summed in registers."""

    def generate(context: Any, builder: Any, _signature: Any, given: Any) -> None:
        sums, index = _vector_at(context, builder, target, given[0], TILE, given[1]), ir.IntType(64)
        total = cgutils.alloca_once_value(builder, ir.Constant(sums.type.pointee, None))
        row_data, factor_data = (
            context.make_array(k)(context, builder, a).data for k, a in ((rows, given[3]), (factors, given[4]))
        )
        with cgutils.for_range_slice(builder, given[5], given[6], index(1)) as (i, _):
            start = builder.mul(builder.zext(builder.load(builder.gep(row_data, [i])), index), index(TILE))
            vector = builder.load(_vector_at(context, builder, tile, given[2], TILE, start), align=4)
            factor = builder.load(builder.gep(factor_data, [i]))
            builder.store(_multiply_add(builder, builder.load(total), factor, vector), total)
        builder.store(builder.fadd(builder.load(sums, align=4), builder.load(total)), sums, align=4)

    return types.void(target, types.int64, tile, rows, factors, types.int64, types.int64), generate


def _lowest_bit(_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        return builder.cttz(given[0], context.get_constant(types.boolean, True))

    return word(word), generate


add_tile_rows: Any = intrinsic(_add_tile_rows)
lowest_bit: Any = intrinsic(_lowest_bit)
