"""The requests on which a model's own graph is proven."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from dinexport.export.checks import probe_requests
from dinexport.tracing.examples import matrix
from dinexport.tracing.ranker import Rows
from dinserve.bundle.features import DenseFeature, Features, MultiIdFeature
from dinserve.scoring.dense import raw_values
from dinserve.scoring.sampling import RequestSampler

_LONGEST = 1000


def probe_bodies(features: Features, example: Rows) -> Iterator[bytes]:
    """The usual ones, then some with the example's numbers, with full lists, and with every feature shared."""
    yield from probe_requests(features)
    sampler, random = RequestSampler(features, seed=2), np.random.default_rng(0)
    bound = {name for group in features.equally_long for name in group}

    def numbers(feature: DenseFeature, count: int) -> list[Any]:
        seen = matrix(example[feature.name]).reshape(-1, feature.width).astype(np.float64)
        return raw_values(feature, random.choice(seen, count))

    def request(candidates: int, history: int) -> dict[str, Any]:
        body = sampler.request(candidates, history)
        for name, feature in features.by_name.items():
            if isinstance(feature, DenseFeature) and name not in features.lengths_of:
                section = next(each for each in body.values() if name in each)
                is_one = section is body["user"]
                section[name] = numbers(feature, 1)[0] if is_one else numbers(feature, len(section[name]))
        return body

    for sizes in [(1, _LONGEST), (7, 2), (8, 5), (13, _LONGEST)]:
        yield json.dumps(request(*sizes)).encode()

    full = request(4, _LONGEST)
    for each in features.inputs:
        if isinstance(each, MultiIdFeature) and each.name not in bound and each.max_length <= _LONGEST:
            for ids in [full["user"][each.name]] if each.name in full["user"] else full["candidates"][each.name]:
                ids[:] = (ids * each.max_length)[: each.max_length]
    yield json.dumps(full).encode()

    shared = request(3, 3)
    for name in list(shared["candidates"])[1:]:
        shared["user"][name] = shared["candidates"].pop(name)[0]
    yield json.dumps(shared).encode()
