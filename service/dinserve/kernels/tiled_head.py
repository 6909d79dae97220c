"""The kernel that runs a head's steps (see bundle/tiled_head.py), for a tile of candidates while it is in the cache."""

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Floats, Ints
from dinserve.bundle.tiled_head import UNITS_AT_ONCE, Op
from dinserve.kernels.activations import constant, exp, logistic
from dinserve.kernels.jit import helper, inlined, kernel
from dinserve.kernels.simd import (
    TILE,
    Pointer,
    Tile,
    address,
    aligned,
    at_least,
    fma,
    load,
    splat,
    sqrt,
    store,
    where_above,
)

Indices = NDArray[np.int32]


@inlined
def _index(indices: Indices, at: int) -> int:
    return np.int64(np.uint32(indices[np.uint64(at)]))  # type: ignore[return-value]  # Numba checks a signed one's sign.


@inlined
def _slot(slots: Pointer, indices: Indices, at: int) -> Pointer:
    return slots + _index(indices, at) * TILE


@inlined
def _read(slots: Pointer, indices: Indices, at: int) -> Tile:
    return load(_slot(slots, indices, at))


@helper
def _layer(slots: Pointer, indices: Indices, start: int, end: int, units: int, weights: Pointer) -> None:
    for unit in range(start, start + units, UNITS_AT_ONCE):
        first, second = _read(slots, indices, units + unit), _read(slots, indices, units + unit + 1)
        third, fourth = _read(slots, indices, units + unit + 2), _read(slots, indices, units + unit + 3)
        for at in range(start + 2 * units, end):
            x = _read(slots, indices, at)
            first, second = fma(x, splat(weights[0]), first), fma(x, splat(weights[1]), second)
            third, fourth = fma(x, splat(weights[2]), third), fma(x, splat(weights[3]), fourth)
            weights = weights + UNITS_AT_ONCE
        store(_slot(slots, indices, unit), first)
        store(_slot(slots, indices, unit + 1), second)
        store(_slot(slots, indices, unit + 2), third)
        store(_slot(slots, indices, unit + 3), fourth)


@inlined
def _result(op: int, slots: Pointer, indices: Indices, start: int, end: int) -> Tile:
    x = _read(slots, indices, start + 1)
    if op == Op.DOT:
        while (start := start + 2) < end:
            x = fma(_read(slots, indices, start), _read(slots, indices, start + 1), x)
        return x
    if op == Op.MAX:
        while (start := start + 1) < end - 1:
            x = at_least(x, _read(slots, indices, start + 1))
        return x
    if op == Op.EXP:
        return exp(x)
    if op == Op.SIGMOID:
        return logistic(x)
    if op == Op.SQRT:
        return sqrt(x)
    y = _read(slots, indices, start + 2)
    if op == Op.ADD:
        return x + y
    if op == Op.SUBTRACT:
        return x - y
    if op == Op.MULTIPLY:
        return x * y
    if op == Op.DIVIDE:
        return x / y
    if op == Op.GREATER:
        return where_above(x - y, constant(1), constant(0))
    return where_above(x, y, _read(slots, indices, start + 3))


@helper
def _compute(op: int, slots: Pointer, indices: Indices, start: int, end: int, length: int) -> None:
    while start < end:
        store(_slot(slots, indices, start), _result(op, slots, indices, start, start + length))
        start += length


@helper
def _run_tile(
    steps: Ints, indices: Indices, parameters: Floats, slots: Pointer, inputs: Floats, shared: Floats, owners: Indices
) -> None:
    """Lanes past the last candidate repeat the first."""
    end = 0
    for step in steps:
        op, start, length = step[0], end, step[2]
        end += step[1] * length
        if op == Op.LAYER:
            for at in range(start, end, length):
                _layer(slots, indices, at, at + length, step[3], address(parameters) + step[4])
        elif op == Op.CONSTANT:
            for at in range(start, end, 2):
                store(_slot(slots, indices, at), splat(parameters[_index(indices, at + 1)]))
        elif op == Op.INPUT:
            for at in range(start, end, 2):
                result, column = _slot(slots, indices, at), _index(indices, at + 1)
                store(result, splat(inputs[0, column]))
                for lane in range(len(inputs)):
                    result[lane] = inputs[lane, column]
        elif op == Op.SHARED:
            for at in range(start, end, 2):
                result, column = _slot(slots, indices, at), _index(indices, at + 1)
                store(result, splat(shared[_index(owners, 0), column]))
                for lane in range(len(owners) if owners[0] != owners[-1] else 0):
                    result[lane] = shared[_index(owners, lane), column]
        elif op == Op.LOG:
            for at in range(start, end, 2):
                for lane in range(TILE):
                    _slot(slots, indices, at)[lane] = np.log(_slot(slots, indices, at + 1)[lane])
        else:
            _compute(op, slots, indices, start, end, length)


@helper
def _run_tiles(
    steps: Ints,
    indices: Indices,
    parameters: Floats,
    outputs: Ints,
    scratch: Floats,
    inputs: Floats,
    shared: Floats,
    owners: Indices,
    logits: Floats,
) -> None:
    slots = aligned(address(scratch))
    for start in range(0, len(inputs), TILE):
        _run_tile(steps, indices, parameters, slots, inputs[start : start + TILE], shared, owners[start : start + TILE])
        for lane in range(min(TILE, len(inputs) - start)):
            for output in range(len(outputs)):
                logits[start + lane, output] = slots[outputs[output] * TILE + lane]


@kernel
def run_head(
    steps: Ints,
    indices: Indices,
    parameters: Floats,
    outputs: Ints,
    slots: int,
    inputs: Floats,
    shared: Floats,
    owners: Indices,
) -> Floats:
    """The logits, [candidates, outputs]. `owners` gives each candidate's row of `shared`, and never goes down."""
    logits, scratch = np.empty((len(inputs), len(outputs)), np.float32), np.empty(16 + slots * TILE, np.float32)
    _run_tiles(steps, indices, parameters, outputs, scratch, inputs, shared, owners, logits)
    return logits
