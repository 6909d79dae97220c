"""What a graph computes for one row, as blocks of cells.

A cell is one number of the row, named by its block and its position there. A tensor is then just an array of cells, so
operators that only move data leave no trace, and each number can be followed back to what it depends on.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]
type Cells = NDArray[np.int64]
type Shape = tuple[int, ...]

FLOAT, BOOL = np.dtype(np.float32), np.dtype(bool)
_POSITION_BITS = 32


@dataclass(eq=False, kw_only=True)
class Block:
    """At each index of `loop` it computes a result of shape `core`, from what its operands have at that index."""

    dtype: np.dtype[Any]
    loop: Shape = ()
    core: Shape = ()
    operands: Sequence[Cells] = ()
    number: int = -1

    @property
    def cells(self) -> Cells:
        shape = self.loop + self.core
        return np.asarray(np.arange(math.prod(shape)) + (self.number << _POSITION_BITS)).reshape(shape)


@dataclass(eq=False, kw_only=True)
class Input(Block):
    name: str


@dataclass(eq=False, kw_only=True)
class Constant(Block):
    values: Array


@dataclass(eq=False, kw_only=True)
class Lookup(Block):
    """The row of a stored table that its operand numbers."""

    name: str
    table: Array


@dataclass(eq=False, kw_only=True)
class Operator(Block):
    """An ONNX operator whose inputs are the operands, then the constant `parameters`."""

    op: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    parameters: Sequence[Array | None] = ()


class Map(Operator):
    """One that works element by element."""


class Along(Operator):
    """One that works along its operand's last axis, as a softmax does."""


@dataclass(eq=False, kw_only=True)
class Linear(Block):
    weight: Array  # [inputs, outputs]
    bias: Array


class Product(Block):
    """Of two matrices, neither of them constant."""


def positions(cells: Cells) -> Cells:
    return np.asarray(cells & (2**_POSITION_BITS - 1))


def block_numbers(cells: Cells) -> Cells:
    return cells >> _POSITION_BITS


def varies(array: Array, axis: int) -> bool:
    return array.shape[axis] > 1 and bool((array != array.take([0], axis)).any())


def without_repeats(array: Array) -> Array:
    """The smallest array that broadcasts to this one."""
    for axis in range(array.ndim):
        if array.shape[axis] > 1 and not varies(array, axis):
            array = array.take([0], axis)
    return array


def stride(cells: Cells, axis: int) -> int:
    """How far apart, on average, neighbours along this axis are stored."""
    return int(np.abs(np.diff(cells, axis=axis)).mean()) if cells.shape[axis] > 1 else 0


class Blocks:
    """Each comes after those that it reads. The methods that make one return its cells."""

    def __init__(self) -> None:
        self.all: list[Block] = []

    def add(self, block: Block) -> Cells:
        block.number = len(self.all)
        self.all.append(block)
        return block.cells

    def grouped(self, cells: Cells) -> Iterator[tuple[Block, NDArray[np.bool_]]]:
        """Each block that has some of these cells, and which."""
        numbers = np.asarray(block_numbers(cells))
        is_one = numbers.size and numbers.min() == numbers.max()
        for number in numbers.flat[:1] if is_one else np.unique(numbers):
            yield self.all[number], np.asarray(numbers == number)

    def owner(self, cells: Cells) -> Block | None:
        """The block that has all of these cells."""
        block, own = next(self.grouped(cells))
        return block if own.all() else None

    def dtype(self, cells: Cells) -> np.dtype[Any]:
        return self.all[cells.flat[0] >> _POSITION_BITS].dtype

    def values(self, cells: Cells) -> Array | None:
        """None unless all are constants."""
        values = np.empty(cells.shape, self.dtype(cells))
        for block, own in self.grouped(cells):
            if not isinstance(block, Constant):
                return None
            values[own] = block.values.flat[positions(cells[own])]
        return values

    def operands_at(self, block: Block, cells: Cells) -> list[Cells]:
        """For each of these cells of the block, the operands that it comes from."""
        index = positions(cells) // math.prod(block.core)
        return [np.asarray(each.reshape(-1, *each.shape[len(block.loop) :])[index]) for each in block.operands]

    def constant(self, values: ArrayLike, dtype: np.dtype[Any] | None = None) -> Cells:
        array = np.asarray(values, dtype)
        return self.add(Constant(dtype=array.dtype, core=array.shape, values=array))

    def map(
        self,
        op: str,
        *operands: Cells | float,
        dtype: np.dtype[Any] | None = None,
        attributes: Mapping[str, Any] | None = None,
        parameters: Sequence[Array | None] = (),
    ) -> Cells:
        """A plain number takes the type of the last cells given, and so by default does the result."""
        own = self.dtype([each for each in operands if isinstance(each, np.ndarray)][-1])
        cells = [each if isinstance(each, np.ndarray) else self.constant(each, own) for each in operands]
        make = partial(Map, op=op, dtype=dtype or own, attributes=attributes or {}, parameters=parameters)
        return self.looped(make, np.broadcast_arrays(*cells), 0)

    def cast(self, cells: Cells, dtype: np.dtype[Any]) -> Cells:
        return cells if self.dtype(cells) == dtype else self.map("Cast", cells, dtype=dtype)

    def along(self, op: str, cells: Cells, keeps_axis: bool, **more: Any) -> Cells:
        core = cells.shape[-1:] if keeps_axis else ()
        return self.looped(partial(Along, op=op, dtype=self.dtype(cells), core=core, **more), [cells], 1)

    def linear(self, cells: Cells, weight: Array, bias: Array | None = None) -> Cells:
        dtype, core = self.dtype(cells), weight.shape[1:]
        bias = np.zeros(core, dtype) if bias is None else bias.astype(dtype)
        return self.looped(partial(Linear, dtype=dtype, core=core, weight=weight.astype(dtype), bias=bias), [cells], 1)

    def sum(self, cells: Cells, scale: float = 1) -> Cells:
        """Along the last axis."""
        return self.linear(cells, np.full((cells.shape[-1], 1), scale))[..., 0]

    def product(self, left: Cells, right: Cells) -> Cells:
        core = left.shape[-2], right.shape[-1]
        return self.looped(partial(Product, dtype=self.dtype(left), core=core), [left, right], 2)

    def looped(self, make: Callable[..., Block], operands: Sequence[Cells], core_rank: int) -> Cells:
        """The operands' other axes are the loop. It skips those that only repeat, and runs in the operands' order."""
        loop = operands[0].shape[: operands[0].ndim - core_rank]
        compact = [without_repeats(each) for each in operands]
        axes = [axis for axis in range(len(loop)) if any(each.shape[axis] > 1 for each in compact)]
        leader = max(compact, key=lambda each: (self.values(each) is None, each.size))
        order = sorted((axis for axis in axes if leader.shape[axis] > 1), key=lambda axis: -stride(leader, axis))
        order[-1:-1] = [axis for axis in axes if axis not in order]  # Broadcasting is quickest in long runs.

        first = tuple(slice(None) if axis in axes else 0 for axis in range(len(loop)))
        turn = [axes.index(axis) for axis in order]
        arranged = [np.moveaxis(each[*first, ...], turn, range(len(turn))).copy() for each in operands]
        block = make(loop=tuple(loop[axis] for axis in order), operands=arranged)
        cells = np.moveaxis(self.add(block), range(len(turn)), turn)
        kept = tuple(size if axis in axes else 1 for axis, size in enumerate(loop))
        return np.broadcast_to(cells.reshape(kept + block.core), loop + block.core)
