"""A worker's connections as a whole: taking in new ones, and making room for them."""

import asyncio
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

_CATCH_UP_AFTER_SECONDS = 0.005  # Idle workers have taken their share of a burst by then.
_ACCEPT_SECONDS = 100e-6  # Roughly


class Doorway:
    """uvloop accepts one connection in each turn of the loop, and a turn that runs a batch takes milliseconds.

    Callers that open a connection whenever none is free would wait ever longer. This accepts more, for as long as
    batches still have half of the loop's time. Where they haven't, requests are so cheap that a connection costs as
    much as one, and accepting faster would put the open ones behind, so that their callers opened yet more.
    """

    def __init__(self, listener: socket.socket) -> None:
        """It must be the object that the worker's server listens on, so that it closes with that."""
        self._listener, self._is_due = listener, False
        self._opening: set[asyncio.Task[None]] = set()

    def note_arrival(
        self, new_protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None, batch_clock: Callable[[], float]
    ) -> None:
        """`batch_clock` runs while a batch holds the loop."""
        if self._is_due:
            return
        loop, started, in_batches_before = asyncio.get_running_loop(), time.monotonic(), batch_clock()

        async def serve(accepted: socket.socket) -> None:
            with suppress(OSError):  # The client left, or failed its handshake.
                await loop.connect_accepted_socket(new_protocol, accepted, ssl=tls)

        def catch_up() -> None:
            self._is_due = False
            spare_seconds = 2 * (batch_clock() - in_batches_before) - (time.monotonic() - started)
            with suppress(OSError):  # None is waiting, or the server has stopped listening.
                for _ in range(int(spare_seconds / _ACCEPT_SECONDS)):
                    self._opening.add(task := loop.create_task(serve(self._listener.accept()[0])))
                    task.add_done_callback(self._opening.discard)

        self._is_due = True
        loop.call_later(_CATCH_UP_AFTER_SECONDS, catch_up)


class Evictable[Connection: asyncio.Protocol]:
    """The connections that may be closed to make room, with the one that has been so for longest first."""

    def __init__(self) -> None:
        self._order: OrderedDict[Connection, None] = OrderedDict()

    def add(self, connection: Connection) -> None:
        self._order[connection] = None
        self._order.move_to_end(connection)

    def discard(self, connection: Connection) -> None:
        self._order.pop(connection, None)

    def take_stalest(self) -> Connection:
        return self._order.popitem(last=False)[0]
