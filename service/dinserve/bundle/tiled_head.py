"""The candidates' side of a head as steps for the CPU's tile kernel, which takes many candidates through each at once.

A slot holds one number for each of those candidates. Steps name their slots, so moving data costs nothing.
"""

import io
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Floats, Ints, archive

UNITS_AT_ONCE = 4


class Op(IntEnum):
    """A step does its operation for each of its lines of indices, which start with the result. Bundles store these."""

    INPUT = 0  # Then a column of the candidate's row
    SHARED = 1  # Then a column of what the user's side gave
    CONSTANT = 2  # Then a place in the parameters
    LAYER = 3  # All the units' results, then what each starts from, then the inputs
    DOT = 4  # Then what it starts from, and pairs to multiply
    MAX = 5  # Of any number
    ADD = 6
    SUBTRACT = 7
    MULTIPLY = 8
    DIVIDE = 9
    GREATER = 10  # 1 or 0
    WHERE = 11
    EXP = 12  # Only of what is at most 0
    SIGMOID = 13
    SQRT = 14
    LOG = 15


class TiledHead(NamedTuple):
    steps: Ints
    """Rows of: the operation, its lines, their length, its results in a line, and where its weights start.

    A layer's weights are [units / UNITS_AT_ONCE, inputs, UNITS_AT_ONCE].
    """
    indices: NDArray[np.int32]
    """All the steps' lines, one after another."""
    parameters: Floats
    outputs: Ints
    """The slots of the logits."""
    slots: int
    shared: bytes
    """A graph from `user` to `shared`, or nothing if no step reads that."""

    def to_bytes(self) -> bytes:
        return archive(self._asdict() | {"slots": np.array(self.slots), "shared": np.frombuffer(self.shared, np.uint8)})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data)) as saved:
            return cls(**{**saved, "slots": int(saved["slots"]), "shared": saved["shared"].tobytes()})
