"""What the blanks of a later label mean: that it is still to come, that there was no click, or that it was lost."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Floats, Ints

_FEWEST_BLANKS = 10  # So many clicks in a row without a 0 are no chance gap.
_STRAY_SHARE = 0.1  # Of unclicked rows with a label, beside that of clicks. Fewer can't stand for the rest.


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


def _known_shares(is_known: NDArray[np.bool_], clicks: NDArray[Any], weights: Floats | None) -> Floats:
    """Of the unclicked rows and of the clicks, for each label in `is_known`, which is [rows, labels]."""
    by_class = np.stack([clicks == each for each in (0, 1)]) * (1.0 if weights is None else weights.astype(np.float64))
    totals = by_class.sum(1, keepdims=True)
    shares: Floats = by_class @ is_known / np.where(totals, totals, 1)
    return shares


def strays(outcomes: NDArray[np.int8], clicks: NDArray[np.int8]) -> NDArray[np.bool_]:
    """The few unclicked rows that have a label which the log otherwise gives only for clicks."""
    of_others, of_clicks = _known_shares(outcomes[:, None] >= 0, clicks, None)[:, 0]
    rows: NDArray[np.bool_] = (clicks == 0) & (outcomes >= 0) & (of_others < _STRAY_SHARE * of_clicks)
    return rows


def click_weights(targets: Floats, weights: Floats | None) -> Floats:
    """For each label: what a click counts for, beside an unclicked row, among the rows where it is known.

    A purchase that is blank for some clicks, and 0 for every other row, would otherwise seem rarer than it is.
    """
    of_others, of_clicks = _known_shares(~np.isnan(targets), targets[:, 0], weights)
    ratios: Floats = np.divide(of_others, of_clicks, out=np.ones(targets.shape[1]), where=of_others * of_clicks > 0)
    return ratios


def label_weights(targets: Floats, weights: Floats | None) -> Floats:
    """[rows, labels]: `weights`, but 0 where a label is unknown, and such that the others stand for these rows."""
    counted: Floats = np.where(targets[:, :1] == 1, click_weights(targets, weights), 1) * ~np.isnan(targets)
    return counted if weights is None else counted * weights[:, None]
