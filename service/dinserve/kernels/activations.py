"""Activations and softmax on tiles."""

import math

import numpy as np

from dinserve.kernels.jit import helper, inlined
from dinserve.kernels.simd import (
    HAS_AVX512,
    TILE,
    Pointer,
    Tile,
    add_to_exponent,
    at_least,
    at_most,
    fma,
    load,
    nearest,
    splat,
    sqrt,
    store,
    times_power_of_two,
)

LOG2_E = np.float32(math.log2(math.e))
_ROUNDER = np.float32(1.5 * 2**23)  # Adding it leaves the nearest integer in the lowest bits.
_MAX_POWER = np.float32(100)
# On [-1/2, 1/2], 2^f = (f^2 + _EVEN + _ODD f) / (f^2 + _EVEN - _ODD f) within a relative 4.4e-7 (minimax).
# A ratio suits the sigmoid, which has to divide anyway.
_EVEN, _ODD = np.float32(25.039106681), np.float32(8.677838839)


@inlined
def constant(value: float) -> Tile:
    return splat(np.float32(value))


@inlined
def _split(power: Tile) -> tuple[Tile, Tile]:
    """The nearest integer, in the form that `_exp2_ratio` scales by, and the rest."""
    if HAS_AVX512:
        return nearest(power), power - nearest(power)
    power = at_most(at_least(power, splat(-_MAX_POWER)), splat(_MAX_POWER))
    rounded = power + splat(_ROUNDER)
    return rounded, power - (rounded - splat(_ROUNDER))


@inlined
def _exp2_ratio(power: Tile) -> tuple[Tile, Tile]:
    """2^power, as a numerator and a denominator."""
    whole, fraction = _split(power)
    even = fma(fraction, fraction, splat(_EVEN))
    numerator, denominator = fma(fraction, splat(_ODD), even), fma(fraction, splat(-_ODD), even)
    return times_power_of_two(numerator, whole) if HAS_AVX512 else add_to_exponent(numerator, whole), denominator


@inlined
def exp(x: Tile) -> Tile:
    """Of what is at most 0."""
    numerator, denominator = _exp2_ratio(at_least(x * splat(LOG2_E), splat(-_MAX_POWER)))
    return numerator / denominator


@inlined
def _falling(power: Tile) -> Tile:
    """1 / (1 + 2^power)"""
    numerator, denominator = _exp2_ratio(power)
    return denominator / (denominator + numerator)


@inlined
def logistic(x: Tile) -> Tile:
    return _falling(at_most(at_least(x * splat(-LOG2_E), splat(-_MAX_POWER)), splat(_MAX_POWER)))


@inlined
def _gate(power: Tile, shape: Pointer) -> Tile:
    """a + b / (1 + 2^power), for one unit's (a, b, ...)."""
    return fma(_falling(power), splat(shape[1]), splat(shape[0]))


@inlined
def sigmoid(x: Tile, shape: Pointer) -> Tile:
    """a + b / (1 + 2^(x + t)), for one unit's (a, b, _, t)."""
    return _gate(x + splat(shape[3]), shape)


@inlined
def leaky(x: Tile, slope: Tile) -> Tile:
    return fma(at_most(x, constant(0)), slope, at_least(x, constant(0)))


@helper
def activate_by_row(values: Pointer, units: int, shapes: Pointer, gated: bool) -> None:
    """ROW_GATED, or else ROW_NORMED."""
    total = spread = constant(0)
    for unit in range(units):
        total = total + load(values + unit * TILE)
    mean = total / constant(units)
    for unit in range(units):
        centred = load(values + unit * TILE) - mean
        spread = spread + fma(centred, centred, splat(shapes[4 * unit + 3]))
    scale = (splat(-LOG2_E) if gated else constant(math.sqrt(units))) / sqrt(spread)
    for unit in range(units):
        x = load(values + unit * TILE)
        normed = (x - mean) * scale
        store(values + unit * TILE, x * _gate(normed, shapes + 4 * unit) if gated else normed)


@helper
def weigh(scores: Pointer, length: int, counts: Pointer, count_stride: int, softmax: bool) -> None:
    """Turn a tile of scores for each entry into weights. An entry stands for `count` equal ones."""
    if not softmax:
        for entry in range(length):
            store(scores + entry * TILE, load(scores + entry * TILE) * splat(counts[entry * count_stride]))
        return
    highest = load(scores)
    for entry in range(1, length):
        highest = at_least(highest, load(scores + entry * TILE))
    total = constant(0)
    for entry in range(length):
        numerator, denominator = _exp2_ratio((load(scores + entry * TILE) - highest) * splat(LOG2_E))
        weight = numerator / denominator * splat(counts[entry * count_stride])
        store(scores + entry * TILE, weight)
        total = total + weight
    for entry in range(length):
        store(scores + entry * TILE, load(scores + entry * TILE) / total)
