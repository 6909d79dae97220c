"""Reading a chain of dense layers, whatever operators spell its activations, into the fused kernels' form."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from dinexport.graph.cells import Along, Array, Cells, Linear, Map, positions, varies
from dinexport.graph.sides import Side, Sides
from dinserve.bundle.fused_weights import Activation, FoldedLayer


class NotAUnit(Exception):
    """The cells compute something that the kernels can't, and so stay in the graph."""


class _Gate(NamedTuple):
    """Of each unit's `slope * x + shift`: its sigmoid, or 1 where it is positive and otherwise 0."""

    kind: Literal["sigmoid", "step"]
    line: Array  # [shift and slope, units]


class _Form(NamedTuple):
    """A function of each unit's x. `terms[i, j]` multiplies `gate**i * x**j`."""

    terms: Array  # [2, 2, units]
    gate: _Gate | None = None

    @classmethod
    def of(cls, units: int, power_of_gate: int, power_of_x: int, factor: Array | float = 1) -> "_Form":
        terms = np.zeros((2, 2, units))
        terms[power_of_gate, power_of_x] = factor
        return cls(terms)

    def _shared_gate(self, other: "_Form") -> _Gate | None:
        one, two = self.gate, other.gate
        if one and two and not (one.kind == two.kind and np.array_equal(one.line, two.line)):
            raise NotAUnit
        return one or two

    def plus(self, other: "_Form", factor: Array | float = 1) -> "_Form":
        return _Form(self.terms + factor * other.terms, self._shared_gate(other))

    def scaled(self, factor: Array | float) -> "_Form":
        return self._replace(terms=self.terms * factor)

    def times(self, other: "_Form") -> "_Form":
        gate, terms = self._shared_gate(other), np.zeros((3, 3, self.terms.shape[2]))
        for i, j in np.ndindex(2, 2):
            terms[i : i + 2, j : j + 2] += self.terms[i, j] * other.terms
        if terms[2].any() or terms[:, 2].any():
            raise NotAUnit
        return _Form(terms[:2, :2], gate)

    def gated(self, kind: Literal["sigmoid", "step"]) -> "_Form":
        if self.terms[1].any():
            raise NotAUnit
        return _Form.of(self.terms.shape[2], 1, 0)._replace(gate=_Gate(kind, self.terms[0]))

    def constant(self) -> Array:
        if self.terms[1].any() or self.terms[0, 1].any():
            raise NotAUnit
        return np.asarray(self.terms[0, 0])

    def leaky(self, slope: Array | float) -> "_Form":
        return self.times(self.gated("step")).scaled(1 - slope).plus(self, slope)


class _Step(NamedTuple):
    """Gives `activation(cells @ weight + bias) * scale + shift`."""

    cells: Cells
    layer: FoldedLayer
    scale: Array
    shift: Array


def is_pairwise(sides: Sides, cells: Cells) -> bool:
    """Whether these, with a first axis of entries, depend on both the entry and the candidate."""
    return sides.highest(cells) == Side.CANDIDATE and varies(cells, 0)


class _Reader:
    """Of cells [entries, units] that are an elementwise function of one layer's outputs."""

    def __init__(self, sides: Sides) -> None:
        self._sides, self._blocks = sides, sides.blocks
        self.source: Cells | None = None

    def form(self, cells: Cells) -> _Form:
        cells, units = self._sides.resolved(cells), cells.shape[1]
        if (values := self._blocks.values(cells)) is not None and not varies(values, 0):
            return _Form.of(units, 0, 0, values[0])
        block = self._blocks.owner(cells)
        is_norm = isinstance(block, Along) and block.op == "LayerNormalization"
        if not is_pairwise(self._sides, cells) or not (is_norm or isinstance(block, Map | Linear)):
            raise NotAUnit
        operands = self._blocks.operands_at(block, cells) if isinstance(block, Map) else []
        if isinstance(block, Map) and any(is_pairwise(self._sides, each) for each in operands):
            return self._applied(block, *map(self.form, operands))
        if self.source is not None and not np.array_equal(self.source, cells):
            raise NotAUnit
        self.source = cells
        return _Form.of(units, 0, 1)

    @staticmethod
    def _applied(block: Map, x: _Form, *others: _Form) -> _Form:
        one = _Form.of(x.terms.shape[2], 0, 0)
        match block.op, others:
            case (("Add" | "Sub") as op, [other]):
                return x.plus(other, 1 if op == "Add" else -1)
            case ("Mul", [other]):
                return x.times(other)
            case ("Div", [other]) if other.constant().all():
                return x.scaled(1 / other.constant())
            case ("Neg", []):
                return x.scaled(-1)
            case ("Sigmoid", []):
                return x.gated("sigmoid")
            case ("Tanh", []):
                return x.scaled(2).gated("sigmoid").scaled(2).plus(one, -1)
            case ("Relu", []):
                return x.leaky(0)
            case ("LeakyRelu", []):
                return x.leaky(block.attributes.get("alpha", 0.01))
            case ("PRelu", [slope]):
                return x.leaky(slope.constant())
            case (("Max" | "Min") as op, [other]):
                positive = x.plus(other, -1).leaky(0)
                return other.plus(positive) if op == "Max" else x.plus(positive, -1)
            case (("Greater" | "GreaterOrEqual"), [other]):  # A step must turn out continuous, so 0 is no matter.
                return x.plus(other, -1).gated("step")
            case (("Less" | "LessOrEqual"), [other]):
                return one.plus(x.plus(other, -1).gated("step"), -1)
            case ("Where", [chosen, otherwise]):
                return otherwise.plus(x.times(chosen.plus(otherwise, -1)))
        raise NotAUnit


def _quotient(top: Array, bottom: Array) -> Array:
    """0 where `bottom` is."""
    return np.asarray(np.divide(top, bottom, out=np.zeros_like(top), where=bottom != 0))


def _fitted(form: _Form) -> tuple[Array, Activation, list[Array], Array, Array]:
    """As a line before one of the kernels' activations, that and its shape, and a scale and a shift after it."""
    (c0, c1), (c2, c3) = form.terms
    zeros, ones = np.zeros_like(c0), np.ones_like(c0)
    if not form.gate:
        return np.stack([c0, c1]), Activation.NONE, [], ones, zeros
    shift, slope = form.gate.line
    if form.gate.kind == "sigmoid" and not (c1.any() or c3.any()):
        return np.stack([zeros, ones]), Activation.SIGMOID, [c0, c2, slope, shift], ones, zeros
    if form.gate.kind == "sigmoid":
        offset = _quotient(c2, c3)
        if not np.allclose(offset * c3, c2):
            raise NotAUnit
        return (
            np.stack([offset, ones]),
            Activation.GATED,
            [c1, c3, slope, shift - slope * offset],
            ones,
            c0 - c1 * offset,
        )
    if not slope.all() or not np.allclose(c2 * slope, c3 * shift):
        raise NotAUnit
    below, above = c1 / slope, (c1 + c3) / slope
    is_turned = abs(above) < abs(below)  # The kernels' slope above 0 is 1, so the steeper side goes there.
    sign, steep, gentle = (
        np.where(is_turned, -1, 1),
        np.where(is_turned, below, above),
        np.where(is_turned, above, below),
    )
    return form.gate.line * sign, Activation.LEAKY, [_quotient(gentle, steep)], steep * sign, c0 - below * shift


def _layer(weight: Array, bias: Array, activation: Activation, *shape: Array) -> FoldedLayer:
    return FoldedLayer(weight, bias, activation, np.stack([*shape, *[np.zeros(len(bias))] * (4 - len(shape))]))


def _steps(sides: Sides, cells: Cells) -> Iterator[_Step]:
    """From the last back. It raises NotAUnit where they end."""
    reader, blocks = _Reader(sides), sides.blocks
    (shift, slope), activation, shape, *after = _fitted(reader.form(cells))
    if (source := reader.source) is None:
        raise NotAUnit
    if not isinstance(block := blocks.owner(source), Linear | Along):  # The terms themselves, as in additive attention
        yield _Step(source, _layer(np.diag(slope), shift, activation, *shape), *after)
        return
    index, units = np.divmod(positions(source), width := block.core[0])
    if varies(index, 1) or varies(units, 0):
        raise NotAUnit
    (inputs,), zeros = blocks.operands_at(block, source[:, 0]), np.zeros(width)
    if isinstance(block, Linear):
        weight, bias = block.weight, block.bias
    else:
        gain, bias, *_ = (each for each in (*block.parameters, zeros) if each is not None)
        weight = np.diag(gain)
    yield _Step(inputs, _layer(weight[:, units[0]] * slope, bias[units[0]] * slope + shift, activation, *shape), *after)
    if isinstance(block, Along):
        shape = [zeros, zeros, zeros, zeros + block.attributes.get("epsilon", 1e-5)]
        yield _Step(inputs, _layer(np.eye(width), zeros, Activation.ROW_NORMED, *shape), zeros + 1, zeros)
    yield from _steps(sides, inputs)


def chain_of(sides: Sides, scores: Cells, factor: float) -> tuple[Cells, list[FoldedLayer]]:
    """The inputs [entries, width] and the layers, in float64, that give `factor` times each entry's score."""
    steps: list[_Step] = []
    with suppress(NotAUnit):
        for step in _steps(sides, scores[:, None]):
            steps.insert(0, step)
    if not steps:
        raise NotAUnit
    layers = [steps[0].layer]
    last = _layer(np.full((1, 1), factor), np.zeros(1), Activation.NONE)
    for before, layer in zip(steps, [*(each.layer for each in steps[1:]), last], strict=True):
        weight, bias = before.scale[:, None] * layer.weight, before.shift @ layer.weight + layer.bias
        if layers[-1].activation == Activation.NONE:  # The two layers are one.
            previous = layers.pop()
            weight, bias = previous.weight @ weight, previous.bias @ weight + bias
        layers.append(FoldedLayer(weight, bias, layer.activation, layer.shape))
    return steps[0].cells, layers
