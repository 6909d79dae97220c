"""The corners of HTTP, bursts of new connections, and storms of refusals."""

import asyncio
import heapq
import json
import socket
import ssl
import time
from contextlib import closing

import pytest
import uvloop

from dinserve.api import refusal_brake
from dinserve.api.connections import Doorway
from dinserve.api.refusal_brake import RefusalBrake
from dinserve.scoring.sampling import RequestSampler
from loadtest.traffic.driver import message
from tests.models import SHOP, shop_request
from tests.servers import DINSERVE, running

SMALL = json.dumps(shop_request()).encode()
LARGE = json.dumps(RequestSampler(SHOP).request(10_000, 500)).encode()
TOO_MUCH = 9 * 2**20


@pytest.fixture(scope="module")
def server(shop):
    with running(
        [*DINSERVE, "serve", shop.bundle.path, "--workers", 1, "--threads", 1, "--deadline-ms", 100_000]
    ) as server:
        yield server
        assert "Traceback" not in server.log


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=60)


@pytest.fixture
def connection(server):
    with connect(server) as own, own.makefile("rwb") as file:
        file.half_close = lambda: own.shutdown(socket.SHUT_WR)
        yield file


def send(connection, data):
    connection.write(data)
    connection.flush()


def read_reply(connection):
    version, status, _ = connection.readline().split(b" ", 2)
    assert version == b"HTTP/1.1"
    headers = dict(line.strip().decode().split(": ") for line in iter(connection.readline, b"\r\n"))
    return int(status), headers, connection.read(int(headers.get("content-length", 0)))


@pytest.mark.parametrize("path", ["/predict", "/v2/models/din/infer", "/admin/rollback"])
def test_a_refusal_before_an_expected_body_ends_the_connection_and_says_so(connection, path):
    send(connection, message(b"", path, Content_Length=TOO_MUCH, Expect="100-continue"))
    found, headers, _ = read_reply(connection)
    assert (found in (403, 413), headers["connection"], connection.read()) == (True, "close", b"")


def test_a_client_that_sends_the_refused_body_after_all_still_gets_its_reply(connection):
    send(connection, message(b"", Content_Length=TOO_MUCH, Expect="100-continue"))
    connection.peek(1)
    send(connection, bytes(TOO_MUCH))
    assert read_reply(connection)[0] == 413


def test_an_expected_body_that_is_asked_for_keeps_the_connection(connection):
    for _ in range(2):
        send(connection, message(b"", Content_Length=len(SMALL), Expect="100-continue"))
        assert read_reply(connection)[0] == 100
        send(connection, SMALL)
        status, headers, _ = read_reply(connection)
        assert (status, headers.get("connection")) == (200, None)


@pytest.mark.parametrize("bodies", [[SMALL], [LARGE], [LARGE, SMALL, LARGE]], ids=["small", "large", "pipelined"])
def test_a_client_that_closes_its_half_gets_every_reply(server, connection, bodies):
    send(connection, b"".join(map(message, bodies)) + b"GET /readyz HTTP/1.1\r\nHost: test\r\n\r\n" * (len(bodies) > 1))
    connection.half_close()
    replies = [read_reply(connection)[2] for _ in bodies]
    assert replies == [server.client.post("/predict", content=body).content for body in bodies]
    if len(bodies) > 1:
        assert read_reply(connection)[0] == 200
    assert connection.read() == b""


def test_a_client_that_closes_its_half_in_mid_request_is_closed(connection):
    send(connection, message(SMALL) + message(SMALL)[:-5])
    connection.half_close()
    assert read_reply(connection)[0] == 200
    assert connection.read() == b""


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_turn_that_a_batch_took_lets_in_many_connections(key_and_certificate, encrypted):
    key, certificate = key_and_certificate
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    trust = ssl.create_default_context(cafile=certificate) if encrypted else None

    class Greeter(asyncio.Protocol):
        def connection_made(self, transport):
            transport.write(b"hello")
            transport.close()

    async def greeting(own):
        reader, writer = await asyncio.open_connection(sock=own, ssl=trust, server_hostname=trust and "127.0.0.1")
        with closing(writer):
            return await reader.read()

    async def main(listener):
        waiting = [socket.create_connection(listener.getsockname()) for _ in range(30)]
        Doorway(listener).note_arrival(Greeter, tls if encrypted else None, time.monotonic)
        return await asyncio.wait_for(asyncio.gather(*map(greeting, waiting)), 60)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        assert uvloop.run(main(listener)) == [b"hello"] * 30


class Clock:
    now = 1000.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(refusal_brake, "time", clock := Clock())
    return clock


def refusals_each_second(clock, brake, callers, parsing_seconds=0, closes=False, seconds=5e-5):
    """Each caller retries as soon as it has its answer, and the server needs `seconds` to give one."""
    asking_at, end, count = [clock.now] * callers, clock.now + 20, 0
    while clock.now < end:
        clock.now = max(clock.now, asking_at[0]) + seconds + 2 * parsing_seconds
        heapq.heapreplace(asking_at, clock.now + brake.delay(seconds / 2, parsing_seconds))
        if closes:
            brake.note_closed()
        count += 1
    return count / 20


@pytest.mark.parametrize("callers", [10, 500, 2000])
def test_callers_that_retry_at_once_are_slowed_and_the_dearer_their_refusals_the_more(clock, callers):
    plain = refusals_each_second(clock, RefusalBrake(), callers)
    assert plain < 2000
    assert refusals_each_second(clock, RefusalBrake(), callers, parsing_seconds=1.5e-4) < 0.6 * plain
    assert refusals_each_second(clock, RefusalBrake(), callers, closes=True) < 0.6 * plain


@pytest.mark.parametrize("seconds", [2e-5, 5e-5, 4e-4, 2e-3])
def test_refusals_leave_most_of_a_core_however_slow_it_is(clock, seconds):
    assert refusals_each_second(clock, RefusalBrake(), 100, seconds=seconds) * seconds < 0.1


def test_a_steady_rate_of_refusals_is_never_delayed_even_after_a_storm(clock):
    refusals_each_second(clock, brake := RefusalBrake(), 2000)
    clock.now += 2
    for _ in range(10_000):
        clock.now += 1 / 4000
        assert brake.delay(2.5e-5) == 0
