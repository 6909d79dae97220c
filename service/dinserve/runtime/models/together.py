"""A request to a server with a folder of models. It names one of them, or a list."""

import time
from contextlib import AbstractContextManager
from typing import Any, Self

from dinserve.errors import InvalidRequest, RequestError
from dinserve.events.record import Past
from dinserve.request.joint_reply import joined_reply
from dinserve.request.parsing import Request
from dinserve.request.several_models import check_ranking, named_models
from dinserve.runtime.models.served import Served
from dinserve.runtime.service import Service
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.explaining import Explain
from dinserve.scoring.recall.recaller import ReadEvents
from dinserve.scoring.reply_notes import Notes


class Part:
    """One model's. Its request and reply are what they would be if it had been asked alone."""

    __slots__ = ("_error", "_held", "model", "notes", "reply", "request", "served", "times")
    request: Request
    reply: dict[str, Any]
    notes: Notes
    times: list[float]

    def __init__(self, served: Served, version: AbstractContextManager[Any]) -> None:
        self.served, self._held, self.model = served, version, version.__enter__()
        self._error: BaseException | None = None

    def failed(self, error: BaseException, say_whose: bool) -> BaseException:
        self._error = error
        if isinstance(error, RequestError):
            self.served.count(error.code)
            if say_whose:
                error.args = (f"{error} (model {self.served.name})",)
        return error

    def release(self) -> None:
        """A version is blamed only for its own errors."""
        error, self._error = self._error, None
        self._held.__exit__(type(error) if error else None, error, None)


class Together:
    """It holds a version of each model until its block ends. If one of them fails, the request does."""

    def __init__(self, service: Service) -> None:
        self._service, self._is_a_list = service, False
        self.parts: list[Part] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for part in self.parts:
            part.release()

    async def read(self, body: dict[str, Any], is_large: bool) -> None:
        """Of a body that was parsed once for all. A large one's long lists are `Pieces`."""
        self._is_a_list = isinstance(body.get("model"), list)
        for name, version in named_models(body).items():
            served = self._service.models.named(name)
            self.parts.append(Part(served, served.versions.for_request(body | {"model_version": version}, is_large)))
        for part in self.parts:
            parse = part.model.parse
            try:
                part.request = await (parse.read_large(body) if is_large else parse.read(body))
            except InvalidRequest as error:
                raise part.failed(error, self._is_a_list) from None
        if ranking := (first := self.parts[0].request).joint_ranking:
            check_ranking(ranking, first.count, {each.served.name: each.model.features for each in self.parts})
        if len({each.request.count for each in self.parts}) > 1:
            counts = ", ".join(f"{each.request.count} for {each.served.name}" for each in self.parts)
            raise InvalidRequest(f"expected as many for each model, got {counts}", "candidates")

    async def score(self, caller: Caller, times: list[float], explain: Explain | None) -> None:
        """Gives each part its reply. Appends to `times` as if all look-ups came before all scoring."""
        parsed_at, read_events = time.monotonic(), await self._one_past()

        for part in self.parts:
            part.times = times.copy()
            try:
                scoring = self._service.score(part.model, part.request, caller, part.times, explain, read_events)
                part.reply, part.notes = await scoring
            except Exception as error:
                part.failed(error, self._is_a_list)
                raise
        is_of_erased = any(each.notes.is_of_erased for each in self.parts)  # One may not read the user's id.
        for part in self.parts:
            part.notes.is_of_erased = is_of_erased
            part.served.count("ok")
        looking_up = sum(each.times[-2] - each.times[-3] for each in self.parts)
        times += [parsed_at, parsed_at + looking_up, time.monotonic()]

    def reply(self) -> dict[str, Any]:
        if not self._is_a_list:
            return self.parts[0].reply
        return joined_reply({each.served.name: each.reply for each in self.parts}, self.parts[0].request.joint_ranking)

    async def _one_past(self) -> ReadEvents | None:
        """Every model sees the same events at the same `now`, from one read of the store."""
        by_user = [each.request for each in self.parts if each.request.maps_to_recall is not None]
        if len(by_user) < 2 or not by_user[0].count or not self._service.events:
            return None
        for request in by_user:
            request.now = by_user[0].now
        past = await self._service.events.read(str(by_user[0].user_key))

        async def read_events(_: str) -> Past | None:
            return past

        return read_events
