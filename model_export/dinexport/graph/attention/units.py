"""Finding DIN's attention units in a graph, whatever surrounds them.

A unit is a sum of the user's vectors, weighed by a chain of dense layers over terms of a query and of each entry. All
that the user's side does to the entries, and the candidate's side to the query, stays in the graph.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from dinexport.graph.attention.chains import NotAUnit, chain_of, is_pairwise
from dinexport.graph.cells import BOOL, FLOAT, Along, Array, Block, Cells, Linear, Map, Product, positions, varies
from dinexport.graph.lookups import needed
from dinexport.graph.sides import Side, Sides
from dinserve.bundle.fused_weights import FoldedLayer, FoldedUnit

_MASKING = -1e4  # A score that is filled with this or less has no weight beside any other.
_SMALL_OFFSET = 10
_ABSORBING = -1e8  # In float32, adding a score to less than this leaves no trace of it.
_FILLING = -1e30  # Stands for any such filling, so that it is absorbing too


class Unit(NamedTuple):
    block: Block
    """The sum that it replaces."""
    query: Cells
    entries: Cells  # [length, entry width + ENTRY_EXTRAS]
    interest_width: int
    pooled: list[int]
    """Which columns of the interest the block's cells are."""
    folded: FoldedUnit
    softmax: bool
    when_empty: tuple[Cells, Cells] | None
    """Whether every entry is masked, and what a softmax then gives."""


def _summands(sides: Sides, block: Block) -> list[Cells]:
    """Factors [entries, width] whose product the block sums over the entries."""
    if isinstance(block, Product) and not block.loop and 1 in block.core:
        return list(np.broadcast_arrays(block.operands[0].T, block.operands[1]))
    if isinstance(block, Linear) and block.core == (1,) and not varies(block.weight, 0) and not block.bias.any():
        cells = block.operands[0].reshape(-1, len(block.weight)).T
        return (
            [cells]
            if block.weight[0] == 1
            else [cells, np.broadcast_to(sides.blocks.constant(block.weight), cells.shape)]
        )
    raise NotAUnit


def _masked(sides: Sides, block: Block | None, cells: Cells) -> tuple[Cells, Cells, float] | None:
    """Of cells that a mask of the user's fills with a constant: where it doesn't, what is there, and the constant."""
    if not isinstance(block, Map) or block.op != "Where":
        return None
    condition, *branches = map(sides.resolved, sides.blocks.operands_at(block, cells))
    for kept, other in (branches, branches[::-1]):
        values = sides.blocks.values(other)
        if values is not None and (values == values.flat[0]).all() and sides.highest(condition) < Side.CANDIDATE:
            return condition if kept is branches[0] else sides.blocks.map("Not", condition), kept, float(values.flat[0])
    return None


def _factors(sides: Sides, cells: Cells) -> Iterator[Cells]:
    """Takes the user's factors out of a product."""
    blocks, cells = sides.blocks, sides.resolved(cells)
    block = blocks.owner(cells) if sides.highest(cells) == Side.CANDIDATE else None
    if (masked := _masked(sides, block, cells)) and masked[2] == 0:
        yield from (blocks.cast(masked[0], FLOAT), *_factors(sides, masked[1]))
        return
    if isinstance(block, Map) and block.op in ("Mul", "Div"):
        left, right = blocks.operands_at(block, cells)
        if sides.highest(right) < Side.CANDIDATE or (block.op == "Mul" and sides.highest(left) < Side.CANDIDATE):
            yield from _factors(sides, left)
            yield from _factors(sides, right if block.op == "Mul" else blocks.map("Reciprocal", right))
            return
    yield cells


def _without_guards(sides: Sides, weights: Cells) -> tuple[Cells, Cells | None]:
    """A softmax under any `nan_to_num`, and what that gives in place of NaN. Otherwise the weights as they are."""
    blocks, inner, tested, for_nan = sides.blocks, weights, [], None
    while isinstance(block := blocks.owner(inner), Map) and block.op == "Where":
        condition, instead, inner = blocks.operands_at(block, inner)
        if isinstance(test := blocks.owner(condition), Map) and test.op == "And":  # A sign, and that it is infinite
            test = blocks.owner(condition := blocks.operands_at(test, condition)[1])
        if not isinstance(test, Map) or test.op not in ("IsInf", "IsNaN") or blocks.values(instead) is None:
            return weights, None
        tested += blocks.operands_at(test, condition)
        for_nan = instead if test.op == "IsNaN" else for_nan
    is_guarded = getattr(block, "op", None) == "Softmax" and all(np.array_equal(each, inner) for each in tested)
    return (inner, for_nan) if is_guarded else (weights, None)


def _as_offsets(sides: Sides, cells: Cells) -> Cells:
    """The kernels take an offset as a factor, which could underflow where a high score would have made up for it.

    So it must be a small constant, or a mask. Any other gives NaN, which fails the proof, and the unit stays unfused.
    """
    blocks, values = sides.blocks, sides.blocks.values(cells)
    if values is not None and np.abs(values).max() <= _SMALL_OFFSET:
        return cells
    size = blocks.map("Abs", cells)
    is_mask = blocks.map(
        "Or", blocks.map("Equal", size, 0, dtype=BOOL), blocks.map("GreaterOrEqual", size, -_MASKING, dtype=BOOL)
    )
    return blocks.map("Where", is_mask, cells, np.nan)


def _unmasked(sides: Sides, scores: Cells, offsets: Cells) -> tuple[Cells, Cells]:
    """Moves the mask of `scores * mask + offsets` into the offsets, which are NaN wherever it proves to be no mask."""
    blocks = sides.blocks
    if not isinstance(block := blocks.owner(scores), Map) or block.op != "Mul":
        return scores, offsets
    mask, inner = sorted(blocks.operands_at(block, scores), key=sides.highest)
    if sides.highest(mask) != Side.USER:
        return scores, offsets
    is_one, is_zero = (blocks.map("Equal", mask, each, dtype=BOOL) for each in (1, 0))
    is_masked = blocks.map("And", is_zero, blocks.map("LessOrEqual", offsets, _MASKING, dtype=BOOL))
    return inner, blocks.map(
        "Where", is_one, offsets, blocks.map("Where", is_masked, blocks.constant(_FILLING, FLOAT), np.nan)
    )


def _before_softmax(sides: Sides, cells: Cells) -> tuple[Cells, float, Cells]:
    """As `scores * factor + offsets`, where only the scores depend on the candidate. A mask is a very low offset."""
    blocks, cells = sides.blocks, sides.resolved(cells)
    block = blocks.owner(cells)
    if (masked := _masked(sides, block, cells)) and masked[2] <= _MASKING:
        scores, factor, offsets = _before_softmax(sides, masked[1])
        return scores, factor, blocks.map("Where", masked[0], offsets, min(masked[2], _FILLING))
    if isinstance(block, Map) and block.op in ("Add", "Sub", "Mul", "Div"):
        inner, other = map(sides.resolved, blocks.operands_at(block, cells))
        if block.op in ("Add", "Mul") and sides.highest(inner) < Side.CANDIDATE:
            inner, other = other, inner
        scores, factor, offsets = _before_softmax(sides, inner)
        if block.op in ("Add", "Sub") and sides.highest(other) < Side.CANDIDATE:
            scores, offsets = _unmasked(sides, scores, blocks.map(block.op, offsets, _as_offsets(sides, other)))
            return scores, factor, offsets
        if (values := blocks.values(other)) is not None and values[0] > 0 and not varies(values, 0):
            factor *= float(values[0]) ** (1 if block.op == "Mul" else -1)
            return scores, factor, blocks.map(block.op, offsets, other)
    return cells, 1, np.broadcast_to(blocks.constant(0, FLOAT), cells.shape)


class _Terms:
    """The first layer's weights, by the query's cell, the entries' column or the pair of them that they multiply."""

    def __init__(self, sides: Sides) -> None:
        self._sides = sides
        self.of_query: dict[int, Array] = {}
        self.of_entry: dict[tuple[int, ...], Array] = {}
        self.of_product: dict[tuple[int, tuple[int, ...]], Array] = {}

    def add(self, column: Cells, weights: Array) -> None:
        sides, column = self._sides, self._sides.resolved(column)
        if sides.highest(column) < Side.CANDIDATE:
            _add_to(self.of_entry, tuple(column.tolist()), weights)
        elif not varies(column, 0):
            _add_to(self.of_query, int(column[0]), weights)
        elif isinstance(block := sides.blocks.owner(column), Map) and block.op in ("Add", "Sub", "Mul"):
            left, right = map(sides.resolved, sides.blocks.operands_at(block, column))
            if block.op == "Mul":
                key, query = sorted([left, right], key=sides.highest)
                if varies(query, 0) or sides.highest(key) == Side.CANDIDATE:
                    raise NotAUnit
                _add_to(self.of_product, (int(query[0]), tuple(key.tolist())), weights)
            else:
                self.add(left, weights)
                self.add(right, weights if block.op == "Add" else -weights)
        else:
            raise NotAUnit


def _add_to[Key](weights: dict[Key, Array], key: Key, more: Array) -> None:
    weights[key] = weights.get(key, 0) + more


def _extended[Key](first: list[Key], more: list[Key]) -> list[Key]:
    return first + [each for each in dict.fromkeys(more) if each not in first]


def _matrix[Key](keys: list[Key], weights: dict[Key, Array], units: int) -> Array:
    """A key that comes again has zeros."""
    left = dict(weights)
    return np.array([left.pop(each, np.zeros(units)) for each in keys], FLOAT).reshape(-1, units)


def _in_float32(layer: FoldedLayer) -> FoldedLayer:
    return replace(
        layer, **{name: getattr(layer, name).astype(FLOAT, order="C") for name in ("weight", "bias", "shape")}
    )


def _unit(sides: Sides, block: Block) -> Unit:
    blocks, multiplied = sides.blocks, partial(reduce, partial(sides.blocks.map, "Mul"))
    factors = [each for summand in _summands(sides, block) for each in _factors(sides, summand)]
    shared = [each for each in factors if sides.highest(each) < Side.CANDIDATE]
    own = [each for each in factors if sides.highest(each) == Side.CANDIDATE]
    if (
        len(own) != 1
        or varies(own[0], 1)
        or not is_pairwise(sides, own[0])
        or not any(varies(each, 1) for each in shared)
    ):
        raise NotAUnit
    (weights, for_nan), when_empty = _without_guards(sides, own[0][:, 0]), None
    normaliser, ones = blocks.owner(weights), np.broadcast_to(blocks.constant(1, FLOAT), weights.shape)
    softmax = isinstance(normaliser, Along) and normaliser.op == "Softmax"
    if normaliser and softmax:
        if normaliser.loop or not np.array_equal(np.sort(weights), normaliser.cells):
            raise NotAUnit
        scores, factor, offsets = _before_softmax(sides, normaliser.operands[0][positions(weights)])
        values, highest = multiplied(shared), blocks.along("ReduceMax", offsets, keeps_axis=False)
        is_empty = blocks.map("Less", highest, _ABSORBING, dtype=BOOL)
        counts = blocks.map("Where", is_empty, 0, blocks.map("Exp", blocks.map("Sub", offsets, highest)))
        even = blocks.along("Softmax", offsets, keeps_axis=True)
        even = even if for_nan is None else blocks.map("Where", blocks.map("IsNaN", even, dtype=BOOL), for_nan, even)
        when_empty = is_empty, blocks.product(even[None], values)[0]
    else:
        scores, factor, values = weights, 1, multiplied(each for each in shared if varies(each, 1))
        counts = multiplied([each[:, 0] for each in shared if not varies(each, 1)] or [ones])

    (inputs, (first, *layers)), terms = chain_of(sides, scores, factor), _Terms(sides)
    for column, row in zip(inputs.T, first.weight, strict=True):
        terms.add(column, row)
    products, units = list(terms.of_product), len(first.bias)
    summed = [tuple(each) for each in sides.resolved(values).T.tolist()]
    query = _extended([each for each, _ in products], list(terms.of_query))
    interest = _extended([each for _, each in products], summed)
    columns = _extended(interest, list(terms.of_entry))
    layers = [replace(first, weight=_matrix(products, terms.of_product, units)), *layers]
    folded = FoldedUnit(
        _matrix(query, terms.of_query, units), _matrix(columns, terms.of_entry, units), tuple(map(_in_float32, layers))
    )
    entries = np.stack([*columns, counts, blocks.constant(np.arange(len(counts)), FLOAT)], axis=1)
    return Unit(
        block, np.array(query), entries, len(interest), list(map(interest.index, summed)), folded, softmax, when_empty
    )


def units_in(sides: Sides, outputs: Cells) -> list[Unit]:
    """All run at once, so one whose query needs another's interest stays in the graph."""
    units: list[Unit] = []
    for block in needed(sides.blocks, outputs) if sides.user_width else ():
        with suppress(NotAUnit):
            if block.dtype == FLOAT:
                unit = _unit(sides, block)
                if {each.block for each in units}.isdisjoint(needed(sides.blocks, unit.query)):
                    units.append(unit)
    return units
