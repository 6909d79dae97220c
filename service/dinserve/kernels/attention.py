"""The fused attention kernel: it lays a ragged batch out in blocks and cells (see layers.py), and pools the keys."""

import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.bundle.fused_weights import Activation
from dinserve.bundle.job import COUNT, POSITION
from dinserve.kernels.activations import constant, weigh
from dinserve.kernels.jit import helper, inlined, kernel
from dinserve.kernels.layers import biases, score_cells
from dinserve.kernels.packing import (
    ACTIVATION,
    BIAS,
    BLOCK_ROW,
    DEPTH,
    ENTRY,
    FIRST_LAYER,
    QUERY,
    SHAPES,
    UNITS,
    WEIGHTS,
)
from dinserve.kernels.product import multiply, store_sums
from dinserve.kernels.simd import (
    LANES,
    QUAD,
    REGISTERS,
    TILE,
    Bf16,
    Pointer,
    address,
    aligned,
    copy_register,
    store,
    to_fixed_tuple,
)

# The rows of `offsets`, which has a column for each register: a cell as layers.py takes it, and where its scores go.
_IN_LANES, _PARTNER, _TARGET, _TARGET_STRIDE = range(4)


@inlined
def _round_up(number: int, step: int) -> int:
    return (number + step - 1) // step * step


@helper
def _first_layer_term(parameters: Pointer, plan: Ints, side: int, block: Pointer) -> None:
    depth, features = plan[side, DEPTH], block + plan[side, BLOCK_ROW] * TILE
    for unit in range(0, plan[side, UNITS], QUAD):
        sums, weights = biases(parameters + (plan[side, BIAS] + unit)), parameters + plan[side, WEIGHTS]
        sums = multiply(sums, features, TILE, weights + unit * depth, (1, QUAD), depth, None)
        store_sums(block + unit * TILE, TILE, sums)


@helper
def _describe_candidates(parameters: Pointer, plan: Ints, inputs: Floats, columns: Ints, block: Pointer) -> None:
    for feature in range(len(columns)):
        row, column = block + (plan[QUERY, BLOCK_ROW] + feature) * TILE, columns[feature]
        store(row, constant(0))
        for lane in range(len(inputs)):
            row[lane] = inputs[lane, column]
    _first_layer_term(parameters, plan, QUERY, block)


@helper
def _describe_entries(parameters: Pointer, plan: Ints, entries: Floats, block: Pointer) -> None:
    for feature in range(plan[ENTRY, DEPTH]):
        row = block + (plan[ENTRY, BLOCK_ROW] + feature) * TILE
        store(row, constant(0))
        for lane in range(len(entries)):
            row[lane] = entries[lane, feature]
    _first_layer_term(parameters, plan, ENTRY, block)
    for layer in range(FIRST_LAYER, len(plan)):
        if plan[layer, ACTIVATION] == Activation.LEAKY_BY_POSITION:
            units, slopes = _round_up(plan[layer, UNITS], QUAD), block + plan[layer, BLOCK_ROW] * TILE
            for lane in range(TILE):
                position = int(entries[min(lane, len(entries) - 1), POSITION])
                for unit in range(units):
                    slopes[unit * TILE + lane] = parameters[plan[layer, SHAPES] + position * units + unit]


@helper
def _score_pairs(
    parameters: Pointer,
    plan: Ints,
    blocks: Pointer,
    block_size: int,
    count: int,
    length: int,
    offsets: Ints,
    values: Pointer,
    spare: Pointer,
    scores: Pointer,
    bf16: Bf16,
) -> None:
    """Score the first block's candidates against the other blocks' entries, into a tile of `scores` for each entry."""
    # Candidates take the lanes, except for the last few if those need fewer registers with the entries there.
    rest = count % LANES
    in_lanes = count - rest if rest * _round_up(length, LANES) < LANES * length else count
    candidate = entry = 0
    while candidate < count:
        filled = 0
        while filled < REGISTERS and candidate < count:
            of_entry = (1 + entry // TILE) * block_size + entry % TILE
            offsets[_TARGET, filled] = entry * TILE + candidate
            if candidate < in_lanes:
                offsets[_IN_LANES, filled], offsets[_PARTNER, filled] = candidate, of_entry
                offsets[_TARGET_STRIDE, filled], candidates, entries = 1, LANES, 1
            else:
                offsets[_IN_LANES, filled], offsets[_PARTNER, filled] = of_entry, candidate
                offsets[_TARGET_STRIDE, filled], candidates, entries = TILE, 1, LANES
            filled += 1
            entry += entries
            if entry >= length:
                candidate, entry = candidate + candidates, 0
        # Registers past `filled` compute the first cell again, and are ignored.
        for cell in range(filled, REGISTERS):
            offsets[_IN_LANES, cell], offsets[_PARTNER, cell] = offsets[_IN_LANES, 0], offsets[_PARTNER, 0]
        cells = to_fixed_tuple(offsets[_IN_LANES], REGISTERS), to_fixed_tuple(offsets[_PARTNER], REGISTERS)
        store(values, score_cells(parameters, plan, blocks, cells, values, spare, bf16))
        for cell in range(filled):
            target, result = scores + offsets[_TARGET, cell], values + cell * LANES
            if offsets[_TARGET_STRIDE, cell] == 1:
                copy_register(target, result)
            else:
                for lane in range(LANES):
                    target[lane * TILE] = result[lane]


@helper
def _pool(
    weights: Pointer, count: int, keys: Pointer, length: int, width: int, spare: Pointer, out: Pointer, out_stride: int
) -> None:
    """Each candidate's weighted sum of the keys, whose rows are padded to whole tiles."""
    zeros, stride = (constant(0), constant(0), constant(0), constant(0)), _round_up(width, TILE)
    for start in range(0, width, TILE):
        for candidate in range(0, count, QUAD):
            sums = multiply(zeros, keys + start, stride, weights + candidate, (1, TILE), length, None)
            store_sums(spare, TILE, sums)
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
    bf16: Bf16,
    inputs: Floats,
    entries: Floats,
    bounds: Ints,
    weights: Floats,
    scratch: Floats,
    sizes: tuple[int, int, int, int],
    offsets: Ints,
) -> None:
    parameters = address(packed)
    layer_size, block_size, blocks_size, scores_size = sizes
    values = aligned(address(scratch))
    spare = values + layer_size
    blocks = spare + layer_size
    scores = blocks + blocks_size
    keys = scores + scores_size
    key_width, reported = interest[1] - interest[0], 0
    key_stride = _round_up(key_width, TILE)
    for row in range(plan[QUERY, BLOCK_ROW]):  # A candidate adds nothing to an entry's slopes.
        store(blocks + row * TILE, constant(0))

    for request in range(bounds.shape[1] - 1):
        history = entries[bounds[1, request] : bounds[1, request + 1]]
        length = len(history)
        if length == 0:
            continue
        for entry in range(0, length, TILE):
            block = blocks + (1 + entry // TILE) * block_size
            _describe_entries(parameters, plan, history[entry : entry + TILE], block)
        for entry in range(length):
            store(keys + ((entry + 1) * key_stride - TILE), constant(0))
            for feature in range(key_width):
                keys[entry * key_stride + feature] = history[entry, feature]
        counts = address(history) + (entries.shape[1] + COUNT)

        for start in range(bounds[0, request], bounds[0, request + 1], TILE):
            count = min(TILE, bounds[0, request + 1] - start)
            candidates = inputs[start : start + count]
            _describe_candidates(parameters, plan, candidates, query_columns, blocks)
            if count < TILE:
                for entry in range(length):
                    store(scores + entry * TILE, constant(0))
            _score_pairs(parameters, plan, blocks, block_size, count, length, offsets, values, spare, scores, bf16)
            weigh(scores, length, counts, entries.shape[1], softmax)
            _pool(scores, count, keys, length, key_width, spare, address(candidates) + interest[0], inputs.shape[1])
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
    bf16: Bf16,
    inputs: Floats,
    entries: Floats,
    bounds: Ints,
    weights: Floats,
) -> None:
    """Run one attention unit over a ragged batch, writing into columns `interest` (start, stop) of `inputs`.

    Request r owns rows `bounds[0, r]` up to `bounds[0, r + 1]` of `inputs`, and likewise by `bounds[1]` of
    `entries`. One without entries is left as it is. The interest sums the leading columns of the entries; any
    further ones only inform the MLP. Unless `weights` is empty, it receives each request's
    [candidates, entries] attention weights, one request after another. `bf16` must be as the unit was packed.
    """
    longest = widest = 0
    for request in range(bounds.shape[1] - 1):
        longest = max(longest, bounds[1, request + 1] - bounds[1, request])
    for layer in range(FIRST_LAYER, len(plan)):
        widest = max(widest, plan[layer, DEPTH] + QUAD, plan[layer, UNITS] + QUAD)
    longest = _round_up(longest, TILE)
    block_size = (plan[ENTRY, BLOCK_ROW] + max(plan[QUERY, DEPTH], plan[ENTRY, DEPTH])) * TILE
    sizes = widest * TILE, block_size, (1 + longest // TILE) * block_size, longest * TILE
    keys_size = longest * _round_up(interest[1] - interest[0], TILE)
    scratch = np.empty(16 + 2 * sizes[0] + sizes[2] + sizes[3] + keys_size, np.float32)
    offsets = np.empty((4, REGISTERS), np.int64)
    # The work is in a helper because Numba keeps an array alive through a call, but not for its pointers.
    _attend(
        parameters, plan, softmax, query_columns, interest, bf16, inputs, entries, bounds, weights,
        scratch, sizes, offsets,
    )  # fmt: skip
