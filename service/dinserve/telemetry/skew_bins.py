"""The bins in which traffic is compared with a training summary, and which of them may raise the alert.

A bin's name holds no value: `1` to `10` are numbers in rising order, or the commonest ids by rank.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinserve.bundle.summary import Distribution, Histogram, bins_of

_STEPS = 10  # Half of the summary's, since each bin is three series.
_ROUNDING = 2e-7  # A caller's float32 of a common value must not fall into the bin below it.
_SHARE_OF_A_CLOSED_SET = 0.5  # If the summary's ids have less, as items' and users' do, new ones are to be expected.

Shares = NDArray[np.float64]


class Bins:
    names: list[str]
    expected: Shares
    """For each, the greater of its shares in the training and the test period."""
    judged: NDArray[np.bool_]
    """Those that honest traffic doesn't crowd into."""

    def count(self, values: Sequence[Any], unknown: Collection[Any]) -> NDArray[Any]:
        """How many of these raw values each bin has. `unknown` has the request's ids that the model lacks."""
        raise NotImplementedError


class NumberBins(Bins):
    def __init__(self, periods: Sequence[Distribution], grows: bool = False) -> None:
        """`periods` begins with training's. What `grows` with a user's past is judged only for being smaller."""
        training = periods[0].numbers or Histogram(edges=(0.0,), shares=(0.0, 0.0))
        starts = np.cumsum([0, *training.shares[:-1]])
        steps = np.r_[-1, np.floor(starts[1:-1] * _STEPS + 0.25).clip(max=_STEPS - 1), _STEPS]
        _, firsts, merged = np.unique(steps, return_index=True, return_inverse=True)
        edges = np.array(training.edges)[firsts[1:] - 1]
        self._edges = edges + np.r_[-abs(edges[:-1]), abs(edges[-1])] * _ROUNDING
        self._edges = np.r_[self._edges, np.inf]  # NaN sorts last.

        def shares(period: Distribution) -> Shares:
            numbers = np.bincount(merged, period.numbers.shares) if period.numbers else np.zeros(len(firsts))
            return np.append(numbers * (1 - period.null), period.null)

        self.names = ["below", *map(str, range(1, len(edges))), "above", "null"]
        self.expected = np.maximum.reduce([shares(each) for each in periods[: None if periods[0].numbers else 1]])
        self.judged = np.r_[starts[firsts] < 0.5 if grows else np.ones(len(firsts), bool), True]
        if periods[0].follows_time and not grows:
            self.judged[1:-2] = False

    def count(self, values: Sequence[Any], unknown: Collection[Any]) -> NDArray[Any]:
        return np.bincount(bins_of(self._edges, np.array(values, np.float64)), minlength=len(self.names))


class IdBins(Bins):
    def __init__(self, periods: Sequence[Distribution]) -> None:
        training = periods[0]
        named = list(training.ids)[:_STEPS]
        self._places: dict[str | None, int] = {text: place for place, text in enumerate([*named, None])}

        def shares(period: Distribution) -> Shares:
            listed = [*(period.ids.get(text, 0.0) for text in named), period.null, period.unknown or 0.0]
            return np.array([*listed, max(1 - sum(listed), 0)])

        self.names = [*map(str, range(1, len(named) + 1)), "null", "unknown", "other"]
        self.expected = np.maximum.reduce([shares(each) for each in periods])
        is_closed = sum(training.ids.values()) >= _SHARE_OF_A_CLOSED_SET * (1 - training.null)
        is_steady = not training.follows_time
        self.judged = np.array([*[is_steady] * len(named), True, is_closed, is_closed and is_steady])

    def count(self, values: Sequence[Any], unknown: Collection[Any]) -> NDArray[Any]:
        other, lacked = len(self.names) - 1, set(map(str, unknown))
        texts = [each if each is None else str(each) for each in values]
        places = [self._places.get(text, other - (text in lacked)) for text in texts]
        return np.bincount(places, minlength=len(self.names))
