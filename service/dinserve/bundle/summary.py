"""How a model's features and scores were distributed in its log, for comparing traffic with.

It is a file of its own, which no request reads and no caller is shown.
"""

import json
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, FiniteFloat

from dinserve.arrays import Ints
from dinserve.bundle.calibration import Calibration
from dinserve.bundle.features import Frozen

FORMAT_VERSION = 1
_STEPS = 20


def bins_of(edges: ArrayLike, numbers: ArrayLike) -> Ints:
    """For the trainer and the server alike: how many of the edges each number has reached."""
    return np.asarray(np.searchsorted(np.asarray(edges), np.asarray(numbers), "right"))


class Histogram(Frozen):
    """It has a share for each of `bins_of` its edges, and so one more share than there are edges."""

    edges: tuple[FiniteFloat, ...]
    shares: tuple[float, ...]

    @classmethod
    def of(cls, numbers: NDArray[Any], like: Self | None = None) -> Self:
        """In the bins of `like`, or else between its own quantiles, with an empty bin beyond each end."""
        numbers = numbers.astype(np.float64)
        if like:
            edges = np.array(like.edges)
        else:
            edges = np.unique(np.quantile(numbers, np.linspace(0, 1, _STEPS + 1), method="inverted_cdf"))
            edges = np.r_[edges, np.nextafter(edges[-1], np.inf)]
        counts = np.bincount(bins_of(edges, numbers), minlength=len(edges) + 1)
        return cls(edges=tuple(edges.tolist()), shares=tuple((counts / len(numbers)).tolist()))

    def quantile(self, share: float) -> float:
        """The lower edge of its bin. That is exact for a multiple of 5% of the numbers that chose the edges."""
        return self.edges[int(np.searchsorted(np.cumsum(self.shares[1:-1]), share - self.shares[0] - 1e-9))]

    def calibrated(self, calibration: Calibration) -> Self:
        """Of probabilities. A calibration keeps their order, so it moves the edges and leaves the shares."""
        edges = np.array(self.edges).clip(1e-300, 1 - 2**-53)
        moved = 1 / (1 + np.exp(-calibration(np.log(edges / (1 - edges)))))
        return self.model_copy(update={"edges": tuple(moved.tolist())})


class Distribution(Frozen):
    """Of raw values, with the catalogue's filled in. For lists, shares are of all their entries."""

    null: float = 0.0
    unknown: float | None = None
    """The share of ids that the vocabulary lacks."""
    ids: dict[str, float] = Field(default_factory=dict)
    """The shares of the training period's commonest ids, but for those that few users had."""
    numbers: Histogram | None = None
    """Of those that aren't null. For a history's times they are ages in seconds, and for a map the hits' counts."""
    lengths: Histogram | None = None
    """Of a list or a history, once it is cut to what the model keeps."""
    follows_time: bool = False
    """Different users tend to have one value at one moment, as with the hour or the weekday."""


class Period(Frozen):
    rows: int
    sampled: int
    """How many of them were drawn, each in proportion to its weight."""
    first: FiniteFloat
    last: FiniteFloat
    """Unix time, in seconds."""
    features: dict[str, Distribution]
    scores: tuple[Histogram, ...]
    """By the output's place. They are stored raw, and `Bundle.summary` gives them as they are served."""


class Summary(Frozen):
    format_version: int = FORMAT_VERSION
    training: Period
    test: Period | None = None
    """With the same bins and ids. It shows how far honest traffic differs, as by ids that are new.

    None if the model was trained on those rows too.
    """

    def to_bytes(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self | None:
        """None if it is of a later release. No score depends on it, so its bundle is still good."""
        stored = json.loads(data)
        return cls.model_validate(stored) if stored["format_version"] <= FORMAT_VERSION else None

    def calibrated(self, calibrations: dict[int, Calibration]) -> Self:
        def moved(period: Period) -> Period:
            scores = (
                each.calibrated(calibrations[at]) if at in calibrations else each
                for at, each in enumerate(period.scores)
            )
            return period.model_copy(update={"scores": tuple(scores)})

        return self.model_copy(update={"training": moved(self.training), "test": self.test and moved(self.test)})
