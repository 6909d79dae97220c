"""A client for /predict and /explain. It may use any module that loads no engine."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, Self, TypedDict, Unpack

from dinserve.client.bodies import request_body
from dinserve.client.calls import Plan, Session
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
    Weights,
)
from dinserve.client.sending import AsyncSender, Call, Outcome, Sender

__all__ = [
    "AccessDenied", "AsyncClient", "Client", "ClientError", "DeadlineExceeded", "Prediction", "RequestRejected",
    "ServerFailed", "Unavailable", "VersionNotLoaded", "Weights",
]  # fmt: skip

_DEFAULT_URL = "http://127.0.0.1:8000"
_DEFAULT_DEADLINE = 5.0


class Options(TypedDict, total=False):
    """The parts of a request besides its candidates. Lists may be arrays or series, and sections dataframes."""

    user: Mapping[str, Any] | Any
    history: Any
    now: float | date | Any
    bids: Sequence[float] | Any
    alpha: float
    powers: Mapping[str, float]
    top_k: int
    model_version: str
    deadline: float
    """Seconds for the whole call, with its retries and its parts."""


def _plan(session: Session, path: str, candidates: Any, options: Options) -> Plan:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    deadline = session.deadline_in(options.get("deadline"))
    return session.plan(path, request_body(candidates, options), deadline)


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
        """As `predict`, with `attention`."""
        return self._run(_plan(self._session, "explain", candidates, options))

    def _run(self, plan: Plan) -> Prediction:
        outcome: Outcome | None = None
        while not isinstance(step := plan.send(outcome), Prediction):
            if isinstance(step, Call):
                outcome = self._send(step)
            else:
                time.sleep(step)
        return step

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

    async def _run(self, plan: Plan) -> Prediction:
        outcome: Outcome | None = None
        while not isinstance(step := plan.send(outcome), Prediction):
            if isinstance(step, Call):
                outcome = await self._send(step)
            else:
                await asyncio.sleep(step)
        return step

    async def close(self) -> None:
        await self._send.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
