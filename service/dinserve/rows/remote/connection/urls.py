"""The forms of a Redis URL. It may hold passwords, so no message here or elsewhere includes it."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import redis
from redis.connection import parse_url

from dinserve.errors import RemoteError

_SENTINEL_URL = re.compile(
    r"(?P<scheme>rediss?)\+sentinel://(?P<user>[^/?#@]*@)?(?P<hosts>[^/?#@]+)"
    r"/(?P<name>[^/?#@]+)(/(?P<database>\d*))?(\?(?P<query>[^#@]*))?"
)
_SENTINEL_PORT = 26379
_LOGIN = "username", "password"


def client_options(timeout: float, connect_timeout: float) -> dict[str, Any]:
    """With RESP2, which every server and proxy speaks, and no CLIENT SETINFO, which would need a permission."""
    return {"protocol": 2, "driver_info": None, "socket_timeout": timeout, "socket_connect_timeout": connect_timeout}


@dataclass(frozen=True, repr=False)
class SentinelUrl:
    hosts: list[tuple[str, int]]
    name: str
    """Of the primary."""
    login: dict[str, str]
    """The Sentinels' own."""
    _around_host: tuple[str, str]

    def of_node(self, host: str, port: int) -> str:
        """The plain URL of a Redis at this address."""
        return (f"[{host}]:{port}" if ":" in host else f"{host}:{port}").join(self._around_host)

    def options_of_sentinel(self, host: str, port: int) -> dict[str, Any]:
        """Those of the nodes, such as for TLS, without their database and login."""
        options = parse_url(self.of_node(host, port))  # type: ignore[no-untyped-call]
        return {name: each for name, each in options.items() if name not in ("db", *_LOGIN)} | self.login


def sentinel_url(url: str) -> SentinelUrl | None:
    if not (parts := _SENTINEL_URL.fullmatch(url)):
        return None
    query = dict(parse_qsl(parts["query"] or "", strict_parsing=True))
    login = {name: query.pop(f"sentinel_{name}") for name in _LOGIN if f"sentinel_{name}" in query}
    hosts = [urlsplit(f"//{each}") for each in parts["hosts"].split(",")]
    return SentinelUrl(
        [(each.hostname or "", each.port or _SENTINEL_PORT) for each in hosts],
        unquote(parts["name"]),
        login,
        (f"{parts['scheme']}://{parts['user'] or ''}", f"/{parts['database'] or 0}?{urlencode(query)}"),
    )


def _is_plain(url: str) -> bool:
    redis.ConnectionPool.from_url(url).make_connection()  # It doesn't connect.
    parts = urlsplit(url)
    fixed = {"decode_responses", "protocol"} & dict(parse_qsl(parts.query)).keys()
    # An unescaped / ? or # ends the host early, and the start of the password would be logged as its port.
    return url.count("@") == parts.netloc.count("@") and not fixed


def check_url(url: str) -> str:
    try:
        watched = sentinel_url(url)
        nodes = [watched.of_node(*each) if each[0] else "" for each in watched.hosts] if watched else [url]
        if all(map(_is_plain, nodes)):
            return url
    except (ValueError, TypeError):
        pass
    raise RemoteError(
        "expected a Redis URL such as redis://:password@host:6379 or "
        "redis+sentinel://:password@host1:26379,host2:26379/name, with passwords percent-encoded "
        "and only connection options after the ?, and rediss for those of TLS"
    )


def address_of(url: str) -> str:
    """The same for each user and password, and whichever node is the primary."""
    if watched := sentinel_url(url):
        return f"{watched.name} {' '.join(sorted(address_of(watched.of_node(*each)) for each in watched.hosts))}"
    options = redis.ConnectionPool.from_url(url).connection_kwargs
    return f"{options.get('path') or options.get('host')}:{options.get('port', 6379)}/{options.get('db', 0)}"
