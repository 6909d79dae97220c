"""Writing the candidates' side of a head as steps for the tile kernel.

ONNX Runtime makes a pass over memory for each operator, and is slow on the small matrices that cross fields.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dinexport.graph.cells import FLOAT, Along, Array, Block, Cells, Linear, Map, Product, positions
from dinexport.graph.lowering import Lowering
from dinexport.graph.sides import Side, Sides, Stored
from dinserve.bundle.tiled_head import UNITS_AT_ONCE, Op, TiledHead

type Slots = Cells

_MOST_SLOTS, _MOST_INDICES = 2**14, 2**23  # Beyond these, a tile's values or its steps would leave the cache.
_AS_THEY_ARE = {
    "Add": Op.ADD, "And": Op.MULTIPLY, "Div": Op.DIVIDE, "Greater": Op.GREATER, "Log": Op.LOG, "Max": Op.MAX,
    "Mul": Op.MULTIPLY, "Or": Op.MAX, "Sigmoid": Op.SIGMOID, "Sqrt": Op.SQRT, "Sub": Op.SUBTRACT, "Where": Op.WHERE,
}  # fmt: skip


class _Unsupported(Exception):
    pass


class _Step(NamedTuple):
    op: Op
    lines: Array
    results: int = 1
    weights: int = 0

    @property
    def slots(self) -> Array:
        return self.lines[:, :1] if self.op in (Op.INPUT, Op.SHARED, Op.CONSTANT) else self.lines


class _Tiling:
    """Each result has a slot of its own, until `finished`."""

    def __init__(self, sides: Sides) -> None:
        self._sides, self._blocks = sides, sides.blocks
        self._steps: list[_Step] = []
        self._parameters: list[Array] = [np.empty(0, FLOAT)]
        self._shared: list[Cells] = []
        self._known: dict[Block, Slots] = {}
        self._count = self._indices = 0

    def _append(self, op: Op, operands: Array, results: int = 1, weights: int = 0) -> Slots:
        """`operands` has a last axis of a line's."""
        shape = (*operands.shape[:-1], results)
        slots = np.arange(self._count, self._count + math.prod(shape)).reshape(shape)
        lines = np.concatenate([slots, operands], axis=-1)
        self._steps.append(_Step(op, lines.reshape(-1, lines.shape[-1]), results, weights))
        self._count, self._indices = self._count + slots.size, self._indices + lines.size
        if self._indices > _MOST_INDICES:
            raise _Unsupported
        return slots

    def _parameter(self, values: Array) -> int:
        self._parameters.append(values.astype(FLOAT).ravel())
        return sum(map(len, self._parameters[:-1]))

    def _constant(self, values: Array | float) -> Slots:
        distinct, index = np.unique(np.asarray(values, FLOAT), return_inverse=True)
        return np.asarray(
            self._append(Op.CONSTANT, self._parameter(distinct) + np.arange(len(distinct))[:, None])[index, 0]
        )

    def _do(self, op: Op, *operands: Slots | float) -> Slots:
        slots = [each if isinstance(each, np.ndarray) else self._constant(each) for each in operands]
        return self._append(op, np.stack(np.broadcast_arrays(*slots), axis=-1))[..., 0]

    def _dot(self, left: Slots, right: Slots, start: Slots | None = None) -> Slots:
        pairs = np.stack(np.broadcast_arrays(left, right), axis=-1)
        start = np.broadcast_to(self._constant(0) if start is None else start, pairs.shape[:-2])
        return self._append(Op.DOT, np.concatenate([start[..., None], pairs.reshape(*start.shape, -1)], axis=-1))[
            ..., 0
        ]

    def slots(self, cells: Cells) -> Slots:
        """Computes only those that it hasn't yet."""
        cells = self._sides.resolved(cells)
        slots, sides = np.empty(cells.shape, np.int64), self._sides.of(cells)
        for block, own in self._blocks.grouped(cells):
            known = self._known.setdefault(block, np.full(block.cells.size, -1))
            for side in np.unique(sides[own]):
                wanted = np.unique(cells[own & (sides == side)])
                if len(wanted := wanted[known[positions(wanted)] < 0]):
                    self._fill(known, block, wanted, Side(side))
            slots[own] = known[positions(cells[own])]
        return slots

    def _fill(self, known: Slots, block: Block, cells: Cells, side: Side) -> None:
        if (values := self._blocks.values(cells)) is not None:
            known[positions(cells)] = self._constant(values)
        elif side == Side.USER:
            columns = sum(map(len, self._shared)) + np.arange(len(cells))
            self._shared.append(self._blocks.cast(cells, FLOAT))
            known[positions(cells)] = self._append(Op.SHARED, columns[:, None])[:, 0]
        elif isinstance(block, Stored):
            known[positions(cells)] = self._append(Op.INPUT, block.start + positions(cells)[:, None])[:, 0]
        elif block.dtype.kind == "f" and block.dtype != FLOAT:
            raise _Unsupported
        else:
            size = math.prod(block.core)
            index = np.unique(positions(cells) // size)
            operands = self._blocks.operands_at(block, block.cells.ravel()[index * size])
            known.reshape(-1, size)[index] = self._computed(block, operands).reshape(-1, size)

    def _computed(self, block: Block, operands: list[Cells]) -> Slots:
        match block:
            case Linear():
                return self._layer(operands[0], block.weight, block.bias)
            case Product():
                left, right = map(self.slots, operands)
                return self._dot(left[:, :, None], right.swapaxes(1, 2)[:, None])
            case Along():
                return self._along(block, self.slots(operands[0]))
            case Map(op="Cast"):
                # Only a stored integer is known to be whole.
                is_whole = all(
                    isinstance(each, Stored) for each, _ in self._blocks.grouped(self._sides.resolved(operands[0]))
                )
                if block.dtype.kind in "iu" and self._blocks.dtype(operands[0]) == FLOAT and not is_whole:
                    raise _Unsupported
                x = self.slots(operands[0])
                return self._differs(x, 0) if block.dtype.kind == "b" else x
            case Map(op="Pow") if np.all(self._blocks.values(operands[1]) == 2) and block.dtype == FLOAT:
                return self._do(Op.MULTIPLY, x := self.slots(operands[0]), x)
            case Map() if block.dtype.kind in "fb":
                return self._map(block, *map(self.slots, operands))
        raise _Unsupported

    def _layer(self, cells: Cells, weight: Array, bias: Array) -> Slots:
        """It starts from the user's share."""
        own, units = self._sides.of(cells).max(0) == Side.CANDIDATE, len(bias)
        own |= not own.any() or (self._sides.highest(cells[:, ~own]) == Side.CONSTANT)
        start = (
            self._constant(bias) if own.all() else self.slots(self._blocks.linear(cells[:, ~own], weight[~own], bias))
        )
        inputs, weight = self.slots(cells[:, own]), weight[own]
        start = np.broadcast_to(start, (len(cells), units))
        if units == 1 and len(cells) > 1:
            return self._dot(inputs, self._constant(weight[:, 0]), start[:, 0])
        padding = [(0, 0), (0, -units % UNITS_AT_ONCE)]
        weight, start = np.pad(weight, padding), np.pad(start, padding, "edge")
        packed = weight.reshape(len(weight), -1, UNITS_AT_ONCE).transpose(1, 0, 2)
        return self._append(Op.LAYER, np.hstack([start, inputs]), weight.shape[1], self._parameter(packed))[:, :units]

    def _differs(self, x: Slots, y: Slots | float) -> Slots:
        return self._do(Op.MAX, self._do(Op.GREATER, x, y), self._do(Op.GREATER, y, x))

    def _least(self, x: Slots, y: Slots | float) -> Slots:
        return self._do(Op.WHERE, self._do(Op.GREATER, x, y), y, x)

    def _map(self, block: Map, x: Slots, *others: Slots) -> Slots:
        do = self._do
        match block.op, others:
            case op, _ if op in _AS_THEY_ARE:
                return do(_AS_THEY_ARE[op], x, *others)
            case "Relu", _:
                return do(Op.MAX, x, 0)
            case (("PRelu" | "LeakyRelu"), _):
                return do(
                    Op.WHERE, x, x, do(Op.MULTIPLY, x, others[0] if others else block.attributes.get("alpha", 0.01))
                )
            case "Tanh", _:
                gate = do(Op.SIGMOID, do(Op.ADD, x, x))
                return do(Op.SUBTRACT, do(Op.ADD, gate, gate), 1)
            case "Neg", _:
                return do(Op.SUBTRACT, 0, x)
            case "Abs", _:
                return do(Op.MAX, x, do(Op.SUBTRACT, 0, x))
            case "Reciprocal", _:
                return do(Op.DIVIDE, 1, x)
            case "Not", _:
                return do(Op.SUBTRACT, 1, x)
            case "Less", [y]:
                return do(Op.GREATER, y, x)
            case "Equal", [y]:
                return do(Op.SUBTRACT, 1, self._differs(x, y))
            case "Min", [y]:
                return self._least(x, y)
            case "Clip", _:
                low, high = block.parameters
                x = x if low is None else do(Op.MAX, x, low.item())
                return x if high is None else self._least(x, high.item())
        raise _Unsupported

    def _along(self, block: Along, x: Slots) -> Slots:
        do = self._do
        if block.op == "ReduceMax" and block.dtype == FLOAT:
            return self._append(Op.MAX, x)
        if block.op == "Softmax":
            powers = do(Op.EXP, do(Op.SUBTRACT, x, self._append(Op.MAX, x)))
            return do(Op.MULTIPLY, powers, do(Op.DIVIDE, 1, self._dot(powers, self._constant(1)))[:, None])
        if block.op == "LayerNormalization":
            centred = do(Op.SUBTRACT, x, self._dot(x, self._constant(1 / x.shape[1]))[:, None])
            variance = do(Op.DIVIDE, self._dot(centred, centred), x.shape[1])
            scale = do(Op.DIVIDE, 1, do(Op.SQRT, do(Op.ADD, variance, block.attributes.get("epsilon", 1e-5))))
            gain, *shift = (self._constant(each) for each in block.parameters if each is not None)
            return self._dot(do(Op.MULTIPLY, centred, scale[:, None])[..., None], gain[:, None], *shift)
        raise _Unsupported

    def finished(self, outputs: Slots, opsets: Mapping[str, int]) -> TiledHead:
        """A slot is used again once its last reader has run."""
        last_use, real = np.empty(self._count, np.int64), np.empty(self._count, np.int64)
        for number, step in enumerate(self._steps):
            last_use[step.slots] = number
        last_use[outputs], free = len(self._steps), list(range(_MOST_SLOTS))[::-1]
        for number, step in enumerate(self._steps):
            results, used = step.slots[:, : step.results].ravel(), np.unique(step.slots)
            if len(results) > len(free):
                raise _Unsupported
            real[results] = np.sort([free.pop() for _ in results])
            step.slots[:] = real[step.slots]
            free += real[used[last_use[used] == number]].tolist()
        shared = {"shared": np.concatenate(self._shared)} if self._shared else {}
        return TiledHead(
            np.array([(each.op, *each.lines.shape, each.results, each.weights) for each in self._steps], np.int64),
            np.concatenate([each.lines.ravel() for each in self._steps], dtype=np.int32),
            np.concatenate(self._parameters),
            real[outputs],
            int(real.max()) + 1,
            Lowering(self._sides).graph(shared, Side.USER, opsets) if shared else b"",
        )


def tiled(sides: Sides, logits: Cells, opsets: Mapping[str, int]) -> TiledHead | None:
    """None if a candidate needs an operator that the kernel lacks."""
    tiling = _Tiling(sides)
    try:
        return tiling.finished(tiling.slots(logits.ravel()), opsets)
    except _Unsupported:
        return None
