"""What is known of a value in the original graph: it is fixed, or made of each row's own cells, or neither."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from dinexport.graph.cells import Array, Block, Cells, Shape
from dinexport.graph.samples import FEW

type Marks = Cells
"""A tensor of `FEW` rows, with a cell and its row's number in place of each element."""
ANY_ROW = FEW
"""The row's number for a constant."""
_ROW_BITS = 2


class Fixed(NamedTuple):
    array: Array


class Counted(NamedTuple):
    """A shape, which follows from the number of rows."""

    per_row: Array
    base: Array


class Rowwise(NamedTuple):
    marks: Marks
    axis: int
    """The one that grows with the rows."""


class Mixed(NamedTuple):
    """Anything else, such as the rows' indices. It is computed as the graph says, on each side that needs it."""

    call: "Call"
    output: int


type Value = Fixed | Counted | Rowwise | Mixed


@dataclass(eq=False)
class Call:
    """A node that stays as it was."""

    node: NodeProto
    arguments: dict[str, Value]
    cells: list[Cells]
    """All that it depends on."""


class Arrangement(NamedTuple):
    """How a tensor holds its rows: it is [before, rows, the rest], reshaped so that `axis` grows."""

    axis: int
    before: int

    def row_shape(self, shape: Shape) -> Shape:
        return *shape[: self.axis], shape[self.axis] // FEW, *shape[self.axis + 1 :]

    def cells(self, marks: Marks) -> Cells | None:
        """One row's. None unless each row stands where it should, and all are made alike."""
        by_row = marks.reshape(self.before, FEW, -1)
        rows, cells = by_row & ANY_ROW, by_row >> _ROW_BITS
        if ((rows != np.arange(FEW)[:, None]) & (rows != ANY_ROW)).any() or (cells != cells[:, :1]).any():
            return None
        return cells[:, 0].reshape(self.row_shape(marks.shape))

    def marks(self, cells: Cells) -> Marks:
        by_row = (cells.reshape(self.before, 1, -1) << _ROW_BITS) + np.arange(FEW)[:, None]
        return by_row.reshape(*cells.shape[: self.axis], -1, *cells.shape[self.axis + 1 :])


@dataclass(eq=False, kw_only=True)
class Opaque(Block):
    """An output of a call, in which each row was seen to be its own."""

    value: Mixed
    arrangement: Arrangement


def constant_marks(cells: Cells) -> Marks:
    return np.asarray((cells << _ROW_BITS) + ANY_ROW)


def cells_in(marks: Marks) -> Cells:
    return np.unique(marks >> _ROW_BITS)


def arrangements(shape: Shape, axis: int) -> Iterator[Arrangement]:
    """An axis may have been merged from the rows' and others, on either side of it."""
    per_row = shape[axis] // FEW
    for outer in (each for each in range(1, per_row + 1) if per_row % each == 0):
        yield Arrangement(axis, math.prod(shape[:axis]) * outer)


def one_row(axis: int, operands: Sequence[Marks]) -> tuple[Arrangement, list[Cells]] | None:
    """Of operands that have one shape up to and including `axis`."""
    for each in arrangements(operands[0].shape, axis):
        found = [cells for marks in operands if (cells := each.cells(marks)) is not None]
        if len(found) == len(operands):
            return each, found
    return None


def by_row(axis: int, operands: Sequence[Marks], compute: Callable[..., Cells]) -> Marks | None:
    """What `compute` makes of one row's cells, for all the rows. It must leave the axes up to `axis` as they are."""
    if not (found := one_row(axis, operands)):
        return None
    return found[0].marks(compute(*found[1]))
