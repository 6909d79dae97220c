"""Connecting to a standalone Redis or a Redis Cluster, which the server's own answer tells apart.

The URL may hold a password, so no message here or elsewhere includes it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qs, urlsplit

import redis
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

from dinserve.errors import RemoteError

FAILURES = (RedisError, RedisClusterException, OSError)
_PROTOCOL = 2  # RESP2, which every server and proxy speaks


def check_url(url: str) -> str:
    try:
        redis.ConnectionPool.from_url(url).make_connection()  # It doesn't connect.
        fixed = {"decode_responses", "protocol"} & parse_qs(urlsplit(url).query).keys()
        # An unescaped / ? or # ends the host early, and the start of the password would be logged as its port.
        if url.count("@") == urlsplit(url).netloc.count("@") and not fixed:
            return url
    except (ValueError, TypeError):
        pass
    raise RemoteError(
        "expected a Redis URL such as redis://:password@host:6379, with the password percent-encoded "
        "and only connection options after the ?, and rediss:// for those of TLS"
    )


def address_of(url: str) -> str:
    """The same for each user and password."""
    options = redis.ConnectionPool.from_url(url).connection_kwargs
    return f"{options.get('path') or options.get('host')}:{options.get('port', 6379)}/{options.get('db', 0)}"


@contextmanager
def connected(url: str) -> Iterator[Any]:
    """A client for commands that an operator runs. Its failures become RemoteError."""
    options: dict[str, Any] = {"protocol": _PROTOCOL, "socket_timeout": 30, "socket_connect_timeout": 5}
    try:
        with redis.Redis.from_url(check_url(url), **options) as client:
            if not client.info("cluster").get("cluster_enabled"):
                yield client
                return
        with redis.RedisCluster.from_url(url, **options) as cluster:
            yield cluster
    except FAILURES as error:
        raise RemoteError(f"Redis: {error}") from None


class Link:
    """A serving worker's client. The socket's timeout only ends calls for which nobody is waiting any more."""

    def __init__(self, url: str) -> None:
        self._url = check_url(url)
        self._cluster = False
        self.client: Any = None

    async def open(self) -> None:
        options: dict[str, Any] = {"protocol": _PROTOCOL, "socket_timeout": 2, "socket_connect_timeout": 1}
        options["retry"] = Retry(NoBackoff(), 1)  # For a pooled connection that a restart has closed.
        async with redis.asyncio.Redis.from_url(self._url, **options) as probe:
            self._cluster = bool((await probe.info("cluster")).get("cluster_enabled"))
        self.client = (redis.asyncio.RedisCluster if self._cluster else redis.asyncio.Redis).from_url(
            self._url, **options
        )

    async def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        values: list[bytes | None] = await (self.client.mget_nonatomic if self._cluster else self.client.mget)(keys)
        return values

    async def ping_other_nodes(self) -> None:
        """Every request needs every primary of a Cluster."""
        if self._cluster:
            await self.client.ping(target_nodes=redis.asyncio.RedisCluster.PRIMARIES)

    async def close(self) -> None:
        if self.client:
            await self.client.aclose()
