"""A portable vector type for Numba: a tile of a few registers, which LLVM lowers to the host's instructions.

Nothing here checks bounds. A pointer is valid for as long as some caller holds the array it came from.
This is the one module that uses what Numba doesn't document.
"""

import operator
from collections.abc import Callable
from typing import Any, Literal

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.unsafe.ndarray import to_fixed_tuple as to_fixed_tuple

FOR_KERNELS_ONLY = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

Tile = Any
Pointer = Any
Bf16 = Literal[True] | None
"""Whether the floats that a product reads each hold two bfloat16. None is a type, so Numba compiles the cases apart."""

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
HAS_AVX512, HAS_BF16 = "+avx512f" in _FEATURES, "+avx512bf16" in _FEATURES

QUAD = 4
"""A matrix product keeps this many tiles of sums in registers."""


def _register_file() -> tuple[int, int]:
    """Floats per register, and registers per tile such that a product's sums and operands never spill."""
    if HAS_AVX512:
        return 16, 3
    if "+avx" in _FEATURES:
        return 8, 3
    if "+neon" in _FEATURES:
        return 4, 5
    return 4, 2


LANES, REGISTERS = _register_file()
TILE = LANES * REGISTERS

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_REGISTER, _INTEGERS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)
# Not one long vector: LLVM turns those into scalars unless their length is a power of two.
_REGISTERS = ir.ArrayType(_REGISTER, REGISTERS)
_ALL_LANES, _USUAL_ROUNDING = ir.IntType(16)(-1), _INT(4)


class _TileType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Tile")


@register_model(_TileType)
class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _REGISTERS)


_TILE = _TileType()
_POINTER = types.CPointer(types.float32)
_OFFSETS = types.UniTuple(types.intp, REGISTERS)

Emit = Callable[..., Any]


def _implement(function: Any, signature: Any, emit: Emit) -> None:
    def result_type(first: Any, second: Any = None, third: Any = None) -> Any:
        operands = [types.unliteral(each) for each in (first, second, third) if each is not None]
        return signature.return_type if tuple(operands) == signature.args else None

    def lower(context: Any, builder: Any, _: Any, operands: Any) -> Any:
        result = emit(builder, *operands)
        return context.get_dummy_value() if result is None else result

    type_callable(function)(lambda context: result_type)
    lower_builtin(function, *signature.args)(lower)


def _instruction(signature: Any) -> Callable[[Emit], Any]:
    """Turn `emit(builder, *operands)` into a function that compiled code can call."""

    def define(emit: Emit) -> Any:
        def name_only(*operands: Any) -> Any:
            raise TypeError(f"{emit.__name__} exists only in compiled code")

        _implement(name_only, signature, emit)
        return name_only

    return define


def _registers(builder: Any, tile: Any) -> list[Any]:
    return [builder.extract_value(tile, index) for index in range(REGISTERS)]


def _each_register(emit: Emit) -> Emit:
    def emit_tile(builder: Any, *tiles: Any) -> Any:
        operands = zip(*(_registers(builder, tile) for tile in tiles), strict=True)
        return cgutils.pack_array(builder, [emit(builder, *each) for each in operands])

    return emit_tile


def _call(builder: Any, name: str, *operands: Any, result: Any = _REGISTER) -> Any:
    signature = ir.FunctionType(result, [each.type for each in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), operands)


def _filled(builder: Any, value: Any) -> Any:
    single = builder.insert_element(ir.Constant(_REGISTER, None), value, _INT(0))
    return builder.shuffle_vector(single, single, ir.Constant(_INTEGERS, None))


def _vector_at(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), _REGISTER.as_pointer())


def _register_addresses(builder: Any, pointer: Any) -> list[Any]:
    return [_vector_at(builder, pointer, _INT(start)) for start in range(0, TILE, LANES)]


@intrinsic  # type: ignore[untyped-decorator]
def address(context: Any, array: Any) -> Any:
    """A pointer to the first element of a contiguous float32 array. Adding n moves it by n floats."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return context.make_array(array)(context, builder, operands[0]).data

    return (_POINTER(array), lower) if array.dtype == types.float32 and array.layout == "C" else None


@_instruction(_POINTER(types.int64))
def pointer_to(builder: Any, number: Any) -> Any:
    """From the number that numpy gives as an array's address."""
    return builder.inttoptr(number, _FLOAT.as_pointer())


@_instruction(_POINTER(_POINTER))
def aligned(builder: Any, pointer: Any) -> Any:
    """The next 64-byte boundary, at most 15 floats on."""
    number = builder.ptrtoint(pointer, cgutils.intp_t)
    rounded = builder.and_(builder.add(number, number.type(63)), number.type(-64))
    return builder.inttoptr(rounded, pointer.type)


@_instruction(_TILE(_POINTER))
def load(builder: Any, pointer: Any) -> Any:
    origins = _register_addresses(builder, pointer)
    return cgutils.pack_array(builder, [builder.load(origin, align=4) for origin in origins])


@_instruction(types.none(_POINTER, _TILE))
def store(builder: Any, pointer: Any, tile: Any) -> None:
    for register, target in zip(_registers(builder, tile), _register_addresses(builder, pointer), strict=True):
        builder.store(register, target, align=4)


@_instruction(_TILE(_POINTER, _OFFSETS))
def load_each(builder: Any, pointer: Any, offsets: Any) -> Any:
    """Each register from its own offset."""
    origins = [_vector_at(builder, pointer, offset) for offset in _registers(builder, offsets)]
    return cgutils.pack_array(builder, [builder.load(origin, align=4) for origin in origins])


@_instruction(_TILE(_POINTER, _OFFSETS))
def splat_each(builder: Any, pointer: Any, offsets: Any) -> Any:
    """Each register filled with the one float at its own offset."""
    values = [builder.load(builder.gep(pointer, [offset])) for offset in _registers(builder, offsets)]
    return cgutils.pack_array(builder, [_filled(builder, value) for value in values])


@_instruction(types.none(_POINTER, _POINTER))
def copy_register(builder: Any, target: Any, origin: Any) -> None:
    register = builder.load(_vector_at(builder, origin, _INT(0)), align=4)
    builder.store(register, _vector_at(builder, target, _INT(0)), align=4)


@_instruction(_TILE(types.float32))
def splat(builder: Any, value: Any) -> Any:
    return cgutils.pack_array(builder, [_filled(builder, value)] * REGISTERS)


@_instruction(_TILE(_TILE, _TILE, _TILE))
@_each_register
def fma(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    return _call(builder, f"fmuladd.v{LANES}f32", first, second, addend)


@_instruction(_TILE(_TILE))
@_each_register
def sqrt(builder: Any, value: Any) -> Any:
    return _call(builder, f"sqrt.v{LANES}f32", value)


@_instruction(_TILE(_TILE, _TILE))
@_each_register
def at_least(builder: Any, value: Any, bound: Any) -> Any:
    """The greater of the two. A NaN in `value` stays, so that it can't turn into a plausible score."""
    return builder.select(builder.fcmp_ordered(">", bound, value), bound, value)


@_instruction(_TILE(_TILE, _TILE))
@_each_register
def at_most(builder: Any, value: Any, bound: Any) -> Any:
    """The lesser of the two. A NaN in `value` stays."""
    return builder.select(builder.fcmp_ordered("<", bound, value), bound, value)


@_instruction(_TILE(_TILE, _TILE, _TILE))
@_each_register
def where_above(builder: Any, value: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` where `value` is above 0."""
    return builder.select(builder.fcmp_ordered(">", value, ir.Constant(_REGISTER, None)), chosen, otherwise)


@_instruction(_TILE(_TILE, _TILE))
@_each_register
def add_to_exponent(builder: Any, value: Any, low_bits: Any) -> Any:
    """`value` times 2^n, where n is the signed integer in the lowest nine bits of `low_bits`."""
    exponent = builder.shl(builder.bitcast(low_bits, _INTEGERS), ir.Constant(_INTEGERS, [23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(value, _INTEGERS), exponent), _REGISTER)


@_instruction(_TILE(_TILE))
@_each_register
def nearest(builder: Any, value: Any) -> Any:
    """The nearest integer. Only where HAS_AVX512, like the next."""
    return _call(builder, f"roundeven.v{LANES}f32", value)


@_instruction(_TILE(_TILE, _TILE))
@_each_register
def times_power_of_two(builder: Any, value: Any, power: Any) -> Any:
    return _call(builder, "x86.avx512.mask.scalef.ps.512", value, power, value, _ALL_LANES, _USUAL_ROUNDING)


class _Bfloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_HALVES = ir.VectorType(_Bfloat(), 2 * LANES)


@_instruction(_TILE(_TILE, _TILE))
@_each_register
def pair_up(builder: Any, even: Any, odd: Any) -> Any:
    """Both values of each lane, rounded to bfloat16 and put side by side. Only where HAS_BF16, like the next."""
    halves = _call(builder, "x86.avx512bf16.cvtne2ps2bf16.512", odd, even, result=_HALVES)
    order = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
    paired = builder.shuffle_vector(halves, halves, ir.Constant(ir.VectorType(_INT, 2 * LANES), order))
    return builder.bitcast(paired, _REGISTER)


@_instruction(_TILE(_TILE, _TILE, _TILE))
@_each_register
def fma_pairs(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    """Adds both products of each lane's pairs, in float32."""
    pairs = [builder.bitcast(each, _HALVES) for each in (first, second)]
    return _call(builder, "x86.avx512bf16.dpbf16ps.512", addend, *pairs)


for _operator, _emit in {
    operator.add: ir.IRBuilder.fadd,
    operator.sub: ir.IRBuilder.fsub,
    operator.mul: ir.IRBuilder.fmul,
    operator.truediv: ir.IRBuilder.fdiv,
}.items():
    _implement(_operator, _TILE(_TILE, _TILE), _each_register(_emit))
_implement(operator.add, _POINTER(_POINTER, types.intp), lambda builder, start, n: builder.gep(start, [n]))
