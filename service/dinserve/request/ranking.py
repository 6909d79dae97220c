"""Ranking scored candidates, for the server and the client alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dinserve.arrays import Floats

_IMPRESSIONS = 1000


class Ranking(NamedTuple):
    bids: Sequence[float] | None = None
    alpha: float | None = None
    top_k: int | None = None

    def of(self, scores: Floats) -> dict[str, Any]:
        """`order`, and `ecpm` if there are bids. Ties keep the order sent."""
        added: dict[str, Any] = {}
        if self.bids is not None:
            weighed = scores.astype(np.float64) ** (1 if self.alpha is None else self.alpha)
            added["ecpm"] = _IMPRESSIONS * weighed * np.asarray(self.bids, np.float64)
        return added | {"order": np.argsort(-added.get("ecpm", scores), kind="stable")[: self.top_k].copy()}
