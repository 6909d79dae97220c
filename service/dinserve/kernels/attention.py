"""The fused attention kernel: every layer for a tile of (candidate, entry) pairs while it is in L1.

Pairs fill the lanes, in cells of QUAD candidates by ENTRIES entries, so that neither a short history nor a
short candidate list leaves a register mostly empty. Each lane does the same arithmetic wherever it sits, so a
result never depends on its neighbours.

A block is a column of tiles, one for each feature or unit, that describes up to TILE candidates or entries.
"""

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from dinserve.arrays import Floats, Ints
from dinserve.folded import Activation
from dinserve.job import COUNT, POSITION
from dinserve.kernels.activations import activate, constant, weigh
from dinserve.kernels.jit import helper, inlined, kernel
from dinserve.kernels.packing import ACTIVATION, BIAS, DEPTH, ENTRY, FIRST_LAYER, QUERY, SHAPES, SLOPES, UNITS, WEIGHTS
from dinserve.kernels.product import multiply
from dinserve.kernels.simd import (
    ENTRIES,
    LANES,
    QUAD,
    REGISTERS,
    TILE,
    Pointer,
    Tile,
    address,
    aligned,
    copy_quad,
    load_candidates,
    load_entries,
    splat,
    store,
)

Cells = tuple[tuple[int, ...], tuple[int, ...]]


@inlined
def _ceil_div(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor


@helper
def _linear(parameters: Pointer, plan: Ints, matrix: int, block: Pointer, out: Pointer) -> None:
    depth = plan[matrix, DEPTH]
    weights, biases = parameters + plan[matrix, WEIGHTS], parameters + plan[matrix, BIAS]
    for unit in range(0, plan[matrix, UNITS], QUAD):
        bias = biases + unit
        sums = splat(bias[0]), splat(bias[1]), splat(bias[2]), splat(bias[3])
        multiply(sums, block, TILE, weights + unit * depth, (1, QUAD), depth, out + unit * TILE, TILE)


@helper
def _describe_candidates(
    parameters: Pointer, plan: Ints, inputs: Floats, start: int, count: int, columns: Ints, block: Pointer
) -> None:
    """Fill a block with the candidates' queries and, below them, their terms of the first layer."""
    for feature in range(len(columns)):
        store(block + feature * TILE, constant(0))
        for lane in range(count):
            block[feature * TILE + lane] = inputs[start + lane, columns[feature]]
    _linear(parameters, plan, QUERY, block, block + len(columns) * TILE)


@helper
def _describe_entries(parameters: Pointer, plan: Ints, entries: Floats, start: int, count: int, block: Pointer) -> None:
    """Fill a block with the entries, their terms of the first layer, and the slopes for their positions."""
    width = plan[ENTRY, DEPTH]
    for feature in range(width):
        store(block + feature * TILE, constant(0))
        for lane in range(count):
            block[feature * TILE + lane] = entries[start + lane, feature]
    _linear(parameters, plan, ENTRY, block, block + width * TILE)
    for layer in range(FIRST_LAYER, len(plan)):
        if plan[layer, ACTIVATION] == Activation.LEAKY_BY_POSITION:
            units = plan[layer, UNITS]
            slopes = block + (_block_height(plan, ENTRY) + plan[layer, SLOPES]) * TILE
            for lane in range(TILE):
                position = int(entries[start + min(lane, count - 1), POSITION])
                for unit in range(units):
                    slopes[unit * TILE + lane] = parameters[plan[layer, SHAPES] + position * units + unit]


@inlined
def _block_height(plan: Ints, matrix: int) -> int:
    return int(plan[matrix, DEPTH] + _ceil_div(plan[matrix, UNITS], QUAD) * QUAD)


@inlined
def _pair_sum(candidates: Pointer, entries: Pointer, cells: Cells, unit: int) -> Tile:
    candidate = load_candidates(candidates + unit * TILE, cells[0])
    return candidate + load_entries(entries + unit * TILE, cells[1])


@helper
def _score_cells(
    parameters: Pointer,
    plan: Ints,
    candidates: Pointer,
    entries: Pointer,
    cells: Cells,
    values: Pointer,
    spare: Pointer,
) -> Pointer:
    """Take one tile of cells through the MLP. `cells` holds their offsets in the two sides' blocks."""
    depth = plan[FIRST_LAYER, DEPTH]
    for feature in range(depth):
        query = load_candidates(candidates + feature * TILE, cells[0])
        store(spare + feature * TILE, query * load_entries(entries + feature * TILE, cells[1]))
    by_candidate, by_entry = candidates + plan[QUERY, DEPTH] * TILE, entries + plan[ENTRY, DEPTH] * TILE
    weights = parameters + plan[FIRST_LAYER, WEIGHTS]
    for unit in range(0, plan[FIRST_LAYER, UNITS], QUAD):
        sums = (
            _pair_sum(by_candidate, by_entry, cells, unit),
            _pair_sum(by_candidate, by_entry, cells, unit + 1),
            _pair_sum(by_candidate, by_entry, cells, unit + 2),
            _pair_sum(by_candidate, by_entry, cells, unit + 3),
        )
        multiply(sums, spare, TILE, weights + unit * depth, (1, QUAD), depth, values + unit * TILE, TILE)
    for layer in range(FIRST_LAYER, len(plan)):
        if layer > FIRST_LAYER:
            _linear(parameters, plan, layer, values, spare)
            values, spare = spare, values
        shapes = parameters + plan[layer, SHAPES]
        slopes = entries + (_block_height(plan, ENTRY) + plan[layer, SLOPES]) * TILE
        activate(plan[layer, ACTIVATION], values, plan[layer, UNITS], shapes, slopes, cells[1])
    return values


@helper
def _score_pairs(
    parameters: Pointer,
    plan: Ints,
    candidates: Pointer,
    count: int,
    entries: Pointer,
    entry_block_size: int,
    length: int,
    offsets: Ints,
    values: Pointer,
    spare: Pointer,
    scores: Pointer,
) -> None:
    """Score a block of candidates against a whole history, into one tile of `scores` for each entry."""
    candidate = entry = 0
    while candidate < count:
        filled = 0
        while filled < REGISTERS and candidate < count:
            offsets[0, filled] = candidate
            offsets[1, filled] = entry // TILE * entry_block_size + entry % TILE
            offsets[2, filled] = entry * TILE + candidate
            filled += 1
            entry += ENTRIES
            if entry >= length:
                candidate, entry = candidate + QUAD, 0
        # Registers past `filled` compute some earlier cell again, and are ignored.
        cells = to_fixed_tuple(offsets[0], REGISTERS), to_fixed_tuple(offsets[1], REGISTERS)
        result = _score_cells(parameters, plan, candidates, entries, cells, values, spare)
        for cell in range(filled):
            for row in range(ENTRIES):
                copy_quad(scores + (offsets[2, cell] + row * TILE), result + (cell * LANES + row * QUAD))


@helper
def _pool(
    weights: Pointer, count: int, keys: Pointer, length: int, width: int, spare: Pointer, out: Pointer, out_stride: int
) -> None:
    """Each candidate's weighted sum of the keys, whose rows are padded to whole tiles."""
    zero = constant(0)
    stride = _ceil_div(width, TILE) * TILE
    for start in range(0, width, TILE):
        for candidate in range(0, count, QUAD):
            multiply(
                (zero, zero, zero, zero), keys + start, stride, weights + candidate, (1, TILE), length, spare, TILE
            )
            for row in range(min(QUAD, count - candidate)):
                for lane in range(min(TILE, width - start)):
                    out[(candidate + row) * out_stride + start + lane] = spare[row * TILE + lane]


@helper
def _attend(
    packed: Floats,
    plan: Ints,
    softmax: bool,
    query_columns: Ints,
    interest: tuple[int, int],
    inputs: Floats,
    entries: Floats,
    bounds: Ints,
    weights: Floats,
    scratch: Floats,
    sizes: tuple[int, int, int, int, int],
    offsets: Ints,
) -> None:
    parameters = address(packed)
    layer_size, entry_block_size, entries_size, scores_size, key_stride = sizes
    values = aligned(address(scratch))
    spare = values + layer_size
    candidate_block = spare + layer_size
    entry_blocks = candidate_block + _block_height(plan, QUERY) * TILE
    scores = entry_blocks + entries_size
    keys = scores + scores_size
    key_width, reported = interest[1] - interest[0], 0

    for request in range(bounds.shape[1] - 1):
        first_entry, length = bounds[1, request], bounds[1, request + 1] - bounds[1, request]
        if length == 0:
            continue
        for entry in range(0, length, TILE):
            block = entry_blocks + entry // TILE * entry_block_size
            _describe_entries(parameters, plan, entries, first_entry + entry, min(TILE, length - entry), block)
        for entry in range(length):
            store(keys + ((entry + 1) * key_stride - TILE), constant(0))
            for feature in range(key_width):
                keys[entry * key_stride + feature] = entries[first_entry + entry, feature]
        counts = address(entries) + ((first_entry + 1) * entries.shape[1] + COUNT)

        for start in range(bounds[0, request], bounds[0, request + 1], TILE):
            count = min(TILE, bounds[0, request + 1] - start)
            _describe_candidates(parameters, plan, inputs, start, count, query_columns, candidate_block)
            for entry in range(length):
                store(scores + entry * TILE, constant(0))
            _score_pairs(
                parameters, plan, candidate_block, count, entry_blocks, entry_block_size, length,
                offsets, values, spare, scores,
            )  # fmt: skip
            weigh(scores, length, counts, entries.shape[1], softmax)
            out = address(inputs) + (start * inputs.shape[1] + interest[0])
            _pool(scores, count, keys, length, key_width, spare, out, inputs.shape[1])
            if len(weights):
                for candidate in range(count):
                    for entry in range(length):
                        weights[reported] = scores[entry * TILE + candidate]
                        reported += 1


@kernel
def attend(
    parameters: Floats,
    plan: Ints,
    softmax: bool,
    query_columns: Ints,
    interest: tuple[int, int],
    inputs: Floats,
    entries: Floats,
    bounds: Ints,
    weights: Floats,
) -> None:
    """Run one attention unit over a ragged batch, writing into columns `interest` (start, stop) of `inputs`.

    Request r owns rows `bounds[0, r]` up to `bounds[0, r + 1]` of `inputs`, and likewise by `bounds[1]` of
    `entries`. One without entries is left as it is. The interest sums the leading columns of the entries; any
    further ones only inform the MLP. Unless `weights` is empty, it receives each request's
    [candidates, entries] attention weights, one request after another.
    """
    longest = widest = slope_rows = 0
    for request in range(bounds.shape[1] - 1):
        longest = max(longest, bounds[1, request + 1] - bounds[1, request])
    for layer in range(FIRST_LAYER, len(plan)):
        widest = max(widest, plan[layer, DEPTH], plan[layer, UNITS] + QUAD)
        if plan[layer, ACTIVATION] == Activation.LEAKY_BY_POSITION:
            slope_rows += plan[layer, UNITS]
    entry_block_size = (_block_height(plan, ENTRY) + slope_rows) * TILE
    entries_size = _ceil_div(longest, TILE) * entry_block_size
    scores_size = (longest + ENTRIES) * TILE
    key_stride = _ceil_div(interest[1] - interest[0], TILE) * TILE
    fixed_size = (2 * widest + _block_height(plan, QUERY)) * TILE + 16
    scratch = np.empty(fixed_size + entries_size + scores_size + longest * key_stride, np.float32)
    sizes = widest * TILE, entry_block_size, entries_size, scores_size, key_stride
    offsets = np.zeros((3, REGISTERS), np.int64)
    # The work is in a helper because Numba keeps an array alive through a call, but not for its pointers.
    _attend(
        parameters, plan, softmax, query_columns, interest, inputs, entries, bounds, weights,
        scratch, sizes, offsets,
    )  # fmt: skip
