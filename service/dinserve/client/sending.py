"""Making one HTTP call, which ends by its deadline whatever the network does.

At each step of each call, httpx's pool goes through all its connections and all the calls that wait for one, which in a
burst takes far longer than the calls. So calls wait here, and each then has a client of httpx to itself.
"""

import asyncio
import contextvars
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import httpx

from dinserve.client.endpoint import Endpoint


class Call(NamedTuple):
    url: httpx.URL
    content: bytes
    deadline: float
    """On the clock of `time.monotonic`."""
    method: str = "POST"

    def seconds_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def arguments(self) -> dict[str, Any]:
        """For httpx, if the call is made now."""
        left = self.seconds_left()
        headers = {"X-Deadline-Ms": f"{1000 * left:.1f}"}
        return {"method": self.method, "url": self.url, "content": self.content, "headers": headers, "timeout": left}


class Response(NamedTuple):
    status: int
    headers: httpx.Headers
    content: bytes


Outcome = Response | httpx.RequestError | TimeoutError


def _exchange(http: httpx.Client, call: Call) -> Response:
    with http.stream(**call.arguments()) as response:
        chunks = []
        for chunk in response.iter_bytes():
            call.seconds_left()  # A peer that trickles bytes mustn't keep the thread.
            chunks.append(chunk)
    return Response(response.status_code, response.headers, b"".join(chunks))


def _work(calls: SimpleQueue[Any], outcomes: SimpleQueue[Response | BaseException]) -> None:
    for context, http, call, give_back in iter(calls.get, None):
        outcome: Response | BaseException
        try:
            outcome = context.run(_exchange, http, call)
        except BaseException as error:
            outcome = error
        give_back(http)
        outcomes.put(outcome)


class _Helper:
    """A thread that makes calls. httpx limits each read and write, but neither their sum nor a name's look-up."""

    def __init__(self) -> None:
        self.calls, self.outcomes = SimpleQueue[Any](), SimpleQueue[Response | BaseException]()
        self.thread = threading.Thread(target=_work, args=(self.calls, self.outcomes), name="dinserve", daemon=True)
        self.thread.start()
        weakref.finalize(self, self.calls.put, None)


class _Clients[Http: (httpx.Client, httpx.AsyncClient)]:
    """The one that was used last is used first, since its connection is the likeliest to be open."""

    def __init__(self, kind: type[Http], options: dict[str, Any]) -> None:
        self._make: Callable[[], Http] = partial(kind, **options)
        self.made: list[Http] = [self._make()]
        self.free: list[Http] = self.made.copy()

    def take(self) -> Http:
        if self.made[0].is_closed:
            raise RuntimeError("the client has been closed")
        with suppress(IndexError):
            return self.free.pop()
        self.made.append(http := self._make())
        return http


class Sender:
    def __init__(self, endpoint: Endpoint) -> None:
        self._clients = _Clients(httpx.Client, endpoint.httpx_options)
        self._slots, self._helpers = threading.Semaphore(endpoint.calls_at_once), list[_Helper]()

    def __call__(self, call: Call) -> Outcome:
        try:
            if not self._slots.acquire(timeout=call.seconds_left()):
                return TimeoutError()
            try:
                outcome = self._on_a_thread(call)
            finally:
                self._slots.release()
        except (Empty, TimeoutError):
            return TimeoutError()
        if not isinstance(outcome, Outcome):
            raise outcome
        return outcome

    def _on_a_thread(self, call: Call) -> Response | BaseException:
        """A helper that is late is let go, and its thread ends when its call does."""
        helper = self._helper()
        context = contextvars.copy_context()  # For tracers, and for the hooks that httpx was given
        helper.calls.put((context, self._clients.take(), call, self._clients.free.append))
        outcome = helper.outcomes.get(timeout=call.seconds_left())
        self._helpers.append(helper)
        return outcome

    def _helper(self) -> _Helper:
        with suppress(IndexError):
            if (helper := self._helpers.pop()).thread.is_alive():  # None is in a forked process.
                return helper
        return _Helper()

    def close(self) -> None:
        self._helpers.clear()
        for http in self._clients.made:
            http.close()


class AsyncSender:
    def __init__(self, endpoint: Endpoint) -> None:
        self._clients = _Clients(httpx.AsyncClient, endpoint.httpx_options)
        self._slots = asyncio.Semaphore(endpoint.calls_at_once)

    async def __call__(self, call: Call) -> Outcome:
        try:
            async with asyncio.timeout(call.seconds_left()), self._slots:
                arguments: dict[str, Any] = call.arguments() | {"timeout": None}
                http = self._clients.take()
                try:
                    response = await http.request(**arguments)
                finally:
                    self._clients.free.append(http)
        except (httpx.RequestError, TimeoutError) as error:
            return error
        return Response(response.status_code, response.headers, response.content)

    async def close(self) -> None:
        for http in self._clients.made:
            await http.aclose()
