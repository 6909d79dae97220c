"""The two parts of uvicorn that we extend through its internals, which no other module touches."""

import asyncio
import logging
import math
import sys
import time
from collections import deque
from typing import Any, cast

import httptools
from uvicorn.config import STARTUP_FAILURE as STARTUP_FAILURE
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.supervisors.multiprocess import Multiprocess, Process

from dinserve.runtime.waiting_client import Caller
from dinserve.settings import Settings

log = logging.getLogger(__name__)

CONNECTION = "dinserve.connection"
"""In a request's scope: its GuardedProtocol."""
_MAX_PIPELINED = 1000
_MAX_HEAD_BYTES = 64 * 1024
_RESTART_SECONDS = 2


class Supervisor(Multiprocess):
    """uvicorn's own stops the healthy workers if a replacement can't start, as when its version was deleted."""

    def keep_subprocess_alive(self) -> None:
        for index, worker in enumerate(self.processes):
            worker.child_conn.close()  # While our copy is open, a ping to a worker that ends waits out its timeout.
            if self.should_exit.is_set() or worker.is_alive(self.config.timeout_worker_healthcheck):
                continue
            worker.kill()
            worker.join()
            if worker.exitcode == STARTUP_FAILURE:
                if not any(each.exitcode is None and each.wait_until_ready(5) for each in self.processes):
                    self.should_exit.set()
                if self.should_exit.wait(_RESTART_SECONDS):
                    return
            log.warning("Replacing worker %s, which ended with %s", worker.pid, worker.exitcode)
            self.processes[index] = Process(self.config, self.sockets)
            self.processes[index].start()


class GuardedProtocol(HttpToolsProtocol):
    """With the limits that uvicorn's lacks, so that slow or stalled clients can't use up a worker."""

    def __init__(self, settings: Settings, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._patience = settings.client_timeout_ms / 1000
        self._idle_seconds = settings.keep_alive_seconds
        self._check_seconds = min(self._patience, self._idle_seconds) / 4
        self._max_connections = settings.max_connections
        self._max_message_bytes = 2 * settings.max_body_bytes + 2**20  # With chunk sizes and trailers
        self._bytes_left = _MAX_HEAD_BYTES
        self._data = b""
        self._is_new = True
        self.last_active = time.monotonic()
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._read_by = self._written_by = math.inf

    @property
    def give_up_at(self) -> float:
        """Infinite while the client is waiting for us."""
        return min(self._read_by, self._written_by)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._read_by = time.monotonic() + self._patience
        self._watchdog = self.loop.call_later(self._check_seconds, self._check)
        if len(self.connections) > self._max_connections:  # Refusing newcomers would let stalled ones shut them out.
            others = cast(set[GuardedProtocol], self.connections) - {self}
            waited_for = [each for each in others if each.give_up_at < math.inf]
            victim = min(waited_for, key=lambda each: each.last_active, default=self)
            self.connections.discard(victim)
            victim.drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        self._silence_replies()
        super().connection_lost(exc)

    def drop(self) -> None:
        self._silence_replies()
        self.transport.abort()

    def _silence_replies(self) -> None:
        """uvicorn tells only the newest of pipelined requests, and the running one would write to a closed socket."""
        for cycle in self._unanswered:
            cycle.disconnected = True

    def _check(self) -> None:
        if time.monotonic() > self.give_up_at:
            self.drop()
        else:
            self._watchdog = self.loop.call_later(self._check_seconds, self._check)

    def data_received(self, data: bytes) -> None:
        self._bytes_left -= len(data)
        self._data = data
        super().data_received(data)
        self._data = b""
        if len(self._unanswered) > _MAX_PIPELINED:
            self.drop()
        elif self._bytes_left < 0 and not self.transport.is_closing():
            self._silence_replies()
            self.send_400_response("The request's headers or trailers are over the limit.")

    def _should_upgrade(self) -> bool:
        return True

    def handle_websocket_upgrade(self) -> None:
        """Declines any upgrade, such as to HTTP/2, which Java's client asks for by default.

        The parser skips the body of such a request, so a new one reads it again without that header.
        """
        rest = self._data[cast(Exception, sys.exception()).args[0] :]
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            return self.drop()
        lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        return self.data_received(b"\r\n".join([*lines, b"", rest]))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[CONNECTION] = self  # type: ignore[literal-required]
        self.last_active = time.monotonic()
        self._read_by = self.last_active + self._patience

    def on_headers_complete(self) -> None:
        self._bytes_left = self._max_message_bytes
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        if self.cycle.response_complete:  # A refused body is read and dropped, so that its sender gets the reply.
            self._bytes_left += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_left = _MAX_HEAD_BYTES
        if self.parser.should_upgrade():
            return
        self._read_by = time.monotonic() + self._idle_seconds if self.cycle.response_complete else math.inf
        super().on_message_complete()
        if not self.pipeline:  # uvicorn stops reading after a large body, and so wouldn't see the client leave.
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        if self._read_by == math.inf and not self.pipeline:
            self._read_by = time.monotonic() + self._idle_seconds
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():  # It would also start a timer, whose job the watchdog does.
            self.flow.resume_reading()

    def caller(self, deadline: float) -> Caller:
        is_new, self._is_new = self._is_new, False
        return Caller(deadline, self.transport.is_closing, len(self.tasks) == 1, is_new)

    def reply(self, status: int, headers: list[tuple[bytes, bytes]], content: bytes) -> bool:
        """Answers the running request in one write, where ASGI takes two. If it returns False, use ASGI.

        `headers` aren't checked, and must give the length.
        """
        cycle = self._unanswered[0]
        if cycle.disconnected or self.flow.write_paused or not cycle.keep_alive:
            return False
        lines = [b"%b: %b\r\n" % each for each in cycle.default_headers + headers]
        self.transport.write(b"".join([STATUS_LINE[status], *lines, b"\r\n", content]))
        cycle.response_started = cycle.response_complete = True
        self.on_response_complete()
        return True

    def pause_writing(self) -> None:
        self._written_by = time.monotonic() + self._patience
        super().pause_writing()

    def resume_writing(self) -> None:
        self._written_by = math.inf
        super().resume_writing()
