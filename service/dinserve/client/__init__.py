"""A client for scoring, events and users. It may use any module that loads no engine."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, Self, TypedDict, Unpack, cast

from dinserve.client.bodies import event_rows, request_body, user_text
from dinserve.client.calls import Session, Steps
from dinserve.client.endpoint import Endpoint
from dinserve.client.results import (
    AccessDenied,
    ClientError,
    DeadlineExceeded,
    Prediction,
    RequestRejected,
    ServerFailed,
    Unavailable,
    Values,
    VersionNotLoaded,
    Weights,
)
from dinserve.client.sending import AsyncSender, Call, Outcome, Sender

__all__ = [
    "AccessDenied", "AsyncClient", "Client", "ClientError", "DeadlineExceeded", "Prediction", "RequestRejected",
    "ServerFailed", "Unavailable", "Values", "VersionNotLoaded", "Weights",
]  # fmt: skip

_DEFAULT_URL = "http://127.0.0.1:8000"
_DEFAULT_DEADLINE = 5.0


class Options(TypedDict, total=False):
    """The parts of a request besides its candidates. Lists may be arrays or series, and sections dataframes."""

    user: Mapping[str, Any] | Any
    user_key: int | str | Any
    """Without `history`, the server takes this user's from its event store."""
    history: Any
    now: float | date | Any
    bids: Sequence[float] | Any
    alpha: float
    powers: Mapping[str, float]
    top_k: int
    model: str | Sequence[str]
    """On a server with several. With a list, each is under `outputs` and `models`."""
    model_version: str
    deadline: float
    """Seconds for the whole call, with its retries and its parts."""


def _plan(session: Session, path: str, candidates: Any, options: Options) -> Steps[Prediction]:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    deadline = session.deadline_in(options.get("deadline"))
    return session.predict(path, request_body(candidates, options), deadline)


class Client:
    """Thread-safe. It keeps its connections open, so make one and share it. Other keywords go to `httpx.Client`."""

    def __init__(
        self,
        url: str = _DEFAULT_URL,
        *,
        api_key: str | None = None,
        deadline: float = _DEFAULT_DEADLINE,
        **httpx_options: Any,
    ) -> None:
        endpoint = Endpoint(url, api_key, httpx_options)
        self._session, self._send = Session(endpoint, deadline), Sender(endpoint)

    def predict(self, candidates: Any, **options: Unpack[Options]) -> Prediction:
        """`candidates` is a dataframe, a named series, a mapping of columns, or a list of mappings."""
        return self._run(_plan(self._session, "predict", candidates, options))

    def explain(self, candidates: Any, **options: Unpack[Options]) -> Prediction:
        """As `predict`, with `values` and `attention`."""
        return self._run(_plan(self._session, "explain", candidates, options))

    def send_events(self, events: Any, *, deadline: float | None = None) -> int:
        """Returns their count once all are stored. `deadline` is for each batch.

        `events` is a dataframe, a mapping of columns, or any iterable of mappings. Sending them again is safe.
        """
        return self._run(self._session.send_events(event_rows(events), deadline))

    def show_user(self, user_key: int | str, *, deadline: float | None = None) -> dict[str, Any]:
        """What the event store holds of a user. It needs the admin key."""
        return self._run(self._session.ask_about("GET", user_text(user_key), deadline))

    def erase_user(self, user_key: int | str, *, deadline: float | None = None) -> dict[str, Any]:
        """Erases a user's events and hides their embedding, for good. It needs the admin key."""
        return self._run(self._session.ask_about("DELETE", user_text(user_key), deadline))

    def _run[Result](self, plan: Steps[Result]) -> Result:
        outcome: Outcome | None = None
        try:
            while True:
                if isinstance(step := plan.send(outcome), Call):
                    outcome = self._send(step)
                else:
                    time.sleep(step)
        except StopIteration as finished:
            return cast(Result, finished.value)

    def close(self) -> None:
        self._send.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient:
    """The same for asyncio."""

    def __init__(
        self,
        url: str = _DEFAULT_URL,
        *,
        api_key: str | None = None,
        deadline: float = _DEFAULT_DEADLINE,
        **httpx_options: Any,
    ) -> None:
        endpoint = Endpoint(url, api_key, httpx_options)
        self._session, self._send = Session(endpoint, deadline), AsyncSender(endpoint)

    async def predict(self, candidates: Any, **options: Unpack[Options]) -> Prediction:
        return await self._run(_plan(self._session, "predict", candidates, options))

    async def explain(self, candidates: Any, **options: Unpack[Options]) -> Prediction:
        return await self._run(_plan(self._session, "explain", candidates, options))

    async def send_events(self, events: Any, *, deadline: float | None = None) -> int:
        return await self._run(self._session.send_events(event_rows(events), deadline))

    async def show_user(self, user_key: int | str, *, deadline: float | None = None) -> dict[str, Any]:
        return await self._run(self._session.ask_about("GET", user_text(user_key), deadline))

    async def erase_user(self, user_key: int | str, *, deadline: float | None = None) -> dict[str, Any]:
        return await self._run(self._session.ask_about("DELETE", user_text(user_key), deadline))

    async def _run[Result](self, plan: Steps[Result]) -> Result:
        outcome: Outcome | None = None
        try:
            while True:
                if isinstance(step := plan.send(outcome), Call):
                    outcome = await self._send(step)
                else:
                    await asyncio.sleep(step)
        except StopIteration as finished:
            return cast(Result, finished.value)

    async def close(self) -> None:
        await self._send.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
