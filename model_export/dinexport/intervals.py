"""How far a figure would move with other users: 95% intervals from resampling them.

A user's rows go together, so resampling rows would give intervals that are too narrow.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinexport.evaluation import Ratio

Interval = tuple[float, float]
FEWEST_USERS = 10
_RESAMPLES = 1000
_MOST_GROUPS = 2000


class Resamples:
    """Seeded, so the same rows give the same intervals."""

    def __init__(self, users: NDArray[Any]) -> None:
        """`users` numbers each row's user from 0. Many users are first dealt into groups, and those are resampled."""
        random, self._users = np.random.default_rng(0), users
        count = int(users.max(initial=0)) + 1
        self._size = size = min(count, _MOST_GROUPS)
        self._groups = (random.permutation(count) % size)[users]
        self._draws = random.multinomial(size, np.full(size, 1 / size), _RESAMPLES).astype(np.float64)

    def interval(self, figure: Ratio) -> Interval | None:
        """None if too few users count in the figure."""
        if np.count_nonzero(np.bincount(self._users, figure.denominators)) < FEWEST_USERS:
            return None
        numerators, denominators = (self._draws @ np.bincount(self._groups, each, self._size) for each in figure)
        low, high = np.quantile(numerators[denominators > 0] / denominators[denominators > 0], [0.025, 0.975])
        return float(low), float(high)
