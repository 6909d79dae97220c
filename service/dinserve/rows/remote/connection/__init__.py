"""Connecting to a standalone Redis or a Cluster, which the server's own answer tells apart, or through Sentinels."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import redis
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

from dinserve.errors import RemoteError
from dinserve.rows.remote.connection.sentinels import Primary, Sentinels
from dinserve.rows.remote.connection.urls import check_url, client_options, sentinel_url

FAILURES = (RedisError, RedisClusterException, OSError)
# Otherwise the URL's host is forgotten for the nodes' addresses, and only its name may be left when they all move.
_KEEP_SEED: dict[str, Any] = {"dynamic_startup_nodes": False}

# It would print each failed retry. Health logs a fault once.
logging.getLogger("redis").addHandler(logging.NullHandler())


def _greeting(reply: list[Any]) -> dict[bytes, Any]:
    """Of HELLO, which every user may send."""
    return dict(zip(reply[::2], reply[1::2], strict=True))


def _is_cluster(hello: list[Any]) -> bool:
    if (mode := _greeting(hello).get(b"mode")) == b"sentinel":
        raise RedisError("this is a Sentinel, for which the URL is redis+sentinel://host:port/name")
    return mode == b"cluster"


@contextmanager
def connected(url: str) -> Iterator[Any]:
    """A client for commands that an operator runs. Its failures become RemoteError."""
    if not (watched := sentinel_url(check_url(url))):
        with _connected_to_node(url) as client:
            yield client
        return
    with closing(Sentinels(watched)) as sentinels:
        primary = sentinels.primary()
        if primary.doubt or not primary.url:
            raise RemoteError(f"Redis: {primary.doubt}")
        with _connected_to_node(primary.url) as client:
            yield client
        if (now := sentinels.primary()) != primary:  # What was written to a deposed primary is lost.
            raise RemoteError(f"Redis: {now.doubt or 'it failed over during the command'}")


@contextmanager
def _connected_to_node(url: str) -> Iterator[Any]:
    options = client_options(30, 5)
    try:
        with redis.Redis.from_url(url, **options) as client:
            if not _is_cluster(client.execute_command("HELLO")):
                yield client
                return
        with redis.RedisCluster.from_url(url, **options, **_KEEP_SEED) as cluster:
            yield cluster
    except FAILURES as error:
        raise RemoteError(f"Redis: {error}") from None


class Link:
    """A serving worker's client. The socket's timeout only ends calls for which nobody is waiting any more."""

    def __init__(self, url: str) -> None:
        self._url, watched = url, sentinel_url(check_url(url))
        self._sentinels = Sentinels(watched) if watched else None
        self._opened: str | None = None
        self._cluster = False
        self.client: Any = None

    async def open(self) -> str:
        """Connects, unless it is connected to the primary. Returns any reason to doubt that that is the primary."""
        url, doubt = await asyncio.to_thread(self._sentinels.primary) if self._sentinels else Primary(self._url)
        if url and url != self._opened and not (doubt and self.client):
            await self._connect(url)
        if not self.client:
            raise RedisError(doubt)
        return doubt

    async def _connect(self, url: str) -> None:
        options = client_options(2, 1)
        options["retry"] = Retry(NoBackoff(), 1)  # For a pooled connection that a restart has closed.
        async with redis.asyncio.Redis.from_url(url, **options) as probe:
            self._cluster = _is_cluster(await probe.execute_command("HELLO"))  # type: ignore[no-untyped-call]
        deposed, self._opened = self.client, url
        if self._cluster:
            self.client = redis.asyncio.RedisCluster.from_url(url, **options, **_KEEP_SEED)
        else:
            self.client = redis.asyncio.Redis.from_url(url, **options)
        if deposed:  # A connection in use is closed once its call is over.
            await deposed.connection_pool.update_active_connections_for_reconnect()
            await deposed.connection_pool.disconnect(inuse_connections=False)

    async def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        values: list[bytes | None] = await (self.client.mget_nonatomic if self._cluster else self.client.mget)(keys)
        return values

    async def ping_other_nodes(self) -> None:
        """Every request needs every primary of a Cluster."""
        if self._cluster:
            await self.client.ping(target_nodes=redis.asyncio.RedisCluster.PRIMARIES)

    async def is_replica(self) -> bool:
        """A Cluster's replicas send every call on to their primary."""
        return not self._cluster and _greeting(await self.client.execute_command("HELLO"))[b"role"] != b"master"

    async def close(self) -> None:
        if self._sentinels:
            self._sentinels.close()
        if self.client:
            with suppress(*FAILURES):
                await self.client.aclose()
