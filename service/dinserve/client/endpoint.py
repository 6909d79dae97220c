"""The server's address and the credentials for it, kept apart so that no message or log line shows a secret."""

import re
import sys
from base64 import b64encode
from contextlib import suppress
from typing import Any

import httpx

_CONNECTIONS, _IN_A_SHARED_POOL = 100, 10
_HEADER_VALUE = re.compile(rb"([^\x00-\x20\x7f]+([ \t]+[^\x00-\x20\x7f]+)*)?")


def _parsed(url: str) -> httpx.URL:
    """No error quotes the URL, or is chained to one that does: a slip in it moves the password elsewhere."""
    parsed = None
    with suppress(httpx.InvalidURL, ValueError):
        parsed = httpx.URL(url)
    if parsed is None or parsed.scheme not in ("http", "https") or not parsed.host or _has_stray_parts(parsed):
        raise ValueError(
            "expected a URL that starts with http:// or https://, and has no query. In a user's name or password, "
            "write / as %2F, ? as %3F and # as %23"
        )
    return parsed


def _has_stray_parts(url: httpx.URL) -> bool:
    return bool(url.query or url.fragment or b"@" in url.raw_path)


def _headers(given: Any, api_key: str | None) -> httpx.Headers:
    """Checked here, since httpx would quote a bad value in its error."""
    key = {"X-API-Key": api_key.strip()} if api_key else {}  # A key from a file ends with a line break.
    headers = None
    with suppress(UnicodeError):
        merged = httpx.Headers(given, encoding="utf-8")
        merged.update(httpx.Headers({"Content-Type": "application/json"} | key, encoding="utf-8"))
        headers = merged
    if headers is None:
        raise ValueError("api_key or a header isn't valid text")
    for name, value in headers.raw:
        if not _HEADER_VALUE.fullmatch(value):
            what = "api_key" if api_key and name == b"X-API-Key" else f"the header {name.decode()}"
            raise ValueError(f"{what} has a line break, a control character or a space where HTTP allows none")
    return headers


class Endpoint:
    def __init__(self, url: str, api_key: str | None, httpx_options: dict[str, Any]) -> None:
        given = _parsed(url)
        base = str(given.copy_with(userinfo=b"")).rstrip("/")  # httpx logs each request's URL.
        self.urls = {path: httpx.URL(f"{base}/{path}") for path in ("predict", "explain", "events", "users")}

        options = dict(httpx_options)
        has_own_pool = options.get("transport") or options.get("mounts")
        limits = options.get("limits") or httpx.Limits(
            max_connections=_IN_A_SHARED_POOL if has_own_pool else _CONNECTIONS
        )
        self.calls_at_once = limits.max_connections or sys.maxsize

        headers = options["headers"] = _headers(options.get("headers"), api_key)
        auth = options["auth"] = options.get("auth") or ((given.username, given.password) if given.userinfo else None)
        tls = options.get("verify", True), options.pop("cert", None), options.get("trust_env", True)
        options["verify"], options["cookies"] = (
            httpx.create_ssl_context(*tls),
            httpx.Cookies(options.get("cookies")).jar,
        )
        self.httpx_options = options
        """For any number of httpx's clients, which then share their certificates and cookies."""

        secrets = [headers.get(name, "").rpartition(" ")[2] for name in ("authorization", "proxy-authorization")]
        secrets.append(headers.get("x-api-key", ""))
        if isinstance(auth, tuple) and all(isinstance(each, str) for each in auth):
            secrets += [auth[1] or auth[0], b64encode(":".join(auth).encode()).decode()]
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)

    def quoted(self, text: str) -> str:
        """The start of another program's words. A proxy's error page may repeat the request's headers."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text[:200]
