"""Undoing the down-sampling of negatives in training."""

import math
from collections.abc import Mapping, Sequence

from dinserve.bundle.calibration import Calibration, calibration_roles
from dinserve.bundle.features import Output
from dinserve.errors import ExportError

type NegativeRate = float | Mapping[str, float]
"""The share of negatives that training kept. For a model with several probabilities it is by the output's name."""


def check_rates(given: NegativeRate) -> None:
    for rate in given.values() if isinstance(given, Mapping) else [given]:
        if not 0 < rate <= 1:
            raise ExportError(
                "--negative-rate is the share of unclicked rows that training kept: above 0, and at most 1"
            )


def corrections(given: NegativeRate, outputs: Sequence[Output]) -> dict[str, Calibration]:
    """By the role of each one's file."""
    check_rates(given)
    outputs = outputs or [Output(name="scores")]
    roles = dict(zip(outputs, calibration_roles([each.name for each in outputs]), strict=True))
    probabilities = {each.name: role for each, role in roles.items() if each.is_probability}
    choices = ", ".join(probabilities) or "none"
    if not isinstance(given, Mapping):
        if given != 1 and len(probabilities) != 1:
            raise ExportError(
                "name the output whose negatives were sampled, as in --negative-rate NAME=0.1 or "
                f"negative_rate={{NAME: 0.1}}. The model's probabilities are: {choices}"
            )
        given = dict.fromkeys(probabilities, given)
    if unknown := given.keys() - probabilities.keys():
        raise ExportError(f"a negative rate is given for {min(unknown)!r}. The model's probabilities are: {choices}")
    return {
        probabilities[name]: Calibration([0], [math.log(rate)], f"for a negative rate of {rate:g}")
        for name, rate in given.items()
        if rate != 1
    }
