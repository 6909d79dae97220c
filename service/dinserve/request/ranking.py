"""Ranking scored candidates, for the server and the client alike."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Floats
from dinserve.errors import InvalidRequest, field_path

FIRST_OUTPUT = "scores"
"""What any model's first output can be called, unless another has that name."""
_IMPRESSIONS = 1000


def check_output_name(name: str, outputs: Collection[str], field: str) -> None:
    if name != FIRST_OUTPUT and name not in outputs:
        expected = ", ".join(outputs or [FIRST_OUTPUT])
        raise InvalidRequest(f"the model has no output {name[:100]!r}; expected {expected}", field)


def by_name(scores: Floats, outputs: Mapping[str, Floats] | None) -> dict[str, Floats]:
    return {FIRST_OUTPUT: scores, **(outputs or {})}


class Ranking(NamedTuple):
    bids: Sequence[float] | None = None
    alpha: float | None = None
    top_k: int | None = None
    powers: Mapping[str, float] | None = None

    @classmethod
    def asked_for(cls, body: Mapping[str, Any]) -> Self | None:
        bids, top_k, powers = body.get("bids"), body.get("top_k"), body.get("powers")
        if bids is None and top_k is None and powers is None:
            return None
        return cls(bids, body.get("alpha"), top_k, powers)

    def check(self, count: int, outputs: Collection[str]) -> None:
        if self.bids is not None and len(self.bids) != count:
            raise InvalidRequest(f"expected {count} values, one for each candidate, got {len(self.bids)}", "bids")
        if self.powers is None:
            return
        if self.alpha is not None:
            raise InvalidRequest("sent with powers; expected the first output's exponent there", "alpha")
        if not self.powers:
            raise InvalidRequest("expected an exponent for at least one output", "powers")
        for name in self.powers:
            check_output_name(name, outputs, "powers")

    def of(self, scores: Floats, outputs: Mapping[str, Floats] | None = None) -> dict[str, Any]:
        """`order`, and `ecpm` if there are bids. Ties keep the order sent."""
        if outputs is None and self.powers is None:  # One probability, whose power is always finite
            worth = self._worth(scores, {})
        else:
            with np.errstate(all="ignore"):
                worth = self._worth(scores, named := by_name(scores, outputs))
            if not (is_finite := np.isfinite(worth)).all():
                raise self._refusal(scores, named, int(is_finite.argmin()))
        added = {} if self.bids is None else {"ecpm": worth}
        return added | {"order": np.argsort(-worth, kind="stable")[: self.top_k].copy()}

    def _worth(self, scores: Floats, named: Mapping[str, Floats]) -> NDArray[Any]:
        if self.powers:
            worth = np.prod([named[name].astype(np.float64) ** power for name, power in self.powers.items()], 0)
        elif self.bids is not None:
            worth = scores.astype(np.float64) ** (1 if self.alpha is None else self.alpha)
        else:
            return scores
        return np.asarray(worth if self.bids is None else _IMPRESSIONS * worth * np.asarray(self.bids, np.float64))

    def _refusal(self, scores: Floats, named: Mapping[str, Floats], at: int) -> InvalidRequest:
        factors = [(field_path("powers", name), named[name][at], power) for name, power in (self.powers or {}).items()]
        for field, value, power in factors or [("alpha", scores[at], self.alpha or 1)]:
            if (value < 0 and power % 1) or (value == 0 and power < 0):
                expected = "a whole exponent" if value else "an exponent of 0 or more"
                problem = f"candidate {at} has the value {value:g}, which has no power {power:g}"
                return InvalidRequest(f"{problem}; expected {expected}", field)
        field = "powers" if factors else "alpha"
        return InvalidRequest(f"the product overflows for candidate {at}; expected exponents nearer to 0", field)
