"""Comparing a bundle's scores with those that it must reproduce."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dinserve.errors import ExportError, RequestError
from dinserve.features import Features, MultiIdFeature
from dinserve.model import Model
from dinserve.probes import TOLERANCE
from dinserve.sampling import RequestSampler


class Expected(NamedTuple):
    label: str
    body: bytes
    scores: NDArray[np.float64]


def probe_requests(features: Features) -> Iterator[bytes]:
    """Requests that reach each rule: empty, short and full histories, empty lists, and id 0 in each feature."""
    sampler = RequestSampler(features)
    longest = max((history.max_length for history in features.histories), default=0)
    for candidates, history in [(2, 0), (1, 1), (5, 2), (9, 3), (17, min(longest // 2, 30)), (3, longest)]:
        yield json.dumps(sampler.request(candidates, min(history, 1000))).encode()

    bound = {name for group in features.same_length for name in group}
    request = sampler.request(4, 6)
    for feature in features.inputs:
        if isinstance(feature, MultiIdFeature) and feature.name not in bound:
            lists = request["candidates"][feature.name]
            lists[0], lists[1], lists[2] = [], [0, *lists[1][1:]], lists[2][:1] * feature.max_length
    for index, each in enumerate(features.history_features):
        if ids := request["history"][each.name]:
            ids[index % len(ids)] = 0
    request["user"] = dict.fromkeys(request["user"], 0)
    yield json.dumps(request).encode()


def read_expected(path: Path) -> list[Expected]:
    """JSON lines, each with a `request` and its `scores`."""
    expected = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        label = f"{path} line {number}"
        try:
            record: Any = json.loads(line)
            scores = np.array(record["scores"], np.float64).ravel()
            expected.append(Expected(label, json.dumps(record["request"]).encode(), scores))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            form = '{"request": {...}, "scores": [...]}'
            raise ExportError(f"{label}: expected {form} on one line, in UTF-8 ({error!r})") from None
    return expected


def compare(model: Model, expected: Sequence[Expected], source: str, advice: str) -> None:
    for label, body, wanted in expected:
        try:
            request = model.parse(body)
            reply = model.predict(body)
        except RequestError as error:
            raise ExportError(f"{label}: {error}") from None
        if len(wanted) != request.count:
            raise ExportError(f"{label}: {len(wanted)} scores for {request.count} candidates")
        compared = np.ones(request.count, bool)
        for reason, positions in reply.get("degraded", {}).items():
            if reason.startswith("empty:"):  # There the frameworks saturate, and we depart on purpose.
                compared[positions] = False
        wrong = compared & ~(np.abs(reply["scores"] - wanted) <= TOLERANCE)
        if wrong.any():
            at = int(wrong.argmax())
            raise ExportError(
                f"{label}, candidate {at}: the bundle scores {reply['scores'][at]:.7f} and {source} "
                f"{wanted[at]:.7f} (allowed difference: {TOLERANCE:g}). {advice}"
            )


def check_is_telling(model: Model, expected: Sequence[Expected], source: str) -> None:
    """Short histories and saturated scores match under many a wrong config, so they verify nothing."""
    for _, body, scores in expected:
        columns = model.parse(body).columns
        attends = all(
            len(columns[history.features[0].name]) >= min(2, history.max_length) for history in model.features.histories
        )
        if attends and np.any(np.abs(scores - 0.5) < 0.5 - 10 * TOLERANCE):
            return
    raise ExportError(
        f"{source} can't show a wrong export: no request has both a history of two or more entries and a "
        "score between 0.0001 and 0.9999"
    )
