"""Access, metrics, logs, limits on clients, and stopping."""

import json
import os
import re
import resource
import signal
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dinserve.cli.demo import DEMO_BUNDLE, DEMO_REQUEST
from dinserve.cores import usable_cores
from dinserve.scoring.sampling import RequestSampler
from dinserve.telemetry.request_log import read_request_log
from loadtest.traffic.driver import message
from tests.cases import ROOT
from tests.models import SHOP, shop_request
from tests.servers import DINSERVE, free_port, wait_for

HUGE = json.dumps(RequestSampler(SHOP).request(10_000, 2000)).encode()


def scrape(server):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=10)


def is_closed_by_the_server(connection):
    try:
        while connection.recv(2**20):
            pass
    except ConnectionResetError:
        pass
    return True


def test_keys(serve):
    env = os.environ | {"DINSERVE_API_KEYS": "old-key, new-key", "DINSERVE_ADMIN_KEY": "admin-key\n"}
    server = serve(DEMO_BUNDLE, env=env)

    def status(method, path, **headers):
        return server.client.request(method, path, json=DEMO_REQUEST, headers=headers).status_code

    for route in [
        ("POST", "/predict"),
        *(("GET", f"/{each}") for each in ("model", "metrics", "versions", "openapi.json")),
    ]:
        assert (
            status(*route)
            == status(*route, Authorization="Bearer old")
            == status(*route, Authorization="Bearer")
            == 401
        )
        assert status(*route, Authorization="bearer old-key") == status(*route, **{"X-API-Key": "new-key"}) == 200
    assert status("GET", "/healthz") == status("GET", "/readyz") == 200
    assert (
        status("POST", "/admin/rollback", Authorization="Bearer new-key") == status("POST", "/%61dmin/rollback") == 401
    )
    assert status("POST", "/admin/rollback", Authorization="Bearer admin-key") == 409
    assert "-key" not in server.log
    plain = serve(DEMO_BUNDLE).client
    assert [plain.delete(path, headers={"X-API-Key": ""}).status_code for path in ("/admin/pin", "/users/1")] == [
        403
    ] * 2
    assert "start it with --events" in plain.post("/events", json={"events": []}).json()["error"]["message"]


def test_tls(key_and_certificate):
    key, certificate, port = *key_and_certificate, free_port()
    command = [*DINSERVE, "serve", DEMO_BUNDLE, "--port", str(port), "--tls-cert", certificate, "--tls-key", key]
    transport = httpx.HTTPTransport(verify=ssl.create_default_context(cafile=certificate), retries=8)
    with subprocess.Popen(command) as process, httpx.Client(transport=transport, timeout=30) as client:
        try:
            assert len(client.post(f"https://127.0.0.1:{port}/predict", json=DEMO_REQUEST).json()["scores"]) == len(
                DEMO_REQUEST["candidates"]["item_id"]
            )
        finally:
            process.terminate()


def test_metrics_are_right_across_workers_and_a_dead_one_is_replaced(shop, serve):
    server, version = serve(shop.bundle.path, "--workers", 2), shop.bundle.manifest.model_version
    wait_for(lambda: server.log.count("startup complete") == 2)
    requests = [shop_request(item_id=[1, -1, -2], price=[None] * 3)] * 150 + [shop_request(price=...)] * 50
    with ThreadPoolExecutor(8) as pool:
        replies = list(
            pool.map(lambda each: server.client.post("/predict", json=each, headers={"Connection": "close"}), requests)
        )
    assert len({reply.headers["X-Request-Id"].partition("-")[0] for reply in replies}) == 2
    scores, found = replies[0].json()["scores"], scrape(server)
    expected = {
        ("dinserve_requests_total", "ok"): 150,
        ("dinserve_requests_total", "invalid_request"): 50,
        ("dinserve_requests_total", "overloaded"): 0,
        ("dinserve_stage_seconds_count", "parse"): 150,
        ("dinserve_batch_requests_sum",): 150,
        ("dinserve_batch_candidates_sum",): 450,
        ("dinserve_ids_total", "item_id", version): 450,
        ("dinserve_unknown_ids_total", "item_id", version): 300,
        ("dinserve_degraded_requests_total", "null"): 150,
        ("dinserve_score_bucket", "0.5", version): 150 * sum(score <= 0.5 for score in scores),
        ("dinserve_score_sum", version): pytest.approx(150 * sum(scores)),
        ("dinserve_serving_workers", version): 2,
        ("dinserve_queue_requests",): 0,
    }
    assert {key: found[key] for key in expected} == expected
    assert ("dinserve_stage_seconds_bucket", "2.5e-05", "parse") in found

    psutil.Process(int(re.search(r"server process \[(\d+)", server.log)[1])).kill()
    wait_for(lambda: server.log.count("startup complete") == 3)
    assert {key: value for key, value in scrape(server).items() if key in expected} == expected


def test_dashboards_and_alerts_use_only_metrics_that_exist(serve):
    exposed = set(re.findall(r"# TYPE (\w+)", serve(DEMO_BUNDLE).client.get("/metrics").text))
    texts = [
        path.read_text() for folder in ("grafana", "prometheus") for path in (ROOT / "deploy" / folder).rglob("*.*")
    ]
    text = " ".join(texts)
    used = {re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(r"[\w:]*dinserve_[\w:]*\w", text)}
    assert len(used) > 10
    assert used <= exposed.union(re.findall(r"- record: (\S+)", text))


def test_logs_are_json_with_request_ids_and_no_values(shop, serve):
    server = serve(shop.bundle.path, "--access-log")
    replies = [
        server.client.post(
            "/predict", json=shop_request(site="private", brand=["secret"] * 3), headers={"X-Request-Id": "mine-1"}
        ),
        server.client.post(
            "/predict", json=shop_request(user_id="private") | {"secret": 1}, headers={"X-Request-Id": 'a "b"'}
        ),
    ]
    assert [reply.headers["X-Request-Id"] == "mine-1" for reply in replies] == [True, False]
    lines = [line for line in map(json.loads, server.log.splitlines()) if "request_id" in line]
    assert [(each["request_id"], each["status"]) for each in lines] == [
        (each.headers["X-Request-Id"], each.status_code) for each in replies
    ]
    assert not re.search("private|secret", server.log)


def test_the_request_log_is_bounded_and_locust_replays_it(serve, tmp_path):
    folder = tmp_path / "log"
    server = serve(DEMO_BUNDLE, "--request-log", folder, "--request-log-rate", 1, "--request-log-mb", 0.05)
    for user in range(400):
        body = json.dumps(DEMO_REQUEST | {"user": {"user_id": user, "gender": 2}}, indent=1)
        reply = server.client.post("/predict", content=body).json()
    wait_for(lambda: any(each["request"]["user"]["user_id"] == 399 for each in read_request_log(folder)))
    assert 0.03 * 2**20 < sum(path.stat().st_size for path in folder.iterdir()) <= 0.05 * 2**20
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    with max(folder.iterdir()).open("ab") as file:
        file.write(b'{"format_version": 1, "torn')
    *_, last = read_request_log(folder)
    assert last.items() >= (reply | {"format_version": 1, "request": json.loads(body)}).items()

    other = serve(DEMO_BUNDLE, "--api-keys", "key")
    options = ["--headless", "-u", "2", "-t", "1s", "--replay", folder, "--api-key", "key", "--host", other.url]
    subprocess.run([sys.executable, "-m", "locust", "-f", "loadtest/locustfile.py", *options], cwd=ROOT, check=True)
    other.client.headers["X-API-Key"] = "key"
    found = scrape(other)
    assert found["dinserve_batch_candidates_sum",] >= 3 * found["dinserve_requests_total", "ok"] > 0


def test_no_work_is_done_for_a_caller_that_has_left(shop, serve):
    server = serve(shop.bundle.path)
    with connect(server) as connection:
        connection.sendall(message(HUGE))
        wait_for(lambda: scrape(server)["dinserve_queue_requests",])
    wait_for(lambda: scrape(server)["dinserve_requests_total", "abandoned"], 5)
    assert scrape(server)["dinserve_batch_candidates_sum",] < 10_000


def test_what_cannot_make_its_deadline_is_refused_unparsed_and_small_requests_still_pass(shop, serve):
    server = serve(shop.bundle.path, "--threads", 1)
    with ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(connect(server)).sendall(message(HUGE, X_Deadline_Ms=10**6))
        wait_for(lambda: scrape(server)["dinserve_queue_requests",] == 6)
        replies = (
            server.client.post("/predict", content=b"not JSON", headers={"X-Deadline-Ms": "8"}) for _ in range(9)
        )
        # On a busy machine the 8 ms may pass before the server gets to decide.
        assert next(each.status_code for each in replies if each.status_code != 504) == 503
        assert server.client.post("/predict", content=HUGE, headers={"X-Deadline-Ms": "2000"}).status_code == 503
        assert server.client.post("/predict", json=shop_request(), headers={"X-Deadline-Ms": "2000"}).status_code == 200


def test_stalled_clients_are_dropped_and_shut_nobody_out(serve):
    server = serve(DEMO_BUNDLE, "--client-timeout-ms", 1000, "--max-connections", 20)
    whole = message(json.dumps(DEMO_REQUEST).encode())
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect(server)) for _ in range(60)]
        for connection, part in zip(stalled[-12:], [b"", b"\r\n", whole[:30], whole[:-5]] * 3, strict=True):
            connection.sendall(part)
        assert httpx.post(f"{server.url}/predict", json=DEMO_REQUEST).status_code == 200
        assert all(map(is_closed_by_the_server, stalled))

        never_reads = stack.enter_context(connect(server))
        with pytest.raises(ConnectionError):
            while True:
                never_reads.sendall(b"GET /openapi.json HTTP/1.1\r\nHost: test\r\n\r\n" * 5)
                time.sleep(0.01)
        with pytest.raises(ConnectionError):
            (endless_headers := stack.enter_context(connect(server))).sendall(b"GET / HTTP/1.1\r\n")
            for _ in range(10_000):
                endless_headers.sendall(b"X-More: " + b"a" * 10_000 + b"\r\n")
    assert "Traceback" not in server.log


def test_newcomers_displace_idle_connections_and_not_each_other(serve):
    server, whole = serve(DEMO_BUNDLE, "--max-connections", 10), message(json.dumps(DEMO_REQUEST).encode())
    with ExitStack() as stack:
        for count in (8, 8):
            for connection in [stack.enter_context(connect(server)) for _ in range(count)]:
                connection.sendall(whole)
                assert connection.recv(1000).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("split", [False, True])
def test_a_request_that_offers_an_upgrade_is_served_without_it(serve, split):
    body = json.dumps(DEMO_REQUEST).encode()
    whole = message(body, Connection="Upgrade, HTTP2-Settings", Upgrade="h2c", Content_Length=f"{len(body):05000}")
    with connect(serve(DEMO_BUNDLE)) as connection:
        for _ in range(2):
            for part in (whole[: -len(body)], body) if split else (whole,):
                connection.sendall(part)
                time.sleep(0.1)
            assert connection.recv(1000).startswith(b"HTTP/1.1 200")


def test_half_sent_bodies_cannot_fill_the_memory(serve):
    server = serve(DEMO_BUNDLE, "--max-body-bytes", 200_000)
    with ExitStack() as stack:
        for _ in range(60):
            stack.enter_context(connect(server)).sendall(message(bytes(200_000))[:-10])
        wait_for(lambda: scrape(server)["dinserve_requests_total", "overloaded"] >= 60 - 40)
        assert server.client.post("/predict", json=DEMO_REQUEST).status_code == 200


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process")
def test_bodies_past_each_limit_are_refused_under_a_memory_cap(serve):
    server = serve(DEMO_BUNDLE)
    process = psutil.Process(server.process.pid)
    process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + 600 * 2**20,) * 2)
    many = 4_000_000
    for body, cause in [
        (b" " * 50 * 2**20, "limit of 8388608 bytes"),
        (b'{"candidates": {"item_id": [' + b"1," * many + b"1]}}", "limit of 10000 candidates"),
        (b'{"candidates": [' + b"{}," * (many // 2) + b"{}]}", "10000 candidates"),
        (b'{"candidates": [], "history": {"hist_item_id": [' + b"1," * many + b"1]}}", "limit of 10000 history"),
        (b"{%b}" % b",".join(b'"%x":1' % key for key in range(700_000)), "more than 100000 keys"),
        (b"{%b}" % b",".join(b'"%x":1' % key for key in range(100_000)), "unknown key"),
        (b"[" * 100_000 + b"]" * 100_000, "recursion limit"),
        (b'{"user": {"x": ' + b'{"x":' * 100_000, "recursion limit"),
    ]:
        reply = server.client.post("/predict", content=body)
        print(f"{cause}: {reply.elapsed.total_seconds():.3f} s")
        assert cause in reply.json()["error"]["message"]
    assert server.client.post("/predict", json=DEMO_REQUEST).status_code == 200


def test_sigterm_finishes_what_it_can_within_the_limit(shop, serve):
    server = serve(
        shop.bundle.path, "--drain-seconds", 2, "--threads", 1, "--attention", "onnx", "--deadline-ms", 10**6
    )
    with ThreadPoolExecutor(2) as pool, connect(server) as slow:
        endless = pool.submit(server.client.post, "/predict", content=HUGE)
        wait_for(lambda: scrape(server)["dinserve_queue_requests",])
        whole = message(json.dumps(shop_request()).encode())
        slow.sendall(whole[:-5])
        time.sleep(0.3)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: "Shutting down" in server.log)
        slow.sendall(whole[-5:])
        assert slow.recv(100).startswith(b"HTTP/1.1 200")
        assert endless.result().status_code == 503
    assert server.process.wait(10) == 0


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000"}, 1),
        (
            "3:cpu,cpuacct:/host/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "100000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("0::/", {"cpu.max": "max 100000"}, None),
    ],
)
def test_a_containers_cpu_limit_counts(tmp_path, membership, files, limit):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path, tmp_path / "membership") == (limit or usable_cores(tmp_path, tmp_path / "none"))


def test_schemathesis_finds_no_server_error(shop, serve, tmp_path):
    (tmp_path / "models").mkdir(), (tmp_path / "models" / "v1").symlink_to(shop.bundle.path)
    server = serve(tmp_path / "models", "--admin-key", "admin-key")
    options = "--checks not_a_server_error --max-examples 60 --seed 0 --exclude-path /metrics --phases examples,fuzzing"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options.split()]
    # A passed deadline is a 504, which it would count as an error.
    headers = ["-H", "X-API-Key: admin-key", "-H", "X-Deadline-Ms: 20000"]
    result = subprocess.run([*command, *headers], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
    found = scrape(server)
    assert found["dinserve_requests_total", "invalid_request"] > 10
    assert found["dinserve_requests_total", "internal_error"] == 0
