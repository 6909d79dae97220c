"""Running a server in a process of its own, on a free loopback port."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

DINSERVE = (sys.executable, "-m", "dinserve")
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    client: httpx.Client
    seconds_to_ready: float
    log_file: Path

    @property
    def log(self) -> str:
        return self.log_file.read_text()


def mapped_copies(server: Server) -> dict[str, list[Any]]:
    """By its checksum, each process's mapping of each copy in memory of a bundle's file. Linux only."""
    parent, found = psutil.Process(server.process.pid), dict[str, list[Any]]()
    for mapping in (each for process in (parent, *parent.children()) for each in process.memory_maps()):
        if match := re.match("/memfd:dinserve-([0-9a-f]{32})", mapping.path):
            found.setdefault(match[1], []).append(mapping)
    return found


def on_core(index: int) -> list[str]:
    """The start of a command. The cores are those that this process had when it began."""
    return ["taskset", "-c", str(CORES[index])]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_for(condition: Callable[[], object], seconds: float = 60) -> float:
    """Returns how long it took."""
    start = time.monotonic()
    while not condition():
        if time.monotonic() > start + seconds:
            raise TimeoutError(f"still not so after {seconds} s")
        time.sleep(0.01)
    return time.monotonic() - start


def measured(command: Sequence[object], folder: str) -> tuple[float, int]:
    """Runs a command to its end, and gives its seconds and, on Linux, its peak resident bytes."""
    start = time.monotonic()
    with subprocess.Popen(list(map(str, command)), cwd=folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.monotonic() - start, usage.ru_maxrss * 1024


def _is_alive(client: httpx.Client, health: str) -> bool:
    try:
        return client.get(health).is_success
    except httpx.TransportError:
        return False


@contextmanager
def running(
    command: Sequence[object], env: Mapping[str, str] | None = None, health: str = "/healthz", seconds: float = 180
) -> Iterator[Server]:
    """`command` is given `--port`, and must answer at the path `health` within `seconds`."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log, httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        start = time.monotonic()
        process = subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log, env=env)
        try:
            while not _is_alive(client, health):
                if process.poll() is not None or time.monotonic() > start + seconds:
                    raise RuntimeError(f"the server didn't start:\n{Path(log.name).read_text()}")
                time.sleep(0.02)
            yield Server(url, process, client, time.monotonic() - start, Path(log.name))
        finally:
            client.close()
            process.terminate()
            try:
                process.wait(40)
            finally:
                process.kill()
