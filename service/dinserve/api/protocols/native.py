"""/predict and /explain."""

from typing import Any

from starlette.types import Scope

from dinserve.api.protocols.base import JSON, Answer, Protocol
from dinserve.errors import RequestError
from dinserve.json_lines import reply_to_json
from dinserve.runtime.waiting_client import Caller


def error_body(code: str, message: str, field: str | None = None) -> dict[str, Any]:
    """The one shape of every error."""
    return {"error": {"code": code, "message": message, "field": field}}


class Native(Protocol):
    """Takes any Content-Type, since the body can only be JSON."""

    async def answer(self, body: bytes, scope: Scope, caller: Caller, times: list[float]) -> Answer:
        scored = await self._service.predict(body, caller, times, scope["path"] == "/explain")
        return Answer(reply_to_json(scored.reply), JSON, (scored,))

    @staticmethod
    def refusal(error: RequestError) -> tuple[int, dict[str, Any]]:
        return error.status, error_body(error.code, str(error), error.field)
