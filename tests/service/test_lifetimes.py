"""How long workers and idle connections last."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import psutil
from uvicorn import Config

from dinserve.api.uvicorn_parts import Process, Supervisor
from dinserve.cli.demo import DEMO_BUNDLE, DEMO_REQUEST
from dinserve.settings import Settings
from loadtest.traffic.driver import message
from tests.servers import DINSERVE, free_port, wait_for


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # A container may have nobody to collect it.
    except psutil.NoSuchProcess:
        return True


def is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def killed(parent):
    """Gives its children, and leaves none of them running."""
    children = psutil.Process(parent.pid).children()
    parent.kill()
    parent.wait()
    try:
        yield children
    finally:
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.send_signal(signal.SIGKILL)


def test_the_workers_of_a_killed_parent_free_the_port_drain_and_leave_nothing(serve, tmp_path):
    server = serve(DEMO_BUNDLE, "--workers", 2, env=os.environ | {"TMPDIR": str(tmp_path)})
    wait_for(lambda: server.log.count("startup complete") == 2)
    port, body = server.client.base_url.port, json.dumps(DEMO_REQUEST).encode()
    expected = server.client.post("/predict", content=body).json()
    assert len(list(tmp_path.iterdir())) == 1
    with socket.create_connection(("127.0.0.1", port), 60) as caller, caller.makefile("rb") as replies:
        caller.sendall(message(b"", Content_Length=len(body), Expect="100-continue"))
        assert b"100 Continue" in replies.readline()
        with killed(server.process) as children:
            wait_for(lambda: is_free(port))
            caller.sendall(body)
            assert json.loads(replies.read().rpartition(b"\r\n\r\n")[2]) == expected
            wait_for(lambda: all(map(has_ended, children)))
    assert not list(tmp_path.iterdir())
    assert server.log.count("the parent process") == server.log.count("shutdown complete") == 2


def test_workers_that_are_still_starting_end_with_their_parent(tmp_path):
    command = [*DINSERVE, "serve", DEMO_BUNDLE, "--workers", "2", "--port", str(port := free_port())]
    parent = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, stderr=subprocess.DEVNULL)
    wait_for(lambda: len(psutil.Process(parent.pid).children()) == 3)  # With multiprocessing's resource tracker
    with killed(parent) as children:
        wait_for(lambda: all(map(has_ended, children)))
    assert is_free(port)
    assert not list(tmp_path.iterdir())


def test_an_idle_connection_lasts_as_long_as_the_setting_says(serve):
    assert Settings(bundle=DEMO_BUNDLE).keep_alive_seconds > 600  # Google Cloud's load balancer
    server = serve(DEMO_BUNDLE, "--keep-alive-seconds", 1)
    with closing(HTTPConnection("127.0.0.1", server.client.base_url.port, timeout=30)) as connection:
        start = time.monotonic()
        connection.request("POST", "/predict", json.dumps(DEMO_REQUEST))
        assert b"scores" in connection.getresponse().read()
        assert connection.sock.recv(1) == b""
        assert time.monotonic() - start >= 1


def test_a_silent_worker_is_replaced_only_if_it_has_started_before(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    supervisor = Supervisor(config := Config("", timeout_worker_healthcheck=0), [])
    worker = Process(config, [])
    with closing(worker.parent_conn), closing(worker.child_conn):
        assert supervisor._is_sound(worker)
        worker.child_conn.send(True)
        assert supervisor._is_sound(worker)
        assert not supervisor._is_sound(worker)
