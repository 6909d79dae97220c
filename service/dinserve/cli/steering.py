"""`dinserve rollout`: a running server's version routes, from a terminal."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx

from dinserve.client.endpoint import Endpoint
from dinserve.errors import DinserveError
from dinserve.settings import Settings, is_loopback
from dinserve.text_tables import aligned, shown

_ADMIN_KEY = "DINSERVE_ADMIN_KEY"
_TIMEOUT = httpx.Timeout(600, connect=10)  # The server answers once it has loaded the version.
_ROUTES = {
    "status": ("GET", "versions"),
    "pin": ("POST", "admin/pin"),
    "unpin": ("DELETE", "admin/pin"),
    "back": ("POST", "admin/rollback"),
    "canary": ("POST", "admin/rollout"),
    "shadow": ("POST", "admin/rollout"),
    "promote": ("POST", "admin/promote"),
    "abort": ("POST", "admin/abort"),
}
_FIGURES = {
    "requests": ("Requests", ",.0f"),
    "errors": ("Errors", ",.0f"),
    "mean_score": ("Mean score", ".4g"),
    "unknown_id_share": ("Unknown ids", ".2%"),
    "mean_ms": ("Mean ms", ".2f"),
}


class _Server:
    """No call is repeated, since rolling back twice goes back by two versions."""

    def __init__(self, url: str | None) -> None:
        port = os.environ.get("DINSERVE_PORT") or Settings.model_fields["port"].default
        self._has_admin_key = bool(os.environ.get(_ADMIN_KEY))
        key = os.environ.get(_ADMIN_KEY) or os.environ.get("DINSERVE_API_KEYS", "").partition(",")[0]
        try:
            self._endpoint = Endpoint(url or f"http://127.0.0.1:{port}", key, {"timeout": _TIMEOUT})
        except ValueError as error:
            raise DinserveError(f"--url or {_ADMIN_KEY}: {error}") from None
        self._base = self._endpoint.urls["predict"].join(".")

    def call(self, method: str, path: str, expected: str, **request: Any) -> dict[str, Any]:
        """The reply must have the `expected` key."""
        url, quoted = self._base.join(path), self._endpoint.quoted
        try:  # No proxy is given the key to this machine's own server.
            with httpx.Client(**self._endpoint.httpx_options, trust_env=not is_loopback(url.host)) as client:
                response = client.request(method, url, **request)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise DinserveError(f"can't reach {self._base}: {quoted(str(error))}. Name the server with --url") from None
        except httpx.HTTPError as error:
            doubt = "" if method == "GET" else ". It may have taken effect: see `dinserve rollout status`"
            raise DinserveError(f"{url} didn't answer: {quoted(repr(error))}{doubt}") from None
        with suppress(ValueError, LookupError, TypeError):
            if response.is_success and expected in (reply := response.json()):
                return dict(reply)
            raise DinserveError(self._advised(url, response.json()["error"]))
        raise DinserveError(f"{url} answered {response.status_code}, and not as dinserve does: {quoted(response.text)}")

    def _advised(self, url: httpx.URL, error: dict[str, Any]) -> str:
        code, message, field = error["code"], str(error["message"]), error["field"]
        if code == "not_found":
            return f"the server has no {url}. Check --url, and that it is of this release"
        if code == "unauthorized":
            return f"the server refuses the key in {_ADMIN_KEY}" if self._has_admin_key else f"set {_ADMIN_KEY}"
        if (code, field) == ("invalid_request", "model"):
            return f"{message}. Name one with --model"
        return message.replace('Send "force": true', "Add --force")


def _version_lines(listed: dict[str, Any]) -> Iterator[str]:
    def row(version: dict[str, Any]) -> list[str]:
        state = version["state"] + ", pinned" * (version["name"] == listed["pinned"])
        return [version["name"], version["model_version"] or "-", state, version["refusal"] or ""]

    return aligned(["Version", "Model version", "State", ""], *map(row, listed["versions"]))


def _rollout_lines(rollout: dict[str, Any]) -> Iterator[str]:
    new, current, share = rollout["version"], rollout["against"], f"{100 * rollout['share']:g}%"
    yield f"{new} shadows {current} on {share} of requests." if rollout["shadow"] else f"{new} has {share} of users."
    if rollout["problem"]:
        yield f"It has a problem: {rollout['problem']}"
    sides = rollout["current"], rollout["new"]
    rows = ([title, *(shown(side[key], form) for side in sides)] for key, (title, form) in _FIGURES.items())
    yield from aligned(["", current or "-", new], *rows)
    if rollout["rank_agreement"] is None:
        yield "Both have yet to score a request with candidates to rank."
    else:
        yield (
            f"Rank agreement over {rollout['compared']:,} requests: {rollout['rank_agreement']:.1%} of pairs, "
            f"and the same top candidate in {rollout['same_top']:.1%}."
        )
    for name, side in zip((current, new), sides, strict=True):
        if side["last_error"]:
            yield f"The last error of {name}: {side['last_error']}"
    if keyless := rollout["requests_without_key"]:
        yield f"Requests that named no user, and so couldn't be shared out: {keyless:,}."
    if rollout["shed"]:
        yield f"Comparisons that were skipped because the server was busy: {rollout['shed']:,}."


def _described(listed: dict[str, Any]) -> str:
    rollout = ["", *_rollout_lines(listed["rollout"])] if listed.get("rollout") else []
    return "\n".join([*_version_lines(listed), *rollout])


def _ask(server: _Server, arguments: Namespace, model: str | None) -> dict[str, Any]:
    body = {name: getattr(arguments, name) for name in ("version", "share", "force") if hasattr(arguments, name)}
    if arguments.action == "shadow":
        body["shadow"] = True
    return server.call(*_ROUTES[arguments.action], "versions", json=body or None, params=model and {"model": model})


def steer(arguments: Namespace) -> bool:
    """Whether all is well with what it shows. A refusal is raised."""
    server = _Server(arguments.url)
    if arguments.action == "status" and not arguments.model:
        folder = server.call("GET", "models", "models")
        if folder["several"]:
            return _show_each_model(server, arguments, folder["models"])
    listed = _ask(server, arguments, arguments.model)
    print(json.dumps(listed, indent=2) if arguments.json else _described(listed))
    return _is_well(listed)


def _is_well(listed: dict[str, Any]) -> bool:
    return not (listed.get("rollout") or {}).get("problem")


def _show_each_model(server: _Server, arguments: Namespace, models: list[dict[str, Any]]) -> bool:
    found: dict[str, Any] = {}
    for model in models:
        try:
            found[model["name"]] = _ask(server, arguments, model["name"])
        except DinserveError as error:
            print(f"dinserve: {error}", file=sys.stderr)
    texts = (f"Model {name}\n{_described(listed)}" for name, listed in found.items())
    print(json.dumps(found, indent=2) if arguments.json else "\n\n".join(texts))
    return len(found) == len(models) and all(map(_is_well, found.values()))
