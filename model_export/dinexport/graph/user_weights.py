"""A layer over products of the candidate's cells with the user's, as a smaller layer whose weights are the user's.

The sum of `W[m, h] u[m] c[h]` is the sum of `V[h] c[h]`, and V is made once. That needs all rows to have one user.
"""

import numpy as np

from dinexport.graph.cells import Array, Block, Cells, Map
from dinexport.graph.sides import Side, Sides

_LEAST_GAIN = 3


class ByUserWeights(Block):
    """A vector of the candidate's times a matrix of the one user's."""


def by_user_weights(sides: Sides, cells: Cells, weight: Array) -> tuple[Array, Cells] | None:
    """Which of a layer's columns are such products, and their part of its outputs. None if little is saved."""
    blocks, loop = sides.blocks, cells.shape[:-1]
    factors = np.stack([cells, cells]).reshape(2, -1, len(weight))
    for block, held in blocks.grouped(by_column := factors[0].copy()):
        if isinstance(block, Map) and block.op == "Mul":
            factors[:, held] = sides.resolved(np.stack(blocks.operands_at(block, by_column[held])))
    is_shared = sides.of(factors).max(1) < Side.CANDIDATE
    if not (taken := is_shared[0] != is_shared[1]).any():
        return None
    of_user, of_candidate = np.where(is_shared[0], factors, factors[::-1]).compress(taken, 2)
    (user, user_index), (own, own_index) = (
        np.unique(each, axis=1, return_inverse=True) for each in (of_user, of_candidate)
    )
    if taken.sum() < _LEAST_GAIN * own.shape[1] or user.shape[1] * own.shape[1] > 2 * taken.sum():
        return None
    table = np.zeros((user.shape[1], own.shape[1], units := weight.shape[1]), weight.dtype)
    np.add.at(table, (user_index, own_index), weight[taken])
    matrices = blocks.linear(user, table.reshape(len(table), -1)).reshape(len(user), -1, units)
    block = ByUserWeights(dtype=weight.dtype, loop=(len(own),), core=(units,), operands=[own, matrices])
    return taken, blocks.add(block).reshape(*loop, units)
