"""Asking Redis Sentinels which node is the primary.

redis-py's `master_for` asks only when it connects, and takes any Sentinel's word. A deposed primary can go on
answering, without the updates that its successor takes. So callers here keep asking, and believe only a Sentinel that
is in touch with most of the others, since no failover can have happened without one of those.
"""

from typing import Any, NamedTuple

import redis
from redis.exceptions import RedisError

from dinserve.rows.remote.connection.urls import SentinelUrl, client_options

_TIMEOUT = 0.5  # Short, since the next Sentinel can answer instead.


class Primary(NamedTuple):
    url: str | None
    doubt: str = ""
    """Why it is unknown, or may have been deposed."""


class Sentinels:
    """Its calls block."""

    def __init__(self, url: SentinelUrl) -> None:
        self._url = url
        options = client_options(_TIMEOUT, _TIMEOUT)
        self._clients = {
            f"{host}:{port}": redis.Redis.from_pool(
                redis.ConnectionPool(**options | url.options_of_sentinel(host, port))
            )
            for host, port in url.hosts
        }
        self._believed = ""

    def primary(self) -> Primary:
        """The Sentinel that was last believed is asked first, so that a dead one is waited for only once."""
        answers = {}
        for address in sorted(self._clients, key=lambda each: each != self._believed):
            answers[address] = answer = self._ask(self._clients[address])
            if not answer.doubt:
                self._believed = address
                return answer
        reasons = "; ".join(f"{address}: {each.doubt}" for address, each in answers.items())
        url = next((each.url for each in answers.values() if each.url), None)
        return Primary(url, f"no Sentinel can confirm the primary of {self._url.name!r}. {reasons}")

    def _ask(self, client: Any) -> Primary:
        try:
            others = client.sentinel_sentinels(self._url.name)
            address = client.sentinel_get_master_addr_by_name(self._url.name)
        except (RedisError, OSError) as error:
            return Primary(None, str(error) or type(error).__name__)
        if not address:
            return Primary(None, "it has stopped monitoring that name")
        reached, known = 1 + sum(not each["is_sdown"] for each in others), 1 + len(others)
        doubt = "" if 2 * reached > known else f"it reaches only {reached} of the {known} Sentinels"
        return Primary(self._url.of_node(address[0].decode(), address[1]), doubt)

    def close(self) -> None:
        for client in self._clients.values():
            client.close()
