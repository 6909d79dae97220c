"""Whether a model is worth serving, and why."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from dinexport.evaluation import TITLES, Metrics
from dinexport.intervals import FEWEST_USERS
from dinexport.training.judging.leaks import Leak

Outcome = Literal["leak", "behind", "unproven", "ahead"]
_HEADLINES: dict[Outcome, str] = {  # The worst comes first.
    "leak": "Don't serve this model: a feature nearly gives the label away.",
    "behind": "Don't serve this model: it is worse than item popularity.",
    "unproven": "Don't serve this model: the test rows don't show that it beats item popularity.",
    "ahead": "This model beats item popularity.",
}
_LEAK_ADVICE = "If it is an outcome of the impression, only histories may have it."
_JUDGED = ("auc", "frozen_gauc")
_CHANCE = 0.5
_MOST_MISCALIBRATION = 1.25


class _Finding(NamedTuple):
    outcome: Outcome
    reason: str


def _lead(key: str, lead: Metrics) -> _Finding:
    if not (interval := lead["intervals"][key]):
        return _Finding("unproven", f"{TITLES[key]} can't be judged on fewer than {FEWEST_USERS} users")
    low, high = interval
    figures = f"{lead[key]:+.4f} ({low:+.4f} to {high:+.4f})"
    if low > 0:
        return _Finding("ahead", f"{TITLES[key]} is above popularity's, at {figures}")
    if high < 0:
        return _Finding("behind", f"{TITLES[key]} is below popularity's, at {figures}")
    return _Finding("unproven", f"{TITLES[key]} is within noise of popularity's, at {figures}")


def _against_popularity(compared: dict[str, Metrics]) -> _Finding:
    """Clearly ahead in one figure, clearly behind in none, and clearly above chance, which popularity may not be."""
    model = compared["model"]
    if model["auc"] is None:
        return _Finding("unproven", "the test rows don't have both classes: set an earlier split.test_from")
    outcomes, reasons = zip(*(_lead(key, compared["lead"]) for key in _JUDGED), strict=True)
    reason = "; ".join(reasons)
    if "behind" in outcomes:
        return _Finding("behind", reason)
    if "ahead" not in outcomes:
        return _Finding("unproven", reason)
    ahead = [key for key, outcome in zip(_JUDGED, outcomes, strict=True) if outcome == "ahead"]
    if all(model["intervals"][key][0] <= _CHANCE for key in ahead):
        return _Finding("unproven", f"{reason}; but it isn't clearly above chance, which is {_CHANCE}")
    return _Finding("ahead", reason)


def cautions(label: str, by_period: dict[str, Metrics]) -> Iterator[str]:
    """Scores can rank well and still be wrong to bid with. These don't decide a verdict, since traffic does shift."""
    for period, figures in by_period.items():
        low, high = figures["intervals"]["predicted_over_observed"] or (1, 1)
        if low > _MOST_MISCALIBRATION or high < 1 / _MOST_MISCALIBRATION:
            yield (
                f"Don't bid with the scores of {label} yet: in the {period} period they add up to "
                f"{figures['predicted_over_observed']:.2f} times its positives ({low:.2f} to {high:.2f})."
            )


def verdict(by_label: dict[str, dict[str, Metrics]], leaks: list[Leak]) -> dict[str, Any]:
    """From each label's test figures, as `Period.compared` gives them. Every label must pass."""
    findings = [_Finding("leak", f"{each} {_LEAK_ADVICE}") for each in leaks]
    for label, compared in by_label.items():
        outcome, reason = _against_popularity(compared)
        findings.append(_Finding(outcome, f"For {label}, {reason}."))
    findings.sort(key=lambda each: list(_HEADLINES).index(each.outcome))
    worst = findings[0].outcome
    return {
        "passed": worst == "ahead",
        "outcome": worst,
        "headline": _HEADLINES[worst],
        "reasons": [each.reason for each in findings],
        "leaks": [each._asdict() for each in leaks],
    }
