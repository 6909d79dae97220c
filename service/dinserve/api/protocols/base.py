"""What the scoring endpoint needs of a protocol."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import orjson
from starlette.types import Scope

from dinserve.errors import InvalidRequest, RequestError, UnknownVersion
from dinserve.request.schema import check_keys, check_shape
from dinserve.runtime.service import Scored, Service
from dinserve.runtime.waiting_client import Caller

Headers = Sequence[tuple[bytes, bytes]]
JSON: Headers = ((b"content-type", b"application/json"),)


class Answer(NamedTuple):
    content: bytes
    headers: Headers
    parts: Sequence[Scored]


class Protocol(ABC):
    def __init__(self, service: Service) -> None:
        self._service = service

    @abstractmethod
    async def answer(self, body: bytes, scope: Scope, caller: Caller, times: list[float]) -> Answer:
        """Appends the ends of parsing, look-up and scoring to `times`."""

    @staticmethod
    @abstractmethod
    def refusal(error: RequestError) -> tuple[int, dict[str, Any]]:
        """Its status and body."""


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a block that parses many long lists and frees them again. Each collection would walk all their items."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class StandardProtocol(Protocol):
    """What the Open Inference Protocol and TensorFlow Serving's have in common."""

    @staticmethod
    def refusal(error: RequestError) -> tuple[int, dict[str, Any]]:
        return 400 if isinstance(error, InvalidRequest) else error.status, {"error": str(error)}

    def check_model(self, name: str) -> None:
        if name != self._service.model_name:
            raise UnknownVersion(f"no model is named {name[:100]!r}: this server has {self._service.model_name!r}")

    def _parse(self, text: bytes) -> dict[str, Any]:
        check_shape(text, self._service.model.limits)
        try:
            if isinstance(parsed := orjson.loads(text), dict):
                check_keys(text)
                return parsed
        except orjson.JSONDecodeError as error:
            raise InvalidRequest(f"expected JSON: {error}", "body") from None
        raise InvalidRequest("expected a JSON object", "body")

    @staticmethod
    def _notes_header(parts: Sequence[Scored], ignored: bool) -> Headers:
        """These replies have no place for notes, so a header says which kinds /predict would give."""
        kinds = [kind for kind in ("unknown", "degraded") if any(kind in each.reply for each in parts)]
        kinds += ["ignored"] * ignored
        return [(b"x-dinserve-notes", ", ".join(kinds).encode())] if kinds else []
