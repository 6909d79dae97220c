"""Writing cells as an ONNX graph with two sides, which join as late as they can."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from onnx import NodeProto, helper

from dinexport.graph.cells import (
    FLOAT,
    Along,
    Array,
    Block,
    Cells,
    Linear,
    Lookup,
    Map,
    Product,
    Shape,
    block_numbers,
    positions,
    stride,
    varies,
    without_repeats,
)
from dinexport.graph.samples import FEW, subgraphs
from dinexport.graph.sides import Side, Sides, Stored
from dinexport.graph.user_weights import ByUserWeights, by_user_weights
from dinexport.graph.values import Call, Counted, Fixed, Mixed, Opaque, Rowwise, Value, cells_in, one_row
from dinexport.graph.writer import Tensor, Writer, declared

_COPY_COST = 8  # Copying a number takes about as long as this many multiply-adds.
_ROW_NAMES = {Side.USER: "user", Side.CANDIDATE: "inputs"}


class Lowering:
    """One graph. With `one_user`, it is only for calls that have a single user row."""

    def __init__(self, sides: Sides, one_user: bool = False) -> None:
        self._one_user = one_user
        self._sides, self._blocks, self.writer = sides, sides.blocks, Writer()
        self._parts: dict[tuple[Block, Side], list[tuple[Tensor, Cells]]] = defaultdict(list)
        self._calls: dict[tuple[Call, Side], Sequence[str]] = {}
        self.multiply_adds = Counter[Side]()
        self.untouched: dict[Side, Counter[str]] = {side: Counter() for side in _ROW_NAMES}
        """The operators that stay as they were."""
        self.widest = 1
        """The most numbers in a candidate's row of any tensor."""

    def graph(self, outputs: Mapping[str, Cells], side: Side, opsets: Mapping[str, int]) -> bytes:
        names, sides = {name: self.tensor(cells, side).name for name, cells in outputs.items()}, self._sides
        inputs = [declared("user", FLOAT, ["users", sides.user_width])] if sides.user_width else []
        if side == Side.CANDIDATE:
            owners = [declared("owners", np.int32, ["candidates"])] if inputs else []
            inputs = [declared("inputs", FLOAT, ["candidates", sides.input_width]), *inputs, *owners]
        return self.writer.graph(inputs, names, opsets)

    def tensor(self, cells: Cells, side: Side) -> Tensor:
        """Of their own shape, with a row for each user or for each candidate."""
        compact = self._operand(cells, side)
        if self._blocks.values(cells) is not None:
            shape = self.writer.node("Concat", self._rows(side), np.array(cells.shape, np.int64), axis=0)
            return Tensor(self.writer.node("Expand", compact.name, shape), cells.shape)
        if compact.shape != cells.shape:
            return Tensor(self.writer.node("Expand", compact.name, [1, *cells.shape]), cells.shape)
        return compact

    def _rows(self, side: Side) -> str:
        return self.writer.node("Shape", _ROW_NAMES[side], end=1)

    def _operand(self, cells: Cells, side: Side) -> Tensor:
        """One that broadcasts to `tensor`'s."""
        writer, cells = self.writer, without_repeats(self._sides.resolved(cells))
        if (values := self._blocks.values(cells)) is not None:
            values = without_repeats(values)
            return Tensor(writer.constant(values[None]), values.shape)
        sides = self._sides.of(cells)
        if sides.max() < side:
            return Tensor(writer.node("Gather", self.tensor(cells, Side.USER).name, "owners"), cells.shape)
        if side == Side.CANDIDATE:
            self.widest = max(self.widest, cells.size)
        sources = self._sources(cells, side)
        if (sources == sources.flat[0]).all():
            return writer.select(*self._placed(cells, side))
        distinct, axes = np.unique(sources), [axis for axis in range(cells.ndim) if varies(sources, axis)]
        edges = [0, *np.flatnonzero(np.diff(without_repeats(sources).ravel())) + 1, cells.shape[axes[0]]]
        if len(axes) == 1 and len(edges) <= 2 * len(distinct) + 1:
            pieces = [cells.take(range(*each), axes[0]) for each in pairwise(edges)]
            return writer.concat([self.tensor(each, side) for each in pieces], axes[0])
        pieces = [np.unique(cells[sources == each]) for each in distinct]
        joined = np.concatenate(pieces)
        order = np.argsort(joined)
        return writer.select(
            writer.concat([self.tensor(each, side) for each in pieces], 0),
            order[np.searchsorted(joined, cells, sorter=order)],
        )

    def _sources(self, cells: Cells, side: Side) -> Cells:
        """A label for each cell, which is the same for those that come from one tensor."""
        sides, labels = self._sides.of(cells), np.array(block_numbers(cells))
        for block, own in self._blocks.grouped(cells):
            if isinstance(block, Stored):
                labels[own] = -1
            if isinstance(block, Map) and sides[own].max() == side:  # Its operands are joined in its place.
                sides[own] = side
        return np.where(sides < side, -2, labels)

    def _placed(self, cells: Cells, side: Side) -> tuple[Tensor, Cells]:
        """The tensor that holds cells of one source, and their places in it."""
        block = self._blocks.owner(cells)
        if not block or isinstance(block, Stored):
            places = positions(cells)
            for each, own in self._blocks.grouped(cells):
                assert isinstance(each, Stored)
                places = places + own * each.start
            width = self._sides.user_width if side == Side.USER else self._sides.input_width
            return Tensor(_ROW_NAMES[side], (width,)), places
        parts = self._parts[block, side]
        if not (part := next((each for each in parts if (each[1][positions(cells)] >= 0).all()), None)):
            parts.append(part := self._part(block, self._wanted(block, cells, side), side))
        tensor, places = part
        return tensor, np.asarray(places[positions(cells)])

    def _wanted(self, block: Block, cells: Cells, side: Side) -> Array:
        """Where in its loop to compute a block, when these cells are needed. Others mostly are, later."""
        if (self._sides.of(cells) < side).any():
            return np.ones(block.loop, bool)
        if isinstance(block, Map) and 2 * sum(without_repeats(each).size for each in block.operands) < block.cells.size:
            return np.isin(block.cells, cells)  # An outer product is quicker to make than to pick from.
        return np.asarray(self._sides.by_loop(block) == side)

    def _part(self, block: Block, wanted: Array, side: Side) -> tuple[Tensor, Cells]:
        """Also gives, by position in the block, the place in that tensor, or -1."""
        axes = [axis for axis in range(len(block.loop)) if varies(wanted, axis)]
        box = np.ix_(*map(np.unique, np.nonzero(wanted))) if axes else ()

        def chosen(cells: Cells) -> Cells:
            if wanted[box].all():
                return np.asarray(cells[box])
            kept = np.moveaxis(cells, axes, range(len(axes)))[without_repeats(wanted).squeeze()]
            return np.moveaxis(kept, 0, axes[0])

        cells, places = chosen(block.cells), np.full(block.cells.size, -1)
        places[positions(cells).ravel()] = np.arange(cells.size)
        operands = [self._sides.resolved(chosen(each)) for each in block.operands]
        return self._computed(block, operands, cells.shape, side), places

    def _computed(self, block: Block, operands: list[Cells], shape: Shape, side: Side) -> Tensor:
        writer = self.writer
        match block:
            case Linear():
                return self._linear(operands[0], block.weight, block.bias, side)
            case Map():
                tensors = [self._operand(each, side) for each in operands]
                is_short = np.broadcast_shapes(*(each.shape for each in tensors)) != shape
                if is_short or block.op == "PRelu" or all(self._blocks.values(each) is not None for each in operands):
                    tensors[0] = self.tensor(operands[0], side)
                attributes = (
                    {"to": helper.np_dtype_to_tensor_dtype(block.dtype)} if block.op == "Cast" else block.attributes
                )
                name = writer.node(block.op, *(each.name for each in tensors), *block.parameters, **attributes)
            case Along(core=()):
                name = writer.node(block.op, self.tensor(operands[0], side).name, [-1], keepdims=0)
            case Along():
                name = writer.node(block.op, self.tensor(operands[0], side).name, *block.parameters, **block.attributes)
            case Product():
                self.multiply_adds[side] += operands[0].size * shape[-1]
                name = writer.node("MatMul", *(self.tensor(each, side).name for each in operands))
            case ByUserWeights():
                self.multiply_adds[side] += operands[1].size
                vectors = writer.node("Transpose", self.tensor(operands[0], side).name, perm=[1, 0, 2])
                matrices = writer.node("Squeeze", self.tensor(operands[1], Side.USER).name, [0])
                name = writer.node("Transpose", writer.node("MatMul", vectors, matrices), perm=[1, 0, 2])
            case Lookup():
                index = writer.node(
                    "Cast", self.tensor(operands[0], side).name, to=helper.np_dtype_to_tensor_dtype(np.dtype(np.int64))
                )
                name = writer.node("Gather", block.table, writer.node("Clip", index, 0, len(block.table) - 1))
            case Opaque():
                before, name = block.arrangement.before, self._original(block.value, side)
                if before > 1:
                    name = writer.node("Reshape", name, [before, -1, math.prod(shape) // before])
                    name = writer.node("Transpose", name, perm=[1, 0, 2])
                name = writer.node("Reshape", name, [-1, *shape])
            case _:
                raise AssertionError(block)
        return Tensor(name, shape)

    def _linear(self, cells: Cells, weight: Array, bias: Array, side: Side) -> Tensor:
        """Columns that are cheaper apart, such as the user's, make a layer of their own, which this one starts from."""
        writer, loop, units = self.writer, cells.shape[:-1], len(bias)
        order = np.argsort(cells.reshape(-1, len(weight))[0], kind="stable")
        cells, weight = cells[..., order], weight[order]
        start: Array | str | None = bias if bias.any() else None
        others = []
        if not (own := self._own_columns(cells, units, side)).all():
            others.append(self._blocks.linear(cells[..., ~own], weight[~own], bias))
            cells, weight = cells[..., own], weight[own]
        if self._one_user and (found := by_user_weights(self._sides, cells, weight)):
            others = [self._blocks.map("Add", found[1], others[0] if others else self._blocks.constant(bias))]
            cells, weight = cells[..., ~found[0]], weight[~found[0]]
        if others:
            if not len(weight):
                return self.tensor(others[0], side)
            start = self.tensor(others[0], side).name

        if spread := self._spread(cells, weight, side):
            tensor, weight = spread
            start = np.tile(start, math.prod(loop)) if isinstance(start, np.ndarray) else start
        elif loop and units == 1 and stride(cells, -1) > stride(cells, -2) and (weight == 1).all():
            summed = writer.node("ReduceSum", self.tensor(np.moveaxis(cells, -1, -2), side).name, [-2], keepdims=0)
            total = writer.reshape(Tensor(summed, loop), (*loop, 1))
            return total if start is None else Tensor(writer.node("Add", total.name, start), total.shape)
        else:
            tensor = writer.reshape(self.tensor(cells, side), weight.shape[:1])
        if isinstance(start, str):
            start = writer.reshape(Tensor(start, (*loop, units)), weight.shape[1:]).name
        self.multiply_adds[side] += cells.size * units
        product = writer.node("Gemm", tensor.name, weight, *([] if start is None else [start]))
        return writer.reshape(Tensor(product, weight.shape[1:]), (*loop, units))

    def _own_columns(self, cells: Cells, units: int, side: Side) -> Array:
        by_column = cells.reshape(-1, cells.shape[-1])
        own: Array = self._sides.of(by_column).max(0) == side
        if (changing := own & (by_column != by_column[0]).any(0)).any():
            own = changing
        if not own.any() or (~own).sum() < min(units, _COPY_COST):
            return np.ones_like(own)
        return own

    def _spread(self, cells: Cells, weight: Array, side: Side) -> tuple[Tensor, Array] | None:
        """A job's whole row, and weights with zeros for the rest of it, if that costs less than picking cells out."""
        if not all(isinstance(block, Stored) and block.side == side for block, _ in self._blocks.grouped(cells)):
            return None
        row, places = self._placed(cells.reshape(-1, len(weight)), side)
        if row.shape[0] * weight.shape[1] > len(weight) * (weight.shape[1] + 4 * _COPY_COST):
            return None
        spread = np.zeros((*row.shape, len(places), weight.shape[1]), weight.dtype)
        np.add.at(spread, (places, np.arange(len(places))[:, None]), weight)
        return row, spread.reshape(len(spread), -1)

    def _original(self, value: Value, side: Side) -> str:
        """As the original graph has it, for this side's rows."""
        writer = self.writer
        match value:
            case Fixed(array):
                return writer.constant(array)
            case Counted(per_row, base):
                return writer.node("Add", writer.node("Mul", self._rows(side), per_row), base)
            case Rowwise(marks, axis):
                found = one_row(axis, [marks])
                assert found
                (_, before), (cells,) = found
                name = self.tensor(cells.reshape(before, -1) if before > 1 else cells.squeeze(), side).name
                name = writer.node("Transpose", name, perm=[1, 0, 2]) if before > 1 else name
                return writer.node("Reshape", name, [*marks.shape[:axis], -1, *marks.shape[axis + 1 :]])
            case Mixed(call, output):
                if (call, side) not in self._calls:
                    cut = self._users_slice(call) if side == Side.CANDIDATE else None
                    names = {
                        name: self._original(each, Side.USER if each is cut else side)
                        for name, each in call.arguments.items()
                    }
                    node = NodeProto()
                    node.CopyFrom(call.node)
                    _rename_inputs(node, names)
                    node.name, node.output[:] = "", [each and writer.new_name() for each in node.output]
                    writer.append(node)
                    joined = [writer.node("Gather", node.output[0], "owners", axis=cut.axis)] if cut else None
                    self._calls[call, side] = joined or node.output
                    self.untouched[side][node.op_type] += 1
                return self._calls[call, side][output]

    def _users_slice(self, call: Call) -> Rowwise | None:
        """A value of the user's that the call only shortens, which is best done before each candidate gets a copy."""
        if call.node.op_type != "Slice" or len(call.node.input) < 4:
            return None
        data, axes = (call.arguments.get(call.node.input[at]) for at in (0, 3))
        if not isinstance(data, Rowwise) or not isinstance(axes, Fixed) or data.marks.shape[data.axis] != FEW:
            return None
        is_users = self._sides.highest(cells_in(data.marks)) == Side.USER
        return data if is_users and data.axis not in axes.array % data.marks.ndim else None


def _rename_inputs(node: NodeProto, names: Mapping[str, str]) -> None:
    node.input[:] = [names.get(each, each) for each in node.input]
    for graph in subgraphs(node):
        for inner in graph.node:
            inner.ClearField("metadata_props")
            _rename_inputs(inner, names)
