"""A client for /predict and /explain. It may use any module that loads no engine."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

import httpx

from dinserve.client.bodies import request_body
from dinserve.client.calls import Call, Plan, Session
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

__all__ = [
    "AccessDenied", "AsyncClient", "Client", "ClientError", "DeadlineExceeded", "Prediction", "RequestRejected",
    "ServerFailed", "Unavailable", "VersionNotLoaded", "Weights",
]  # fmt: skip

_DEFAULT_URL = "http://127.0.0.1:8000"
_DEFAULT_DEADLINE = 5.0


class Options(TypedDict, total=False):
    """The parts of a request besides its candidates. Lists may be arrays or series, and sections dataframes."""

    user: Mapping[str, Any]
    history: Any
    now: float
    bids: Sequence[float] | Any
    alpha: float
    top_k: int
    model_version: str
    deadline: float
    """Seconds for the whole call, with its retries and its parts."""


def _plan(session: Session, path: str, candidates: Any, options: Options) -> Plan:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return session.plan(path, request_body(candidates, options), options.get("deadline"))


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
        self._session, self._http = Session(url, api_key, deadline), httpx.Client(**httpx_options)

    def predict(self, candidates: Any, **options: Unpack[Options]) -> Prediction:
        """`candidates` is a dataframe, a mapping of columns, or a list of mappings."""
        return self._run(_plan(self._session, "predict", candidates, options))

    def explain(self, candidates: Any, **options: Unpack[Options]) -> Prediction:
        """As `predict`, with `attention`."""
        return self._run(_plan(self._session, "explain", candidates, options))

    def _run(self, plan: Plan) -> Prediction:
        outcome: httpx.Response | Exception | None = None
        while not isinstance(step := plan.send(outcome), Prediction):
            try:
                outcome = self._http.request(**step.arguments) if isinstance(step, Call) else time.sleep(step)  # type: ignore[func-returns-value]
            except httpx.RequestError as error:
                outcome = error
        return step

    def close(self) -> None:
        self._http.close()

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
        self._session, self._http = Session(url, api_key, deadline), httpx.AsyncClient(**httpx_options)

    async def predict(self, candidates: Any, **options: Unpack[Options]) -> Prediction:
        return await self._run(_plan(self._session, "predict", candidates, options))

    async def explain(self, candidates: Any, **options: Unpack[Options]) -> Prediction:
        return await self._run(_plan(self._session, "explain", candidates, options))

    async def _run(self, plan: Plan) -> Prediction:
        outcome: httpx.Response | Exception | None = None
        while not isinstance(step := plan.send(outcome), Prediction):
            try:
                if isinstance(step, Call):
                    outcome = await asyncio.wait_for(self._http.request(**step.arguments), step.arguments["timeout"])
                else:
                    await asyncio.sleep(step)
            except (httpx.RequestError, TimeoutError) as error:
                outcome = error
        return step

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
