"""The POSTs that score or bring events, as a bare ASGI application."""

import asyncio
import itertools
import logging
import re
import secrets
import time
from contextlib import suppress

import orjson
from starlette.types import Receive, Scope, Send

from dinserve.api.access import Check
from dinserve.api.protocols.base import JSON, Protocol
from dinserve.api.refusal_brake import RefusalBrake
from dinserve.api.uvicorn_parts import CONNECTION, GuardedProtocol
from dinserve.errors import Abandoned, BodyTooLarge, InvalidRequest, Overloaded, RequestError
from dinserve.runtime.waiting_client import Caller
from dinserve.settings import Settings
from dinserve.telemetry.metrics import Metrics, Outcomes
from dinserve.telemetry.request_log import RequestLog

DEADLINE_HEADER = "X-Deadline-Ms"
_DEADLINE_KEY = DEADLINE_HEADER.lower().encode()
_MAX_DEADLINE_MS = 86_400_000
_REQUEST_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_SMALL_BODY = 64 * 1024  # Up to this size a body is never refused for the sake of others.
_BODIES_ARRIVING = 32  # As many of the largest may be partly read at one time.
_LOGGED_REFUSALS_PER_SECOND = 10
_PARTS_IN_A_TURN = 256  # Padded rows have a part for each history.
_WORTH_RETRYING = (503, 504)

log = logging.getLogger(__name__)


def error_headers(status: int) -> dict[str, str]:
    return {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(status, {})


class PostEndpoint:
    """Scoring and events have one each, so that neither uses up the other's room for bodies or sets off its brake."""

    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        outcomes: Outcomes,
        check_access: Check | None,
        max_body_bytes: int,
        request_log: RequestLog | None = None,
    ) -> None:
        self._settings, self._metrics, self._outcomes = settings, metrics, outcomes
        self._check_access, self._max_body_bytes, self._request_log = check_access, max_body_bytes, request_log
        self._request_ids = map((secrets.token_hex(6).encode() + b"-%x").__mod__, itertools.count())
        self._arriving_bytes, self._brake = 0, RefusalBrake()
        self._next_refusal_logged_at = 0.0

    async def __call__(self, protocol: Protocol, scope: Scope, receive: Receive, send: Send) -> None:
        times, request_id, length, allowed, body = [time.monotonic()], None, None, None, b""
        for name, value in scope["headers"]:
            if name == b"content-length":
                length = value.lstrip(b"0")
            elif name == _DEADLINE_KEY:
                allowed = value
            elif name == b"x-request-id" and _REQUEST_ID.fullmatch(value):
                request_id = value
        request_id = request_id or next(self._request_ids)
        status, headers, connection = 200, [(b"x-request-id", request_id)], scope.get(CONNECTION)
        try:
            if self._check_access:
                self._check_access(scope["headers"])
            self._check_size(int(length or 0))
            milliseconds = self._settings.deadline_ms if allowed is None else _milliseconds(allowed)
            body = await self._read_body(receive)
            times.append(time.monotonic())
            caller = (connection.caller if connection else Caller)(times[0] + milliseconds / 1000)
            content, own_headers, parts = await protocol.answer(body, scope, caller, times)
            times.append(time.monotonic())
            self._outcomes.success(times)
            for number, (reply, notes, request, served) in enumerate(parts, 1):
                served.metrics.scored(reply, notes)
                if self._request_log:
                    self._request_log.offer(request_id, request, reply, notes, served.metrics.model)
                if not number % _PARTS_IN_A_TURN:
                    await asyncio.sleep(0)
            if self._settings.access_log:
                version = parts[0].reply["model_version"] if parts else ""
                last_update = parts[0].notes.last_update if parts else None
                self._log(request_id, times[0], 200, "ok", model_version=version, last_update=last_update)
            headers += own_headers
        except (Exception, asyncio.CancelledError) as cause:
            status, refusal = protocol.refusal(self._refuse(cause, request_id, times[0]))
            content = orjson.dumps(refusal)
            headers += JSON
            headers += [(name.encode(), value.encode()) for name, value in error_headers(status).items()]
        headers.append((b"content-length", b"%d" % len(content)))
        if status in _WORTH_RETRYING and connection:
            del body
            await self._hold_back(connection, times[2] - times[1] if times[2:] else 0)
        if not (connection and connection.reply(status, headers, content)):
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": content})

    async def _hold_back(self, connection: GuardedProtocol, parsing_seconds: float) -> None:
        """A caller whose last request succeeded is no part of a storm yet, and is told at once."""
        delay = self._brake.delay(connection.http_seconds, parsing_seconds)
        connection.if_closed_next = self._brake.note_closed
        if delay and connection.last_status != 200:
            connection.make_evictable()
            with suppress(asyncio.CancelledError):  # The server is shutting down.
                await asyncio.sleep(delay)

    def _refuse(self, cause: BaseException, request_id: bytes, arrived: float) -> RequestError:
        if isinstance(cause, RequestError):
            error = cause
        elif isinstance(cause, asyncio.CancelledError):
            error = Overloaded("the server is shutting down")
        else:
            log.error(
                "Request %s failed", request_id.decode(), exc_info=cause, extra={"request_id": request_id.decode()}
            )
            error = RequestError("the server failed; its log has the cause")
        self._metrics.counts[self._outcomes.family, error.code] += 1
        if self._settings.access_log or arrived >= self._next_refusal_logged_at:  # The metrics count the rest.
            self._next_refusal_logged_at = (
                max(self._next_refusal_logged_at, arrived - 1) + 1 / _LOGGED_REFUSALS_PER_SECOND
            )
            self._log(request_id, arrived, error.status, error.code)
        return error

    def _log(self, request_id: bytes, arrived: float, status: int, code: str, **more: object) -> None:
        milliseconds = round(1000 * (time.monotonic() - arrived), 3)
        fields = {"request_id": request_id.decode(), "status": status, "code": code, "milliseconds": milliseconds}
        log.info("Request %s: %d %s", fields["request_id"], status, code, extra=fields | more)

    async def _read_body(self, receive: Receive) -> bytes:
        chunks, size, held = [], 0, 0
        try:
            while (message := await receive())["type"] == "http.request":
                chunks.append(message["body"])
                self._check_size(size := size + len(chunks[-1]))
                if not message.get("more_body"):
                    return b"".join(chunks)
                self._arriving_bytes += size - held
                held = size
                if size > _SMALL_BODY and self._arriving_bytes > _BODIES_ARRIVING * self._max_body_bytes:
                    raise Overloaded("too many large bodies are arriving at once")
            raise Abandoned("the caller has gone")
        finally:
            self._arriving_bytes -= held

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise BodyTooLarge(f"the body is over the limit of {self._max_body_bytes} bytes")


def _milliseconds(header: bytes) -> float:
    try:
        if (milliseconds := float(header)) <= _MAX_DEADLINE_MS:
            return milliseconds
    except ValueError:
        pass
    raise InvalidRequest(f"expected a number of milliseconds, at most {_MAX_DEADLINE_MS}", DEADLINE_HEADER)
