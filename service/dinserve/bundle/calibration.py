"""A monotone correction of the logits of one of a model's outputs."""

import json
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


def calibration_roles(output_names: Sequence[str]) -> list[str]:
    """Of each output's file. The first's is the same whether it has a name or not."""
    return ["calibration", *(f"calibration/{name}" for name in output_names[1:])]


class Calibration(NamedTuple):
    """What is added to a logit: `shifts` at the `knots`, a straight line between them, and the nearest one outside."""

    knots: list[float]
    shifts: list[float]
    description: str

    def __call__(self, logits: NDArray[np.floating]) -> NDArray[np.float64]:
        return np.asarray(logits + np.interp(logits, self.knots, self.shifts))

    def to_bytes(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**json.loads(data))
