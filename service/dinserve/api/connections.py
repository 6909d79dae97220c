"""A worker's connections as a whole: taking in new ones, and making room for them."""

import asyncio
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

_CATCH_UP_AFTER_SECONDS = 0.002  # Idle workers have taken their share of a burst by then.
_MOST_AT_ONCE = 64

Connection = TypeVar("Connection", bound=asyncio.Protocol)


class Doorway:
    """uvloop accepts one connection in each turn of the loop, and a busy turn takes milliseconds.

    Callers that open a connection whenever none is free would then open ever more. This accepts the rest.
    """

    def __init__(self, listener: socket.socket) -> None:
        """It must be the object that the worker's server listens on, so that it closes with that."""
        self._listener, self._is_due = listener, False
        self._opening: set[asyncio.Task[None]] = set()

    def note_arrival(self, new_protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_CATCH_UP_AFTER_SECONDS, self._catch_up, new_protocol, tls)

    def _catch_up(self, new_protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None) -> None:
        async def serve(accepted: socket.socket) -> None:
            with suppress(OSError):  # The client left, or failed its handshake.
                await asyncio.get_running_loop().connect_accepted_socket(new_protocol, accepted, ssl=tls)

        self._is_due = False
        with suppress(OSError):  # None is waiting, or the server has stopped listening.
            for _ in range(_MOST_AT_ONCE):
                self._opening.add(task := asyncio.create_task(serve(self._listener.accept()[0])))
                task.add_done_callback(self._opening.discard)


class Evictable(Generic[Connection]):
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
