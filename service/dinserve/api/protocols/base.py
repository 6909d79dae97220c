"""What the scoring endpoint needs of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any, NamedTuple

from starlette.types import Scope

from dinserve.errors import InvalidRequest, RequestError
from dinserve.request.json_text import SMALL_BYTES, parse_whole, parsed_in_pieces
from dinserve.runtime.models.served import Served
from dinserve.runtime.service import Service
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.reply_notes import Notes

Headers = Sequence[tuple[bytes, bytes]]
JSON: Headers = ((b"content-type", b"application/json"),)


class Scored(NamedTuple):
    reply: dict[str, Any]
    notes: Notes
    request: bytes | dict[str, Any]
    """As /predict takes it."""
    by: Served


class Answer(NamedTuple):
    content: bytes
    headers: Headers
    parts: Sequence[Scored]


class Protocol(ABC):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def answer(self, body: bytes, scope: Scope, caller: Caller, times: list[float]) -> Answer:
        """Appends the ends of parsing, look-up and scoring to `times`."""
        self._service.admit(caller)
        self._service.pacer.begin(caller.deadline, caller.has_left)
        try:
            return await self._answer(body, scope, caller, times)
        finally:
            self._service.pacer.end()

    @abstractmethod
    async def _answer(self, body: bytes, scope: Scope, caller: Caller, times: list[float]) -> Answer:
        """Of a request that has been admitted."""

    @staticmethod
    @abstractmethod
    def refusal(error: RequestError) -> tuple[int, dict[str, Any]]:
        """Its status and body."""

    def _parsed(self, text: bytes, loads: Callable[[bytes], Any]) -> AbstractAsyncContextManager[dict[str, Any]]:
        """What is kept past the block must be copied."""
        if len(text) <= SMALL_BYTES:
            return nullcontext(_object(parse_whole(text, loads)))
        return self._parsed_in_pieces(text, loads)

    @asynccontextmanager
    async def _parsed_in_pieces(self, text: bytes, loads: Callable[[bytes], Any]) -> AsyncIterator[dict[str, Any]]:
        service = self._service
        async with service.pacer.reading(len(text)), parsed_in_pieces(text, loads, service.limits) as parsed:
            yield _object(parsed)


def _object(parsed: Any) -> dict[str, Any]:
    if not isinstance(parsed, dict):
        raise InvalidRequest("expected a JSON object", "body")
    return parsed


class StandardProtocol(Protocol):
    """What the Open Inference Protocol and TensorFlow Serving's have in common."""

    @staticmethod
    def refusal(error: RequestError) -> tuple[int, dict[str, Any]]:
        return 400 if isinstance(error, InvalidRequest) else error.status, {"error": str(error)}

    def served(self, name: str) -> Served:
        return self._service.models.named(name, field=None)

    async def _answer(self, body: bytes, scope: Scope, caller: Caller, times: list[float]) -> Answer:
        served = self.served(scope["path_params"]["name"])
        try:
            answer = await self._answer_by(served, body, scope, caller, times)
        except RequestError as error:
            served.count(error.code)
            raise
        served.count("ok")
        return answer

    @abstractmethod
    async def _answer_by(self, served: Served, body: bytes, scope: Scope, caller: Caller, times: list[float]) -> Answer:
        """Of the model that the path names."""

    @staticmethod
    def _user_key(scope: Scope) -> str | None:
        """For a canary. The tensors can't be read until the version is chosen, so it comes in a header."""
        return next(
            (value.decode(errors="replace") or None for name, value in scope["headers"] if name == b"x-user-key"), None
        )

    @staticmethod
    def _notes_header(parts: Sequence[Scored], ignored: bool) -> Headers:
        """These replies have no place for notes, so a header says which kinds /predict would give."""
        kinds = [kind for kind in ("unknown", "degraded") if any(kind in each.reply for each in parts)]
        kinds += ["ignored"] * ignored
        return [(b"x-dinserve-notes", ", ".join(kinds).encode())] if kinds else []
