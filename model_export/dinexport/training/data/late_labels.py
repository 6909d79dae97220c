"""Outcomes that follow a click after a while, as a purchase does."""

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Ints

_FEWEST_BLANKS = 10  # So many clicks in a row without a 0 are no chance gap.


def still_arriving(outcomes: NDArray[np.int8], clicks: NDArray[np.int8], times: Ints) -> NDArray[np.bool_]:
    """The newest rows, if no click among them has been given a 0 yet. Both labels are -1 where they are unknown.

    A log writes a 1 as soon as it comes, and a 0 only once the wait is over. So what it knows of these rows is no fair
    sample of them, and a model would learn that every click converts.
    """
    clicked = clicks == 1
    newest = (clicks >= 0) & (times > times[clicked & (outcomes == 0)].max(initial=times.min() - 1))
    is_waiting = (outcomes[clicked] >= 0).any() and (outcomes[clicked & newest] < 0).sum() >= _FEWEST_BLANKS
    rows: NDArray[np.bool_] = newest & is_waiting
    return rows
