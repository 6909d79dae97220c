"""Who may do what: API keys, and what stands in for them on a server that has none."""

import hmac
from collections.abc import Callable, Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from dinserve.errors import Forbidden, Unauthorized
from dinserve.settings import Settings, is_loopback

Headers = Iterable[tuple[bytes, bytes]]
Check = Callable[[Headers], None]
_WHERE = "as Authorization: Bearer or X-API-Key"


def _presents(headers: Headers, keys: list[bytes]) -> bool:
    for name, value in headers:
        if name == b"authorization" and value[:7].lower() == b"bearer ":
            value = value[7:].strip()
        elif name != b"x-api-key":
            continue
        if any(hmac.compare_digest(value, key) for key in keys):
            return True
    return False


def _refuse_other_sites(headers: Headers) -> None:
    """Any web page can make its visitor's browser POST to their loopback. The browser then names it in `Origin`.

    To match `Host` isn't enough, since a site can point its own name at 127.0.0.1.
    """
    if (origin := (named := dict(headers)).get(b"origin")) is None:
        return
    with suppress(ValueError):
        page = urlsplit(origin.decode())
        if page.netloc.encode() == named.get(b"host") and is_loopback(page.hostname or ""):
            return
    raise Forbidden("a server without keys takes this from no web page but its own, on loopback")


class Access:
    def __init__(self, settings: Settings) -> None:
        self._admin_keys = [settings.admin_key.get_secret_value().strip().encode()] if settings.admin_key else []
        self._keys = [key.encode() for key in settings.scoring_keys]
        self._event_keys = [key.encode() for key in settings.writing_keys]
        self.check_scoring: Check | None = None
        """None if anyone may score."""
        if self._keys:
            self.check_scoring = self.check
        elif settings.events and not settings.allow_anonymous:  # Scores by user tell of that user's events.
            self.check_scoring = _refuse_other_sites

    def check(self, headers: Headers) -> None:
        """For scoring, and for reading anything about the model. The admin key will do too."""
        if self._keys and not _presents(headers, self._keys + self._admin_keys):
            raise Unauthorized(f"expected a valid API key, {_WHERE}")

    def check_writing(self, headers: Headers) -> None:
        """Events decide later scores, so a key for scoring won't do."""
        if not (self._keys or self._event_keys):
            _refuse_other_sites(headers)
        elif not (self._event_keys or self._admin_keys):
            raise Forbidden("sending events is off, because the server has API keys but no event key or admin key")
        elif not _presents(headers, self._event_keys + self._admin_keys):
            raise Unauthorized(f"expected an event key or the admin key, {_WHERE}")

    def may_see_events(self, headers: Headers) -> bool:
        """In an explanation. Keys for scoring are spread too widely to read what each user did."""
        return not self._keys or _presents(headers, self._admin_keys)

    def check_admin(self, headers: Headers) -> None:
        if not self._admin_keys:
            raise Forbidden("this is off, because the server has no admin key")
        if not _presents(headers, self._admin_keys):
            raise Unauthorized(f"expected the admin key, {_WHERE}")
