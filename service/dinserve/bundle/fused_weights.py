"""An attention unit's weights in the form that fused kernels read, on any device.

The first layer of an MLP over [q, k, q-k, q*k] splits exactly into a term of the candidate, a term of the
history entry and a term of their product. Batch norm is folded into the layer before it.
"""

import io
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from dinserve.arrays import Floats, archive


class Activation(IntEnum):
    """What follows a layer, in terms of its per-unit `shape` rows (a, b, s, t). Bundles store the numbers."""

    NONE = 0
    LEAKY = 1  # x if x > 0, else a x: ReLU and PReLU
    SIGMOID = 2  # a + b sigmoid(s x + t): sigmoid and tanh
    GATED = 3  # x (a + b sigmoid(s x + t)): Dice and SiLU
    ROW_GATED = 4  # x (a + b sigmoid(c / sqrt(sum(c c + t)))), c = x - mean(x) over the layer's units
    LEAKY_BY_POSITION = 5  # LEAKY, where row p of `shape` holds the slopes at position p of the history
    ROW_NORMED = 6  # c / sqrt(mean(c c + t)), with c as above: a layer norm before its gain and shift


@dataclass(frozen=True)
class FoldedLayer:
    weight: Floats  # [inputs, units]
    bias: Floats  # [units]
    activation: Activation
    shape: Floats  # [4 or positions, units]


@dataclass(frozen=True)
class FoldedUnit:
    """The first layer computes `q @ query + entry @ entry + (q[:n] * entry[:n]) @ weight + bias`.

    Its `weight` has n rows, and none for additive attention. The last layer has one unit.
    """

    query: Floats  # [query width, first layer's units]
    entry: Floats  # [entry width, first layer's units]
    layers: tuple[FoldedLayer, ...]

    def to_bytes(self) -> bytes:
        arrays = {
            f"{name}{index}": getattr(layer, name)
            for index, layer in enumerate(self.layers)
            for name in ("weight", "bias", "shape")
        }
        activations = np.array([layer.activation for layer in self.layers], np.int64)
        return archive({"query": self.query, "entry": self.entry, "activations": activations, **arrays})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data)) as saved:
            layers = tuple(
                FoldedLayer(saved[f"weight{i}"], saved[f"bias{i}"], Activation(kind), saved[f"shape{i}"])
                for i, kind in enumerate(saved["activations"].tolist())
            )
            return cls(saved["query"], saved["entry"], layers)
