"""Lays an attention unit's folded weights out in the order that the CPU kernel reads them."""

import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.bundle.fused_weights import Activation, FoldedLayer, FoldedUnit
from dinserve.kernels.activations import LOG2_E
from dinserve.kernels.simd import QUAD

# The plan has one row for each matrix: the query's, the entry's, then each layer's.
QUERY, ENTRY, FIRST_LAYER = range(3)
# Its columns. STEPS is how many floats hold one unit's DEPTH weights. WEIGHTS, BIAS and SHAPES are offsets into the
# parameters. BLOCK_ROW is where, in a block (see layers.py), a side's features or a layer's slopes start.
DEPTH, STEPS, UNITS, WEIGHTS, BIAS, ACTIVATION, SHAPES, BLOCK_ROW = range(8)
_FLAT = np.float32(2**-50)  # Stands in for the slope of a gate that is constant, and can be divided by.


def _pad_units(array: Floats) -> Floats:
    return np.pad(array, [(0, 0), (0, -array.shape[1] % QUAD)])


def _paired(weight: Floats) -> Floats:
    """Each two rows as one, whose floats hold two bfloat16."""
    bits = np.pad(weight, [(0, len(weight) % 2), (0, 0)]).view(np.uint32)
    halves = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16  # To the nearest, and a tie to the even one
    paired: Floats = (halves[::2] | halves[1::2] << 16).view(np.float32)
    return paired


def _in_powers_of_two(layer: FoldedLayer) -> tuple[Floats, Floats]:
    """What to multiply each unit by, so that its sigmoid needn't, and the shape that then gives the same outputs."""
    if layer.activation not in (Activation.SIGMOID, Activation.GATED):
        return np.ones_like(layer.bias), layer.shape
    shape = layer.shape.copy()
    shape[2:] *= -LOG2_E
    scale = np.where(abs(shape[2]) < _FLAT, _FLAT, shape[2])
    if layer.activation == Activation.GATED:
        shape[:2] /= scale
    return scale, shape


def pack(unit: FoldedUnit, bf16: bool = False) -> tuple[Floats, Ints]:
    """The parameters and their plan. A matrix is stored as [units / QUAD, steps, QUAD], padded with zeros."""
    parts: list[Floats] = []
    plan: list[tuple[int, ...]] = []
    block_row = _pad_units(unit.entry).shape[1]

    def append(array: Floats) -> int:
        parts.append(array.ravel())
        return sum(part.size for part in parts[:-1])

    def append_matrix(weight: Floats, bias: Floats, scale: Floats, paired: bool = False) -> tuple[int, ...]:
        padded = _pad_units(_paired(weight * scale) if paired else weight * scale)
        by_quad = padded.reshape(len(padded), padded.shape[1] // QUAD, QUAD).transpose(1, 0, 2)
        return len(weight), len(padded), len(bias), append(by_quad), append(_pad_units((bias * scale)[None]))

    # The first layer's bias goes in with the entry's term, which is computed once for all candidates.
    bias, (scale, _) = unit.layers[0].bias, _in_powers_of_two(unit.layers[0])
    plan.append((*append_matrix(unit.query, np.zeros_like(bias), scale), 0, 0, 0))
    plan.append((*append_matrix(unit.entry, bias, scale), 0, 0, 0))
    for layer in unit.layers:
        scale, shape = _in_powers_of_two(layer)
        shape, by_position = _pad_units(shape), layer.activation == Activation.LEAKY_BY_POSITION
        matrix = append_matrix(layer.weight, layer.bias, scale, bf16)
        plan.append((*matrix, layer.activation, append(shape if by_position else shape.T), block_row))
        block_row += by_position * shape.shape[1]
    table = np.array(plan, np.int64)
    table[[QUERY, ENTRY], BLOCK_ROW] = block_row
    return np.concatenate(parts, dtype=np.float32), table
