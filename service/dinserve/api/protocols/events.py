"""POST /events."""

from starlette.types import Scope

from dinserve.api.protocols.base import JSON, Answer
from dinserve.api.protocols.native import Native
from dinserve.runtime.waiting_client import Caller

EVENTS_PATH = "/events"


class Events(Native):
    """It has an intake of its own in place of scoring's queue."""

    async def answer(self, body: bytes, scope: Scope, caller: Caller, times: list[float]) -> Answer:
        return Answer(b'{"stored":%d}' % await self._service.event_keeper().add(body, caller), JSON, ())
