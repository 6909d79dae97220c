"""The client, against real servers."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pandas
import polars
import pytest

from dinserve import client as dinserve
from dinserve.client import AsyncClient, Client
from dinserve.scoring.sampling import RequestSampler
from tests.models import SHOP, assert_close, shop_request
from tests.servers import DINSERVE, free_port, running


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


def test_importing_it_loads_no_engine():
    code = "import sys, dinserve.client; print(*{'numba', 'onnxruntime', 'torch', 'fastapi'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
