"""A monotone correction of a model's logits."""

import json
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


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
