"""What cpu_training.py runs. Arrays are contiguous, and nothing here checks bounds.

They share a file because Numba renews a kernel's cached code only when its own file changes.
"""

import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.kernels.activations import constant, exp, logistic
from dinserve.kernels.jit import helper, kernel
from dinserve.kernels.product import multiply, store_sums
from dinserve.kernels.simd import QUAD, TILE, Pointer, address, at_least, fma, load, splat, store

ROWS_IN_CACHE = 96
OVERRUN = QUAD + TILE
"""How many rows past an array's end a kernel may use, where it says so."""
_ONE = np.float32(1)


@helper
def _product(
    out: Pointer, left: Pointer, strides: tuple[int, int], right: Pointer, stride: int, sizes: tuple[int, int, int]
) -> None:
    """out = left @ right, with `sizes` as rows, depth and width. `strides` step through the rows and columns of
    `left`, and `stride` through the rows of `right`.

    `out` is at least QUAD by TILE. Its last blocks overlap those before them, so that none is partial.
    """
    (rows, depth, width), zero = sizes, constant(0)
    for next_row in range(0, rows, QUAD):
        for next_column in range(0, width, TILE):
            row, column = min(next_row, rows - QUAD), min(next_column, width - TILE)
            scalars = left + row * strides[0]
            sums = multiply((zero, zero, zero, zero), right + column, stride, scalars, strides, depth, None)
            store_sums(out + (row * width + column), width, sums)


@helper
def _add(total: Pointer, values: Pointer, count: int) -> None:
    for place in range(count):
        total[place] += values[place]


@kernel
def affine(x: Floats, matrix: Floats, starts: Floats, owners: Ints, out: Floats) -> None:
    """x @ matrix + starts[owners], by the tiles of `_product`."""
    rows, (depth, width) = len(x), matrix.shape
    for next_row in range(0, rows, QUAD):
        for next_column in range(0, width, TILE):
            row, column = min(next_row, rows - QUAD), min(next_column, width - TILE)
            start = address(starts) + column
            first, second = load(start + owners[row] * width), load(start + owners[row + 1] * width)
            third, fourth = load(start + owners[row + 2] * width), load(start + owners[row + 3] * width)
            tiles, scalars = address(matrix) + column, address(x) + row * depth
            sums = multiply((first, second, third, fourth), tiles, width, scalars, (depth, 1), depth, None)
            store_sums(address(out) + (row * width + column), width, sums)


@kernel
def add_transposed_product(left: Floats, right: Floats, out: Floats) -> None:
    """out += left.T @ right"""
    (rows, width), part = out.shape, np.empty_like(out)
    for first in range(0, len(left), ROWS_IN_CACHE):
        sizes = rows, min(ROWS_IN_CACHE, len(left) - first), width
        _product(address(part), address(left) + first * rows, (1, rows), address(right) + first * width, width, sizes)
        _add(address(out), address(part), out.size)


@kernel
def add_rows(values: Floats, owners: Ints, out: Floats) -> None:
    """Each row of `values` to its owner's row of `out`."""
    width = out.shape[1]
    for row in range(len(owners)):
        _add(address(out) + owners[row] * width, address(values) + row * width, width)


# These two take rows of at least TILE floats, and `owners` in ascending order.


@kernel
def pool_forward(values: Floats, weights: Floats, owners: Ints, out: Floats) -> None:
    width = values.shape[1]
    for next_column in range(0, width, TILE):
        column, total = min(next_column, width - TILE), constant(0)
        for row in range(len(owners)):
            total = fma(load(address(values) + (row * width + column)), splat(weights[row]), total)
            if row + 1 == len(owners) or owners[row + 1] != owners[row]:
                store(address(out) + (owners[row] * width + column), total)
                total = constant(0)


@kernel
def pool_backward(
    above: Floats, values: Floats, weights: Floats, owners: Ints, of_values: Floats, of_weights: Floats
) -> None:
    width = values.shape[1]
    for row in range(len(owners)):
        given, own, total = address(above) + owners[row] * width, address(values) + row * width, np.float32(0)
        for next_column in range(0, width, TILE):
            column = min(next_column, width - TILE)
            store(address(of_values) + (row * width + column), load(given + column) * splat(weights[row]))
        for column in range(width):
            total += given[column] * own[column]
        of_weights[row] = total


# Dice's kernels take at least TILE units. Their sums are by block of rows: [blocks, sums, units].


@kernel
def dice_moments(x: Floats, sums: Floats) -> None:
    """Of x and of its square, after the first row is subtracted so that a large mean costs no digits."""
    rows, units = x.shape
    for block in range(len(sums)):
        for next_column in range(0, units, TILE):
            column = min(next_column, units - TILE)
            origin, total, squares = load(address(x) + column), constant(0), constant(0)
            for row in range(block * ROWS_IN_CACHE, min((block + 1) * ROWS_IN_CACHE, rows)):
                value = load(address(x) + (row * units + column)) - origin
                total, squares = total + value, fma(value, value, squares)
            store(address(sums) + (2 * block * units + column), total)
            store(address(sums) + ((2 * block + 1) * units + column), squares)


@kernel
def dice_forward(x: Floats, alpha: Floats, mean: Floats, scale: Floats, gates: Floats, out: Floats) -> None:
    rows, units = x.shape
    for row in range(rows):
        for next_column in range(0, units, TILE):
            column = min(next_column, units - TILE)
            place = row * units + column
            value, slope = load(address(x) + place), load(address(alpha) + column)
            gate = logistic((value - load(address(mean) + column)) * load(address(scale) + column))
            store(address(gates) + place, gate)
            store(address(out) + place, value * fma(constant(1) - slope, gate, slope))


@kernel
def dice_sums(above: Floats, x: Floats, gates: Floats, mean: Floats, sums: Floats) -> None:
    """Of alpha's gradient; of the normalised x's, but for a factor 1 - alpha; and of that times x - mean."""
    rows, units = x.shape
    for block in range(len(sums)):
        for next_column in range(0, units, TILE):
            column = min(next_column, units - TILE)
            of_alpha = of_mean = of_spread = constant(0)
            for row in range(block * ROWS_IN_CACHE, min((block + 1) * ROWS_IN_CACHE, rows)):
                place = row * units + column
                value, gate = load(address(x) + place), load(address(gates) + place)
                closed = load(address(above) + place) * value * (constant(1) - gate)
                of_alpha, of_mean = of_alpha + closed, of_mean + closed * gate
                of_spread = fma(closed * gate, value - load(address(mean) + column), of_spread)
            for index, total in enumerate((of_alpha, of_mean, of_spread)):
                store(address(sums) + ((3 * block + index) * units + column), total)


@kernel
def dice_backward(above: Floats, x: Floats, gates: Floats, by_unit: Floats, out: Floats) -> None:
    """The gradient of x. `by_unit` has alpha, the mean, the scale, and the batch's two corrections."""
    rows, units = x.shape
    for row in range(rows):
        for next_column in range(0, units, TILE):
            column = min(next_column, units - TILE)
            place, own = row * units + column, address(by_unit) + column
            value, gate, slope = load(address(x) + place), load(address(gates) + place), load(own)
            through = value * (constant(1) - gate) * load(own + 2 * units)
            direct = fma((constant(1) - slope) * gate, constant(1) + through, slope) * load(address(above) + place)
            correction = fma(value - load(own + units), load(own + 4 * units), load(own + 3 * units))
            store(address(out) + place, direct - correction)


# Self-attention's kernels take [entries, 3 * heads * width], and work on one head of one history at a time. Its matrix
# of weights has a row for each key and a lane for each query. Rows and lanes past its length hold what nobody reads.
# So the inputs have OVERRUN more rows.


@helper
def _copy(out: Pointer, strides: tuple[int, int], values: Pointer, stride: int, rows: int, width: int) -> None:
    for row in range(rows):
        for column in range(width):
            out[row * strides[0] + column * strides[1]] = values[row * stride + column]


@helper
def _lanes(length: int) -> int:
    return (length + TILE - 1) // TILE * TILE


@helper
def _dots(
    out: Pointer, scratch: Pointer, keys: Pointer, queries: Pointer, strides: tuple[int, int], length: int, width: int
) -> None:
    """`strides` step through the keys and through the queries."""
    lanes = _lanes(length)
    _copy(scratch, (1, lanes), queries, strides[1], length, width)
    _product(out, keys, (strides[0], 1), scratch, lanes, (max(length, QUAD), width, lanes))


@helper
def _weights(out: Pointer, scratch: Pointer, queries: Pointer, stride: int, length: int, width: int) -> None:
    _dots(out, scratch, queries + stride // 3, queries, (stride, stride), length, width)
    lanes, scale = _lanes(length), splat(np.float32(width**-0.5))
    for lane in range(0, lanes, TILE):
        highest, total = load(out + lane), constant(0)
        for place in range(lane, length * lanes, lanes):
            highest = at_least(highest, load(out + place))
        for place in range(lane, length * lanes, lanes):
            weight = exp((load(out + place) - highest) * scale)
            store(out + place, weight)
            total = total + weight
        share = constant(1) / total
        for place in range(lane, length * lanes, lanes):
            store(out + place, load(out + place) * share)


@helper
def _mix(
    out: Pointer,
    scratch: Pointer,
    weights: Pointer,
    by_query: bool,
    values: Pointer,
    strides: tuple[int, int],
    length: int,
    width: int,
) -> None:
    """A weighted sum of the values for each query, or else for each key. `strides` step through `out` and `values`."""
    lanes, wide = _lanes(length), max(width, TILE)
    steps = (1, lanes) if by_query else (lanes, 1)
    _product(scratch, weights, steps, values, strides[1], (max(length, QUAD), length, wide))
    _copy(out, (strides[0], 1), scratch, wide, length, width)


@kernel
def attention_forward(projected: Floats, lengths: Ints, heads: int, room: Floats, out: Floats) -> None:
    """Each row of `room` holds a matrix of the longest history's."""
    first, inner = 0, out.shape[1]
    width, scratch, weights = inner // heads, address(room[0]), address(room[1])
    for length in lengths:
        for column in range(0, inner if length else 0, width):
            queries, target = address(projected) + (3 * first * inner + column), address(out) + (first * inner + column)
            _weights(weights, scratch, queries, 3 * inner, length, width)
            _mix(target, scratch, weights, True, queries + 2 * inner, (inner, 3 * inner), length, width)
        first += length


@kernel
def attention_backward(above: Floats, projected: Floats, lengths: Ints, heads: int, room: Floats, out: Floats) -> None:
    first, inner, stride = 0, above.shape[1], out.shape[1]
    width, scratch, weights, of_dots = inner // heads, address(room[0]), address(room[1]), address(room[2])
    for length in lengths:
        lanes, scale = _lanes(length), splat(np.float32(width**-0.5))
        for column in range(0, inner if length else 0, width):
            queries, target = address(projected) + (first * stride + column), address(out) + (first * stride + column)
            given = address(above) + (first * inner + column)
            _weights(weights, scratch, queries, stride, length, width)
            _dots(of_dots, scratch, queries + 2 * inner, given, (stride, inner), length, width)
            for lane in range(0, lanes, TILE):
                usual = constant(0)
                for place in range(lane, length * lanes, lanes):
                    usual = fma(load(weights + place), load(of_dots + place), usual)
                for place in range(lane, length * lanes, lanes):
                    store(of_dots + place, (load(of_dots + place) - usual) * load(weights + place) * scale)
            _mix(target, scratch, of_dots, True, queries + inner, (stride, stride), length, width)
            _mix(target + inner, scratch, of_dots, False, queries, (stride, stride), length, width)
            _mix(target + 2 * inner, scratch, weights, False, given, (stride, inner), length, width)
        first += length


# The GRU's kernels take entries in the order of recurrence.py's `Steps`. Arrays that they fill have OVERRUN more rows,
# into which a step may run before the next overwrites them. `matrix` has at least TILE columns.


@helper
def _logistic(values: Pointer, count: int) -> None:
    for place in range(0, count, TILE):
        store(values + place, logistic(load(values + place)))


@kernel
def gru_forward(
    kept: tuple[Floats, ...], shares: Floats, matrix: Floats, bias: Floats, steering: Floats, sizes: Ints
) -> None:
    """`kept` has what the state adds to the new one, the two other gates, the new state, and the result."""
    (own_new, gates, new, states), (width, wide), first, before = kept, matrix.shape, 0, 0
    own, two = np.zeros((sizes[0] + QUAD, wide), np.float32), np.float32(2)
    for size in sizes:
        if first:
            earlier = address(states) + before * width
            _product(address(own), earlier, (width, 1), address(matrix), wide, (max(size, QUAD), width, wide))
        for row in range(size):
            for unit in range(2 * width):
                gates[first + row, unit] = shares[first + row, unit] + own[row, unit] + bias[unit]
        _logistic(address(gates) + 2 * first * width, 2 * size * width)
        for row in range(size):
            at, for_new, of_state = first + row, shares[first + row, 2 * width :], own[row, 2 * width :]
            for unit in range(width):
                own_new[at, unit] = of_state[unit] + address(bias)[2 * width + unit]
            for unit in range(width):
                new[at, unit] = two * (for_new[unit] + gates[at, unit] * own_new[at, unit])
        _logistic(address(new) + first * width, size * width)
        for row in range(size):
            at, updates, steer = first + row, gates[first + row, width:], steering[first + row]
            state = states[before + row] if first else own[row]  # That is zeros in the first step.
            for unit in range(width):
                new[at, unit] = two * new[at, unit] - _ONE  # tanh, from the logistic of twice its argument
            for unit in range(width):
                states[at, unit] = state[unit] + steer * updates[unit] * (new[at, unit] - state[unit])
        before, first = first, first + size


@kernel
def gru_backward(
    kept: tuple[Floats, ...], gradients: tuple[Floats, ...], matrix: Floats, steering: Floats, sizes: Ints
) -> None:
    """`kept` ends in each entry's state before it. The `gradients` are of the states, which this overwrites, of the
    inputs' and of the states' shares in the gates, and by unit of the steering."""
    (own_new, gates, new, earlier), (totals, of_shares, of_own, of_steering) = kept, gradients
    width, wide, first, later = new.shape[1], matrix.shape[1], sizes.sum(), 0
    through = np.zeros((sizes[0] + QUAD, wide), np.float32)
    for size in sizes[::-1]:
        first -= size
        for row in range(size):
            at, steer = first + row, steering[first + row]
            total, resets, updates = totals[at], gates[at, :width], gates[at, width:]
            of_reset, of_update, of_new = of_own[at, :width], of_own[at, width:], of_own[at, 2 * width :]
            for_new = of_shares[at, 2 * width :]
            if row < later:
                _add(address(totals) + at * width, address(through) + row * wide, width)
                _add(address(totals) + at * width, address(totals) + (at + size) * width, width)
            for unit in range(width):
                of_steering[at, unit] = total[unit] * (new[at, unit] - earlier[at, unit]) * updates[unit]
            for unit in range(width):
                of_update[unit] = of_steering[at, unit] * steer * (_ONE - updates[unit])
            for unit in range(width):
                for_new[unit] = total[unit] * steer * updates[unit] * (_ONE - new[at, unit] * new[at, unit])
            for unit in range(width):
                of_new[unit] = for_new[unit] * resets[unit]
            for unit in range(width):
                of_reset[unit] = of_new[unit] * own_new[at, unit] * (_ONE - resets[unit])
            for unit in range(width):
                total[unit] *= _ONE - steer * updates[unit]
            for unit in range(2 * width):
                of_shares[at, unit] = of_own[at, unit]
        own, shape = address(of_own) + 3 * first * width, (max(size, QUAD), 3 * width, wide)
        _product(address(through), own, (3 * width, 1), address(matrix), wide, shape)
        later = size
