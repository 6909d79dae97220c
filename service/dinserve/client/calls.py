"""Which HTTP calls each method takes: its retries and its parts. It does no I/O, so both clients share it."""

import json
import random
import time
from collections.abc import Generator, Iterable, Set
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import batched
from typing import Any
from urllib.parse import quote

import httpx

from dinserve.client.bodies import Body, as_json, candidate_count, part_of
from dinserve.client.endpoint import Endpoint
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
from dinserve.client.sending import Call, Response
from dinserve.errors import BodyTooLarge, InvalidRequest, TooManyCandidates, UnknownVersion
from dinserve.options import Limits
from dinserve.request.ranking import Ranking

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_MOST_SECONDS = 86_400
_EVENTS_IN_A_BATCH = 500
_IN_SCORES = frozenset({"scores", "model_version"})
_BY_STATUS: dict[int, type[ClientError]] = {
    400: RequestRejected, 413: RequestRejected, 422: RequestRejected, 401: AccessDenied, 403: AccessDenied,
    429: Unavailable, 502: Unavailable, 503: Unavailable, 504: DeadlineExceeded,
}  # fmt: skip

type Steps[Result] = Generator[Call | float, Any, Result]
"""It yields a call and is sent the response or the transport's error, or yields seconds to sleep."""


def _retry_after(response: Response) -> float:
    given = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return float(given) if given.isdecimal() else parsedate_to_datetime(given).timestamp() - time.time()
    return 0


def _is_too_large(error: RequestRejected, candidates: int) -> bool:
    if error.code == InvalidRequest.code:  # Servers of 0.1.0 have no other code for it.
        return error.field == "candidates" or candidates > Limits.max_candidates
    return error.code == TooManyCandidates.code or error.status == BodyTooLarge.status  # A proxy's has no code.


class Session:
    def __init__(self, endpoint: Endpoint, seconds: float) -> None:
        self._endpoint, self._seconds = endpoint, seconds

    def deadline_in(self, seconds: float | None) -> float:
        return time.monotonic() + min(self._seconds if seconds is None else seconds, _MOST_SECONDS)

    def predict(self, path: str, body: Body, deadline: float) -> Steps[Prediction]:
        while True:
            try:
                replies = yield from self._in_parts(path, body, deadline)
            except VersionNotLoaded as error:
                if "model_version" in body or error.field == "model":
                    raise
                continue  # The model was swapped between two parts.
            return Prediction.joined(replies, Ranking.asked_for(body))

    def send_events(self, events: Iterable[Any], seconds: float | None) -> Steps[int]:
        """Each batch has a deadline of its own, since there may be any number of them."""
        sent = 0
        try:
            for batch in batched(events, _EVENTS_IN_A_BATCH):
                size = len(batch)
                while batch:
                    content = as_json({"events": batch[:size]})
                    call = Call(self._endpoint.urls["events"], content, self.deadline_in(seconds))
                    try:
                        sent += (yield from self._call(call, {"stored"}))["stored"]
                        batch = batch[size:]
                    except RequestRejected as error:
                        if size <= 1 or error.status != BodyTooLarge.status:
                            raise
                        size = -(-size // 2)
        except ClientError as error:
            if sent:
                error.add_note(f"The first {sent} events are stored. Positions count from there.")
            raise
        return sent

    def ask_about(self, method: str, user_key: str, seconds: float | None) -> Steps[dict[str, Any]]:
        users = self._endpoint.urls["users"]
        step = quote(user_key, safe="").replace(".", "%2E")  # A path would lose a step that is only dots.
        call = Call(httpx.URL(f"{users}/{step}"), b"", self.deadline_in(seconds), method)
        return self._call(call, {"user"}, shown=users)

    def _in_parts(self, path: str, body: Body, deadline: float) -> Steps[list[dict[str, Any]]]:
        """What the server finds too large is halved until it fits. Later parts name the first one's version."""
        count, start, replies = candidate_count(body), 0, list[dict[str, Any]]()
        size = count
        while start < count or not replies:
            part = body if size == count else part_of(body, slice(start, start + size))
            if replies:
                part["model_version"] = replies[0]["model_version"]
            try:
                call = Call(self._endpoint.urls[path], as_json(part), deadline)
                replies.append((yield from self._call(call, _IN_SCORES)))
                start += size
            except RequestRejected as error:
                if size <= 1 or not _is_too_large(error, size):
                    if start:
                        error.add_note(f"Positions count from candidate {start}.")
                    raise
                size = -(-size // 2)
        return replies

    def _call(self, call: Call, expected: Set[str], shown: httpx.URL | None = None) -> Steps[dict[str, Any]]:
        """Any call may be repeated: scoring changes nothing, and an event that comes twice is stored once.

        The reply must have the `expected` keys. Errors name the URL that is `shown`, if the call's has a user's key.
        """
        pause, url, deadline = _FIRST_PAUSE, shown or call.url, call.deadline
        while not isinstance(outcome := (yield call), httpx.TimeoutException | TimeoutError):
            wait, pause = pause * random.uniform(0.5, 1), min(2 * pause, _LONGEST_PAUSE)
            if isinstance(outcome, Exception):
                error: ClientError = Unavailable(f"can't reach {url}: {self._endpoint.quoted(repr(outcome))}")
            elif outcome.status == 200:
                return _reply(url, outcome, expected)
            else:
                error, wait = self._refusal(url, outcome), wait + max(_retry_after(outcome), 0)
            if not isinstance(error, Unavailable) or time.monotonic() + wait >= deadline:
                raise error
            yield wait
        raise DeadlineExceeded(f"the deadline passed before {url} answered")

    def _refusal(self, url: httpx.URL, response: Response) -> ClientError:
        status, kind = response.status, _BY_STATUS.get(response.status, ServerFailed)
        with suppress(ValueError, LookupError, TypeError):
            error = json.loads(response.content)["error"]
            kind = VersionNotLoaded if error["code"] == UnknownVersion.code else kind
            return kind(error["message"], status, error["code"], error["field"])
        page = self._endpoint.quoted(response.content.decode(errors="replace"))
        return kind(f"{url} answered {status}: {page}", status)


def _reply(url: httpx.URL, response: Response, expected: Set[str]) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(reply := json.loads(response.content), dict) and expected <= reply.keys():
            return reply
    raise ServerFailed(f"{url} answered with something other than dinserve's reply", response.status)
