"""An attention unit's MLP, for one tile of (candidate, entry) pairs while it is in L1.

A block is a column of tiles that describes up to TILE candidates or entries: the first layer's term for that side, its
slopes if layers have one for each position, and last its features. A register holds a cell of pairs: LANES
neighbours of one side, each against the same member of the other. The sides only add and multiply, so either may
take the lanes, and a pair gets the same arithmetic wherever it sits.
"""

from dinserve.arrays import Ints
from dinserve.bundle.fused_weights import Activation
from dinserve.kernels.activations import activate_by_row, constant, leaky, sigmoid
from dinserve.kernels.jit import helper, inlined
from dinserve.kernels.packing import (
    ACTIVATION,
    BIAS,
    BLOCK_ROW,
    DEPTH,
    ENTRY,
    FIRST_LAYER,
    SHAPES,
    STEPS,
    UNITS,
    WEIGHTS,
)
from dinserve.kernels.product import Sums, multiply, multiply_add, store_sums
from dinserve.kernels.simd import QUAD, TILE, Bf16, Pointer, Tile, load, load_each, pair_up, splat, splat_each, store

Cells = tuple[tuple[int, ...], tuple[int, ...]]
"""For each register, where in the blocks its lanes start, and where their one partner is."""


@inlined
def _pair_sum(blocks: Pointer, cells: Cells, row: int) -> Tile:
    return load_each(blocks + row * TILE, cells[0]) + splat_each(blocks + row * TILE, cells[1])


@inlined
def _pair_product(blocks: Pointer, cells: Cells, row: int) -> Tile:
    return load_each(blocks + row * TILE, cells[0]) * splat_each(blocks + row * TILE, cells[1])


@inlined
def biases(start: Pointer) -> Sums:
    return splat(start[0]), splat(start[1]), splat(start[2]), splat(start[3])


@inlined
def _activated(kind: int, values: Pointer, unit: int, shapes: Pointer, slopes: Pointer, cells: Cells) -> Tile:
    x = load(values + unit * TILE)
    if kind == Activation.GATED:
        return x * sigmoid(x, shapes + 4 * unit)
    if kind == Activation.SIGMOID:
        return sigmoid(x, shapes + 4 * unit)
    if kind == Activation.LEAKY:
        return leaky(x, splat(shapes[4 * unit]))
    if kind == Activation.LEAKY_BY_POSITION:
        return leaky(x, _pair_sum(slopes, cells, unit))
    return x


@inlined
def _store_operands(operands: Pointer, row: int, even: Tile, odd: Tile, bf16: Bf16) -> None:
    """Two rows, as the next product reads them."""
    if bf16 is None:
        store(operands + row * TILE, even)
        store(operands + (row + 1) * TILE, odd)
    else:
        store(operands + row // 2 * TILE, pair_up(even, odd))


@inlined
def _start(layer: int, unit: int, bias: Pointer, blocks: Pointer, cells: Cells) -> Sums:
    if layer > FIRST_LAYER:
        return biases(bias + unit)
    return (
        _pair_sum(blocks, cells, unit),
        _pair_sum(blocks, cells, unit + 1),
        _pair_sum(blocks, cells, unit + 2),
        _pair_sum(blocks, cells, unit + 3),
    )


@helper
def score_cells(
    parameters: Pointer, plan: Ints, blocks: Pointer, cells: Cells, values: Pointer, operands: Pointer, bf16: Bf16
) -> Tile:
    """`values` and `operands` are scratch, each with a tile for every unit or feature of any layer, and QUAD more."""
    depth, features = plan[FIRST_LAYER, DEPTH], blocks + plan[ENTRY, BLOCK_ROW] * TILE
    for row in range(0, depth, 2):
        odd = _pair_product(features, cells, row + 1) if row + 1 < depth else constant(0)
        _store_operands(operands, row, _pair_product(features, cells, row), odd, bf16)
    for layer in range(FIRST_LAYER, len(plan)):
        steps, units, kind = plan[layer, STEPS], plan[layer, UNITS], plan[layer, ACTIVATION]
        weights, bias = parameters + plan[layer, WEIGHTS], parameters + plan[layer, BIAS]
        shapes, slopes = parameters + plan[layer, SHAPES], blocks + plan[layer, BLOCK_ROW] * TILE
        if layer < len(plan) - 1:
            for unit in range(0, units, QUAD):
                sums = _start(layer, unit, bias, blocks, cells)
                sums = multiply(sums, operands, TILE, weights + unit * steps, (1, QUAD), steps, bf16)
                store_sums(values + unit * TILE, TILE, sums)
        else:
            total = _start(layer, 0, bias, blocks, cells)[0]
            for step in range(steps):
                total = multiply_add(load(operands + step * TILE), weights[step * QUAD], total, bf16)
            store(values, total)
        if kind in (Activation.ROW_GATED.value, Activation.ROW_NORMED.value):
            activate_by_row(values, units, shapes, kind == Activation.ROW_GATED)
        if layer == len(plan) - 1:
            break
        for unit in range(0, units, 2):
            even = _activated(kind, values, unit, shapes, slopes, cells)
            _store_operands(values, unit, even, _activated(kind, values, unit + 1, shapes, slopes, cells), bf16)
        values, operands = operands, values
    return _activated(kind, values, 0, shapes, slopes, cells)
