"""POST /predict as a bare ASGI application."""

import logging
import time
from typing import Any

import orjson
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from dinserve.errors import BodyTooLarge, InvalidRequest, RequestError
from dinserve.service import Service

DEADLINE_HEADER = "X-Deadline-Ms"
_DEADLINE_KEY = DEADLINE_HEADER.lower().encode()
_MAX_DEADLINE_MS = 86_400_000
_JSON = (b"content-type", b"application/json")

log = logging.getLogger(__name__)


def error_body(code: str, message: str, field: str | None = None) -> dict[str, Any]:
    """The one shape of every error."""
    return {"error": {"code": code, "message": message, "field": field}}


def _encode(reply: dict[str, Any]) -> bytes:
    if "unknown" in reply:  # It echoes ids, and orjson writes no integer beyond 64 bits.
        reply["unknown"] = orjson.Fragment(to_json(reply["unknown"]))
    return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)


class PredictEndpoint:
    """Takes any Content-Type, since the body can only be JSON."""

    def __init__(self, service: Service, default_deadline_ms: float) -> None:
        self._service = service
        self._default_deadline_ms = default_deadline_ms
        self._max_body_bytes = service.model.limits.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, headers = 200, [_JSON]
        try:
            deadline = time.monotonic() + self._read_headers(scope) / 1000
            body = await self._read_body(receive)
            if body is None:
                return
            content = _encode(await self._service.predict(body, deadline))
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("A request failed")
                error = RequestError("the server failed; its log has the cause")
            status, content = error.status, orjson.dumps(error_body(error.code, str(error), error.field))
            if status == 503:
                headers.append((b"retry-after", b"1"))
        headers.append((b"content-length", b"%d" % len(content)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": content})

    def _read_headers(self, scope: Scope) -> float:
        """Refuses a declared size that is over the limit, and returns the milliseconds allowed."""
        milliseconds = self._default_deadline_ms
        for name, value in scope["headers"]:
            if name == b"content-length":
                self._check_size(int(value))
            elif name == _DEADLINE_KEY:
                milliseconds = _milliseconds(value)
        return milliseconds

    async def _read_body(self, receive: Receive) -> bytes | None:
        """None if the caller has gone."""
        chunks, size = [], 0
        while (message := await receive())["type"] == "http.request":
            chunks.append(message["body"])
            self._check_size(size := size + len(chunks[-1]))
            if not message.get("more_body"):
                return b"".join(chunks)
        return None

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
