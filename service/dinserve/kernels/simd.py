"""A portable vector type for Numba: a tile of a few registers, which LLVM lowers to the host's instructions.

Nothing here checks bounds. A pointer is valid for as long as some caller holds the array it came from.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Tile = Any
Pointer = Any

QUAD = 4
"""A matrix product keeps this many tiles of sums in registers, and a register holds this many candidates."""


def _register_file() -> tuple[int, int]:
    """Floats per register, and registers per tile such that a product's sums and operands never spill."""
    features = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
    if "+avx512f" in features:
        return 16, 3
    if "+avx" in features:
        return 8, 3
    if "+neon" in features:
        return 4, 5
    return 4, 2


LANES, REGISTERS = _register_file()
TILE = LANES * REGISTERS
ENTRIES = LANES // QUAD
"""A register holds a cell of pairs: ENTRIES history entries, each against the same QUAD candidates."""

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_REGISTER = ir.VectorType(_FLOAT, LANES)
# Not one long vector: LLVM turns those into scalars unless their length is a power of two.
_REGISTERS = ir.ArrayType(_REGISTER, REGISTERS)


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


def _call(builder: Any, name: str, *operands: Any) -> Any:
    signature = ir.FunctionType(_REGISTER, [_REGISTER] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, operands)


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT, LANES), lanes))


def _vector_at(builder: Any, pointer: Any, offset: Any, width: int) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), ir.VectorType(_FLOAT, width).as_pointer())


def _register_addresses(builder: Any, pointer: Any) -> list[Any]:
    return [_vector_at(builder, pointer, _INT(start), LANES) for start in range(0, TILE, LANES)]


def _load_cells(builder: Any, pointer: Any, offsets: Any, width: int, lanes: list[int]) -> Any:
    """Fill each register from `width` floats at its own offset, arranged as `lanes` says."""
    sources = [_vector_at(builder, pointer, offset, width) for offset in _registers(builder, offsets)]
    cells = [_shuffle(builder, builder.load(source, align=4), lanes) for source in sources]
    return cgutils.pack_array(builder, cells)


@intrinsic  # type: ignore[untyped-decorator]
def address(context: Any, array: Any) -> Any:
    """A pointer to the first element of a contiguous float32 array. Adding n moves it by n floats."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return context.make_array(array)(context, builder, operands[0]).data

    return (_POINTER(array), lower) if array.dtype == types.float32 and array.layout == "C" else None


@_instruction(_POINTER(_POINTER))
def aligned(builder: Any, pointer: Any) -> Any:
    """The next 64-byte boundary, at most 15 floats on."""
    number = builder.ptrtoint(pointer, cgutils.intp_t)
    rounded = builder.and_(builder.add(number, number.type(63)), number.type(-64))
    return builder.inttoptr(rounded, pointer.type)


@_instruction(_TILE(_POINTER))
def load(builder: Any, pointer: Any) -> Any:
    sources = _register_addresses(builder, pointer)
    return cgutils.pack_array(builder, [builder.load(source, align=4) for source in sources])


@_instruction(types.none(_POINTER, _TILE))
def store(builder: Any, pointer: Any, tile: Any) -> None:
    for register, target in zip(_registers(builder, tile), _register_addresses(builder, pointer), strict=True):
        builder.store(register, target, align=4)


@_instruction(_TILE(_POINTER, _OFFSETS))
def load_candidates(builder: Any, pointer: Any, offsets: Any) -> Any:
    """For each cell, the value of each pair's candidate, from QUAD floats at the cell's offset."""
    return _load_cells(builder, pointer, offsets, QUAD, [lane % QUAD for lane in range(LANES)])


@_instruction(_TILE(_POINTER, _OFFSETS))
def load_entries(builder: Any, pointer: Any, offsets: Any) -> Any:
    """For each cell, the value of each pair's entry, from ENTRIES floats at the cell's offset."""
    return _load_cells(builder, pointer, offsets, ENTRIES, [lane // QUAD for lane in range(LANES)])


@_instruction(types.none(_POINTER, _POINTER))
def copy_quad(builder: Any, target: Any, source: Any) -> None:
    quad = builder.load(_vector_at(builder, source, _INT(0), QUAD), align=4)
    builder.store(quad, _vector_at(builder, target, _INT(0), QUAD), align=4)


@_instruction(_TILE(types.float32))
def splat(builder: Any, value: Any) -> Any:
    single = builder.insert_element(ir.Constant(_REGISTER, None), value, _INT(0))
    return cgutils.pack_array(builder, [_shuffle(builder, single, [0] * LANES)] * REGISTERS)


@_instruction(_TILE(_TILE, _TILE, _TILE))
@_each_register
def fma(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    return _call(builder, "fmuladd", first, second, addend)


@_instruction(_TILE(_TILE))
@_each_register
def sqrt(builder: Any, value: Any) -> Any:
    return _call(builder, "sqrt", value)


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


@_instruction(_TILE(_TILE, _TILE))
@_each_register
def add_to_exponent(builder: Any, value: Any, low_bits: Any) -> Any:
    """`value` times 2^n, where n is the signed integer in the lowest nine bits of `low_bits`."""
    integers = ir.VectorType(_INT, LANES)
    exponent = builder.shl(builder.bitcast(low_bits, integers), ir.Constant(integers, [23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(value, integers), exponent), _REGISTER)


for _operator, _emit in {
    operator.add: ir.IRBuilder.fadd,
    operator.sub: ir.IRBuilder.fsub,
    operator.mul: ir.IRBuilder.fmul,
    operator.truediv: ir.IRBuilder.fdiv,
}.items():
    _implement(_operator, _TILE(_TILE, _TILE), _each_register(_emit))
_implement(operator.add, _POINTER(_POINTER, types.intp), lambda builder, start, n: builder.gep(start, [n]))
