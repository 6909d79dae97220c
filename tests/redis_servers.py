"""Real Redis servers on free loopback ports."""

import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import redis

from tests.servers import free_port, wait_for

_SLOTS = 16384


class RedisServer:
    """It saves nothing unless told to, so a restart finds it empty."""

    def __init__(self, *options: object, password: str = "", tls: bool = False, launcher: Sequence[str] = ()) -> None:
        self.port = free_port()
        self._folder = tempfile.TemporaryDirectory()
        ports = ["--port", 0, "--tls-port", self.port] if tls else ["--port", self.port]
        settings = ["--bind", "127.0.0.1", "--save", "", "--dir", self._folder.name, "--requirepass", password]
        self._command = [*launcher, "redis-server", *map(str, [*self._configuration(), *ports, *settings, *options])]
        self.url = f"redis{'s' * tls}://{f':{password}@' * bool(password)}127.0.0.1:{self.port}"
        self.client: Any = redis.Redis.from_url(self.url, **({"ssl_cert_reqs": "none"} if tls else {}))

    def _configuration(self) -> list[object]:
        return []

    def start(self, *options: object) -> None:
        self.process = subprocess.Popen([*self._command, *map(str, options)], stdout=subprocess.DEVNULL)
        wait_for(self._is_listening, 20)

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.client.close()
        self.kill()
        self._folder.cleanup()


class SentinelServer(RedisServer):
    """`monitoring` is lines of its configuration file, without their first word."""

    def __init__(self, monitoring: Sequence[str], *options: object, **settings: Any) -> None:
        self._monitoring = monitoring
        super().__init__(*options, **settings)

    def _configuration(self) -> list[object]:
        path = Path(self._folder.name, "sentinel.conf")
        path.write_text("".join(f"sentinel {line}\n" for line in self._monitoring))
        return [path, "--sentinel"]


@contextmanager
def cluster(*options: object, **settings: Any) -> Iterator[list[RedisServer]]:
    """Three primaries."""
    with ExitStack() as stack:
        bus_ports = [free_port() for _ in range(3)]
        nodes = [
            stack.enter_context(RedisServer("--cluster-enabled", "yes", "--cluster-port", port, *options, **settings))
            for port in bus_ports
        ]
        for index, node in enumerate(nodes):
            slots = index * _SLOTS // 3, (index + 1) * _SLOTS // 3 - 1
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus_ports[0])
        wait_for(lambda: all(node.client.cluster("INFO")["cluster_state"] == "ok" for node in nodes))
        yield nodes
