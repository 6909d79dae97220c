"""Random requests for a traced model, each with the padded rows that the model itself is given."""

from typing import NamedTuple

import numpy as np
import torch

from dinserve.bundle.reader import Bundle
from dinserve.engines.probes import differences
from dinserve.scoring.model import Model, scores_in, without_waiting


class Ids(NamedTuple):
    count: int
    max_length: int = 0
    fewest: int = 0

    def draw(self, rng, length=None):
        if not self.max_length:
            return int(rng.integers(self.count))
        length = rng.integers(self.fewest, self.max_length + 1) if length is None else length
        return rng.integers(1, self.count, length).tolist()


class Numbers(NamedTuple):
    width: int = 1
    max_length: int = 0

    def draw(self, rng, length=None):
        numbers = rng.random(self.width if length is None else length).round(3).tolist()
        return numbers[0] if self.width == 1 and length is None else numbers


class Traffic(NamedTuple):
    user: dict
    candidate: dict
    history: dict

    def request(self, rng, count, length, mixed=False):
        """`mixed` sends the user's features for each candidate."""
        candidates = self.candidate | (self.user if mixed else {})
        return {
            "user": {name: each.draw(rng) for name, each in self.user.items() if not mixed},
            "history": {name: each.draw(rng, min(length, each.max_length)) for name, each in self.history.items()},
            "candidates": {name: [each.draw(rng) for _ in range(count)] for name, each in candidates.items()},
        }

    def rows(self, request, left=False, filler=0):
        """With `NAME_len` for each list."""
        count = len(next(iter(request["candidates"].values())))
        shared = {name: [value] * count for name, value in (request["user"] | request["history"]).items()}
        rows = {}
        for name, values in (request["candidates"] | shared).items():
            kind = (self.user | self.candidate | self.history)[name]
            if kind.max_length:
                rows[f"{name}_len"] = torch.tensor([len(each) for each in values])
                gaps = [[filler if isinstance(kind, Ids) else 0] * (kind.max_length - len(each)) for each in values]
                values = [gap + each if left else each + gap for gap, each in zip(gaps, values, strict=True)]
            rows[name] = torch.tensor(values, dtype=torch.int64 if isinstance(kind, Ids) else torch.float32)
        return rows

    def batch(self, lengths=(3, 1, 100, 2), **padding):
        rng = np.random.default_rng(5)
        parts = [self.rows(self.request(rng, 1, length), **padding) for length in lengths]
        return {name: torch.cat([each[name] for each in parts]) for name in parts[0]}


def assert_serves(path, traffic, score, shortest=0, **padding):
    """Each request alone, then all in one call. `score` gives the model's own [rows] or [rows, outputs]."""
    served, rng = Model(Bundle.open(path)), np.random.default_rng(1)
    sizes = [(1, 2, False), (5, shortest, False), (30, 100, False), (4, 3, True), (2, 1, False)]
    requests, expected = [traffic.request(rng, *each) for each in sizes], []
    for request in requests:
        twice = {name: torch.cat([each, each]) for name, each in traffic.rows(request, **padding).items()}
        with torch.no_grad():
            expected.append(score(twice).double().squeeze().chunk(2)[0].numpy())
        assert differences(scores_in(served.predict(request)), expected[-1]).max() <= 1e-5
    jobs = [job for each in requests for job in without_waiting(served.prepare(served.parse(each)))[0].jobs]
    together, expected = served.engine.run(list(map(served.engine.encode, jobs))), np.concatenate(expected)
    assert differences(together, expected).max() <= 1e-5
    assert np.median(np.abs(expected - np.median(expected, 0)), 0).min() > 1e-4  # They would show a fault.
    return served
