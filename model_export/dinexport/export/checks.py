"""Comparing a bundle's scores with those that it must reproduce."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dinserve.bundle.features import Features, IdFeature, MultiIdFeature
from dinserve.engines.probes import TOLERANCE, differences
from dinserve.errors import ExportError, RequestError
from dinserve.json_lines import read_json_lines
from dinserve.request.parsing import Request
from dinserve.scoring.dense import raw_values
from dinserve.scoring.model import Model, scores_in
from dinserve.scoring.sampling import RequestSampler

_LARGE = 1000


class Mismatch(ExportError):
    """The bundle doesn't score as `original` does."""

    def __init__(self, message: str, original: str = "") -> None:
        super().__init__(message)
        self.original = original


class Expected(NamedTuple):
    label: str
    body: bytes
    scores: NDArray[np.float64]
    """[candidates], or [candidates, outputs] if the model has several."""


class Witness(NamedTuple):
    """A request whose scores matched."""

    body: bytes
    telling: list[int]
    """The candidates whose scores aren't saturated, which would match under many a wrong setting."""
    longest_history: int | None
    """None if a history has under two entries, which says as little about attention."""


def probe_requests(features: Features) -> Iterator[bytes]:
    """Requests that reach each rule: empty, short and full histories, empty lists, id 0, unusual numbers."""
    if features.user:
        sampler = RequestSampler(features, seed=1)
        yield from (json.dumps(sampler.request(*sizes)).encode() for sizes in [(1, 4), (6, 0), (11, 1000)])
    sampler = RequestSampler(features.model_copy(update={"user": ()}))
    longest = max((history.max_length for history in features.histories), default=0)
    for candidates, history in [(2, 0), (1, 1), (5, 2), (9, 3), (17, min(longest // 2, 30)), (3, longest)]:
        yield json.dumps(sampler.request(candidates, min(history, 1000))).encode()

    def zero(name: str) -> int | str:
        """A vocabulary may lack it, and a framework can't be asked about an id that has no row."""
        feature = features.by_name[name]
        assert isinstance(feature, IdFeature)
        if feature.coding.kind == "vocabulary" and features.tables[feature.table].unknown_row is None:
            return next(iter(feature.coding.examples), 0)
        return 0

    bound = {name for group in features.equally_long for name in group}
    request = sampler.request(4, 6)
    for feature in features.inputs:
        if isinstance(feature, MultiIdFeature) and feature.name not in bound:
            lists = request["candidates"][feature.name]
            lists[0], lists[1], lists[2] = [], [zero(feature.name), *lists[1][1:]], lists[2][:1] * feature.max_length
    for index, each in enumerate(features.history_features):
        if ids := request["history"][each.name]:
            ids[index % len(ids)] = zero(each.name)
    request["user"] = {name: {} if isinstance(each, dict) else zero(name) for name, each in request["user"].items()}
    yield json.dumps(request).encode()

    for dense in (each for each in features.sent_inputs if each.kind == "dense"):
        request = sampler.request(4, 3)
        numbers = np.outer([0, -3, 8, 25], np.linspace(0.9, 0.2, dense.width))
        request["candidates"][dense.name] = raw_values(dense, np.abs(numbers).round() if dense.whole else numbers)
        yield json.dumps(request).encode()


def read_expected(path: Path, output_names: Sequence[str] = ()) -> list[Expected]:
    """JSON lines, each with a `request` and its `scores`, or with all its `outputs` by name if there are several."""
    expected, several = [], len(output_names) > 1
    for label, record in read_json_lines(path, ExportError):
        try:
            given = [record["outputs"][name] for name in output_names] if several else [record["scores"]]
            columns = [np.array(each, np.float64).ravel() for each in given]
            scores = np.stack(columns, 1) if several else columns[0]
            expected.append(Expected(label, json.dumps(record["request"]).encode(), scores))
        except (ValueError, TypeError, KeyError):
            outputs = ", ".join(f'"{name}": [...]' for name in output_names)
            wanted = f'"outputs": {{{outputs}}}' if several else '"scores": [...]'
            raise ExportError(f'{label}: expected {{"request": {{...}}, {wanted}}}') from None
    return expected


def compare(model: Model, expected: Sequence[Expected], original: str, advice: str) -> list[Witness]:
    """Raises unless every score matches. Returns the requests that have a telling one."""
    witnesses = []
    for label, body, wanted in expected:
        try:
            request = model.parse(body)
            reply = model.predict(body)
        except RequestError as error:
            raise ExportError(f"{label}: {error}") from None
        if len(wanted) != request.count:
            raise ExportError(f"{label}: {len(wanted)} scores for {request.count} candidates")
        if not request.count:
            continue
        compared = np.ones(request.count, bool)
        for reason, positions in reply.get("degraded", {}).items():
            if reason.startswith("empty:"):  # There the frameworks saturate, and we depart on purpose.
                compared[positions] = False
        scores, wanted = scores_in(reply).reshape(request.count, -1), wanted.reshape(request.count, -1)
        for at, place in np.argwhere(compared[:, None] & ~(differences(scores, wanted) <= TOLERANCE))[:1]:
            output = f", {model.features.output_names[place]}" if wanted.shape[1] > 1 else ""
            raise Mismatch(
                f"{label}, candidate {at}{output}: the bundle scores {scores[at, place]:.7f} and {original} "
                f"{wanted[at, place]:.7f} (allowed difference: {TOLERANCE:g}). "
                f"{advice}{_on_rounding(model.features, request)}",
                original,
            )
        probabilities = wanted[:, [each.is_probability for each in model.features.outputs] or [True]]
        compared &= (np.abs(probabilities - 0.5) < 0.5 - 10 * TOLERANCE).any(1) | (not probabilities.size)
        lengths = {each: len(request.columns[each.features[0].name]) for each in model.features.histories}
        attends = all(length >= min(2, history.max_length) for history, length in lengths.items())
        if telling := np.flatnonzero(compared).tolist():
            witnesses.append(Witness(body, telling, max(lengths.values(), default=0) if attends else None))
    return witnesses


def _on_rounding(features: Features, request: Request) -> str:
    for feature in features.sent_inputs:
        if feature.kind == "dense" and not feature.scaling:
            values = [np.array(each, float) for each in request.columns[feature.name]]
            if any(np.any(np.abs(each) > _LARGE) for each in values):
                return (
                    f" Or the cause is {feature.name}: values over {_LARGE} lose so many digits in float32 that the "
                    "framework may not reproduce its own scores. Scale them before training."
                )
    return ""
