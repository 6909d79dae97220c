"""What a call returns or raises."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Floats, Ints
from dinserve.errors import DinserveError
from dinserve.request.joint_reply import own_reply
from dinserve.request.ranking import Ranking


class ClientError(DinserveError):
    """A call failed. The attributes are the server's, if it answered."""

    def __init__(
        self, message: str, status: int | None = None, code: str | None = None, field: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.field = status, code, field


class RequestRejected(ClientError):
    """The request is at fault, and would be again."""


class AccessDenied(ClientError):
    """The API key is missing or wrong."""


class VersionNotLoaded(ClientError):
    """The server doesn't have the `model` or the `model_version` that was asked for."""


class Unavailable(ClientError):
    """The server couldn't be reached or was overloaded, and no time was left to try again."""


class DeadlineExceeded(ClientError):
    """The time ran out while waiting for a connection or for the answer."""


class ServerFailed(ClientError):
    """The server failed, or what answered isn't dinserve."""


@dataclass(frozen=True)
class Weights:
    features: list[str]
    weights: Floats
    """[candidates, history entries]"""
    padding: Floats
    events: dict[str, list[Any]] | None = None
    """If the history came from the store, and the key may see them: each entry's item, time and action."""


@dataclass(frozen=True)
class Values:
    """What the model saw. Each is a dictionary as /explain sends it, with a `value` and where it came `from`."""

    user: dict[str, dict[str, Any]]
    history: dict[str, list[dict[str, Any]] | None]
    candidates: list[dict[str, dict[str, Any]] | None]


@dataclass(frozen=True)
class Prediction:
    scores: Floats
    model_version: str
    unknown: dict[str, list[int | str]]
    ignored: list[str]
    degraded: dict[str, list[int]]
    attention: dict[str, Weights]
    ecpm: NDArray[np.float64] | None = None
    order: Ints | None = None
    outputs: dict[str, Floats] = field(default_factory=dict)
    """Empty unless the model names its outputs."""
    values: Values | None = None
    """Only from `explain`."""
    models: dict[str, "Prediction"] = field(default_factory=dict)
    """If a list of models was named: each one's own."""

    @classmethod
    def joined(cls, replies: Sequence[dict[str, Any]], ranking: Ranking | None) -> Self:
        """The replies to consecutive parts of one request."""
        unknown: dict[str, dict[str, int | str]] = {}
        degraded: dict[str, list[int]] = {}
        for reply, start in zip(
            replies, accumulate((len(each["scores"]) for each in replies), initial=0), strict=False
        ):
            for name, ids in reply.get("unknown", {}).items():
                unknown.setdefault(name, {}).update({str(each): each for each in ids})
            for reason, places in reply.get("degraded", {}).items():
                degraded.setdefault(reason, []).extend(start + each for each in places)

        def join(parts: Any) -> Floats:
            return np.concatenate([np.array(each, np.float32) for each in parts])

        attention = {
            name: Weights(
                unit["features"],
                join(each["attention"][name]["weights"] for each in replies),
                join(each["attention"][name]["padding"] for each in replies),
                unit.get("events"),
            )
            for name, unit in replies[0].get("attention", {}).items()
        }
        outputs = {name: join(each["outputs"][name] for each in replies) for name in replies[0].get("outputs", ())}
        if values := replies[0].get("values"):
            candidates = [each for reply in replies for each in reply["values"]["candidates"]]
            values = Values(values["user"], values["history"], candidates)
        return cls(
            scores := join(each["scores"] for each in replies),
            replies[0]["model_version"],
            {name: list(ids.values()) for name, ids in unknown.items()},
            list(dict.fromkeys(name for each in replies for name in each.get("ignored", ()))),
            degraded,
            attention,
            outputs=outputs,
            values=values,
            models={
                name: cls.joined([own_reply(each, name) for each in replies], None)
                for name in replies[0].get("models", ())
            },
            **ranking.of(scores, outputs) if ranking else {},
        )
