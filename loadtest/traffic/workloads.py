"""The traffic that load tests and benchmarks send."""

from typing import Any, NamedTuple

import numpy as np
import orjson

from dinserve.bundle.features import Features
from dinserve.scoring.sampling import RequestSampler

_HISTORY_SIGMA = 0.6


class Workload(NamedTuple):
    candidates: int
    mean_history: int


WORKLOADS = {"small": Workload(20, 20), "standard": Workload(200, 50), "large": Workload(1000, 200)}


def requests(features: Features, workload: Workload, count: int, seed: int | None) -> list[dict[str, Any]]:
    """History lengths are log-normal around the workload's mean, up to the model's maximum."""
    sampler = RequestSampler(features, seed)
    lengths = np.random.default_rng(seed).lognormal(-(_HISTORY_SIGMA**2) / 2, _HISTORY_SIGMA, count)
    lengths *= workload.mean_history / lengths.mean()
    return [sampler.request(workload.candidates, max(1, round(length))) for length in lengths]


def request_bodies(features: Features, workload: Workload, count: int, seed: int | None) -> list[bytes]:
    return list(map(orjson.dumps, requests(features, workload, count, seed)))
