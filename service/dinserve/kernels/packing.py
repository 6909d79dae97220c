"""Lays an attention unit's folded weights out in the order that the CPU kernel reads them."""

import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.folded import Activation, FoldedUnit
from dinserve.kernels.activations import LOG2_E
from dinserve.kernels.simd import QUAD

# The plan has one row for each matrix: the query's, the entry's, then each layer's.
QUERY, ENTRY, FIRST_LAYER = range(3)
# Its columns. WEIGHTS, BIAS and SHAPES are offsets into the parameters. SLOPES is the layer's first row among
# the per-position slopes that are looked up for each entry.
DEPTH, UNITS, WEIGHTS, BIAS, ACTIVATION, SHAPES, SLOPES = range(7)


def _pad_units(array: Floats) -> Floats:
    return np.pad(array, [(0, 0), (0, -array.shape[1] % QUAD)])


def pack(unit: FoldedUnit) -> tuple[Floats, Ints]:
    """The parameters and their plan. A matrix is stored as [units / QUAD, depth, QUAD], padded with zeros."""
    parts: list[Floats] = []
    plan: list[tuple[int, ...]] = []
    slope_rows = 0

    def append(array: Floats) -> int:
        parts.append(array.ravel())
        return sum(part.size for part in parts[:-1])

    def append_matrix(weight: Floats, bias: Floats) -> tuple[int, ...]:
        padded = _pad_units(weight)
        by_quad = padded.reshape(len(weight), padded.shape[1] // QUAD, QUAD).transpose(1, 0, 2)
        return *weight.shape, append(by_quad), append(_pad_units(bias[None]))

    # The first layer's bias goes in with the entry's term, which is computed once for all candidates.
    first_bias = unit.layers[0].bias
    plan.append((*append_matrix(unit.query, np.zeros_like(first_bias)), 0, 0, 0))
    plan.append((*append_matrix(unit.entry, first_bias), 0, 0, 0))
    for layer in unit.layers:
        shape = layer.shape.copy()
        if layer.activation in (Activation.SIGMOID, Activation.GATED):
            shape[2:] *= -LOG2_E
        by_position = layer.activation == Activation.LEAKY_BY_POSITION
        matrix = append_matrix(layer.weight, layer.bias)
        plan.append((*matrix, layer.activation, append(shape if by_position else shape.T), slope_rows))
        slope_rows += by_position * len(layer.bias)
    return np.concatenate(parts, dtype=np.float32), np.array(plan, np.int64)
