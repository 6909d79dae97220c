"""/predict and /explain."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import orjson
from pydantic_core import from_json, to_json
from starlette.types import Scope

from dinserve.api.access import Access
from dinserve.api.protocols.base import JSON, Answer, Protocol, Scored
from dinserve.errors import RequestError
from dinserve.json_lines import reply_to_json
from dinserve.request.json_text import SMALL_BYTES, to_json_in_steps
from dinserve.request.pacing import STEP_VALUES
from dinserve.runtime.models.together import Together
from dinserve.runtime.service import Service
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.explaining import Explain

_LISTS = ("unknown", "degraded")
_loads = partial(from_json, cache_strings="keys")


def error_body(code: str, message: str, field: str | None = None) -> dict[str, Any]:
    """The one shape of every error."""
    return {"error": {"code": code, "message": message, "field": field}}


async def _with_long_notes_written(reply: dict[str, Any]) -> dict[str, Any]:
    for key in filter(reply.__contains__, _LISTS):
        if sum(map(len, reply[key].values())) > STEP_VALUES:
            reply = reply | {key: orjson.Fragment(await to_json_in_steps(reply[key], to_json))}
    return reply


class Native(Protocol):
    """Takes any Content-Type, since the body can only be JSON."""

    def __init__(self, service: Service, access: Access | None = None) -> None:
        super().__init__(service)
        self._access = access

    async def _answer(self, body: bytes, scope: Scope, caller: Caller, times: list[float]) -> Answer:
        service, explain = self._service, None
        if scope["path"] == "/explain":
            explain = Explain(not self._access or self._access.may_see_events(scope["headers"]))
        if not (served := service.models.only):
            return await self._among_several(body, explain, caller, times)
        if len(body) <= SMALL_BYTES:
            with served.versions.for_request(body) as model:
                if (request := await model.parse.read(body)).model is not None:
                    service.models.check_only(request.model)
                reply, notes = await service.score(model, request, caller, times, explain)
        else:
            with ExitStack() as held:
                async with self._parsed(body, _loads) as parsed:
                    model = held.enter_context(served.versions.for_request(parsed, is_large=True))
                    request = await model.parse.read_large(parsed)
                service.models.check_only(request.model)
                reply, notes = await service.score(model, request, caller, times, explain)
        served.versions.traffic.offer(reply, notes, body, times)
        if notes.unknown or notes.degraded:
            reply = await _with_long_notes_written(reply)
        return Answer(reply_to_json(reply), JSON, (Scored(reply, notes, body, served),))

    async def _among_several(self, body: bytes, explain: Explain | None, caller: Caller, times: list[float]) -> Answer:
        with Together(self._service) as together:
            async with self._parsed(body, _loads) as parsed:
                await together.read(parsed, is_large=len(body) > SMALL_BYTES)
            await together.score(caller, times, explain)
        for part in together.parts:
            part.served.versions.traffic.offer(part.reply, part.notes, body, part.times)
        reply = together.reply()
        if "unknown" in reply or "degraded" in reply:
            reply = dict(await _with_long_notes_written(reply))
            if models := reply.get("models"):
                reply["models"] = {
                    name: orjson.Fragment(reply_to_json(await _with_long_notes_written(own)))
                    for name, own in models.items()
                }
        ranked = {key: reply[key] for key in ("ecpm", "order") if key in reply}  # The log must say what was shown.
        parts = [Scored(each.reply | ranked, each.notes, body, each.served) for each in together.parts]
        return Answer(reply_to_json(reply), JSON, parts)

    @staticmethod
    def refusal(error: RequestError) -> tuple[int, dict[str, Any]]:
        return error.status, error_body(error.code, str(error), error.field)
