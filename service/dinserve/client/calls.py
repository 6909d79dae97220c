"""Which HTTP calls a prediction takes: its retries and its parts. It does no I/O, so both clients share it."""

import json
import random
import time
from collections.abc import Generator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, NoReturn, TypeVar

import httpx

from dinserve.client.bodies import Body, as_json, candidate_count, part_of
from dinserve.client.results import (
    AccessDenied,
    ClientError,
    DeadlineExceeded,
    Prediction,
    RequestRejected,
    ServerFailed,
    Unavailable,
    VersionNotLoaded,
)
from dinserve.request.ranking import Ranking

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_MOST_SECONDS = 86_400
_BY_STATUS: dict[int, type[ClientError]] = {
    400: RequestRejected, 413: RequestRejected, 422: RequestRejected, 401: AccessDenied, 403: AccessDenied,
    429: Unavailable, 502: Unavailable, 503: Unavailable, 504: DeadlineExceeded,
}  # fmt: skip


class Call(NamedTuple):
    arguments: dict[str, Any]
    """For httpx's `request`."""


Result = TypeVar("Result")
Steps = Generator[Call | float | Prediction, Any, Result]
"""It yields a call and is sent the response or the transport's error, or yields seconds to sleep."""
Plan = Steps[NoReturn]
"""Its last step is the prediction."""


def _refusal(response: httpx.Response) -> ClientError:
    status, kind = response.status_code, _BY_STATUS.get(response.status_code, ServerFailed)
    try:
        error = response.json()["error"]
        kind = VersionNotLoaded if error["code"] == "unknown_version" else kind
        return kind(error["message"], status, error["code"], error["field"])
    except (ValueError, LookupError, TypeError):
        return kind(f"{response.url} answered {status}: {response.text[:200]}", status)


def _retry_after(response: httpx.Response) -> float:
    given = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return float(given) if given.isdecimal() else parsedate_to_datetime(given).timestamp() - time.time()
    return 0


def _is_too_large(error: RequestRejected) -> bool:
    return error.status == 413 or (
        error.field is not None and "over the limit" in str(error) and not error.field.startswith("history")
    )


class Session:
    def __init__(self, url: str, api_key: str | None, deadline: float) -> None:
        if httpx.URL(url).scheme not in ("http", "https"):
            raise ValueError(f"expected a URL that starts with http:// or https://, got {url!r}")
        self._url, self._deadline = url.rstrip("/"), deadline
        self._headers = {"Content-Type": "application/json"} | ({"X-API-Key": api_key} if api_key else {})

    def plan(self, path: str, body: Body, seconds: float | None) -> Plan:
        deadline = time.monotonic() + min(self._deadline if seconds is None else seconds, _MOST_SECONDS)
        while True:
            try:
                replies = yield from self._in_parts(path, body, deadline)
            except VersionNotLoaded:
                if "model_version" in body:
                    raise
                continue  # The model was swapped between two parts.
            ranking = Ranking(body.get("bids"), body.get("alpha"), body.get("top_k"))
            yield Prediction.joined(replies, None if ranking.bids is None and ranking.top_k is None else ranking)

    def _in_parts(self, path: str, body: Body, deadline: float) -> Steps[list[dict[str, Any]]]:
        """What the server finds too large is halved until it fits. Later parts name the first one's version."""
        count, start, replies = candidate_count(body), 0, list[dict[str, Any]]()
        size = count
        while start < count or not replies:
            part = body if size == count else part_of(body, slice(start, start + size))
            if replies:
                part["model_version"] = replies[0]["model_version"]
            try:
                replies.append((yield from self._post(path, as_json(part), deadline)))
                start += size
            except RequestRejected as error:
                if size <= 1 or not _is_too_large(error):
                    if start:
                        error.add_note(f"Positions count from candidate {start}.")
                    raise
                size = -(-size // 2)
        return replies

    def _post(self, path: str, content: bytes, deadline: float) -> Steps[dict[str, Any]]:
        """Scoring changes nothing, so any call may be repeated."""
        pause, url = _FIRST_PAUSE, f"{self._url}/{path}"
        while (left := deadline - time.monotonic()) > 0:
            headers = self._headers | {"X-Deadline-Ms": f"{1000 * left:.1f}"}
            outcome = yield Call(
                {"method": "POST", "url": url, "content": content, "headers": headers, "timeout": left}
            )
            if isinstance(outcome, httpx.TimeoutException | TimeoutError):
                break
            wait, pause = pause * random.uniform(0.5, 1), min(2 * pause, _LONGEST_PAUSE)
            if isinstance(outcome, Exception):
                error: ClientError = Unavailable(f"can't reach {url}: {outcome!r}")
            elif outcome.status_code == 200:
                return _reply(outcome)
            else:
                error, wait = _refusal(outcome), wait + max(_retry_after(outcome), 0)
            if not isinstance(error, Unavailable) or time.monotonic() + wait >= deadline:
                raise error
            yield wait
        raise DeadlineExceeded(f"the deadline passed before {url} answered")


def _reply(response: httpx.Response) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(reply := json.loads(response.content), dict) and {"scores", "model_version"} <= reply.keys():
            return reply
    raise ServerFailed(f"{response.url} answered with something other than scores", response.status_code)
