"""The two parts of uvicorn that we extend through its internals, which no other module touches."""

import asyncio
import logging
import math
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import httptools
from uvicorn import Config
from uvicorn.config import STARTUP_FAILURE as STARTUP_FAILURE
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.supervisors.multiprocess import Multiprocess, Process

from dinserve.api.connections import Doorway, Evictable
from dinserve.runtime.waiting_client import Caller
from dinserve.settings import Settings

log = logging.getLogger(__name__)

CONNECTION = "dinserve.connection"
"""In a request's scope: its GuardedProtocol."""
_MAX_PIPELINED = 1000
_MAX_HEAD_BYTES = 64 * 1024
_START_SECONDS, _RESTART_SECONDS = 300, 2
_ANY_REPLY_BEGINS = b"HTTP/1.1 "
_SOUND_OUT_AFTER_SECONDS = 0.1


class Supervisor(Multiprocess):
    """uvicorn's own stops the healthy workers if a replacement can't start, as when its version was deleted."""

    def __init__(self, config: Config, sockets: list[socket.socket]) -> None:
        super().__init__(config, sockets)
        self._spared_until = WeakKeyDictionary[Process, float]()

    def _is_sound(self, worker: Process) -> bool:
        """One that is starting may be silent for longer: imports hold Python's lock, for seconds on a busy machine."""
        if worker.exitcode is not None:
            return False
        if has_started := worker._healthcheck(self.config.timeout_worker_healthcheck):
            self._spared_until[worker] = 0
        spared_until = self._spared_until.setdefault(worker, time.monotonic() + _START_SECONDS)
        return has_started is not None or time.monotonic() < spared_until

    def keep_subprocess_alive(self) -> None:
        for index, worker in enumerate(self.processes):
            worker.child_conn.close()  # While our copy is open, a ping to a worker that ends waits out its timeout.
            if self.should_exit.is_set() or self._is_sound(worker):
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

    def __init__(
        self, settings: Settings, doorway: Doorway, evictable: Evictable["GuardedProtocol"], **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        another = partial(GuardedProtocol, settings, doorway, evictable, **arguments)
        doorway.note_arrival(another, self.config.ssl, self.app.service.seconds_in_batches)
        self._evictable = evictable
        self._patience, self._idle_seconds = settings.client_timeout_ms / 1000, settings.keep_alive_seconds
        self._check_seconds = min(self._patience, self._idle_seconds) / 4
        self._max_connections = settings.max_connections
        self._max_message_bytes = 2 * settings.max_body_bytes + 2**20  # With chunk sizes and trailers
        self._bytes_left = _MAX_HEAD_BYTES
        self._data: bytes | memoryview = b""
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._read_by = self._written_by = math.inf
        self._began_at = 0.0
        self._kept_alive_by_its_body: RequestResponseCycle | None = None
        self._is_scoring = self._has_sent_all = self._is_sounded_out = self._has_had_last_reply = False
        self.last_status = 0
        """Of the replies that went through `reply`."""
        self.http_seconds = 0.0
        """Spent on writing the last of those, and on reading since."""
        self.if_closed_next: Callable[[], None] | None = None
        """Called if the connection ends before another request begins."""

    def _expect_bytes_within(self, seconds: float) -> None:
        """Infinite while the client is waiting for us."""
        self._read_by = time.monotonic() + seconds
        if seconds < math.inf or self._written_by < math.inf:
            self.make_evictable()
        else:
            self._evictable.discard(self)

    def make_evictable(self) -> None:
        """Which it is anyway while we wait for the client."""
        if not self.transport.is_closing():
            self._evictable.add(self)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._read_by = time.monotonic() + self._patience
        self._evictable.add(self)
        self._watchdog = self.loop.call_later(self._check_seconds, self._check)
        if len(self.connections) > self._max_connections:  # Refusing newcomers would let stalled ones shut them out.
            self.connections.discard(victim := self._evictable.take_stalest())
            victim.drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        self._silence_replies()
        super().connection_lost(exc)
        self._evictable.discard(self)
        if self.if_closed_next:
            self.if_closed_next()

    def drop(self) -> None:
        self._silence_replies()
        self.transport.abort()

    def _silence_replies(self) -> None:
        """uvicorn tells only the newest of pipelined requests, and the running one would write to a closed socket."""
        for cycle in self._unanswered:
            cycle.disconnected = True

    def _check(self) -> None:
        if time.monotonic() > min(self._read_by, self._written_by):
            self.drop()
        else:
            self._watchdog = self.loop.call_later(self._check_seconds, self._check)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._has_had_last_reply:
            return
        self._bytes_left -= len(data)
        self._data, started = data, time.monotonic()
        super().data_received(data)
        self._data = b""
        self.http_seconds += time.monotonic() - started
        if len(self._unanswered) > _MAX_PIPELINED:
            self.drop()
        elif self._bytes_left < 0 and not self.transport.is_closing():
            self._silence_replies()
            self.send_400_response("The request's headers or trailers are over the limit.")

    def eof_received(self) -> bool:  # type: ignore[override]
        """The client has either left, or closed only its own half and waits for its replies. TLS has no such state."""
        self._has_sent_all = True
        if stays_open := self._owes_a_reply() and self.scheme == "http":
            self._sound_out_soon()
        return stays_open

    def _owes_a_reply(self) -> bool:
        return bool(self._unanswered) and not self._unanswered[0].more_body

    def _sound_out_soon(self) -> None:
        self.loop.call_later(self._began_at + _SOUND_OUT_AFTER_SECONDS - time.monotonic(), self._sound_out)

    def _sound_out(self) -> None:
        """Sends the reply's first bytes ahead. If the client has left, its machine answers with a reset."""
        if self._is_scoring and not self._is_sounded_out and not self.transport.is_closing():
            self._is_sounded_out = True
            self.transport.write(_ANY_REPLY_BEGINS)

    def _has_left(self) -> bool:
        if self._is_sounded_out and not self.transport.is_closing():
            own = self.transport.get_extra_info("socket")
            if own.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self.drop()
        return self.transport.is_closing()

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
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's own
        return self.data_received(b"\r\n".join([*lines, b"", rest]))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[CONNECTION] = self  # type: ignore[literal-required]
        self._began_at, self.if_closed_next = time.monotonic(), None
        self._expect_bytes_within(self._patience)

    def on_headers_complete(self) -> None:
        self._bytes_left = self._max_message_bytes
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._unanswered.append(self.cycle)
            if self.expect_100_continue and self.cycle.keep_alive:
                # If it is answered first, nobody can tell whether the next bytes are its body or another request.
                self.cycle.keep_alive, self._kept_alive_by_its_body = False, self.cycle

    def shutdown(self) -> None:
        self._kept_alive_by_its_body = None
        super().shutdown()

    def on_body(self, body: bytes) -> None:
        if self._kept_alive_by_its_body is self.cycle:
            self.cycle.keep_alive, self._kept_alive_by_its_body = True, None
        if self.cycle.response_complete:  # A refused body is read and dropped, so that its sender gets the reply.
            self._bytes_left += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_left = _MAX_HEAD_BYTES
        if self.parser.should_upgrade():
            return
        self._expect_bytes_within(self._idle_seconds if self.cycle.response_complete else math.inf)
        super().on_message_complete()
        if not self.pipeline:  # uvicorn stops reading after a large body, and so wouldn't see the client leave.
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        if self._has_sent_all and not self._owes_a_reply():
            self.transport.close()
        if self._read_by == math.inf and not self.pipeline:
            self._expect_bytes_within(self._idle_seconds)
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():  # It would also start a timer, whose job the watchdog does.
            self.flow.resume_reading()

    def caller(self, deadline: float) -> Caller:
        """Of the running request, which must then be answered through `reply`."""
        self._is_scoring = True
        if self._has_sent_all:
            self._sound_out_soon()
        return Caller(deadline, self._has_left)

    def reply(self, status: int, headers: list[tuple[bytes, bytes]], content: bytes) -> bool:
        """Answers the running request in one write, where ASGI takes two. If it returns False, use ASGI.

        `headers` aren't checked, and must give the length.
        """
        cycle, status_line, started = self._unanswered[0], STATUS_LINE[status], time.monotonic()
        self.last_status, self._is_scoring = status, False
        if self.transport.is_closing():
            cycle.disconnected = True
        if cycle.disconnected or (self.flow.write_paused and not self._is_sounded_out):
            return False
        if self._is_sounded_out:
            status_line, self._is_sounded_out = status_line.removeprefix(_ANY_REPLY_BEGINS), False
        lines = [b"%b: %b\r\n" % each for each in cycle.default_headers + headers]
        end = b"\r\n" if cycle.keep_alive else b"connection: close\r\n\r\n"
        self.transport.write(b"".join([status_line, *lines, end, content]))
        cycle.response_started = cycle.response_complete = True
        if not cycle.keep_alive:
            self._end(is_still_sending=cycle.more_body)
        self.on_response_complete()
        self.http_seconds = time.monotonic() - started
        return True

    def _end(self, is_still_sending: bool) -> None:
        """Closing on unread bytes is a reset, which may cost the client its reply. So it gets time to close first."""
        self._has_had_last_reply = True
        if not is_still_sending:
            self.transport.close()
        elif self.transport.can_write_eof():
            self.transport.write_eof()

    def pause_writing(self) -> None:
        self._written_by = time.monotonic() + self._patience
        self._evictable.add(self)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._written_by = math.inf
        if self._read_by == math.inf:
            self._evictable.discard(self)
        super().resume_writing()
