"""The client, against real servers."""

import asyncio
import json
import logging
import socketserver
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pandas
import polars
import pytest

from dinexport.tables.times import SECOND, as_times
from dinserve import client as dinserve
from dinserve.bundle.reader import Bundle
from dinserve.cli.demo import DEMO_BUNDLE
from dinserve.client import AsyncClient, Client
from dinserve.scoring.sampling import RequestSampler
from loadtest.drills.client_burst import burst
from tests.models import SHOP, assert_close, shop_request
from tests.servers import DINSERVE, free_port, running, wait_for


@pytest.fixture(scope="module")
def server(shop):
    limits = ["--max-candidates", "40", "--max-body-bytes", "3000", "--api-keys", "secret"]
    with running([*DINSERVE, "serve", shop.bundle.path, *limits]) as started:
        yield started


@pytest.fixture(params=["sync", "async"])
def call(request):
    def run(url, method="predict", api_key="secret", **arguments):
        async def in_a_loop():
            async with AsyncClient(url, api_key=api_key) as client:
                return await getattr(client, method)(**arguments)

        if request.param == "async":
            return asyncio.run(in_a_loop())
        with Client(url, api_key=api_key) as client:
            return getattr(client, method)(**arguments)

    return run


@contextmanager
def proxy(url, answer):
    """`answer(body, calls)` gives a status and headers of its own, or None to pass the call on."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            calls.append((time.monotonic(), float(self.headers["x-deadline-ms"]), json.loads(body)))
            if own := answer(calls[-1][2], len(calls)):
                reply = httpx.Response(own[0], **own[1])
            else:
                reply = httpx.post(url + self.path, content=body, headers={"x-api-key": "secret"})
            self.send_response(reply.status_code)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.handle_error = lambda *_: None  # A client that has given up has hung up.
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}", calls
        finally:
            listener.shutdown()


def test_arrays_dataframes_and_rows_give_the_same_scores(shop, server, call):
    request = shop_request(brand=[2**53 + 1, None, 123], price=[0.05, None, 0.3])
    columns = request.pop("candidates")
    history = {name: np.array(each, np.int32) for name, each in request["history"].items()}
    user = request["user"] | {"user_id": np.int64(7), "place": np.array([0.5, -1], np.float32)}
    user["site"] = np.array(b"news")
    frame = pandas.DataFrame(columns | {"brand": pandas.array(columns["brand"], "Int64")})
    arrays = columns | {"item_id": np.array(columns["item_id"]), "price": np.array(columns["price"], float)}
    rows = [dict(zip(columns, each, strict=True)) for each in zip(*columns.values(), strict=True)]
    expected = shop.torch_scores(request | {"candidates": columns})
    for candidates in (columns, arrays, frame, polars.DataFrame(columns), rows):
        result = call(server.url, candidates=candidates, user=user, history=pandas.DataFrame(history))
        assert_close(result.scores, expected)
        assert (result.unknown, result.degraded) == ({}, {"null:brand": [1], "null:price": [1]})
        assert result.model_version == shop.bundle.manifest.model_version and result.order is None


def test_an_oversized_list_is_split_and_rejoined_on_one_version(shop, server, call):
    request, bids = RequestSampler(SHOP).request(150, 4), np.arange(150) % 7
    request["candidates"]["price"][140], request["candidates"]["item_id"][99] = None, -5
    gone = {"json": {"error": {"code": "unknown_version", "message": "", "field": "model_version"}}}
    swaps = iter([(404, gone)])
    with proxy(server.url, lambda body, _: "model_version" in body and next(swaps, None)) as (url, calls):
        result = call(url, "explain", **request, bids=bids, top_k=5)
    assert_close(result.scores, expected := shop.torch_scores(request))
    assert result.order.tolist() == np.argsort(-expected * bids, kind="stable")[:5].tolist()
    assert (result.degraded, result.unknown["item_id"]) == ({"null:price": [140]}, [-5])
    assert result.attention["interest"].weights.shape == (150, 4) and len(result.ecpm) == 150
    assert [body.get("model_version") for *_, body in calls[-3:]] == [result.model_version] * 3


def test_retries_honour_retry_after_within_one_deadline(server, call):
    def busy_once(_, calls):
        return (503, {"headers": {"Retry-After": "1"}}) if calls == 1 else None

    with proxy(server.url, busy_once) as (url, calls):
        assert len(call(url, **shop_request(), deadline=20).scores) == 3
        assert calls[1][0] - calls[0][0] >= 1 and calls[1][1] <= calls[0][1] - 1000
        calls.clear()
        with pytest.raises(dinserve.Unavailable):
            call(url, **shop_request(), deadline=0.9)
        assert len(calls) == 1
    with proxy(server.url, lambda *_: time.sleep(0.5)) as (url, calls), pytest.raises(dinserve.DeadlineExceeded):
        call(url, **shop_request(), deadline=0.2)


def test_each_failure_has_its_exception(server, call):
    with pytest.raises(dinserve.RequestRejected, match="expected a number") as raised:
        call(server.url, **shop_request(price=[1, float("inf"), 2]))
    assert (raised.value.status, raised.value.field) == (422, "candidates.price[1]")
    with pytest.raises(dinserve.RequestRejected, match="bids: expected 3"):
        call(server.url, **shop_request(), bids=[1])
    with pytest.raises(dinserve.AccessDenied):
        call(server.url, api_key="wrong", **shop_request())
    with pytest.raises(dinserve.VersionNotLoaded):
        call(server.url, **shop_request(), model_version="other")
    with pytest.raises(dinserve.Unavailable, match="can't reach"):
        call(f"http://127.0.0.1:{free_port()}", **shop_request(), deadline=0.3)
    with proxy(server.url, lambda *_: (200, {"text": "<html>"})) as (url, _), pytest.raises(dinserve.ServerFailed):
        call(url, **shop_request())


def test_what_cant_be_sent_or_read_is_a_client_error(server, call):
    for wrong, message in [
        ({"bids": {1: 0.5, 2: 0.1, 3: 0.2}}, "bids: expected a list"),
        ({"bids": 0.5}, "bids: expected a list"),
        ({"bids": [Decimal("inf")] * 3}, r"bids\[0\]"),
        ({"user": {"user_id": object()}}, "^can't send a value of type object"),
    ]:
        with pytest.raises(dinserve.RequestRejected, match=message):
            call(server.url, **shop_request() | wrong)
    garbled = httpx.Response(200, headers={"content-encoding": "gzip"}, stream=httpx.ByteStream(b"plain"))
    with Client(transport=httpx.MockTransport(lambda _: garbled)) as client, pytest.raises(dinserve.ClientError):
        client.predict([], deadline=0.01)


@contextmanager
def peer(handle):
    """`handle(socket, request)` answers each connection's first bytes."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            handle(self.request, self.request.recv(65536))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listener:
        listener.handle_error = lambda *_: None
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{listener.server_address[1]}"
        finally:
            listener.shutdown()


def sent(candidates=(), **options):
    """The body that the client makes of these."""
    bodies = []

    def answer(request):
        bodies.append(json.loads(request.content))
        return httpx.Response(200, json={"scores": [], "model_version": "1"})

    with Client(transport=httpx.MockTransport(answer)) as client:
        client.predict(candidates, **options)
    return bodies[0]


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n"])
def test_the_deadline_holds_against_a_peer_that_trickles(call, start):
    def trickle(connection, _):
        connection.sendall(start)
        for _ in range(3000):
            if returned.wait(0.02):
                return
            connection.sendall(b"x")
        outlasted.append(True)

    returned, outlasted = threading.Event(), []
    with peer(trickle) as address:
        with pytest.raises(dinserve.DeadlineExceeded):
            call(f"http://{address}", **shop_request(), deadline=0.2)
        returned.set()
    assert not outlasted


@pytest.mark.skipif(sys.platform != "linux", reason="as the other drills")
def test_a_burst_of_a_thousand_calls_all_succeed():
    figures = burst(Bundle.open(DEMO_BUNDLE), deadline=60)
    assert (figures["succeeded"], figures["wrong"]) == (1000, 0)


def test_calls_that_wait_their_turn_keep_their_deadline_and_tell_the_server_what_is_left():
    async def answer(request):
        told.append(float(request.headers["x-deadline-ms"]))
        await released.wait()
        return httpx.Response(200, json={"scores": [], "model_version": "1"})

    async def main():
        async with AsyncClient(transport=httpx.MockTransport(answer), limits=httpx.Limits(max_connections=2)) as client:
            patient = asyncio.gather(*(client.predict([], deadline=600) for _ in range(3)))
            late = await asyncio.gather(*(client.predict([], deadline=0.1) for _ in range(50)), return_exceptions=True)
            released.set()
            await patient
            return set(map(type, late))

    told, released = [], asyncio.Event()
    assert asyncio.run(main()) == {dinserve.DeadlineExceeded}
    assert len(told) == 3 and told[2] <= 600_000 - 100


def test_threads_share_a_client_and_closing_it_ends_its_own(shop, server):
    requests = [shop_request(user_id=each) for each in range(40)]
    with Client(server.url, api_key="secret", deadline=60) as client, ThreadPoolExecutor(20) as pool:
        for request, result in zip(requests, pool.map(lambda each: client.predict(**each), requests), strict=True):
            assert_close(result.scores, shop.torch_scores(request))
    wait_for(lambda: not any(each.name == "dinserve" for each in threading.enumerate()))
    with pytest.raises(RuntimeError, match="closed"):
        client.predict([])


def test_a_key_from_a_file_works(server, call):
    assert len(call(server.url, api_key="secret\r\n", **shop_request()).scores) == 3


def shown(error):
    """All that a handler could print of it, even the causes that Python wouldn't."""
    causes = [shown(each) for each in (error.__cause__, error.__context__) if each]
    return " ".join([repr(error), *traceback.format_exception_only(error), *causes])


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api_key": "hunter2\nmore"}, "^api_key has a line break"),
        ({"api_key": "hunter2\0"}, "^api_key has"),
        ({"api_key": "hunter2\udcff"}, "isn't valid text"),
        ({"headers": {"Authorization": "Bearer hunter2\n"}}, "^the header Authorization has"),
        ({"url": "me:hunter2@127.0.0.1:1"}, "starts with http://"),
        ({"url": "http://me:hunter2/x@127.0.0.1:1"}, "%2F"),
        ({"url": "http://me:12/hunter2@127.0.0.1:1"}, "%2F"),
        ({"url": "http://me:#hunter2@127.0.0.1:1"}, "%23"),
        ({"url": "http://127.0.0.1:1?key=hunter2"}, "no query"),
    ],
)
def test_a_secret_that_cant_be_sent_is_refused_at_once_and_not_shown(kind, options, message):
    with pytest.raises(ValueError, match=message) as raised:
        kind(**options)
    assert "hunter2" not in shown(raised.value)


@pytest.mark.parametrize("status", [None, b"", b"200", b"401", b"503"])
def test_no_error_or_log_line_shows_a_secret(call, caplog, status):
    def echo(connection, request):
        heard.append(request)
        secrets = b" ".join(line for line in request.split(b"\r\n") if line.startswith((b"X-API", b"Authoriz")))
        head = b"HTTP/1.1 %b No\r\nContent-Length: %d\r\nRetry-After: 900\r\n\r\n" % (status, len(secrets))
        connection.sendall(head + secrets if status else secrets + b"\r\n\r\n")
        while connection.recv(65536):
            pass

    heard, encoded = [], "bWU6aHVudGVyLzI="
    caplog.set_level(logging.INFO)
    with peer(echo) as address, pytest.raises(dinserve.ClientError) as raised:
        address = f"127.0.0.1:{free_port()}" if status is None else address
        call(f"http://me:hunter%2F2@{address}", api_key="hunter3", **shop_request(), deadline=60 if status else 0.2)
    assert f"http://{address}/predict" in str(raised.value)
    assert not any(each in shown(raised.value) + caplog.text for each in ("hunter", encoded))
    assert all(f"Basic {encoded}".encode() in each and b"X-API-Key: hunter3" in each for each in heard)
    assert heard or not status


@pytest.mark.parametrize(
    ("code", "field", "message", "count", "sizes"),
    [
        ("too_many_candidates", "candidates.id", "zu viele", 4, [4, 2, 2]),
        ("invalid_request", "user.id", "over the limit", 4, [4]),
        ("invalid_request", "candidates.id", "from a server of 0.1.0", 12_000, [12_000, 6000, 6000]),
    ],
)
def test_it_is_the_code_that_says_whether_to_split(code, field, message, count, sizes):
    def answer(request):
        asked.append(len(json.loads(request.content)["candidates"]["id"]))
        if asked[-1] == count:
            return httpx.Response(422, json={"error": {"code": code, "message": message, "field": field}})
        return httpx.Response(200, json={"scores": [0.5] * asked[-1], "model_version": "1"})

    asked = []
    with Client(transport=httpx.MockTransport(answer)) as client, suppress(dinserve.RequestRejected):
        client.predict({"id": range(count)})
    assert asked == sizes


def test_series_and_ranges():
    ids, expected = [3, 4, 5], {"item": [3, 4, 5]}
    labelled = pandas.Series(ids, ["a", "b", "c"], name="item")
    for given in (labelled, polars.Series("item", ids), {"item": range(3, 6)}, {"item": labelled}):
        assert sent(given, history=given) == {"candidates": expected, "history": expected}
    users = pandas.DataFrame({"id": [2**53 + 1], "age": [np.nan], "city": ["Oslo"], "tags": [range(2)]}, ["ann"])
    row = {"id": 2**53 + 1, "age": None, "city": "Oslo", "tags": [0, 1]}
    assert sent([users.loc["ann"]], user=users.loc["ann"]) == {"user": row, "candidates": [row]}
    assert sent(pandas.Series([{"item": 3}]))["candidates"] == [{"item": 3}]
    assert sent(history=pandas.DataFrame({"item": [ids]}, ["ann"]).loc["ann"])["history"] == expected
    with pytest.raises(dinserve.RequestRejected, match="series has no name"):
        sent(pandas.Series(ids))


def test_dates_are_the_times_that_training_makes_of_them(monkeypatch):
    moment = datetime(2027, 1, 4, 10, 30, 0, 250_000)
    zoned = moment.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=9)))
    seconds, midnight = ((as_times(polars.Series([each])) / SECOND)[0] for each in (moment, moment.date()))
    columns = [
        *([each, None] for each in (moment, zoned, np.datetime64(moment, "ns"))),
        [pandas.Timestamp(zoned), pandas.NaT],
        *(np.array([moment, "NaT"], unit) for unit in ("M8[ms]", "M8[ns]")),
        *(kind([each, None]) for kind in (pandas.Series, polars.Series) for each in (moment, zoned)),
    ]
    days = [[moment.date(), None], np.array([moment, "NaT"], "M8[D]"), polars.Series([moment.date(), None])]
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5")
        time.tzset()
        try:
            for column, expected in [*((each, seconds) for each in columns), *((each, midnight) for each in days)]:
                assert sent(history={"at": column})["history"] == {"at": [expected, None]}
            assert sent(history=pandas.DataFrame({"at": [moment]}))["history"] == {"at": [seconds]}
            assert [sent(now=each)["now"] for each in (zoned, np.datetime64(moment, "ns"))] == [seconds] * 2
            with pytest.raises(dinserve.RequestRejected, match="now: has no zone"):
                sent(now=moment)
            patch.setenv("TZ", "UTC0")
            time.tzset()
            assert sent(now=moment)["now"] == seconds
        finally:
            patch.undo()
            time.tzset()
    for durations in ([timedelta(1)], np.array([1], "m8[ns]"), polars.Series([timedelta(1)])):
        with pytest.raises(dinserve.RequestRejected, match="a duration"):
            sent(history={"at": durations})


def test_a_date_elsewhere_is_an_id_or_is_ignored_and_is_no_number(server, call):
    days = pandas.to_datetime(["2027-01-04"] * 3)
    assert sent({"day": polars.Series([date(2027, 1, 4)])})["candidates"] == {"day": ["2027-01-04"]}
    request = shop_request()
    request["candidates"] = pandas.DataFrame(request["candidates"]).assign(listed=days)
    assert call(server.url, **request).ignored == ["listed"]
    with pytest.raises(dinserve.RequestRejected, match=r"price\[0\]: expected a number"):
        call(server.url, **shop_request(price=days.to_numpy("M8[ns]")))


def test_importing_it_loads_no_engine():
    code = "import sys, dinserve.client; print(*{'numba', 'onnxruntime', 'torch', 'fastapi'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
